//! Named tables.

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use blockyard::{Access, BlockManager, PutOptions, StorageLevel};
use datafusion::common::ScalarValue;
use datafusion::common::stats::Precision::Exact;
use tempfile::TempDir;

use crate::support::{Fixture, MIB, eventually, printed, rows, sum_below};

const ROWS: i64 = 100_000;

#[tokio::test]
async fn a_table_outlives_its_process_with_its_order_and_statistics() {
    let it = Fixture::new(4 * MIB).await;
    let query = format!(
        "select *, case when id % 4 > 0 then id end as some from ({}) order by id desc",
        rows(ROWS)
    );
    let expected = printed(it.sql(&query).await).await;
    it.blockyard
        .persist("sales", it.sql(&query).await, StorageLevel::MEMORY_AND_DISK)
        .await
        .unwrap();
    it.blockyard.persist("none", it.sql(&rows(0)).await, StorageLevel::DURABLE).await.unwrap();
    it.yard.close().await.unwrap();

    let it = Fixture::on(BlockManager::open(it.directory.path()).await.unwrap(), it.directory);
    let table = it.blockyard.table("sales").await.unwrap();
    let statistics = table.statistics().unwrap();
    let some = &statistics.column_statistics[2];
    assert_eq!(
        (statistics.num_rows, some.null_count),
        (Exact(ROWS as usize), Exact(ROWS as usize / 4))
    );
    assert_eq!(
        [&some.min_value, &some.max_value],
        [1, ROWS - 1].map(|it| Exact(ScalarValue::from(it))).each_ref()
    );
    it.session.register_table("t", table).unwrap();
    assert!(printed(it.sql("select * from t").await).await == expected);
    assert!(!it.plan("select text from t order by id desc").await.contains("SortExec"));
    assert_eq!(
        it.session
            .read_table(it.blockyard.table("none").await.unwrap())
            .unwrap()
            .count()
            .await
            .unwrap(),
        0
    );
}

#[tokio::test]
async fn a_name_holds_one_whole_table_or_nothing() {
    let it = Fixture::new(8 * MIB).await;
    let persist = async |count| {
        it.blockyard.persist("a", it.sql(&rows(count)).await, StorageLevel::DURABLE).await
    };
    it.fail_at.store(ROWS - 1, SeqCst);
    persist(ROWS).await.unwrap_err();
    assert!(it.blockyard.table("a").await.unwrap_err().to_string().contains("there is no table"));
    it.becomes_empty().await;

    persist(1000).await.unwrap();
    assert!(persist(10).await.unwrap_err().to_string().contains("conflict"));
    it.session.register_table("t", it.blockyard.table("a").await.unwrap()).unwrap();
    assert!(it.blockyard.drop_table("a").await.unwrap());
    persist(1000).await.unwrap();
    assert!(
        it.number("select sum(id) from t").await.unwrap_err().to_string().contains("was dropped")
    );

    // Columns that have lost their manifest are cleared away, and other blocks are not.
    it.yard.remove("a").await.unwrap();
    it.yard.put("a#part-mine", "x").await.unwrap();
    assert!(!it.blockyard.drop_table("a").await.unwrap());
    it.blockyard.drop_table("a#part-mine").await.unwrap_err();
    assert_eq!(it.yard.list("").await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_worker_and_python_read_the_same_table() {
    let [first, second] = [(); 2].map(|()| TempDir::new().unwrap());
    let builder =
        |directory: &TempDir| BlockManager::builder(directory.path()).access(Access::Insecure);
    let writer = Fixture::on(
        builder(&first).memory(4 * MIB).lead(Default::default()).open().await.unwrap(),
        first,
    );
    let address = writer.yard.address().unwrap().to_string();
    let reader = Fixture::on(builder(&second).join(&address).open().await.unwrap(), second);
    writer
        .blockyard
        .persist("sales", writer.sql(&rows(ROWS)).await, StorageLevel::DURABLE)
        .await
        .unwrap();
    reader.session.register_table("t", reader.blockyard.table("sales").await.unwrap()).unwrap();
    assert_eq!(reader.number("select sum(id) from t").await.unwrap(), sum_below(ROWS));

    let script = format!(
        "import blockyard\n\
         table = blockyard.connect('{address}', insecure=True).get('sales').sort_by('id')\n\
         assert table.to_pylist() == [dict(id=n, text=f'a text with the number {{n}}') for n in range({ROWS})]\n\
         assert table.schema.metadata is None"
    );
    let python =
        std::env::var("PYTHON").expect("PYTHON is an interpreter that has blockyard and pyarrow");
    assert!(Command::new(python).args(["-c", &script]).status().unwrap().success());
}

#[tokio::test]
async fn a_table_that_expires_before_it_is_whole_is_an_error() {
    let it = Fixture::new(4 * MIB).await;
    let brief = PutOptions::default().with_ttl(Duration::from_millis(1));
    let stored = it.blockyard.persist("a", it.sql(&rows(ROWS)).await, brief).await;
    assert!(stored.unwrap_err().to_string().contains("time to live"));
}

#[tokio::test]
async fn a_table_can_be_dropped_while_its_app_is_over_its_quota() {
    let directory = TempDir::new().unwrap();
    let yard = BlockManager::builder(directory.path()).quota(None, 1 << 30).open().await.unwrap();
    let it = Fixture::on(yard, directory);
    it.blockyard.persist("a", it.sql(&rows(1000)).await, StorageLevel::DURABLE).await.unwrap();
    it.yard.set_quota(Some(1)).await.unwrap();
    assert!(it.blockyard.drop_table("a").await.unwrap());
    assert!(it.yard.list("").await.unwrap().is_empty());
}

#[tokio::test]
async fn a_cancelled_persist_leaves_no_blocks() {
    let fixture = Fixture::new(4 * MIB).await;
    let frame = fixture.sql(&rows(i64::from(i32::MAX))).await;
    let has_blocks = eventually(async || !fixture.yard.list("a#").await.unwrap().is_empty());
    tokio::select! {
        result = fixture.blockyard.persist("a", frame, StorageLevel::DISK_ONLY) => panic!("{result:?}"),
        () = has_blocks => {}
    }
    fixture.becomes_empty().await;
}
