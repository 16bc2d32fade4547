//! What a caller can say about a put.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::{Codec, ErrorKind, Lifetime, Result, StorageLevel, Timestamp};

/// How to store a block. A [`StorageLevel`] converts into the options for that level.
#[derive(Clone, Debug, Default)]
pub struct PutOptions {
    /// Where the block is kept. The default is [`StorageLevel::DURABLE`].
    pub level: StorageLevel,
    /// The fewest copies with which the put succeeds. The default is all that the level asks for.
    pub min_copies: Option<u8>,
    /// The length of a streamed block, if it is known. Room is then made once, before any byte is
    /// taken, and a stream of another length is refused.
    pub len: Option<u64>,
    /// What the bytes are. It is part of the block's content.
    pub type_description: TypeDescription,
    /// Keeps the block from the master, as Spark's `tellMaster = false` does. Only calls through the
    /// same worker see it, and it has one copy.
    pub private: bool,
    /// What each copy is compressed with. By default bytes are not, and records are as
    /// [`Compression`](crate::Compression) says.
    pub codec: Option<Codec>,
    /// How long the block stays. Of two puts of the same content, the later expiry counts.
    pub lifetime: Lifetime,
    /// In a cluster, a generation of the block that the put replaces without a comparison. That
    /// generation stays until the new one is stored.
    #[doc(hidden)]
    pub replaced_generation: Option<u64>,
}

impl PutOptions {
    /// Sets [`PutOptions::min_copies`].
    pub fn with_min_copies(self, min_copies: u8) -> Self {
        Self { min_copies: Some(min_copies), ..self }
    }

    /// Sets [`PutOptions::codec`].
    pub fn with_codec(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    /// Gives the block a time to live.
    pub fn with_ttl(self, ttl: Duration) -> Self {
        Self { lifetime: Lifetime::For(ttl), ..self }
    }

    /// Sets [`PutOptions::private`].
    pub fn private(self) -> Self {
        Self { private: true, ..self }
    }

    /// Makes the block private, and has it end when its worker stops in any way. A clean stop does not
    /// write it to disk.
    pub fn temporary(self) -> Self {
        Self { private: true, lifetime: Lifetime::Until(Timestamp::AT_STOP), ..self }
    }

    /// The fewest copies with which the put succeeds, if the options make sense.
    #[inline]
    pub fn least_copies(&self) -> Result<u8> {
        let (level, wanted) = (self.level, self.level.copies());
        let problem = match self.min_copies.unwrap_or(wanted) {
            _ if self.private && wanted > 1 => format!("a private block cannot be {level}"),
            _ if self.lifetime == Lifetime::For(Duration::ZERO) => {
                "a time to live cannot be zero; leave it out to keep the block".to_owned()
            }
            least if (1..=wanted).contains(&least) => return Ok(least),
            least => format!("the minimum of copies at {level} is 1 to {wanted}, not {least}"),
        };
        Err(ErrorKind::Invalid.because(problem))
    }

    /// Sets [`PutOptions::len`].
    pub fn with_len(self, len: u64) -> Self {
        Self { len: Some(len), ..self }
    }

    /// Sets [`PutOptions::type_description`].
    pub fn with_type_description(self, type_description: TypeDescription) -> Self {
        Self { type_description, ..self }
    }
}

impl From<StorageLevel> for PutOptions {
    #[inline]
    fn from(level: StorageLevel) -> Self {
        Self { level, ..Self::default() }
    }
}

/// Which copies a get may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// The worker's own if it has one, and else the nearest.
    #[default]
    Anywhere,
    /// Only the worker's own.
    Local,
    /// Only those of other workers.
    Remote,
}

/// Opaque bytes that say how to decode a block, such as a serializer's name or a dtype and shape.
/// They are stored with the block and handed back with it; blockyard never interprets them.
// One pointer wide, because every block has one and most are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TypeDescription(Option<Arc<Bytes>>);

impl TypeDescription {
    /// The longest description, in bytes.
    pub const MAX_LEN: usize = u16::MAX as usize;

    /// Accepts up to [`TypeDescription::MAX_LEN`] bytes.
    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        match bytes.as_ref() {
            [] => Ok(Self(None)),
            bytes if bytes.len() <= Self::MAX_LEN => {
                Ok(Self(Some(Arc::new(Bytes::copy_from_slice(bytes)))))
            }
            bytes => Err(ErrorKind::Invalid.because(format!(
                "a type description may be {} bytes long, and this one is {}",
                Self::MAX_LEN,
                bytes.len()
            ))),
        }
    }

    /// The description as it was given.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_deref().map_or(&[], |bytes| bytes)
    }
}
