//! Counting what ran. Hooks get the shapes of real operands and never touch their values.

use flopgate_counters::{Ledger, Op, Sharing, SparseWork};

use crate::device::Selection;

/// One rank's counters; with no ledger they do nothing.
pub struct Hooks(pub Option<Ledger>);

impl Hooks {
    pub fn begin_step(&mut self) {
        self.0.iter_mut().for_each(Ledger::begin_step);
    }

    pub fn finish_call(&mut self) {
        self.0.iter_mut().for_each(|ledger| ledger.step().calls += 1);
    }

    pub fn finish_block(&mut self, name: &str) {
        self.0.iter_mut().for_each(|ledger| ledger.step().blocks.push(name.into()));
    }

    /// A product on `rows` rows, of which the first `used` are not padding.
    pub fn product(&mut self, layer: &str, rows: usize, used: usize, sides: [usize; 2], sharing: Sharing) {
        let [inputs, outputs] = sides.map(|side| side as u64);
        let op = |rows: usize| Op::Product { rows: rows as u64, inputs, outputs };
        self.0.iter_mut().for_each(|ledger| ledger.record(layer, op(rows), op(used), sharing));
    }

    /// Dense attention that gave `output`. Queries past the last key are padding.
    pub fn attention(&mut self, layer: &str, output: [usize; 2], head_size: usize, keys: usize) {
        let pairs = |queries: usize| (output[1] / head_size) as u128 * queries as u128 * keys as u128;
        let op = |queries| Op::attention(pairs(queries), head_size as u64);
        self.0.iter_mut().for_each(|ledger| ledger.record(layer, op(output[0]), op(keys), Sharing::Unique));
    }

    /// Sparse attention of `heads` heads over `rows` rows.
    pub fn sparse_attention(&mut self, layer: &str, heads: u64, head_size: u64, rows: u64, ran: Selection) {
        let Some(ledger) = &mut self.0 else { return };
        let pooled = Op::Attention { pairs: ran.pooled_pairs.into(), key_width: head_size, value_width: 0 };
        let selected = Op::attention(ran.token_pairs.into(), head_size);
        ledger.record(&format!("{layer}.compression"), pooled, pooled, Sharing::Unique);
        ledger.record(layer, selected, selected, Sharing::Unique);
        ledger.step().sparse.entry(layer.into()).or_default().add(&SparseWork {
            heads,
            head_size,
            tile_pairs: ran.tile_pairs.into(),
            token_pairs: ran.token_pairs.into(),
            dense_pairs: u128::from(heads) * u128::from(rows).pow(2),
            compression: pooled.flops(),
        });
    }
}
