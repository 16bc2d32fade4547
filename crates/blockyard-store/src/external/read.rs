//! Reading an object. A request takes so long that a stream asks for large windows, ahead of time.

use std::collections::VecDeque;
use std::ops::Range;

use blockyard_core::checksum::{CHUNK_LEN, checksum};
use blockyard_core::{Error, ErrorKind, Result};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};
use parking_lot::Mutex;

use super::ExternalStore;
use crate::block::BlockInfo;
use crate::disk::format::{self, CHECKSUM_LEN};

const CHUNK: u64 = CHUNK_LEN as u64;
/// How many chunks one request of a stream asks for, and how many requests are made ahead.
const WINDOW: u64 = 64;
const AHEAD: u64 = 3;
/// What is fetched of an object's end to find its header, which is enough for most.
const TAIL_LEN: u64 = 4 << 10;

/// What the first request for a whole block asks for: a window, and room for a header.
pub(super) const START_LEN: u64 = WINDOW * (CHUNK + CHECKSUM_LEN as u64) + TAIL_LEN;

type Fetch = Shared<BoxFuture<'static, Result<Bytes>>>;

pub(crate) struct OpenObject {
    pub(crate) info: BlockInfo,
    pub(crate) digest: u64,
    store: ExternalStore,
    path: Path,
    /// The object's first bytes.
    start: Bytes,
    /// The stored bytes that are going to be read in order.
    pub(crate) stream: Range<u64>,
    windows: Mutex<VecDeque<(u64, Fetch)>>,
}

async fn fetch(store: ExternalStore, path: Path, start: Bytes, range: Range<u64>) -> Result<Bytes> {
    if range.end <= start.len() as u64 {
        return Ok(start.slice(range.start as usize..range.end as usize));
    }
    store.objects.get_range(&path, range).await.map_err(|error| store.failure("read", &error))
}

fn damaged(path: &Path, how: &str) -> Error {
    ErrorKind::Corrupt.because(format!("the object {:?} {how}", path.as_ref()))
}

impl OpenObject {
    pub(super) async fn open(
        store: &ExternalStore,
        ObjectMeta { location: path, size, .. }: ObjectMeta,
        start: Bytes,
    ) -> Result<Self> {
        let tail =
            |len| fetch(store.clone(), path.clone(), start.clone(), size.saturating_sub(len)..size);
        let mut end = tail(TAIL_LEN).await?;
        let len = end
            .last_chunk()
            .map_or(0, |len| u64::from(u32::from_le_bytes(*len)))
            .min(format::MAX_HEADER_LEN)
            + 4;
        if len > TAIL_LEN {
            end = tail(len).await?;
        }
        let header =
            end.len().checked_sub(len as usize).and_then(|at| format::decode_header(&end[at..], 0));
        let fits = |it: &format::Header| {
            format::body_len(&it.info).saturating_add(len) == size
                && store.path(&it.info.key, it.info.generation) == path
        };
        let format::Header { info, digest, .. } =
            header.filter(fits).ok_or_else(|| damaged(&path, "has no intact header"))?;
        Ok(Self {
            info,
            digest,
            store: store.clone(),
            path,
            start,
            stream: 0..0,
            windows: Mutex::default(),
        })
    }

    /// Starts to fetch chunks, with their seals.
    fn start(&self, chunks: &Range<u64>) -> Fetch {
        let [start, end] = [chunks.start, chunks.end]
            .map(|chunk| self.info.chunking.body_len(self.info.size.min(chunk * CHUNK)));
        let fetched = fetch(self.store.clone(), self.path.clone(), self.start.clone(), start..end);
        // What is here already is not worth waking another thread for.
        if end <= self.start.len() as u64 {
            return fetched.boxed().shared();
        }
        let task = tokio::spawn(fetched);
        async { task.await.map_err(std::io::Error::from)? }.boxed().shared()
    }

    /// The chunks that come with `chunk`, of those up to `end`.
    fn window_at(&self, chunk: u64, end: u64) -> (Range<u64>, Fetch) {
        let stream = self.stream.start / CHUNK..self.stream.end.div_ceil(CHUNK);
        let chunks_of = |window: u64| {
            (window * WINDOW).max(stream.start)..((window + 1) * WINDOW).min(stream.end)
        };
        if !stream.contains(&chunk) {
            let chunks = chunk..end.min(chunk + WINDOW);
            return (chunks.clone(), self.start(&chunks));
        }
        let (wanted, mut windows) = (chunk / WINDOW, self.windows.lock());
        // Pieces are read a little out of order, so the window before is kept too.
        windows
            .retain(|(window, _)| (wanted.saturating_sub(1)..=wanted + AHEAD + 1).contains(window));
        for window in (wanted..=wanted + AHEAD).filter(|&it| !chunks_of(it).is_empty()) {
            if windows.iter().all(|(started, _)| *started != window) {
                windows.push_back((window, self.start(&chunks_of(window))));
            }
        }
        let (_, fetch) =
            windows.iter().find(|(window, _)| *window == wanted).expect("it was started above");
        (chunks_of(wanted), fetch.clone())
    }

    /// Fills `into` with the stored bytes from `start`.
    pub(crate) async fn read(&self, mut start: u64, mut into: &mut [u8]) -> Result<()> {
        let end = (start + into.len() as u64).div_ceil(CHUNK);
        while !into.is_empty() {
            let (chunks, fetch) = self.window_at(start / CHUNK, end);
            let bytes = fetch
                .await
                .inspect_err(|_| self.windows.lock().clear())
                .map_err(|it| it.context(&self.info.key))?;
            for number in start / CHUNK..chunks.end.min(end) {
                let (at, len) = (
                    self.info.chunking.body_len((number - chunks.start) * CHUNK),
                    CHUNK.min(self.info.size - number * CHUNK),
                );
                let sealed = bytes
                    .get(at as usize..(at + len) as usize + CHECKSUM_LEN)
                    .and_then(<[u8]>::split_last_chunk);
                let intact = sealed.filter(|(chunk, seal)| {
                    **seal == format::seal(checksum(chunk), self.info.generation, number)
                });
                let (chunk, _) = intact.ok_or_else(|| {
                    damaged(&self.path, "fails its checksum").context(&self.info.key)
                })?;
                let wanted = &chunk[(start % CHUNK) as usize..];
                let to = into
                    .split_off_mut(..wanted.len().min(into.len()))
                    .expect("it is no longer than that");
                to.copy_from_slice(&wanted[..to.len()]);
                start += to.len() as u64;
            }
        }
        Ok(())
    }
}
