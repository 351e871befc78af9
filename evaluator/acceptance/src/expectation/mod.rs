//! From a record to the H3 plan that it is held to.
//!
//! Upstream's files name no architecture and no row counts. Whatever has to be taken from the record
//! is bounded by the request, or a lie about the rows would make every count agree.

mod count;
mod rows;

use flopgate_counters::h3::{AUDIO_SHIFT, Architecture, Job, Plan, Task, WORKFLOWS, Workflow};
use flopgate_counters::{Flops, SparseKind, SparseScheme, Work};
use flopgate_schemas::h3::H3Request;
use flopgate_schemas::record::{
    AdapterMode, AttentionAlgorithm, Config, Declaration, DenoiseWorkload, ParallelLayout, RankRecord,
    Request, TextPath,
};

pub use count::{Decisions, merged};

/// Every segment starts a tile, so a record could earn pooled work by splitting the prefix finely.
const MAX_PREFIX_SEGMENTS: usize = 32;

/// What one request's record says about itself.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub config: &'a Config,
    pub request: &'a Request,
    /// Absent in upstream's layout.
    pub declaration: Option<&'a Declaration>,
    /// Any one rank; a black-box engine has none.
    pub rank: Option<&'a RankRecord>,
    /// The architecture that the user insists on.
    pub model: Option<&'a Architecture>,
}

/// A field that no H3 run could have written, and why.
#[derive(Debug)]
pub struct Impossible {
    pub path: &'static str,
    pub message: String,
}

fn impossible<T>(path: &'static str, message: impl ToString) -> Result<T, Impossible> {
    Err(Impossible { path, message: message.to_string() })
}

/// What should have run.
#[derive(Debug)]
pub struct Expectation {
    pub request: H3Request,
    pub plan: Plan,
    /// Whether the plan is for each rank, or for their sum.
    pub per_rank: bool,
}

impl Expectation {
    /// A layer's redundant work as planned, and if it runs whole on every rank. It is then credited
    /// the same, and the rest is a copy.
    pub fn redundant_counts(&self, work: &Work) -> [Flops; 2] {
        [work.redundant, work.redundant + (Flops::from(self.plan.job().ranks) - 1) * work.useful]
    }
}

impl<'a> Claim<'a> {
    fn workload(&self) -> Option<&'a DenoiseWorkload> {
        self.rank.map(|rank| &*rank.denoise_workload)
    }

    /// The plan, or `None` for a model that has none.
    pub fn expectation(&self) -> Result<Option<Expectation>, Impossible> {
        let implied = Declaration::upstream();
        let declared = self.declaration.unwrap_or(&implied);
        if !declared.model.is_h3() {
            return match self.model {
                Some(model) => {
                    impossible("declaration.model", format!("found {}, expected {model}", declared.model))
                }
                None => Ok(None),
            };
        }
        if declared.calls_per_step != 1 || !declared.audio {
            return impossible("declaration", "H3 makes one call a step and always has sound");
        }
        let request = self.h3_request()?;
        let architecture = self.architecture(request.workflow)?;
        let per_rank = declared.parallel_layout == ParallelLayout::Tensor && self.rank.is_some();
        let ranks = if per_rank { self.config.tensor_parallel_size.into() } else { 1 };
        architecture.validate(ranks).or_else(|error| impossible("config.tensor_parallel_size", error))?;
        let text_once = declared.text_path == TextPath::Once;
        let Some(rows) = rows::derive(self, &request, &architecture, text_once)? else { return Ok(None) };
        let live = declared.adapters == AdapterMode::Live && self.request.sampling.lora_scale != 0.0;
        let job = Job {
            sparse: self.sparse_scheme(&request, rows)?,
            lora: declared.lora.or(request.workflow.lora).filter(|_| live),
            schedule: request.schedule.clone(),
            architecture,
            rows,
            ranks,
            text_once,
        };
        let plan = Plan::new(job).or_else(|error| impossible("declaration", error))?;
        Ok(Some(Expectation { request, plan, per_rank }))
    }

    fn h3_request(&self) -> Result<H3Request, Impossible> {
        let extra = &self.request.sampling.extra_args;
        let task = extra.task.unwrap_or_else(|| match &self.request.seeded_inputs {
            Some(inputs) => inputs.task(),
            None if self.config.partition.as_deref() == Some(Task::Ref2va.partition()) => Task::Ref2va,
            None if self.request.media.counts()[0] > 0 => Task::Fl2va,
            None => Task::T2va,
        });
        let request = H3Request::new(self.request, self.workflow(task)?, task)
            .or_else(|error| impossible("request.sampling", error))?;
        let shifts =
            [(extra.flow_shift, request.workflow.video_shift), (extra.audio_flow_shift, AUDIO_SHIFT)];
        match shifts.into_iter().find(|&(asked, own)| asked.is_some_and(|asked| asked != own)) {
            Some((Some(asked), own)) if self.declaration.is_none() && request.adapter_active => impossible(
                "request.sampling.extra_args",
                format!("found a shift of {asked}, expected the adapter's {own}"),
            ),
            _ => Ok(request),
        }
    }

    fn workflow(&self, task: Task) -> Result<&'static Workflow, Impossible> {
        if let Some(name) = self.config.workflow.as_ref().filter(|_| self.declaration.is_some()) {
            return Workflow::named(name)
                .map_or_else(|| impossible("config.workflow", format!("`{name}` is unknown")), Ok);
        }
        let Some(file) = &self.config.lora_path else { return Ok(Workflow::base()) };
        // A folder or a renamed file says nothing, so the recorded class and sigmas choose.
        let by_record = || {
            let workload = self.workload()?;
            let class = workload.adapter.as_deref()?;
            let misfit = |workflow: &&'static Workflow| {
                let request = H3Request::new(self.request, workflow, task);
                request.map_or(2, |request| {
                    u8::from(!sigmas_agree(&workload.video_sigmas, &request.schedule.video))
                })
            };
            WORKFLOWS.iter().filter(|workflow| workflow.adapter_class == Some(class)).min_by_key(misfit)
        };
        let found = Workflow::of_adapter_file(file).or_else(by_record);
        found.map_or_else(
            || impossible("config.lora_path", "neither the file nor the workload names a known adapter"),
            Ok,
        )
    }

    fn architecture(&self, workflow: &Workflow) -> Result<Architecture, Impossible> {
        let Some(declared) = self.declaration else {
            let base = self.model.cloned().unwrap_or(Architecture::RELEASED);
            let has_time_mlp =
                |rank: &RankRecord| rank.denoise_flops_by_layer.contains_key("time_embedder.proj_in");
            let pruned = self.config.transformer_path.is_some() && !self.rank.is_some_and(has_time_mlp);
            let curve = base.adaln_curve_dim.or(Architecture::PRUNED.adaln_curve_dim.filter(|_| pruned));
            return Ok(Architecture {
                adaln_curve_dim: curve.filter(|_| workflow.name != "flashgen"),
                ..base
            });
        };
        let found = declared.model.architecture.clone().unwrap_or(Architecture::RELEASED);
        let name = self.config.model.trim_end_matches('/');
        let named = Architecture::named(name)
            .or(name.ends_with("MiniMaxAI/MiniMax-H3").then_some(Architecture::RELEASED));
        match [self.model, named.as_ref()].into_iter().flatten().find(|model| model.dense() != found.dense())
        {
            Some(model) => {
                impossible("declaration.model.architecture", format!("found {found}, expected {model}"))
            }
            None => Ok(found),
        }
    }

    fn sparse_scheme(
        &self,
        request: &H3Request,
        rows: flopgate_counters::h3::Rows,
    ) -> Result<Option<SparseScheme>, Impossible> {
        const PATH: &str = "ranks[0].denoise_workload.sparse_config";
        let Some(workload) = self.workload() else { return Ok(None) };
        let kind = match workload.attention_algorithm {
            AttentionAlgorithm::Dense => return Ok(None),
            AttentionAlgorithm::Vsa => SparseKind::Vsa,
            AttentionAlgorithm::BlockTopk => SparseKind::BlockTopK,
        };
        let Some(config) = &workload.sparse_config else { return impossible(PATH, "is missing") };
        let (shape, grid) = (config.video_shape.map(u64::from), request.canvas.grid());
        if shape != grid {
            return impossible(
                PATH,
                format!("found a video of {shape:?} rows, expected the request's {grid:?}"),
            );
        }
        let prefix: Vec<u64> = config.prefix_segments.iter().map(|&rows| rows.into()).collect();
        let before_video = rows.used() - rows.video;
        let fits = match request.task {
            Task::T2va => prefix == [rows.text, rows.audio],
            _ => {
                prefix.len() <= MAX_PREFIX_SEGMENTS
                    && !prefix.contains(&0)
                    && prefix.iter().sum::<u64>() == before_video
            }
        };
        if !fits {
            return impossible(
                PATH,
                format!("the prefix is not the {before_video} rows of text, conditions and audio"),
            );
        }
        Ok(Some(SparseScheme { kind, top_k: config.topk.into(), prefix, grid }))
    }
}

/// Whether two schedules are the same, in single or in double precision.
pub fn sigmas_agree(found: &[f64], expected: &[f64]) -> bool {
    found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-6)
}
