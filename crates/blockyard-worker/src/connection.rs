//! Calls to one worker, over connections that are made again when they have ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use blockyard_core::{Error, ErrorKind, PIECE_LEN, Result};
use blockyard_net::messages::{FindDoor, Get, Greeting, Hello, OpenWriter, Put, Stored};
use blockyard_net::{Allocate, Answer, Borrower, Link, Loan, Method, Network, Repeatable};
use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep, timeout};

use crate::reader::{Opened, Wanted};
use crate::remote_writer::RemoteWriter;

/// How long a call goes unanswered before the worker is asked whether it is alive.
const PING_AFTER: Duration = Duration::from_millis(250);
/// How long a worker that has failed to answer is tried after others.
const SUSPECT_FOR: Duration = Duration::from_secs(10);

/// How long a worker may take to show that it is alive, or `None` to leave that to the link.
pub(crate) type Patience = Option<Duration>;

pub(crate) struct Connection {
    pub(crate) address: String,
    pub(crate) allocate: Allocate,
    network: Arc<dyn Network>,
    calls: Lane,
    /// Writers have their own link. Calls that wait for a writer can fill the other one.
    writers: Lane,
    /// So have pings, which must not queue behind work.
    pings: Lane,
    failed_at: parking_lot::Mutex<Option<Instant>>,
    /// A client looks for the worker on its own machine. Workers do not: they keep what they fetch.
    borrows: bool,
    borrower: parking_lot::Mutex<Option<Arc<Borrower>>>,
}

#[derive(Default)]
struct Lane {
    link: tokio::sync::Mutex<Option<Result<Link>>>,
    attempts: AtomicU64,
}

impl Connection {
    pub(crate) fn new(
        address: &str,
        network: &Arc<dyn Network>,
        allocate: &Allocate,
        borrows: bool,
    ) -> Arc<Self> {
        let (address, network, allocate) =
            (address.to_owned(), Arc::clone(network), Arc::clone(allocate));
        let ([calls, writers, pings], failed_at, borrower) = Default::default();
        Arc::new(Self {
            address,
            allocate,
            network,
            calls,
            writers,
            pings,
            failed_at,
            borrows,
            borrower,
        })
    }

    /// The link for everything but writers.
    pub(crate) async fn link(&self) -> Result<Link> {
        self.link_of(&self.calls).await
    }

    async fn link_of(&self, lane: &Lane) -> Result<Link> {
        let attempts = lane.attempts.load(Relaxed);
        let mut slot = lane.link.lock().await;
        match &*slot {
            // A link that is full of waiting calls stays open for them, and new calls get another.
            Some(Ok(link)) if link.accepts_calls() => return Ok(link.clone()),
            // Those who waited for a failed attempt do not each make another.
            Some(Err(error)) if lane.attempts.load(Relaxed) > attempts => return Err(error.clone()),
            _ => {}
        }
        let link = Box::pin(self.connect()).await;
        lane.attempts.fetch_add(1, Relaxed);
        *self.failed_at.lock() = link.is_err().then(Instant::now);
        slot.insert(link).clone()
    }

    async fn connect(&self) -> Result<Link> {
        if let Some(link) = self.connect_locally().await {
            return Ok(link);
        }
        let link = Link::connect(&self.address, &*self.network, self.allocate.clone()).await?;
        if self.borrows {
            // A restarted daemon has another door, and other memory.
            let door = link.call(&FindDoor {}, Bytes::new()).await.map(|answer| answer.message);
            let door = door.ok().filter(|door| !door.name.is_empty());
            let borrower = OptionFuture::from(door.map(Borrower::attach)).await;
            *self.borrower.lock() = borrower.and_then(Result::ok);
        }
        Ok(self.connect_locally().await.unwrap_or(link))
    }

    async fn connect_locally(&self) -> Option<Link> {
        let borrower = self.borrower.lock().clone()?;
        borrower.connect(&self.address, self.allocate.clone()).await.ok()
    }

    /// `None` unless the worker's memory is mapped here. Each attempt at a call needs its own, because
    /// one whose answer was lost may have borrowed too.
    pub(crate) async fn loan(&self) -> Option<Loan> {
        let borrower = self.borrower.lock().clone()?;
        borrower.loan().await
    }

    /// A link may have ended unnoticed, as when the worker was restarted, so a call that loses its
    /// link is made once more.
    async fn retrying<T, F: Future<Output = Result<T>>>(
        &self,
        lane: &Lane,
        attempt: impl Fn(Link) -> F,
    ) -> Result<T> {
        let link = self.link_of(lane).await?;
        match attempt(link.clone()).await {
            Err(_) if link.is_broken() => attempt(self.link_of(lane).await?).await,
            answer => answer,
        }
    }

    async fn call_on<M: Method>(
        &self,
        lane: &Lane,
        request: &M,
        payload: &Bytes,
    ) -> Result<Answer<M::Answer>> {
        let request = Repeatable::new(request);
        self.retrying(lane, |link| link.call(&*request.next(), payload.clone())).await
    }

    pub(crate) async fn call<M: Method>(&self, request: &M) -> Result<Answer<M::Answer>> {
        self.call_on(&self.calls, request, &Bytes::new()).await
    }

    /// Makes a call that never queues behind block transfers or waiting calls.
    pub(crate) async fn call_with_priority<M: Method>(&self, request: &M) -> Result<M::Answer> {
        Ok(self.call_on(&self.pings, request, &Bytes::new()).await?.message)
    }

    pub(crate) async fn ping(&self, patience: Duration) -> Option<Greeting> {
        let greeting = timeout(patience, self.call_with_priority(&Hello { others: false })).await;
        let greeting = greeting.ok().and_then(Result::ok);
        *self.failed_at.lock() = greeting.is_none().then(Instant::now);
        greeting
    }

    /// Whether the worker has lately failed to answer.
    pub(crate) fn is_suspect(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < SUSPECT_FOR)
    }

    /// Runs `work`, which may take any time, for as long as the worker is alive. The outer error says
    /// that it is not.
    pub(crate) async fn while_alive<T>(
        &self,
        patience: Patience,
        work: impl Future<Output = T>,
    ) -> Result<T> {
        let Some(patience) = patience else { return Ok(work.await) };
        let silence = async {
            sleep(PING_AFTER).await;
            while Box::pin(self.ping(patience)).await.is_some() {
                sleep(4 * PING_AFTER).await;
            }
        };
        tokio::select! {
            biased;
            result = work => Ok(result),
            () = silence => Err(self.silent()),
        }
    }

    fn silent(&self) -> Error {
        ErrorKind::Unavailable.because(format!("the worker at {:?} does not answer", self.address))
    }

    pub(crate) async fn put(&self, put: &Put, bytes: Bytes) -> Result<Stored> {
        if bytes.len() > PIECE_LEN {
            let mut put = put.clone();
            put.options.block_len.get_or_insert(bytes.len() as u64);
            return Box::pin(async { self.writer(&put).await?.finish(bytes).await }).await;
        }
        Ok(self.call_on(&self.calls, put, &bytes).await?.message)
    }

    pub(crate) async fn writer(&self, put: &Put) -> Result<RemoteWriter> {
        let len = put.options.block_len.unwrap_or(0);
        let attempt = |link: Link| async move {
            let loan = if len > PIECE_LEN as u64 { self.loan().await } else { None };
            let open = OpenWriter { put: put.clone(), loan: loan.as_ref().map(Loan::id) };
            RemoteWriter::new(link.call(&open, Bytes::new()).await?, loan, len)
        };
        self.retrying(&self.writers, attempt).await
    }

    pub(crate) async fn open(
        self: &Arc<Self>,
        wanted: &Wanted,
        patience: Patience,
    ) -> Result<Option<Opened>> {
        let attempt = |link: Link| async move {
            let loan = self.loan().await;
            let get = Get { loan: loan.as_ref().map(Loan::id), ..wanted.into() };
            let got = link.call(&get, Bytes::new()).await?;
            Opened::remote(got, loan, wanted.range.start, self, patience)
        };
        self.retrying(&self.calls, attempt).await
    }
}
