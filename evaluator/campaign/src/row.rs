//! One measurement, reduced to a line of the table.

use std::path::Path;

use flopgate_acceptance::statistics::range;
use flopgate_acceptance::{Evaluation, Evidence, Summary};
use flopgate_counters::h3::{LayerKind, Workflow};
use flopgate_schemas::record::{AdapterMode, TextPath};
use flopgate_schemas::{Severity, Verdict};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Cell;

/// One measurement. Rejected evidence has only its name, verdict and reason.
#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
pub struct Row {
    /// Its directory.
    pub measurement: String,
    /// `passed`, `failed`, `rejected` or `inconclusive`.
    pub verdict: &'static str,
    /// The first reason that it did not pass.
    pub reason: Option<String>,
    /// As configured.
    pub model: Option<String>,
    /// What was recounted, and whether its weights were seeded.
    pub architecture: Option<String>,
    /// The H3 workflow.
    pub workflow: Option<String>,
    /// Ranks.
    pub tp: Option<u64>,
    /// The backends that ran.
    pub attention: Option<String>,
    /// Width, height and frames as requested.
    pub shape: Option<String>,
    /// The device and the type of its products.
    pub hardware: Option<String>,
    /// Calls of the denoiser.
    pub calls: Option<u64>,
    /// The median.
    pub denoise_seconds: Option<f64>,
    /// The median.
    pub request_seconds: Option<f64>,
    /// Divided by n.
    pub population_cv: Option<f64>,
    /// The slowest rank's median.
    pub useful_tflops: Option<f64>,
    /// That rate over the card's peak.
    pub mfu: Option<f64>,
    /// The largest allocator peak.
    pub peak_bytes: Option<u64>,
    /// The mean of a request.
    pub energy_joules: Option<f64>,
    /// Useful work in attention, a rank, in 10^12 FLOPs.
    pub attention_tflop: Option<f64>,
    /// Useful work in all other products, a rank.
    pub projection_tflop: Option<f64>,
    /// What the fit over similar cells predicts.
    pub fitted_seconds: Option<f64>,
    #[serde(skip)]
    pub(crate) outcome: Option<Verdict>,
    /// What it ran, under the keys of a contract.
    #[serde(skip)]
    settings: Value,
}

fn settings(evidence: &Evidence, summary: &Summary) -> Value {
    let (run, declared) = (evidence.first(), &evidence.declaration);
    let (config, sampling, inputs) = (&run.config, &run.request.sampling, run.request.seeded_inputs.as_ref());
    let cache = config.cache_config.as_ref();
    json!({
        "model": config.model, "workflow": summary.workflow, "tp": config.tensor_parallel_size, "attention": config.attention_backend,
        "device": config.device, "dtype": config.dtype, "sparse_top_k": config.attention_algorithm().1, "option": config.options,
        "cache": config.cache_backend.as_ref().filter(|name| *name != "none"),
        "cache_threshold": cache.and_then(|cache| cache.residual_diff_threshold.or(cache.rel_l1_thresh)),
        "width": sampling.width, "height": sampling.height, "frames": sampling.requested_frames(), "steps": sampling.num_inference_steps,
        "seed": sampling.seed, "prompt": run.request.prompt, "lora_scale": sampling.lora_scale, "video_shift": sampling.extra_args.flow_shift,
        "text_tokens": inputs.map(|inputs| inputs.text_tokens), "keyframes": inputs.map(|inputs| inputs.keyframes),
        "merge_adapter": declared.adapters == AdapterMode::Merged, "text_once": declared.text_path == TextPath::Once,
        "lora_rank": declared.lora.map(|lora| lora.rank),
        "architecture": summary.model.architecture,
    })
}

impl Row {
    pub(crate) fn of(result: &Evaluation) -> Self {
        let error = result.judgement.findings.iter().find(|finding| finding.severity == Severity::Error);
        let row = Self {
            measurement: result.measurement.clone(),
            verdict: result.judgement.verdict.name(),
            outcome: Some(result.judgement.verdict),
            reason: error.map(|finding| format!("[{}] {finding}", finding.rule)),
            ..Self::default()
        };
        let (Some(evidence), Some(performance), Some(summary)) =
            (&result.evidence, &result.performance, &result.summary)
        else {
            return row;
        };
        let (run, rank) = (evidence.first(), evidence.first_rank());
        let (sampling, ranks) = (&run.request.sampling, run.config.tensor_parallel_size);
        let work = |is_attention: bool| {
            let kinds = summary
                .flops_by_kind
                .iter()
                .filter(|&(&kind, _)| (kind == LayerKind::Attention) == is_attention);
            rank.map(|_| kinds.map(|(_, flops)| flops.0).sum::<u128>() as f64 / 1e12 / f64::from(ranks))
        };
        let hardware: Vec<_> = run
            .devices
            .first()
            .map(|device| device.name.clone())
            .into_iter()
            .chain(run.config.dtype.clone())
            .collect();
        Self {
            model: Some(run.config.model.clone()),
            architecture: Some(summary.model.to_string()),
            workflow: summary.workflow.map(String::from),
            tp: Some(ranks.into()),
            attention: rank.map(|rank| rank.denoise_workload.actual_backends.join(" + ")),
            shape: Some(format!("{}x{}x{}", sampling.width, sampling.height, sampling.requested_frames())),
            hardware: (!hardware.is_empty()).then(|| hardware.join(", ")),
            calls: rank.map(|rank| rank.dit_calls.into()),
            denoise_seconds: summary.median_denoise_seconds,
            request_seconds: Some(summary.median_request_seconds),
            population_cv: summary.population_cv,
            useful_tflops: rank.map(|_| range(&performance.rank_median_tflops).0),
            mfu: summary.mfu,
            peak_bytes: summary.peak_bytes,
            energy_joules: summary.energy_joules_per_request,
            attention_tflop: work(true),
            projection_tflop: work(false),
            settings: settings(evidence, summary),
            ..row
        }
    }

    /// Whether this is a measurement of `cell`. What the record cannot show, the folder's name must.
    pub(crate) fn covers(&self, cell: &Cell, wanted: &serde_json::Map<String, Value>) -> bool {
        let has_name = Path::new(&self.measurement).ends_with(&cell.name);
        let Some(found) = self.settings.as_object() else { return has_name };
        let fold = |text: &str| text.to_lowercase().replace('-', "_");
        let agrees = |(key, wanted): (&String, &Value)| match (key.as_str(), wanted, found.get(key)) {
            (_, _, None) => has_name || !cell.axes.contains(key),
            // A cached or sparse run is no stand-in for a plain one.
            ("cache", Value::Null, Some(found)) => {
                found.is_null() || cell.contract.engine.cache_threshold.is_some()
            }
            ("sparse_top_k", Value::Null, Some(found)) => {
                found.is_null()
                    || has_name
                    || cell.contract.engine.attention.as_deref() == Some("FASTVIDEO_VSA")
            }
            (_, Value::Null | Value::Bool(false), _) => true,
            ("workflow", Value::String(name), Some(found)) => {
                Workflow::named(name).is_some_and(|workflow| *found == workflow.name)
            }
            ("model", Value::String(name), Some(own)) => {
                own == name
                    || flopgate_counters::h3::Architecture::named(name)
                        .is_some_and(|model| json!(model) == found["architecture"])
            }
            (_, Value::String(wanted), Some(Value::String(found))) => fold(wanted) == fold(found),
            (_, wanted, Some(found)) => wanted == found,
        };
        wanted.iter().all(agrees)
    }
}
