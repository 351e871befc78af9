//! Results as people read them.
//!
//! A view turns one command's result into a [`Document`]; a renderer turns any document into one
//! format. Views write plain text and only renderers escape it, so users' text stays text.

mod document;
pub mod render;
pub mod views;

pub use document::{Block, Chart, ChartKind, Document, Section, Series, Table};
