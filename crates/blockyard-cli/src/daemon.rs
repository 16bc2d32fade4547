//! `blockyard serve`, `master` and `worker`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::available_parallelism;
use std::time::Duration;

use blockyard::{
    Access, App, BlockManager, Builder, DEFAULT_ADDRESS, Error, ErrorKind, ExternalStore, Policy,
    Result, Timing, display_size, parse_duration, parse_size,
};
use blockyard_spark::SparkListener;
use clap::builder::BoolishValueParser;
use clap::{Args, CommandFactory, value_parser};
use futures_util::FutureExt;
use futures_util::future::{join_all, select_all, try_join_all};

use crate::client::{SettingsFile, Trust};
use crate::logging::LogFlags;
use crate::settings::parse_path;
use crate::spark::SparkFlags;
use crate::web::{Subject, Web};
use crate::{settings, signals, words};

#[derive(Args)]
pub struct Serve {
    /// The address for clients and peers; port 0 picks a free one
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_LISTEN", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// How many workers share the budgets. The others get free ports, and directories inside --dir
    #[arg(long, value_name = "N", env = "BLOCKYARD_WORKERS", default_value_t = 1, value_parser = value_parser!(u64).range(1..=64))]
    workers: u64,
    #[command(flatten)]
    worker: WorkerFlags,
    #[command(flatten)]
    master: MasterFlags,
    #[command(flatten)]
    daemon: DaemonFlags,
    #[command(flatten)]
    spark: SparkFlags,
}

#[derive(Args)]
pub struct Master {
    /// The address for workers and clients; port 0 picks a free one
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_LISTEN", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// The directory of the journal: the cluster's identity, its workers and its block index
    #[arg(long, value_name = "PATH", env = "BLOCKYARD_DIR", value_parser = parse_path(), default_value = "./blockyard-master")]
    dir: PathBuf,
    #[command(flatten)]
    master: MasterFlags,
    #[command(flatten)]
    daemon: DaemonFlags,
}

#[derive(Args)]
pub struct Worker {
    /// The address of a `blockyard master` or `blockyard serve`
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_MASTER")]
    master: String,
    /// The address for clients and peers; port 0 picks a free one
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_LISTEN", default_value = "127.0.0.1:0")]
    listen: String,
    #[command(flatten)]
    worker: WorkerFlags,
    #[command(flatten)]
    daemon: DaemonFlags,
    #[command(flatten)]
    spark: SparkFlags,
}

#[derive(Args)]
struct WorkerFlags {
    /// A data directory; may be repeated
    #[arg(long, value_name = "PATH", env = "BLOCKYARD_DIR", value_parser = parse_path(), default_value = "./blockyard-data")]
    dir: Vec<PathBuf>,
    /// The memory budget, such as 512MiB, 2GB or 4g [default: a quarter of the machine's]
    #[arg(long, value_name = "SIZE", env = "BLOCKYARD_MEMORY", value_parser = parse_memory_budget)]
    memory: Option<u64>,
    /// The disk budget, for all directories together [default: half of what is available]
    #[arg(long, value_name = "SIZE", env = "BLOCKYARD_DISK", value_parser = parse_size)]
    disk: Option<u64>,
    /// The worker's name [default: made once, and kept in the directory]
    #[arg(long, env = "BLOCKYARD_NAME")]
    name: Option<String>,
    /// The worker's rack. Copies spread over racks
    #[arg(long, value_name = "NAME", env = "BLOCKYARD_RACK")]
    rack: Option<String>,
    /// What peers should dial [default: the listen address, or one of this machine's for a wildcard]
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_ADVERTISE")]
    advertise: Option<String>,
    /// The most that a worker fetches per second for repairs and drains [default: 256MiB]
    #[arg(long, value_name = "SIZE", env = "BLOCKYARD_REPAIR_RATE", value_parser = parse_size)]
    repair_rate: Option<u64>,
    /// Import the blocks of a forgotten or foreign worker as they are, or accept a master whose
    /// directory was lost
    #[arg(long, env = "BLOCKYARD_REJOIN", value_parser = BoolishValueParser::new())]
    rejoin: bool,
}

#[derive(Args)]
struct MasterFlags {
    /// The silence after which a worker is lost, and its blocks are repaired
    #[arg(long, value_name = "TIME", env = "BLOCKYARD_WORKER_TIMEOUT", default_value = "30s", value_parser = parse_duration)]
    worker_timeout: Duration,
    /// How long a lost worker may stay away before it is forgotten
    #[arg(long, value_name = "TIME", env = "BLOCKYARD_FORGET_AFTER", default_value = "7d", value_parser = parse_duration)]
    forget_after: Duration,
    /// The most that an app's blocks may add up to: APP=SIZE, or SIZE for each app that has no other;
    /// may be repeated [default: no limit]
    #[arg(long, value_name = "[APP=]SIZE", env = "BLOCKYARD_QUOTA", value_parser = parse_quota)]
    quota: Vec<(Option<App>, u64)>,
}

fn parse_memory_budget(text: &str) -> Result<u64> {
    parse_size(text).and_then(Builder::check_memory_budget)
}

fn parse_quota(text: &str) -> Result<(Option<App>, u64)> {
    match text.rsplit_once('=') {
        Some((app, size)) => Ok((Some(App::new(app.trim())?), parse_size(size)?)),
        None => Ok((None, parse_size(text)?)),
    }
}

#[derive(Args)]
struct DaemonFlags {
    #[command(flatten)]
    trust: Trust,
    /// An object store: file:///path, or s3://, gs:// or az://bucket/prefix [default: none; a worker's
    /// is its master's]
    #[arg(long, value_name = "URL", env = "BLOCKYARD_EXTERNAL")]
    external: Option<String>,
    /// Ask the cloud's metadata service for credentials, if the environment has none
    #[arg(long, env = "BLOCKYARD_EXTERNAL_METADATA", value_parser = BoolishValueParser::new(), requires = "external")]
    external_metadata: bool,
    /// How many threads serve connections [default: half of the cores]
    #[arg(long, value_name = "N", env = "BLOCKYARD_THREADS", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    #[command(flatten)]
    _file: SettingsFile,
    /// The address of the dashboard, /metrics and /healthz, or off [default: 127.0.0.1:7480, or a free
    /// port if that is taken; off for a worker]
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_HTTP", help_heading = "Monitoring")]
    http: Option<String>,
    #[command(flatten)]
    log: LogFlags,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        self.daemon.run(async |access, external| {
            self.check_no_worker_is_left_out()?;
            let [memory, disk] = self.budgets_of_each()?;
            let share = |builder: Builder| {
                disk.into_iter()
                    .fold(memory.into_iter().fold(builder, Builder::memory), Builder::disk)
            };
            let first = self
                .worker
                .builder(1, &access, &external)
                .listen(&self.listen)
                .lead(self.master.policy().timing);
            let first = self
                .master
                .quota
                .iter()
                .fold(first, |it, (app, limit)| it.quota(app.clone(), *limit));
            let first = self.worker.advertise.iter().fold(first, Builder::advertise);
            let spark = self.spark.bind(&self.worker.dir, self.daemon.trust.insecure).await?;
            work(spark, self.daemon.web(&access, true).await?, true, async {
                let first = share(first).open().await?;
                let listening = first.address().expect("a worker listens");
                let (beside, master) =
                    (SocketAddr::new(listening.ip(), 0).to_string(), dialable(listening));
                let other = |number| {
                    let builder = self
                        .worker
                        .builder(number, &access, &external)
                        .listen(&beside)
                        .join(master.to_string());
                    // The host that the first worker advertises, with the port that this one gets.
                    let host = self.worker.advertise.as_ref().and_then(|it| it.rsplit_once(':'));
                    share(
                        host.iter()
                            .fold(builder, |it, (host, _)| it.advertise(format!("{host}:0"))),
                    )
                    .open()
                };
                Ok([vec![first], try_join_all((2..=self.workers).map(other)).await?].concat())
            })
            .await
        })
    }

    /// Each worker's part of the memory and disk budgets, unless its own default will do.
    fn budgets_of_each(&self) -> Result<[Option<u64>; 2]> {
        let WorkerFlags { mut memory, mut disk, .. } = self.worker;
        if self.workers > 1 {
            memory = memory.or_else(blockyard_store::default_memory);
            disk = disk
                .map_or_else(|| blockyard_store::default_disk(&self.worker.dir), Ok)
                .map(Some)?;
        }
        let [memory, disk] = [memory, disk].map(|total| total.map(|total| total / self.workers));
        let memory = memory.map(Builder::check_memory_budget).transpose().map_err(|error| {
            error.context(format_args!("--memory is divided among {} workers", self.workers))
        })?;
        Ok([memory, disk])
    }

    /// Its blocks would seem lost, for no better reason than a forgotten flag.
    fn check_no_worker_is_left_out(&self) -> Result<()> {
        let directories =
            (self.workers + 1..=64).flat_map(|number| self.worker.directories(number));
        match directories.rev().find(|directory| directory.exists()) {
            None => Ok(()),
            Some(directory) => Err(ErrorKind::Invalid.because(format!(
                "{directory:?} is the directory of a worker that would not run; raise --workers, or \
                 drain that worker and delete its directory"
            ))),
        }
    }
}

impl Worker {
    pub fn run(self) -> Result<()> {
        self.daemon.run(async |access, external| {
            let builder =
                self.worker.builder(1, &access, &external).listen(&self.listen).join(&self.master);
            let builder = self.worker.advertise.iter().fold(builder, Builder::advertise);
            let builder = self.worker.memory.into_iter().fold(builder, Builder::memory);
            let builder = self.worker.disk.into_iter().fold(builder, Builder::disk);
            let spark = self.spark.bind(&self.worker.dir, self.daemon.trust.insecure).await?;
            let web = self.daemon.web(&access, false).await?;
            work(spark, web, false, async { Ok(vec![builder.open().await?]) }).await
        })
    }
}

impl Master {
    pub fn run(self) -> Result<()> {
        self.daemon.run(async |access, external| {
            let stop_requested = signals::stop_requested()?;
            let (mut web, policy) = (self.daemon.web(&access, true).await?, self.master.policy());
            let master =
                blockyard::Master::start(&self.dir, &self.listen, access.clone(), policy, external);
            let master = Arc::new(master.await?);
            if let Some(web) = &mut web {
                web.show(Subject::Master {
                    master: Arc::clone(&master),
                    access,
                    client: Default::default(),
                });
            }
            tracing::info!("listening on {}", master.address());
            stop_requested.await;
            tracing::info!("stopping");
            master.release_external_store().await;
            Ok(())
        })
    }
}

/// How this machine reaches a port of its own.
pub fn dialable(listening: SocketAddr) -> SocketAddr {
    match listening {
        _ if !listening.ip().is_unspecified() => listening,
        SocketAddr::V4(it) => (Ipv4Addr::LOCALHOST, it.port()).into(),
        SocketAddr::V6(it) => (Ipv6Addr::LOCALHOST, it.port()).into(),
    }
}

/// Starts workers, and runs them until a signal comes or the master refuses one. If it `leads`, the
/// first has the master.
async fn work(
    spark: Option<SparkListener>,
    mut web: Option<Web>,
    leads: bool,
    start: impl Future<Output = Result<Vec<BlockManager>>>,
) -> Result<()> {
    let mut stop_requested = std::pin::pin!(signals::stop_requested()?);
    let workers = tokio::select! {
        workers = start => workers?,
        () = &mut stop_requested => return Ok(()),
    };
    for (name, usage) in workers.iter().filter_map(BlockManager::own_usage) {
        let [memory, disk] = [usage.memory_limit, usage.disk_limit].map(display_size);
        let blocks = words::count(usage.blocks, "block");
        tracing::info!("worker {name:?} has {blocks}; memory {memory}, disk {disk}");
    }
    let spark = spark.map(|listener| listener.serve(workers[0].clone())).transpose()?;
    spark.iter().for_each(|server| tracing::info!("serving Spark on {}", server.address()));
    web.iter_mut().for_each(|web| web.show(Subject::Workers { workers: workers.clone(), leads }));
    tracing::info!("listening on {}", workers[0].address().expect("a worker listens"));

    let expelled: Option<Error> = tokio::select! {
        () = stop_requested => None,
        (error, ..) = select_all(workers.iter().map(|it| it.expelled().boxed())) => Some(error),
    };
    tracing::info!("stopping");
    drop((spark, web));
    // The first has the master, which the others would miss.
    let (first, others) = workers.split_first().expect("there is a worker");
    let closed = join_all(others.iter().cloned().map(BlockManager::close)).await;
    closed.into_iter().chain([first.clone().close().await]).chain(expelled.map(Err)).collect()
}

impl WorkerFlags {
    fn directories(&self, number: u64) -> Vec<PathBuf> {
        let own = |root: &PathBuf| {
            if number == 1 { root.clone() } else { root.join(format!("worker-{number}")) }
        };
        self.dir.iter().map(own).collect()
    }

    /// For the process's first worker, or a further one.
    fn builder(&self, number: u64, access: &Access, external: &Option<ExternalStore>) -> Builder {
        let directories = self.directories(number);
        let builder = directories[1..]
            .iter()
            .fold(BlockManager::builder(&directories[0]), Builder::directory);
        let name = self
            .name
            .as_ref()
            .map(|it| if number == 1 { it.clone() } else { format!("{it}-{number}") });
        let builder = name.into_iter().fold(builder, Builder::name);
        let builder = self.rack.iter().fold(builder, Builder::rack);
        let builder = self.repair_rate.into_iter().fold(builder, Builder::repair_rate);
        let builder = external.iter().cloned().fold(builder, Builder::external);
        builder.rejoin(self.rejoin).access(access.clone()).share_memory().wait_for_master()
    }
}

impl MasterFlags {
    fn policy(&self) -> Policy {
        let Self { worker_timeout, forget_after, .. } = *self;
        let mut policy = Policy::from(Timing { worker_timeout, forget_after });
        self.quota.iter().cloned().for_each(|(app, limit)| policy.quotas.set(app, limit));
        policy
    }
}

impl DaemonFlags {
    async fn web(&self, access: &Access, by_default: bool) -> Result<Option<Web>> {
        match self.http.as_deref() {
            None if !by_default => Ok(None),
            Some(address) if address.eq_ignore_ascii_case("off") => Ok(None),
            address => Web::start(address, access).await.map(Some),
        }
    }

    fn run(
        &self,
        daemon: impl AsyncFnOnce(Access, Option<ExternalStore>) -> Result<()>,
    ) -> Result<()> {
        self.log.start();
        for warning in settings::mistyped_variables(&crate::Command::command()) {
            tracing::warn!("{warning}");
        }
        blockyard_sys::machine::raise_descriptor_limit();
        let access = self.trust.access()?;
        let external = self
            .external
            .as_ref()
            .map(|url| ExternalStore::open_url(url, self.external_metadata))
            .transpose()?;
        if let Access::Insecure = access {
            tracing::warn!("everyone who can reach this daemon can read and remove its blocks");
        }
        // Clients usually share the machine, and with a thread on every core they lose a third.
        let half_the_cores = || available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        let threads = self.threads.map_or_else(half_the_cores, usize::from);
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(threads).enable_all().build()?.block_on(daemon(access, external))
    }
}
