//! The operations of a worker, on one in another process. If that goes away, another takes its place.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{
    App, BlockId, BlockKey, Error, ErrorKind, PutOptions, PutResult, Result, Scope,
};
use blockyard_net::messages::{FetchRuns, Greeting, Hello, Put};
use blockyard_net::{Allocate, Answer, CallId, Method, Network, Repeatable};
use blockyard_store::Block;
use blockyard_sys::Extent;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::RwLock;

use crate::batch::open_many;
use crate::client_buffers::client_buffers;
use crate::connection::{Connection, Patience};
use crate::reader::{Failover, Opened};
use crate::shuffle::decode_runs;
use crate::writer::Destination;
use crate::{Reader, Run, Wanted, Writer};

/// How many gets of a batch may be under way.
const MAX_BATCH: usize = 512;
/// How long a worker may be silent while there is another to turn to.
const PATIENCE: Duration = Duration::from_secs(3);
/// How many workers one call may go through.
const MAX_ROUTES: usize = 4;

/// A client of a daemon, and of the cluster behind it.
pub struct Client {
    /// The addresses that the user gave.
    entries: Vec<String>,
    network: Arc<dyn Network>,
    allocate: Allocate,
    route: RwLock<Arc<Route>>,
    rerouting: tokio::sync::Mutex<()>,
}

/// The daemon that calls go to.
struct Route {
    connection: Arc<Connection>,
    others: Vec<String>,
    /// Whether the user named a master, and so left the choice of the worker to us.
    any_worker: bool,
}

impl Route {
    fn patience(&self) -> Patience {
        (!self.others.is_empty()).then_some(PATIENCE)
    }
}

fn suits(greeting: &Greeting, any_worker: bool) -> bool {
    greeting.serving && !(greeting.draining && any_worker)
}

/// Asks `addresses`, and then the daemons that those name, until it finds a worker in service. Failing
/// that, it settles for the first daemon that answered.
async fn find_route(
    mut addresses: Vec<String>,
    network: &Arc<dyn Network>,
    allocate: &Allocate,
    mut any_worker: bool,
) -> Result<Route> {
    let (mut found, mut next) = (None::<Result<Arc<Connection>>>, 0);
    while let Some(address) = addresses.get(next) {
        let connection = Connection::new(address, network, allocate, true);
        let patience = (addresses.len() > 1).then_some(PATIENCE);
        match connection
            .while_alive(patience, connection.call(&Hello { others: true }))
            .await
            .flatten()
        {
            Ok(Answer { message: greeting, .. }) => {
                any_worker |= greeting.is_master;
                let new = Vec::from_iter(
                    greeting.others.iter().filter(|it| !addresses.contains(it)).cloned(),
                );
                addresses.extend(new);
                if suits(&greeting, any_worker) {
                    found = Some(Ok(connection));
                    break;
                }
                found = found.filter(Result::is_ok).or(Some(Ok(connection)));
            }
            Err(error) => found = found.or(Some(Err(error))),
        }
        next += 1;
    }
    let connection = found.expect("there is an address")?;
    addresses.retain(|address| *address != connection.address);
    Ok(Route { connection, others: addresses, any_worker })
}

impl Client {
    /// Connects to a daemon. `address` may list several, separated by commas.
    pub async fn connect(address: &str, network: Arc<dyn Network>) -> Result<Arc<Self>> {
        let allocate = client_buffers()?;
        let entries = Vec::from_iter(address.split(',').map(|address| address.trim().to_owned()));
        let route =
            RwLock::new(Arc::new(find_route(entries.clone(), &network, &allocate, false).await?));
        Ok(Arc::new(Self { entries, network, allocate, route, rerouting: Default::default() }))
    }

    /// Makes a call, and makes it again through another worker if its own has gone away.
    async fn routed<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn(Arc<Route>) -> F,
    ) -> Result<T> {
        let (mut routes, mut patient) = (1, false);
        loop {
            let route = Arc::clone(&self.route.read());
            let patience = route.patience().filter(|_| !patient);
            let (error, gave_up) =
                match route.connection.while_alive(patience, call(Arc::clone(&route))).await {
                    Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => (error, false),
                    Ok(result) => return result,
                    Err(silence) => (silence, true),
                };
            if routes < MAX_ROUTES && Box::pin(self.reroute(&route)).await {
                routes += 1;
            } else if gave_up {
                patient = true;
            } else {
                return Err(error);
            }
        }
    }

    /// Replaces a route that has given "unavailable", if the fault is its own and there is a better.
    async fn reroute(&self, failed: &Arc<Route>) -> bool {
        let _turn = self.rerouting.lock().await;
        if !Arc::ptr_eq(failed, &self.route.read()) {
            return true;
        }
        let Route { connection, others, any_worker } = &**failed;
        let greeting = if connection.is_suspect() { None } else { connection.ping(PATIENCE).await };
        if greeting.as_ref().is_some_and(|greeting| suits(greeting, *any_worker)) {
            return false;
        }
        let mut addresses = [&self.entries[..], others].concat();
        if greeting.is_none() {
            addresses.retain(|address| *address != connection.address);
        }
        if addresses.is_empty() {
            return false;
        }
        match find_route(addresses, &self.network, &self.allocate, *any_worker).await {
            Ok(mut route) if route.connection.address != connection.address => {
                route.others.push(connection.address.clone());
                route.others.sort();
                route.others.dedup();
                *self.route.write() = Arc::new(route);
                true
            }
            _ => false,
        }
    }

    /// An aligned buffer with unspecified contents.
    pub fn buffer(&self, len: u64) -> Result<Extent> {
        (self.allocate)(len)
    }

    /// Makes a call that has no payload.
    pub async fn call<M: Method>(&self, request: &M) -> Result<Answer<M::Answer>> {
        let request = &Repeatable::new(request);
        self.routed(|route| async move { route.connection.call(&*request.next()).await }).await
    }

    /// See [`Worker::fetch_runs`](crate::Worker::fetch_runs).
    pub async fn fetch_runs(&self, request: &FetchRuns) -> Result<Vec<Result<Run>>> {
        decode_runs(self.call(request).await?)
    }

    /// Stores a block.
    pub async fn put(
        &self,
        key: &BlockKey,
        bytes: Bytes,
        options: &PutOptions,
    ) -> Result<PutResult> {
        let put = Put { call: Some(CallId::fresh()), ..Put::new(key, options) };
        let (put, bytes) = (&Repeatable::new(&put), &bytes);
        self.routed(|route| async move { route.connection.put(&put.next(), bytes.clone()).await })
            .await?
            .checked()
    }

    /// Starts a put in pieces. It fails if its worker goes away, because the pieces are not kept.
    pub async fn writer(&self, key: &BlockKey, options: &PutOptions) -> Result<Writer> {
        let put = &Put::new(key, options);
        let writer = self.routed(|route| async move { route.connection.writer(put).await }).await?;
        Ok(Writer(Destination::Remote(Box::new(writer)), None))
    }

    async fn open(&self, wanted: &Wanted) -> Result<Option<Opened>> {
        self.routed(|route| async move { route.connection.open(wanted, route.patience()).await })
            .await
    }

    fn resumable(self: &Arc<Self>, opened: Opened, wanted: impl FnOnce() -> Wanted) -> Reader {
        let generation = Some(opened.generation);
        opened.into_reader(&self.allocate, || {
            Some(Box::new(Resume(Arc::clone(self), Wanted { generation, ..wanted() })))
        })
    }

    /// Opens a block.
    pub async fn reader(self: &Arc<Self>, wanted: Wanted) -> Result<Option<Reader>> {
        Ok(self.open(&wanted).await?.map(|opened| self.resumable(opened, || wanted)))
    }

    /// Gets many blocks of one app.
    pub async fn get_many(
        self: &Arc<Self>,
        app: &App,
        names: &[BlockId],
        scope: Scope,
    ) -> Result<Vec<Option<Block>>> {
        let mut blocks = Vec::with_capacity(names.len());
        for names in names.chunks(MAX_BATCH) {
            let open = |route: Arc<Route>| async move {
                open_many(&route.connection, route.patience(), app, names, scope).await
            };
            for (id, opened) in names.iter().zip(self.routed(open).await?) {
                let key = || BlockKey { app: app.clone(), id: id.clone() };
                let wanted = || Wanted { scope, ..Wanted::new(key()) };
                blocks.push(match opened {
                    Some(opened) => Some(self.resumable(opened, wanted).rest().await?),
                    None => None,
                });
            }
        }
        Ok(blocks)
    }
}

struct Resume(Arc<Client>, Wanted);

impl Failover for Resume {
    fn reopen(&mut self, cause: Error) -> BoxFuture<'_, Result<Opened>> {
        Box::pin(async move {
            // For any other failure, the worker has tried every copy already.
            if cause.kind() != ErrorKind::Unavailable {
                return Err(cause);
            }
            self.0.open(&self.1).await?.ok_or(cause)
        })
    }
}
