//! The measurement protocol, written once for every kind of engine.
//!
//! An [`Engine`] serves requests. A [`Session`] is one started engine, and a [`Measurement`] is the
//! directory that its warmup and timed requests are written to. Nothing here judges.

mod engine;
mod http;
mod lease;
mod measurement;
mod observation;
mod output;
pub mod provenance;
mod remote;
mod session;
mod telemetry;
mod worker;

pub use engine::{Engine, Identity, Order, Served};
pub use http::Server;
pub use lease::Lease;
pub use measurement::{MIN_RUNS, Measurement, Protocol, Subject, measure};
pub use observation::{Observation, StepTime, h3_workload};
pub use output::{Latent, Output, RawOutput, Sound};
pub use remote::Remote;
pub use session::Session;
pub use telemetry::Card;
pub use worker::{Worker, was_interrupted};
