//! Many measurements as one table: which required cells passed, and which stand out.

mod coverage;
mod fit;
mod gather;
mod matrix;
mod row;

pub use fit::Fit;
pub use gather::{Campaign, Coverage, RULES, gather};
pub use matrix::{Cell, Matrix};
pub use row::Row;
