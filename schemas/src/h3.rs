//! What a recorded request means for H3. The runner and the evaluator read it the same way.

use flopgate_counters::h3::{AUDIO_SHIFT, Canvas, FPS, Reference, Rows, Task, Workflow};
use flopgate_counters::{Invalid, Positions, Schedule};

use crate::record::{Request, SeededInputs};

/// A request that H3 can serve.
#[derive(Debug, Clone, PartialEq)]
pub struct H3Request {
    /// The loaded adapter, or the base model.
    pub workflow: &'static Workflow,
    /// Whether the adapter and its schedule apply; a scale of 0 bypasses both.
    pub adapter_active: bool,
    /// What it is conditioned on.
    pub task: Task,
    /// The output.
    pub canvas: Canvas,
    /// The sigmas.
    pub schedule: Schedule,
    /// The sequence, if the request declares its inputs' sizes.
    pub rows: Option<Rows>,
}

fn refuse<T>(message: String) -> Result<T, Invalid> {
    Err(Invalid(message))
}

impl H3Request {
    /// Interprets `request` for an engine that has `workflow` loaded, or says why it would refuse.
    pub fn new(request: &Request, workflow: &'static Workflow, task: Task) -> Result<Self, Invalid> {
        let sampling = &request.sampling;
        if u64::from(sampling.fps) != FPS || sampling.num_outputs_per_prompt != 1 {
            let (outputs, fps) = (sampling.num_outputs_per_prompt, sampling.fps);
            return refuse(format!("H3 makes one clip at {FPS} fps, not {outputs} at {fps} fps"));
        }
        let canvas = Canvas::new(sampling.width.into(), sampling.height.into(), sampling.requested_frames())?;
        let name = workflow.name;
        let has_adapter = workflow.adapter_class.is_some();
        if !sampling.lora_scale.is_finite()
            || has_adapter && workflow.lora.is_none() && sampling.lora_scale != 1.0
        {
            return refuse(format!("{name} cannot take a LoRA scale of {}", sampling.lora_scale));
        }

        let adapter_active = has_adapter && sampling.lora_scale != 0.0;
        let sampled = if adapter_active { workflow } else { Workflow::base() };
        let steps = u64::from(sampling.num_inference_steps);
        let positions = if adapter_active { workflow.positions } else { Positions::Uniform(steps) };
        if positions.api_steps() != steps {
            return refuse(format!("{name} needs {} steps, not {steps}", positions.api_steps()));
        }
        if !sampled.tasks.contains(&task) {
            return refuse(format!("{name} does not serve the task {task}"));
        }
        let extra = &sampling.extra_args;
        let schedule = Schedule::new(
            positions,
            extra.flow_shift.unwrap_or(sampled.video_shift),
            extra.audio_flow_shift.unwrap_or(AUDIO_SHIFT),
        )?;
        let rows = request.seeded_inputs.as_ref().map(|inputs| inputs.rows(canvas, task)).transpose()?;
        Ok(Self { workflow, adapter_active, task, canvas, schedule, rows })
    }
}

impl SeededInputs {
    /// The task that these inputs make.
    pub fn task(&self) -> Task {
        if !self.references.is_empty() || self.reference_video_rows.or(self.reference_audio_rows).is_some() {
            Task::Ref2va
        } else if self.keyframes > 0 {
            Task::Fl2va
        } else {
            Task::T2va
        }
    }

    fn rows(&self, canvas: Canvas, task: Task) -> Result<Rows, Invalid> {
        if self.keyframes > 2 || self.keyframes > 0 && self.task() == Task::Ref2va {
            return refuse("a request takes at most two keyframes, and none beside references".into());
        }
        if self.task() != task {
            return refuse(format!("the inputs are those of {}, but the task is {task}", self.task()));
        }
        if !self.references.is_empty() {
            let count = |kind: fn(&&Reference) -> bool| self.references.iter().filter(kind).count() as u64;
            Reference::validate_counts(
                count(|reference| matches!(reference, Reference::Image(_))),
                count(|reference| matches!(reference, Reference::Video(..))),
                count(|reference| matches!(reference, Reference::Audio(_))),
            )?;
        }
        let unshaped = Rows {
            condition_video: self.reference_video_rows.unwrap_or(0).into(),
            condition_audio: self.reference_audio_rows.unwrap_or(0).into(),
            ..Rows::default()
        };
        let target = canvas.rows(self.text_tokens.into(), self.keyframes.into()).plus(unshaped);
        let rows = self.references.iter().map(|reference| reference.rows()).fold(target, Rows::plus);
        let rows = Rows { text: self.text_rows.map_or(rows.text, u64::from), ..rows };
        rows.validate().map(|()| rows)
    }
}
