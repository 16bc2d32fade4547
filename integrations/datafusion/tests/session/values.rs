//! Cached frames and named tables return their own rows, exactly, and store nothing else.

use std::sync::Arc;

use blockyard::StorageLevel;
use datafusion::arrow::array::{
    ArrayRef, AsArray, DictionaryArray, Int8Array, Int32Array, Int64Array, ListArray, RecordBatch,
    StringArray, StringViewArray, StructArray,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{Field, Int64Type};
use datafusion::functions_aggregate::expr_fn::max;
use datafusion::logical_expr::scalar_subquery;
use datafusion::prelude::{DataFrame, col};

use crate::support::{Fixture, MIB, printed};

fn make_batch(array: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter([("value", array)]).unwrap()
}

/// The same frame as a cached one, and as the table `name`.
async fn store_both_ways(fixture: &Fixture, name: &str, frame: DataFrame) -> [DataFrame; 2] {
    fixture.blockyard.persist(name, frame.clone(), StorageLevel::MEMORY_ONLY).await.unwrap();
    let table = fixture.blockyard.table(name).await.unwrap();
    [frame.cache().await.unwrap(), fixture.session.read_table(table).unwrap()]
}

#[tokio::test]
async fn equal_subqueries_over_different_frames_have_their_own_results() {
    let fixture = Fixture::new(64 * MIB).await;
    let read = |value: i64| {
        fixture.session.read_batch(make_batch(Arc::new(Int64Array::from(vec![1, value])))).unwrap()
    };
    let small = store_both_ways(&fixture, "small", read(9)).await;
    let large = store_both_ways(&fixture, "large", read(999)).await;
    let select_maximum = |frame: DataFrame| {
        let maximum = frame.aggregate(Vec::new(), vec![max(col("value"))]).unwrap();
        scalar_subquery(Arc::new(maximum.into_unoptimized_plan()))
    };
    for (small, large) in small.into_iter().zip(large) {
        let columns = [select_maximum(small).alias("small"), select_maximum(large).alias("large")];
        let query = fixture.session.read_empty().unwrap().select(columns).unwrap();
        let batches = query.collect().await.unwrap();
        let values =
            batches[0].columns().iter().map(|array| array.as_primitive::<Int64Type>().value(0));
        assert_eq!(Vec::from_iter(values), [9, 999]);
    }
}

#[tokio::test]
async fn dictionaries_that_together_exceed_their_key_type_round_trip() {
    let fixture = Fixture::new(64 * MIB).await;
    fixture.sql("set datafusion.execution.target_partitions = 1").await;
    let batches = [0, 100].map(|first| {
        let values =
            StringArray::from_iter_values((first..first + 100).map(|n| format!("value {n}")));
        let keys = Int8Array::from_iter_values(0..100);
        make_batch(Arc::new(DictionaryArray::new(keys, Arc::new(values))))
    });
    let table =
        datafusion::datasource::MemTable::try_new(batches[0].schema(), vec![batches.to_vec()]);
    let frame = fixture.session.read_table(Arc::new(table.unwrap())).unwrap();
    for stored in store_both_ways(&fixture, "table", frame).await {
        assert_eq!(stored.collect().await.unwrap(), batches);
    }
}

#[tokio::test]
async fn a_slice_is_stored_without_its_parent() {
    let fixture = Fixture::new(64 * MIB).await;
    let row_count = 50_000;
    let texts = (0..row_count).map(|n| format!("the text of row number {n}"));
    let views: ArrayRef = Arc::new(StringViewArray::from_iter_values(texts));
    let keys = Int32Array::from_iter_values(0..row_count as i32);
    let dictionary: ArrayRef = Arc::new(DictionaryArray::new(keys, Arc::clone(&views)));
    for (index, child) in [views, dictionary].into_iter().enumerate() {
        let field = Arc::new(Field::new("item", child.data_type().clone(), true));
        let offsets = OffsetBuffer::from_repeated_length(1, row_count);
        let list = ListArray::new(Arc::clone(&field), offsets, Arc::clone(&child), None);
        let record = StructArray::from(vec![(field, Arc::clone(&child))]);
        let columns =
            [("flat", child), ("list", Arc::new(list) as _), ("record", Arc::new(record) as _)];
        let batch = RecordBatch::try_from_iter(columns).unwrap().slice(100, 10);
        let frame = fixture.session.read_batch(batch).unwrap();
        let expected = printed(frame.clone()).await;
        for stored in store_both_ways(&fixture, &index.to_string(), frame).await {
            assert_eq!(printed(stored.clone()).await, expected);
            let memory_used = fixture.usage().await.memory_used;
            assert!(memory_used < 100_000, "{memory_used} bytes");
        }
    }
}
