//! Opening and closing an embedded manager.

use blockyard::{ErrorKind, StorageLevel as Level};
use tempfile::TempDir;

use crate::support::{builder, kind};

#[test]
fn closing_or_dropping_keeps_all_but_memory_only_blocks() {
    for closes in [true, false] {
        let directory = TempDir::new().unwrap();
        let yard = builder(&directory).open_blocking().unwrap();
        for level in [Level::MEMORY_ONLY, Level::MEMORY_AND_DISK, Level::DISK_ONLY, Level::DURABLE]
        {
            yard.put_with(level.to_string(), "kept", level).unwrap();
        }
        let name = yard.status().unwrap().workers.remove(0).name;
        if closes {
            yard.close().unwrap()
        } else {
            drop(yard)
        }

        let yard = builder(&directory).open_blocking().unwrap();
        let listed = yard.list("").unwrap().into_iter().map(|status| status.level);
        assert!(listed.eq([Level::DISK_ONLY, Level::DURABLE, Level::MEMORY_AND_DISK]));
        assert_eq!(*yard.get("MEMORY_AND_DISK").unwrap().unwrap(), *b"kept");
        assert_eq!(yard.status().unwrap().workers.remove(0).name, name);
    }
}

#[test]
fn a_directory_has_one_user_and_a_block_outlives_the_store() {
    let directory = TempDir::new().unwrap();
    let yard = builder(&directory).open_blocking().unwrap();
    assert_eq!(kind(builder(&directory).open_blocking()), Some(ErrorKind::Unavailable));
    yard.put("a", "bytes").unwrap();
    let (block, clone) = (yard.get_cached("a").unwrap(), yard.clone());
    yard.close().unwrap();
    assert_eq!(kind(clone.get("a")), Some(ErrorKind::Unavailable));
    builder(&directory).open_blocking().unwrap();
    assert_eq!(*block, *b"bytes");
}
