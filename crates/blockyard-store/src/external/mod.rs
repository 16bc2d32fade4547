//! The external tier: one object for each block, in a store that outlives the workers.
//!
//! An object is a record as on disk, with its header last, because that is known last. Its path is a
//! hash of the block's name, and its generation, so nothing is ever overwritten.

mod lease;
mod local;
mod read;
mod url;
mod write;

use std::sync::Arc;

use blockyard_core::checksum::Digest;
use blockyard_core::{
    BlockKey, ByteRange, CopyStatus, Error, ErrorKind, Placement, PutResult, Result, StorageLevel,
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore};

pub use self::lease::{StoreIdentity, StoreLease};
pub(crate) use self::read::OpenObject;
pub use self::write::ExternalWriter;
use crate::budget::Budget;
use crate::key_locks::KeyLocks;
use crate::memory::Pool;
use crate::{Block, BlockStore, Content, Reader};

/// The folder of this format's objects.
const VERSION: &str = "blocks-1";
const CONCURRENT_CALLS: usize = 32;

/// Identifies an object by its path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ObjectId {
    /// The stable hash of the block's app and name.
    pub key_hash: u64,
    /// The block's generation.
    pub generation: u64,
}

impl ObjectId {
    /// Returns the id of the given generation of `key`.
    pub fn new(key: &BlockKey, generation: u64) -> Self {
        Self { key_hash: key.stable_hash(), generation }
    }

    fn parse(directory_name: &str, file_name: &str) -> Option<Self> {
        let parse_hex = |text| u64::from_str_radix(text, 16).ok();
        Some(Self { key_hash: parse_hex(directory_name)?, generation: parse_hex(file_name)? })
    }

    fn from_path(path: &Path) -> Option<Self> {
        let mut parts = path.as_ref().rsplit('/');
        let file_name = parts.next()?;
        Self::parse(parts.next()?, file_name)
    }
}

/// An object that [`ExternalStore::scan`] has found.
pub enum ListedObject {
    /// A block, as its header describes it.
    Block(BlockKey, CopyStatus),
    /// An object whose header is corrupt or cannot be read.
    Unreadable(ObjectId, Error),
}

/// Blocks in an object store. Every read is verified. One cluster owns a location at a time.
#[derive(Clone)]
pub struct ExternalStore {
    objects: Arc<dyn ObjectStore>,
    /// The directory of the blocks in `objects`.
    root: Path,
    /// The store of the owner records, which are directly under its `prefix`.
    owner_records: Arc<dyn ObjectStore>,
    prefix: Path,
    owner_observation: Arc<parking_lot::Mutex<Option<lease::OwnerObservation>>>,
    /// The directory of a `file://` store.
    local_root: Option<Arc<std::path::Path>>,
    /// How messages name it.
    url: Arc<str>,
    pool: Arc<Pool>,
    /// For [`BlockStore::put`]. A cluster has its master for that.
    writes: KeyLocks,
}

impl ExternalStore {
    /// Keeps blocks under `prefix` in any object store.
    pub fn new(objects: Arc<dyn ObjectStore>, prefix: &str) -> Result<Self> {
        let prefix =
            Path::parse(prefix).map_err(|error| ErrorKind::Invalid.because(error.to_string()))?;
        let (url, root) = (
            format!("{objects}/{prefix}").into(),
            prefix.parts().chain([VERSION.into()]).collect(),
        );
        Ok(Self {
            owner_records: Arc::clone(&objects),
            objects,
            prefix,
            root,
            local_root: None,
            owner_observation: Arc::default(),
            url,
            pool: Pool::new(&Budget::new(0), false)?,
            writes: KeyLocks::default(),
        })
    }

    /// Where it is.
    pub fn url(&self) -> &str {
        &self.url
    }

    fn folder(&self, key: &BlockKey) -> Path {
        self.root.parts().chain([format!("{:016x}", key.stable_hash()).into()]).collect()
    }

    fn path(&self, key: &BlockKey, generation: u64) -> Path {
        self.get_object_path(ObjectId::new(key, generation))
    }

    fn get_object_path(&self, ObjectId { key_hash, generation }: ObjectId) -> Path {
        self.root
            .parts()
            .chain([key_hash, generation].map(|number| format!("{number:016x}").into()))
            .collect()
    }

    #[cold]
    fn failure(&self, verb: &str, error: &object_store::Error) -> Error {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        let kind = match error {
            NotFound { .. } if verb == "read" => ErrorKind::Corrupt,
            PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::Denied,
            _ => ErrorKind::Unavailable,
        };
        let why = error.to_string().replace(char::is_control, " ");
        kind.because(format!(
            "cannot {verb} in {:?}: {}",
            self.url,
            &why[..why.floor_char_boundary(500)]
        ))
    }

    fn create_unmounted_error(&self) -> Error {
        ErrorKind::Unavailable
            .because(format!("the external store {:?} is empty or is not mounted", self.url))
    }

    /// The request that finds the object also gets its first `start_len` bytes, which may be all.
    async fn open(&self, key: &BlockKey, generation: u64, start_len: u64) -> Result<OpenObject> {
        let (path, options) =
            (self.path(key, generation), GetOptions::new().with_range(Some(0..start_len)));
        let object = async {
            let failed = |error| self.failure("read", &error);
            let start = match self.objects.get_opts(&path, options).await {
                Err(object_store::Error::NotFound { .. }) if !self.has_owner_record().await => {
                    return Err(self.create_unmounted_error());
                }
                result => result.map_err(failed)?,
            };
            let meta = start.meta.clone();
            OpenObject::open(self, meta, start.bytes().await.map_err(failed)?).await
        };
        object.await.map_err(|error| error.context(key))
    }

    /// Opens a range of a block. One that is not there is corrupt, since the caller knows of it.
    pub async fn reader(
        &self,
        key: &BlockKey,
        generation: u64,
        range: ByteRange,
    ) -> Result<Reader> {
        let start_len = if range == ByteRange::ALL { read::START_LEN } else { 1 };
        Reader::of_object(self.open(key, generation, start_len).await?, range, &self.pool)
    }

    /// What a block holds, by its header.
    pub async fn content(&self, key: &BlockKey, generation: u64) -> Result<Content> {
        let OpenObject { info, digest, .. } = self.open(key, generation, 1).await?;
        Ok(Content::of(info, digest))
    }

    /// Lists the objects that are `selected`, with one request for the header of each. The stream fails
    /// only if the listing does.
    pub fn scan<F>(&self, selected: F) -> impl Stream<Item = Result<ListedObject>> + Send + use<F>
    where
        F: Fn(ObjectId) -> bool + Send + 'static,
    {
        let store = self.clone();
        let describe = move |listed: object_store::Result<ObjectMeta>| {
            let description = match listed {
                Ok(meta) => ObjectId::from_path(&meta.location)
                    .filter(|&object| selected(object))
                    .map(|object| Ok((object, meta))),
                Err(error) => Some(Err(store.failure("list", &error))),
            };
            let store = store.clone();
            std::future::ready(description.map(|found| async move {
                let (object, meta) = found?;
                Ok(match OpenObject::open(&store, meta, Bytes::new()).await {
                    Ok(OpenObject { info, digest, .. }) => ListedObject::Block(
                        info.key.clone(),
                        info.status(Placement::External, Some(digest)),
                    ),
                    Err(error) => ListedObject::Unreadable(object, error),
                })
            }))
        };
        self.objects.list(Some(&self.root)).filter_map(describe).buffer_unordered(CONCURRENT_CALLS)
    }

    /// Deletes these generations of these blocks, if they are there.
    pub async fn delete(&self, blocks: &[(BlockKey, u64)]) -> Result<()> {
        self.delete_paths(
            blocks.iter().map(|(key, generation)| self.path(key, *generation)).collect(),
        )
        .await
    }

    async fn delete_paths(&self, paths: Vec<Path>) -> Result<()> {
        let mut deleted =
            self.objects.delete_stream(futures_util::stream::iter(paths).map(Ok).boxed());
        // One object that cannot be deleted does not keep the others.
        let mut first_error = None;
        while let Some(result) = deleted.next().await {
            match result {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) if self.is_remote() => return Err(self.failure("delete", &error)),
                Err(error) => first_error = first_error.or(Some(self.failure("delete", &error))),
            }
        }
        first_error.map_or(Ok(()), Err)
    }

    /// Returns whether the block, whose size is that of `bytes`, consists of `bytes`.
    async fn has_bytes(&self, key: &BlockKey, generation: u64, mut bytes: &[u8]) -> Result<bool> {
        let mut reader = self.reader(key, generation, ByteRange::ALL).await?;
        while let Some(stored) = reader.next().await? {
            if bytes.split_off(..stored.len()) != Some(&stored[..]) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The generations of a block, the newest last.
    async fn find(&self, key: &BlockKey) -> Result<Vec<(BlockKey, u64)>> {
        let listed = self.objects.list(Some(&self.folder(key))).try_collect::<Vec<_>>().await;
        let listed = listed.map_err(|error| self.failure("list", &error))?;
        let generations =
            listed.iter().filter_map(|it| u64::from_str_radix(it.location.filename()?, 16).ok());
        let mut found = Vec::from_iter(generations.map(|generation| (key.clone(), generation)));
        found.sort();
        Ok(found)
    }
}

impl BlockStore for ExternalStore {
    async fn put(&self, key: &BlockKey, bytes: Bytes) -> Result<PutResult> {
        let _turn = self.writes.lock(key.into()).await;
        let existing = self.find(key).await?.pop().map(|(_, generation)| generation);
        if let Some(generation) = existing {
            let Content { size, digest, .. } = self.content(key, generation).await?;
            if (size, digest) != (bytes.len() as u64, Digest::of(&bytes)) {
                return Err(Error::conflict(key));
            }
            match self.has_bytes(key, generation, &bytes).await {
                Ok(true) => {
                    let (level, placement) = (StorageLevel::EXTERNAL, Placement::External);
                    return Ok(PutResult {
                        size,
                        level,
                        placement,
                        copies: 1,
                        existed: true,
                        evicted: Vec::new(),
                    });
                }
                Ok(false) => return Err(Error::conflict(key)),
                // The put repairs the object.
                Err(error) if error.kind() == ErrorKind::Corrupt => {}
                Err(error) => return Err(error),
            }
        }
        let writer =
            self.writer(key.clone(), &StorageLevel::EXTERNAL.into(), existing.unwrap_or(0))?;
        Ok(PutResult { existed: existing.is_some(), ..writer.finish(bytes).await?.0 })
    }

    async fn get(&self, key: &BlockKey) -> Result<Option<Block>> {
        let Some((_, generation)) = self.find(key).await?.pop() else { return Ok(None) };
        self.reader(key, generation, ByteRange::ALL).await?.rest().await.map(Some)
    }

    async fn size(&self, key: &BlockKey) -> Result<Option<u64>> {
        let Some((_, generation)) = self.find(key).await?.pop() else { return Ok(None) };
        Ok(Some(self.content(key, generation).await?.size))
    }

    async fn remove(&self, key: &BlockKey) -> Result<bool> {
        let found = self.find(key).await?;
        self.delete(&found).await.map(|()| !found.is_empty())
    }

    async fn clear(&self) -> Result<u64> {
        let listed = self.objects.list(Some(&self.root)).try_collect::<Vec<_>>().await;
        let paths = listed
            .map_err(|error| self.failure("list", &error))?
            .into_iter()
            .map(|meta| meta.location);
        let paths = Vec::from_iter(paths.filter(|path| ObjectId::from_path(path).is_some()));
        let count = paths.len() as u64;
        self.delete_paths(paths).await.map(|()| count)
    }
}
