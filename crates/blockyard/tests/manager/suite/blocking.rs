//! What the blocking form adds to the async one.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use blockyard::{Error, ErrorKind, StorageLevel as Level};

use super::MODE;
use crate::support::{UNIT, kind, pattern};

#[test]
fn blocks_go_through_the_standard_readers_and_writers() {
    let yard = MODE.open_blocking();
    for size in [0, 100, 262_144, 7_000_000] {
        let (name, bytes) = (size.to_string(), pattern("a", size));
        let mut writer = yard.writer(&name, Level::MEMORY_AND_DISK).unwrap();
        bytes.chunks(77_777).for_each(|piece| writer.write_all(piece).unwrap());
        assert_eq!(writer.finish().unwrap().size, size as u64);
        assert!(yard.put_from(&name, &bytes[..], Level::DURABLE).unwrap().existed);
        let mut read = Vec::new();
        yard.reader(&name, ..).unwrap().unwrap().read_to_end(&mut read).unwrap();
        assert!(read == bytes);
    }
}

#[test]
fn an_error_keeps_its_kind_through_the_standard_traits() {
    let yard = MODE.open_blocking();
    let mut writer = yard.writer("a", Level::MEMORY_ONLY).unwrap();
    let error = io::copy(&mut io::repeat(7), &mut writer).unwrap_err();
    assert_eq!(Error::from(error).kind(), ErrorKind::NoSpace);
    assert_eq!(kind(writer.finish()), Some(ErrorKind::Invalid));
}

#[test]
fn dropping_a_half_used_reader_or_writer_lets_go() {
    let yard = MODE.open_blocking();
    yard.put_with("a", pattern("a", 900 * UNIT), Level::MEMORY_ONLY).unwrap();
    yard.reader("a", ..).unwrap().unwrap().read_exact(&mut [0; 10]).unwrap();
    yard.writer("b", Level::DISK_ONLY).unwrap().write_all(&pattern("b", 5_000_000)).unwrap();
    assert!(yard.get("b").unwrap().is_none());
    let result = yard.put_with("c", pattern("c", 900 * UNIT), Level::MEMORY_ONLY).unwrap();
    assert_eq!(result.evicted.len(), 1);
}

#[test]
fn threads_compute_each_block_once_and_may_nest() {
    let (yard, runs) = (MODE.open_blocking(), AtomicUsize::new(0));
    let inner = || {
        runs.fetch_add(1, SeqCst);
        Ok::<_, Error>("inner")
    };
    let outer = || {
        runs.fetch_add(1, SeqCst);
        yard.get_or_compute("inner", Level::DURABLE, inner)
    };
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                assert_eq!(
                    *yard.get_or_compute("outer", Level::DURABLE, outer).unwrap(),
                    *b"inner"
                );
            });
        }
    });
    assert_eq!(runs.into_inner(), 2);
}

#[test]
fn a_reentrant_get_or_compute_fails_at_once() {
    let yard = MODE.open_blocking();
    let inner = || yard.get_or_compute("a", Level::DURABLE, || Ok::<_, Error>("inner"));
    let middle = || yard.get_or_compute("b", Level::DURABLE, inner);
    let error = yard.get_or_compute("a", Level::DURABLE, middle).unwrap_err();
    assert!(error.to_string().contains("reentrant"), "{error}");
    assert_eq!(*middle().unwrap(), *b"inner");
}

#[tokio::test]
async fn a_reentrant_async_get_or_compute_fails_at_once() {
    let yard = MODE.open().await;
    let inner = || yard.get_or_compute("a", Level::DURABLE, async || Ok::<_, Error>("inner"));
    let error = yard.get_or_compute("a", Level::DURABLE, inner).await.unwrap_err();
    assert!(error.to_string().contains("reentrant"), "{error}");
}
