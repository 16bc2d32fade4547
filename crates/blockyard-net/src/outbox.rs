//! The sending half of a connection. Frames gather here, so that many leave in one system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use blockyard_core::{Error, Result};
use bytes::{Buf, Bytes};

use crate::Sink;
use crate::frame::{Head, Label};

/// Copying a payload up to this length costs less than keeping it apart.
const MAX_COPIED_LEN: usize = 1 << 10;
const MAX_SLICES: usize = 128;
/// The most buffer that an idle connection keeps.
const MAX_IDLE_LEN: usize = 512 << 10;

pub(crate) struct Outbox {
    sink: Sink,
    /// Headers, messages and small payloads, of which `sent` bytes have left.
    gathered: Vec<u8>,
    sent: usize,
    /// Large payloads, each with the position in `gathered` where it belongs.
    large: VecDeque<(usize, Bytes)>,
    len: usize,
}

impl Outbox {
    pub(crate) fn new(sink: Sink) -> Self {
        Self { sink, gathered: Vec::new(), sent: 0, large: VecDeque::new(), len: 0 }
    }

    /// How many bytes wait to be sent.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn push(&mut self, label: Label, message: &[u8], payload: Bytes) {
        let before = self.gathered.len();
        Head::encode(&mut self.gathered, label, message, &payload);
        self.len += self.gathered.len() - before + payload.len();
        if payload.len() <= MAX_COPIED_LEN {
            self.gathered.extend_from_slice(&payload);
        } else {
            self.large.push_back((self.gathered.len(), payload));
        }
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let flushed = self.poll_write_all(cx);
        if self.sent > self.gathered.len() / 2 {
            self.gathered.drain(..self.sent);
            self.large.iter_mut().for_each(|(position, _)| *position -= self.sent);
            self.sent = 0;
            self.gathered.shrink_to(MAX_IDLE_LEN);
        }
        flushed.map_err(|error| Error::system("cannot send", &error))
    }

    fn poll_write_all(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.len > 0 {
            let (mut slices, mut count) = ([IoSlice::new(&[]); MAX_SLICES], 0);
            let mut from = self.sent;
            let large = self.large.iter().map(|(position, payload)| (*position, &payload[..]));
            let runs = large.chain([(self.gathered.len(), &[][..])]).flat_map(|(to, payload)| {
                [&self.gathered[std::mem::replace(&mut from, to)..to], payload]
            });
            for (slice, run) in slices.iter_mut().zip(runs.filter(|run| !run.is_empty())) {
                *slice = IoSlice::new(run);
                count += 1;
            }
            match ready!(self.sink.as_mut().poll_write_vectored(cx, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.advance(written),
            }
        }
        self.sink.as_mut().poll_flush(cx)
    }

    fn advance(&mut self, mut written: usize) {
        self.len -= written;
        while let Some((position, payload)) = self.large.front_mut()
            && let Some(of_payload) = written.checked_sub(*position - self.sent)
        {
            self.sent = *position;
            if of_payload < payload.len() {
                return payload.advance(of_payload);
            }
            written = of_payload - payload.len();
            self.large.pop_front();
        }
        self.sent += written;
    }
}
