//! The buffers that the store fills itself, and the rule that keeps their pages within the budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use blockyard_core::{Error, Result};
use blockyard_sys::{Arena, Buffers, Extent};

use super::heap::FreedHeap;
use crate::budget::{Budget, Reservation};
use crate::sync::Mutex;

/// Idle memory that is kept beyond the budget, so that a full store still reuses warm pages.
const SLACK: u64 = 16 << 20;

pub(crate) struct Pool {
    budget: Arc<Budget>,
    buffers: Buffers,
    pub(crate) freed_heap: FreedHeap,
    /// Holes between blocks that are too small to give back. They take memory, so they are charged.
    stranded: Mutex<Reservation>,
    /// How much more `stranded` should hold.
    debt: AtomicU64,
    /// Whether both are zero, to read without the lock.
    settled: AtomicBool,
}

impl Pool {
    pub(crate) fn new(budget: &Arc<Budget>, shared: bool) -> Result<Arc<Self>> {
        // Address space is free, and with twice the budget a large block rarely finds no hole.
        let len = budget.limit().saturating_mul(2);
        let buffers =
            if shared { Buffers::shared(len as usize) } else { Buffers::new(len as usize) };
        let buffers = buffers.map_err(|error| Error::unmapped(len, &error))?;
        Ok(Arc::new(Self {
            budget: Arc::clone(budget),
            buffers,
            freed_heap: FreedHeap::new(budget),
            stranded: Mutex::new(budget.nothing()),
            debt: AtomicU64::new(0),
            settled: AtomicBool::new(true),
        }))
    }

    pub(crate) fn arena(&self) -> &Arc<Arena> {
        self.buffers.arena()
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// An aligned buffer with unspecified contents. Reserving for it is the caller's business.
    pub(crate) fn buffer(&self, len: u64) -> Result<Extent> {
        let buffer = self.buffers.allocate(len as usize);
        self.trim();
        buffer.map_err(|error| Error::unmapped(len, &error))
    }

    /// Gives back the idle pages that the budget has no room for. It is called after memory is put
    /// to use and not when it is freed, because what an eviction frees is about to be reused.
    #[inline]
    pub(crate) fn trim(&self) {
        self.freed_heap.trim(&self.budget);
        let excess = || (self.buffers.arena().idle() as u64).saturating_sub(SLACK);
        if excess() == 0 && self.settled.load(Relaxed) {
            return;
        }
        let mut stranded = self.stranded.lock();
        let room = self.budget.free();
        if excess() > room {
            self.buffers.arena().trim((room + SLACK) as usize);
        }
        stranded.shrink_to(excess());
        self.debt.store(excess().saturating_sub(room + stranded.amount()), Relaxed);
        self.settled.store(self.debt() + stranded.amount() == 0, Relaxed);
    }

    /// The bytes that the next eviction should free on top of its own need.
    pub(crate) fn debt(&self) -> u64 {
        self.debt.load(Relaxed)
    }

    /// Takes up to `amount` from `freed` towards the debt.
    pub(crate) fn repay(&self, freed: &mut Reservation, amount: u64) {
        self.stranded.lock().take_from(freed, amount.min(self.debt.swap(0, Relaxed)));
    }

    pub(crate) fn stranded(&self) -> u64 {
        let in_arena = self.stranded.lock().amount();
        in_arena + self.freed_heap.get_fragment_charge()
    }
}
