//! Keeps a copy that is on its way from landing after its block was removed.
//!
//! Every copy comes with the number of the claim or task that allowed it. Removals with later numbers
//! are checked when it arrives, and doom it while it is written. One that finds it being finished waits.

use std::collections::VecDeque;
use std::sync::Arc;

use blockyard_core::{BlockKey, Error, ErrorKind, Result, Selector};
use blockyard_net::messages::{Mandate, RefreshTokenRequest};
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;

use super::Member;

/// How many removals are remembered. The master has to confirm a token that is older than all of them.
const MAX_REMOVALS: usize = 16_384;

#[derive(Default)]
pub(super) struct Fence {
    state: Mutex<State>,
    arrival_ended: Notify,
}

#[derive(Default)]
struct State {
    /// `None` while the master could not be told of a new copy.
    registration: Option<u64>,
    /// Removals up to this number are not remembered.
    floor: u64,
    /// Each one's number and selector, and the generation that it spares.
    removals: VecDeque<(u64, Selector, u64)>,
    draining: bool,
    arrivals: Slab<Arrival>,
}

struct Arrival {
    key: BlockKey,
    generation: u64,
    stage: Stage,
}

#[derive(PartialEq)]
enum Stage {
    Writing,
    Doomed,
    Finishing,
}

fn overtaken(key: &BlockKey) -> Error {
    ErrorKind::Unavailable.because(format!("a removal or a restart overtook the copy of {key}"))
}

impl Fence {
    pub(super) fn open(&self, registration: u64) {
        let state = &mut *self.state.lock();
        (state.registration, state.floor) = (Some(registration), registration);
        state.removals.clear();
    }

    /// Refuses all copies, and waits until none can land.
    pub(super) async fn close(&self) {
        self.state.lock().registration = None;
        self.stop_arrivals(|_| true).await;
    }

    /// Waits until no copy that a removal concerns can land.
    pub(super) async fn keep_out(&self, number: u64, selector: &Selector, below: u64) {
        {
            let state = &mut *self.state.lock();
            state.removals.push_back((number, selector.clone(), below));
            if state.removals.len() > MAX_REMOVALS {
                state.floor =
                    state.removals.pop_front().map_or(0, |(oldest, ..)| oldest).max(state.floor);
            }
        }
        self.stop_arrivals(|it| it.generation < below && selector.matches(&it.key)).await;
    }

    async fn stop_arrivals(&self, concerns: impl Fn(&Arrival) -> bool) {
        loop {
            let (ended, mut finishing) = (self.arrival_ended.notified(), false);
            for (_, arrival) in self.state.lock().arrivals.iter_mut().filter(|(_, it)| concerns(it))
            {
                match arrival.stage {
                    Stage::Finishing => finishing = true,
                    _ => arrival.stage = Stage::Doomed,
                }
            }
            if !finishing {
                return;
            }
            ended.await;
        }
    }

    /// The number of the last removal that this worker has seen, or one after it.
    pub(super) fn latest(&self) -> u64 {
        let state = self.state.lock();
        state.removals.back().map_or(0, |(number, ..)| *number).max(state.floor)
    }

    pub(super) fn set_draining(&self, draining: bool) {
        self.state.lock().draining = draining;
    }

    pub(super) fn is_draining(&self) -> bool {
        self.state.lock().draining
    }

    /// Whether no more copies will land, because of a drain.
    pub(super) fn is_shut(&self) -> bool {
        let state = self.state.lock();
        state.draining && state.arrivals.is_empty()
    }

    pub(super) fn is_receiving(&self, key: &BlockKey) -> bool {
        self.state.lock().arrivals.iter().any(|(_, arrival)| arrival.key == *key)
    }
}

/// Leave for one copy to land.
pub(super) struct Pass {
    pub(super) member: Arc<Member>,
    arrival: usize,
    pub(super) registration: u64,
}

impl Pass {
    /// From here on, a removal waits for the copy. It gives the block's name and generation.
    pub(super) fn begin_finishing(&self) -> Result<(BlockKey, u64)> {
        let Arrival { key, generation, stage } =
            &mut self.member.fence.state.lock().arrivals[self.arrival];
        if *stage == Stage::Doomed {
            return Err(overtaken(key));
        }
        *stage = Stage::Finishing;
        Ok((key.clone(), *generation))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let fence = &self.member.fence;
        let state = &mut *fence.state.lock();
        state.arrivals.remove(self.arrival);
        fence.arrival_ended.notify_waiters();
        if state.draining {
            self.member.reports.hurry();
        }
    }
}

impl Member {
    pub(super) fn refuse_if_draining(&self) -> Result<()> {
        if self.fence.is_draining() { Err(self.draining()) } else { Ok(()) }
    }

    fn draining(&self) -> Error {
        ErrorKind::Unavailable
            .because(format!("worker {:?} is draining, and takes no blocks", self.me.name))
    }

    /// Permits one replica write under `token`, unless a later delete concerns the block.
    pub(super) async fn admit(
        self: &Arc<Self>,
        key: &BlockKey,
        mut token: Mandate,
        while_draining: bool,
    ) -> Result<Pass> {
        if token.number < self.fence.state.lock().floor {
            let request = RefreshTokenRequest { key: key.into(), number: token.number };
            token.number = Box::pin(self.ask_master(&request)).await?;
        }
        self.admit_with_current_token(key, token, while_draining)
    }

    fn admit_with_current_token(
        self: &Arc<Self>,
        key: &BlockKey,
        Mandate { worker, generation, number }: Mandate,
        while_draining: bool,
    ) -> Result<Pass> {
        let state = &mut *self.fence.state.lock();
        let mut later = state.removals.iter().rev().take_while(|(removal, ..)| *removal > number);
        if worker != self.me.id {
            return Err(ErrorKind::Unavailable.because("another worker has this address now"));
        } else if state.draining && !while_draining {
            return Err(self.draining());
        } else if number < state.floor
            || later.any(|(_, it, below)| generation < *below && it.matches(key))
        {
            return Err(overtaken(key));
        }
        let registration = state.registration.ok_or_else(|| self.no_master())?;
        let arrival =
            state.arrivals.insert(Arrival { key: key.clone(), generation, stage: Stage::Writing });
        Ok(Pass { member: Arc::clone(self), arrival, registration })
    }
}
