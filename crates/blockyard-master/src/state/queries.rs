//! Answering where blocks are. Nothing here changes anything.

use std::task::Poll;

use blockyard_core::{App, BlockId, BlockKey, Error, ErrorKind, Result};
use blockyard_net::messages::{
    BlockStatus, ClusterStatus, Coded, Holder, List, Listing, Peer, Stat, WorkerStatus,
};

use super::State;
use crate::directory::{Copy, Entry};
use crate::roster::Member;

const PAGE_LEN: usize = 4096;

/// Addresses and racks are left out of listings, which they would mostly consist of.
pub(super) fn holder(copy: Copy, member: &Member, reachable: bool) -> Holder {
    let Peer { name, lost, .. } = &member.peer;
    let peer = match reachable {
        true => member.peer.clone(),
        false => Peer { name: name.clone(), lost: *lost, ..Peer::default() },
    };
    let placement = copy.placement().map_or(0, Coded::code);
    Holder { peer, placement, level: copy.level().code(), damaged: copy.damaged() }
}

impl State {
    pub(super) fn is_hidden(&self, key: &BlockKey) -> bool {
        self.claims.get(key).is_some_and(|claim| claim.is_new)
    }

    pub(super) fn is_visible(&self, app: &App, id: &BlockId, entry: &Entry) -> bool {
        let hidden = || self.is_hidden(&BlockKey { app: app.clone(), id: id.clone() });
        self.roster.is_held(entry)
            && !self.has_expired(entry)
            && (self.claims.is_empty() || !hidden())
    }

    pub(super) fn describe(&self, key: &BlockKey, reachable: bool) -> Option<BlockStatus> {
        self.status_of(&key.app, &key.id, self.directory.get(key)?, reachable)
    }

    pub(super) fn status_of(
        &self,
        app: &App,
        id: &BlockId,
        entry: &Entry,
        reachable: bool,
    ) -> Option<BlockStatus> {
        let holders =
            self.roster.holders(entry).map(|(copy, member)| holder(copy, member, reachable));
        let (holders, size, generation) = (Vec::from_iter(holders), entry.size, entry.generation);
        if !self.is_visible(app, id, entry) {
            return None;
        }
        let (name, level) = (id.to_string(), entry.level().code());
        Some(BlockStatus {
            name,
            size,
            stored_size: entry.stored_size,
            level,
            generation,
            holders,
            private: false,
            external: entry.is_external(),
            expiry: entry.expiry.expiry_code(),
            digest: entry.get_digest(),
            clock_offset_millis: 0,
            missing_from: entry
                .list_missing()
                .map(|replica| self.roster.get_worker_name(replica).to_owned())
                .collect(),
        })
    }

    /// Where blocks are. A name that nobody has reported is not called absent before all have.
    pub fn stat(&self, request: &Stat) -> Poll<Result<Listing>> {
        std::task::ready!(self.poll_directory())?;
        let (app, mut blocks) = (App::new(&request.app)?, Vec::new());
        for name in &request.names {
            let key = BlockKey { app: app.clone(), id: name.parse()? };
            let may_wait = request.wait_millis.is_some();
            match self.describe(&key, true) {
                Some(_) if may_wait && self.is_in_transition(&key) => return Poll::Pending,
                Some(block) => blocks.push(block),
                None if !self.ready || may_wait && self.is_hidden(&key) => return Poll::Pending,
                None => self.check_absence(&key)?,
            }
        }
        Poll::Ready(Ok(Listing { blocks, ..Listing::default() }))
    }

    /// A page of a listing, which is not given before it can be complete.
    pub fn list(&self, List { app, prefix, after }: &List) -> Poll<Result<Listing>> {
        if !self.ready {
            return Poll::Pending;
        }
        self.check_directory()?;
        let app = App::new(app)?;
        let is_listed =
            |key: &&BlockKey| key.app == app && key.id.as_str().starts_with(prefix.as_str());
        self.write_intents
            .keys()
            .filter(is_listed)
            .try_for_each(|key| self.check_write_intent(key))?;
        let page = Vec::from_iter(self.directory.list(&app, prefix, after).take(PAGE_LEN));
        let after = page.get(PAGE_LEN - 1).map(|(id, _)| id.to_string());
        let blocks =
            page.into_iter().filter_map(|(id, entry)| self.status_of(&app, id, entry, false));
        Poll::Ready(Ok(Listing { blocks: blocks.collect(), after, busy: false }))
    }

    /// Returns whether another worker has taken the name of `member`, and nothing depends on its return.
    /// It is only remembered so that its directory would be accepted.
    fn is_superseded(&self, member: &Member) -> bool {
        member.record.replaced
            && member.record.first_unindexed_generation != Some(0)
            && self.roster.copies_of(member) == 0
    }

    /// The workers, and the counts of blocks.
    pub fn status(&self) -> ClusterStatus {
        let status = |it: &Member| WorkerStatus { peer: it.peer.clone(), usage: it.usage.clone() };
        let mut workers = Vec::from_iter(
            self.roster.members.values().filter(|member| !self.is_superseded(member)).map(status),
        );
        workers.sort_by(|one, other| one.peer.name.cmp(&other.peer.name));
        let hidden = self
            .claims
            .keys()
            .filter(|key| self.is_hidden(key) && self.directory.get(key).is_some());
        let blocks = (self.directory.len() - hidden.count()) as u64;
        ClusterStatus { blocks, under_replicated: self.repair.short, workers }
    }

    /// Returns whether `key` has no reachable replica, and its state is about to change: its workers are
    /// about to register with a new master, or its last `MEMORY_ONLY` replicas are about to be absent.
    pub(super) fn is_in_transition(&self, key: &BlockKey) -> bool {
        self.directory.get(key).is_some_and(|entry| {
            let mut holders = self.roster.holders(entry).map(|(_, member)| member).peekable();
            holders.peek().is_some()
                && !entry.is_external()
                && holders.all(|member| match member.peer.lost {
                    false => self.is_starting && !member.peer.ready,
                    true => !entry.is_persistent() && member.lease.is_blocked(),
                })
        })
    }

    /// Fails if `key`, which the index does not list, may name an acknowledged block.
    pub(super) fn check_absence(&self, key: &BlockKey) -> Result<()> {
        self.check_write_intent(key)?;
        if self.is_time_provisional
            && self.directory.get(key).is_some_and(|entry| entry.expiry > self.min_cluster_time)
            && !self.has_independent_clock()
        {
            return Err(ErrorKind::Unavailable.because(format!(
                "{key} has expired by the clock of the restarted master, which no worker has \
                 confirmed yet"
            )));
        }
        let unreadable_object = self.external.find_unreadable(key).next();
        unreadable_object.map_or(Ok(()), |(_, error)| Err(error.clone().context(key)))
    }

    /// Fails if a power cut may have taken the commit of a synced put of `key` from the journal.
    fn check_write_intent(&self, key: &BlockKey) -> Result<()> {
        let intent = self.write_intents.get(key);
        let Some(intent) =
            intent.filter(|it| it.synced_in_boot.is_some_and(|id| id != self.boot_id))
        else {
            return Ok(());
        };
        Err(ErrorKind::Unavailable.because(format!(
            "{key} was being put when the master's machine stopped, and worker {:?} has not \
             reported since; start or forget that worker, or remove the block",
            self.roster.members.get(&intent.worker).map_or("", |member| &member.peer.name)
        )))
    }

    /// Returns why no name can be called absent, if that is so.
    pub(crate) fn not_ready(&self) -> Option<Error> {
        if self.ready { self.check_directory().err() } else { self.find_recovery_error() }
    }

    pub(super) fn find_recovery_error(&self) -> Option<Error> {
        if let Err(error) = self.check_directory() {
            return Some(error);
        }
        let describe_wait = |member: &Member| {
            let name = &member.peer.name;
            let remedy = format!("start that worker, or run `blockyard forget {name}`");
            if !self.workers_ready && !member.peer.lost {
                let timeout = self.timing.worker_timeout;
                Some(format!(
                    "the master has restarted, and waits up to {timeout:?} for worker {name:?} to report"
                ))
            } else if member.record.first_unindexed_generation == Some(0)
                && !member.record.importing
            {
                Some(format!(
                    "the block index is built from the workers' reports, and worker {name:?} has \
                     not reported since the upgrade; {remedy}"
                ))
            } else if member.record.has_volatile_replicas && !member.record.fenced {
                Some(format!(
                    "the master has restarted, and worker {name:?} may still serve MEMORY_ONLY blocks; {remedy}"
                ))
            } else {
                None
            }
        };
        let mut unreported = self.roster.members.values().filter(|member| !member.has_reported);
        let cause = match unreported.find_map(describe_wait) {
            Some(cause) => cause,
            None if self.workers_ready => return self.external.find_listing_error(),
            None => "the master has just started on an empty directory, and waits for its workers"
                .to_owned(),
        };
        Some(ErrorKind::Unavailable.because(cause))
    }
}
