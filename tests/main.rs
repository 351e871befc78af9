//! The `flopgate` binary, used as people use it.

mod audit;
mod campaign;
mod compare;
mod docs;
mod engines;
mod evaluate;
mod holes;
mod mutations;
mod profile;
mod quality;
mod record;
mod run;
mod sound;
mod support;
