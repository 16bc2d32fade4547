//! A worker's part in a cluster.

mod compare;
mod digests;
mod fence;
mod fetch;
mod incoming;
mod lease;
mod locate;
mod master_calls;
mod mirror;
mod overflow;
mod put;
mod replicas;
mod session;
mod tasks;
mod uncommitted;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use blockyard_core::{BlockKey, Error, ErrorKind, Result};
use blockyard_master::Master;
use blockyard_master::placement::distance;
use blockyard_net::messages::{Greeting, Hello, Peer, RankedWorker, Remove};
use blockyard_net::{Allocate, Answer, Endpoint, Method, Network};
use blockyard_store::{ExternalStore, KeyLocks, Node};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use self::digests::DigestQueue;
use self::fence::Fence;
use self::fetch::Flights;
pub(crate) use self::incoming::Incoming;
pub(crate) use self::lease::Lease;
use self::locate::LocationCache;
use self::master_calls::{CallClass, CallLimits, NameQueue};
pub(crate) use self::put::ClusterWriter;
use self::session::{Reports, Standing};
use self::uncommitted::UncommittedReplicas;
use crate::Membership;
use crate::connection::Connection;

/// How long a call waits for contact with the master, which is enough to register again.
const CONTACT_WAIT: Duration = Duration::from_secs(2);
/// How long a peer may be silent while there is another to turn to, and while there is none.
const SHORT_PATIENCE: Duration = Duration::from_millis(1500);
const LONG_PATIENCE: Duration = Duration::from_secs(10);
/// More than any distance.
const DOUBTFUL_RANK: u32 = 4;
const MAX_NAMED_PEERS: usize = 16;

/// Where a worker's master is.
pub enum MasterAt {
    /// In this process.
    Here(Arc<Master>),
    /// In another.
    Address(String),
}

/// The workers, as the master last listed them.
#[derive(Default)]
struct Peers {
    /// Zero until the present master has listed them.
    epoch: u64,
    list: Vec<Peer>,
}

pub(crate) struct Member {
    pub(crate) lease: Lease,
    pub(crate) me: Peer,
    pub(crate) uncommitted: UncommittedReplicas,
    pub(crate) digests: Arc<DigestQueue>,
    call_limits: CallLimits,
    /// The puts that wait for a write lock, and the lookups that wait for a put.
    lock_queue: NameQueue,
    lookup_queue: NameQueue,
    node: Arc<Node>,
    master: MasterAt,
    settings: Membership,
    network: Arc<dyn Network>,
    allocate: Allocate,
    runtime: Handle,
    /// The registration, while the master answers on it.
    contact: watch::Sender<Option<Arc<Endpoint>>>,
    standing: watch::Sender<Standing>,
    peers: watch::Sender<Arc<Peers>>,
    connections: Mutex<HashMap<String, Arc<Connection>>>,
    reports: Reports,
    fence: Fence,
    locations: Mutex<LocationCache>,
    flights: Flights,
    mirroring: KeyLocks,
    external: OnceLock<ExternalStore>,
    /// Held while blocks are moved to the external store to make room.
    overflowing: tokio::sync::Mutex<()>,
    /// The room on disk that writes in progress are about to take.
    disk_wanted: AtomicU64,
    /// The copies that this worker is about to delete as surplus.
    leaving: Mutex<HashSet<BlockKey>>,
    /// When the bytes fetched for repairs so far will have been paid for.
    repair_due: Mutex<Instant>,
}

impl Member {
    pub(crate) fn new(
        node: Arc<Node>,
        master: MasterAt,
        address: String,
        settings: Membership,
        network: Arc<dyn Network>,
    ) -> Result<Arc<Self>> {
        let (id, name, rack) = (node.id(), node.name().to_owned(), settings.rack.clone());
        let incarnation = u64::from_le_bytes(blockyard_net::random());
        let me = Peer { id, name, address, rack, incarnation, ..Peer::default() };
        me.check()?;
        if settings.repair_rate == 0 {
            return Err(ErrorKind::Invalid.because("the repair rate cannot be zero"));
        }
        Ok(Arc::new(Self {
            lease: Lease::new(),
            uncommitted: UncommittedReplicas::default(),
            digests: Arc::default(),
            call_limits: CallLimits::default(),
            lock_queue: NameQueue::default(),
            lookup_queue: NameQueue::default(),
            external: settings.external.clone().map_or_default(OnceLock::from),
            overflowing: Default::default(),
            disk_wanted: AtomicU64::new(0),
            me,
            allocate: crate::worker::buffers_of(&node),
            node,
            master,
            settings,
            network,
            runtime: Handle::current(),
            contact: Default::default(),
            standing: Default::default(),
            peers: Default::default(),
            connections: Mutex::default(),
            reports: Reports::default(),
            fence: Fence::default(),
            locations: Mutex::default(),
            flights: Flights::default(),
            mirroring: KeyLocks::default(),
            leaving: Mutex::default(),
            repair_due: Mutex::new(Instant::now()),
        }))
    }

    fn peers(&self) -> Arc<Peers> {
        Arc::clone(&self.peers.borrow())
    }

    fn connection(&self, peer: &Peer) -> Arc<Connection> {
        let mut connections = self.connections.lock();
        if let Some(connection) = connections.get(&peer.address) {
            return Arc::clone(connection);
        }
        let connection = Connection::new(&peer.address, &self.network, &self.allocate, false);
        connections.insert(peer.address.clone(), Arc::clone(&connection));
        connection
    }

    fn is_suspect(&self, peer: &Peer) -> bool {
        self.connections.lock().get(&peer.address).is_some_and(|connection| connection.is_suspect())
    }

    /// The order in which to ask workers for a copy: this one, the nearest, and those in doubt last.
    fn rank(&self, peer: &Peer) -> u32 {
        if peer.id == self.me.id {
            return 0;
        }
        let doubtful = !peer.ready || self.is_suspect(peer);
        1 + u32::from(distance(&self.me, peer)) + if doubtful { DOUBTFUL_RANK } else { 0 }
    }

    /// The ids of the other workers that are in service.
    pub(crate) fn other_workers(&self) -> Vec<u64> {
        let peers = self.peers();
        peers.list.iter().filter(|it| it.ready && it.id != self.me.id).map(|it| it.id).collect()
    }

    pub(crate) fn ranked_workers(&self) -> Vec<RankedWorker> {
        self.peers().list.iter().map(|it| RankedWorker { id: it.id, rank: self.rank(it) }).collect()
    }

    /// Makes a call to the worker with this id, and soon gives up on one that is silent.
    pub(crate) async fn ask_holder<M: Method>(
        &self,
        id: u64,
        request: &M,
    ) -> Result<Answer<M::Answer>> {
        let peers = self.peers();
        let unknown = || ErrorKind::Unavailable.because("the holder has left the cluster");
        let peer = peers.list.iter().find(|peer| peer.id == id).ok_or_else(unknown)?;
        let connection = self.connection(peer);
        let answer = connection.while_alive(Some(SHORT_PATIENCE), connection.call(request)).await;
        answer.flatten().map_err(|error| error.context(format_args!("worker {:?}", peer.name)))
    }

    pub(crate) fn in_contact(&self) -> bool {
        self.contact.borrow().is_some()
    }

    fn no_master(&self) -> Error {
        let why = match &*self.standing.borrow() {
            Standing::Trying(Some(error)) | Standing::Expelled(error) => error.message().to_owned(),
            _ => "it does not answer".to_owned(),
        };
        ErrorKind::Unavailable.because(format!("worker {:?} has no master: {why}", self.me.name))
    }

    async fn registration(&self) -> Result<Arc<Endpoint>> {
        if let Some(registration) = &*self.contact.borrow() {
            return Ok(Arc::clone(registration));
        }
        let mut contact = self.contact.subscribe();
        let made = Box::pin(timeout(CONTACT_WAIT, contact.wait_for(Option::is_some))).await;
        made.ok().and_then(|contact| contact.ok()?.clone()).ok_or_else(|| self.no_master())
    }

    /// Runs a call to the master, which may take any time, for as long as the master is heard from.
    async fn while_in_contact<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let lost = async {
            let mut contact = self.contact.subscribe();
            loop {
                drop(contact.wait_for(Option::is_none).await);
                if let Err(error) = Box::pin(self.registration()).await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            result = call => result,
            error = lost => Err(error),
        }
    }

    /// Makes a call to the master, and makes it again if that has just been restarted.
    async fn with_master<T, F: Future<Output = Result<T>>>(
        &self,
        class: CallClass,
        call: impl Fn(Arc<Endpoint>) -> F,
    ) -> Result<T> {
        let _permit = self.call_limits.acquire(class).await;
        let first = self.registration().await?;
        match self.while_in_contact(call(Arc::clone(&first))).await {
            Err(error) if first.is_broken() => {
                let mut contact = self.contact.subscribe();
                let renewed =
                    contact.wait_for(|it| it.as_ref().is_some_and(|it| !Arc::ptr_eq(it, &first)));
                Box::pin(timeout(CONTACT_WAIT, renewed)).await.map(drop).map_err(|_| error)?;
                Box::pin(self.while_in_contact(call(self.registration().await?))).await
            }
            result => result,
        }
    }

    pub(crate) async fn ask_master<M: Method>(&self, request: &M) -> Result<M::Answer> {
        let class = if M::KIND == Remove::KIND { CallClass::Delete } else { CallClass::Prompt };
        let request = &blockyard_net::Repeatable::new(request);
        self.with_master(class, |master| async move { master.ask(&*request.next()).await }).await
    }

    pub(crate) async fn open_at_master<M: Method>(
        &self,
        request: &M,
    ) -> Result<(M::Answer, Endpoint)> {
        self.with_master(CallClass::Prompt, |master| async move { master.open(request).await })
            .await
    }

    pub(crate) async fn greeting(&self, hello: &Hello) -> Greeting {
        let mut others = Vec::new();
        if hello.others {
            // A client that comes as the worker starts should not be sent elsewhere for that.
            self.lease.wait(Lease::covers_any).await;
            let peers = self.peers();
            let in_service = peers.list.iter().filter(|it| it.ready && it.id != self.me.id);
            others =
                fastrand::choose_multiple(in_service.map(|it| it.address.clone()), MAX_NAMED_PEERS);
            fastrand::shuffle(&mut others);
            if let MasterAt::Address(master) = &self.master {
                others.push(master.clone());
            }
        }
        let (serving, draining) = (self.lease.covers_any(), self.fence.is_draining());
        Greeting { is_master: false, serving, draining, others }
    }
}
