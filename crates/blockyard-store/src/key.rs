//! A block's name in the form that tables are searched by.

use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use blockyard_core::{App, BlockId, BlockKey, Result};
use foldhash::fast::RandomState;

/// Random for each process, so that no set of names is slow every time.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// A borrowed name with its hash. The name is not checked: a lookup that hits needs no check.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    app: &'a App,
    name: &'a str,
    pub(crate) hash: u64,
}

impl<'a> Key<'a> {
    /// The key of block `name` in `app`.
    #[inline]
    pub fn new(app: &'a App, name: &'a str) -> Self {
        let mut hasher = HASHER.build_hasher();
        hasher.write(app.as_str().as_bytes());
        hasher.write(name.as_bytes());
        Self { app, name, hash: hasher.finish() }
    }

    /// Checks the name and copies it.
    #[inline]
    pub fn to_block_key(self) -> Result<BlockKey> {
        Ok(BlockKey { app: self.app.clone(), id: BlockId::new(self.name)? })
    }

    #[inline]
    pub(crate) fn names(self, key: &BlockKey) -> bool {
        self.name == key.id.as_str() && self.app.as_str() == key.app.as_str()
    }
}

impl<'a> From<&'a BlockKey> for Key<'a> {
    #[inline]
    fn from(key: &'a BlockKey) -> Self {
        Self::new(&key.app, key.id.as_str())
    }
}
