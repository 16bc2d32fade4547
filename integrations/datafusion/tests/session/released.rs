//! A table and Arrow batches that commit bdbec2b has written.

#[path = "../../../../fixtures/released/archive.rs"]
mod archive;

use blockyard::BlockManager;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::stats::Precision::Exact;
use tempfile::TempDir;

use crate::support::Fixture;

const QUERY: &str = include_str!("../../../../fixtures/released/query.sql");

#[tokio::test]
async fn a_released_table_and_released_batches_have_their_rows() {
    let directory = TempDir::new().unwrap();
    archive::extract_directory("arrow", directory.path());
    let manager = BlockManager::open(directory.path().join("arrow")).await.unwrap();
    let fixture = Fixture::on(manager, directory);
    let collect_rows = async |query| {
        let batches = fixture.sql(query).await.collect().await.unwrap();
        concat_batches(&batches[0].schema(), &batches).unwrap()
    };
    let expected = collect_rows(QUERY).await;

    let table = fixture.blockyard.table("table").await.unwrap();
    let statistics = table.statistics().unwrap();
    assert_eq!(statistics.num_rows, Exact(300));
    assert_eq!(statistics.column_statistics[3].null_count, Exact(75));
    fixture.session.register_table("t", table).unwrap();
    assert_eq!(collect_rows("select * from t order by id desc").await, expected);
    assert!(!fixture.plan("select * from t order by id desc").await.contains("SortExec"));

    let manager = fixture.yard.blocking().unwrap();
    let read_batches = move || {
        Vec::from_iter(manager.get_batches("batches").unwrap().unwrap().map(Result::unwrap))
    };
    let batches = tokio::task::spawn_blocking(read_batches).await.unwrap();
    assert_eq!(concat_batches(&batches[0].schema(), &batches).unwrap(), expected);
}
