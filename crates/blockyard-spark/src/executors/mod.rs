//! The executors that have registered, and their files.
//!
//! An executor registers only once, so each registration is synced to a file before it is answered.
//! Its directories are resolved then, and no symbolic link is followed afterwards.
//!
//! Spark's requests name only an application id and an executor id, and two runs can have the same ones. So a
//! registration is never replaced while its directories exist: its run would read the other run's files.

mod diagnose;
mod files;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockyard_core::{Error, ErrorKind, Result};
use blockyard_sys::peer::PeerUser;
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use self::files::OpenOutputs;
use crate::wire::{Registration, malformed};

const VERSION: u32 = 1;
const MAX_EXECUTORS: usize = 100_000;
const MAX_DIRECTORIES: usize = 256;
const MAX_ID_LEN: usize = 255;

pub(crate) struct Executors {
    state: PathBuf,
    roots: Vec<PathBuf>,
    by_id: RwLock<HashMap<(String, String), Arc<Executor>>>,
    /// Keeps the files in step with the table.
    changing: Mutex<()>,
    open: OpenOutputs,
}

/// It is also what is stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Executor {
    version: u32,
    app: String,
    id: String,
    /// As the executor named them, and without symbolic links.
    named: Vec<String>,
    directories: Vec<PathBuf>,
    subdirectories: u32,
    /// Tells it from an earlier registration with the same ids.
    #[serde(skip, default = "serial")]
    serial: u64,
}

fn serial() -> u64 {
    fastrand::u64(..)
}

fn can_access(user: PeerUser, directory: &Path) -> bool {
    match user {
        PeerUser::Trusted => true,
        PeerUser::Other(user_id) => {
            fs::symlink_metadata(directory).is_ok_and(|metadata| metadata.uid() == user_id)
        }
        PeerUser::Unknown => false,
    }
}

impl Executor {
    fn key(&self) -> (String, String) {
        (self.app.clone(), self.id.clone())
    }

    /// Nothing on the wire says that an application has ended, but its directories go when it does.
    fn has_ended(&self) -> bool {
        self.directories.iter().all(|directory| directory.try_exists().is_ok_and(|exists| !exists))
    }

    /// Whether `user` may read and remove its files.
    fn is_accessible_to(&self, user: PeerUser) -> bool {
        self.directories.iter().all(|directory| can_access(user, directory))
    }

    /// Where Spark puts a file: by Java's hash of its name.
    fn path_of(&self, name: &str) -> PathBuf {
        let hash = name
            .encode_utf16()
            .fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        let (hash, count) = (hash.checked_abs().unwrap_or(0) as usize, self.directories.len());
        let subdirectory = hash / count % self.subdirectories as usize;
        self.directories[hash % count].join(format!("{subdirectory:02x}/{name}"))
    }
}

impl Executors {
    pub(crate) fn load(state: PathBuf, roots: Vec<PathBuf>) -> Result<Self> {
        let this = Self {
            state,
            roots,
            by_id: RwLock::default(),
            changing: Mutex::new(()),
            open: OpenOutputs::new(),
        };
        let failed = |error| Error::system(format_args!("cannot use {:?}", this.state), &error);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&this.state).map_err(failed)?;
        this.state.parent().map_or(Ok(()), sync_directory).map_err(failed)?;
        for entry in fs::read_dir(&this.state).map_err(failed)? {
            let path = entry.map_err(failed)?.path();
            if path.extension().is_none_or(|extension| extension != "json") {
                // A kill has left it half written.
                fs::remove_file(&path).map_err(failed)?;
                continue;
            }
            // One bad file must not cost the other executors their output.
            let stored = serde_json::from_slice(&fs::read(&path).map_err(failed)?);
            match stored
                .map_err(|it| ErrorKind::Corrupt.because(it.to_string()))
                .and_then(|it| this.check(it))
            {
                Ok(executor) => drop(this.by_id.write().insert(executor.key(), Arc::new(executor))),
                Err(error) => tracing::warn!("the registration in {path:?} is not served: {error}"),
            }
        }
        Ok(this)
    }

    fn check(&self, executor: Executor) -> Result<Executor> {
        let outside =
            |directory: &&PathBuf| !self.roots.iter().any(|root| directory.starts_with(root));
        if executor.version != VERSION {
            Err(ErrorKind::Invalid.because(format!(
                "it has version {}, and this release reads {VERSION}",
                executor.version
            )))
        } else if executor.directories.is_empty() || executor.subdirectories == 0 {
            Err(malformed("registers no directories"))
        } else if let Some(directory) = executor.directories.iter().find(outside) {
            Err(ErrorKind::Denied.because(format!(
                "{directory:?} is not under the service's --spark-dir, {:?}",
                self.roots
            )))
        } else {
            Ok(executor)
        }
    }

    fn file_of(&self, executor: &Executor) -> PathBuf {
        let ids = format!("{:?}", executor.key());
        self.state
            .join(format!("{}.json", hex::encode(&digest(&SHA256, ids.as_bytes()).as_ref()[..16])))
    }

    pub(crate) fn register(
        &self,
        user: PeerUser,
        app: &str,
        id: &str,
        registration: &Registration<'_>,
    ) -> Result<()> {
        let Registration { directories: named, subdirectories } = registration;
        if named.len() > MAX_DIRECTORIES || app.len().max(id.len()) > MAX_ID_LEN {
            return Err(malformed(format_args!(
                "has more than {MAX_DIRECTORIES} directories, or an id of more than {MAX_ID_LEN} bytes"
            )));
        }
        let resolve = |directory: &&str| {
            let unseen = |error| {
                ErrorKind::Invalid.because(format!("the service cannot see {directory:?}: {error}"))
            };
            match fs::canonicalize(directory) {
                Ok(resolved) if can_access(user, &resolved) => Ok(resolved),
                Err(error) if user == PeerUser::Trusted => Err(unseen(error)),
                // The same error whether or not the path exists, which only the service's user may learn.
                _ => Err(ErrorKind::Denied.because(format!(
                    "{directory:?} is not a directory of the client's user that the service can see; \
                     to serve other users' directories, give the service a --spark-secret-file"
                ))),
            }
        };
        let executor = self.check(Executor {
            version: VERSION,
            app: app.to_owned(),
            id: id.to_owned(),
            named: named.iter().map(|&it| it.to_owned()).collect(),
            directories: named.iter().map(resolve).collect::<Result<_>>()?,
            subdirectories: *subdirectories,
            serial: serial(),
        })?;
        let _turn = self.changing.lock();
        let registered = self.by_id.read().get(&executor.key()).cloned();
        if let Some(registered) = registered
            && registered.directories != executor.directories
            && !registered.has_ended()
        {
            let directories = if registered.is_accessible_to(user) {
                format!("{:?}", registered.directories)
            } else {
                "another user's directories".to_owned()
            };
            return Err(ErrorKind::Conflict.because(format!(
                "executor {id:?} of application {app:?} is registered by another run, with {directories}; \
                 give each run its own application id, or delete those directories if that run has ended"
            )));
        }
        if self.by_id.read().len() >= MAX_EXECUTORS {
            return Err(ErrorKind::NoSpace
                .because(format!("{MAX_EXECUTORS} executors are registered already")));
        }
        self.store(&executor).map_err(|error| {
            Error::system(format_args!("cannot write in {:?}", self.state), &error)
        })?;
        self.by_id.write().insert(executor.key(), Arc::new(executor));
        Ok(())
    }

    fn store(&self, executor: &Executor) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.state)?;
        draft.write_all(&serde_json::to_vec(executor)?)?;
        draft.as_file().sync_all()?;
        draft.persist(self.file_of(executor))?;
        sync_directory(&self.state)
    }

    /// Another user's executor is reported as not registered.
    pub(crate) fn get(&self, user: PeerUser, app: &str, id: &str) -> Result<Arc<Executor>> {
        let unknown = || {
            ErrorKind::NotFound.because(format!(
                "executor {id:?} of application {app:?} is not registered for the client's user"
            ))
        };
        let executor = self.by_id.read().get(&(app.to_owned(), id.to_owned())).cloned();
        executor.filter(|executor| executor.is_accessible_to(user)).ok_or_else(unknown)
    }

    pub(crate) fn local_dirs(
        &self,
        user: PeerUser,
        app: &str,
        mut ids: Vec<&str>,
    ) -> Result<Vec<(String, Vec<String>)>> {
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter()
            .map(|id| Ok((id.to_owned(), self.get(user, app, id)?.named.clone())))
            .collect()
    }

    /// Deletes files, and says how many there were.
    pub(crate) fn remove(
        &self,
        user: PeerUser,
        app: &str,
        id: &str,
        names: &[&str],
    ) -> Result<u32> {
        let executor = self.get(user, app, id)?;
        let bare =
            |name: &&&str| !matches!(**name, "" | "." | "..") && !name.contains(['/', '\\', '\0']);
        let removed = |name: &&&str| {
            blockyard_sys::file::remove_without_links(&executor.path_of(name)).is_ok()
        };
        let count = names.iter().filter(bare).filter(removed).count();
        self.open.close_all();
        Ok(count as u32)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_id.read().is_empty()
    }

    /// Forgets the executors of applications that have ended.
    pub(crate) fn sweep(&self) {
        let all = Vec::from_iter(self.by_id.read().values().cloned());
        for executor in all.iter().filter(|executor| executor.has_ended()) {
            let (_turn, key) = (self.changing.lock(), executor.key());
            if self.by_id.read().get(&key).is_some_and(|now| now.serial == executor.serial) {
                // If the file stays, the next start loads it and finds it gone again.
                let _ = fs::remove_file(self.file_of(executor));
                self.by_id.write().remove(&key);
            }
        }
        self.open.close_all();
    }
}

fn sync_directory(directory: &Path) -> io::Result<()> {
    fs::File::open(directory)?.sync_all()
}

#[test]
fn files_are_where_spark_puts_them() {
    for vector in crate::vectors::all("paths") {
        let (directories, subdirectories) = (&vector["localDirs"], &vector["subDirsPerLocalDir"]);
        let stored = serde_json::json!({"version": 1, "app": "", "id": "", "named": [], "directories": directories, "subdirectories": subdirectories});
        let executor: Executor = serde_json::from_value(stored).unwrap();
        assert_eq!(
            executor.path_of(crate::vectors::text(&vector["name"])).to_str(),
            vector["path"].as_str()
        );
    }
}
