//! Listening, and giving each connection its thread.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use blockyard::BlockManager;
use blockyard_core::{Error, ErrorKind, Result};
use blockyard_net::Seat;
use parking_lot::Mutex;
use slab::Slab;
use tokio::net::TcpListener;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use crate::executors::Executors;
use crate::outputs::Outputs;
use crate::settings::Checked;
use crate::{Settings, session};

/// Each has a thread.
const MAX_CONNECTIONS: usize = 16_384;
/// How long a deleted file may keep its space, and a registration outlive its directories.
const SWEEP_PERIOD: Duration = Duration::from_secs(2);
/// How long a client that has not proved the secret may take up a thread.
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// What all connections share.
pub(crate) struct Service {
    pub(crate) settings: Checked,
    pub(crate) executors: Executors,
    pub(crate) outputs: Outputs,
    connections: Mutex<Slab<Arc<Connection>>>,
}

pub(crate) struct Connection {
    pub(crate) socket: Arc<TcpStream>,
    /// When it is ended, unless the client has been admitted.
    pub(crate) deadline: Mutex<Option<Instant>>,
    _seat: Seat,
}

impl Service {
    fn end_connections(&self, chosen: impl Fn(&Connection) -> bool) {
        for (_, connection) in self.connections.lock().iter().filter(|(_, it)| chosen(it)) {
            let _ = connection.socket.shutdown(Shutdown::Both);
        }
    }
}

/// A bound Spark port. Clients that connect wait until it serves.
pub struct SparkListener {
    socket: TcpListener,
    settings: Checked,
    state: std::path::PathBuf,
}

/// A Spark port with its connections. Dropping it ends them.
pub struct SparkServer {
    address: SocketAddr,
    service: Arc<Service>,
    _tasks: JoinSet<()>,
}

impl SparkListener {
    /// Checks the settings, and listens on `address`, whose port may be 0.
    pub async fn bind(address: &str, settings: &Settings) -> Result<Self> {
        let checked = settings.check()?;
        let risk = "read and remove Spark's files; give a --spark-secret-file";
        let risk = checked.isolates_users.then_some(risk);
        Ok(Self {
            socket: blockyard_net::bind(address, risk).await?,
            settings: checked,
            state: settings.state.clone(),
        })
    }

    /// Loads the registrations and serves, on the current runtime. `yard` is an embedded manager.
    pub fn serve(self, yard: BlockManager) -> Result<SparkServer> {
        let Self { socket, settings, state } = self;
        let (executors, outputs) =
            (Executors::load(state, settings.roots.clone())?, Outputs::new(yard));
        let service =
            Arc::new(Service { settings, executors, outputs, connections: Mutex::default() });
        let (address, mut tasks) = (socket.local_addr()?, JoinSet::new());
        tasks.spawn(accept(socket, Arc::clone(&service)));
        tasks.spawn(sweep(Arc::clone(&service)));
        Ok(SparkServer { address, service, _tasks: tasks })
    }
}

impl SparkServer {
    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for SparkServer {
    fn drop(&mut self) {
        self.service.end_connections(|_| true);
    }
}

async fn sweep(service: Arc<Service>) {
    loop {
        sleep(SWEEP_PERIOD).await;
        let (service, now) = (Arc::clone(&service), Instant::now());
        service.end_connections(|it| it.deadline.lock().is_some_and(|deadline| deadline < now));
        if !service.executors.is_empty() {
            let _ = spawn_blocking(move || service.executors.sweep()).await;
        }
    }
}

async fn accept(listener: TcpListener, service: Arc<Service>) {
    loop {
        let accepted = listener
            .accept()
            .await
            .and_then(|(socket, peer)| start(socket.into_std()?, peer, &service));
        if let Err(error) = accepted {
            tracing::warn!("cannot accept a connection from Spark: {error}");
            sleep(ACCEPT_RETRY).await;
        }
    }
}

/// Takes a connection off the list, however its thread ends.
struct Listed(Arc<Service>, usize);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.connections.lock().remove(self.1);
    }
}

fn start(socket: TcpStream, peer: SocketAddr, service: &Arc<Service>) -> io::Result<()> {
    let seat = Seat::take().ok_or_else(|| io::Error::other("half of the descriptors are taken"))?;
    let Checked { auth, timeout, .. } = &service.settings;
    let deadline = auth.is_some().then(|| Instant::now() + HANDSHAKE_TIME.min(*timeout)).into();
    let connection = Arc::new(Connection { socket: Arc::new(socket), deadline, _seat: seat });
    let listed =
        Listed(Arc::clone(service), service.connections.lock().insert(Arc::clone(&connection)));
    if service.connections.lock().len() > MAX_CONNECTIONS {
        return Err(io::Error::other(format!("there are {MAX_CONNECTIONS} already")));
    }
    let serve = move || log_end(peer, &session::serve(&connection, &listed.0));
    std::thread::Builder::new().name("spark".to_owned()).spawn(serve).map(drop)
}

fn log_end(peer: SocketAddr, cause: &Error) {
    match cause.kind() {
        ErrorKind::Other => tracing::debug!("Spark's connection from {peer} ended: {cause}"),
        _ => tracing::warn!("closed Spark's connection from {peer}: {cause}"),
    }
}
