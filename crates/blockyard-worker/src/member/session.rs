//! Staying registered. One loop takes the master's orders, and another reports.
//!
//! After each registration a worker first applies the removals that it has missed, and then reports all
//! that it holds, in batches. From then on it reports what changes.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use blockyard_core::{BlockKey, Error, ErrorKind, Result, Timestamp};
use blockyard_net::messages::{
    Change, DeregisterRequest, Key, Listen, Orders, Outcome, Register, Registered, Removal, Report,
    Reported, StorageIdentity, Usage,
};
use blockyard_net::{Endpoint, Link};
use blockyard_store::{ExternalStore, offload};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::{MasterAt, Member, Peers};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// How long a library waits for a master when it opens.
const JOIN_WAIT: Duration = Duration::from_secs(5);
/// How long changes gather before they are reported, unless someone waits for that.
const LINGER: Duration = Duration::from_millis(2);
/// How long a call waits for changes to be reported, before it makes do with an older picture.
const REPORT_WAIT: Duration = Duration::from_secs(1);
/// The room for changes in one report, and what one takes beside its names.
const REPORT_LEN: usize = 56 << 10;
const CHANGE_LEN: usize = 56;
/// How soon the master hears of gets, which change no block.
const USAGE_PERIOD: Duration = Duration::from_secs(1);
const MAX_FAILURE_LEN: usize = 250;
/// How long a stopping worker tries to deregister. Otherwise the master waits out its lease.
const DEREGISTER_TIMEOUT: Duration = Duration::from_secs(1);
/// The shortest time between two updates of the master's watermark in the directories.
const WATERMARK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) enum Standing {
    /// With the reason why the last attempt ended.
    Trying(Option<Error>),
    Registered,
    Joined,
    Expelled(Error),
}

impl Default for Standing {
    fn default() -> Self {
        Self::Trying(None)
    }
}

#[derive(Default)]
pub(super) struct Reports {
    hurry: Notify,
    started: AtomicU64,
    /// The master's last watermark, which the directories may not have yet.
    watermark: AtomicU64,
    /// The count of the last report that was answered, and the position of its last change.
    answered: watch::Sender<(u64, u64)>,
}

impl Reports {
    pub(super) fn hurry(&self) {
        self.hurry.notify_one();
    }
}

/// What the loop that takes orders passes to the one that reports.
#[derive(Default)]
struct Progress {
    applied: u64,
    stored_only: Option<u64>,
    /// The position at which every block has been reported, once that has begun.
    complete_at: Option<u64>,
    /// Each waits for the change that its task has made.
    outcomes: Vec<(u64, Outcome)>,
}

impl Member {
    pub(crate) async fn stay_registered(self: Arc<Self>) {
        let (mut pause, mut ever_joined) = (FIRST_RETRY, false);
        loop {
            let Err(error) = self.session().await;
            self.contact.send_replace(None);
            self.fence.close().await;
            self.node.changes().watch(false);
            let before = self.standing.borrow().clone();
            ever_joined |= matches!(before, Standing::Joined);
            let misconfigured =
                matches!(error.kind(), ErrorKind::Denied | ErrorKind::Invalid) && !ever_joined;
            if misconfigured || error.kind() == ErrorKind::Conflict {
                self.lease.end();
                self.standing.send_replace(Standing::Expelled(error));
                return;
            }
            if !matches!(&before, Standing::Trying(Some(last)) if *last == error) {
                tracing::warn!(
                    "worker {:?} has no master, and keeps trying: {}",
                    self.me.name,
                    error.message()
                );
            }
            pause =
                if let Standing::Joined = before { FIRST_RETRY } else { LAST_RETRY.min(2 * pause) };
            self.standing.send_replace(Standing::Trying(Some(error)));
            // At random, so that the workers of a restarted master do not all come at once.
            let beat = Some(self.lease.get_heartbeat_interval())
                .filter(|beat| !beat.is_zero())
                .unwrap_or(pause);
            sleep(pause.min(beat).mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    pub(crate) async fn joined(&self, patient: bool) -> Result<()> {
        let mut standing = self.standing.subscribe();
        loop {
            let trying = match &*standing.borrow_and_update() {
                Standing::Joined => return Ok(()),
                Standing::Expelled(error) => return Err(error.clone()),
                Standing::Trying(_) => true,
                Standing::Registered => false,
            };
            let moved_on = |now: &Standing| !matches!(now, Standing::Trying(_));
            if !trying {
                let _ = standing.changed().await;
            } else if timeout(JOIN_WAIT, standing.wait_for(moved_on)).await.is_err() && !patient {
                return Err(self.no_master());
            }
        }
    }

    pub(crate) async fn expelled(&self) -> Error {
        let mut standing = self.standing.subscribe();
        loop {
            if let Standing::Expelled(error) = &*standing.borrow_and_update() {
                return error.clone();
            }
            let _ = standing.changed().await;
        }
    }

    async fn connect_to_master(&self) -> Result<Endpoint> {
        Ok(match &self.master {
            MasterAt::Here(master) => Endpoint::local(Arc::clone(master)),
            MasterAt::Address(address) => {
                Link::connect(address, &*self.network, self.allocate.clone()).await?.into()
            }
        })
    }

    fn was_registered(&self) -> bool {
        !self.lease.get_heartbeat_timeout().is_zero()
    }

    /// Tells the master that this process has stopped serving. `flushed` says whether the node closed cleanly.
    pub(crate) async fn deregister(&self, flushed: bool) {
        let request =
            DeregisterRequest { worker: self.me.id, incarnation: self.me.incarnation, flushed };
        let call = async { self.connect_to_master().await?.ask(&request).await };
        if self.was_registered() {
            let _ = timeout(DEREGISTER_TIMEOUT, call).await;
        }
    }

    /// Records the master's last watermark in the directories, by which an outdated master is detected.
    pub(crate) async fn save_master_watermark(&self) {
        let watermark = self.reports.watermark.load(SeqCst);
        if watermark != 0 && watermark != self.node.get_master_watermark() {
            self.node.set_master_watermark(watermark).await;
        }
    }

    /// Sets the node's clock from `master_time`, which the master has read after `sent`.
    fn synchronize_clock(&self, master_time: u64, sent: Instant) {
        if master_time == 0 {
            return;
        }
        let clock = self.node.clock();
        let latest_time = master_time.saturating_add(sent.elapsed().as_millis() as u64);
        let own_time = clock.now().0;
        let is_plausible = (master_time..=latest_time).contains(&own_time);
        clock.set_time(Timestamp(if is_plausible { own_time } else { master_time }));
    }

    async fn session(self: &Arc<Self>) -> Result<!> {
        let master = self.connect_to_master().await?;
        self.save_master_watermark().await;
        let node = Arc::clone(&self.node);
        let highest_generation = offload(move || {
            let mut highest = None;
            node.for_each_shared(|_, generation| highest = highest.max(Some(generation)));
            highest
        });
        let (peer, cluster) = (self.me.clone(), self.node.cluster());
        let external = self.external.get().map(|store| store.url().to_owned());
        // It is leave to come back once, and not whenever the worker is forgotten again.
        let rejoin = self.settings.rejoin && !self.was_registered();
        let blockyard_store::StorageIdentity { boot_id, lock_id, run, previous_run, degraded } =
            self.node.get_storage_identity();
        let register = Register {
            peer,
            cluster,
            highest_generation: highest_generation.await,
            rejoin,
            external,
            storage: StorageIdentity { boot_id, lock_id, run, previous_run, degraded },
            master_watermark: self.node.get_master_watermark(),
            was_registered: self.was_registered(),
            time: self.node.clock().now().0,
        };
        let sent = Instant::now();
        let (registered, registration) = master.open(&register).await?;
        if let Some(url) = registered.external.as_ref().filter(|_| self.external.get().is_none()) {
            let _ = self.external.set(ExternalStore::open_url(url, false)?);
        }
        if cluster != Some(registered.cluster) {
            self.lease.revoke();
            self.reports.watermark.store(0, SeqCst);
            self.node.set_cluster(Some(registered.cluster)).await?;
        }
        self.synchronize_clock(registered.time, sent);
        self.lease.set_timeout(Duration::from_millis(registered.timeout_millis));
        self.peers
            .send_modify(|peers| *peers = Arc::new(Peers { epoch: 0, list: peers.list.clone() }));
        let registration = Arc::new(registration);
        self.standing.send_replace(Standing::Registered);
        let progress =
            Arc::new(Mutex::new(Progress { applied: registered.applied, ..Default::default() }));
        tokio::select! {
            biased;
            ended = self.take_orders(&registration, &registered, &progress) => ended,
            ended = self.keep_reporting(&registration, &progress) => ended,
            ended = self.keep_saving_watermark() => ended,
        }
    }

    async fn take_orders(
        self: &Arc<Self>,
        master: &Endpoint,
        registered: &Registered,
        progress: &Arc<Mutex<Progress>>,
    ) -> Result<!> {
        let (mut listen, mut tasks) =
            (Listen { applied: registered.applied, epoch: 0 }, JoinSet::new());
        loop {
            let Orders { removals, more, tasks: new_tasks, epoch, peers } =
                master.ask(&listen).await?;
            if std::mem::replace(&mut listen.epoch, epoch) != epoch {
                self.fence.set_draining(peers.iter().any(|it| it.id == self.me.id && it.draining));
                self.connections
                    .lock()
                    .retain(|address, _| peers.iter().any(|it| it.address == *address));
                self.peers.send_replace(Arc::new(Peers { epoch, list: peers }));
            }
            if let Some(last) = removals.last() {
                let (stored, progress) = (self.apply(&removals).await?, &mut *progress.lock());
                progress.stored_only =
                    progress.stored_only.or(Some(listen.applied)).filter(|_| !stored);
                (listen.applied, progress.applied) = (last.number, last.number);
            }
            if !more && progress.lock().complete_at.is_none() {
                let complete_at = self.queue_all_blocks().await;
                self.fence.open(registered.registration);
                progress.lock().complete_at = Some(complete_at);
            }
            while tasks.try_join_next().is_some() {}
            for task in new_tasks {
                let (member, progress, key) =
                    (Arc::clone(self), Arc::clone(progress), task.key.checked()?);
                tasks.spawn(async move {
                    let failure = member.carry_out(&key, &task).await.err().map(|error| {
                        let why = format!("worker {:?}: {}", member.me.name, error.message());
                        tracing::debug!("cannot repair or move {key}: {why}");
                        why[..why.floor_char_boundary(MAX_FAILURE_LEN)].to_owned()
                    });
                    let mut progress = progress.lock();
                    progress.outcomes.push((
                        member.node.changes().note([key]),
                        Outcome { task: task.number, failure },
                    ));
                });
            }
            self.reports.hurry();
        }
    }

    /// See [`Node::remove_shared`](blockyard_store::Node::remove_shared).
    async fn apply(&self, removals: &[Removal]) -> Result<bool> {
        let mut selected = Vec::with_capacity(removals.len());
        for Removal { number, selector, below } in removals {
            let selector = selector.checked()?;
            if *number > 0 {
                self.fence.keep_out(*number, &selector, *below).await;
            }
            selected.push((selector, *below));
        }
        self.node.remove_shared(&selected).await
    }

    async fn queue_all_blocks(&self) -> u64 {
        let node = Arc::clone(&self.node);
        node.changes().watch(true);
        offload(move || {
            let mut keys = Vec::new();
            node.for_each_shared(|key, _| keys.push(key.clone()));
            node.changes().note(keys)
        })
        .await
    }

    async fn keep_saving_watermark(&self) -> ! {
        let mut responses = self.reports.answered.subscribe();
        loop {
            let _ = responses.changed().await;
            self.save_master_watermark().await;
            sleep(WATERMARK_INTERVAL).await;
        }
    }

    /// Applies the master's `response` to `report`, which was sent at `sent`.
    async fn apply_response(
        &self,
        report: &Report,
        response: &Reported,
        sent: Instant,
    ) -> Result<()> {
        self.synchronize_clock(response.time, sent);
        if response.watermark != 0 {
            self.reports.watermark.store(response.watermark, SeqCst);
        }
        if !response.discards.is_empty() {
            self.apply(&response.discards).await?;
        }
        let uncommitted =
            response.uncommitted.iter().map(Key::checked).collect::<Result<Vec<_>>>()?;
        let reported_position = if report.complete { report.through } else { 0 };
        self.uncommitted.apply_response(&uncommitted, reported_position, self.node.changes());
        if let Some(terms) = response.lease {
            self.lease.renew(sent, terms, report.complete);
        }
        Ok(())
    }

    async fn keep_reporting(
        &self,
        master: &Arc<Endpoint>,
        progress: &Mutex<Progress>,
    ) -> Result<!> {
        let changes = self.node.changes();
        loop {
            let (count, sent) = (self.reports.started.fetch_add(1, SeqCst) + 1, Instant::now());
            let (report, full) = self.next_report(progress)?;
            let mut answer = pin!(master.ask(&report));
            let reported = match timeout(self.lease.get_heartbeat_timeout(), &mut answer).await {
                Ok(reported) => reported?,
                Err(_overdue) => (self.contact.send_replace(None), answer.await?).1,
            };
            self.apply_response(&report, &reported, sent).await?;
            self.contact.send_if_modified(|contact| contact.replace(Arc::clone(master)).is_none());

            self.reports.answered.send_replace((count, report.through));
            if report.complete && reported.lease.is_some() {
                self.standing.send_if_modified(|it| {
                    !matches!(std::mem::replace(it, Standing::Joined), Standing::Joined)
                });
            }
            tokio::select! {
                biased;
                () = yield_now(), if full => {}
                () = self.reports.hurry.notified() => {}
                () = async { (changes.wait().await, sleep(LINGER).await).1 } => {}
                () = sleep(self.lease.get_heartbeat_interval().saturating_sub(sent.elapsed())) => {}
                () = self.until_usage_is_not(report.usage.clone().into()) => {}
            }
        }
    }

    async fn until_usage_is_not(&self, reported: blockyard_core::Usage) {
        sleep(USAGE_PERIOD).await;
        while self.node.usage() == Ok(reported) {
            sleep(USAGE_PERIOD).await;
        }
    }

    /// Returns the next report, and whether it is full.
    fn next_report(&self, progress: &Mutex<Progress>) -> Result<(Report, bool)> {
        let Progress { applied, stored_only, complete_at, .. } = *progress.lock();
        let (shut, usage) = (self.fence.is_shut(), self.node.usage()?);
        let mut room = Some(if complete_at.is_some() { REPORT_LEN } else { 0 });
        let (mut keys, through) = self.node.changes().take(|BlockKey { app, id }| {
            room = room
                .and_then(|it| it.checked_sub(app.as_str().len() + id.as_str().len() + CHANGE_LEN));
            room.is_some()
        });
        keys.sort_unstable();
        keys.dedup();
        let changes = keys.iter().map(|key| {
            let copy =
                self.node.stat(key.into())?.filter(|copy| !copy.private).as_ref().map(Into::into);
            Ok(Change { key: key.into(), copy })
        });
        let changes = changes.collect::<Result<_>>()?;
        let outcomes = progress
            .lock()
            .outcomes
            .extract_if(.., |(at, _)| *at <= through)
            .map(|it| it.1)
            .collect();
        let complete = complete_at.is_some_and(|at| at <= through);
        let drained = shut && usage.blocks == usage.private_blocks;
        let usage = Usage::new(usage, self.node.activity().uptime());
        let report =
            Report { changes, through, complete, applied, outcomes, usage, drained, stored_only };
        Ok((report, complete_at.is_some() && room.is_none()))
    }

    /// Waits a little for the master to hear of the changes so far, and of the `usage` too if asked.
    pub(crate) async fn report_changes(&self, usage: bool) {
        let position = self.node.changes().note([]);
        let count = if usage { self.reports.started.load(SeqCst) + 1 } else { 0 };
        let heard = |&(counted, through): &(u64, u64)| counted >= count && through >= position;
        let mut answered = self.reports.answered.subscribe();
        if !heard(&answered.borrow()) && self.in_contact() && self.lease.covers_any() {
            self.reports.hurry();
            let _ = timeout(REPORT_WAIT, answered.wait_for(heard)).await;
        }
    }
}
