//! Running a worker: its port, its tasks, and perhaps the master beside it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use blockyard_core::{ErrorKind, Result};
use blockyard_master::{Master, RunningMaster};
use blockyard_net::messages::{Greeting, Hello};
use blockyard_net::{Lender, Listener, Method, Network, Reply, Request, Server, Service};
use blockyard_store::{ExternalStore, Node, offload};
use blockyard_sys::Extent;
use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio::task::JoinSet;

use crate::Worker;
use crate::member::{MasterAt, Member};

/// How a worker takes part in a cluster.
#[derive(Clone)]
pub struct Membership {
    /// What peers should dial, if not the address that it listens on.
    pub advertise: Option<String>,
    /// Its rack, or nothing.
    pub rack: String,
    /// Whether to bring in the blocks of a worker that was forgotten, or is from another cluster.
    pub rejoin: bool,
    /// The most bytes per second that it fetches for repairs and drains.
    pub repair_rate: u64,
    /// How many peers may fail before a put stops trying others.
    pub replication_failures: usize,
    /// The cluster's external store. Without one, the worker opens the URL that its master names.
    pub external: Option<ExternalStore>,
}

impl Default for Membership {
    fn default() -> Self {
        Self {
            advertise: None,
            rack: String::new(),
            rejoin: false,
            repair_rate: 256 << 20,
            replication_failures: 8,
            external: None,
        }
    }
}

/// A worker at work. Dropping this stops it, and closes its node.
pub struct Host {
    /// The operations.
    pub worker: Arc<Worker>,
    running: Mutex<Running>,
}

#[derive(Default)]
struct Running {
    tasks: JoinSet<()>,
    server: Option<Server>,
    master: Option<RunningMaster>,
}

impl Host {
    /// A node by itself.
    pub fn alone(node: Arc<Node>) -> Self {
        Self::new(node, None)
    }

    fn new(node: Arc<Node>, member: Option<Arc<Member>>) -> Self {
        let mut running = Running::default();
        let expiring = Arc::clone(&node).keep_expiring();
        running.tasks.spawn(async { match expiring.await {} });
        if let Some(member) = &member {
            running.tasks.spawn(Arc::clone(member).stay_registered());
            running.tasks.spawn(Arc::clone(member).run_lease_extension_loop());
            running.tasks.spawn(Arc::clone(&member.digests).run(Arc::clone(&node)));
        }
        Self { worker: Worker::new(node, member), running: running.into() }
    }

    /// A member that others reach at `address`. Serving that is the caller's business.
    pub fn member(
        node: Arc<Node>,
        master: MasterAt,
        address: String,
        settings: Membership,
        network: Arc<dyn Network>,
    ) -> Result<Self> {
        let member = Member::new(Arc::clone(&node), master, address, settings, network)?;
        Ok(Self::new(node, Some(member)))
    }

    /// A member of the cluster whose master is at `master`.
    pub async fn join(
        node: Arc<Node>,
        listener: Listener,
        master: &str,
        settings: Membership,
        network: Arc<dyn Network>,
    ) -> Result<Self> {
        // A name that does not resolve yet is tried again with each attempt to register.
        let master_address = lookup_host(master).await.ok().and_then(|mut found| found.next());
        let address = advertised(listener.address(), &settings, master_address)?;
        let mut host =
            Self::member(node, MasterAt::Address(master.to_owned()), address, settings, network)?;
        host.running.get_mut().server = Some(listener.serve(Arc::clone(&host.worker)));
        Ok(host)
    }

    /// A member that shares its process with the master, and its port if it has one.
    pub fn lead(
        node: Arc<Node>,
        listener: Option<Listener>,
        master: RunningMaster,
        settings: Membership,
        network: Arc<dyn Network>,
    ) -> Result<Self> {
        let address = listener.as_ref().map(|it| advertised(it.address(), &settings, None));
        let (address, service) =
            (address.transpose()?.unwrap_or_default(), Arc::clone(&master.service));
        let mut host =
            Self::member(node, MasterAt::Here(Arc::clone(&service)), address, settings, network)?;
        let both = Arc::new(SharedPort { master: service, worker: Arc::clone(&host.worker) });
        let running = host.running.get_mut();
        (running.server, running.master) = (listener.map(|it| it.serve(both)), Some(master));
        Ok(host)
    }

    /// The address that it listens on.
    pub fn address(&self) -> Option<SocketAddr> {
        self.running.lock().server.as_ref().map(Server::address)
    }

    /// Waits until the master has heard of every block. Unless `patient`, it fails if the master
    /// cannot be reached for a while.
    pub async fn joined(&self, patient: bool) -> Result<()> {
        self.worker.in_cluster()?.joined(patient).await
    }

    /// Waits until the master refuses the worker for good, and says why.
    pub async fn expelled(&self) -> blockyard_core::Error {
        match &self.worker.member {
            Some(member) => member.expelled().await,
            None => std::future::pending().await,
        }
    }

    fn stop_serving(&self) -> Running {
        self.worker.member.iter().for_each(|member| member.lease.end());
        std::mem::take(&mut self.running.lock())
    }

    /// Stops, and says whether every block could be saved.
    pub async fn close(&self) -> Result<()> {
        let Running { mut tasks, server, master } = self.stop_serving();
        if let Some(server) = server {
            server.stop().await;
        }
        tasks.shutdown().await;
        if let Some(member) = &self.worker.member {
            member.save_master_watermark().await;
        }
        let node = Arc::clone(&self.worker.node);
        let result = offload(move || node.close()).await;
        if let Some(member) = &self.worker.member {
            member.deregister(result.is_ok()).await;
        }
        if let Some(master) = master {
            master.stop().await;
        }
        result
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        drop(self.stop_serving());
        if let Err(error) = self.worker.node.close() {
            tracing::error!("{error}");
        }
    }
}

/// What peers should dial. For a wildcard, that is this machine's address on the way to the master, or
/// else its first.
fn advertised(
    listening: SocketAddr,
    settings: &Membership,
    master: Option<SocketAddr>,
) -> Result<String> {
    let refuse = |why: String| Err(ErrorKind::Invalid.because(why));
    if let Some(given) = &settings.advertise {
        let parts =
            given.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
        let wildcard = given.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_unspecified());
        return match parts.filter(|(host, _)| !wildcard && !host.is_empty()) {
            Some((host, 0)) => Ok(format!("{host}:{}", listening.port())),
            Some(_) => Ok(given.clone()),
            None => refuse(format!(
                "cannot advertise {given:?}: peers need a HOST:PORT that they can dial"
            )),
        };
    }
    let ip = match (listening.ip(), master) {
        (ip, Some(master))
            if ip.is_loopback() && !master.ip().is_loopback() && !is_own(master.ip()) =>
        {
            return refuse(format!(
                "the master is on another machine, whose workers cannot reach {listening}; give --listen"
            ));
        }
        (ip, _) if !ip.is_unspecified() => ip,
        (any, master) => master
            .filter(|it| !it.ip().is_loopback())
            .and_then(|master| route_to(any, master))
            .unwrap_or_else(|| first_own(any)),
    };
    Ok(SocketAddr::new(ip.to_canonical(), listening.port()).to_string())
}

/// Connecting a UDP socket chooses a route, and sends nothing.
fn route_to(any: IpAddr, master: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(master).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
}

fn interfaces() -> impl Iterator<Item = if_addrs::Interface> {
    if_addrs::get_if_addrs().into_iter().flatten()
}

fn is_own(ip: IpAddr) -> bool {
    ip.is_unspecified() || interfaces().any(|interface| interface.ip() == ip)
}

fn first_own(any: IpAddr) -> IpAddr {
    let outward =
        interfaces().filter(|it| it.is_oper_up() && !it.is_loopback() && !it.is_link_local());
    let loopback =
        if any.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    outward
        .map(|interface| interface.ip())
        .find(|ip| ip.is_ipv4() == any.is_ipv4())
        .unwrap_or(loopback)
}

struct SharedPort {
    master: Arc<Master>,
    worker: Arc<Worker>,
}

impl Service for SharedPort {
    fn buffer(&self, len: u64) -> Result<Extent> {
        self.worker.buffer(len)
    }

    fn lender(&self) -> Option<&Arc<Lender>> {
        self.worker.lender()
    }

    async fn call(self: Arc<Self>, request: Request) -> Result<Reply> {
        if Master::is_meant_by(&request) {
            Box::pin(Arc::clone(&self.master).call(request)).await
        } else if request.kind == Hello::KIND {
            let greeting = Box::pin(self.worker.greeting(&request.decode()?)).await;
            Ok(Reply::new(&Greeting { is_master: true, ..greeting }))
        } else {
            Arc::clone(&self.worker).call(request).await
        }
    }
}
