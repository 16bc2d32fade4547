//! The receiving half of a connection.

use std::task::{Context, Poll, ready};

use blockyard_core::{Error, ErrorKind, Result};
use blockyard_sys::Extent;
use bytes::Bytes;
use tokio::io::ReadBuf;

use crate::Source;
use crate::frame::{Allocate, Frame, HEADER_LEN, Head, MAX_MESSAGE_LEN};

const BUFFER_LEN: usize = 128 << 10;
const _: () = assert!(BUFFER_LEN >= HEADER_LEN + MAX_MESSAGE_LEN);
/// A payload of this length is better read straight into its place than through the buffer.
const LARGE_PAYLOAD_LEN: usize = 48 << 10;
/// How much is read ahead after a large payload, since another probably follows.
const SHORT_READ_LEN: usize = 512;

pub(crate) struct Inbox {
    source: Source,
    allocate: Allocate,
    buffer: Box<[u8]>,
    /// The part of the buffer that has been received and not taken.
    start: usize,
    end: usize,
    read_len: usize,
    /// A frame whose payload has arrived up to this length.
    unfinished: Option<(Head, Extent, usize)>,
    /// Whether any byte has come since this was last cleared.
    pub(crate) heard: bool,
}

impl Inbox {
    pub(crate) fn new(source: Source, allocate: Allocate) -> Self {
        let (buffer, read_len) = (vec![0; BUFFER_LEN].into(), BUFFER_LEN);
        Self {
            source,
            allocate,
            buffer,
            start: 0,
            end: 0,
            read_len,
            unfinished: None,
            heard: false,
        }
    }

    /// The next frame, verified. After an error the connection is of no more use.
    pub(crate) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame>> {
        if self.unfinished.is_none() {
            let head = ready!(self.poll_head(cx))?;
            if head.payload_len == 0 {
                return Poll::Ready(head.with_payload(Bytes::new()));
            }
            let mut payload = (self.allocate)(head.payload_len as u64)?;
            let filled = payload.len().min(self.end - self.start);
            payload[..filled].copy_from_slice(&self.buffer[self.start..][..filled]);
            self.start += filled;
            self.unfinished = Some((head, payload, filled));
        }
        while let Some((_, payload, filled)) = &mut self.unfinished
            && *filled < payload.len()
        {
            *filled += ready!(poll_read(&mut self.source, cx, &mut payload[*filled..]))?;
            self.heard = true;
        }
        let (head, payload, len) = self.unfinished.take().expect("it was set above");
        self.read_len = if len >= LARGE_PAYLOAD_LEN { SHORT_READ_LEN } else { BUFFER_LEN };
        Poll::Ready(head.with_payload(Bytes::from_owner(payload)))
    }

    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Head>> {
        loop {
            let mut received = &self.buffer[self.start..self.end];
            if let Some(head) = Head::decode(&mut received)? {
                self.start = self.end - received.len();
                return Poll::Ready(Ok(head));
            }
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            let into = &mut self.buffer[self.end..BUFFER_LEN.min(self.end + self.read_len)];
            self.end += ready!(poll_read(&mut self.source, cx, into))?;
            (self.heard, self.read_len) = (true, BUFFER_LEN);
        }
    }
}

fn poll_read(source: &mut Source, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<Result<usize>> {
    let mut into = ReadBuf::new(into);
    Poll::Ready(match ready!(source.as_mut().poll_read(cx, &mut into)) {
        Err(error) => Err(Error::system("cannot receive", &error)),
        Ok(()) if into.filled().is_empty() => Err(ErrorKind::Unavailable.because("it was closed")),
        Ok(()) => Ok(into.filled().len()),
    })
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::sync::Arc;

    use blockyard_sys::Buffers;
    use tokio::io::AsyncRead;

    use super::*;
    use crate::frame::Label;
    use crate::outbox::Outbox;

    fn inbox(source: impl AsyncRead + Send + 'static) -> Inbox {
        let buffers = Buffers::new(0).unwrap();
        Inbox::new(Box::pin(source), Arc::new(move |len| Ok(buffers.allocate(len as usize)?)))
    }

    #[tokio::test]
    async fn frames_arrive_whole_however_the_stream_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for pipe_len in [7, 1000, 1 << 20] {
            let (near, far) = tokio::io::duplex(pipe_len);
            let (mut outbox, mut inbox) = (Outbox::new(Box::pin(near)), inbox(far));
            let sent = Vec::from_iter((0..40).map(|call| {
                let mut payload = vec![0; random.usize(..200_000) >> random.u32(0..18)];
                random.fill(&mut payload);
                let message = "m".repeat(random.usize(..90_000) >> random.u32(0..18));
                outbox.push(Label::new(16, call), message.as_bytes(), Bytes::from(payload.clone()));
                (call, message, payload)
            }));
            tokio::spawn(async move { poll_fn(|cx| outbox.poll_flush(cx)).await.unwrap() });
            for (call, message, payload) in sent {
                let frame = poll_fn(|cx| inbox.poll_frame(cx)).await.unwrap();
                assert_eq!(frame.label, Label::new(16, call));
                assert!(frame.message == message);
                assert!(frame.payload == payload);
            }
        }
    }

    #[tokio::test]
    async fn no_flipped_bit_gives_a_frame() {
        let mut intact = Vec::new();
        Head::encode(&mut intact, Label::new(16, 3), b"message", b"payload");
        intact.extend(b"payload");
        let receive = async |bytes| {
            let mut inbox = inbox(std::io::Cursor::new(bytes));
            poll_fn(|cx| inbox.poll_frame(cx)).await
        };
        assert_eq!(receive(intact.clone()).await.unwrap().payload, "payload");
        for bit in 0..intact.len() * 8 {
            let mut damaged = intact.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(receive(damaged).await.is_err(), "bit {bit}");
        }
    }
}
