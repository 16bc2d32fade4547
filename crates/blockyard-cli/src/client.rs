//! What every client command takes.

use std::path::PathBuf;

use blockyard::{
    Access, App, BlockId, BlockKey, BlockManager, DEFAULT_ADDRESS, Error, ErrorKind, Result,
    blocking,
};
use clap::Args;
use clap::builder::BoolishValueParser;

use crate::settings::parse_path;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The address of any daemon of the cluster, or several with commas between them
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_CONNECT", default_value = DEFAULT_ADDRESS)]
    pub connect: String,
    /// The namespace of the blocks
    #[arg(long, value_name = "NAME", env = "BLOCKYARD_APP", default_value = "default")]
    pub app: App,
    #[command(flatten)]
    trust: Trust,
    #[command(flatten)]
    _file: SettingsFile,
}

/// It is read before the command line is, by [`crate::settings`].
#[derive(Args)]
pub struct SettingsFile {
    /// A TOML file whose keys are the names of flags. Flags beat BLOCKYARD_* variables, which beat it
    #[arg(long, value_name = "FILE", env = "BLOCKYARD_CONFIG", value_parser = parse_path())]
    config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Trust {
    /// The cluster's secret, with which connections are authenticated and encrypted
    #[arg(long, value_name = "PATH", env = "BLOCKYARD_SECRET_FILE", value_parser = parse_path())]
    secret_file: Option<PathBuf>,
    /// Without a secret: a daemon admits everyone, and a client trusts another user's daemon
    #[arg(long, env = "BLOCKYARD_INSECURE", value_parser = BoolishValueParser::new())]
    pub insecure: bool,
}

impl Trust {
    pub fn access(&self) -> Result<Access> {
        Access::of_flags(self.secret_file.as_deref(), self.insecure)
    }
}

impl Connection {
    pub fn open(&self) -> Result<blocking::BlockManager> {
        blocking::BlockManager::connect_with(&self.connect, self.trust.access()?)?.app(&self.app)
    }

    pub async fn open_async(&self) -> Result<BlockManager> {
        BlockManager::connect_with(&self.connect, self.trust.access()?).await?.app(&self.app)
    }

    pub fn not_found(&self, name: &BlockId) -> Error {
        let key = BlockKey { app: self.app.clone(), id: name.clone() };
        ErrorKind::NotFound.because(format!("there is no {key}"))
    }
}
