//! The `blockyard` command, as a library so that the Python package can carry it too.

mod accounts;
mod bench;
mod client;
mod cluster;
mod daemon;
mod get;
mod inspect;
pub mod json;
mod logging;
mod output;
mod put;
mod put_source;
mod remove;
mod settings;
mod signals;
mod spark;
mod web;
mod words;

use std::ffi::OsString;

use blockyard::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

/// Immutable blocks, kept in memory while they fit and on disk when they do not.
#[derive(Parser)]
#[command(name = "blockyard", version, max_term_width = 100, after_help = EXIT_CODES)]
enum Command {
    /// Run a master and a worker in one process
    Serve(daemon::Serve),
    /// Run the master of a cluster
    Master(daemon::Master),
    /// Run a worker of a cluster
    Worker(daemon::Worker),
    /// Store a file, standard input or a command's output as a block
    Put(put::Put),
    /// Write a block to standard output or a file
    Get(get::Get),
    /// List blocks, one on each line
    Ls(inspect::List),
    /// List the blocks of all apps whose names contain a text
    Search(inspect::Search),
    /// Show where a block is, or why it is gone
    Stat(inspect::Stat),
    /// Remove blocks
    Rm(remove::Remove),
    /// Show the workers, and how full they are
    Status(inspect::Status),
    /// Show what each app, RDD, shuffle and broadcast takes
    Apps(accounts::Apps),
    /// Show what memory is taken by, and who holds pins and reservations
    Memory(accounts::Memory),
    /// Show the latest evictions, refusals, repairs and so on, with their reasons
    Events(accounts::Events),
    /// Show or set an app's quota
    Quota(accounts::Quota),
    /// Move every block off a worker, so that it can be stopped
    Drain(cluster::Drain),
    /// Give up on a lost worker
    Forget(cluster::Forget),
    /// Make a secret for a cluster
    Secret(cluster::MakeSecret),
    /// Print the token for the dashboard and the metrics
    Token(cluster::ShowToken),
    /// Print the script that completes commands and flags in a shell
    Completions { shell: Shell },
    /// Measure puts and gets on this machine, or against a daemon
    Bench(bench::Bench),
}

const EXIT_CODES: &str = "Exit codes: 0 done, 1 other failure, 2 bad usage or input, 3 not found, \
                          4 conflict, 5 no space, 6 unavailable, 7 corrupt, 8 denied.";

/// Runs a command line, the program's name included, and gives the exit code: that of the error's kind.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = settings::complete(&Command::command(), Vec::from_iter(arguments));
    let Err(error) = arguments.and_then(|it| dispatch(Command::parse_from(it))) else { return 0 };
    // A daemon's last words belong in its log, which may be read as JSON.
    if tracing::dispatcher::has_been_set() {
        tracing::error!("{error}");
    } else {
        output::note(format_args!("blockyard: {error}"));
    }
    error.kind().code()
}

fn dispatch(command: Command) -> Result<()> {
    // A daemon writes these to its log, once that has started.
    if !matches!(command, Command::Serve(_) | Command::Master(_) | Command::Worker(_)) {
        for warning in settings::mistyped_variables(&Command::command()) {
            output::note(format_args!("blockyard: {warning}"));
        }
    }
    match command {
        Command::Serve(command) => command.run(),
        Command::Master(command) => command.run(),
        Command::Worker(command) => command.run(),
        Command::Drain(command) => command.run(),
        Command::Forget(command) => command.run(),
        Command::Secret(command) => command.run(),
        Command::Put(command) => command.run(),
        Command::Get(command) => command.run(),
        Command::Ls(command) => command.run(),
        Command::Stat(command) => command.run(),
        Command::Rm(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Search(command) => command.run(),
        Command::Apps(command) => command.run(),
        Command::Memory(command) => command.run(),
        Command::Events(command) => command.run(),
        Command::Quota(command) => command.run(),
        Command::Token(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "blockyard", &mut script);
            output::lines([String::from_utf8_lossy(&script)])
        }
    }
}
