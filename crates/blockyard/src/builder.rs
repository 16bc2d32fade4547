//! The settings of an embedded manager.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{App, ErrorKind, Result, display_size};
use blockyard_master::{Policy, Quotas, Timing};
use blockyard_net::messages::Status;
use blockyard_net::{Access, Endpoint, Listener};
use blockyard_store::{ExternalStore, Node, Settings, holds_cluster_blocks, offload};
use blockyard_worker::{Host, Membership};

use crate::manager::Backend;
use crate::{BlockManager, blocking, master};

/// Where a manager that leads its cluster keeps the master's files, inside one of its directories.
const MASTER_DIRECTORY: &str = "master";
/// The index entry of every block counts against the memory budget, so a smaller one holds almost none.
const MIN_MEMORY_BUDGET: u64 = 64 << 10;

/// Opens an embedded manager. It comes from [`BlockManager::builder`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    store: Settings,
    role: Role,
    listen: String,
    access: Access,
    membership: Membership,
    quotas: Quotas,
    patient: bool,
}

#[derive(Clone)]
enum Role {
    Alone,
    Joins(String),
    Leads(Timing),
}

impl Builder {
    pub(crate) fn new(directory: PathBuf) -> Self {
        Self {
            store: Settings::new(directory),
            role: Role::Alone,
            listen: "127.0.0.1:0".to_owned(),
            access: Access::User,
            membership: Membership::default(),
            quotas: Quotas::default(),
            patient: false,
        }
    }

    /// Adds a data directory. Blocks go to each in turn.
    pub fn directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.store.directories.push(directory.into());
        self
    }

    /// The memory budget in bytes, for blocks and their bookkeeping. The default is a quarter of the
    /// machine's memory, or of its cgroup's. The minimum is 64 KiB.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.store.memory = Some(bytes);
        self
    }

    /// Returns `bytes` if [`Builder::open`] accepts it as a memory budget.
    pub fn check_memory_budget(bytes: u64) -> Result<u64> {
        if bytes >= MIN_MEMORY_BUDGET {
            return Ok(bytes);
        }
        Err(ErrorKind::Invalid.because(format!(
            "a memory budget of {bytes} bytes is below the minimum of {}; a size without a unit is in \
             bytes, so write it like {}MiB",
            display_size(MIN_MEMORY_BUDGET),
            if bytes == 0 { 64 } else { bytes }
        )))
    }

    /// The disk budget in bytes, for all directories together. The default is half of what is
    /// available.
    pub fn disk(mut self, bytes: u64) -> Self {
        self.store.disk = Some(bytes);
        self
    }

    /// The name in statuses. The default is made once, and kept in the directories.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.store.name = Some(name.into());
        self
    }

    /// How long a call waits for another's write or computation of the same block before it fails as
    /// unavailable. The default is two minutes.
    pub fn write_wait(mut self, wait: Duration) -> Self {
        self.store.write_wait = wait;
        self
    }

    /// The share of the memory budget, from 0 to 1, below which [working
    /// memory](BlockManager::working_memory) evicts no block. The default is a half.
    pub fn protected_share(mut self, share: f64) -> Self {
        self.store.protected_share = share;
        self
    }

    /// Lets this user's clients on this machine read and write blocks in the manager's memory, as the
    /// daemons do. New pages then fill more slowly, and a forked child must not use blocks that it inherits.
    pub fn share_memory(mut self) -> Self {
        self.store.shared_memory = true;
        self
    }

    /// The third tier: for `EXTERNAL` blocks, and for others when the disk budget is spent. All the
    /// members of a cluster must name the same one.
    pub fn external(mut self, store: ExternalStore) -> Self {
        self.membership.external = Some(store);
        self
    }

    /// Limits what the sizes of an app's blocks add up to, or with `None` those of each app that has no
    /// other quota. A master keeps quotas, so a manager that is in no cluster runs one of its own for
    /// them, which makes puts slower.
    pub fn quota(mut self, app: Option<App>, bytes: u64) -> Self {
        self.quotas.set(app, bytes);
        self
    }

    /// Makes the manager a worker in the cluster of the master at this address.
    pub fn join(self, master: impl Into<String>) -> Self {
        Self { role: Role::Joins(master.into()), ..self }
    }

    /// Makes the manager a worker with a master of its own, on the same port, which others can join.
    pub fn lead(self, timing: Timing) -> Self {
        Self { role: Role::Leads(timing), ..self }
    }

    /// Where a worker listens for peers and clients. The default is a free port on loopback.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// How the members and clients of the cluster know each other.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// What peers should dial. The default is the address that the worker listens on, or one of the
    /// machine's if that is a wildcard. Port 0 stands for the port that it listens on.
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.membership.advertise = Some(address.into());
        self
    }

    /// The worker's rack. Copies spread over racks, and gets prefer their own.
    pub fn rack(mut self, rack: impl Into<String>) -> Self {
        self.membership.rack = rack.into();
        self
    }

    /// Accepts directories as they are, although some of their blocks may have been removed since: those
    /// of a worker that was forgotten or is from another cluster, and those of a worker that is now opened
    /// alone. Without a master, it also gives up the blocks of a missing or outdated directory.
    pub fn rejoin(mut self, rejoin: bool) -> Self {
        (self.store.rejoin, self.membership.rejoin) = (rejoin, rejoin);
        self
    }

    /// The most bytes per second that the worker fetches for repairs and drains. The default is 256 MiB.
    pub fn repair_rate(mut self, bytes_per_second: u64) -> Self {
        self.membership.repair_rate = bytes_per_second;
        self
    }

    /// How many peers may fail before a put stops trying others. The default is 8.
    pub fn replication_failures(mut self, failures: usize) -> Self {
        self.membership.replication_failures = failures;
        self
    }

    /// Makes opening wait for the master for as long as that takes, and not for five seconds.
    pub fn wait_for_master(self) -> Self {
        Self { patient: true, ..self }
    }

    /// Locks the directories, creating them if need be, and finds the blocks in them. A worker then
    /// reports them to its master.
    pub async fn open(self) -> Result<BlockManager> {
        let Self { store, role, listen, access, membership, quotas, patient } = self;
        store.memory.map(Self::check_memory_budget).transpose()?;
        let masters = Vec::from_iter(store.directories.iter().map(|it| it.join(MASTER_DIRECTORY)));
        let own_master = masters.iter().find(|directory| directory.exists());
        let (journal, external) = (own_master.unwrap_or(&masters[0]), membership.external.clone());
        let node = || {
            let store = store.clone();
            offload(move || Node::open(store))
        };
        let (network, needs_master) = (Arc::new(access), external.is_some() || !quotas.is_empty());
        let host = match role {
            Role::Alone if !needs_master => {
                master::refuse_if_it_had_external(journal)?;
                let (mut opened, mut may_leave) = (node().await?, membership.rejoin);
                if opened.cluster().is_some() && own_master.is_some() && !may_leave {
                    let master = master::start_in(journal, None, Policy::default()).await?;
                    let host = Host::lead(opened, None, master, membership, network)?;
                    // Only the master knows of blocks that are missing here or are on other workers.
                    if !holds_all_blocks(&host).await? {
                        return Ok(BlockManager::new(Backend::Embedded(Arc::new(host))));
                    }
                    host.close().await?;
                    (opened, may_leave) = (node().await?, true);
                }
                let host = alone(opened, may_leave).await?;
                return Ok(BlockManager::new(Backend::Embedded(Arc::new(host))));
            }
            Role::Joins(_) if !quotas.is_empty() => {
                let why =
                    "a cluster's quotas are its master's; give them there, or use `set_quota`";
                return Err(ErrorKind::Invalid.because(why));
            }
            Role::Joins(master) => {
                let listener = Listener::bind(&listen, &network).await?;
                Host::join(node().await?, listener, &master, membership, network).await?
            }
            // Before anything is written, so that it costs nothing to start again with all directories.
            _ if own_master.is_none()
                && !membership.rejoin
                && store.directories.iter().any(|it| holds_cluster_blocks(it)) =>
            {
                return Err(ErrorKind::Conflict.because(format!(
                    "the master's directory {journal:?} is missing, and the blocks here belong to \
                     a cluster; restore or add the directory that has it, join that cluster, or \
                     take the blocks as they are with --rejoin",
                )));
            }
            Role::Alone | Role::Leads(_) => {
                let (timing, listener) = match role {
                    Role::Leads(timing) => (timing, Some(Listener::bind(&listen, &network).await?)),
                    _ => (Timing::default(), None),
                };
                let (node, policy) = (node().await?, Policy { timing, quotas });
                let master = master::start_in(journal, external, policy).await?;
                Host::lead(node, listener, master, membership, network)?
            }
        };
        host.joined(patient).await?;
        Ok(BlockManager::new(Backend::Embedded(Arc::new(host))))
    }

    /// As [`Builder::open`], for callers that have no runtime.
    pub fn open_blocking(self) -> Result<blocking::BlockManager> {
        blocking::BlockManager::embedded(self)
    }
}

/// Reconciles a worker with its own master, and returns whether it is the cluster's only worker, has
/// stored all deletes, and holds every block in the index.
async fn holds_all_blocks(host: &Host) -> Result<bool> {
    host.joined(false).await?;
    let status = Endpoint::local(Arc::clone(&host.worker)).ask(&Status {}).await?;
    let usage = host.worker.node().usage()?;
    Ok(status.workers.len() == 1
        && usage.failing_directories == 0
        && status.blocks <= usage.blocks - usage.private_blocks)
}

/// A worker's directory may lack removals that its master still keeps for it.
async fn alone(node: Arc<Node>, may_leave_cluster: bool) -> Result<Host> {
    if node.cluster().is_some() {
        if !may_leave_cluster {
            return Err(ErrorKind::Conflict.because(format!(
                "worker {:?} belongs to a cluster, which may have removed some of its blocks; join that \
                 cluster, or take the blocks as they are with `rejoin`",
                node.name()
            )));
        }
        node.set_cluster(None).await?;
    }
    Ok(Host::alone(node))
}
