//! What every tier can do.

use blockyard_core::{BlockKey, PutResult, Result};
use bytes::Bytes;

use crate::Block;

/// A place that holds immutable blocks under a budget.
pub trait BlockStore: Send + Sync {
    /// Stores a block. Equal bytes under the same key succeed, and different ones are a conflict.
    fn put(&self, key: &BlockKey, bytes: Bytes) -> impl Future<Output = Result<PutResult>> + Send;

    /// The block's bytes, or `None` if it is not here.
    fn get(&self, key: &BlockKey) -> impl Future<Output = Result<Option<Block>>> + Send;

    /// The block's length, or `None` if it is not here.
    fn size(&self, key: &BlockKey) -> impl Future<Output = Result<Option<u64>>> + Send;

    /// Whether the block is here.
    fn contains(&self, key: &BlockKey) -> impl Future<Output = Result<bool>> + Send {
        async { Ok(self.size(key).await?.is_some()) }
    }

    /// Removes the block, and says whether it was here.
    fn remove(&self, key: &BlockKey) -> impl Future<Output = Result<bool>> + Send;

    /// Removes every block, and says how many there were.
    fn clear(&self) -> impl Future<Output = Result<u64>> + Send;
}
