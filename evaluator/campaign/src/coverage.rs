//! Whether a measurement is of a required cell.

use std::path::Path;

use flopgate_acceptance::{Evidence, Summary};
use flopgate_counters::h3::{AUDIO_SHIFT, Architecture, Workflow};
use flopgate_schemas::record::{AdapterMode, CacheConfig, TextPath};
use serde_json::{Map, Value, json};

use crate::{Cell, Row};

/// What a measurement ran, under the keys of a contract. A key that its record cannot show is absent.
pub(crate) fn settings(evidence: &Evidence, summary: &Summary) -> Value {
    let (run, declared) = (evidence.first(), &evidence.declaration);
    let (config, sampling, inputs) = (&run.config, &run.request.sampling, run.request.seeded_inputs.as_ref());
    // A request can turn the configured cache on or off, so the ranks are asked where there are any.
    let (cache, cache_config) = match evidence.first_rank().map(|rank| &rank.denoise_workload) {
        Some(ran) => (ran.cache_algorithm.map(|cache| cache.to_string()), ran.cache_config.as_ref()),
        None => (config.cache_backend.clone().filter(|name| name != "none"), config.cache_config.as_ref()),
    };
    let (extra, images) = (&sampling.extra_args, run.request.media.counts()[0]);
    let workflow = summary.workflow.and_then(Workflow::named);
    let mut settings = json!({
        "model": config.model, "architecture": summary.model.architecture, "workflow": summary.workflow,
        "tp": config.tensor_parallel_size, "attention": config.attention_backend,
        "option": config.options, "runs": evidence.runs().len(),
        "sparse_top_k": config.attention_algorithm().1,
        "cache": cache,
        "cache_threshold": cache_config.and_then(CacheConfig::threshold),
        "width": sampling.width, "height": sampling.height, "frames": sampling.requested_frames(), "fps": sampling.fps,
        "steps": sampling.num_inference_steps, "seed": sampling.seed, "prompt": run.request.prompt,
        "video_shift": extra.flow_shift.or(workflow.map(|workflow| workflow.video_shift)),
        "audio_shift": extra.audio_flow_shift.or(workflow.map(|_| AUDIO_SHIFT)),
        "keyframes": inputs.map_or(images, |inputs| inputs.keyframes.into()),
        "ref": inputs.map_or(&[][..], |inputs| &inputs.references),
        "adapter": config.lora_path, "lora_scale": sampling.lora_scale,
        "text_once": declared.text_path == TextPath::Once,
    });
    let text_rows = summary.rows.map(|rows| rows.text);
    // A workflow without a LoRA runs the same whether it is called merged or not.
    let has_lora = workflow.is_none_or(|workflow| workflow.lora.is_some());
    let where_known = [
        ("device", json!(config.device.as_deref().or(evidence.is_upstream().then_some("cuda")))),
        ("dtype", json!(config.dtype)),
        ("text_rows", json!(text_rows)),
        (
            "text_tokens",
            json!(inputs.map(|inputs| inputs.text_tokens.into()).or(text_rows.filter(|_| images == 0))),
        ),
        ("merge_adapter", json!(has_lora.then_some(declared.adapters == AdapterMode::Merged))),
        ("lora_rank", json!(declared.lora.map(|lora| lora.rank))),
    ];
    where_known
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .for_each(|(key, value)| settings[key] = value);
    settings
}

/// A cell, under the same keys. Null leaves a key open.
pub(crate) struct Wanted<'a> {
    cell: &'a Cell,
    keys: Map<String, Value>,
}

impl<'a> Wanted<'a> {
    pub fn of(cell: &'a Cell) -> Self {
        let mut workload = cell.contract.workload.clone();
        // A workflow means its own schedule: two steps are no stand-in for fifty.
        if let Some(workflow) = workload.workflow.as_deref().and_then(Workflow::named) {
            workload = workload.scheduled(workflow);
            workload.workflow = Some(workflow.name.into());
        }
        let parts = [json!(workload), json!(cell.contract.engine), json!(cell.contract.outside)];
        let keys = parts.iter().filter_map(Value::as_object).flatten();
        Self { cell, keys: keys.map(|(key, value)| (key.clone(), value.clone())).collect() }
    }

    /// What the record cannot show, the folder's name must.
    pub fn is_met_by(&self, row: &Row) -> bool {
        let (engine, has_name) =
            (&self.cell.contract.engine, Path::new(&row.measurement).ends_with(&self.cell.name));
        let Some(found) = row.settings.as_object() else { return has_name };
        let fold = |text: &str| text.to_lowercase().replace('-', "_");
        let is_told_apart = |key: &String| has_name || !self.cell.axes.contains(key);
        let agrees = |(key, wanted): (&String, &Value)| match (key.as_str(), wanted, found.get(key)) {
            (_, _, None) => is_told_apart(key),
            // A worker may cache or skip tiles of its own accord. Otherwise such a run is no stand-in for a plain one.
            ("cache" | "sparse_top_k", Value::Null, _)
                if has_name && !self.cell.contract.outside.command.is_empty() =>
            {
                true
            }
            ("cache", Value::Null, Some(found)) => found.is_null() || engine.cache_threshold.is_some(),
            ("sparse_top_k", Value::Null, Some(found)) => {
                found.is_null() || engine.attention.as_deref() == Some("FASTVIDEO_VSA")
            }
            (_, Value::Null, _) => true,
            ("attention", auto, _) if auto == "auto" => is_told_apart(key),
            ("runs", wanted, Some(found)) => found.as_u64() >= wanted.as_u64(),
            // The same file lies elsewhere on another host.
            ("adapter", Value::String(wanted), Some(Value::String(found))) => {
                Path::new(wanted).file_name() == Path::new(found).file_name() && is_told_apart(key)
            }
            ("model", Value::String(name), Some(own)) => {
                own == name
                    || Architecture::named(name).is_some_and(|model| json!(model) == found["architecture"])
            }
            (_, Value::String(wanted), Some(Value::String(found))) => fold(wanted) == fold(found),
            (_, wanted, Some(found)) => wanted == found,
        };
        self.keys.iter().all(agrees)
    }
}
