//! What `blockyard put` reads. A source that is incomplete fails in place of reporting its end, so the put
//! stores nothing.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use blockyard::{ErrorKind, Result};

/// Files under `/proc` and `/sys` claim a length up to this, whatever they hold.
const MAX_UNTRUSTED_LEN: u64 = 64 << 10;

/// A file or standard input. Reads fail once a regular file has been modified.
pub struct FileSource {
    path: PathBuf,
    file: File,
    initial_metadata: Metadata,
    /// The number of bytes to read, if that is known.
    pub len: Option<u64>,
}

impl FileSource {
    /// Opens `path`, or standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let open_file = || {
            let mut file = match path.to_str() {
                Some("-") => io::stdin().as_fd().try_clone_to_owned()?.into(),
                _ => File::open(path)?,
            };
            let metadata = file.metadata()?;
            if metadata.is_dir() {
                return Err(io::Error::from(io::ErrorKind::IsADirectory));
            }
            let is_len_known = metadata.is_file() && metadata.len() > MAX_UNTRUSTED_LEN;
            let start = is_len_known.then(|| file.stream_position()).transpose()?;
            let len = start.map(|start| metadata.len().saturating_sub(start));
            Ok(Self { path: path.to_owned(), file, initial_metadata: metadata, len })
        };
        open_file()
            .map_err(|error| ErrorKind::Invalid.because(format!("cannot read {path:?}: {error}")))
    }

    pub fn is_terminal(&self) -> bool {
        self.file.is_terminal()
    }
}

impl Read for FileSource {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read_len = self.file.read(buffer)?;
        let initial = &self.initial_metadata;
        if initial.is_file() {
            let current = self.file.metadata()?;
            if current.len() != initial.len() || current.modified()? != initial.modified()? {
                let message = format!(
                    "{:?} was modified during the put ({} bytes at the start, {} now), so nothing is stored",
                    self.path,
                    initial.len(),
                    current.len()
                );
                return Err(ErrorKind::Invalid.because(message).into());
            }
        }
        Ok(read_len)
    }
}

/// The standard output of a shell command. It ends only if the command exits with 0. Dropping it kills
/// the shell.
pub struct CommandSource(Child);

impl CommandSource {
    pub fn spawn(command: &OsStr) -> Result<Self> {
        let child = Command::new("/bin/sh").arg("-c").arg(command).stdout(Stdio::piped()).spawn();
        child
            .map(Self)
            .map_err(|error| ErrorKind::Other.because(format!("cannot run /bin/sh: {error}")))
    }
}

impl Read for CommandSource {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read_len = self.0.stdout.as_mut().expect("standard output is piped").read(buffer)?;
        if read_len == 0 && !buffer.is_empty() {
            let status = self.0.wait()?;
            if !status.success() {
                let message = format!("the --exec command failed ({status}), so nothing is stored");
                return Err(ErrorKind::Other.because(message).into());
            }
        }
        Ok(read_len)
    }
}

impl Drop for CommandSource {
    fn drop(&mut self) {
        // Both calls do nothing if the shell has been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
