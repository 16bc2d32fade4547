//! The identity of an external store, and the lease by which one cluster at a time owns it.
//!
//! An owner record is an object next to the blocks. Its name holds the store's id, the epoch and the
//! cluster, and the record of the highest epoch counts. The owner rewrites it every
//! [`RENEWAL_INTERVAL`]. Another cluster takes over by writing the next epoch, once the record has been
//! released or has not changed for [`TAKEOVER_DELAY`]. Both sides write first and list afterwards, so
//! at least one of them sees the other, and no conditional put or shared clock is needed.

use std::time::Duration;

use blockyard_core::{BlockKey, Error, ErrorKind, Result};
use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{ExternalStore, ObjectId};

const RECORD_PREFIX: &str = "blockyard-owner-1-";
const RELEASED_CONTENT: &[u8] = b"released";
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// For how long after the start of a renewal the owner may write and delete.
const LEASE_DURATION: Duration = Duration::from_secs(15);
const TAKEOVER_DELAY: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Identifies a store and one cluster's period of owning it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoreIdentity {
    /// Increases with each takeover.
    pub epoch: u64,
    /// Random, and chosen by the first owner.
    pub store_id: u64,
    cluster: u64,
}

impl StoreIdentity {
    fn parse(file_name: &str) -> Option<Self> {
        let mut fields = file_name.strip_prefix(RECORD_PREFIX)?.split('-');
        let mut parse_field = || u64::from_str_radix(fields.next()?, 16).ok();
        Some(Self { store_id: parse_field()?, epoch: parse_field()?, cluster: parse_field()? })
    }

    fn get_path(self, store: &ExternalStore) -> Path {
        let Self { store_id, epoch, cluster } = self;
        let file_name = format!("{RECORD_PREFIX}{store_id:016x}-{epoch:016x}-{cluster:016x}");
        store.prefix.parts().chain([file_name.into()]).collect()
    }
}

/// The content of another cluster's owner record, and since when it has been unchanged.
#[derive(Clone)]
pub(super) struct OwnerObservation {
    owner: StoreIdentity,
    content: Bytes,
    since: Instant,
}

/// A cluster's right to write and delete in an external store.
pub struct StoreLease {
    store: ExternalStore,
    identity: StoreIdentity,
    expiry: Mutex<Instant>,
    /// The content of the last write. The lock keeps renewals and the release in order.
    last_content: tokio::sync::Mutex<Bytes>,
}

impl ExternalStore {
    /// Returns the owner records, the one that counts last.
    async fn list_owners(&self) -> Result<Vec<StoreIdentity>> {
        let listing = self.owner_records.list_with_delimiter(Some(&self.prefix)).await;
        let objects = listing.map_err(|error| self.failure("list", &error))?.objects;
        let mut owners = Vec::from_iter(
            objects.iter().filter_map(|object| StoreIdentity::parse(object.location.filename()?)),
        );
        owners.sort();
        Ok(owners)
    }

    async fn read_owner_record(&self, owner: StoreIdentity) -> Result<Bytes> {
        let content = async { self.owner_records.get(&owner.get_path(self)).await?.bytes().await };
        content.await.map_err(|error| self.failure("read the owner record", &error))
    }

    /// Returns whether the store's last owner is a cluster other than `cluster`.
    pub async fn is_owned_by_other(&self, cluster: u64) -> Result<bool> {
        Ok(self.list_owners().await?.last().is_some_and(|owner| owner.cluster != cluster))
    }

    fn create_in_use_error(&self) -> Error {
        ErrorKind::Conflict.because(format!(
            "the external store {:?} is in use by another cluster; give each cluster its own --external \
             URL, or stop the other one",
            self.url
        ))
    }

    /// Makes `cluster` the owner. This takes 20 s if the last owner has stopped without a release.
    ///
    /// # Errors
    ///
    /// `Conflict` if another live cluster owns the store, and `Unavailable` if the store does not
    /// respond or its id is not `required_store_id`.
    pub async fn acquire_lease(
        &self,
        cluster: u64,
        required_store_id: Option<u64>,
    ) -> Result<StoreLease> {
        let previous_owners = self.list_owners().await?;
        let last_owner = previous_owners.last().copied();
        if required_store_id.is_some()
            && required_store_id != last_owner.map(|owner| owner.store_id)
        {
            return Err(ErrorKind::Unavailable.because(format!(
                "the external store {:?} is empty or is not the one that this cluster has used; restore \
                 it or, to give up its blocks, delete the file `external-store` in the master's directory \
                 and restart the master",
                self.url
            )));
        }
        let mut taken_over = None;
        let identity = match last_owner {
            None => StoreIdentity { store_id: fastrand::u64(..), epoch: 1, cluster },
            Some(owner) if owner.cluster == cluster => owner,
            Some(owner) => {
                taken_over = Some((owner, self.wait_for_owner_to_stop(owner).await?));
                StoreIdentity { epoch: owner.epoch + 1, cluster, ..owner }
            }
        };
        let lease = StoreLease {
            store: self.clone(),
            identity,
            expiry: Mutex::new(Instant::now()),
            last_content: Default::default(),
        };
        let mut result = lease.write_record(&mut *lease.last_content.lock().await).await;
        if let (Ok(()), Some((owner, content))) = (&result, taken_over)
            && self.read_owner_record(owner).await? != content
        {
            result = Err(self.create_in_use_error());
        }
        // Stale records only take space, so failures to delete them do not matter.
        let stale_owners = if result.is_ok() { previous_owners.clone() } else { vec![identity] };
        for owner in stale_owners.into_iter().filter(|&owner| {
            if result.is_ok() { owner != identity } else { Some(owner) != last_owner }
        }) {
            let _ = self.owner_records.delete(&owner.get_path(self)).await;
        }
        result.map(|()| lease)
    }

    /// Waits until no cluster other than `cluster` holds a lease, and fails with `Conflict` if one renews it.
    pub async fn wait_until_unowned(&self, cluster: u64) -> Result<()> {
        match self.list_owners().await?.last() {
            Some(&owner) if owner.cluster != cluster => {
                self.wait_for_owner_to_stop(owner).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Returns whether any cluster has ever owned the store at the URL.
    pub(super) async fn has_owner_record(&self) -> bool {
        self.list_owners().await.is_ok_and(|owners| !owners.is_empty())
    }

    /// Returns the content of the record of `owner` once it is released or has stopped changing.
    async fn wait_for_owner_to_stop(&self, owner: StoreIdentity) -> Result<Bytes> {
        let first_content = self.read_owner_record(owner).await?;
        let deadline = {
            let mut observation = self.owner_observation.lock();
            observation
                .take_if(|earlier| (earlier.owner, &earlier.content) != (owner, &first_content));
            let observe = || {
                if first_content != RELEASED_CONTENT {
                    tracing::info!(
                        "waiting up to {TAKEOVER_DELAY:?} for another cluster's lease on {:?}",
                        self.url
                    );
                }
                OwnerObservation { owner, content: first_content.clone(), since: Instant::now() }
            };
            observation.get_or_insert_with(observe).since + TAKEOVER_DELAY
        };
        let mut content = first_content.clone();
        while content != RELEASED_CONTENT && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
            content = self.read_owner_record(owner).await?;
            if content != first_content && content != RELEASED_CONTENT {
                return Err(self.create_in_use_error());
            }
        }
        Ok(content)
    }
}

impl StoreLease {
    /// Returns the store's id and this lease's epoch.
    pub fn get_identity(&self) -> StoreIdentity {
        self.identity
    }

    async fn write_record(&self, last_content: &mut Bytes) -> Result<()> {
        let start = Instant::now();
        let content = Bytes::from(format!("{:016x}", fastrand::u64(..)));
        *last_content = content.clone();
        let write = self
            .store
            .owner_records
            .put(&self.identity.get_path(&self.store), content.into())
            .await;
        write.map_err(|error| self.store.failure("write the owner record", &error))?;
        let is_rival =
            |owner: &StoreIdentity| *owner != self.identity && owner.epoch >= self.identity.epoch;
        if self.store.list_owners().await?.iter().any(is_rival) {
            return Err(self.store.create_in_use_error());
        }
        *self.expiry.lock() = start + LEASE_DURATION;
        Ok(())
    }

    /// Fails unless the store at the URL still has this lease's record.
    async fn verify_record(&self) -> Result<()> {
        match self.store.owner_records.head(&self.identity.get_path(&self.store)).await {
            Ok(_) => Ok(()),
            Err(object_store::Error::NotFound { .. }) => Err(ErrorKind::Unavailable.because(format!(
                "the external store {:?} has been unmounted, replaced or taken over by another cluster",
                self.store.url
            ))),
            Err(error) => Err(self.store.failure("read the owner record", &error)),
        }
    }

    /// Extends the lease. It writes nothing to a store that lacks the record.
    pub async fn renew(&self) -> Result<()> {
        let mut last_content = self.last_content.lock().await;
        self.verify_record().await?;
        self.write_record(&mut last_content).await
    }

    /// Renews the lease periodically, and returns the first failure.
    pub async fn renew_until_lost(&self) -> Error {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            if let Err(error) = self.renew().await {
                return error;
            }
        }
    }

    /// Renews the lease if it has expired.
    pub async fn ensure_valid(&self) -> Result<()> {
        if Instant::now() < *self.expiry.lock() { Ok(()) } else { self.renew().await }
    }

    /// Lets another cluster take over without delay, unless a newer process has renewed the record.
    pub async fn release(&self) -> Result<()> {
        let last_content = self.last_content.lock().await;
        *self.expiry.lock() = Instant::now();
        if self.store.read_owner_record(self.identity).await? == *last_content {
            let write = self
                .store
                .owner_records
                .put(&self.identity.get_path(&self.store), RELEASED_CONTENT.into())
                .await;
            write.map_err(|error| self.store.failure("write the owner record", &error))?;
        }
        Ok(())
    }

    /// Fails unless `object`, which another process has uploaded, is in this store.
    pub async fn verify_object(&self, object: ObjectId) -> Result<()> {
        let path = self.store.get_object_path(object);
        let (record, head) = tokio::join!(self.verify_record(), self.store.objects.head(&path));
        record?;
        match head {
            Ok(_) => Ok(()),
            Err(object_store::Error::NotFound { .. }) => Err(ErrorKind::Invalid.because(format!(
                "the worker and the master do not see the same external store at {:?}; mount the same \
                 directory, or set the same endpoint, on both machines",
                self.store.url
            ))),
            Err(error) => Err(self.store.failure("verify an upload", &error)),
        }
    }

    /// Deletes the given generations of blocks. It fails if the store is not the leased one.
    pub async fn delete_objects(&self, blocks: &[(BlockKey, u64)]) -> Result<()> {
        if !self.store.is_remote() {
            self.verify_record().await?;
        }
        self.store.delete(blocks).await
    }
}
