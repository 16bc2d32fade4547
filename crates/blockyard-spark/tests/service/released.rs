//! An executor's registration that commit bdbec2b has written.

#[path = "../../../../fixtures/released/archive.rs"]
mod archive;

use self::archive::{extract_directory, relocate_paths};
use crate::support::{Service, write_output};

#[test]
fn an_executor_stays_registered_after_an_upgrade() {
    let mut service = Service::start();
    let home_directory = service.home.path().to_owned();
    extract_directory("spark", &home_directory);
    service.settings.state = home_directory.join("spark/data/spark-executors");
    service.settings.roots = vec![home_directory.join("spark/root")];
    for entry in std::fs::read_dir(&service.settings.state).unwrap() {
        relocate_paths(&entry.unwrap().path(), &home_directory);
    }
    write_output(&home_directory.join("spark/root/blockmgr/00"), 7, &[b"first", b"second"]);
    service.restart().unwrap();
    assert_eq!(service.connect().fetch("1", (7, 1, 2)), Ok(b"second".to_vec()));
}
