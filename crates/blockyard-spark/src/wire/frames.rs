//! Frames: a length of 8 bytes that counts itself, a type, and fields.

use blockyard_core::Result;
use bytes::BufMut;

use super::{Fields, malformed, put_bytes};

/// A chunk, as it was asked for. That decides the form of the reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ChunkName<'a> {
    /// The stream and the index. The bytes come inside the frame.
    Numbers(u64, u32),
    /// `<stream>_<index>`. The bytes follow the frame, and may be more than 2 GiB.
    Text(&'a str),
}

impl ChunkName<'_> {
    pub(crate) fn numbers(self) -> Option<(u64, u32)> {
        match self {
            Self::Numbers(stream, index) => Some((stream, index)),
            Self::Text(name) => name
                .split_once('_')
                .and_then(|(stream, index)| stream.parse().ok().zip(index.parse().ok())),
        }
    }

    /// Whether a reply in this form can carry so many bytes.
    pub(crate) fn can_carry(self, len: u64) -> bool {
        matches!(self, Self::Text(_)) || len <= i32::MAX as u64 - 14
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Request<'a> {
    Chunk(ChunkName<'a>),
    Rpc {
        id: u64,
        body: &'a [u8],
    },
    /// `len` bytes follow the frame.
    Upload {
        id: u64,
        meta: &'a [u8],
        len: u64,
    },
    MergedMeta {
        id: u64,
    },
    OneWay,
}

impl<'a> Request<'a> {
    /// Takes a frame without its length.
    pub(crate) fn parse(frame: &'a [u8]) -> Result<Self> {
        let fields = &mut Fields(frame);
        Ok(match fields.byte()? {
            0 => Self::Chunk(ChunkName::Numbers(
                fields.long()?,
                fields.fixed().map(u32::from_be_bytes)?,
            )),
            // The frame's length decides that of the body.
            3 => Self::Rpc { id: fields.long()?, body: fields.fixed::<4>().map(|_| fields.0)? },
            6 => Self::Chunk(ChunkName::Text(fields.text()?)),
            9 => fields.fixed::<4>().map(|_| Self::OneWay)?,
            10 => Self::Upload { id: fields.long()?, meta: fields.bytes()?, len: fields.long()? },
            11 => Self::MergedMeta { id: fields.long()? },
            kind => {
                return Err(malformed(format_args!(
                    "has the frame type {kind}, which no client sends"
                )));
            }
        })
    }
}

pub(crate) enum Reply<'a> {
    /// So many bytes are sent next.
    Chunk(ChunkName<'a>, u64),
    NoChunk(ChunkName<'a>, &'a str),
    Rpc(u64, &'a [u8]),
    RpcFailure(u64, &'a str),
}

impl Reply<'_> {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let (start, mut body_len) = (out.len(), 0);
        let begin = |out: &mut Vec<u8>, kind| (out.put_u64(0), out.put_u8(kind)).1;
        let name = |out: &mut Vec<u8>, chunk, failed| match chunk {
            ChunkName::Numbers(stream, index) => {
                begin(out, if failed { 2 } else { 1 });
                out.put_u64(stream);
                out.put_u32(index);
            }
            ChunkName::Text(text) => {
                begin(out, if failed { 8 } else { 7 });
                put_bytes(out, text);
            }
        };
        match *self {
            Self::Chunk(chunk, len) => {
                name(out, chunk, false);
                match chunk {
                    ChunkName::Numbers(..) => body_len = len,
                    ChunkName::Text(_) => out.put_u64(len),
                }
            }
            Self::NoChunk(chunk, why) => {
                name(out, chunk, true);
                put_bytes(out, why);
            }
            Self::Rpc(id, body) => {
                begin(out, 4);
                out.put_u64(id);
                put_bytes(out, body);
            }
            Self::RpcFailure(id, why) => {
                begin(out, 5);
                out.put_u64(id);
                put_bytes(out, why);
            }
        }
        let len = (out.len() - start) as u64 + body_len;
        out[start..][..8].copy_from_slice(&len.to_be_bytes());
    }
}
