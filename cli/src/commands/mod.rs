//! One module for each command.

mod explain;

use clap::Subcommand;
use flopgate_schemas::Result;

use crate::output::Output;

#[derive(Subcommand)]
pub enum Command {
    /// Say why a rule exists and what to do about it
    Explain(explain::Explain),
}

impl Command {
    /// Whether the command ends in a verdict.
    pub fn judges(&self) -> bool {
        !matches!(self, Self::Explain(_))
    }

    pub fn run(self, output: &Output) -> Result<u8> {
        match self {
            Self::Explain(command) => command.run(output),
        }
    }
}
