//! Arrow batches.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, DictionaryArray, Int32Array, Int64Array, RecordBatch, RunArray, StringArray,
    StringViewArray, StructArray,
};
use blockyard::ErrorKind::Invalid;
use blockyard::{Codec, PutOptions, StorageLevel as Level};

use super::MODE;
use crate::support::kind;

fn batch(first: i64, rows: i64) -> RecordBatch {
    let numbers = first..first + rows;
    let texts = StringArray::from_iter(numbers.clone().map(|n| (n % 3 > 0).then(|| n.to_string())));
    let kinds = DictionaryArray::<Int32Type>::from_iter(
        numbers.clone().map(|n| ["a", "b", "c"][(n % 7 % 3) as usize]),
    );
    let columns = [
        Arc::new(Int64Array::from_iter_values(numbers)) as ArrayRef,
        Arc::new(texts),
        Arc::new(kinds),
    ];
    RecordBatch::try_from_iter_with_nullable(
        ["n", "text", "kind"].into_iter().zip(columns).map(|(name, it)| (name, it, true)),
    )
    .unwrap()
}

#[test]
fn batches_come_back_from_every_tier_and_encoding() {
    let (yard, schema) = (MODE.open_blocking(), batch(0, 0).schema());
    for (count, rows, options) in [
        (0, 0, PutOptions::default()),
        (3, 10, Level::MEMORY_ONLY.into()),
        (12, 30_000, Level::MEMORY_AND_DISK.into()),
        (2, 30_000, PutOptions::default().with_codec(Codec::Lz4)),
    ] {
        let (name, batches) = (count.to_string(), (0..count).map(|n| batch(n * rows, rows)));
        yard.put_batches(&name, &schema, batches.clone(), options).unwrap();
        let read = yard.get_batches(&name).unwrap().unwrap();
        assert!(read.schema() == schema && read.map(Result::unwrap).eq(batches));
    }
}

#[test]
fn other_fields_and_other_blocks_are_refused() {
    let (yard, narrow) = (MODE.open_blocking(), batch(0, 5).project(&[0]).unwrap());
    assert_eq!(
        kind(yard.put_batches("a", &batch(0, 0).schema(), [narrow], Level::DURABLE)),
        Some(Invalid)
    );
    yard.put("a", "bytes").unwrap();
    assert_eq!(kind(yard.get_batches("a")), Some(Invalid));
}

/// Puts `batches`, checks that they come back, and returns the block.
fn store_batches(batches: &[RecordBatch]) -> Vec<u8> {
    let yard = MODE.open_blocking();
    yard.put_batches("a", &batches[0].schema(), batches.to_vec(), Level::MEMORY_ONLY).unwrap();
    let read = Vec::from_iter(yard.get_batches("a").unwrap().unwrap().map(Result::unwrap));
    assert!(read == batches);
    yard.get("a").unwrap().unwrap().to_vec()
}

#[test]
fn a_slice_of_batches_is_stored_without_its_parent() {
    let texts = (0..5000).map(|row| match row {
        100..110 => format!("the included row {row}"),
        _ => format!("the excluded row {row}"),
    });
    let views: ArrayRef = Arc::new(StringViewArray::from_iter_values(texts));
    let dictionary = DictionaryArray::new(Int32Array::from_iter_values(0..5000), views.clone());
    let runs = RunArray::try_new(&Int32Array::from_iter_values(1..=5000), &views).unwrap();
    let columns =
        [("views", views), ("dictionary", Arc::new(dictionary)), ("runs", Arc::new(runs))];
    let flat = RecordBatch::try_from_iter(columns).unwrap();
    let nested: ArrayRef = Arc::new(StructArray::from(flat.clone()));
    for batch in [flat, RecordBatch::try_from_iter([("nested", nested)]).unwrap()] {
        let block = store_batches(&[batch.slice(100, 4), batch.slice(104, 6)]);
        assert!(block.len() < 8000 && !block.windows(8).any(|bytes| bytes == b"excluded"));
    }
}

#[test]
fn batches_that_share_a_dictionary_do_not_each_store_it() {
    let values = StringArray::from_iter_values((0..500).map(|key| format!("{key:0200}")));
    let mut random = fastrand::Rng::with_seed(1);
    let keys = Int32Array::from_iter_values((0..50_000).map(|_| random.i32(0..500)));
    let column: ArrayRef = Arc::new(DictionaryArray::new(keys, Arc::new(values)));
    let whole = RecordBatch::try_from_iter([("a", column)]).unwrap();
    let batches = Vec::from_iter((0..100).map(|index| whole.slice(index * 500, 500)));
    assert!(store_batches(&batches).len() < 2 * (500 * 200 + 50_000 * 4));
}
