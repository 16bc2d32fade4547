//! A master and workers that can be killed and started again.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use blockyard_core::{
    App, BlockKey, ByteRange, ClusterStatus, ErrorKind, IncidentFilter, IncidentKind, PutOptions,
    PutResult, Result, Scope, Selector, StorageLevel, Timestamp,
};
use blockyard_master::{RunningMaster, Timing};
use blockyard_net::messages::{Drain, DrainProgress, Recall, Remove, Stat, Status};
use blockyard_net::{Endpoint, Method};
use blockyard_simfs::SimFs;
use blockyard_store::fs::FileSystem;
use blockyard_store::{ExternalStore, Node, Settings, TimeSource, allow_blocking};
use blockyard_worker::{Host, MasterAt, Membership, Worker};
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::network::SimNet;

pub const MASTER: &str = "master:1";
pub const TIMEOUT: Duration = Duration::from_secs(6);
pub const MEMORY: usize = 4 << 20;
pub const DIRECTORY: &str = "/data";

/// A machine's clocks, which follow the simulated time.
pub struct SimClock {
    origin: Instant,
    /// How far the wall clock is ahead.
    skew_millis: AtomicI64,
}

impl SimClock {
    fn new(origin: Instant) -> Arc<Self> {
        Arc::new(Self { origin, skew_millis: AtomicI64::new(0) })
    }

    pub fn set_skew_hours(&self, hours: i64) {
        self.skew_millis.store(hours * 3_600_000, Relaxed);
    }
}

impl TimeSource for SimClock {
    fn get_wall_time(&self) -> Timestamp {
        let millis = 1_800_000_000_000 + self.get_monotonic_time().as_millis() as u64;
        Timestamp(millis.saturating_add_signed(self.skew_millis.load(Relaxed)))
    }

    fn get_monotonic_time(&self) -> Duration {
        self.origin.elapsed()
    }
}

/// Runs a test on one thread, with a clock that jumps ahead whenever all tasks wait.
pub fn simulate<T>(test: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    allow_blocking(|| runtime.unwrap().block_on(pin!(test)))
}

pub async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + 30 * TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "the condition never came to hold");
        sleep(Duration::from_millis(50)).await;
    }
}

pub fn key(name: &str) -> BlockKey {
    BlockKey { app: App::default(), id: name.parse().unwrap() }
}

pub fn level(name: &str) -> PutOptions {
    name.parse::<StorageLevel>().unwrap().into()
}

pub fn pattern(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

pub fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// A worker's calls.
#[derive(Clone)]
pub struct Via(pub Arc<Worker>);

impl Via {
    pub async fn put(
        &self,
        name: &str,
        bytes: impl Into<Bytes>,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.0.put((&key(name)).into(), bytes.into(), &options).await
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        Ok(self.0.get((&key(name)).into(), ByteRange::ALL, Scope::Anywhere).await?.map(Into::into))
    }

    /// Returns the block's bytes or the kind of the error, which are easy to compare.
    pub async fn read(&self, name: &str) -> Result<Option<Bytes>, ErrorKind> {
        self.get(name).await.map_err(|error| error.kind())
    }

    pub async fn remove_block(&self, name: &str) -> Result<u64, ErrorKind> {
        self.remove(Selector::Block(key(name))).await.map_err(|error| error.kind())
    }

    pub async fn ask<M: Method>(&self, request: M) -> Result<M::Answer> {
        Endpoint::local(Arc::clone(&self.0)).ask(&request).await
    }

    pub async fn remove(&self, selector: Selector) -> Result<u64> {
        self.ask(Remove::of(&selector)).await
    }

    pub fn holds(&self, name: &str) -> bool {
        self.0.node().holds((&key(name)).into())
    }
}

pub struct Machine {
    pub address: String,
    pub fs: SimFs,
    pub clock: Arc<SimClock>,
    pub membership: Membership,
    pub more_directories: Vec<&'static str>,
    process: Option<(Host, Arc<()>)>,
}

pub struct Cluster {
    pub net: SimNet,
    pub timing: Timing,
    pub machines: BTreeMap<char, Machine>,
    pub master_fs: SimFs,
    pub master_clock: Arc<SimClock>,
    pub external: Option<ExternalStore>,
    master: Option<RunningMaster>,
}

fn settings(fs: &SimFs, clock: &Arc<SimClock>) -> Settings {
    let file_system = Arc::new(fs.clone());
    Settings {
        memory: Some(MEMORY as u64),
        disk: Some(64 << 20),
        file_system,
        time_source: clock.clone(),
        ..Settings::new(DIRECTORY)
    }
}

impl Cluster {
    /// Starts a worker for each letter, each on a host of its own.
    pub async fn start(workers: &str) -> Self {
        Self::start_with_store(workers, None).await
    }

    pub async fn start_with_store(workers: &str, external: Option<ExternalStore>) -> Self {
        let timing = Timing { worker_timeout: TIMEOUT, forget_after: 1000 * TIMEOUT };
        let (net, machines, master_fs) = Default::default();
        let mut cluster = Self {
            net,
            timing,
            machines,
            master_fs,
            master_clock: SimClock::new(Instant::now()),
            external,
            master: None,
        };
        cluster.start_master().await;
        for name in workers.chars() {
            cluster.add_default(name).await;
        }
        cluster
    }

    /// Starts a worker on a host of its own, with the cluster's external store.
    pub async fn add_default(&mut self, name: char) {
        let membership = Membership { external: self.external.clone(), ..Membership::default() };
        self.add(name, &format!("{name}:1"), membership).await.unwrap();
    }

    pub async fn start_master(&mut self) {
        self.try_start_master().await.unwrap();
    }

    pub async fn try_start_master(&mut self) -> Result<()> {
        self.master_fs.heal();
        let settings = settings(&self.master_fs, &self.master_clock);
        let master =
            RunningMaster::start(settings, self.external.clone(), true, self.timing).await?;
        self.net.listen(MASTER, Arc::clone(&master.service));
        self.master = Some(master);
        Ok(())
    }

    /// Kills the master, and takes from its disk all that it had not synced.
    pub async fn kill_master(&mut self) {
        self.kill_master_process().await;
        self.master_fs.cut_power(&mut fastrand::Rng::with_seed(0), 0.0);
    }

    /// Kills the master, and keeps its page cache.
    pub async fn kill_master_process(&mut self) {
        self.master_fs.kill();
        self.net.unplug(MASTER);
        self.master = None;
        sleep(Duration::from_millis(1)).await;
        self.master_fs.heal();
    }

    pub async fn restart_master(&mut self) {
        self.kill_master().await;
        self.start_master().await;
    }

    pub async fn add(&mut self, name: char, address: &str, membership: Membership) -> Result<()> {
        let machine = Machine {
            address: address.to_owned(),
            fs: SimFs::default(),
            clock: SimClock::new(self.master_clock.origin),
            membership,
            more_directories: Vec::new(),
            process: None,
        };
        self.machines.insert(name, machine);
        self.restart(name).await
    }

    /// Starts a worker that was killed, and waits until it has joined.
    pub async fn restart(&mut self, name: char) -> Result<()> {
        self.launch(name).joined(true).await
    }

    pub fn launch(&mut self, name: char) -> &Host {
        let (Machine { address, fs, clock, membership, more_directories, process }, life) =
            (self.machines.get_mut(&name).unwrap(), Arc::new(()));
        fs.heal();
        let mut settings =
            Settings { name: Some(name.to_ascii_uppercase().into()), ..settings(fs, clock) };
        settings.directories.extend(more_directories.iter().map(Into::into));
        let node = Node::open(settings).unwrap();
        let (master, port) = (MasterAt::Address(MASTER.into()), self.net.port(address, &life));
        let host = Host::member(node, master, address.clone(), membership.clone(), port).unwrap();
        self.net.listen(address, Arc::clone(&host.worker));
        &process.insert((host, life)).0
    }

    /// Kills a worker, and takes from its disk all that it had not synced.
    pub async fn kill(&mut self, name: char) {
        self.kill_process(name).await;
        self.machines[&name].fs.cut_power(&mut fastrand::Rng::with_seed(0), 0.0);
    }

    /// Kills a worker, and keeps its page cache.
    pub async fn kill_process(&mut self, name: char) {
        let machine = self.machines.get_mut(&name).unwrap();
        machine.fs.kill();
        machine.process = None;
        self.net.unplug(&machine.address);
        sleep(Duration::from_millis(1)).await;
        machine.fs.heal();
    }

    /// Stops a worker cleanly.
    pub async fn stop(&mut self, name: char) {
        self.machines[&name].process.as_ref().unwrap().0.close().await.unwrap();
        self.kill_process(name).await;
    }

    pub fn isolate(&self, address: &str) {
        self.net.0.lock().isolated.insert(address.to_owned());
    }

    /// Drops the packets from `source` to `destination`, and not those in the other direction.
    pub fn drop_packets(&self, source: &str, destination: &str) {
        self.net.0.lock().dropped.insert([source.to_owned(), destination.to_owned()]);
    }

    pub fn heal(&self) {
        self.net.clear_faults();
    }

    pub fn running(&self) -> impl Iterator<Item = (char, Via)> {
        let via = |(host, _): &(Host, _)| Via(Arc::clone(&host.worker));
        self.machines.iter().filter_map(move |(name, it)| Some((*name, via(it.process.as_ref()?))))
    }

    pub fn via(&self, name: char) -> Via {
        self.running().find(|(it, _)| *it == name).unwrap().1
    }

    /// The running workers that really have a copy.
    pub fn holders(&self, name: &str) -> String {
        self.running().filter(|(_, via)| via.holds(name)).map(|(worker, _)| worker).collect()
    }

    pub async fn ask_master<M: Method>(&self, request: M) -> Result<M::Answer> {
        Endpoint::local(Arc::clone(&self.master.as_ref().unwrap().service)).ask(&request).await
    }

    /// The workers that the master lists for a block, lost ones too.
    pub async fn listed(&self, name: &str) -> String {
        let stat = Stat { app: "default".into(), names: vec![name.into()], ..Stat::default() };
        let blocks = self.ask_master(stat).await.unwrap().blocks;
        let mut names = Vec::from_iter(
            blocks.into_iter().flat_map(|block| block.holders).map(|holder| holder.peer.name),
        );
        // A worker whose name has been taken is no longer one of the machines.
        names.retain(|name| !name.contains('~'));
        names.sort();
        names.concat()
    }

    /// Returns whether the master says that the block does not exist.
    pub async fn is_absent(&self, name: &str) -> bool {
        let stat = Stat { app: "default".into(), names: vec![name.into()], ..Stat::default() };
        self.ask_master(stat).await.is_ok_and(|listing| listing.blocks.is_empty())
    }

    pub async fn status(&self) -> ClusterStatus {
        self.ask_master(Status {}).await.unwrap().checked().unwrap()
    }

    /// Returns the reasons of the master's `lost` events for the block `name`.
    pub async fn list_loss_reasons(&self, name: &str) -> Vec<String> {
        let filter = IncidentFilter {
            kind: Some(IncidentKind::Lost),
            block: Some(key(name)),
            ..Default::default()
        };
        let mut request = Recall::from(&filter);
        request.relayed = true;
        let events = self.ask_master(request).await.unwrap();
        events.checked().into_iter().map(|event| event.reason).collect()
    }

    pub async fn drain(&self, worker: char) -> DrainProgress {
        self.ask_master(Drain { worker: worker.into(), cancel: false }).await.unwrap()
    }

    /// Flips a byte of the worker's largest file.
    pub fn damage(&self, worker: char, offset: u64) {
        let fs = &self.machines[&worker].fs;
        let (path, bytes) = fs.contents().into_iter().max_by_key(|(_, bytes)| bytes.len()).unwrap();
        fs.open(&path)
            .unwrap()
            .write_at(&[std::io::IoSlice::new(&[!bytes[offset as usize]])], offset)
            .unwrap();
    }

    /// The workers that `from` has dialled, in order.
    pub fn dialled_by(&self, from: char) -> String {
        let name = |address: &String| {
            self.machines.iter().find(|(_, it)| it.address == *address).map(|it| *it.0)
        };
        let dials = &self.net.0.lock().dials;
        dials
            .iter()
            .filter(|[dialler, _]| name(dialler) == Some(from))
            .filter_map(|[_, to]| name(to))
            .collect()
    }
}
