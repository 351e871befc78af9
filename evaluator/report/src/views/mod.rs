//! One view for each command's result.
