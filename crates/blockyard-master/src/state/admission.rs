//! Registers workers, and detects a master or worker directory that is empty, outdated or foreign.

use std::task::Poll;
use std::time::Instant;

use blockyard_core::{Error, ErrorKind, Event, IncidentKind, Result, Timestamp};
use blockyard_net::messages::{Peer, Register, Registered, WorkerRecord};

use super::State;
use super::expiry::CLOCK_TOLERANCE;
use crate::roster::{Member, PermittedLoss};

/// A worker's evidence that the master's own directory is not the right one.
pub(super) struct DirectoryConflict {
    pub(super) worker_name: String,
    pub(super) error: Error,
}

impl State {
    /// Registers a worker. `colocated` says whether it runs in this process. The response must not be
    /// sent before the journal is synced.
    pub fn register(
        &mut self,
        request: Register,
        colocated: bool,
        now: Instant,
    ) -> Result<Registered> {
        self.check_registration(&request)?;
        let worker = request.peer.id;
        self.directory_conflicts
            .retain(|&id, conflict| id != worker && conflict.worker_name != request.peer.name);
        self.has_foreign_worker |=
            request.cluster.is_some_and(|cluster| cluster != self.cluster) && !request.rejoin;
        self.replace_worker_named(&request.peer);
        self.adopt_worker_time(&request);
        self.end_work_of(worker);
        self.raise_counter(request.highest_generation.unwrap_or(0));

        let registration = self.next_number();
        let mut member = self.create_member(&request, colocated, now);
        member.registration = Some(registration);
        member.connected = true;
        member.is_rejoining |= request.rejoin;
        member.required_delete = self.removals.get_last_number();
        let applied = member.applied;
        let was_lost = self.roster.members.get(&worker).is_some_and(|known| known.peer.lost);
        self.roster.enrol(member);
        self.record_worker(worker);
        self.update_lease_terms();
        if self.unconfirmed_worker.is_some() {
            self.update_unconfirmed_worker();
            self.effects.orders = true;
        }

        let Peer { name, address, .. } = request.peer;
        self.effects.tell(|| Event::WorkerJoined(name.clone()));
        let again = if was_lost { " again" } else { "" };
        self.note(
            IncidentKind::WorkerJoined,
            &name,
            None,
            format!("it has registered{again}, at {address}"),
        );
        if was_lost {
            self.reassess_copies_of(worker);
        }
        self.peers_changed();
        Ok(Registered {
            cluster: self.cluster,
            registration,
            timeout_millis: self.timing.worker_timeout.as_millis() as u64,
            applied,
            external: self.external.url.clone(),
            time: self.get_time_for_worker(colocated, now),
        })
    }

    fn check_registration(&mut self, request: &Register) -> Result<()> {
        let Register { peer, external, .. } = request;
        if external.is_some() && *external != self.external.url {
            let own_url =
                self.external.url.as_ref().map_or("none".to_owned(), |url| format!("{url:?}"));
            return Err(ErrorKind::Invalid.because(format!(
                "the master's --external is {own_url}, and the worker's must be the same or left out"
            )));
        }
        peer.check()?;
        self.roster.check_room()?;
        if !request.rejoin {
            self.check_history(request)?;
        }
        let is_rival = |other: &&Member| {
            (other.peer.id == peer.id || other.peer.name == peer.name)
                && other.connected
                && other.peer.address != peer.address
        };
        match self.roster.members.values().find(is_rival) {
            Some(rival) => Err(ErrorKind::Unavailable.because(format!(
                "worker {:?} at {} has the same name or a copy of the same directory",
                rival.peer.name, rival.peer.address
            ))),
            None => Ok(()),
        }
    }

    /// Fails unless the worker's directories continue the history in this master's journal.
    fn check_history(&mut self, request: &Register) -> Result<()> {
        let name = &request.peer.name;
        let known = self.roster.members.get(&request.peer.id);
        let is_own_cluster = request.cluster == Some(self.cluster);
        let watermark_limit = match known {
            Some(member) => member.record.watermark_limit.unwrap_or(u64::MAX),
            None => self.worker_removal_watermark.max(self.startup_watermark),
        };
        if is_own_cluster && request.master_watermark > watermark_limit {
            let problem =
                format!("is an outdated copy: worker {name:?} has seen later journal entries");
            return Err(self.report_directory_conflict(&request.peer, &problem));
        }
        // A running worker never changes its cluster, because its master may be on the wrong directory.
        let has_blocks = request.highest_generation.is_some();
        let may_start_over = !has_blocks && (is_own_cluster || !request.was_registered);
        if request.cluster.is_none() || may_start_over || is_own_cluster && known.is_some() {
            return Ok(());
        }
        let may_be_empty = self.directory.len() == 0
            || self.is_new_cluster
                && (request.was_registered
                    || self.roster.members.values().any(|member| member.is_rejoining));
        if !is_own_cluster && may_be_empty {
            let problem =
                format!("may be empty or replaced: worker {name:?} belongs to another cluster");

            return Err(self.report_directory_conflict(&request.peer, &problem));
        }
        let problem = if is_own_cluster { "was forgotten" } else { "is from another cluster" };
        // A running worker keeps waiting for its own master.
        let kind = if request.was_registered && !is_own_cluster {
            ErrorKind::Unavailable
        } else {
            ErrorKind::Conflict
        };
        Err(kind.because(format!(
            "worker {name:?} {problem} and still holds blocks, which may have been removed here; its \
             files are untouched: bring its blocks in with --rejoin, or use an empty directory"
        )))
    }

    fn report_directory_conflict(&mut self, peer: &Peer, problem: &str) -> Error {
        let error = ErrorKind::Unavailable.because(format!(
            "the master's directory {problem}; restart the master on the right directory or, if that is \
             lost, restart the worker with --rejoin; to do without the worker, run `blockyard forget {}`", peer.name
        ));
        let conflict = DirectoryConflict { worker_name: peer.name.clone(), error: error.clone() };
        if self.directory_conflicts.insert(peer.id, conflict).is_none() {
            tracing::warn!("{}", error.message());
            self.note(IncidentKind::DiskFailed, "", None, error.message().to_owned());
            self.ready = false;
            self.effects.progress = true;
        }
        error
    }

    pub(super) fn update_unconfirmed_worker(&mut self) {
        let mut members = self.roster.members.values();
        self.unconfirmed_worker = members
            .find(|member| member.record.must_confirm_journal)
            .map(|member| member.peer.name.clone());
    }

    /// Returns whether the master's directory is known to be the right one.
    pub(super) fn is_directory_trusted(&self) -> bool {
        self.directory_conflicts.is_empty() && self.unconfirmed_worker.is_none()
    }

    /// Fails while a worker's evidence shows that the index cannot be trusted.
    pub(crate) fn check_no_conflict(&self) -> Result<()> {
        self.directory_conflicts
            .values()
            .next()
            .map_or(Ok(()), |conflict| Err(conflict.error.clone()))
    }

    /// Fails unless the index can be trusted.
    pub(crate) fn check_directory(&self) -> Result<()> {
        self.check_no_conflict()?;
        let Some(name) = &self.unconfirmed_worker else { return Ok(()) };
        Err(ErrorKind::Unavailable.because(format!(
            "the master's directory is a copy, and worker {name:?} has not confirmed that it is up to \
             date; start that worker, or run `blockyard forget {name}`"
        )))
    }

    /// Is pending while the directory is unconfirmed, and fails if it is known to be wrong.
    pub(super) fn poll_directory(&self) -> Poll<Result<()>> {
        self.check_no_conflict()?;
        if self.is_directory_trusted() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Renames the worker that has the name of `peer`. It keeps its replicas, because `peer` may have
    /// started on the wrong directory.
    fn replace_worker_named(&mut self, peer: &Peer) {
        let mut members = self.roster.members.values_mut();
        let Some(previous) =
            members.find(|member| member.peer.name == peer.name && member.peer.id != peer.id)
        else {
            return;
        };
        let prefix = &peer.name[..peer.name.floor_char_boundary(200)];
        previous.peer.name = format!("{prefix}~{:08x}", previous.peer.id as u32);
        previous.record.replaced = true;
        let worker = previous.peer.id;
        let previous = &self.roster.members[&worker];
        let mut reason = format!("worker {:?} has started on another directory", peer.name);
        if self.roster.copies_of(previous) > 0 {
            reason += &format!(
                "; the blocks of this one are unavailable until it is restored, or until `blockyard forget {}`",
                previous.peer.name
            );
        }
        self.mark_lost(worker, reason);
    }

    /// During recovery, takes the earliest of the master's and the workers' times, so that one clock that
    /// is ahead expires no block.
    fn adopt_worker_time(&mut self, request: &Register) {
        let worker_time = Timestamp(request.time).max(self.min_cluster_time);
        if self.is_time_provisional
            && request.cluster == Some(self.cluster)
            && self.cluster_time.since(worker_time) > CLOCK_TOLERANCE
        {
            tracing::warn!(
                "the master's clock is {:?} ahead of worker {:?}, whose time now decides expiry",
                self.cluster_time.since(worker_time),
                request.peer.name
            );
            self.cluster_time = worker_time;
            self.effects.adjusted_time = Some(worker_time);
        }
    }

    fn create_member(&mut self, request: &Register, colocated: bool, now: Instant) -> Member {
        let Register { storage, cluster, .. } = *request;
        let peer = Peer {
            lost: false,
            ready: false,
            suspended: false,
            draining: false,
            ..request.peer.clone()
        };
        let mut record = WorkerRecord {
            storage,
            colocated,
            importing: true,
            first_unindexed_generation: Some(0),
            ..WorkerRecord::default()
        };
        let Some(known) = self.roster.members.get_mut(&peer.id) else {
            return Member::new(peer, record, self.counter, now);
        };

        let is_same_process = known.peer.incarnation == peer.incarnation;
        let is_outdated = !is_same_process && storage.previous_run < known.record.storage.run;
        let is_returning = cluster == Some(self.cluster);
        let was_standalone = cluster.is_none() && !is_outdated && !storage.degraded;
        if is_returning || is_outdated {
            record.importing = known.record.importing;
            record.first_unindexed_generation = known.record.first_unindexed_generation;
        }
        record.has_volatile_replicas = is_same_process && known.record.has_volatile_replicas;
        let peer = Peer { draining: known.peer.draining, suspended: true, ..peer };
        let applied = if is_returning { known.stored } else { self.counter };
        let mut member = Member::new(peer, record, applied, now);
        member.permitted_loss = match known.record.flushed {
            _ if is_same_process => known.permitted_loss,
            _ if was_standalone => PermittedLoss::Any,
            _ if is_outdated || storage.degraded || !is_returning => PermittedLoss::None,
            Some(flushed) if flushed || storage.boot_id == known.record.storage.boot_id => {
                PermittedLoss::None
            }
            _ if storage.boot_id != known.record.storage.boot_id => PermittedLoss::Unsynced,
            _ => PermittedLoss::InMemory,
        };
        member.has_dropped_volatile_replicas = known.has_dropped_volatile_replicas;
        member.has_reported = known.has_reported;
        member.had_write_locks = known.had_write_locks;
        member.is_rejoining = is_same_process && known.is_rejoining;
        member.previous_process_expiry = known.previous_process_expiry;

        // The same port or directory lock proves that a previous process has ended.
        let has_ended = known.peer.address == member.peer.address
            || known.record.storage.lock_id == storage.lock_id;
        if is_same_process {
            std::mem::swap(&mut member.lease, &mut known.lease);
            member.lease.forget_last_grant();
            member.peer.suspended = known.peer.suspended;
        } else if !has_ended && !known.record.fenced {
            // Votes name an incarnation, so they end once the new peer list has spread.
            member.previous_process_expiry =
                Some(now + 2 * known.lease.get_possible_terms().get_duration());
        }
        if member.peer.suspended {
            member.lease.suspend(self.epoch + 1);
        }
        member
    }
}
