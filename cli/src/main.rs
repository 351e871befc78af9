//! The `flopgate` binary.

use std::process::ExitCode;

fn main() -> ExitCode {
    flopgate::main(std::env::args_os().collect()).into()
}
