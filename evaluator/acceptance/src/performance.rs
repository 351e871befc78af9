//! Upstream's `performance.json`.

use flopgate_counters::Flops;
use flopgate_schemas::policy::Policy;
use flopgate_schemas::record::{Exact, RankRecord};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::statistics::{median, population_cv};
use crate::{Evidence, Recorded};

pub(crate) const GIB: f64 = (1u64 << 30) as f64;

/// Upstream's report, in its order. Its two verdicts use upstream's budgets whatever the policy.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Performance {
    /// The denoiser's workload; null for a black-box engine.
    pub workflow: Value,
    /// The request's shape, steps and seed.
    pub sampling: Value,
    /// Ranks.
    pub tensor_parallel_size: u32,
    /// By rank: the median over runs of useful FLOPs over the slowest rank's time.
    pub rank_median_tflops: Vec<f64>,
    /// By run: the slowest rank's time.
    pub denoise_seconds: Vec<f64>,
    /// Their population deviation over their mean, as a fraction.
    pub denoise_cv: Option<f64>,
    /// By run.
    pub end_to_end_seconds: Vec<f64>,
    /// By rank: the largest over the measured runs.
    pub peak_allocated_bytes: Vec<Option<u64>>,
    /// Whether every peak is known and at most 30 GiB.
    pub memory_passed: bool,
    /// What sparse attention saved. It is never useful work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attention_avoided_flops_by_run_and_rank: Option<Vec<Vec<Exact>>>,
    /// Whether every rate is above 80 and the CV at most 0.05.
    pub performance_passed: bool,
    /// A reminder that speed says nothing of the output.
    pub quality_status: String,
}

/// TFLOP/s, dividing in upstream's order.
pub(crate) fn rate(flops: Flops, seconds: f64) -> f64 {
    flops as f64 / seconds / 1e12
}

pub(crate) fn avoided(rank: &RankRecord) -> Flops {
    rank.denoise_steps.iter().filter_map(|step| step.attention_avoided_flops).map(|flops| flops.0).sum()
}

impl Performance {
    /// The report on evidence whose ranks are complete.
    pub(crate) fn of(evidence: &Evidence) -> Self {
        let (first, runs) = (evidence.first(), evidence.runs());
        let denoise_seconds: Vec<_> =
            runs.iter().filter_map(|request| request.run.denoise_seconds()).collect();
        let numbers = 0..first.ranks.len() as u32;
        let over_runs = |rank| runs.iter().filter_map(move |request| request.rank(rank));
        let rates = numbers.clone().map(|rank| {
            let timed = over_runs(rank).zip(&denoise_seconds);
            median(timed.map(|(record, &seconds)| rate(record.useful_denoise_flops.0, seconds)))
        });
        let rank_median_tflops: Vec<_> = rates.collect();
        let peak =
            |rank| over_runs(rank).try_fold(0, |peak, record| Some(record.peak_allocated_bytes?.max(peak)));
        let peak_allocated_bytes: Vec<_> = numbers.clone().map(peak).collect();
        let avoided_in = |request: &Recorded| {
            numbers.clone().filter_map(|rank| request.rank(rank)).map(|rank| Exact(avoided(rank))).collect()
        };
        let mut steps = first.ranks.iter().flat_map(|rank| &rank.denoise_steps);

        let upstream = Policy::acceptance().budgets;
        let denoise_cv = population_cv(&denoise_seconds);
        let has_ranks = !numbers.is_empty();
        Self {
            workflow: evidence
                .first_rank()
                .map_or(Value::Null, |rank| rank.denoise_workload.written().clone()),
            sampling: first.request.written()["sampling"].clone(),
            tensor_parallel_size: first.config.tensor_parallel_size,
            end_to_end_seconds: runs.iter().map(|request| request.run.end_to_end_seconds).collect(),
            memory_passed: has_ranks
                && (peak_allocated_bytes.iter())
                    .all(|peak| peak.is_some_and(|peak| Some(peak as f64 / GIB) <= upstream.max_memory_gib)),
            attention_avoided_flops_by_run_and_rank: steps
                .any(|step| step.attention_avoided_flops.is_some())
                .then(|| runs.iter().map(avoided_in).collect()),
            performance_passed: has_ranks
                && rank_median_tflops.iter().all(|&rate| Some(rate) > upstream.min_tflops)
                && denoise_cv.is_some_and(|cv| Some(cv) <= upstream.max_cv),
            quality_status: "requires_separate_numerical_and_human_review".into(),
            rank_median_tflops,
            denoise_seconds,
            denoise_cv,
            peak_allocated_bytes,
        }
    }
}
