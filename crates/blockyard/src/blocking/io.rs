//! Readers and writers with the standard library's traits.

use std::io;

use blockyard_core::{PutResult, Result, Source, TypeDescription};
use bytes::{Buf, Bytes};

use super::waiter::Waiter;

/// A [`crate::Reader`] as [`io::Read`] and [`io::BufRead`]. Converting one of its [`io::Error`]s
/// into an [`Error`](crate::Error) gives the original back.
pub struct Reader {
    reader: crate::Reader,
    piece: Bytes,
    waiter: Waiter,
}

impl Reader {
    pub(super) fn new(reader: crate::Reader, waiter: &Waiter) -> Self {
        Self { reader, piece: Bytes::new(), waiter: waiter.clone() }
    }

    /// How many bytes are still to come.
    pub fn remaining(&self) -> u64 {
        self.reader.remaining() + self.piece.len() as u64
    }

    /// Where the bytes come from.
    pub fn source(&self) -> Source {
        self.reader.source()
    }

    /// What the put said the bytes are.
    pub fn type_description(&self) -> &TypeDescription {
        self.reader.type_description()
    }
}

impl io::BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.is_empty() {
            self.piece = Bytes::new(); // Frees its buffer for the next piece.
            self.piece = self.waiter.wait(self.reader.next())?.unwrap_or_default();
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, len: usize) {
        self.piece.advance(len.min(self.piece.len()));
    }
}

impl io::Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = io::BufRead::fill_buf(self)?.read(into)?;
        self.piece.advance(len);
        Ok(len)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.waiter.wait_in_drop(self.reader.0.settle());
    }
}

/// A [`crate::Writer`] as [`io::Write`]. It needs no [`io::BufWriter`]. Nobody sees the block before
/// [`Writer::finish`], and dropping the writer leaves nothing.
pub struct Writer {
    /// Taken only by `finish`.
    writer: Option<crate::Writer>,
    waiter: Waiter,
}

impl Writer {
    pub(super) fn new(writer: crate::Writer, waiter: &Waiter) -> Self {
        Self { writer: Some(writer), waiter: waiter.clone() }
    }

    /// Whether the name already holds a block. The put then succeeds only with the same bytes.
    pub fn exists(&self) -> bool {
        self.writer.as_ref().is_some_and(crate::Writer::exists)
    }

    /// Takes the next bytes without a copy.
    pub fn write_bytes(&mut self, bytes: impl Into<Bytes>) -> Result<()> {
        self.waiter.wait(self.writer.as_mut().expect(UNFINISHED).write(bytes))
    }

    /// Stores the block.
    pub fn finish(mut self) -> Result<PutResult> {
        self.waiter.wait(self.writer.take().expect(UNFINISHED).finish())
    }
}

const UNFINISHED: &str = "finishing consumes the writer";

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.waiter.wait(self.writer.as_mut().expect(UNFINISHED).write_slice(bytes))?;
        Ok(bytes.len())
    }

    /// There is nothing to flush, because the block is stored all at once.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(writer) = &mut self.writer {
            self.waiter.wait_in_drop(writer.destination.settle());
        }
    }
}
