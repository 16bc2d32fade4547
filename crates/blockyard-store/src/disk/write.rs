//! Writing blocks. Everything here may wait for the device; see [`Disk::schedule`].

use std::io::{self, IoSlice};
use std::sync::Arc;

use blockyard_core::checksum::{CHUNK_LEN, Chunker, chain, checksum};
use blockyard_core::{Durability, Result};

use super::format::Chunking;
use super::fs::{File, new_id};
use super::layout::{NAMES_LEN, own_footprint};
use super::segment::{Refusal, Segment};
use super::segment_files::{INDEX, Kind};
use super::{Disk, Draft, OpenRecord, Pending, Record, Ticket, format};
use crate::block::BlockInfo;
use crate::packing::Packed;

/// How many chunks go in one write: few enough to be in the CPU's cache after their checksums.
const CHUNKS_PER_WRITE: usize = 4;
/// How far a file of unknown length is extended ahead of its bytes, at most.
const MAX_ALLOCATION_STEP: u64 = 64 << 20;

/// Which of a directory's two open segments a record goes to. They are apart so that a sync does
/// not have to flush blocks that never asked for one.
#[derive(Clone, Copy)]
pub(super) enum Head {
    Plain,
    Synced,
}

/// Checksums a block's chunks in order.
pub(crate) struct Sealer {
    generation: u64,
    chunking: Chunking,
    /// The length and the digest of the bytes so far.
    pub(crate) len: u64,
    pub(crate) digest: u64,
}

impl Sealer {
    pub(crate) fn new(info: &BlockInfo) -> Self {
        Self { generation: info.generation, chunking: info.chunking, len: 0, digest: 0 }
    }

    /// The seals of the next bytes, which are a multiple of [`CHUNK_LEN`] unless they are the last.
    pub(crate) fn seals(&mut self, bytes: &[u8]) -> Vec<[u8; format::CHECKSUM_LEN]> {
        let chunk_len = self.chunking.len();
        let mut seals = Vec::with_capacity(bytes.len().div_ceil(chunk_len));
        for run in bytes.chunks(CHUNK_LEN) {
            // The digest does not depend on the chunking, so that any two copies can be compared.
            let of_run = checksum(run);
            self.digest = chain(self.digest, of_run);
            for chunk in run.chunks(chunk_len) {
                let sum = if chunk.len() == run.len() { of_run } else { checksum(chunk) };
                seals.push(format::seal(sum, self.generation, self.len / chunk_len as u64));
                self.len += chunk.len() as u64;
            }
        }
        seals
    }

    /// Gives `write` the next chunks, each followed by its seal.
    fn with_body<T>(
        &mut self,
        bytes: &[u8],
        write: impl FnOnce(&mut [IoSlice<'_>], u64) -> T,
    ) -> T {
        let seals = self.seals(bytes);
        let pairs = bytes.chunks(self.chunking.len()).zip(&seals);
        let mut body =
            Vec::from_iter(pairs.flat_map(|(chunk, seal)| [chunk, seal].map(IoSlice::new)));
        write(&mut body, self.digest)
    }
}

impl Disk {
    /// Writes a whole block. If one directory fails, the next is tried.
    pub(crate) fn write(
        self: &Arc<Self>,
        info: &BlockInfo,
        bytes: &[u8],
        ticket: &Arc<Ticket>,
    ) -> Result<Pending> {
        self.metadata.prepare_record(info);
        self.in_some_directory(|directory| {
            if self.layout.is_shared(info) {
                return self.write_shared(directory, info, bytes, ticket);
            }
            let mut file = OwnFile::create(self, directory, info, ticket)?;
            file.write(bytes)?;
            file.finish(info.packed())
        })
    }

    /// Starts a block in a file of its own. `info.size` is its length if that is known, or else zero.
    pub(crate) fn start(
        self: &Arc<Self>,
        info: &BlockInfo,
        ticket: &Arc<Ticket>,
    ) -> Result<OwnFile> {
        self.in_some_directory(|directory| OwnFile::create(self, directory, info, ticket))
    }

    fn in_some_directory<T>(&self, attempt: impl Fn(usize) -> Result<T>) -> Result<T> {
        let (count, first) = (self.directories.len(), self.next_directory());
        let attempt = |index: usize| {
            self.metadata.ensure_stored(index)?;
            attempt(index).inspect(|_| self.directories[index].note_success())
        };
        (1..count).fold(attempt(first), |result, next| {
            result.or_else(|_| attempt((first + next) % count))
        })
    }

    fn write_shared(
        self: &Arc<Self>,
        directory: usize,
        info: &BlockInfo,
        bytes: &[u8],
        ticket: &Arc<Ticket>,
    ) -> Result<Pending> {
        let synced = info.level.durability() == Durability::Synced;
        let head = if synced { Head::Synced } else { Head::Plain };
        Sealer::new(info).with_body(bytes, |body, digest| {
            let digest = info.packed().map_or(digest, |packed| packed.digest);
            let draft = Draft { info: info.clone(), digest, ticket: Arc::clone(ticket) };
            let spare = Some(self.layout.compaction_room());
            self.with_room(info, || {
                let appended = self.append(directory, head, &draft, body, spare);
                let record = appended.inspect_err(|_| self.bury_detached(()))?;
                Ok(record.map(|record| Pending::new(self, record)))
            })
        })
    }

    /// Appends to a directory's open segment, or to a new one. `None` if the files may not grow.
    /// The remains of a failed write are left in the graveyard.
    pub(super) fn append(
        &self,
        directory: usize,
        head: Head,
        draft: &Draft,
        body: &[IoSlice<'_>],
        spare: Option<u64>,
    ) -> Result<Option<Arc<Record>>> {
        let mut head = self.heads[directory][head as usize].lock();
        let directory = &self.directories[directory];
        let mut has_created_segment = false;
        loop {
            self.check_open()?;
            match head.as_ref().map(|segment| segment.append(draft, body, self.layout, spare)) {
                Some(Ok(record)) => return Ok(Some(record)),
                Some(Err(Refusal::NoRoom)) => return Ok(None),
                Some(Err(Refusal::Failed(record, error))) => {
                    self.queue_tombstone(record);
                    return Err(directory.failure("write", &error));
                }
                Some(Err(Refusal::Sealed)) | None => {}
            }
            if let Some(full) = head.take() {
                full.state.lock().seal();
                self.segment_completed.notify_one();
                self.note_if_sparse(&full);
            }
            let failed = |error| directory.failure("create a file", &error);
            directory.verify_identity().map_err(failed)?;
            if std::mem::replace(&mut has_created_segment, true) {
                return Err(failed(io::Error::other("a new segment became unusable")));
            }
            let segment =
                Segment::new(new_id(), Kind::Shared, directory, self.space.force(NAMES_LEN));
            segment
                .create()
                .inspect_err(|_| self.backlog.unlink_segment(&segment))
                .map_err(failed)?;
            self.shared_segments.lock().insert(segment.id, Arc::clone(&segment));
            *head = Some(segment);
        }
    }
}

/// A block on its way into a file of its own. Its header is written last, so until then the file
/// is no block: dropping this deletes it, and so does recovery.
pub(crate) struct OwnFile {
    disk: Arc<Disk>,
    segment: Arc<Segment>,
    file: Arc<dyn File>,
    /// The size in it is what there is room for.
    info: BlockInfo,
    ticket: Arc<Ticket>,
    sealer: Sealer,
    chunker: Chunker,
    received: u64,
    finished: bool,
}

impl OwnFile {
    fn create(
        disk: &Arc<Disk>,
        directory: usize,
        info: &BlockInfo,
        ticket: &Arc<Ticket>,
    ) -> Result<Self> {
        disk.check_open()?;
        let directory = &disk.directories[directory];
        let segment = Segment::new(new_id(), Kind::Own, directory, disk.space.nothing());
        let file =
            directory.verify_identity().and_then(|()| directory.fs.create(&segment.data_path()));
        let mut this = Self {
            disk: Arc::clone(disk),
            segment,
            file: file.map_err(|error| directory.failure("create a file", &error))?,
            info: BlockInfo { size: 0, ..info.clone() },
            ticket: Arc::clone(ticket),
            sealer: Sealer::new(info),
            chunker: Chunker::default(),
            received: 0,
            finished: false,
        };
        this.extend_to(info.size)?;
        Ok(this)
    }

    fn file_len(&self) -> u64 {
        format::header_len(&self.info) + format::body_len(&self.info)
    }

    /// Makes room, in the budget and in the file, for a block of `size` bytes.
    fn extend_to(&mut self, size: u64) -> Result<()> {
        let info = BlockInfo { size, ..self.info.clone() };
        let (footprint, spare) = (own_footprint(&info), self.disk.layout.compaction_room());
        self.disk.promise(&self.ticket, &info, footprint)?;
        let space = || self.segment.state.lock().space.grow_to(footprint, spare).ok();
        self.disk.with_room(&info, || Ok(space()))?;
        let start = format::body_len(&std::mem::replace(&mut self.info, info));
        // Only for speed. Not every file system can, and if this one is full the write says so.
        let _ = self.file.allocate(start, self.file_len() - start);
        Ok(())
    }

    pub(crate) fn write(&mut self, piece: &[u8]) -> Result<()> {
        self.received += piece.len() as u64;
        if self.received > self.info.size {
            // Room that is taken ahead is missed by other writers, so only a little of what is left.
            let ahead = self.received.min(MAX_ALLOCATION_STEP).min(self.disk.unpromised() / 16);
            self.extend_to(self.received + ahead).or_else(|_| self.extend_to(self.received))?;
        }
        let mut chunker = std::mem::take(&mut self.chunker);
        chunker.push(piece, |chunks| self.write_chunks(chunks))?;
        self.chunker = chunker;
        Ok(())
    }

    fn write_last_chunk(&mut self) -> Result<()> {
        let chunker = std::mem::take(&mut self.chunker);
        self.write_chunks(chunker.rest())
    }

    fn write_chunks(&mut self, chunks: &[u8]) -> Result<()> {
        let written = chunks.chunks(CHUNKS_PER_WRITE * CHUNK_LEN).try_for_each(|run| {
            let done = self.info.chunking.body_len(self.sealer.len);
            let offset = format::header_len(&self.info) + done;
            self.sealer.with_body(run, |body, _| self.file.write_all(body, offset))
        });
        written.map_err(|error| self.segment.directory.failure("write", &error))
    }

    /// Opens what has been written, which never becomes a block. The file loses its name here, and its
    /// space comes back when the reader lets go.
    pub(crate) fn read_back(mut self, packed: Option<Packed>) -> Result<OpenRecord> {
        self.write_last_chunk()?;
        self.info.set_packed(packed);
        let info = BlockInfo { size: self.received, ..self.info.clone() };
        let draft = Draft { info, digest: self.sealer.digest, ticket: Arc::clone(&self.ticket) };
        let record = self.segment.state.lock().enrol(&self.segment, draft, 0, 0);
        Ok(OpenRecord { disk: Arc::clone(&self.disk), record, file: Arc::clone(&self.file) })
    }

    /// Completes the record. If it replaces one, it must be known to have that one's content: with its
    /// header written it would win over the other after a crash.
    pub(crate) fn finish(mut self, packed: Option<Packed>) -> Result<Pending> {
        self.write_last_chunk()?;
        self.info.set_packed(packed);
        self.disk.metadata.prepare_record(&self.info);
        self.disk.check_open()?;
        let segment = Arc::clone(&self.segment);
        let failed = |error| segment.directory.failure("write", &error);
        let is_linked = segment.is_linked(&*self.file).map_err(failed)?;
        is_linked.ok_or_else(|| failed(io::Error::other("the block's file has been deleted")))?;
        segment.create_marker().map_err(failed)?;
        if std::mem::replace(&mut self.info.size, self.received) > self.received {
            self.file.truncate(self.file_len()).map_err(failed)?;
        }
        let footprint = own_footprint(&self.info);
        self.ticket.disk.lock().shrink_to(footprint);
        let (digest, ticket) =
            (packed.map_or(self.sealer.digest, |packed| packed.digest), Arc::clone(&self.ticket));
        let header = format::encode_header(&self.info, digest, segment.id, 0);
        let mut state = segment.state.lock();
        state.space.shrink_to(footprint);
        state.final_len = Some(format::record_len(&self.info));
        let record = state.enrol(&segment, Draft { info: self.info.clone(), digest, ticket }, 0, 0);
        drop(state);

        // From here the file may be a block, which only a burial takes away for good.
        self.finished = true;
        let pending = Pending::new(&self.disk, record);
        self.file.write_bytes(&header, 0).map_err(failed)?;
        let index = segment.directory.fs.create(&segment.path(INDEX)).map_err(failed)?;
        index.write_bytes(&header, 0).map_err(failed)?;
        Ok(pending)
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        if !self.finished {
            self.disk.backlog.unlink_segment(&self.segment);
        }
    }
}
