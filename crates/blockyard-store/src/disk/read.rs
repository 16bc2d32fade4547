//! Reading blocks. No byte is handed over before its chunk's checksum has passed.

use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use blockyard_core::checksum::checksum;
use blockyard_core::{Counter, Error, ErrorKind, IncidentKind, PIECE_LEN, Result};
use blockyard_sys::machine::lacks_descriptors;
use blockyard_sys::{SHARE_LEN, share_out};
use bytes::Bytes;

use super::format::{self, CHECKSUM_LEN, Chunking};
use super::fs::{File, Wait, unless_missing};
use super::{Disk, Record};
use crate::blocking::may_block;
use crate::{Key, offload};

/// Up to this length, copying a range out of its chunks costs less than reading its ends apart.
const MAX_COPIED_LEN: usize = 72 << 10;
/// The most that is copied out of the page cache on a thread that other tasks share.
const MAX_INLINE_LEN: u64 = 4 << 20;

/// An open record. It stays readable if the block is removed or compacted.
#[derive(Clone)]
pub(crate) struct OpenRecord {
    pub(super) disk: Arc<Disk>,
    pub(crate) record: Arc<Record>,
    pub(super) file: Arc<dyn File>,
}

enum Fault {
    Io(io::Error),
    /// The chunk with this number is damaged or cut short.
    Chunk(u64),
}

impl Disk {
    pub(crate) fn open_record(self: &Arc<Self>, key: Key<'_>) -> Result<Option<OpenRecord>> {
        while let Some(record) = self.records.get(key) {
            record.used.store(true, Relaxed);
            match record.segment.data() {
                Ok(file) => return Ok(Some(OpenRecord { disk: Arc::clone(self), record, file })),
                // A removal or a compaction took the file away since the lookup.
                Err(_) if !self.is_current(&record) => {}
                Err(error) => return Err(self.report(&record, Fault::Io(error))),
            }
        }
        Ok(None)
    }

    /// Whether every byte of the block can be read, now and after a restart.
    pub(crate) async fn is_intact(&self, record: &Arc<Record>) -> bool {
        let read = Arc::clone(record);
        let intact = offload(move || read.is_linked() && read.verify().unwrap_or(false)).await;
        self.mark(record, !intact);
        intact
    }

    fn mark(&self, record: &Record, damaged: bool) {
        if record.damaged.swap(damaged, Relaxed) != damaged {
            self.records.note_change(record);
        }
    }

    #[cold]
    fn report(&self, record: &Record, fault: Fault) -> Error {
        // An unreadable copy needs repair too. If the fault passes, the repair finds it intact.
        if !matches!(&fault, Fault::Io(error) if lacks_descriptors(error)) {
            self.mark(record, true);
        }
        let (key, path) = (&record.info.key, record.segment.data_path());
        let damage = match fault {
            Fault::Io(error) if error.kind() == io::ErrorKind::NotFound => "is missing".to_owned(),
            Fault::Io(error) => {
                let error = Error::system(format_args!("cannot read {key} from {path:?}"), &error);
                self.activity.note(IncidentKind::Corrupt, key, error.message());
                return error;
            }
            Fault::Chunk(chunk) => {
                let start = chunk * record.info.chunking.len() as u64;
                format!("fails its checksum from byte {start} of the block")
            }
        };
        self.activity.add(Counter::CorruptReads, 1);
        self.activity.note(IncidentKind::Corrupt, key, format!("{path:?} {damage}"));
        let error = ErrorKind::Corrupt.because(format!("{key} is damaged: {path:?} {damage}"));
        tracing::warn!("{error}");
        error
    }
}

impl OpenRecord {
    /// Reads a range that lies inside the block.
    pub(crate) async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let (start, len) = (range.start, range.end - range.start);
        let mut buffer = self.disk.pool.buffer(len)?;
        if may_block() {
            self.read_waiting(start, &mut buffer)?;
        } else if len > MAX_INLINE_LEN
            || self.record.read(&*self.file, start, &mut buffer, Wait::Never).is_err()
        {
            let this = self.clone();
            buffer =
                offload(move || this.read_waiting(start, &mut buffer).map(|()| buffer)).await?;
        }
        if len == self.record.info.size
            && self.record.damaged.load(Relaxed)
            && self.record.is_linked()
        {
            // The fault has passed, as when a directory is back.
            self.disk.mark(&self.record, false);
        }
        Ok(Bytes::from_owner(buffer))
    }

    fn read_waiting(&self, start: u64, into: &mut [u8]) -> Result<()> {
        let read = share_out(into.chunks_mut(SHARE_LEN), |at, share| {
            self.record.read(&*self.file, start + at, share, Wait::ForDevice)
        });
        read.map_err(|fault| self.disk.report(&self.record, fault))
    }
}

impl Record {
    /// Whether every byte of the block passes its checksum. It may wait for the device.
    pub(super) fn verify(&self) -> io::Result<bool> {
        let Some(file) = unless_missing(self.segment.data())? else { return Ok(false) };
        let step = PIECE_LEN as u64;
        let mut buffer = vec![0; step.min(self.info.size) as usize];
        for start in (0..self.info.size).step_by(step as usize) {
            let into = &mut buffer[..step.min(self.info.size - start) as usize];
            match self.read(&*file, start, into, Wait::ForDevice) {
                Ok(()) => {}
                Err(Fault::Chunk(_)) => return Ok(false),
                Err(Fault::Io(error)) => return Err(error),
            }
        }
        Ok(true)
    }

    pub(super) fn body_offset(&self) -> u64 {
        u64::from(self.offset) + format::header_len(&self.info)
    }

    fn read(
        &self,
        file: &(dyn File + 'static),
        mut start: u64,
        mut into: &mut [u8],
        wait: Wait,
    ) -> Result<(), Fault> {
        let chunk_len = self.info.chunking.len();
        while !into.is_empty() {
            let (chunk, skip) = (start / chunk_len as u64, start as usize % chunk_len);
            let to_end = self.info.size - start;
            let whole = if into.len() as u64 == to_end {
                into.len()
            } else {
                into.len() & !(chunk_len - 1)
            };
            let ragged = skip > 0 || whole < into.len();
            let covering = (skip + into.len()).next_multiple_of(chunk_len);
            let len = if ragged && covering <= MAX_COPIED_LEN {
                self.read_part(file, chunk, skip, into, wait)?;
                into.len()
            } else if skip > 0 || whole == 0 {
                let len = into.len().min(chunk_len - skip);
                self.read_part(file, chunk, skip, &mut into[..len], wait)?;
                len
            } else {
                let len = whole.min(PIECE_LEN);
                self.read_chunks(file, chunk, &mut into[..len], wait)?;
                len
            };
            into = &mut into[len..];
            start += len as u64;
        }
        Ok(())
    }

    /// Reads a range that starts `skip` bytes into a chunk. The checksums cover more than is wanted, so
    /// the chunks are read elsewhere first.
    fn read_part(
        &self,
        file: &(dyn File + 'static),
        first: u64,
        mut skip: usize,
        mut into: &mut [u8],
        wait: Wait,
    ) -> Result<(), Fault> {
        let (chunking, start) = (self.info.chunking, first * self.info.chunking.len() as u64);
        let covering = (skip + into.len()).next_multiple_of(chunking.len()) as u64;
        let mut body = vec![0; chunking.body_len(covering.min(self.info.size - start)) as usize];
        self.read_body(file, first, &mut [IoSliceMut::new(&mut body)], wait)?;
        for (number, sealed) in (first..).zip(body.chunks(chunking.len() + CHECKSUM_LEN)) {
            let (chunk, seal) = sealed.split_last_chunk().ok_or(Fault::Chunk(number))?;
            self.check(chunk, number, seal)?;
            let wanted = &chunk[std::mem::take(&mut skip)..];
            let to = into.split_off_mut(..wanted.len().min(into.len())).unwrap_or_default();
            to.copy_from_slice(&wanted[..to.len()]);
        }
        Ok(())
    }

    /// Reads whole chunks, [`PIECE_LEN`] bytes at most, straight into their place.
    fn read_chunks(
        &self,
        file: &(dyn File + 'static),
        first: u64,
        into: &mut [u8],
        wait: Wait,
    ) -> Result<(), Fault> {
        let chunk_len = self.info.chunking.len();
        let mut seals = [[0; CHECKSUM_LEN]; PIECE_LEN / Chunking::FINE.len()];
        let pairs = into.chunks_mut(chunk_len).zip(&mut seals);
        let mut slices =
            Vec::from_iter(pairs.flat_map(|(chunk, seal)| [chunk, seal].map(IoSliceMut::new)));
        self.read_body(file, first, &mut slices, wait)?;
        let mut sealed = (first..).zip(into.chunks(chunk_len).zip(&seals));
        sealed.try_for_each(|(number, (chunk, seal))| self.check(chunk, number, seal))
    }

    /// If the file ends early, a seal stays zero or is cut, and fails its check.
    fn read_body(
        &self,
        file: &(dyn File + 'static),
        first_chunk: u64,
        into: &mut [IoSliceMut<'_>],
        wait: Wait,
    ) -> Result<(), Fault> {
        let before = first_chunk * (self.info.chunking.len() + CHECKSUM_LEN) as u64;
        file.read_all(into, self.body_offset() + before, wait).map_err(Fault::Io)
    }

    fn check(&self, chunk: &[u8], number: u64, seal: &[u8; CHECKSUM_LEN]) -> Result<(), Fault> {
        let intact = *seal == format::seal(checksum(chunk), self.info.generation, number);
        intact.ok_or(Fault::Chunk(number))
    }
}
