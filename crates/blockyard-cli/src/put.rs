//! `blockyard put`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use blockyard::{
    BlockId, Codec, Lifetime, PutOptions, PutResult, Result, StorageLevel, display_size,
    parse_duration,
};
use clap::Args;

use crate::client::Connection;
use crate::put_source::{CommandSource, FileSource};
use crate::{output, words};

#[derive(Args)]
pub struct Put {
    /// The block's name: any text of up to 1,024 bytes
    name: BlockId,
    /// The file to store, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Store the output of this shell command, and only if it exits with 0
    #[arg(long, value_name = "COMMAND", conflicts_with = "file")]
    exec: Option<OsString>,
    /// DURABLE, DISK_ONLY, MEMORY_AND_DISK, MEMORY_ONLY or EXTERNAL, in any letter case. For more
    /// copies than one, end it with their number: DURABLE_2
    #[arg(long, default_value_t = StorageLevel::DURABLE)]
    level: StorageLevel,
    /// Succeed with this many copies, if a level such as DURABLE_2 asks for more
    #[arg(long, value_name = "N")]
    min_copies: Option<u8>,
    /// Store the block compressed: none, lz4 or zstd. A get gives the bytes as they were put
    #[arg(long, value_name = "CODEC")]
    compress: Option<Codec>,
    /// Delete the block after this time, such as 30s, 10m or 7d [default: never]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    ttl: Option<Duration>,
    #[command(flatten)]
    connection: Connection,
}

impl Put {
    pub fn run(self) -> Result<()> {
        let result = self.store_block()?;
        let verb = if result.existed { "already had" } else { "stored" };
        let (size, place) = (display_size(result.size), words::place(result.placement));
        let mut line = format!("{verb} {}: {size}, {}, {place}", self.name, result.level);
        if result.level.copies() > 1 {
            line += &format!(", {} of {} copies", result.copies, result.level.copies());
        }
        if !result.evicted.is_empty() {
            line +=
                &format!("; {} left memory", words::count(result.evicted.len() as u64, "block"));
        }
        output::lines([line])
    }

    fn store_block(&self) -> Result<PutResult> {
        let options = PutOptions {
            level: self.level,
            min_copies: self.min_copies,
            codec: self.compress,
            lifetime: self.ttl.map_or(Lifetime::Unlimited, Lifetime::For),
            ..PutOptions::default()
        };
        if let Some(command) = &self.exec {
            // The command does not run unless a daemon is reachable. Its messages would overwrite a progress bar.
            let yard = self.connection.open()?;
            return yard.put_from(&self.name, CommandSource::spawn(command)?, options);
        }
        let source = FileSource::open(&self.file)?;
        let yard = self.connection.open()?;
        let options = PutOptions { len: source.len, ..options };
        if source.is_terminal() {
            output::note("Reading the block from the terminal; end it with Ctrl-D.");
            return yard.put_from(&self.name, source, options);
        }
        yard.put_from(&self.name, output::progress(source.len).wrap_read(source), options)
    }
}
