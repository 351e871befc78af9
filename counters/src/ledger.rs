//! What one rank really ran, as its hooks saw it.

use indexmap::IndexMap;

use crate::{Flops, Op, Rank, Work};

type ByName<V> = IndexMap<String, V, foldhash::fast::RandomState>;

/// Whether other ranks run the very same operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// No other rank does, so all of it is credited here.
    Unique,
    /// Every rank does, on this many rows, which are dealt out among the ranks.
    ReplicatedRows(u64),
    /// Every rank does, and each is credited an equal part.
    Replicated,
}

/// What a block-sparse attention layer selected.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SparseWork {
    /// Heads on this rank.
    pub heads: u64,
    /// Width of one head.
    pub head_size: u64,
    /// Selected pairs of tiles, over all heads.
    pub tile_pairs: u128,
    /// Selected query-key pairs, over all heads.
    pub token_pairs: u128,
    /// The pairs that dense attention would have taken.
    pub dense_pairs: u128,
    /// Work on pooled tiles.
    pub compression: Flops,
}

impl SparseWork {
    /// Adds another call of the same layer, or another layer of the same shape.
    pub fn add(&mut self, other: &Self) {
        (self.heads, self.head_size) = (other.heads, other.head_size);
        self.tile_pairs += other.tile_pairs;
        self.token_pairs += other.token_pairs;
        self.dense_pairs += other.dense_pairs;
        self.compression += other.compression;
    }

    /// What dense attention would have cost on top. It is never useful work.
    pub fn avoided(&self) -> Flops {
        Op::attention(self.dense_pairs - self.token_pairs, self.head_size).flops()
    }
}

/// One step of the sampler.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StepLedger {
    /// Finished calls of the denoiser.
    pub calls: u64,
    /// Work by layer, in order of first use.
    pub layers: ByName<Work>,
    /// Blocks that ran, in order, once for each time.
    pub blocks: Vec<String>,
    /// Selections by attention layer.
    pub sparse: ByName<SparseWork>,
}

impl StepLedger {
    /// The work of all layers.
    pub fn total(&self) -> Work {
        self.layers.values().copied().sum()
    }
}

/// One rank's work over one request, by step and layer.
#[derive(Debug, Clone, PartialEq)]
pub struct Ledger {
    rank: Rank,
    steps: Vec<StepLedger>,
}

impl Ledger {
    /// An empty ledger.
    pub fn new(rank: Rank) -> Self {
        Self { rank, steps: Vec::new() }
    }

    /// Whose work this is.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Starts the next step.
    pub fn begin_step(&mut self) {
        self.steps.push(StepLedger::default());
    }

    /// The step in progress. Work seen before any step opens the first.
    pub fn step(&mut self) -> &mut StepLedger {
        if self.steps.is_empty() {
            self.begin_step();
        }
        self.steps.last_mut().expect("a step was just ensured")
    }

    /// Books an operation that ran as `executed`, of which only `needed` reaches the result.
    pub fn record(&mut self, layer: &str, executed: Op, needed: Op, sharing: Sharing) {
        self.record_flops(layer, executed.flops(), needed.flops(), sharing);
    }

    /// As [`Self::record`], for an operator with a formula of its own.
    pub fn record_flops(&mut self, layer: &str, executed: Flops, needed: Flops, sharing: Sharing) {
        let needed = needed.min(executed);
        let useful = match sharing {
            Sharing::Unique => needed,
            Sharing::ReplicatedRows(0) => 0,
            Sharing::ReplicatedRows(rows) => needed / Flops::from(rows) * self.rank.share(rows.into()),
            Sharing::Replicated => self.rank.share(needed),
        };
        let work = Work { useful, redundant: needed - useful, padding: executed - needed };
        let layers = &mut self.step().layers;
        match layers.get_mut(layer) {
            Some(total) => *total += work,
            None => drop(layers.insert(layer.to_owned(), work)),
        }
    }

    /// The steps so far.
    pub fn steps(&self) -> &[StepLedger] {
        &self.steps
    }

    /// Work by layer over all steps.
    pub fn by_layer(&self) -> ByName<Work> {
        let mut layers = ByName::<Work>::default();
        for (name, work) in self.steps.iter().flat_map(|step| &step.layers) {
            *layers.entry(name.clone()).or_default() += *work;
        }
        layers
    }

    /// All work.
    pub fn total(&self) -> Work {
        self.steps.iter().map(StepLedger::total).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replicated_product_is_useful_once() {
        let rows = |rows| Op::Product { rows, inputs: 8, outputs: 2 };
        let totals: Vec<_> = Rank::all(2)
            .map(|rank| {
                let mut ledger = Ledger::new(rank);
                ledger.record("a", rows(8), rows(5), Sharing::ReplicatedRows(5));
                ledger.total()
            })
            .collect();
        let expected =
            [(96, 64), (64, 96)].map(|(useful, redundant)| Work { useful, redundant, padding: 96 });
        assert_eq!(totals, expected);
    }
}
