//! State that is split by the hash of a block's name, so that threads rarely meet.

use std::ops::{Deref, Index};

/// A race test schedules each lock, so a pass over many shards would use up its schedules.
const COUNT: usize = if cfg!(test) { 2 } else { 64 };

/// A value with cache lines of its own.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Padded<T>(pub(crate) T);

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

pub(crate) struct Shards<T>(Box<[Padded<T>; COUNT]>);

impl<T: Default> Default for Shards<T> {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| Padded::default())))
    }
}

impl<T> Shards<T> {
    /// Hash tables use the bits at both ends of a hash, so this uses those in the middle.
    #[inline]
    pub(crate) fn of(&self, hash: u64) -> &T {
        &self[(hash >> 32) as usize % COUNT]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(Deref::deref)
    }
}

impl<T> Index<usize> for Shards<T> {
    type Output = T;

    #[inline]
    fn index(&self, number: usize) -> &T {
        &self.0[number]
    }
}
