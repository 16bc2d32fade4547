//! The requests that a worker answers.

use blockyard_core::{self as core, PutResult, Result};
use prost::Message;

use super::{BlockStatus, Coded, Key, PutOptions, Receipt};
use crate::CallId;

/// Stores the payload as a block.
#[derive(Clone, Message)]
pub struct Put {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    #[prost(message, required, tag = 2)]
    pub options: PutOptions,
    /// Makes this one copy of another worker's put.
    #[prost(message, optional, tag = 3)]
    pub mandate: Option<Mandate>,
    /// The idempotency key of a put that its client may retry.
    #[prost(message, optional, tag = 4)]
    pub call: Option<CallId>,
}

impl Put {
    pub fn new(key: &core::BlockKey, options: &core::PutOptions) -> Self {
        Self { key: key.into(), options: options.into(), mandate: None, call: None }
    }
}

/// The master's leave to store a copy.
#[derive(Clone, Copy, Message)]
pub struct Mandate {
    /// The worker that the copy is meant for.
    #[prost(fixed64, tag = 1)]
    pub worker: u64,
    #[prost(uint64, tag = 2)]
    pub generation: u64,
    /// The number of the claim or task.
    #[prost(uint64, tag = 3)]
    pub number: u64,
}

#[derive(Message)]
pub struct Stored {
    #[prost(uint64, tag = 1)]
    size: u64,
    #[prost(uint32, tag = 2)]
    level: u32,
    #[prost(uint32, tag = 3)]
    placement: u32,
    #[prost(bool, tag = 4)]
    existed: bool,
    #[prost(message, repeated, tag = 5)]
    evicted: Vec<Evicted>,
    #[prost(uint32, tag = 6)]
    copies: u32,
    /// For a put with a mandate.
    #[prost(message, optional, tag = 7)]
    pub receipt: Option<Receipt>,
}

#[derive(Message)]
struct Evicted {
    #[prost(message, required, tag = 1)]
    key: Key,
    #[prost(uint32, tag = 2)]
    fate: u32,
}

impl Stored {
    pub fn new(result: PutResult, receipt: Option<Receipt>) -> Self {
        let PutResult { size, level, placement, copies, existed, evicted } = result;
        let (level, placement, copies) = (level.code(), placement.code(), copies.into());
        let evicted =
            evicted.iter().map(|it| Evicted { key: (&it.key).into(), fate: it.fate.code() });
        Self { size, level, placement, copies, existed, evicted: evicted.collect(), receipt }
    }

    pub fn checked(self) -> Result<PutResult> {
        let evicted = self.evicted.iter().map(|Evicted { key, fate }| {
            Ok(core::Evicted { key: key.checked()?, fate: Coded::from_code(*fate)? })
        });
        Ok(PutResult {
            size: self.size,
            level: Coded::from_code(self.level)?,
            placement: Coded::from_code(self.placement)?,
            copies: self.copies.try_into().unwrap_or(u8::MAX),
            existed: self.existed,
            evicted: evicted.collect::<Result<_>>()?,
        })
    }
}

/// Takes a name for a put in pieces, and leaves the writer held.
#[derive(Message)]
pub struct OpenWriter {
    #[prost(message, required, tag = 1)]
    pub put: Put,
    /// For memory to write the whole block into, if its length is announced.
    #[prost(message, optional, tag = 2)]
    pub loan: Option<LoanId>,
}

#[derive(Message)]
pub struct WriterOpened {
    #[prost(bool, tag = 1)]
    pub exists: bool,
    /// Where the block is to be written in the shared memory. No piece is sent then.
    #[prost(uint64, optional, tag = 2)]
    pub lent_at: Option<u64>,
}

/// Gives a held writer its next piece.
#[derive(Message)]
pub struct Write {
    #[prost(uint64, tag = 1)]
    pub offset: u64,
    /// The length of the whole block, if the client has come to know it.
    #[prost(uint64, optional, tag = 2)]
    pub block_len: Option<u64>,
}

/// Gives a held writer its last piece, and stores the block.
#[derive(Message)]
pub struct Finish {
    #[prost(message, required, tag = 1)]
    pub write: Write,
}

/// Ends a held writer without storing a block, and leaves its bytes held for [`Read`].
#[derive(Message)]
pub struct ReadBack {}

/// Asks for a range of a block. It comes as the payload if it fits, and is else left held.
#[derive(Clone, Message)]
pub struct Get {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    #[prost(uint64, tag = 2)]
    pub start: u64,
    #[prost(uint64, optional, tag = 3)]
    pub end: Option<u64>,
    #[prost(uint32, tag = 4)]
    pub scope: u32,
    /// Any other generation counts as missing.
    #[prost(uint64, optional, tag = 5)]
    pub generation: Option<u64>,
    /// Whether the block is to stay in its tier, so that reading it evicts nothing.
    #[prost(bool, tag = 6)]
    pub in_place: bool,
    /// For a block in shared memory.
    #[prost(message, optional, tag = 7)]
    pub loan: Option<LoanId>,
}

/// The usual answer, a small block from memory, has only default values and so takes no bytes.
#[derive(Clone, Message)]
pub struct Got {
    #[prost(bool, tag = 1)]
    pub missing: bool,
    #[prost(uint32, tag = 2)]
    pub source: u32,
    #[prost(bytes = "vec", tag = 3)]
    pub type_description: Vec<u8>,
    /// The length of the range, if that is left held or lent.
    #[prost(uint64, tag = 4)]
    pub held_len: u64,
    /// The block's generation, if the range is left held.
    #[prost(uint64, tag = 5)]
    pub generation: u64,
    /// What the copy is compressed with. The bytes travel as they were put.
    #[prost(uint32, tag = 6)]
    pub codec: u32,
    /// Where the range is in the shared memory.
    #[prost(uint64, optional, tag = 7)]
    pub lent_at: Option<u64>,
}

/// Asks how a client on the worker's machine gets at its memory.
#[derive(Message)]
pub struct FindDoor {}

#[derive(Clone, Message)]
pub struct Door {
    /// That of an abstract Unix socket. It is empty if the worker shares no memory.
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(bytes = "vec", tag = 2)]
    pub key: Vec<u8>,
}

#[derive(Clone, Copy, Message)]
pub struct LoanId {
    #[prost(fixed64, tag = 1)]
    pub lease: u64,
    /// Chosen by the client, so that it can give back what a cancelled call has borrowed.
    #[prost(uint64, tag = 2)]
    pub number: u64,
}

/// Borrows those of some blocks that are small and in shared memory, all under one loan.
#[derive(Message)]
pub struct Glance {
    #[prost(string, tag = 1)]
    pub app: String,
    #[prost(string, repeated, tag = 2)]
    pub names: Vec<String>,
    #[prost(message, required, tag = 3)]
    pub loan: LoanId,
}

/// One for each name.
#[derive(Message)]
pub struct Glimpses {
    #[prost(message, repeated, tag = 1)]
    pub glimpses: Vec<Glimpse>,
}

#[derive(Message)]
pub struct Glimpse {
    /// Where the block is in the shared memory. Without it, only a get can tell more.
    #[prost(uint64, optional, tag = 1)]
    pub lent_at: Option<u64>,
    #[prost(uint64, tag = 2)]
    pub len: u64,
    #[prost(bytes = "vec", tag = 3)]
    pub type_description: Vec<u8>,
}

/// Asks for a piece of a held block.
#[derive(Message)]
pub struct Read {
    #[prost(uint64, tag = 1)]
    pub start: u64,
    #[prost(uint64, tag = 2)]
    pub end: u64,
}

/// Asks about a worker's own copy.
#[derive(Message)]
pub struct Inspect {
    #[prost(message, required, tag = 1)]
    pub key: Key,
    /// Whether to read and verify the whole replica, which detects corruption.
    #[prost(bool, tag = 2)]
    pub verify: bool,
}

#[derive(Message)]
pub struct Inspected {
    #[prost(message, optional, tag = 1)]
    pub status: Option<BlockStatus>,

    /// Whether the worker is about to delete the copy as one too many.
    #[prost(bool, tag = 4)]
    pub leaving: bool,
}

/// Asks a worker for its vote to extend the sender's read lease while the master is unreachable.
#[derive(Message)]
pub struct LeaseVoteRequest {
    /// The [`Peer::incarnation`](super::Peer::incarnation) of the sender.
    #[prost(fixed64, tag = 1)]
    pub incarnation: u64,
    /// The id of the worker whose vote is requested.
    #[prost(fixed64, tag = 2)]
    pub voter: u64,
}

#[derive(Message)]
pub struct LeaseVote {
    #[prost(bool, tag = 1)]
    pub granted: bool,
    /// Whether the master has removed the requester, or has registered another process in its place.
    #[prost(bool, tag = 2)]
    pub is_removed: bool,
}

#[derive(Message)]
pub struct DropFromMemory {
    #[prost(message, required, tag = 1)]
    pub key: Key,
}

#[derive(Message)]
pub struct Dropped {
    #[prost(uint32, optional, tag = 1)]
    pub fate: Option<u32>,
}
