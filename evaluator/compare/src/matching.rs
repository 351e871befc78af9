//! Whether two sides did the same job.

use flopgate_schemas::json::{abridged, differences};
use flopgate_schemas::{Checks, Rule};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Side, Targets};

pub(crate) const MATCHED: Rule = Rule {
    name: "matched-pair",
    explanation: "Both sides have the same request, schedule, hardware and timing boundary, and the same work where the \
        algorithm is the same. Only the backend, kernels, commit and sources may differ unasked. Four steps against \
        eight is another job, not a speed-up.",
    help: "Measure both alike, or name what differs on purpose: --allow FIELD, or cache, sparsity, precision, \
        parallelism, schedule or hardware.",
};

/// What a pull request or another backend changes, and what only describes the measuring.
const FREE: [&str; 10] = [
    "config.attention_backend",
    "config.attention_query_tile",
    "workload.actual_backends",
    "declaration.other_backends",
    "declaration.counts",
    "declaration.measured_runs",
    "declaration.earlier_requests",
    "provenance",
    "kernels",
    "software",
];
/// Weights are no part of the software.
const WEIGHTS: &str = "provenance.checkpoints_sha256";
const WORK: &str = "useful_flops";
const ACCOUNTING: &str = "workload.work_accounting";

/// Fields that change together. Allowing the group, or any one of them, allows them all.
const GROUPS: [(&str, &[&str]); 5] = [
    (
        "cache",
        &[
            "config.cache_backend",
            "config.cache_config",
            "request.sampling.quality",
            "workload.cache_algorithm",
            "workload.cache_config",
        ],
    ),
    (
        "sparsity",
        &["config.sparse_top_k", "config.vsa_topk", "workload.attention_algorithm", "workload.sparse_config"],
    ),
    ("precision", &["config.dtype", "config.transformer_path", "config.int8_weight_layout"]),
    (
        "parallelism",
        &["config.tensor_parallel_size", "declaration.parallel_layout", "declaration.shared_device"],
    ),
    (
        "schedule",
        &[
            "config.workflow",
            "config.lora_path",
            "request.sampling.num_inference_steps",
            "request.sampling.extra_args.flow_shift",
            "workload.adapter",
            "workload.video_sigmas",
            "workload.audio_sigmas",
            "declaration.lora",
            "declaration.adapters",
            "steps",
        ],
    ),
];
/// The flags' names for fields.
const SPELLINGS: [(&str, &str); 3] =
    [("tp", "parallelism"), ("cache_threshold", "cache"), ("gpus", "hardware")];

/// One field that differs.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct FieldChange {
    /// Its path.
    pub field: String,
    /// Null if absent.
    pub baseline: Value,
    /// Null if absent.
    pub candidate: Value,
    /// Whether it may differ.
    pub allowed: bool,
}

fn is_under(field: &str, parent: &str) -> bool {
    field.strip_prefix(parent).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether `name` is the field, something above it, or its last part.
fn names(name: &str, field: &str) -> bool {
    is_under(field, name) || field.strip_suffix(name).is_some_and(|rest| rest.ends_with('.'))
}

fn allows(name: &str, field: &str) -> bool {
    let name = name.to_lowercase().replace('-', "_");
    let name = SPELLINGS.iter().find(|(flag, _)| *flag == name).map_or(&*name, |(_, group)| group);
    let through_group = GROUPS.iter().any(|(group, members)| {
        // An adapter's file alone, or a parent such as `config`, is not the whole group.
        let is_named = *group == name
            || name != "config.lora_path"
                && name != "lora_path"
                && members.iter().any(|member| member.ends_with(name) && names(name, member));
        is_named && members.iter().any(|member| is_under(field, member))
    });
    through_group || names(name, &field.to_lowercase())
}

fn comparable(side: &Side) -> Value {
    let mut fields = Value::from(side.fields.clone());
    fields["timing_boundary"] = side.boundary.clone().into();
    // Newer engines spell out defaults that older ones lack.
    if let Some(Value::Object(config)) = fields.get_mut("config") {
        config.retain(|key, value| !(key == "cache_backend" && value == "none" || *value == json!({})));
    }
    fields
}

/// Lists every field that differs, and rejects those that may not.
pub(crate) fn check(sides: [&Side; 2], targets: &Targets, checks: &mut Checks) -> Vec<FieldChange> {
    let [baseline, candidate] = sides.map(comparable);
    for (side, fields, own) in
        [(sides[0], &baseline, &targets.baseline), (sides[1], &candidate, &targets.candidate)]
    {
        for (field, expected) in targets.both.iter().chain(own) {
            let found = field.split('.').fold(fields, |value, key| &value[key]);
            for difference in differences(field, expected, found) {
                checks.report(MATCHED.error(
                    &side.name,
                    &difference.path,
                    format!("{difference} by the policy"),
                ));
            }
        }
    }

    let is_free = |field: &str| {
        FREE.iter().any(|free| is_under(field, free))
            && !is_under(field, WEIGHTS)
            && !targets.same.iter().any(|name| names(name, field))
    };
    let is_allowed = |field: &str| targets.allow.iter().any(|name| allows(name, field));
    let found = differences("", &baseline, &candidate);
    let has_other_work = found
        .iter()
        .any(|found| !is_free(&found.path) && ![WORK, ACCOUNTING, "hardware"].contains(&&*found.path));
    // A cache's hits and a sparse layer's pairs depend on the numbers, which a backend may round differently.
    let is_data_dependent =
        baseline["workload"]["work_accounting"].as_str().is_some_and(|id| !id.starts_with("dense"));
    let kinds = |fields: &Value| fields["hardware"].as_array().map(|cards| cards.first().cloned());
    let changes = found.into_iter().map(|found| {
        let allowed = is_free(&found.path)
            || is_allowed(&found.path)
            || match found.path.as_str() {
                // These follow from other fields, which answer for themselves.
                WORK => has_other_work || is_data_dependent,
                ACCOUNTING | "requested_frames" => true,
                "hardware" => {
                    is_allowed("config.tensor_parallel_size") && kinds(&baseline) == kinds(&candidate)
                }
                // Only one side has a lock file.
                path => path == WEIGHTS,
            };
        FieldChange { field: found.path, baseline: found.expected, candidate: found.found, allowed }
    });
    let changes: Vec<_> = changes.collect();
    for FieldChange { field, baseline, candidate, .. } in changes.iter().filter(|change| !change.allowed) {
        let message = format!(
            "is {}, but {} in the baseline; if that is meant, give --allow {field}",
            abridged(candidate),
            abridged(baseline)
        );
        checks.report(MATCHED.error(&sides[1].name, field, message));
    }
    changes
}
