//! Drives the master's state: it has calls wait for it, keeps time, and stores the journal.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use blockyard_core::{ErrorKind, Event, Result};
use blockyard_store::{Clock, ExternalStore, Settings};
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

mod answers;
mod external;
mod journaling;

use self::external::OwnedStore;
use crate::journal::Journal;
use crate::{Quotas, State, Timing};

/// How long a call waits for a master that has just started. Its workers are usually back by then.
const START_WAIT: Duration = Duration::from_secs(2);
/// How long a removal waits for a live worker, beyond the time in which a silent one is lost.
const REMOVAL_WAIT: Duration = Duration::from_secs(120);
/// The pause between slices of background work, which leaves most of the time to calls.
const WORK_PAUSE: Duration = Duration::from_millis(2);
const STORE_RETRY: Duration = Duration::from_secs(1);
/// After this many index entries are freed, their heap pages are returned to the system.
const MIN_FREED_ENTRIES_FOR_TRIM: usize = 20_000;
/// How far a subscriber may fall behind.
const MAX_EVENTS: usize = 16_384;

/// What a master is set to do. A [`Timing`] converts into one without quotas.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// How long it waits for its workers.
    pub timing: Timing,
    /// How much apps may store.
    pub quotas: Quotas,
}

impl From<Timing> for Policy {
    fn from(timing: Timing) -> Self {
        Self { timing, quotas: Quotas::default() }
    }
}

/// The master as a [`Service`](blockyard_net::Service).
pub struct Master {
    state: Mutex<State>,
    journal: Arc<Journal>,
    /// The cluster time.
    clock: Arc<Clock>,
    external: Option<Arc<OwnedStore>>,
    timing: Timing,
    orders: Notify,
    progress: Notify,
    work: Notify,
    journal_work: Notify,
    events: broadcast::Sender<Event>,
}

/// A master with its background tasks. Dropping this stops it and lets go of its directory.
pub struct RunningMaster {
    /// The service, to put behind a listener.
    pub service: Arc<Master>,
    tasks: JoinSet<()>,
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}

impl RunningMaster {
    /// Replays the journal in the directory of `store`, and starts the background tasks. Unless
    /// `keeps_external_store`, the index gives up its objects if `external` is another store or none.
    pub async fn start(
        store: Settings,
        external: Option<ExternalStore>,
        keeps_external_store: bool,
        policy: impl Into<Policy>,
    ) -> Result<Self> {
        let Policy { timing, quotas } = policy.into();
        if !(Duration::from_millis(100)..=Duration::from_secs(86_400))
            .contains(&timing.worker_timeout)
        {
            return Err(
                ErrorKind::Invalid.because("the worker timeout must be from 100 ms to a day")
            );
        }
        let doing = format!("cannot run a master in {:?}", store.directories[0]);
        let url = external.as_ref().map(ExternalStore::url);
        let opened = Journal::open(store, |node| {
            let boot_id = node.get_storage_identity().boot_id;
            State::new(timing, node.id(), boot_id, node.clock().now(), url, now())
        });
        let (journal, mut state) = opened.await.map_err(|error| error.context(&doing))?;
        state.quotas = quotas;
        if external.is_none() && !keeps_external_store && state.get_required_store_id().is_some() {
            state.give_up_external_replicas();
        }
        let cluster = state.get_cluster_id();
        let service = Arc::new(Master {
            state: state.into(),
            clock: Arc::clone(journal.get_node().clock()),
            journal,
            external: external.map(|store| Arc::new(OwnedStore::new(store))),
            timing,
            orders: Notify::new(),
            progress: Notify::new(),
            work: Notify::new(),
            journal_work: Notify::new(),
            events: broadcast::Sender::new(MAX_EVENTS),
        });
        let mut master = Self { service: Arc::clone(&service), tasks: JoinSet::new() };
        if service.sync_journal().await.is_err() {
            service.take_snapshot().await.map_err(|error| error.context(&doing))?;
        }
        master.tasks.spawn(Arc::clone(&service).keep_time());
        master.tasks.spawn(Arc::clone(&service).keep_working());
        master.tasks.spawn(Arc::clone(&service).run_snapshot_loop());
        if let Some(external) = &service.external {
            master.tasks.spawn(
                Arc::clone(&service)
                    .run_ownership_loop(Arc::clone(external), !keeps_external_store),
            );
            master.tasks.spawn(Arc::clone(&service).run_listing_loop(Arc::clone(external)));
            for is_retry in [false, true] {
                master.tasks.spawn(
                    Arc::clone(&service).run_object_delete_loop(Arc::clone(external), is_retry),
                );
            }
            external.check_not_in_use(cluster).await?;
        }
        Ok(master)
    }

    /// Stops the master, and releases its external store for another cluster.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.release_external_store().await;
    }

    /// Releases the lease on the external store. The master must stop before its next renewal.
    pub async fn release_external_store(&self) {
        if let Some(external) = &self.service.external {
            external.release().await;
        }
    }
}

impl Drop for RunningMaster {
    fn drop(&mut self) {
        self.tasks.abort_all();
        self.service.journal.close(|| self.service.with(State::take_entries));
        if let Some((external, runtime)) =
            self.service.external.as_ref().zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(external.release());
        }
    }
}

impl Master {
    /// Calls the state, and then does what that asks for.
    fn with<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        if let Some(time) = state.effects.adjusted_time.take() {
            self.clock.set_time(time);
        }
        state.set_time(self.clock.now());
        let result = call(&mut state);
        let effects = std::mem::take(&mut state.effects);
        // Events are made until one finds no subscriber.
        let observed = effects
            .events
            .is_some_and(|it| it.into_iter().all(|event| self.events.send(event).is_ok()));
        state.effects.events = observed.then(Vec::new);
        state.effects.adjusted_time = effects.adjusted_time;
        drop(state);
        if effects.orders {
            self.orders.notify_waiters();
        }
        if effects.progress {
            self.progress.notify_waiters();
        }

        if effects.work {
            self.work.notify_one();
        }
        result
    }

    async fn until<T>(&self, change: &Notify, mut call: impl FnMut(&mut State) -> Poll<T>) -> T {
        loop {
            let changed = change.notified();
            if let Poll::Ready(result) = self.with(&mut call) {
                return result;
            }
            changed.await;
        }
    }

    /// Polls `call` until the master has recovered, for [`START_WAIT`] at most, and then for up to
    /// `wait_millis`. Returns `None` if the call is still waiting for a put or a delete.
    async fn wait_for_name<T>(
        &self,
        wait_millis: u64,
        mut call: impl FnMut(&mut State) -> Poll<Result<T>>,
    ) -> Result<Option<T>> {
        if let Poll::Ready(result) = self.with(&mut call) {
            return result.map(Some);
        }
        let mut response = Box::pin(self.until(&self.progress, call));
        if self.with(|state| state.not_ready()).is_some() {
            if let Ok(result) = timeout(START_WAIT, &mut response).await {
                return result.map(Some);
            }
            self.with(|state| state.not_ready()).map_or(Ok(()), Err)?;
        }
        if wait_millis == 0 {
            return Ok(None);
        }
        timeout(Duration::from_millis(wait_millis), response).await.ok().transpose()
    }

    /// Polls `call`, which is pending only until the master has recovered.
    async fn about_names<T>(&self, call: impl FnMut(&mut State) -> Poll<Result<T>>) -> Result<T> {
        let response = self.wait_for_name(START_WAIT.as_millis() as u64, call).await?;
        response.ok_or_else(|| {
            ErrorKind::Unavailable.because("the master is recovering its block index")
        })
    }

    async fn until_removed(self: &Arc<Self>, number: u64) -> Result<()> {
        let removed = |state: &mut State| match state.get_delete_error(number) {
            Some(error) => Poll::Ready(Err(error)),
            None if state.is_removed(number) => Poll::Ready(Ok(())),
            None => Poll::Pending,
        };
        let mut removed = pin!(self.until(&self.progress, removed));
        // The workers may store the delete before the journal is synced, which can be enough.
        let master = Arc::clone(self);
        let store = async move { master.write_journal().and(master.sync_journal().await) };
        let stored = tokio::select! {
            biased;
            result = &mut removed => return result,
            stored = async { tokio::spawn(store).await } => stored,
        };
        if let Ok(Err(error)) = stored {
            return timeout(START_WAIT, removed).await.map_err(|_| error)?;
        }
        let delete_timeout = self.timing.worker_timeout + REMOVAL_WAIT;
        let why = "the removal is recorded, but a worker has not applied it; if that worker is gone for good, forget it";
        timeout(delete_timeout, removed).await.map_err(|_| ErrorKind::Unavailable.because(why))?
    }

    async fn keep_time(self: Arc<Self>) {
        let mut saved_offset_millis = self.clock.get_offset_millis();
        let mut peak_entry_count = 0;
        loop {
            sleep(self.with(|state| state.tick_period())).await;
            let entry_count = self.with(|state| {
                state.tick(now());
                state.effects.work |= state.has_unsynced_entries();
                state.count_entries()
            });
            peak_entry_count = peak_entry_count.max(entry_count);
            if peak_entry_count - entry_count >= MIN_FREED_ENTRIES_FOR_TRIM.max(entry_count / 4) {
                peak_entry_count = entry_count;
                self.with(State::shrink_tables);
                blockyard_store::offload(blockyard_sys::machine::trim_heap).await;
            }
            if self.clock.get_offset_millis().abs_diff(saved_offset_millis) >= 1000 {
                saved_offset_millis = self.clock.get_offset_millis();
                let node = Arc::clone(self.journal.get_node());
                blockyard_store::offload(move || node.save_clock_offset()).await;
            }
        }
    }

    async fn keep_working(self: Arc<Self>) {
        let mut next_sync = Instant::now() + journaling::MAX_SYNC_DELAY;
        let mut next_error_log = Instant::now();
        loop {
            let result = self.flush_journal(&mut next_sync).await;
            if let Err(error) = &result
                && Instant::now() >= next_error_log
            {
                tracing::error!("{error}");
                next_error_log = Instant::now() + 10 * STORE_RETRY;
            }
            if !self.with(State::work) {
                // Only an append finds out that the journal can be written again.
                if result.is_err() || self.journal.get_space_error().is_some() {
                    sleep(STORE_RETRY / 10).await;
                } else {
                    self.work.notified().await;
                }
            }
            sleep(WORK_PAUSE).await;
        }
    }

    /// The workers, and the counts of blocks.
    pub fn status(&self) -> Result<blockyard_core::ClusterStatus> {
        self.with(|state| state.status()).checked()
    }
}
