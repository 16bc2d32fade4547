//! Paths from settings, which no shell has expanded.

use std::io;
use std::path::{Path, PathBuf};

/// Replaces a leading `~` component with the home directory. It rejects `~user`, and a path that also
/// exists with its `~` taken literally, because either could select the wrong directory.
pub fn expand_home(path: &Path) -> io::Result<PathBuf> {
    if !path.as_os_str().as_encoded_bytes().starts_with(b"~") {
        return Ok(path.to_owned());
    }
    let literal_path = Path::new(".").join(path);
    let reject = |cause: &str| {
        let message = format!("{path:?} {cause}; write an absolute path, or {literal_path:?}");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    };
    let relative_path =
        path.strip_prefix("~").map_err(|_| reject("starts with ~ but not with ~/"))?;
    let home = std::env::home_dir().ok_or_else(|| reject("starts with ~, and HOME is not set"))?;
    if literal_path.exists() {
        return Err(reject("is ambiguous, because it exists under a directory that is named ~"));
    }
    Ok(home.join(relative_path))
}
