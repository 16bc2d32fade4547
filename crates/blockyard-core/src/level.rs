//! Storage levels: where a block may live, what it survives, and how many copies it wants.

use std::{fmt, str::FromStr};

use crate::{Error, ErrorKind, Result};

// The low four are Spark's flags. All six are stored on disk and sent on the wire.
const DESERIALIZED: u8 = 1;
const OFF_HEAP: u8 = 2;
const MEMORY: u8 = 4;
const DISK: u8 = 8;
const SYNCED: u8 = 16;
const EXTERNAL: u8 = 32;

/// Where a block is kept, and in how many copies. Every value is valid for a put: Spark's `NONE`
/// is an absent [`BlockStatus`](crate::BlockStatus) here.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StorageLevel {
    flags: u8,
    copies: u8,
}

/// What a level survives, from the weakest promise to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// Dropped when memory is short.
    Disposable,
    /// Moves to disk when memory is short, and at a clean stop.
    Spillable,
    /// On disk when the put returns, so it survives the process.
    Written,
    /// Synced when the put returns, so it survives a loss of power.
    Synced,
    /// In the object store, so it survives the machine.
    External,
}

impl StorageLevel {
    /// In memory, and dropped when memory is short.
    pub const MEMORY_ONLY: Self = Self::single(MEMORY | DESERIALIZED);
    /// As [`Self::MEMORY_ONLY`], always as bytes.
    pub const MEMORY_ONLY_SER: Self = Self::single(MEMORY);
    /// In memory, and moved to disk when memory is short or at a clean stop.
    pub const MEMORY_AND_DISK: Self = Self::single(DISK | MEMORY | DESERIALIZED);
    /// As [`Self::MEMORY_AND_DISK`], always as bytes.
    pub const MEMORY_AND_DISK_SER: Self = Self::single(DISK | MEMORY);
    /// Spark's name for memory outside the Java heap. It acts as [`Self::MEMORY_AND_DISK_SER`].
    pub const OFF_HEAP: Self = Self::single(DISK | MEMORY | OFF_HEAP);
    /// On disk when the put returns, not synced, and never in memory.
    pub const DISK_ONLY: Self = Self::single(DISK);
    /// Synced to disk when the put returns, and cached in memory. The default.
    pub const DURABLE: Self = Self::single(DISK | MEMORY | SYNCED);
    /// In an object store. It is readable through any worker, and outlives them all.
    pub const EXTERNAL: Self = Self::single(EXTERNAL);

    /// The largest copy count, as in Spark.
    pub const MAX_COPIES: u8 = 39;

    const NAMES: [(&str, Self); 8] = [
        ("MEMORY_ONLY", Self::MEMORY_ONLY),
        ("MEMORY_ONLY_SER", Self::MEMORY_ONLY_SER),
        ("MEMORY_AND_DISK", Self::MEMORY_AND_DISK),
        ("MEMORY_AND_DISK_SER", Self::MEMORY_AND_DISK_SER),
        ("OFF_HEAP", Self::OFF_HEAP),
        ("DISK_ONLY", Self::DISK_ONLY),
        ("DURABLE", Self::DURABLE),
        ("EXTERNAL", Self::EXTERNAL),
    ];

    const fn single(flags: u8) -> Self {
        Self { flags, copies: 1 }
    }

    /// The level with these [flags](Self::flags) and this copy count.
    pub fn from_flags(flags: u32, copies: u32) -> Result<Self> {
        let known = Self::NAMES.iter().find(|(_, level)| u32::from(level.flags) == flags);
        let unknown = || ErrorKind::Invalid.because(format!("no storage level has flags {flags}"));
        known.ok_or_else(unknown)?.1.with_copies(copies)
    }

    /// The same level with 1 to [`Self::MAX_COPIES`] copies, the writer's own included.
    pub fn with_copies(self, copies: u32) -> Result<Self> {
        match u8::try_from(copies) {
            Ok(copies @ 1..=Self::MAX_COPIES) => Ok(Self { copies, ..self }),
            _ => Err(ErrorKind::Invalid.because(format!(
                "a block can have 1 to {} copies, not {copies}",
                Self::MAX_COPIES
            ))),
        }
    }

    /// Spark's flags (disk 8, memory 4, off-heap 2, deserialized 1), synced 16 and external 32.
    pub fn flags(self) -> u8 {
        self.flags
    }

    /// How many copies the block wants.
    pub fn copies(self) -> u8 {
        self.copies
    }

    /// Whether the block may be held in memory.
    #[inline]
    pub fn uses_memory(self) -> bool {
        self.flags & MEMORY != 0
    }

    /// Whether records put at this level stay live values, where the manager is embedded.
    pub fn is_deserialized(self) -> bool {
        self.flags & DESERIALIZED != 0
    }

    /// What the level survives.
    #[inline]
    pub fn durability(self) -> Durability {
        match self.flags & !(DESERIALIZED | OFF_HEAP) {
            MEMORY => Durability::Disposable,
            DISK => Durability::Written,
            EXTERNAL => Durability::External,
            flags if flags & SYNCED != 0 => Durability::Synced,
            _ => Durability::Spillable,
        }
    }

    /// The level that keeps the promises of both: the stronger one, with the larger copy count.
    pub fn merge(self, other: Self) -> Self {
        let stronger = if other.durability() > self.durability() { other } else { self };
        Self { copies: self.copies.max(other.copies), ..stronger }
    }
}

impl Default for StorageLevel {
    fn default() -> Self {
        Self::DURABLE
    }
}

/// Reads a name such as `DISK_ONLY` or `memory_and_disk_2`, in any letter case.
impl FromStr for StorageLevel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.trim().to_ascii_uppercase().replace('-', "_");
        let counted = upper.rsplit_once('_').and_then(|(name, n)| Some((name, n.parse().ok()?)));
        let (name, copies) = match counted.unwrap_or((&upper, 1)) {
            // PySpark's name for what the rest of Spark calls MEMORY_AND_DISK.
            ("MEMORY_AND_DISK_DESER", copies) => ("MEMORY_AND_DISK", copies),
            other => other,
        };
        let Some((_, level)) = Self::NAMES.iter().find(|(known, _)| *known == name) else {
            return Err(ErrorKind::Invalid.because(format!(
                "{text:?} is not a level that stores a block; use one of {}, \
                 with _2 or more at the end for copies",
                Self::NAMES.map(|(name, _)| name).join(", ")
            )));
        };
        level.with_copies(copies)
    }
}

impl fmt::Display for StorageLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = Self::NAMES.iter().find(|(_, level)| level.flags == self.flags);
        let (name, _) = named.expect("levels are only made from the named ones");
        match self.copies {
            1 => f.pad(name),
            copies => f.pad(&format!("{name}_{copies}")),
        }
    }
}

impl fmt::Debug for StorageLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
