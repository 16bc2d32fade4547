//! Records that are kept as the values that they are.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use blockyard_core::Result;
use blockyard_store::{Block, Live};
use bytes::Bytes;
use get_size2::GetSize;
use serde::Serialize;

use super::Serializer;
use super::frames::Framer;

/// What the allocator adds to an allocation, on average.
const ALLOCATION_OVERHEAD: usize = 16;

/// What a record holds outside its own place in a vector. It is taken to be one allocation.
#[inline]
pub(super) fn heap_size(record: &impl GetSize) -> u64 {
    match record.get_heap_size() {
        0 => 0,
        heap => (heap + ALLOCATION_OVERHEAD) as u64,
    }
}

pub(super) struct LiveRecords<T, S> {
    records: Arc<Vec<T>>,
    serializer: S,
    heap: u64,
    size: u64,
}

impl<T: Serialize + Send + Sync + 'static, S: Serializer> LiveRecords<T, S> {
    /// The records pass through the serializer to be measured, so one that fails does so now.
    pub(super) fn measure(
        records: &Arc<Vec<T>>,
        heap: u64,
        serializer: &S,
    ) -> Result<Arc<dyn Live>> {
        let mut size = 0;
        Framer::all(records, serializer, |frame| size += frame.drain(..).len() as u64)?;
        Ok(Arc::new(Self {
            records: Arc::clone(records),
            serializer: serializer.clone(),
            heap,
            size,
        }))
    }
}

impl<T: Serialize + Send + Sync + 'static, S: Serializer> Live for LiveRecords<T, S> {
    fn weight(&self) -> u64 {
        (self.records.capacity() * size_of::<T>()) as u64 + self.heap
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn serialize(&self) -> Result<Bytes> {
        let reserve = |bytes: &mut Vec<u8>| {
            bytes.reserve_exact((self.size as usize).saturating_sub(bytes.len()))
        };
        Ok(Framer::all(&self.records, &self.serializer, reserve)?.into_boxed_slice().into())
    }
}

/// All the records of a block. It dereferences to `[T]`. Live ones are not copied, and stay pinned while
/// this or a clone of it is kept.
pub struct Values<T> {
    pub(super) records: Arc<Vec<T>>,
    _pin: Option<Block>,
}

impl<T: 'static> Values<T> {
    pub(super) fn unpinned(records: Arc<Vec<T>>) -> Self {
        Self { records, _pin: None }
    }

    /// Those of a live block, if it was put with these very types.
    pub(super) fn of<S: Any>(block: Block) -> Option<Self> {
        let records = Arc::clone(&block.live()?.downcast_ref::<LiveRecords<T, S>>()?.records);
        Some(Self { records, _pin: Some(block) })
    }
}

impl<T> Clone for Values<T> {
    fn clone(&self) -> Self {
        Self { records: Arc::clone(&self.records), _pin: self._pin.clone() }
    }
}

impl<T> Deref for Values<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.records
    }
}
