//! A directory whose files have been damaged in any way: it opens, and gives no wrong byte.
#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use blockyard_core::{App, ByteRange, Codec, PutOptions, Selector, StorageLevel};
use blockyard_store::{Key, Node, Settings, allow_blocking};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

const LENGTHS: [usize; 8] = [0, 1, 100, 100, 5000, 5000, 70_000, 300_000];

fn open(directory: &Path) -> std::sync::Arc<Node> {
    Node::open(Settings {
        memory: Some(8 << 20),
        disk: Some(4 << 20),
        rejoin: true,
        ..Settings::new(directory)
    })
    .unwrap()
}

fn wait<T>(call: impl Future<Output = T>) -> T {
    allow_blocking(|| {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(call)
    })
}

fn content(block: usize) -> Vec<u8> {
    (0..LENGTHS[block]).map(|at| (at / 50 + block) as u8).collect()
}

/// The names and bytes of a directory with plain, compressed and removed blocks, the largest file first.
static FILES: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| {
    let (directory, app) = (tempfile::tempdir().unwrap(), App::default());
    let node = open(directory.path());
    for block in 0..LENGTHS.len() {
        let options = PutOptions::from(StorageLevel::DISK_ONLY)
            .with_codec([Codec::Lz4, Codec::None][block % 2]);
        wait(node.put(Key::new(&app, &block.to_string()), content(block).into(), &options))
            .unwrap();
    }
    wait(node.remove(&Selector::Block(Key::new(&app, "3").to_block_key().unwrap()))).unwrap();
    drop(node);
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    let mut files = Vec::from_iter(directory.path().read_dir().unwrap().flatten().map(read));
    files.sort_by_key(|(name, bytes)| (std::cmp::Reverse(bytes.len()), name.clone()));
    files
});

fn damage(files: &mut [(String, Vec<u8>)], input: &mut Unstructured<'_>) -> Result<()> {
    let with_bytes = files.iter().filter(|(_, bytes)| !bytes.is_empty()).count();
    let source = &FILES[input.choose_index(with_bytes)?].1;
    let bytes = &mut files[input.choose_index(with_bytes)?].1;
    let (at, len) = (input.int_in_range(0..=bytes.len())?, input.int_in_range(0..=300)?);
    let end = bytes.len().min(at + len);
    match input.int_in_range(0..=4)? {
        0 => bytes.truncate(at),
        1 => bytes[at..end].fill(input.arbitrary()?),
        2 => drop(bytes.drain(at..end)),
        3 => drop(bytes.splice(at..end, input.bytes(end - at)?.iter().copied())),
        // Intact bytes in the wrong place.
        _ => drop(bytes.splice(
            at..end,
            source.iter().skip(input.int_in_range(0..=source.len())?).take(len).copied(),
        )),
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut files, mut input) = (FILES.clone(), Unstructured::new(input));
    while !input.is_empty() && damage(&mut files, &mut input).is_ok() {}
    let (directory, app) = (tempfile::tempdir().unwrap(), App::default());
    files.iter().for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());

    let node = open(directory.path());
    wait(async {
        for copy in node.list(&app, |_| true).unwrap() {
            let (key, expected) =
                (Key::new(&app, copy.id.as_str()), content(copy.id.as_str().parse().unwrap()));
            if let Ok(Some(reader)) = node.reader(key, ByteRange::ALL).await {
                assert!(reader.rest().await.ok().is_none_or(|block| *block == *expected));
            }
        }
        node.put(Key::new(&app, "new"), "x".into(), &PutOptions::default()).await.unwrap();
        node.remove(&Selector::Everything).await.unwrap();
    });
    assert_eq!(node.usage().unwrap().disk_used, 0);
});
