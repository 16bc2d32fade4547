//! What a `file://` store needs beyond the object store interface.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::{ExternalStore, ObjectId, VERSION};
use crate::offload;

/// Creates the directory of the objects in `root`, closes it to users who cannot write to `root`, and
/// returns its path.
pub(super) fn create_object_directory(root: &Path) -> io::Result<PathBuf> {
    let directory = root.join(VERSION);
    let root_mode = fs::metadata(root)?.permissions().mode();
    let mode = if root_mode & 0o020 == 0 { 0o700 } else { 0o770 | root_mode & 0o2000 };
    let is_new = fs::create_dir(&directory).is_ok();
    if (is_new || fs::metadata(&directory)?.permissions().mode() & 0o077 & !mode != 0)
        && let Err(error) = fs::set_permissions(&directory, Permissions::from_mode(mode))
    {
        // A store that is read-only, or is another user's, can still be used.
        tracing::warn!("cannot restrict access to {directory:?}: {error}");
    }
    Ok(directory)
}

/// The staging file of an upload that is in progress or was killed.
struct PartialUpload {
    /// The object that the file was to become.
    object: ObjectId,
    path: PathBuf,
}

fn find_partial_uploads(root: &Path) -> Vec<PartialUpload> {
    let list = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let files = list(root.join(VERSION)).flat_map(|directory| list(directory.path()));
    let parse = |path: PathBuf| {
        let (generation, _) = path.file_name()?.to_str()?.split_once('#')?;
        let object = ObjectId::parse(path.parent()?.file_name()?.to_str()?, generation)?;
        Some(PartialUpload { object, path })
    };
    files.filter_map(|file| parse(file.path())).collect()
}

impl ExternalStore {
    /// Returns whether the store is reached over a network API rather than through a directory.
    pub fn is_remote(&self) -> bool {
        self.local_root.is_none()
    }

    /// Fails if the directory of a `file://` store has gone, because an upload would create it again.
    pub(super) fn check_mounted(&self) -> blockyard_core::Result<()> {
        let is_missing = self.local_root.as_ref().is_some_and(|root| !root.join(VERSION).exists());
        if is_missing { Err(self.create_unmounted_error()) } else { Ok(()) }
    }

    /// Deletes the staging files of uploads to a `file://` store, except where `is_active`.
    pub async fn delete_partial_uploads(&self, is_active: impl Fn(ObjectId) -> bool) {
        let Some(root) = self.local_root.clone() else { return };
        let mut uploads = offload(move || find_partial_uploads(&root)).await;
        uploads.retain(|upload| !is_active(upload.object));
        offload(move || {
            for PartialUpload { path, .. } in uploads {
                // The directory stays if it holds another generation.
                let _ = fs::remove_file(&path)
                    .and_then(|()| fs::remove_dir(path.parent().unwrap_or(&path)));
            }
        })
        .await;
    }
}
