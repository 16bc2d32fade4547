//! The master's calls to the external store: ownership, listing, deletes, and the check of uploads.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use blockyard_core::{BlockKey, Error, ErrorKind, Result};
use blockyard_store::{ExternalStore, ListedObject, ObjectId, StoreLease};
use foldhash::HashSet;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::{Master, START_WAIT, STORE_RETRY, now};

/// The delay of a listing that looks for orphans or retries unreadable objects.
/// It is a multiple of the last listing's duration, so that a large store is listed less often.
const RELISTING_DELAY_FACTOR: u32 = 20;
const MIN_RELISTING_DELAY: Duration = Duration::from_secs(5);
const MAX_RELISTING_DELAY: Duration = Duration::from_secs(3600);

/// Longer than the interval at which a live owner renews its lease.
const OWNER_CHECK_TIMEOUT: Duration = Duration::from_secs(7);

/// The external store, and this cluster's lease on it.
pub(super) struct OwnedStore {
    store: ExternalStore,
    /// The lease, or why the master does not hold it. `None` during the first attempt.
    lease: watch::Sender<Option<Result<Arc<StoreLease>>>>,
    /// The registrations whose workers have been shown to reach the same remote store.
    verified_registrations: Mutex<HashSet<u64>>,
}

impl OwnedStore {
    pub(super) fn new(store: ExternalStore) -> Self {
        Self { store, lease: watch::Sender::default(), verified_registrations: Mutex::default() }
    }

    /// Returns the lease, and waits for an acquisition that is in progress.
    async fn get_lease(&self) -> Result<Arc<StoreLease>> {
        let mut receiver = self.lease.subscribe();
        let lease = receiver.wait_for(Option::is_some).await.ok().and_then(|lease| lease.clone());
        let lease = lease.expect("the sender is alive, and the value is present")?;
        lease.ensure_valid().await.map(|()| lease)
    }

    /// Fails if another cluster renews its lease on the store within [`OWNER_CHECK_TIMEOUT`].
    pub(super) async fn check_not_in_use(&self, cluster: u64) -> Result<()> {
        if timeout(START_WAIT, self.store.is_owned_by_other(cluster)).await != Ok(Ok(true)) {
            return Ok(());
        }
        match timeout(OWNER_CHECK_TIMEOUT, self.store.wait_until_unowned(cluster)).await {
            Ok(Err(error)) if error.kind() == ErrorKind::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// Fails unless the object that a worker has uploaded is in the store that this cluster owns.
    pub(super) async fn verify_upload(
        &self,
        key: &BlockKey,
        generation: u64,
        registration: u64,
    ) -> Result<()> {
        let lease = self.get_lease().await.map_err(to_unavailable)?;
        // A mount can change at any time. A bucket cannot, and its requests are slow.
        if self.store.is_remote() && self.verified_registrations.lock().contains(&registration) {
            return Ok(());
        }
        lease.verify_object(ObjectId::new(key, generation)).await?;
        self.verified_registrations.lock().insert(registration);
        Ok(())
    }

    pub(super) fn forget_registration(&self, registration: u64) {
        self.verified_registrations.lock().remove(&registration);
    }

    /// Gives up the lease, so that another cluster need not wait for it.
    pub(super) fn release(&self) -> impl Future<Output = ()> + use<> {
        let stopped = ErrorKind::Unavailable.because("the master has stopped");
        let lease = self.lease.send_replace(Some(Err(stopped)));
        async {
            if let Some(Ok(lease)) = lease {
                let _ = timeout(START_WAIT, lease.release()).await;
            }
        }
    }
}

/// A conflict over the store is not a conflict of the caller's block.
fn to_unavailable(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Conflict => ErrorKind::Unavailable.because(error.message()),
        _ => error,
    }
}

impl Master {
    /// Acquires and renews the lease on the store. With `accepts_new_store`, the store's id may change.
    pub(super) async fn run_ownership_loop(
        self: Arc<Self>,
        external: Arc<OwnedStore>,
        mut accepts_new_store: bool,
    ) {
        let mut owned_store_id = None;
        loop {
            let (cluster, required_id) =
                self.with(|state| (state.get_cluster_id(), state.get_required_store_id()));
            let required_id = owned_store_id.or(required_id).filter(|_| !accepts_new_store);
            let acquisition = async {
                // A master on the wrong directory must not take the store from the right one.
                if required_id.is_none() {
                    external.store.wait_until_unowned(cluster).await?;
                    self.until(&self.progress, |state| state.poll_may_take_store()).await?;
                }
                let lease = Arc::new(external.store.acquire_lease(cluster, required_id).await?);
                self.with(|state| state.set_store_identity(lease.get_identity(), now()));
                self.sync_journal().await.map(|()| lease)
            };
            let error = match acquisition.await {
                Ok(lease) => {
                    accepts_new_store = false;
                    owned_store_id = Some(lease.get_identity().store_id);
                    external.lease.send_replace(Some(Ok(Arc::clone(&lease))));
                    lease.renew_until_lost().await
                }
                Err(error) => error,
            };
            self.with(|state| state.set_ownership_error(to_unavailable(error.clone()), now()));
            external.lease.send_replace(Some(Err(error)));
            sleep(STORE_RETRY).await;
        }
    }

    pub(super) async fn run_listing_loop(self: Arc<Self>, external: Arc<OwnedStore>) {
        let wait_until_needed = async |includes_relisting| {
            let poll = |state: &mut crate::State| {
                if state.needs_listing(includes_relisting) {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            };
            self.until(&self.progress, poll).await;
        };
        let mut relisting_delay = MIN_RELISTING_DELAY;
        loop {
            wait_until_needed(true).await;
            self.with(|state| state.begin_listing());
            // An interrupted upload may still be completing.
            let _ = timeout(relisting_delay, wait_until_needed(false)).await;
            let mut start = now();
            while let Err(error) = self.list_objects(&external).await {
                self.with(|state| state.set_listing_error(to_unavailable(error), now()));
                sleep(STORE_RETRY).await;
                start = now();
            }
            relisting_delay = (RELISTING_DELAY_FACTOR * (now() - start))
                .clamp(MIN_RELISTING_DELAY, MAX_RELISTING_DELAY);
        }
    }

    /// Deletes objects. Retries have their own loop, so that one bad object holds up no other.
    pub(super) async fn run_object_delete_loop(
        self: Arc<Self>,
        external: Arc<OwnedStore>,
        is_retry: bool,
    ) {
        loop {
            let poll = |state: &mut crate::State| {
                state.find_due_objects(is_retry, 0).map_or(Poll::Pending, Poll::Ready)
            };
            let mut due = Some(self.until(&self.progress, poll).await);
            if is_retry {
                sleep(STORE_RETRY).await;
            }
            while let Some((number, objects)) = due {
                let result =
                    async { external.get_lease().await?.delete_objects(&objects).await }.await;
                due = self.with(|state| {
                    state.finish_object_delete(number, result.map_err(to_unavailable));
                    state.find_due_objects(is_retry, number)
                });
            }
        }
    }

    async fn collect_indexed_objects(&self) -> HashSet<ObjectId> {
        let mut objects = HashSet::default();
        let mut last_key = None;
        while let Some(key) =
            self.with(|state| state.collect_indexed_objects(last_key.as_ref(), &mut objects))
        {
            last_key = Some(key);
            yield_now().await;
        }
        objects
    }

    /// Imports or deletes the objects that the index does not list.
    async fn list_objects(self: &Arc<Self>, external: &OwnedStore) -> Result<()> {
        let lease = external.get_lease().await?;
        let unseen_objects = Arc::new(Mutex::new(self.collect_indexed_objects().await));
        let mut orphans = Vec::new();
        let mut unreadable_objects = Vec::new();
        let unseen = Arc::clone(&unseen_objects);
        let mut objects = pin!(external.store.scan(move |object| !unseen.lock().remove(&object)));
        while let Some(object) = objects.try_next().await? {
            match object {
                ListedObject::Block(key, replica) => {
                    match self.with(|state| state.add_object(&key, (&replica).into())) {
                        Ok(true) => {}
                        Ok(false) => orphans.push((key, replica.generation)),
                        Err(error) if error.kind() == ErrorKind::Conflict => {
                            unreadable_objects.push((
                                ObjectId::new(&key, replica.generation),
                                to_unavailable(error),
                            ));
                        }
                        Err(error) => return Err(error),
                    }
                }
                ListedObject::Unreadable(object, error) => {
                    unreadable_objects.push((object, error));
                }
            }
        }
        // The listing counts only if it came from the store that this cluster owns.
        lease.renew().await?;
        let unseen_objects = std::mem::take(&mut *unseen_objects.lock());
        if !unseen_objects.is_empty() {
            // The others have been deleted during the listing.
            let missing_count =
                self.collect_indexed_objects().await.intersection(&unseen_objects).count();
            self.with(|state| state.report_missing_objects(missing_count));
        }
        self.sync_journal().await?;
        let has_orphans = lease.delete_objects(&orphans).await.is_err();
        external
            .store
            .delete_partial_uploads(|object| self.with(|state| state.is_write_locked(object)))
            .await;
        self.with(|state| state.finish_listing(unreadable_objects, has_orphans, now()));
        Ok(())
    }
}
