//! `blockyard drain`, `forget`, `secret` and `token`.

use std::path::PathBuf;

use blockyard::{Access, Result, Secret};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::client::{Connection, SettingsFile};
use crate::settings::parse_path;
use crate::{output, words};

#[derive(Args)]
pub struct Drain {
    /// The worker's name or address
    worker: String,
    /// Put the worker back in service
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Drain {
    pub fn run(self) -> Result<()> {
        let (yard, worker) = (self.connection.open()?, &self.worker);
        if self.cancel {
            yard.cancel_drain(worker)?;
            return output::lines([format!("worker {worker:?} is in service")]);
        }
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} blocks {eta}");
        let bar = ProgressBar::new(0).with_style(style.expect("the template is valid"));
        let (bar, mut most, mut tenths) = (bar.with_finish(ProgressFinish::AndClear), 0, None);
        yard.drain(worker, move |left| {
            most = left.max(most);
            bar.set_length(most);
            bar.set_position(most - left);
            // Without a terminal, a line for each tenth of the way.
            let now = Some((10 * left).div_ceil(most.max(1)));
            if bar.is_hidden() && left > 0 && std::mem::replace(&mut tenths, now) != now {
                output::note(format_args!("{} left", words::count(left, "block")));
            }
        })?;
        output::lines([format!("worker {worker:?} is drained, and can be stopped")])
    }
}

#[derive(Args)]
pub struct Forget {
    /// The worker's name or address
    worker: String,
    #[command(flatten)]
    connection: Connection,
}

impl Forget {
    pub fn run(self) -> Result<()> {
        self.connection.open()?.forget(&self.worker)?;
        output::lines([format!("worker {:?} is forgotten", self.worker)])
    }
}

#[derive(Args)]
pub struct MakeSecret {
    /// The file to create, private to this user [default: standard output]
    file: Option<PathBuf>,
}

impl MakeSecret {
    pub fn run(self) -> Result<()> {
        match &self.file {
            Some(file) => Secret::create(file),
            None => output::lines([Secret::generate()]),
        }
    }
}

#[derive(Args)]
pub struct ShowToken {
    /// The cluster's secret [default: none, for this user's daemons that have no secret]
    #[arg(long, value_name = "PATH", env = "BLOCKYARD_SECRET_FILE", value_parser = parse_path())]
    secret_file: Option<PathBuf>,
    #[command(flatten)]
    _file: SettingsFile,
}

impl ShowToken {
    pub fn run(self) -> Result<()> {
        output::lines(
            Access::of_flags(self.secret_file.as_deref(), false)?.derive_dashboard_token()?,
        )
    }
}
