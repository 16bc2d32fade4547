//! The workers that the master knows.
//!
//! A copy in the directory points to a *slot*, and a worker gets a new slot each time it registers.
//! When its report is complete, its earlier slots are *retired*, which marks every replica that it did
//! not report again. So no worker's blocks have to be listed in order to reconcile or forget them.

use std::collections::BTreeMap;
use std::time::Instant;

use blockyard_core::{BlockKey, Durability, ErrorKind, Placement, Result};
use blockyard_net::messages::{EXTERNAL_HOLDER, LeaseTerms, Peer, Task, Usage, WorkerRecord};
use foldhash::HashMap;
use slab::Slab;

use crate::directory::{Copy, Entry};

use crate::lease::WorkerLease;

/// The persistent replicas that a worker may lack after a restart without breaking a level's promise.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PermittedLoss {
    /// After a clean stop, or if a directory is missing, outdated or corrupt.
    None,
    /// After a kill.
    InMemory,
    /// After a power cut.
    Unsynced,
    /// After use as a standalone store, which deletes blocks without the master.
    Any,
}

impl PermittedLoss {
    pub(crate) fn includes(self, replica: Copy) -> bool {
        let durability = replica.level().durability();
        !replica.is_missing()
            && match self {
                Self::None => false,
                Self::InMemory => {
                    durability == Durability::Spillable
                        && replica.placement() == Some(Placement::Memory)
                }
                Self::Unsynced => durability < Durability::Synced,
                Self::Any => true,
            }
    }
}

pub(crate) struct Member {
    pub(crate) peer: Peer,
    /// The journaled part of the worker's state.
    pub(crate) record: WorkerRecord,
    pub(crate) lease: WorkerLease,
    /// The end of the lease of a previous process that may still run on a copy of the directories.
    pub(crate) previous_process_expiry: Option<Instant>,
    /// The last delete that the worker has to apply before it gets a lease.
    pub(crate) required_delete: u64,
    /// The journal index that has to be synced before the worker gets a lease.
    pub(crate) unfenced_index: u64,
    /// The version of the peer list that the worker is known to use.
    pub(crate) peer_list_version: u64,
    /// The master's counter when the worker last disconnected. It holds no later generation.
    pub(crate) disconnect_number: u64,
    pub(crate) permitted_loss: PermittedLoss,
    /// Whether its `MEMORY_ONLY` replicas have been called absent since its last full report.
    pub(crate) has_dropped_volatile_replicas: bool,
    pub(crate) last_heard: Instant,
    /// The last removal that it has applied.
    pub(crate) applied: u64,
    /// The last that it has stored. It gets the later ones again when it next registers.
    pub(crate) stored: u64,
    /// The number of its latest registration, until it is lost.
    pub(crate) registration: Option<u64>,
    pub(crate) connected: bool,

    /// Whether the directory has all its copies.
    pub(crate) complete: bool,
    /// Whether the index has had all its replicas at some time since the master's start.
    pub(crate) has_reported: bool,
    /// Whether a write lock of it has been abandoned since its last full report.
    pub(crate) had_write_locks: bool,
    /// Whether the operator has accepted that imported replicas lose to the cluster's blocks.
    pub(crate) is_rejoining: bool,

    pub(crate) drained: bool,
    pub(crate) usage: Usage,
    /// The position of the last change that it has reported.
    pub(crate) through: u64,
    /// Copies that a commit has entered, with the position at which the worker will confirm them.
    pub(crate) awaited: HashMap<BlockKey, u64>,
    pub(crate) unsent_tasks: Vec<Task>,
    /// The present one is last.
    slots: Vec<usize>,
}

impl Member {
    pub(crate) fn new(peer: Peer, record: WorkerRecord, applied: u64, now: Instant) -> Self {
        Self {
            peer,
            record,
            lease: WorkerLease::new(LeaseTerms::NONE, now),
            previous_process_expiry: None,
            required_delete: 0,
            unfenced_index: 0,
            peer_list_version: 0,
            disconnect_number: 0,
            permitted_loss: PermittedLoss::None,
            has_dropped_volatile_replicas: false,
            last_heard: now,
            applied,
            stored: applied,
            registration: None,
            connected: false,
            complete: false,
            has_reported: false,
            had_write_locks: false,
            is_rejoining: false,
            drained: false,
            usage: Usage::default(),
            through: 0,
            awaited: HashMap::default(),
            unsent_tasks: Vec::new(),
            slots: Vec::new(),
        }
    }

    pub(crate) fn slot(&self) -> usize {
        *self.slots.last().expect("a registered worker has a slot")
    }

    pub(crate) fn is_down(&self) -> bool {
        self.peer.lost || self.record.fenced && !self.connected
    }

    /// Returns whether the worker's vote can extend another worker's lease.
    pub(crate) fn is_voter(&self) -> bool {
        !self.record.fenced && !self.record.colocated
    }

    /// Returns whether the worker is silent and may be extending its lease with the votes of others.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.peer.suspended && !self.record.fenced && !self.lease.is_blocked()
    }

    /// Returns whether a process with the worker's directories may serve blocks that `delete_number` removes.
    pub(crate) fn may_serve_deleted(&self, delete_number: u64) -> bool {
        self.applied < delete_number && !self.record.fenced
            || self.previous_process_expiry.is_some()
    }

    /// Leaves the worker without a lease, and suspended from `peer_list_version` on.
    pub(crate) fn reset_lease(&mut self, peer_list_version: u64, now: Instant) {
        self.peer.suspended = true;
        self.lease = WorkerLease::new(LeaseTerms::NONE, now);
        self.lease.suspend(peer_list_version);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SlotState {
    Current,
    /// The worker has since sent a full report without the replicas that still point here.
    Retired(PermittedLoss),
    /// The worker has been forgotten.
    Removed,
}

struct Slot {
    worker: u64,
    state: SlotState,
    /// The name of a removed worker.
    removed_name: Option<Box<str>>,
    /// How many of `copies` are missing.
    missing_count: u64,
    /// How many copies point to it.
    copies: u64,
}

pub(crate) struct Roster {
    pub(crate) members: BTreeMap<u64, Member>,
    slots: Slab<Slot>,
}

impl Slot {
    fn new(worker: u64) -> Self {
        Self { worker, state: SlotState::Current, removed_name: None, missing_count: 0, copies: 0 }
    }
}

impl Default for Roster {
    fn default() -> Self {
        let external = Slot::new(EXTERNAL_HOLDER);
        Self { members: BTreeMap::new(), slots: Slab::from_iter([(Copy::EXTERNAL, external)]) }
    }
}

impl Roster {
    /// Returns whether the block exists: it has a replica, be that missing or on a lost worker.
    pub(crate) fn is_held(&self, entry: &Entry) -> bool {
        entry.present().chain(entry.list_missing()).any(|copy| self.owner(copy).is_some())
    }

    pub(crate) fn has_external_replicas(&self) -> bool {
        self.slots[Copy::EXTERNAL].copies > 0
    }

    pub(crate) fn get_slot_state(&self, replica: Copy) -> SlotState {
        self.slots[replica.slot()].state
    }

    pub(crate) fn get_worker_name(&self, replica: Copy) -> &str {
        let removed_name = self.slots[replica.slot()].removed_name.as_deref();
        self.holder(replica).map(|member| &*member.peer.name).or(removed_name).unwrap_or_default()
    }

    /// Returns whether the replica's worker is removed, has not reported it, or is down and had it only
    /// at a `MEMORY_ONLY` level.
    pub(crate) fn is_stale(&self, replica: Copy) -> bool {
        self.get_slot_state(replica) != SlotState::Current
            || !replica.is_persistent()
                && self
                    .holder(replica)
                    .is_some_and(|member| member.has_dropped_volatile_replicas && !member.connected)
    }

    /// The worker with this name or address.
    pub(crate) fn named(&mut self, name: &str) -> Result<&mut Member> {
        let matching =
            self.members.values_mut().filter(|it| it.peer.name == name || it.peer.address == name);
        let best = matching.min_by_key(|it| (it.peer.name != name, !it.connected));
        best.ok_or_else(|| ErrorKind::NotFound.because(format!("there is no worker {name:?}")))
    }

    /// The worker that has a copy, unless the copy is void.
    pub(crate) fn holder(&self, copy: Copy) -> Option<&Member> {
        self.members.get(&self.owner(copy)?)
    }

    /// The copies of a block that are neither evicted nor void.
    pub(crate) fn holders<'a>(
        &'a self,
        entry: &'a Entry,
    ) -> impl Iterator<Item = (Copy, &'a Member)> {
        entry.present().filter_map(|copy| Some((copy, self.holder(copy)?)))
    }

    pub(crate) fn owner(&self, copy: Copy) -> Option<u64> {
        let slot = &self.slots[copy.slot()];
        (slot.state != SlotState::Removed).then_some(slot.worker)
    }

    pub(crate) fn check_room(&self) -> Result<()> {
        let full = || ErrorKind::Unavailable.because("too many workers are registering");
        (self.slots.len() < Copy::MAX_SLOTS).ok_or_else(full)
    }

    /// Adds `member`, with a new slot, in the place of an earlier self whose slots it keeps.
    pub(crate) fn enrol(&mut self, mut member: Member) {
        let id = member.peer.id;
        let earlier = self.members.remove(&id).map_or_default(|it| it.slots);
        member.slots = earlier;
        member
            .slots
            .retain(|&slot| self.slots[slot].copies > 0 || self.slots.try_remove(slot).is_none());
        member.slots.push(self.slots.insert(Slot::new(id)));
        self.members.insert(id, member);
    }

    /// Adds or updates `member` from a journal entry. A known worker keeps its slot.
    pub(crate) fn restore(&mut self, member: Member) {
        match self.members.get_mut(&member.peer.id) {
            Some(known) => *known = Member { slots: std::mem::take(&mut known.slots), ..member },
            None => self.enrol(member),
        }
    }

    /// Retires all slots of `worker` but the last, and returns whether any replica points to them.
    pub(crate) fn retire_previous_slots(
        &mut self,
        worker: u64,
        permitted_loss: PermittedLoss,
    ) -> bool {
        let (_, previous_slots) =
            self.members[&worker].slots.split_last().expect("a worker has a slot");
        for &index in previous_slots {
            if self.slots[index].state == SlotState::Current {
                self.slots[index].state = SlotState::Retired(permitted_loss);
            }
        }
        previous_slots.iter().any(|&index| self.slots[index].copies > 0)
    }

    /// Removes `worker`, which voids all its replicas.
    pub(crate) fn remove(&mut self, worker: u64) -> Option<Member> {
        let member = self.members.remove(&worker)?;
        for &index in &member.slots {
            let slot = &mut self.slots[index];
            slot.state = SlotState::Removed;
            slot.removed_name = Some(member.peer.name.as_str().into());
            if slot.copies == 0 {
                self.slots.remove(index);
            }
        }
        Some(member)
    }

    pub(crate) fn copies_of(&self, member: &Member) -> u64 {
        member.slots.iter().map(|&slot| self.slots[slot].copies).sum()
    }

    pub(crate) fn count_missing(&self, member: &Member) -> u64 {
        member.slots.iter().map(|&slot| self.slots[slot].missing_count).sum()
    }

    pub(crate) fn count_in(&mut self, copy: Copy) {
        let slot = &mut self.slots[copy.slot()];
        slot.copies += 1;
        slot.missing_count += u64::from(copy.is_missing());
    }

    pub(crate) fn count_out(&mut self, copy: Copy) {
        let slot = &mut self.slots[copy.slot()];
        slot.copies -= 1;
        slot.missing_count -= u64::from(copy.is_missing());
        if slot.copies == 0 && slot.state == SlotState::Removed {
            self.slots.remove(copy.slot());
        }
    }
}
