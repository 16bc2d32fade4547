//! Writing a block to a worker, a few pieces ahead of its answers.

use std::collections::VecDeque;

use blockyard_core::{Error, ErrorKind, PIECE_LEN, Result};
use blockyard_net::messages::{Finish, ReadBack, Stored, Write, WriterOpened};
use blockyard_net::{Answer, Call, Held, Loan};
use bytes::Bytes;

use crate::reader::WINDOW;

/// A put in progress on a worker. Dropping it before [`RemoteWriter::finish`] leaves nothing.
pub(crate) struct RemoteWriter {
    unanswered: VecDeque<Call<()>>,
    held: Held,
    exists: bool,
    /// The offset and the length of the space in which the block is written, if the worker has lent any.
    space: Option<(Loan, u64, u64)>,
    sent: u64,
    len: Option<u64>,
    /// Set during a write, so that it stays set if that fails or is cancelled.
    broken: bool,
}

impl RemoteWriter {
    pub(crate) fn new(
        Answer { message, held, .. }: Answer<WriterOpened>,
        loan: Option<Loan>,
        len: u64,
    ) -> Result<Self> {
        let space = match (loan, message.lent_at) {
            (Some(loan), Some(offset)) => Some((loan, offset, len)),
            (loan, _) => loan.map(Loan::unused).and(None),
        };
        let held = held.ok_or_else(|| ErrorKind::Invalid.because("the worker holds no writer"))?;
        let (unanswered, exists) = (VecDeque::new(), message.exists);
        Ok(Self { unanswered, held, exists, space, sent: 0, len: None, broken: false })
    }

    /// Whether the name held a block when this writer got it.
    pub(crate) fn exists(&self) -> bool {
        self.exists
    }

    /// Copies the next bytes straight to their place, and says whether the worker has lent one.
    pub(crate) fn write_in_place(&mut self, bytes: &[u8]) -> Result<bool> {
        let Some((loan, offset, len)) = &self.space else { return Ok(false) };
        let start = self.sent;
        self.sent += bytes.len() as u64;
        if self.sent > *len {
            return Err(Error::wrong_length(*len, self.sent));
        }
        loan.write(offset.saturating_add(start), bytes)
            .inspect_err(|_| self.broken = true)
            .map(|()| true)
    }

    /// Takes the next bytes. If the worker refuses them, a later call may be the one that says so.
    pub(crate) async fn write(&mut self, mut bytes: Bytes) -> Result<()> {
        if !self.broken && self.write_in_place(&bytes)? {
            return Ok(());
        } else if std::mem::replace(&mut self.broken, true) {
            return Err(Error::broken_writer());
        }
        while !bytes.is_empty() {
            if self.unanswered.len() == WINDOW {
                self.wait_for_oldest().await?;
            }
            let (write, piece) = (self.position(), bytes.split_to(bytes.len().min(PIECE_LEN)));
            self.sent += piece.len() as u64;
            self.unanswered.push_back(self.held.call(&write, piece));
            self.held.link().send();
        }
        self.broken = false;
        Ok(())
    }

    fn position(&self) -> Write {
        Write { offset: self.sent, block_len: self.len }
    }

    async fn wait_for_oldest(&mut self) -> Result<()> {
        match self.unanswered.pop_front() {
            Some(write) => write.await.map(drop),
            None => Ok(()),
        }
    }

    /// Takes the last bytes, which may be none, and stores the block.
    pub(crate) async fn finish(mut self, mut last: Bytes) -> Result<Stored> {
        self.len = Some(self.sent + last.len() as u64);
        if let Some((.., len)) = self.space {
            self.write(std::mem::take(&mut last)).await?;
            if self.sent != len {
                return Err(Error::wrong_length(len, self.sent));
            }
        }
        let whole_pieces = last.len().saturating_sub(1) / PIECE_LEN * PIECE_LEN;
        self.write(last.split_to(whole_pieces)).await?;
        let finish = self.held.call(&Finish { write: self.position() }, last);
        while !self.unanswered.is_empty() {
            self.wait_for_oldest().await?;
        }
        Ok(finish.await?.message)
    }

    /// Ends the put without a block, and leaves its bytes held.
    pub(crate) async fn read_back(mut self) -> Result<Held> {
        self.write(Bytes::new()).await?;
        while !self.unanswered.is_empty() {
            self.wait_for_oldest().await?;
        }
        let held = self.held.call(&ReadBack {}, Bytes::new()).await?.held;
        held.ok_or_else(|| ErrorKind::Invalid.because("the worker holds nothing to read back"))
    }

    /// Sends what has been written, so that the worker is free to hear that the writer is gone.
    pub(crate) async fn settle(&mut self) {
        while !self.unanswered.is_empty() {
            self.broken |= self.wait_for_oldest().await.is_err();
        }
    }
}
