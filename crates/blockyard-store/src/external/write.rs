//! Uploading a block: in one request if it is small, and else in parts, a few at a time.

use blockyard_core::checksum::CHUNK_LEN;
use blockyard_core::{
    BlockKey, Codec, CopyStatus, Error, PIECE_LEN, Placement, PutOptions, PutResult, Result,
};
use bytes::{BufMut, Bytes};
use object_store::{ObjectStoreExt, PutPayload, WriteMultipart};
use tokio::runtime::Handle;

use super::ExternalStore;
use crate::block::BlockInfo;
use crate::disk::{Sealer, format};
use crate::packing::Packer;

const PART_LEN: u64 = 8 << 20;
/// S3 allows 10,000.
const MAX_PARTS: u64 = 9900;
const CONCURRENT_PARTS: usize = 3;

/// An upload in progress. Dropping it aborts it.
pub struct ExternalWriter {
    store: ExternalStore,
    /// Its size is set at the end.
    info: BlockInfo,
    sealer: Sealer,
    len: Option<u64>,
    received: u64,
    packer: Option<Box<Packer>>,
    /// The start of a chunk whose end has not arrived.
    partial: Vec<u8>,
    /// Chunks and their seals, up to this length, that have not been handed to the upload.
    ready: (Vec<Bytes>, u64),
    upload: Option<(WriteMultipart, Handle)>,
    /// Set during a write, so that it stays set if that fails or is cancelled.
    broken: bool,
}

impl ExternalStore {
    /// Starts to store a generation of a block. Nobody sees it before it is finished.
    pub fn writer(
        &self,
        key: BlockKey,
        options: &PutOptions,
        generation: u64,
    ) -> Result<ExternalWriter> {
        self.check_mounted()?;
        let info = BlockInfo {
            expiry: options.lifetime.expiry(),
            type_description: options.type_description.clone(),
            // It has the default chunks: a request takes so long that small ones would gain nothing.
            ..BlockInfo::plain(key, 0, options.level, generation)
        };
        let packer = options
            .codec
            .filter(|&codec| codec != Codec::None)
            .map(Packer::new)
            .transpose()?
            .map(Box::new);
        let (store, len, (partial, ready)) = (self.clone(), options.len, Default::default());
        Ok(ExternalWriter {
            store,
            sealer: Sealer::new(&info),
            info,
            len,
            received: 0,
            packer,
            partial,
            ready,
            upload: None,
            broken: false,
        })
    }
}

impl ExternalWriter {
    /// Takes the next bytes. It waits while three parts are under way.
    pub async fn write(&mut self, mut bytes: Bytes) -> Result<()> {
        if std::mem::replace(&mut self.broken, true) {
            return Err(Error::broken_writer());
        }
        self.received += bytes.len() as u64;
        while !bytes.is_empty() {
            let piece = bytes.split_to(bytes.len().min(PIECE_LEN));
            let stored = self.packer.as_mut().map(|packer| packer.push(&piece).into_boxed_slice());
            self.cut(stored.map_or(piece, Bytes::from));
            if self.upload.is_some() || self.ready.1 >= PART_LEN {
                self.send().await?;
            }
        }
        self.broken = false;
        Ok(())
    }

    fn cut(&mut self, mut stored: Bytes) {
        while !stored.is_empty() {
            let head = stored.split_to(stored.len().min(CHUNK_LEN - self.partial.len()));
            if head.len() == CHUNK_LEN {
                self.seal(head);
            } else {
                self.partial.extend_from_slice(&head);
                if self.partial.len() == CHUNK_LEN {
                    self.seal_partial();
                }
            }
        }
    }

    fn seal_partial(&mut self) {
        let chunk = std::mem::take(&mut self.partial);
        self.seal(chunk.into());
    }

    fn seal(&mut self, chunk: Bytes) {
        let seal = self.sealer.seals(&chunk).into_flattened();
        self.ready.1 += chunk.len() as u64;
        self.ready.0.extend([chunk, seal.into()]);
    }

    async fn send(&mut self) -> Result<()> {
        let Self { store, info, .. } = self;
        let failed = |error| store.failure("write", &error);
        if self.upload.is_none() {
            let upload = store
                .objects
                .put_multipart(&store.path(&info.key, info.generation))
                .await
                .map_err(failed)?;
            let part_len = PART_LEN.max(self.len.unwrap_or(0) / MAX_PARTS) as usize;
            self.upload =
                Some((WriteMultipart::new_with_chunk_size(upload, part_len), Handle::current()));
        }
        let (upload, _) = self.upload.as_mut().expect("it was started above");
        upload.wait_for_capacity(CONCURRENT_PARTS).await.map_err(failed)?;
        std::mem::take(&mut self.ready).0.into_iter().for_each(|bytes| upload.put(bytes));
        Ok(())
    }

    /// Takes the last bytes, and completes the object. It also returns the object's status.
    pub async fn finish(mut self, last: Bytes) -> Result<(PutResult, CopyStatus)> {
        self.write(last).await?;
        if let Some(len) = self.len.filter(|&len| len != self.received) {
            return Err(Error::wrong_length(len, self.received));
        }
        let (tail, packed) = self.packer.take().map_or_default(|packer| packer.finish(&[]));
        self.cut(tail.into());
        if !self.partial.is_empty() {
            self.seal_partial();
        }
        self.info.size = self.sealer.len;
        self.info.set_packed(packed);
        let digest = packed.map_or(self.sealer.digest, |packed| packed.digest);
        let mut header = format::encode_header(&self.info, digest, 0, 0);
        header.put_u32_le(header.len() as u32);
        self.ready.0.push(header.into());

        if self.upload.is_some() {
            self.send().await?;
        }
        let (store, path) = (&self.store, self.store.path(&self.info.key, self.info.generation));
        let stored = match self.upload.take() {
            // In a task, so that the upload is completed or aborted even if this call is cancelled.
            Some((upload, runtime)) => {
                runtime.spawn(upload.finish()).await.map_err(std::io::Error::from)?
            }
            None => store.objects.put(&path, PutPayload::from_iter(self.ready.0.drain(..))).await,
        };
        stored.map_err(|error| store.failure("write", &error))?;
        let (size, level, placement) = (self.received, self.info.level, Placement::External);
        Ok((
            PutResult { size, level, placement, copies: 1, existed: false, evicted: Vec::new() },
            self.info.status(placement, Some(digest)),
        ))
    }
}

impl Drop for ExternalWriter {
    fn drop(&mut self) {
        if let Some((upload, runtime)) = self.upload.take() {
            runtime.spawn(upload.abort());
        }
    }
}
