//! A manager of either kind, on a temporary directory.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::time::{Duration, Instant};

use blockyard::{
    Access, BlockManager, Builder, Bytes, ErrorKind, Master, Placement, Server, Shuffle,
    StorageLevel as Level, Timing, Token, Usage, blocking,
};
use tempfile::TempDir;
use tokio::sync::oneshot;

/// Spark's scenarios count in bytes, with a budget of 1,000. In this unit bookkeeping is as nothing.
pub const UNIT: usize = 4000;

#[derive(Clone, Copy)]
pub enum Mode {
    Embedded,
    Connected,
    /// Embedded, as the only worker of a master in another runtime.
    Joined,
    /// Connected to a worker that has the master beside it and shares its memory, as with `blockyard serve`.
    Served,
}

pub struct Yard<M> {
    manager: M,
    _daemon: Option<Daemon>,
    _master: Option<LoneMaster>,
    pub directory: TempDir,
}

impl<M> Deref for Yard<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.manager
    }
}

pub fn builder(directory: &TempDir) -> Builder {
    BlockManager::builder(directory.path()).memory(1000 * UNIT as u64).disk(256 << 20)
}

/// A server with threads of its own.
pub struct Daemon {
    pub address: String,
    pub access: Access,
    pub manager: blocking::BlockManager,
    _server: Option<Server>,
}

impl Daemon {
    pub fn start(builder: Builder) -> Self {
        Self::start_at(builder, "127.0.0.1:0", Access::Token(Token::generate()))
    }

    pub fn start_at(builder: Builder, address: &str, access: Access) -> Self {
        let manager = builder.open_blocking().unwrap();
        let server = manager.listen(address, access.clone()).unwrap();
        Self { address: server.address().to_string(), access, manager, _server: Some(server) }
    }

    pub async fn connect(&self) -> BlockManager {
        BlockManager::connect_with(&self.address, self.access.clone()).await.unwrap()
    }

    pub fn connect_blocking(&self) -> blocking::BlockManager {
        blocking::BlockManager::connect_with(&self.address, self.access.clone()).unwrap()
    }
}

/// A master on a thread of its own.
pub struct LoneMaster {
    pub address: String,
    _stop: oneshot::Sender<()>,
}

impl LoneMaster {
    pub fn start(access: Access) -> Self {
        let ((started, address), (_stop, stopped)) =
            (std::sync::mpsc::channel(), oneshot::channel());
        let run = async move {
            let directory = TempDir::new().unwrap();
            let master =
                Master::start(directory.path(), "127.0.0.1:0", access, Timing::default(), None)
                    .await
                    .unwrap();
            started.send(master.address().to_string()).unwrap();
            let _ = stopped.await;
        };
        std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(run));
        Self { address: address.recv().unwrap(), _stop }
    }
}

/// That of the only worker.
pub async fn usage(yard: &BlockManager) -> Usage {
    yard.status().await.unwrap().workers[0].usage
}

impl Mode {
    pub async fn open(self) -> Yard<BlockManager> {
        self.open_with(|builder| builder).await
    }

    pub async fn open_with(self, adjust: impl FnOnce(Builder) -> Builder) -> Yard<BlockManager> {
        let directory = TempDir::new().unwrap();
        let builder = adjust(builder(&directory));
        let (builder, _daemon, _master) = self.prepare(builder);
        let manager = match &_daemon {
            Some(daemon) => daemon.connect().await,
            None => builder.open().await.unwrap(),
        };
        Yard { manager, _daemon, _master, directory }
    }

    pub fn open_blocking(self) -> Yard<blocking::BlockManager> {
        let directory = TempDir::new().unwrap();
        let (builder, _daemon, _master) = self.prepare(builder(&directory));
        let manager = match &_daemon {
            Some(daemon) => daemon.connect_blocking(),
            None => builder.open_blocking().unwrap(),
        };
        Yard { manager, _daemon, _master, directory }
    }

    fn prepare(self, builder: Builder) -> (Builder, Option<Daemon>, Option<LoneMaster>) {
        let access = Access::Token(Token::generate());
        let builder = builder.access(access.clone());
        match self {
            Self::Embedded => (builder, None, None),
            Self::Connected => (builder.clone(), Some(Daemon::start(builder)), None),
            Self::Joined => {
                let master = LoneMaster::start(access);
                (builder.join(&master.address), None, Some(master))
            }
            Self::Served => {
                let manager =
                    builder.clone().share_memory().lead(Timing::default()).open_blocking().unwrap();
                let address = manager.address().unwrap().to_string();
                (builder, Some(Daemon { address, access, manager, _server: None }), None)
            }
        }
    }
}

impl Yard<BlockManager> {
    pub async fn place(&self, name: &str) -> Option<Placement> {
        self.stat(name).await.unwrap().map(|status| status.locations[0].placement)
    }

    pub async fn names(&self) -> Vec<String> {
        self.list("").await.unwrap().iter().map(|status| status.id.to_string()).collect()
    }

    pub async fn bytes(&self, name: &str) -> Option<Bytes> {
        self.get(name).await.unwrap().map(Into::into)
    }
}

/// Embedded workers, over real sockets.
pub struct Cluster {
    pub workers: Vec<BlockManager>,
    pub access: Access,
    pub directories: Vec<TempDir>,
}

impl Cluster {
    pub async fn start(count: usize) -> Self {
        Self::start_with(count, "127.0.0.1:0", Access::Token(Token::generate())).await
    }

    pub async fn start_with(count: usize, listen: &str, access: Access) -> Self {
        let mut cluster = Self { workers: Vec::new(), access, directories: Vec::new() };
        for _ in 0..count {
            cluster.add_with(|builder| builder.listen(listen)).await;
        }
        cluster
    }

    /// The workers are named A, B and so on, and A has the master.
    pub async fn add_with(&mut self, adjust: impl FnOnce(Builder) -> Builder) {
        let (directory, name) =
            (TempDir::new().unwrap(), char::from(b'A' + self.workers.len() as u8));
        let builder = adjust(builder(&directory).name(name).access(self.access.clone()));
        let builder = match self.workers.first() {
            Some(first) => builder.join(first.address().unwrap().to_string()),
            None => builder.lead(Timing::default()),
        };
        self.workers.push(builder.open().await.unwrap());
        self.directories.push(directory);
    }

    pub async fn connect(&self, worker: usize) -> BlockManager {
        let address = self.workers[worker].address().unwrap().to_string();
        BlockManager::connect_with(&address, self.access.clone()).await.unwrap()
    }

    pub async fn holders(&self, name: &str) -> String {
        let locations =
            self.workers[0].stat(name).await.unwrap().into_iter().flat_map(|it| it.locations);
        let mut names = Vec::from_iter(locations.map(|location| location.worker));
        names.sort();
        names.concat()
    }
}

pub fn copies(level: Level, count: u32) -> Level {
    level.with_copies(count).unwrap()
}

/// What a shuffle has in some partitions, by map and partition. No piece may come twice.
pub async fn pieces(
    shuffle: &Shuffle,
    partitions: Range<u32>,
) -> blockyard::Result<BTreeMap<(u64, u32), Vec<u8>>> {
    let (mut reader, mut pieces) = (shuffle.read_range(partitions).await?, BTreeMap::new());
    while let Some(piece) = reader.next().await? {
        assert!(pieces.insert((piece.map, piece.partition), piece.data.to_vec()).is_none());
    }
    Ok(pieces)
}

/// Bytes that depend on `name`.
pub fn pattern(name: &str, len: usize) -> Bytes {
    let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(257) + u64::from(byte));
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

pub fn kind<T>(result: blockyard::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

pub async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition().await {
        assert!(Instant::now() < deadline, "the condition never came to hold");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
