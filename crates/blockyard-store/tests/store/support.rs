//! A node on a simulated file system, with calls that block.

use std::sync::{Arc, LazyLock};

use blockyard_core::{
    App, BlockKey, ByteRange, CopyStatus, PutOptions, PutResult, Result, Selector, StorageLevel,
};
use blockyard_store::{Key, Node, Settings, allow_blocking};
use bytes::Bytes;
use tokio::runtime::{Builder, Runtime};

use blockyard_simfs::SimFs;

static APP: LazyLock<App> = LazyLock::new(App::default);

pub fn key(name: &str) -> Key<'_> {
    Key::new(&APP, name)
}

pub fn block_key(name: &str) -> BlockKey {
    key(name).to_block_key().unwrap()
}

pub fn pattern(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

pub fn settings(fs: &SimFs, memory: u64, disk: u64) -> Settings {
    let file_system = Arc::new(fs.clone());
    Settings { memory: Some(memory), disk: Some(disk), file_system, ..Settings::new("/a") }
}

pub fn wait<T>(future: impl Future<Output = T>) -> T {
    thread_local!(static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().unwrap());
    RUNTIME.with(|runtime| allow_blocking(|| runtime.block_on(future)))
}

pub struct TestNode(pub Arc<Node>);

impl TestNode {
    pub fn open(settings: &Settings) -> Self {
        Self(Node::open(settings.clone()).unwrap())
    }

    pub fn put(&self, name: &str, bytes: &Bytes, level: StorageLevel) -> Result<PutResult> {
        wait(self.0.put(key(name), bytes.clone(), &level.into()))
    }

    pub fn get(&self, name: &str) -> Result<Option<Bytes>> {
        self.get_range(name, ByteRange::ALL)
    }

    pub fn get_range(&self, name: &str, range: ByteRange) -> Result<Option<Bytes>> {
        let Some(reader) = wait(self.0.reader(key(name), range))? else { return Ok(None) };
        Ok(Some(wait(reader.rest())?.into_bytes()))
    }

    pub fn stat(&self, name: &str) -> Option<CopyStatus> {
        self.0.stat(key(name)).unwrap()
    }

    pub fn remove(&self, name: &str) -> Result<u64> {
        wait(self.0.remove(&Selector::Block(block_key(name))))
    }

    /// Puts `bytes` in pieces of 50,000 bytes.
    pub fn put_stream(&self, name: &str, bytes: &Bytes, options: &PutOptions) -> Result<PutResult> {
        let mut writer = wait(self.0.writer(key(name), options, None))?;
        for piece in bytes.chunks(50_000) {
            wait(writer.write(bytes.slice_ref(piece)))?;
        }
        wait(writer.finish(Bytes::new()))
    }

    /// Ends the node without letting it write anything more.
    pub fn kill(self, fs: &SimFs) {
        fs.kill();
        drop(self);
        fs.heal();
    }
}
