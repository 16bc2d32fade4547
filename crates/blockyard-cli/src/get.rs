//! `blockyard get`.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use blockyard::{BlockId, Error, ErrorKind, Reader, Result, parse_size};
use clap::Args;
use tempfile::NamedTempFile;

use crate::client::Connection;
use crate::{output, signals};

#[derive(Args)]
pub struct Get {
    /// The block's name
    name: BlockId,
    /// The file to write, which appears only when it is complete [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Only these bytes; END is excluded, and either side may be left out
    #[arg(long, value_name = "START..END", value_parser = parse_range)]
    range: Option<(u64, Option<u64>)>,
    #[command(flatten)]
    connection: Connection,
}

fn parse_range(text: &str) -> Result<(u64, Option<u64>)> {
    let malformed = || ErrorKind::Invalid.because("a range is START..END, such as 0..4096");
    let (start, end) = text.split_once("..").ok_or_else(malformed)?;
    let side = |text: &str| (!text.trim().is_empty()).then(|| parse_size(text)).transpose();
    Ok((side(start)?.unwrap_or(0), side(end)?))
}

impl Get {
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<()> {
        let yard = self.connection.open_async().await?;
        let reader = match self.range.unwrap_or_default() {
            (start, Some(end)) => yard.reader(&self.name, start..end).await?,
            (start, None) => yard.reader(&self.name, start..).await?,
        };
        let reader = reader.ok_or_else(|| self.connection.not_found(&self.name))?;
        let Some(path) = self.output.as_deref().filter(|&path| path != "-") else {
            let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            let only_text = out.is_terminal() && self.output.is_none();
            return output::unless_unread(copy(reader, &out, only_text).await);
        };
        save(reader, path).await
    }
}

async fn save(reader: Reader, path: &Path) -> Result<()> {
    let failed = |error: io::Error| match error.downcast::<Error>() {
        Ok(of_the_block) => of_the_block,
        Err(error) => ErrorKind::Other.because(format!("cannot write {path:?}: {error}")),
    };
    // Through a symbolic link, as a shell's redirection would go.
    let path = &fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?;
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
        return copy(reader, &File::create(path).map_err(failed)?, false).await.map_err(failed);
    }
    let draft = create_temporary_file(path, existing.as_ref()).map_err(failed)?;
    signals::interruptible(async { copy(reader, draft.as_file(), false).await.map_err(failed) })
        .await?;
    draft.persist(path).map(drop).map_err(|error| failed(error.error))
}

/// A file beside `path` that is deleted unless it is persisted. It takes the owner, group and mode of the
/// file that it will replace, so that no other user gains access.
fn create_temporary_file(path: &Path, replaced: Option<&Metadata>) -> io::Result<NamedTempFile> {
    let initial_mode = if replaced.is_some() { 0o600 } else { 0o666 };
    let file = tempfile::Builder::new()
        .prefix(".blockyard-")
        .permissions(Permissions::from_mode(initial_mode))
        .tempfile_in(path.parent().unwrap_or(path))?;
    if let Some(replaced) = replaced {
        // Only root can change the owner, and only a member of the group can set the group.
        let _ = fchown(&file, Some(replaced.uid()), None);
        let has_same_group = fchown(&file, None, Some(replaced.gid())).is_ok();
        let mode = replaced.mode() & if has_same_group { 0o777 } else { 0o707 };
        // A file system without modes, such as FAT, refuses. The initial mode is private.
        let _ = file.as_file().set_permissions(Permissions::from_mode(mode));
    }
    Ok(file)
}

async fn copy(mut reader: Reader, mut out: &File, only_text: bool) -> io::Result<()> {
    // A bar would be mixed with the bytes.
    let bar = output::progress(Some(if out.is_terminal() { 0 } else { reader.remaining() }));
    while let Some(piece) = reader.next().await? {
        let is_code = |c: char| c.is_control() && !matches!(c, '\t' | '\n' | '\r');
        if only_text && String::from_utf8_lossy(&piece).contains(is_code) {
            let why = "the block is not text; write it to a file with -o FILE, or here with -o -";
            return Err(ErrorKind::Invalid.because(why).into());
        }
        out.write_all(&piece)?;
        bar.inc(piece.len() as u64);
    }
    Ok(())
}
