//! The types that pass between the runner, the evaluator and their users, and their files.

mod error;
pub mod fingerprint;
pub mod health;
pub mod json;
mod verdict;

pub use error::{Error, Result};
pub use verdict::{Checks, Finding, Gate, GateStatus, Judgement, NotChecked, Rule, Severity, Verdict};
