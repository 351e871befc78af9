//! The files of a measurement directory.
//!
//! The layout is that of 1Cat-vLLM's H3 benchmark ("upstream"). flopgate's own files are a
//! superset: they add a [`FORMAT_VERSION`], a [`Declaration`] and the devices.

mod declaration;
mod rank;
mod request;
mod run;
mod work;

pub use declaration::{
    AdapterMode, Counts, Declaration, H3_FAMILY, Model, ParallelLayout, TextPath, Weights,
};
pub use rank::{DENOISE, Exact, LayerCounts, RankRecord, ResidualCommunication, Step};
pub use request::{Config, ExtraArgs, Media, Request, Sampling, SeededInputs, Target};
pub use run::{ContractRecord, DeviceInfo, FORMAT_VERSION, Opaque, Provenance, Purpose, Run, Startup, State};
pub use work::{
    AttentionAlgorithm, CacheAlgorithm, CacheConfig, DenoiseWorkload, SparseConfig, SparseLayer,
    accounting_id,
};
