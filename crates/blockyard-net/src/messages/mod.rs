//! The protobuf messages. Tags and kinds are never reused, so releases can add fields and still talk.
#![allow(missing_docs, reason = "fields are named as in the vocabulary that they carry")]

mod accounts;
mod cluster;
mod journal;
mod master;
mod shuffle;
mod vocabulary;
mod worker;

pub use accounts::*;
pub use cluster::*;
pub use journal::*;
pub use master::*;
pub use shuffle::*;
pub use vocabulary::*;
pub use worker::*;

/// Gives each request its kind of frame and its answer, and names the field with its [`crate::CallId`].
macro_rules! methods {
    ($($kind:literal: $request:ty => $answer:ty $(where $call:ident)?,)*) => {$(
        impl crate::Method for $request {
            const KIND: u8 = $kind;
            type Answer = $answer;

            $(fn repeated(&self, elapsed_millis: u64) -> Option<Self> {
                let $call = self.$call.map(|call| {
                    let age_millis = call.age_millis.saturating_add(elapsed_millis);
                    crate::CallId { repeated: true, age_millis, ..call }
                });
                Some(Self { $call, ..self.clone() })
            })?
        }
    )*};
}

methods! {
    16: Put => Stored where call,
    17: OpenWriter => WriterOpened,
    18: Write => (),
    19: Finish => Stored,
    20: Get => Got,
    21: Read => (),
    22: DropFromMemory => Dropped,
    23: Inspect => Inspected,
    24: ReadBack => (),
    25: FetchRuns => FetchedRuns,
    26: Mirror => (),
    27: Thin => u64,
    28: GiveUp => (),
    29: FindDoor => Door,
    30: Glance => Glimpses,
    31: LeaseVoteRequest => LeaseVote,

    48: Hello => Greeting,
    49: Stat => Listing,
    50: List => Listing,
    51: Status => ClusterStatus,
    52: Remove => u64 where call,
    53: Drain => DrainProgress,
    54: Forget => (),
    55: Subscribe => (),
    56: NextEvents => Events,
    57: OpenShuffle => RegisteredShuffle,
    58: LocateMaps => MapLocations,
    59: AppLifetime => u64,
    60: AppQuota => Quota,
    61: Search => Matches,
    62: Tally => Tallied,
    63: Recall => Incidents,
    64: Audit => Audited,

    80: Register => Registered,
    81: Listen => Orders,
    82: Report => Reported,
    83: Claim => Claimed,
    84: Commit => (),
    85: DeregisterRequest => (),
    86: RefreshTokenRequest => u64,
}

/// The kinds of request that only a master answers.
pub const MASTER_KINDS: std::ops::RangeFrom<u8> = 80..;
