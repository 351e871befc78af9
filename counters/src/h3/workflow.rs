//! The published ways to sample H3: the base model and its distilled adapters.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Positions::{self, Pinned, Uniform};
use crate::{Invalid, require};

/// The audio shift of every workflow.
pub const AUDIO_SHIFT: f64 = 3.0;

/// What a request is conditioned on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Text alone.
    T2va,
    /// Text and the first or last frame.
    Fl2va,
    /// Text and reference files.
    Ref2va,
}

impl Task {
    /// The name in records.
    pub fn name(self) -> &'static str {
        match self {
            Self::T2va => "t2va",
            Self::Fl2va => "fl2va",
            Self::Ref2va => "ref2va",
        }
    }

    /// The set of weights that serves this task.
    pub fn partition(self) -> &'static str {
        if self == Self::Ref2va { "ref2va" } else { "fl2va" }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Which layers an adapter's low-rank pairs attach to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LoraTargets {
    /// Q, K and V each with their own A; out, fc1 and fc2; in every block.
    Lightx2v,
    /// QKV as one pair; out, fc1 and fc2; and every AdaLN projection.
    Flashgen,
}

/// Low-rank products that run at inference time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Lora {
    /// Where they attach.
    pub targets: LoraTargets,
    /// Rows of each A.
    pub rank: u64,
}

impl Lora {
    /// Refuses a rank that no adapter has.
    pub fn validate(self) -> Result<Self, Invalid> {
        require!((1..=4096).contains(&self.rank), "a LoRA rank is from 1 to 4096, not {}", self.rank);
        Ok(self)
    }
}

/// A schedule with the adapter that was distilled for it.
#[derive(Debug, PartialEq)]
pub struct Workflow {
    /// The name on the command line and in records.
    pub name: &'static str,
    /// The part of the adapter's file name that identifies it.
    pub file_tag: &'static str,
    /// Upstream's class for the adapter; `None` for the base model.
    pub adapter_class: Option<&'static str>,
    /// The tasks that it serves.
    pub tasks: &'static [Task],
    /// Its positions; only the base model accepts another number of them.
    pub positions: Positions,
    /// Its video shift.
    pub video_shift: f64,
    /// Its run-time products.
    pub lora: Option<Lora>,
    /// The products are scaled by this over the rank.
    pub lora_alpha: f64,
}

const fn lightx2v(file_tag: &'static str, tasks: &'static [Task], calls: u64, video_shift: f64) -> Workflow {
    Workflow {
        name: file_tag,
        file_tag,
        adapter_class: Some("TurboSpec"),
        tasks,
        positions: Uniform(calls + 1),
        video_shift,
        lora: Some(Lora { targets: LoraTargets::Lightx2v, rank: 128 }),
        lora_alpha: 8.0,
    }
}

const FRAMES: &[Task] = &[Task::T2va, Task::Fl2va];
const REFERENCES: &[Task] = &[Task::Ref2va];

/// Every workflow, the base model first.
pub static WORKFLOWS: [Workflow; 11] = [
    Workflow {
        adapter_class: None,
        lora: None,
        ..lightx2v("base", &[Task::T2va, Task::Fl2va, Task::Ref2va], 49, 12.0)
    },
    Workflow { name: "lightx2v-4", ..lightx2v("fl2v_turbo_4step_v1.2_768p", FRAMES, 4, 6.0) },
    Workflow { name: "lightx2v-8", ..lightx2v("fl2v_turbo_8step_v1.0_768p", FRAMES, 8, 6.0) },
    Workflow {
        name: "flashgen",
        file_tag: "flashgen",
        adapter_class: Some("FlashGenSpec"),
        tasks: &[Task::T2va],
        positions: Pinned(&[1.0, 0.7, 0.4, 0.15, 0.0]),
        video_shift: 12.0,
        lora: Some(Lora { targets: LoraTargets::Flashgen, rank: 64 }),
        lora_alpha: 64.0,
    },
    // Its edits are added to the weights at load time, so nothing extra runs.
    Workflow {
        name: "fasth3",
        file_tag: "fasth3",
        adapter_class: Some("FastH3Spec"),
        tasks: &[Task::T2va],
        positions: Pinned(&[0.999, 0.749, 0.5, 0.25, 0.0]),
        video_shift: 12.0,
        lora: None,
        lora_alpha: 64.0,
    },
    lightx2v("fl2v_turbo_4step_v0.1", FRAMES, 4, 12.0),
    Workflow { lora_alpha: 128.0, ..lightx2v("fl2v_turbo_4step_v1.0_768p", FRAMES, 4, 6.0) },
    Workflow { lora_alpha: 128.0, ..lightx2v("fl2v_turbo_4step_v1.1_768p", FRAMES, 4, 6.0) },
    lightx2v("fl2v_turbo_8step_v1.0", FRAMES, 8, 12.0),
    lightx2v("ref2v_turbo_4step_v0.1", REFERENCES, 4, 12.0),
    lightx2v("ref2v_turbo_8step_v1.0_768p", REFERENCES, 8, 6.0),
];

fn folded(name: &str) -> String {
    name.to_lowercase().replace('-', "_")
}

impl Workflow {
    /// The model with no adapter.
    pub fn base() -> &'static Self {
        &WORKFLOWS[0]
    }

    /// The workflow with this name or file tag, whatever the letter case or separator.
    pub fn named(name: &str) -> Option<&'static Self> {
        let name = folded(name);
        WORKFLOWS.iter().find(|workflow| name == folded(workflow.name) || name == workflow.file_tag)
    }

    /// The adapter whose tag is in the last component of `path`.
    pub fn of_adapter_file(path: &str) -> Option<&'static Self> {
        let file = folded(path.trim_end_matches('/').rsplit(['/', '\\']).next().unwrap_or(path));
        let adapters = WORKFLOWS.iter().filter(|workflow| workflow.adapter_class.is_some());
        adapters
            .filter(|workflow| file.contains(workflow.file_tag))
            .max_by_key(|workflow| workflow.file_tag.len())
    }
}
