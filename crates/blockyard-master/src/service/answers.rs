//! The master's answer to each kind of request.

use std::sync::Arc;
use std::task::Poll;

use blockyard_core::{BlockKey, ErrorKind, Event, Result};
use blockyard_net::messages::{
    AppLifetime, AppQuota, Audit, Audited, BlockStatus, Claim, Claimed as ClaimResponse, Commit,
    DeregisterRequest, Drain, EXTERNAL_HOLDER, Events, Forget, Greeting, Hello, List, Listen,
    Listing, LocateMaps, MASTER_KINDS, NextEvents, OpenShuffle, Recall, RefreshTokenRequest,
    Register, Remove, Report, Search, Stat, Status, Subscribe, Tally,
};
use blockyard_net::{Method, Reply, Request, Service};
use blockyard_sys::Extent;
use tokio::sync::broadcast;
use tokio::time::timeout;

use super::{Master, START_WAIT, now};
use crate::Registration;

const MAX_NAMED_WORKERS: usize = 16;

/// Ends a registration's connection when the connection does.
struct Connected(Arc<Master>, Registration);

impl Drop for Connected {
    fn drop(&mut self) {
        self.0.with(|state| state.disconnect(self.1, now()));
        self.0.external.iter().for_each(|external| external.forget_registration(self.1.number));
    }
}

/// Abandons a claim that its holder has let go of without a commit.
struct Claimed(Arc<Master>, BlockKey, u64);

impl Drop for Claimed {
    fn drop(&mut self) {
        self.0.with(|state| state.abandon(&self.1, self.2));
    }
}

type Subscription = tokio::sync::Mutex<broadcast::Receiver<Event>>;

impl Master {
    async fn answer_worker(self: Arc<Self>, request: Request) -> Result<Reply> {
        let registration = || request.target::<Connected>().map(|connected| connected.1);
        match request.kind {
            Claim::KIND => {
                let claim: Claim = request.decode()?;
                let (by, key) = (registration()?, claim.key.checked()?);
                let response = self
                    .wait_for_name(claim.wait_millis, |state| state.claim(by, &key, &claim))
                    .await?;
                let Some(response) = response else {
                    return Ok(
                        Reply::new(&ClaimResponse { busy: true, ..Default::default() }).holding(())
                    );
                };
                // The sync of the write intent overlaps the sync of the block's data.
                if claim.synced && response.existing.is_none() {
                    let master = Arc::clone(&self);
                    tokio::spawn(async move { master.sync_journal().await });
                }
                Ok(Reply::new(&response).holding(Claimed(self, key, response.number)))
            }
            Commit::KIND => {
                let (Claimed(_, key, number), commit) = (request.target()?, request.decode()?);
                self.commit(key, *number, commit).await.map(|()| Reply::default())
            }
            Report::KIND => {
                let (from, report) = (registration()?, request.decode()?);
                Ok(Reply::new(&self.with(|state| state.report(from, report, now()))?))
            }
            Listen::KIND => {
                let (to, listen) = (registration()?, request.decode()?);
                Ok(Reply::new(&self.until(&self.orders, |state| state.orders(to, &listen)).await?))
            }
            _ => Box::pin(self.answer_anyone(request)).await,
        }
    }

    async fn commit(
        self: &Arc<Self>,
        key: &BlockKey,
        number: u64,
        mut commit: Commit,
    ) -> Result<()> {
        let mut verification = Ok(());
        if let Some(upload) =
            commit.receipts.iter().find(|receipt| receipt.worker == EXTERNAL_HOLDER)
            && let Some(external) = &self.external
        {
            verification =
                Box::pin(external.verify_upload(key, upload.copy.generation, upload.registration))
                    .await;
        }
        if verification.is_err() {
            commit = Commit { receipts: Vec::new(), undo: true };
        }
        let (result, barrier) = self.with(|state| state.commit(key, number, &commit));
        verification?;
        if let Some(delete_number) = barrier.delete_number {
            Box::pin(self.until_removed(delete_number)).await?;
        }
        // The block is in the index, so the failure is not a definite one such as "no space".
        let to_unavailable =
            |error: blockyard_core::Error| ErrorKind::Unavailable.because(error.message());
        if barrier.needs_write {
            self.write_journal().map_err(to_unavailable)?;
        }
        if barrier.sync_index > 0 {
            Box::pin(self.sync_journal_to(barrier.sync_index)).await.map_err(to_unavailable)?;
        }
        result
    }

    /// Lets a client convert the expiry of `blocks` from the cluster time to the wall clock.
    fn set_clock_offset<'a>(&self, blocks: impl IntoIterator<Item = &'a mut BlockStatus>) {
        for block in blocks.into_iter().filter(|block| block.expiry != 0) {
            block.clock_offset_millis = self.clock.get_offset_millis();
        }
    }

    async fn answer_anyone(self: Arc<Self>, request: Request) -> Result<Reply> {
        match request.kind {
            Stat::KIND => {
                let stat: Stat = request.decode()?;
                let wait_millis = stat.wait_millis.unwrap_or(0);
                let listing = self.wait_for_name(wait_millis, |state| state.stat(&stat)).await?;
                let mut listing = listing.unwrap_or(Listing { busy: true, ..Listing::default() });
                if listing.busy && stat.wait_millis.is_none() {
                    listing = self.about_names(|state| state.stat(&stat)).await?;
                }
                self.set_clock_offset(&mut listing.blocks);
                Ok(Reply::new(&listing))
            }
            List::KIND => {
                let list = request.decode()?;
                let mut listing = self.about_names(|state| state.list(&list)).await?;
                self.set_clock_offset(&mut listing.blocks);
                Ok(Reply::new(&listing))
            }
            Status::KIND => Ok(Reply::new(&self.with(|state| state.status()))),
            Remove::KIND => {
                let Remove { selector, generation, call } = request.decode()?;
                let selector = selector.checked()?;
                let (number, count) = self
                    .until(&self.progress, |state| state.remove(&selector, generation, call))
                    .await?;
                self.until_removed(number).await.map(|()| Reply::new(&count))
            }
            OpenShuffle::KIND => {
                let open = request.decode()?;
                let registration = self.with(|state| state.open_shuffle(&open))?;
                self.sync_journal().await.map(|()| Reply::new(&registration))
            }
            AppLifetime::KIND => {
                let keep = request.decode()?;
                let millis = self.about_names(|state| state.keep_app(&keep, now())).await?;
                self.sync_journal().await.map(|()| Reply::new(&millis))
            }
            AppQuota::KIND => {
                let request = request.decode()?;
                let quota = self.about_names(|state| state.quota(&request)).await?;
                self.sync_journal().await.map(|()| Reply::new(&quota))
            }
            Search::KIND => {
                let search = request.decode()?;
                let mut matches = self.about_names(|state| state.search(&search)).await?;
                self.set_clock_offset(matches.blocks.iter_mut().map(|found| &mut found.block));
                Ok(Reply::new(&matches))
            }
            Tally::KIND => {
                let tally = request.decode()?;
                Ok(Reply::new(&self.about_names(|state| state.tally(&tally)).await?))
            }
            // A worker gathers these two, and a client that is refused here goes to one.
            Recall::KIND if request.decode::<Recall>()?.relayed || self.has_no_worker() => {
                let recall = request.decode()?;
                Ok(Reply::new(&self.with(|state| state.incidents(&recall))?))
            }
            Audit::KIND if self.has_no_worker() => Ok(Reply::new(&Audited::default())),
            LocateMaps::KIND => {
                let locate = request.decode()?;
                let ready = self.until(&self.progress, |state| match state.not_ready() {
                    Some(_) => Poll::Pending,
                    None => Poll::Ready(()),
                });
                // What a master knows without its last workers may be all that the reader needs.
                let _ = timeout(START_WAIT, ready).await;
                Ok(Reply::new(&self.with(|state| state.locate_maps(&locate))?))
            }
            Register::KIND => {
                let register = request.decode::<Register>()?;
                let peer = register.peer.clone();
                let colocated = request.client.is_none();
                let registered = self.with(|state| state.register(register, colocated, now()))?;
                tracing::info!("worker {:?} has joined from {}", peer.name, peer.address);
                let registration =
                    Registration { worker: peer.id, number: registered.registration };
                let connected = Connected(Arc::clone(&self), registration);
                self.sync_journal().await.map(|()| Reply::new(&registered).holding(connected))
            }
            Drain::KIND => {
                let drain = request.decode()?;
                let progress = self.with(|state| state.drain(&drain))?;
                self.sync_journal().await.map(|()| Reply::new(&progress))
            }
            Forget::KIND => {
                let Forget { worker } = request.decode()?;
                let delay =
                    self.until(&self.progress, |state| state.forget(&worker, now())).await?;
                tokio::time::sleep(delay).await;
                self.sync_journal().await.map(|()| Reply::default())
            }
            DeregisterRequest::KIND => {
                let deregister = request.decode()?;
                self.with(|state| state.deregister(&deregister, now()));
                self.sync_journal().await.map(|()| Reply::default())
            }
            RefreshTokenRequest::KIND => {
                let RefreshTokenRequest { key, number } = request.decode()?;
                let key = key.checked()?;
                Ok(Reply::new(&self.with(|state| state.refresh_token(&key, number))?))
            }
            Hello::KIND => Ok(Reply::new(&self.greeting(&request.decode()?))),
            Subscribe::KIND => {
                let receiver = self.events.subscribe();
                self.with(|state| state.effects.events = Some(Vec::new()));
                Ok(Reply::default().holding(Subscription::new(receiver)))
            }
            NextEvents::KIND => Ok(Reply::new(&next_events(request.target()?).await)),
            _ if let Err(error) = self.with(|state| state.check_directory()) => Err(error),
            _ => Err(ErrorKind::Unavailable.because(
                "this is a master, and no worker is in service; start one with `blockyard worker`",
            )),
        }
    }

    fn has_no_worker(&self) -> bool {
        self.with(|state| state.peers()).iter().all(|peer| !peer.takes_copies())
    }

    /// Whether a request is for the master, where it shares a port with a worker.
    pub fn is_meant_by(request: &Request) -> bool {
        MASTER_KINDS.contains(&request.kind)
            || request.addresses::<Connected>()
            || request.addresses::<Subscription>()
    }

    /// What the master says of itself.
    pub fn greeting(&self, hello: &Hello) -> Greeting {
        let mut peers = if hello.others { self.with(|state| state.peers()) } else { Vec::new() };
        peers.retain(|peer| peer.ready);
        fastrand::shuffle(&mut peers);
        peers.sort_by_key(|peer| peer.draining);
        let others = peers.into_iter().take(MAX_NAMED_WORKERS).map(|peer| peer.address).collect();
        Greeting { is_master: true, others, ..Greeting::default() }
    }
}

async fn next_events(subscription: &Subscription) -> Events {
    let mut receiver = subscription.lock().await;
    let mut events = vec![receiver.recv().await.unwrap_or(Event::Missed).into()];
    while events.len() < 1024 && !receiver.is_empty() {
        events.push(receiver.try_recv().unwrap_or(Event::Missed).into());
    }
    Events { events }
}

impl Service for Master {
    /// A put that comes here by mistake is received, so that it can be told why it fails.
    fn buffer(&self, len: u64) -> Result<Extent> {
        self.journal.get_node().buffer(len)
    }

    fn call(self: Arc<Self>, request: Request) -> impl Future<Output = Result<Reply>> + Send {
        self.answer_worker(request)
    }
}
