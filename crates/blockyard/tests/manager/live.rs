//! What an embedded manager does without a copy.

use blockyard::records::GetSize;
use blockyard::{Placement, StorageLevel as Level};

use crate::support::{Mode, builder, pattern, usage};

#[tokio::test]
async fn live_values_are_shared_pinned_and_charged_their_size_in_memory() {
    for mode in [Mode::Embedded, Mode::Joined] {
        let (yard, texts) = (mode.open().await, vec!["sixteen letters!".to_owned(); 20_000]);
        let (records, address, size) =
            (yard.records::<String>(), texts.as_ptr(), texts.get_heap_size() as u64);
        let (result, values) = records.put_and_return("a", texts, Level::MEMORY_AND_DISK).await;
        assert!(
            result.unwrap().size < size / 2
                && (size..size * 3 / 2).contains(&usage(&yard).await.memory_used)
        );
        assert_eq!(
            [values.as_ptr(), records.get_all("a").await.unwrap().unwrap().as_ptr()],
            [address; 2]
        );

        let large = async |name| {
            yard.put_with(name, pattern(name, 3_500_000), Level::MEMORY_AND_DISK).await.unwrap()
        };
        assert_eq!(large("while pinned").await.placement, Placement::Disk);
        drop(values);
        assert_eq!(
            (large("after").await.placement, yard.place("a").await),
            (Placement::Memory, Some(Placement::Disk))
        );
        assert_eq!(records.get_all("a").await.unwrap().unwrap().len(), 20_000);
    }
}

#[test]
fn live_values_are_saved_compressed_at_a_clean_stop() {
    let directory = tempfile::TempDir::new().unwrap();
    builder(&directory)
        .open_blocking()
        .unwrap()
        .records()
        .put("rdd_0_0", vec![7u64; 200_000], Level::MEMORY_AND_DISK)
        .unwrap();
    let yard = builder(&directory).open_blocking().unwrap();
    assert!(yard.stat("rdd_0_0").unwrap().unwrap().stored_size < 10_000);
    assert!(*yard.records::<u64>().get_all("rdd_0_0").unwrap().unwrap() == [7; 200_000]);
}

#[cfg(feature = "arrow")]
#[test]
fn batches_in_memory_point_into_their_block() {
    use arrow_array::{ArrayRef, Decimal128Array, RecordBatch};
    let yard = Mode::Embedded.open_blocking();
    for rows in [10, 50_000] {
        let column: ArrayRef = std::sync::Arc::new(Decimal128Array::from_iter_values(0..rows));
        let (name, batch) =
            (rows.to_string(), RecordBatch::try_from_iter([("n", column)]).unwrap());
        yard.put_batches(&name, &batch.schema(), [batch.clone(), batch], Level::MEMORY_ONLY)
            .unwrap();
        let block = yard.get(&name).unwrap().unwrap();
        let starts = yard
            .get_batches(&name)
            .unwrap()
            .unwrap()
            .map(|it| it.unwrap().column(0).to_data().buffers()[0].as_ptr());
        assert_eq!(
            starts.filter(|it| block.as_ptr_range().contains(it) && it.addr() % 64 == 0).count(),
            2
        );
    }
}
