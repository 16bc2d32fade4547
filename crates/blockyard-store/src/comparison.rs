//! Deciding whether a put has the same bytes as the block that holds its name.
//!
//! The bytes are compared. Only if the stored ones cannot be read does an equal digest suffice, and
//! the put must then store its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use blockyard_core::{BlockKey, Error, ErrorKind, Result};
use bytes::{Buf, Bytes};

use crate::Reader;
use crate::disk::{Disk, Record};
use crate::memory::Pool;

/// How far a put's bytes have been found equal to a block's.
pub(crate) struct Comparison {
    key: BlockKey,
    size: u64,
    /// The block's digest. It is known whenever the block can be unreadable.
    digest: Option<u64>,
    /// `None` once the digest decides.
    reader: Option<Reader>,
    /// What has been read and not yet compared.
    unmatched: Bytes,
    record: Option<Arc<Record>>,
}

impl Comparison {
    /// Compares with the bytes of `reader`, which are in memory.
    pub(crate) fn with_memory(key: BlockKey, reader: Reader) -> Self {
        let size = reader.remaining();
        Self {
            key,
            size,
            digest: None,
            reader: Some(reader),
            unmatched: Bytes::new(),
            record: None,
        }
    }

    /// Compares only the size and the digest.
    pub(crate) fn with_digest(key: BlockKey, size: u64, digest: u64) -> Self {
        Self {
            key,
            size,
            digest: Some(digest),
            reader: None,
            unmatched: Bytes::new(),
            record: None,
        }
    }

    /// Compares with the bytes of `record`, for as long as they are readable.
    pub(crate) fn with_record(
        disk: &Arc<Disk>,
        record: &Arc<Record>,
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        let key = &record.info.key;
        let mut comparison =
            Self::with_digest(key.clone(), record.info.logical_size(), record.digest);
        comparison.record = Some(Arc::clone(record));
        match disk.open_record(key.into()) {
            Ok(open) => comparison.reader = open.map(|open| Reader::of_record(open, pool)),
            Err(error) => comparison.tolerate_unreadable(error)?,
        }
        Ok(comparison)
    }

    /// Fails with `error` unless it means that the stored bytes are lost.
    fn tolerate_unreadable(&self, error: Error) -> Result<()> {
        let is_lost = |record: &Arc<Record>| {
            error.kind() == ErrorKind::Corrupt || record.damaged.load(Relaxed)
        };
        if self.record.as_ref().is_some_and(is_lost) { Ok(()) } else { Err(error) }
    }

    pub(crate) fn get_size(&self) -> u64 {
        self.size
    }

    /// Whether all bytes so far were compared.
    pub(crate) fn is_exact(&self) -> bool {
        self.reader.is_some()
    }

    /// Fails with a conflict unless the block goes on with `piece`. If the block turns out to be
    /// unreadable, it gives the reader, from which the pieces before this one can be read again.
    pub(crate) async fn compare_piece(&mut self, mut piece: &[u8]) -> Result<Option<Reader>> {
        while !piece.is_empty()
            && let Some(reader) = &mut self.reader
        {
            if self.unmatched.is_empty() {
                match reader.next().await {
                    Ok(stored) => {
                        self.unmatched = stored.ok_or_else(|| Error::conflict(&self.key))?
                    }
                    Err(error) => {
                        return self.tolerate_unreadable(error).map(|()| self.reader.take());
                    }
                }
            }
            let len = piece.len().min(self.unmatched.len());
            (piece[..len] == self.unmatched[..len]).ok_or_else(|| Error::conflict(&self.key))?;
            piece.advance(len);
            self.unmatched.advance(len);
        }
        Ok(None)
    }

    /// Fails with a conflict if a put that has ended after `size` bytes differs from the block.
    /// Otherwise it gives the block's reader, if all bytes were compared.
    pub(crate) fn finish(
        &mut self,
        size: u64,
        compute_digest: impl FnOnce() -> u64,
    ) -> Result<Option<Reader>> {
        self.unmatched = Bytes::new();
        let is_equal =
            size == self.size && (self.is_exact() || self.digest == Some(compute_digest()));
        is_equal.then(|| self.reader.take()).ok_or_else(|| Error::conflict(&self.key))
    }

    /// Compares all of a put's bytes. See [`Comparison::finish`].
    pub(crate) async fn compare_whole(&mut self, bytes: &[u8]) -> Result<Option<Reader>> {
        if bytes.len() as u64 == self.size {
            self.compare_piece(bytes).await?;
        }
        self.finish(bytes.len() as u64, || blockyard_core::checksum::Digest::of(bytes))
    }
}
