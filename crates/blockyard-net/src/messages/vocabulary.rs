//! The vocabulary as it travels. What arrives is checked on its way back into the real types.

use std::time::Duration;

use blockyard_core::{
    self as core, App, BlockId, BlockKey, Counters, Error, ErrorKind, Family, Fate, HoldKind,
    IncidentKind, Lifetime, Placement, Result, Scope, Source, StorageLevel, Timestamp,
    TypeDescription, millis_in,
};
use prost::Message;

/// A value that travels as a number.
pub trait Coded: Sized {
    fn code(self) -> u32;
    fn from_code(code: u32) -> Result<Self>;
}

macro_rules! coded {
    ($($name:ident { $($variant:ident = $code:literal),* })*) => {$(
        impl Coded for $name {
            fn code(self) -> u32 {
                let codes = [$((Self::$variant, $code)),*];
                codes.into_iter().find(|(it, _)| *it == self).map_or(u32::MAX, |(_, code)| code)
            }

            fn from_code(code: u32) -> Result<Self> {
                match code {
                    $($code => Ok(Self::$variant),)*
                    _ => Err(unknown(stringify!($name), code)),
                }
            }
        }
    )*};
}

coded! {
    Placement { Memory = 0, Disk = 1, MemoryAndDisk = 2, External = 3 }
    Fate { Dropped = 0, OnDisk = 1 }
    Source { Memory = 0, Disk = 1, Network = 2, External = 3 }
    Scope { Anywhere = 0, Local = 1, Remote = 2 }
    HoldKind { Pin = 0, Put = 1, Working = 2 }
    IncidentKind {
        Evicted = 0, Refused = 1, Expired = 2, Removed = 3, Corrupt = 4, Repaired = 5, WorkerJoined = 6,
        WorkerLost = 7, DiskFailed = 8, Lost = 9
    }
}

impl Coded for StorageLevel {
    fn code(self) -> u32 {
        u32::from(self.flags()) << 8 | u32::from(self.copies())
    }

    fn from_code(code: u32) -> Result<Self> {
        Self::from_flags(code >> 8, code & 0xff)
    }
}

fn unknown(what: &str, code: u32) -> Error {
    ErrorKind::Invalid.because(format!("a message has {what} {code}, which is unknown here"))
}

/// Another process's text, which may end up in a terminal.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

#[derive(Message)]
pub struct Failure {
    #[prost(uint32, tag = 1)]
    kind: u32,
    #[prost(string, tag = 2)]
    message: String,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind().code().into(), message: error.message().to_owned() }
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, message }: Failure) -> Self {
        ErrorKind::from_code(kind).because(printable(&message))
    }
}

#[derive(Clone, Message)]
pub struct Key {
    #[prost(string, tag = 1)]
    pub app: String,
    #[prost(string, tag = 2)]
    pub name: String,
}

impl From<&BlockKey> for Key {
    fn from(key: &BlockKey) -> Self {
        Self { app: key.app.as_str().to_owned(), name: key.id.as_str().to_owned() }
    }
}

impl Key {
    pub fn checked(&self) -> Result<BlockKey> {
        Ok(BlockKey { app: App::new(&self.app)?, id: BlockId::new(&self.name)? })
    }
}

#[derive(Clone, Message)]
pub struct PutOptions {
    #[prost(uint32, tag = 1)]
    level: u32,
    #[prost(uint32, optional, tag = 2)]
    min_copies: Option<u32>,
    #[prost(uint64, optional, tag = 3)]
    pub block_len: Option<u64>,
    #[prost(bytes = "vec", tag = 4)]
    type_description: Vec<u8>,
    #[prost(bool, tag = 5)]
    private: bool,
    #[prost(uint32, tag = 6)]
    codec: u32,
    #[prost(uint64, optional, tag = 7)]
    ttl_millis: Option<u64>,
    /// In the place of a time to live.
    #[prost(uint64, optional, tag = 8)]
    expiry: Option<u64>,
    #[prost(uint64, optional, tag = 9)]
    replaced_generation: Option<u64>,
}

impl From<&core::PutOptions> for PutOptions {
    fn from(options: &core::PutOptions) -> Self {
        let (ttl_millis, expiry) = match options.lifetime {
            Lifetime::Unlimited | Lifetime::Until(Timestamp::NEVER) => (None, None),
            Lifetime::For(ttl) => (Some(millis_in(ttl)), None),
            Lifetime::Until(expiry) => (None, Some(expiry.0)),
        };
        Self {
            level: options.level.code(),
            min_copies: options.min_copies.map(u32::from),
            block_len: options.len,
            type_description: options.type_description.as_bytes().to_vec(),
            private: options.private,
            codec: options.codec.unwrap_or_default() as u32,
            ttl_millis,
            expiry,
            replaced_generation: options.replaced_generation,
        }
    }
}

impl PutOptions {
    pub fn checked(&self) -> Result<core::PutOptions> {
        Ok(core::PutOptions {
            level: Coded::from_code(self.level)?,
            min_copies: self.min_copies.map(|copies| copies.try_into().unwrap_or(u8::MAX)),
            len: self.block_len,
            type_description: TypeDescription::new(&self.type_description)?,
            private: self.private,
            codec: Some(core::Codec::from_code(self.codec)?),
            lifetime: match (self.ttl_millis, self.expiry) {
                (Some(millis), _) => Lifetime::For(Duration::from_millis(millis)),
                (None, Some(expiry)) => Lifetime::Until(Timestamp(expiry)),
                (None, None) => Lifetime::Unlimited,
            },
            replaced_generation: self.replaced_generation,
        })
    }
}

#[derive(Clone, Message)]
pub struct Selector {
    /// 1 block, 2 RDD, 3 shuffle, 4 broadcast, 5 app, 6 everything.
    #[prost(uint32, tag = 1)]
    scope: u32,
    #[prost(message, required, tag = 2)]
    pub(super) key: Key,
    #[prost(uint64, tag = 3)]
    number: u64,
}

impl From<&core::Selector> for Selector {
    fn from(selector: &core::Selector) -> Self {
        use core::Selector::*;
        let within = |app: &core::App| Key { app: app.to_string(), name: String::new() };
        let (scope, key, number) = match selector {
            Block(key) => (1, key.into(), 0),
            Family(app, core::Family::Rdd(rdd)) => (2, within(app), u64::from(*rdd)),
            Family(app, core::Family::Shuffle(shuffle)) => (3, within(app), u64::from(*shuffle)),
            Family(app, core::Family::Broadcast(broadcast)) => (4, within(app), *broadcast),
            App(app) => (5, within(app), 0),
            Everything => (6, Key::default(), 0),
        };
        Self { scope, key, number }
    }
}

impl Selector {
    pub fn checked(&self) -> Result<core::Selector> {
        let app = || App::new(&self.key.app);
        Ok(match (self.scope, u32::try_from(self.number)) {
            (1, _) => core::Selector::Block(self.key.checked()?),
            (2, Ok(rdd)) => core::Selector::Family(app()?, Family::Rdd(rdd)),
            (3, Ok(shuffle)) => core::Selector::Family(app()?, Family::Shuffle(shuffle)),
            (4, _) => core::Selector::Family(app()?, Family::Broadcast(self.number)),
            (5, _) => core::Selector::App(app()?),
            (6, _) => core::Selector::Everything,
            (scope, _) => return Err(unknown("selector", scope)),
        })
    }
}

#[derive(Clone, Message)]
pub struct Usage {
    #[prost(uint64, tag = 1)]
    pub blocks: u64,
    #[prost(uint64, tag = 2)]
    pub private_blocks: u64,
    #[prost(uint64, tag = 3)]
    memory_used: u64,
    #[prost(uint64, tag = 4)]
    memory_limit: u64,
    #[prost(uint64, tag = 5)]
    disk_used: u64,
    #[prost(uint64, tag = 6)]
    disk_limit: u64,
    #[prost(uint64, tag = 7)]
    failing_directories: u64,
    /// In the order of `Counter::ALL`.
    #[prost(uint64, repeated, tag = 10)]
    counters: Vec<u64>,
    #[prost(uint64, tag = 11)]
    pub uptime_millis: u64,
}

impl Usage {
    pub fn new(usage: core::Usage, uptime: Duration) -> Self {
        Self {
            blocks: usage.blocks,
            private_blocks: usage.private_blocks,
            memory_used: usage.memory_used,
            memory_limit: usage.memory_limit,
            disk_used: usage.disk_used,
            disk_limit: usage.disk_limit,
            failing_directories: usage.failing_directories,
            counters: core::Counter::ALL.iter().map(|&counter| usage.counters[counter]).collect(),
            uptime_millis: millis_in(uptime),
        }
    }
}

impl From<Usage> for core::Usage {
    fn from(usage: Usage) -> Self {
        let Usage {
            blocks,
            private_blocks,
            memory_used,
            memory_limit,
            disk_used,
            disk_limit,
            failing_directories,
            ..
        } = usage;
        let counters =
            Counters::from_fn(|it| usage.counters.get(it as usize).copied().unwrap_or(0));
        Self {
            blocks,
            private_blocks,
            memory_used,
            memory_limit,
            disk_used,
            disk_limit,
            failing_directories,
            counters,
        }
    }
}
