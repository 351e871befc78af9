//! How a record says that it ran. It is checked against this, never excused by it.

use std::fmt;

use flopgate_counters::h3::{Architecture, Lora};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The family that has an analytic plan.
pub const H3_FAMILY: &str = "h3";

/// The choices that decide what work to expect.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Declaration {
    /// What ran.
    pub model: Model,
    /// How the ranks divide the work.
    pub parallel_layout: ParallelLayout,
    /// Whether an adapter's products run.
    pub adapters: AdapterMode,
    /// The live adapter's shape.
    pub lora: Option<Lora>,
    /// How often the text is projected and refined.
    pub text_path: TextPath,
    /// Denoiser calls in each step: 2 for unbatched classifier-free guidance.
    pub calls_per_step: u32,
    /// Whether the output has sound.
    pub audio: bool,
    /// Where the FLOP counts come from.
    pub counts: Counts,
    /// Backends that may run beside the configured one, such as for cross-attention.
    pub other_backends: Vec<String>,
    /// Whether ranks shared a card, so that no rate is a per-card rate.
    pub shared_device: bool,
    /// The state of prompt and conditioning caches, in the engine's words.
    pub cache_condition: String,
    /// Measured requests after the warmup.
    pub measured_runs: u32,
    /// Requests that the engine served before this warmup, for counting or for earlier cases.
    pub earlier_requests: u32,
}

impl Declaration {
    /// Executions of blocks in `step` when no cache skips any.
    pub fn blocks_due(&self, blocks_per_call: u32, step: usize) -> u64 {
        let refiners = self.model.architecture.as_ref().map_or(0, |model| model.refiner_blocks);
        let done = if self.text_path == TextPath::Once && step > 0 { refiners } else { 0 };
        u64::from(blocks_per_call).saturating_sub(done) * u64::from(self.calls_per_step)
    }

    /// What a file in upstream's layout implies.
    pub fn upstream() -> Self {
        Self {
            model: Model {
                family: H3_FAMILY.into(),
                architecture: Some(Architecture::RELEASED),
                weights: Weights::Checkpoint,
            },
            parallel_layout: ParallelLayout::Tensor,
            adapters: AdapterMode::Live,
            lora: None,
            text_path: TextPath::EveryStep,
            calls_per_step: 1,
            audio: true,
            counts: Counts::Measured,
            other_backends: Vec::new(),
            shared_device: false,
            cache_condition: "undeclared".into(),
            measured_runs: 3,
            earlier_requests: 0,
        }
    }
}

/// The denoiser.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Model {
    /// `h3`, or any other name for a model with no plan.
    pub family: String,
    /// The dimensions of an H3 model.
    pub architecture: Option<Architecture>,
    /// Where the weights came from.
    pub weights: Weights,
}

impl Model {
    /// Whether H3's rules apply.
    pub fn is_h3(&self) -> bool {
        self.family.eq_ignore_ascii_case(H3_FAMILY) || self.architecture.is_some()
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.architecture {
            Some(architecture) => architecture.fmt(f)?,
            None => f.write_str(&self.family)?,
        }
        f.write_str(if self.weights == Weights::Seeded { ", seeded weights" } else { "" })
    }
}

/// The origin of the weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Weights {
    /// Loaded from files.
    Checkpoint,
    /// Pseudo-random: the work is real and the output means nothing.
    Seeded,
    /// The engine did not say.
    #[default]
    Undeclared,
}

/// How ranks divide the work.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ParallelLayout {
    /// By heads and columns. Each rank is audited.
    #[default]
    Tensor,
    /// By rows. Only the total over ranks is audited.
    Sequence,
    /// Any other way. Only the total over ranks is audited.
    Other,
}

/// Whether an adapter's products run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AdapterMode {
    /// Beside the base layers, in every call.
    #[default]
    Live,
    /// Added to the weights beforehand, so they cost nothing.
    Merged,
}

/// How often the text is projected and refined.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TextPath {
    /// In every call.
    #[default]
    EveryStep,
    /// In the first call only.
    Once,
}

/// Where the FLOP counts come from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Counts {
    /// Hooks counted them in the timed request.
    Measured,
    /// Hooks counted them in an untimed request; the timed one proved the same shapes and blocks.
    CarriedOver,
    /// The engine is a black box: the record has no ranks, and any FLOPs shown are modelled.
    #[default]
    None,
}
