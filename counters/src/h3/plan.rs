//! What should run for a request, from the architecture alone.

use std::fmt;

use schemars::JsonSchema;
use serde::Serialize;

use super::{Architecture, Lora, LoraTargets, Rows};
use crate::{Flops, Invalid, Op, Rank, Schedule, SparseCall, SparseKind, SparseScheme, Work, require};

/// Everything that decides the count.
#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    /// The model.
    pub architecture: Architecture,
    /// The packed sequence.
    pub rows: Rows,
    /// The sigmas.
    pub schedule: Schedule,
    /// Products that run beside the base layers.
    pub lora: Option<Lora>,
    /// Tensor-parallel ranks.
    pub ranks: u64,
    /// Whether the text path runs in the first call only.
    pub text_once: bool,
    /// Block-sparse attention in the main blocks.
    pub sparse: Option<SparseScheme>,
}

/// A transformer block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Block {
    /// Runs on the text rows.
    Refiner(u64),
    /// Runs on the packed sequence.
    Main(u64),
}

impl Block {
    /// The block that is displayed as `name`.
    pub fn named(name: &str) -> Option<Self> {
        let (prefix, digits) = name.rsplit_once('.')?;
        let index = digits.parse().ok().filter(|_| digits == "0" || !digits.starts_with(['0', '+']))?;
        match prefix {
            "token_refiner.blocks" => Some(Self::Refiner(index)),
            "blocks" => Some(Self::Main(index)),
            _ => None,
        }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refiner(index) => write!(f, "token_refiner.blocks.{index}"),
            Self::Main(index) => write!(f, "blocks.{index}"),
        }
    }
}

/// Where work goes, for reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LayerKind {
    /// Scores and weighted values.
    Attention,
    /// QKV and output projections.
    Projections,
    /// The gated MLP.
    Mlp,
    /// Low-rank adapter products.
    Lora,
    /// The time MLP and AdaLN.
    Modulation,
    /// Embedders, output heads and anything unrecognised.
    Other,
}

impl LayerKind {
    /// Classifies a layer by its name, in H3's own naming or in diffusers'.
    pub fn of(layer: &str) -> Self {
        let has = |parts: &[&str]| parts.iter().any(|part| layer.contains(part));
        match layer {
            _ if layer.ends_with(".lora") => Self::Lora,
            _ if layer.ends_with("attention") || layer.ends_with(".compression") => Self::Attention,
            _ if has(&[".attn"]) => Self::Projections,
            _ if has(&[".mlp.", ".ff.", ".ffn."]) => Self::Mlp,
            _ if has(&["adaln", "time_"]) => Self::Modulation,
            _ => Self::Other,
        }
    }

    /// The name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Attention => "attention",
            Self::Projections => "projections",
            Self::Mlp => "MLP",
            Self::Lora => "LoRA",
            Self::Modulation => "modulation",
            Self::Other => "other",
        }
    }
}

/// Which rows a layer is credited for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowSource {
    /// The text rows.
    Text,
    /// The whole sequence, without padding.
    Packed,
    /// Target and condition video.
    AllVideo,
    /// Target and condition audio.
    AllAudio,
    /// Target video.
    TargetVideo,
    /// Target audio.
    TargetAudio,
    /// The distinct times of the call.
    Times,
}

/// An unsharded weight, and the side that tensor parallelism cuts.
#[derive(Debug, Clone, Copy)]
enum Weight {
    Column { inputs: u64, outputs: u64 },
    Row { inputs: u64, outputs: u64 },
}

#[derive(Debug, Clone, Copy)]
enum Shape {
    Linear(Weight),
    /// `pairs` A matrices, whose B matrices together span the outputs.
    Lora {
        beside: Weight,
        pairs: u64,
        rank: u64,
    },
    Attention,
    SparseAttention,
    Compression,
}

/// One key of a record's layer map.
#[derive(Debug, Clone)]
pub struct Layer {
    /// As in the original checkpoint.
    pub name: String,
    /// The block that it belongs to.
    pub block: Option<Block>,
    /// The rows that it is credited for.
    pub rows: RowSource,
    shape: Shape,
}

impl Layer {
    /// Whether its count depends on the data, so that the plan gives only the least.
    pub fn is_sparse_attention(&self) -> bool {
        matches!(self.shape, Shape::SparseAttention)
    }
}

/// One rank's work. Sparse attention is at its lower bound.
#[derive(Debug, Clone, PartialEq)]
pub struct Count {
    /// In the order of [`Plan::layers`].
    pub by_layer: Vec<Work>,
    /// One entry a call.
    pub by_step: Vec<Work>,
}

impl Count {
    /// All work.
    pub fn total(&self) -> Work {
        self.by_step.iter().copied().sum()
    }
}

/// The analytic count of a [`Job`].
#[derive(Debug, Clone)]
pub struct Plan {
    job: Job,
    layers: Vec<Layer>,
    times: Vec<u64>,
    sparse: Option<SparseCall>,
}

impl Plan {
    /// Checks the job and lists its layers.
    pub fn new(job: Job) -> Result<Self, Invalid> {
        job.architecture.validate(job.ranks)?;
        job.rows.validate()?;
        if let Some(Lora { targets, .. }) = job.lora.map(Lora::validate).transpose()? {
            let pruned = job.architecture.adaln_curve_dim.is_some();
            require!(!(pruned && targets == LoraTargets::Flashgen), "FlashGen's products need dense AdaLN");
        }
        let times = (0..job.schedule.calls()).map(|step| distinct_times(&job, step)).collect();
        let Architecture { heads, head_size, .. } = job.architecture;
        let sparse = job.sparse.as_ref().map(|scheme| scheme.call(heads / job.ranks, head_size));
        Ok(Self { layers: layers(&job), times, sparse, job })
    }

    /// What was planned.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The same job on one rank. Its count is what the model needs however it is split.
    pub fn on_one_rank(&self) -> Self {
        Self::new(Job { ranks: 1, ..self.job.clone() }).expect("a valid job stays valid on one rank")
    }

    /// Every counted layer, in order of execution.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// Every block, in order of execution.
    pub fn blocks(&self) -> impl Iterator<Item = Block> + use<> {
        let Architecture { refiner_blocks, blocks, .. } = self.job.architecture;
        (0..refiner_blocks).map(Block::Refiner).chain((0..blocks).map(Block::Main))
    }

    /// The geometry of one sparse layer in one call on one rank.
    pub fn sparse_call(&self) -> Option<SparseCall> {
        self.sparse
    }

    /// How many rows `layer` is credited for in `step`; 0 if it does not run.
    pub fn rows(&self, layer: &Layer, step: usize) -> u64 {
        let rows = self.job.rows;
        match layer.rows {
            RowSource::Text if self.job.text_once && step > 0 => 0,
            RowSource::Text => rows.text,
            RowSource::Packed => rows.used(),
            RowSource::AllVideo => rows.video + rows.condition_video,
            RowSource::AllAudio => rows.audio + rows.condition_audio,
            RowSource::TargetVideo => rows.video,
            RowSource::TargetAudio => rows.audio,
            RowSource::Times => self.times[step],
        }
    }

    /// The work of `layer` on `rows` rows, for one rank of a group of any size.
    pub fn work(&self, layer: &Layer, rows: u64, rank: Rank) -> Work {
        let Architecture { heads, head_size, .. } = self.job.architecture;
        let product = |rows, inputs, outputs| Op::Product { rows, inputs, outputs }.flops();
        let attention = |pairs| Op::attention(pairs, head_size).flops();
        let sparse = || self.sparse.expect("sparse layers come from a sparse job");
        // The geometry was worked out for the job's own group size.
        let resplit = |flops: Flops| flops * Flops::from(self.job.ranks) / Flops::from(rank.size);
        Work::useful(match layer.shape {
            Shape::Linear(Weight::Column { inputs, outputs }) => product(rows, inputs, outputs / rank.size),
            Shape::Linear(Weight::Row { inputs, outputs }) => product(rows, inputs / rank.size, outputs),
            Shape::Lora { beside: Weight::Row { inputs, outputs }, rank: r, .. } => {
                product(rows, inputs / rank.size, r) + product(rows, r, outputs)
            }
            Shape::Lora { beside: Weight::Column { inputs, outputs }, pairs, rank: r } => {
                // Every rank runs A on every row, but a row's product is needed only once.
                let owned = rank.share(rows.into()) as u64;
                return Work {
                    useful: product(owned, inputs, pairs * r) + product(rows, r, outputs / rank.size),
                    redundant: product(rows - owned, inputs, pairs * r),
                    padding: 0,
                };
            }
            Shape::Attention => attention(u128::from(heads / rank.size) * u128::from(rows).pow(2)),
            Shape::SparseAttention => resplit(attention(sparse().fewest_pairs)),
            Shape::Compression => resplit(sparse().compression),
        })
    }

    /// The work of one rank when every block runs in every call.
    pub fn count(&self, rank: u64) -> Count {
        self.count_where(rank, |_, _| true)
    }

    /// The work of one rank when `ran(step, block)` says which blocks a cache let run.
    pub fn count_where(&self, rank: u64, ran: impl Fn(usize, Block) -> bool) -> Count {
        let rank = Rank { index: rank, size: self.job.ranks };
        let mut by_step = vec![Work::default(); self.times.len()];
        let by_layer = self.layers.iter().map(|layer| {
            // Rows rarely change between steps, so the last product is kept.
            let mut last = (0, Work::default());
            let mut total = Work::default();
            for (step, step_total) in by_step.iter_mut().enumerate() {
                if layer.block.is_none_or(|block| ran(step, block)) {
                    let rows = self.rows(layer, step);
                    if rows != last.0 {
                        last = (rows, self.work(layer, rows, rank));
                    }
                    total += last.1;
                    *step_total += last.1;
                }
            }
            total
        });
        Count { by_layer: by_layer.collect(), by_step }
    }
}

/// AdaLN runs once for each distinct float32 time among the rows.
fn distinct_times(job: &Job, step: usize) -> u64 {
    let (video, audio) = (1.0 - job.schedule.video[step], 1.0 - job.schedule.audio[step]);
    let keyframes = (job.rows.condition_video > 0).then_some(video.max(0.999));
    let sounds = (job.rows.condition_audio > 0).then_some(1.0);
    let times = [Some(video), Some(audio), keyframes, sounds].into_iter().flatten();
    let mut times: Vec<_> = times.map(|time| time as f32).collect();
    times.sort_by(f32::total_cmp);
    times.dedup();
    times.len() as u64
}

struct LayerList<'a> {
    job: &'a Job,
    layers: Vec<Layer>,
    block: Option<Block>,
    prefix: String,
}

impl LayerList<'_> {
    fn enter(&mut self, block: Option<Block>) {
        self.block = block;
        self.prefix = block.map_or(String::new(), |block| format!("{block}."));
    }

    fn push(&mut self, name: &[&str], rows: RowSource, shape: Shape) {
        let name = name.iter().fold(self.prefix.clone(), |whole, part| whole + part);
        self.layers.push(Layer { name, block: self.block, rows, shape });
    }

    fn linear(&mut self, name: &str, rows: RowSource, weight: Weight, lora_pairs: u64) {
        self.push(&[name], rows, Shape::Linear(weight));
        if let Some(Lora { rank, .. }) = self.job.lora.filter(|_| lora_pairs > 0) {
            self.push(&[name, ".lora"], rows, Shape::Lora { beside: weight, pairs: lora_pairs, rank });
        }
    }

    fn attention_and_mlp(&mut self, rows: RowSource, sparse: Option<SparseKind>) {
        let Architecture { hidden, ffn, .. } = self.job.architecture;
        let inner = self.job.architecture.inner();
        let separate_qkv = self.job.lora.is_some_and(|lora| lora.targets == LoraTargets::Lightx2v);
        self.linear("attn.qkv_proj", rows, column(hidden, 3 * inner), if separate_qkv { 3 } else { 1 });
        if sparse == Some(SparseKind::Vsa) {
            self.linear("attn.to_gate_compress", rows, column(hidden, inner), 0);
        }
        if sparse.is_some() {
            self.push(&["attn.attention.compression"], rows, Shape::Compression);
        }
        self.push(&["attn.attention"], rows, sparse.map_or(Shape::Attention, |_| Shape::SparseAttention));
        self.linear("attn.out_proj", rows, Weight::Row { inputs: inner, outputs: hidden }, 1);
        self.linear("mlp.fc1", rows, column(hidden, 2 * ffn), 1);
        self.linear("mlp.fc2", rows, Weight::Row { inputs: ffn, outputs: hidden }, 1);
    }
}

fn column(inputs: u64, outputs: u64) -> Weight {
    Weight::Column { inputs, outputs }
}

fn layers(job: &Job) -> Vec<Layer> {
    use RowSource::{AllAudio, AllVideo, Packed, TargetAudio, TargetVideo, Text, Times};
    let model = &job.architecture;
    let hidden = model.hidden;
    let adaln_pairs = u64::from(job.lora.is_some_and(|lora| lora.targets == LoraTargets::Flashgen));
    let mut list = LayerList { job, layers: Vec::new(), block: None, prefix: String::new() };

    list.linear("video_patch_proj", AllVideo, column(model.video_width(), hidden), 0);
    list.linear("audio_patch_proj", AllAudio, column(model.audio_channels, hidden), 0);
    list.linear("condition_proj", Text, column(model.text_dim, hidden), 0);
    for index in 0..model.refiner_blocks {
        list.enter(Some(Block::Refiner(index)));
        list.attention_and_mlp(Text, None);
    }
    list.enter(None);
    if model.adaln_curve_dim.is_none() {
        list.linear("time_embedder.proj_in", Times, column(model.time_frequencies, model.time_hidden), 0);
        let weight = Weight::Row { inputs: model.time_hidden, outputs: model.time_dim };
        list.linear("time_embedder.proj_out", Times, weight, 0);
    }
    for index in 0..model.blocks {
        list.enter(Some(Block::Main(index)));
        list.linear("adaln_proj.linear", Times, column(model.adaln_inputs(), 18 * hidden), adaln_pairs);
        list.attention_and_mlp(Packed, job.sparse.as_ref().map(|scheme| scheme.kind));
    }
    list.enter(None);
    list.linear(
        "final_layer.adaln_proj.linear",
        Times,
        column(model.adaln_inputs(), 2 * hidden),
        adaln_pairs,
    );
    list.linear("final_layer.video_out", TargetVideo, column(hidden, model.video_width()), 0);
    list.linear("final_layer.audio_out", TargetAudio, column(hidden, model.audio_channels), 0);
    list.layers
}
