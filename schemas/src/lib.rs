//! The types that pass between the runner, the evaluator and their users, and their files.

pub mod contract;
pub mod directory;
mod error;
pub mod fingerprint;
pub mod h3;
pub mod health;
pub mod json;
pub mod layer_map;
pub mod policy;
pub mod record;
pub mod settings;
pub mod telemetry;
pub mod tensors;
pub mod units;
mod verdict;
pub mod worker;

pub use error::{Error, Result};
pub use verdict::{Checks, Finding, Gate, GateStatus, Judgement, NotChecked, Rule, Severity, Verdict};
