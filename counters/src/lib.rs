//! Exact FLOP counts.
