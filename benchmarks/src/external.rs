//! The external tier beside the bare `object_store` client, on SeaweedFS over loopback.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use blockyard::object_store::aws::AmazonS3Builder;
use blockyard::object_store::{ObjectStore, ObjectStoreExt, WriteMultipart};
use blockyard::{BlockManager, Bytes, ExternalStore, StorageLevel};
use tokio::runtime::Runtime;

use crate::process::Process;
use crate::race::{Table, noise, time};

const PART_LEN: usize = 8 << 20;

pub fn run(table: &mut Table) {
    let (directory, runtime) = (tempfile::tempdir().unwrap(), Runtime::new().unwrap());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/s3-server.sh");
    let _server = Process::spawn(Command::new(script).arg(directory.path().join("s3")));
    let client =
        AmazonS3Builder::new().with_bucket_name("bucket").with_endpoint("http://127.0.0.1:8333");
    let client =
        client.with_allow_http(true).with_access_key_id("test").with_secret_access_key("test");
    #[allow(deprecated, reason = "it is the provider that blockyard uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let bare: Arc<dyn ObjectStore> = Arc::new(client.build().unwrap());
    // The first put makes the bucket.
    let is_up = |_: &u32| {
        std::thread::sleep(Duration::from_secs(1));
        runtime.block_on(bare.put(&"first".into(), "x".into())).is_ok()
    };
    (0..60).find(is_up).expect("the S3 server starts");
    let builder = BlockManager::builder(directory.path().join("data"));
    let yard = runtime
        .block_on(builder.external(ExternalStore::new(Arc::clone(&bare), "yard").unwrap()).open())
        .unwrap();

    for (size, count) in [(64 << 10, 50), (4 << 20, 8), (64 << 20, 1)] {
        let data = noise(size);
        let mut stored = || {
            let put = |n: usize| {
                runtime.block_on(yard.put_with(n.to_string(), data.clone(), StorageLevel::EXTERNAL))
            };
            let get = |n: usize| runtime.block_on(yard.get(n.to_string())).unwrap().unwrap();
            let puts = time(count, |n| drop(put(n).unwrap()));
            let gets = time(count, |n| assert_eq!(get(n).len(), size));
            assert!(*get(0) == *data);
            runtime.block_on(yard.clear()).unwrap();
            vec![("put", puts), ("get", gets)]
        };
        let mut plain = || {
            let get = async |n: usize| {
                bare.get(&n.to_string().into()).await.unwrap().bytes().await.unwrap()
            };
            let puts = time(count, |n| runtime.block_on(bare_put(&*bare, n, data.clone())));
            let gets = time(count, |n| assert_eq!(runtime.block_on(get(n)).len(), size));
            (0..count).for_each(|n| runtime.block_on(bare.delete(&n.to_string().into())).unwrap());
            vec![("put", puts), ("get", gets)]
        };
        table.race(size, &mut [("blockyard", &mut stored), ("bare client", &mut plain)]);
    }
}

/// A large object goes in parts of the same size as blockyard's, all at once.
async fn bare_put(store: &dyn ObjectStore, name: usize, data: Bytes) {
    let path = name.to_string().into();
    if data.len() < PART_LEN {
        return drop(store.put(&path, data.into()).await.unwrap());
    }
    let mut upload =
        WriteMultipart::new_with_chunk_size(store.put_multipart(&path).await.unwrap(), PART_LEN);
    upload.put(data);
    upload.finish().await.unwrap();
}
