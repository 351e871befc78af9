//! Exact FLOP counts, made in two independent ways.
//!
//! A [`Ledger`] sees only the shapes of operations that really ran. The [`h3::Plan`] sees only an
//! architecture and a request. They share the formula for one [`Op`] and the rule for who owns
//! replicated rows, and nothing else.

pub mod h3;
mod ledger;
mod op;
mod schedule;
mod sparse;
mod work;

pub use ledger::{Ledger, Sharing, SparseWork, StepLedger};
pub use op::{Flops, Mask, Op};
pub use schedule::{MAX_STEPS, Positions, Schedule};
pub use sparse::{SparseCall, SparseKind, SparseScheme, TILE_ROWS};
pub use work::{Rank, Work};

/// An architecture, request or schedule that cannot run, with the reason.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns [`Invalid`] with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Invalid(format!($($message)*)));
        }
    };
}
pub(crate) use require;
