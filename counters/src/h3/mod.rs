//! MiniMax H3: its dimensions, request geometry, workflows and analytic plan.

mod architecture;
mod plan;
mod reference;
mod rows;
mod workflow;

pub use architecture::Architecture;
pub use plan::{Block, Count, Job, Layer, LayerKind, Plan, RowSource};
pub use reference::Reference;
pub use rows::{Canvas, FPS, MAX_ROWS, ROW_ALIGNMENT, Rows};
pub use workflow::{AUDIO_SHIFT, Lora, LoraTargets, Task, WORKFLOWS, Workflow};
