//! A frame: a header, a protobuf message, and a payload of block bytes that stays outside it.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::checksum::checksum;
use blockyard_core::{Error, ErrorKind, Result};
use blockyard_sys::Extent;
use bytes::{Buf, BufMut, Bytes};
use prost::Message;

/// The longest payload of one frame. Longer blocks travel in pieces.
pub const MAX_PAYLOAD_LEN: usize = 1 << 20;
/// The longest message, which has room for the longest names and type description.
pub(crate) const MAX_MESSAGE_LEN: usize = 96 << 10;
pub(crate) const HEADER_LEN: usize = 37;
const CHECK_LEN: usize = 4;

/// How often a server says that it is alive while a call waits.
pub(crate) const PULSE: Duration = Duration::from_secs(5);

/// Gives the buffer that a payload of this length is received into.
pub type Allocate = Arc<dyn Fn(u64) -> Result<Extent> + Send + Sync>;

/// A request message.
pub trait Method: Message + Default {
    /// The kind of the frames that carry it: 16 or more, and never used for anything else.
    const KIND: u8;
    /// The message that answers it.
    type Answer: Message + Default;

    /// The request as it is sent again, if that differs.
    fn repeated(&self, _elapsed_millis: u64) -> Option<Self> {
        None
    }
}

/// The kinds of frame that are not requests.
pub(crate) mod kind {
    /// The server is still working.
    pub(crate) const PULSE: u8 = 0;
    pub(crate) const ANSWER: u8 = 1;
    /// An answer that leaves something held under its call's number.
    pub(crate) const HOLDING: u8 = 2;
    /// The start of an answer whose message is too long for one frame.
    pub(crate) const PART: u8 = 3;
    pub(crate) const FAILURE: u8 = 4;
    /// The client cancels a call, or lets go of what the call left held.
    pub(crate) const RELEASE: u8 = 5;
}

/// What a frame is, and which call it belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    pub(crate) kind: u8,
    pub(crate) call: u64,
    /// The earlier call whose held thing a request addresses, or zero.
    pub(crate) target: u64,
}

impl Label {
    pub(crate) fn new(kind: u8, call: u64) -> Self {
        Self { kind, call, target: 0 }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Frame {
    pub(crate) label: Label,
    pub(crate) message: Bytes,
    pub(crate) payload: Bytes,
}

/// A frame without its payload.
pub(crate) struct Head {
    label: Label,
    message: Bytes,
    pub(crate) payload_len: usize,
    payload_check: u64,
}

impl Head {
    /// Appends a header and its message to `out`.
    pub(crate) fn encode(out: &mut Vec<u8>, label: Label, message: &[u8], payload: &[u8]) {
        let start = out.len();
        out.put_u32_le(0); // The check, below.
        out.put_u8(label.kind);
        out.put_u64_le(label.call);
        out.put_u64_le(label.target);
        out.put_u32_le(message.len() as u32);
        out.put_u32_le(payload.len() as u32);
        out.put_u64_le(checksum(payload));
        out.put_slice(message);
        let (check, checked) = out[start..].split_at_mut(CHECK_LEN);
        check.copy_from_slice(&(checksum(checked) as u32).to_le_bytes());
    }

    /// Takes a head from the start of `bytes`, if all of it is there.
    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<Option<Self>> {
        let Some(mut header) = bytes.get(..HEADER_LEN) else { return Ok(None) };
        let (check, kind) = (header.get_u32_le(), header.get_u8());
        let label = Label { kind, call: header.get_u64_le(), target: header.get_u64_le() };
        let [message_len, payload_len] = [(); 2].map(|()| header.get_u32_le() as usize);
        if message_len > MAX_MESSAGE_LEN || payload_len > MAX_PAYLOAD_LEN {
            return Err(damaged("is longer than the protocol allows"));
        }
        let Some(head) = bytes.split_off(..HEADER_LEN + message_len) else { return Ok(None) };
        if check != checksum(&head[CHECK_LEN..]) as u32 {
            return Err(damaged("fails the checksum of its header"));
        }
        let message = Bytes::copy_from_slice(&head[HEADER_LEN..]);
        Ok(Some(Self { label, message, payload_len, payload_check: header.get_u64_le() }))
    }

    pub(crate) fn with_payload(self, payload: Bytes) -> Result<Frame> {
        if checksum(&payload) != self.payload_check {
            return Err(damaged("fails the checksum of its payload"));
        }
        Ok(Frame { label: self.label, message: self.message, payload })
    }
}

fn damaged(how: &str) -> Error {
    ErrorKind::Corrupt.because(format!("a frame {how}"))
}

pub(crate) fn decode<M: Message + Default>(message: &[u8]) -> Result<M> {
    M::decode(message).map_err(|error| ErrorKind::Invalid.because(error.to_string()))
}
