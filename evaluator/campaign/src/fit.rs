//! Time as attention work over one rate plus projection work over another, to find cells that stand out.

use std::collections::BTreeMap;

use nalgebra::{DMatrix, DVector};
use schemars::JsonSchema;
use serde::Serialize;

use crate::Row;

/// Two coefficients, and enough cells left over to outvote an outlier.
const FEWEST_CELLS: usize = 5;

/// The fit over the cells with one hardware, backend and number of ranks.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct Fit {
    /// What the cells share.
    pub group: String,
    /// How many there are.
    pub cells: usize,
    /// The rate that explains attention's time; null if the cells cannot separate the two rates.
    pub attention_tflops: Option<f64>,
    /// The rate that explains everything else.
    pub projection_tflops: Option<f64>,
}

/// Least absolute relative error, by reweighting, so that one outlier does not drag the line to itself.
fn solve(work_over_time: &DMatrix<f64>) -> Option<DVector<f64>> {
    let mut weights = DVector::from_element(work_over_time.nrows(), 1.0);
    let mut solution = None;
    for _ in 0..30 {
        let weighted = DMatrix::from_fn(weights.len(), work_over_time.ncols(), |row, column| {
            weights[row] * work_over_time[(row, column)]
        });
        let found = weighted.try_svd(true, true, f64::EPSILON, 1000)?.solve(&weights, 1e-12).ok()?;
        weights = (work_over_time * &found).map(|share| (share - 1.0).abs().max(1e-3).powf(-0.5));
        solution = Some(found);
    }
    solution
}

/// Fills in `fitted_seconds` wherever a group is large enough.
pub(crate) fn fit(rows: &mut [Row]) -> Vec<Fit> {
    let mut groups = BTreeMap::<String, Vec<(&mut Row, [f64; 3])>>::new();
    for row in rows {
        if let (Some(attention), Some(projection), Some(seconds)) =
            (row.attention_tflop, row.projection_tflop, row.denoise_seconds)
        {
            let shared =
                [row.hardware.clone(), row.attention.clone(), row.tp.map(|ranks| format!("TP{ranks}"))];
            groups
                .entry(shared.into_iter().flatten().collect::<Vec<_>>().join(", "))
                .or_default()
                .push((row, [attention, projection, seconds]));
        }
    }
    let fit_group = |(group, mut members): (String, Vec<(&mut Row, [f64; 3])>)| {
        let both = DMatrix::from_fn(members.len(), 2, |row, kind| members[row].1[kind] / members[row].1[2]);
        let shares =
            || members.iter().map(|(_, [attention, projection, _])| attention / (attention + projection));
        let is_varied = shares().fold(0.0, f64::max) - shares().fold(1.0, f64::min) > 0.1;
        let separate =
            solve(&both).filter(|costs| is_varied && costs.min() > 0.0).map(|costs| [costs[0], costs[1]]);
        let costs = separate.or_else(|| Some([solve(&(&both * DMatrix::from_element(2, 1, 1.0)))?[0]; 2]))?;
        for (row, [attention, projection, _]) in &mut members {
            row.fitted_seconds = Some(costs[0] * *attention + costs[1] * *projection);
        }
        let [attention_tflops, projection_tflops] =
            [0, 1].map(|kind| separate.map(|costs| 1.0 / costs[kind]));
        Some(Fit { group, cells: members.len(), attention_tflops, projection_tflops })
    };
    groups.into_iter().filter(|(_, members)| members.len() >= FEWEST_CELLS).filter_map(fit_group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recovers_both_rates_beside_an_outlier() {
        let row = |(attention, projection, slowdown): (f64, f64, f64)| {
            let mut row = Row::default();
            (row.attention_tflop, row.projection_tflop) = (Some(attention), Some(projection));
            row.denoise_seconds = Some(slowdown * (attention / 50.0 + projection / 100.0));
            row
        };
        let mut rows = [
            (1.0, 9.0, 1.0),
            (4.0, 6.0, 1.0),
            (20.0, 20.0, 2.0),
            (7.0, 3.0, 1.0),
            (90.0, 10.0, 1.0),
            (3.0, 5.0, 1.0),
        ]
        .map(row);
        let [found] = &fit(&mut rows)[..] else { panic!("expected one group") };
        assert!(
            (found.attention_tflops.unwrap() - 50.0).abs() < 0.5
                && (found.projection_tflops.unwrap() - 100.0).abs() < 1.0
        );
        assert!((rows[2].denoise_seconds.unwrap() / rows[2].fitted_seconds.unwrap() - 2.0).abs() < 0.02);
    }
}
