//! The plan's count, given the decisions that only the data can make.

use flopgate_counters::h3::{Block, Count};
use flopgate_counters::{Flops, Op};
use flopgate_schemas::record::{Exact, LayerCounts, RankRecord};
use foldhash::HashSet;

use super::Expectation;

/// Which blocks a cache let run in each step.
pub struct Decisions(Vec<Option<HashSet<Block>>>);

impl Decisions {
    /// Without a declared cache, every block is due whatever the steps list.
    pub fn of(rank: &RankRecord) -> Self {
        let cached = rank.denoise_workload.cache_algorithm.is_some();
        let blocks = |names: &Vec<String>| names.iter().filter_map(|name| Block::named(name)).collect();
        let steps = rank.denoise_steps.iter().filter(|_| cached);
        Self(steps.map(|step| step.executed_block_names.as_ref().map(blocks)).collect())
    }

    pub fn ran(&self, step: usize, block: Block) -> bool {
        self.0.get(step).and_then(Option::as_ref).is_none_or(|blocks| blocks.contains(&block))
    }
}

impl Expectation {
    /// What `rank` should have counted. Its selected pairs are believed as far as the geometry allows.
    pub fn count(&self, rank: &RankRecord) -> Count {
        let decisions = Decisions::of(rank);
        let mut count = self.plan.count_where(rank.rank.into(), |step, block| decisions.ran(step, block));
        let Some(call) = self.plan.sparse_call() else { return count };
        let model = &self.plan.job().architecture;
        let above_fewest = |pairs: Option<Exact>, executions: usize| -> Flops {
            let (fewest, most) =
                (call.fewest_pairs * executions as u128, call.most_pairs * executions as u128);
            Op::attention(pairs.map_or(0, |pairs| pairs.0.clamp(fewest, most) - fewest), model.head_size)
                .flops()
        };
        let steps = 0..count.by_step.len();
        for (layer, work) in self.plan.layers().iter().zip(&mut count.by_layer) {
            if let Some(block) = layer.block.filter(|_| layer.is_sparse_attention()) {
                let pairs =
                    rank.denoise_sparse_work_by_layer.get(&layer.name).map(|own| own.selected_token_pairs);
                work.useful +=
                    above_fewest(pairs, steps.clone().filter(|&step| decisions.ran(step, block)).count());
            }
        }
        for (index, (step, work)) in rank.denoise_steps.iter().zip(&mut count.by_step).enumerate() {
            let layers = (0..model.blocks).filter(|&block| decisions.ran(index, Block::Main(block))).count();
            work.useful += above_fewest(step.sparse_token_pairs, layers);
        }
        count
    }
}

/// All ranks' useful work as if one had done it, for layouts that have no plan for each rank.
pub fn merged(ranks: &[RankRecord]) -> Option<RankRecord> {
    let (first, others) = ranks.split_first()?;
    let mut all = RankRecord { rank: 0, redundant_flops_by_layer: LayerCounts::default(), ..first.clone() };
    for rank in others {
        all.useful_denoise_flops.0 += rank.useful_denoise_flops.0;
        for (name, flops) in rank.denoise_flops_by_layer.iter() {
            all.denoise_flops_by_layer.entry(name.clone()).or_default().0 += flops.0;
        }
        for (name, layer) in rank.denoise_sparse_work_by_layer.iter() {
            if let Some(total) = all.denoise_sparse_work_by_layer.get_mut(name) {
                total.selected_token_pairs.0 += layer.selected_token_pairs.0;
            }
        }
        for (total, step) in all.denoise_steps.iter_mut().zip(&rank.denoise_steps) {
            total.useful_flops.0 += step.useful_flops.0;
            total.sparse_token_pairs.get_or_insert_default().0 +=
                step.sparse_token_pairs.unwrap_or_default().0;
        }
    }
    Some(all)
}
