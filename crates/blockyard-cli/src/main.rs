//! The `blockyard` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    blockyard_cli::run(std::env::args_os()).into()
}
