//! The results of recent puts and deletes, so that a retry or a delayed request takes no second effect.

use std::collections::VecDeque;

use blockyard_core::checksum::checksum;
use blockyard_core::{App, BlockKey, ErrorKind, Result, Selector, Timestamp};
use blockyard_net::CallId;
use blockyard_net::messages::CallRecord;
use foldhash::HashMap;

/// The number of calls of each class that are kept. Each takes about 100 bytes.
const MAX_CALLS_PER_CLASS: usize = 1 << 15;

const DELETE_BUCKET_COUNT: usize = 4096;
/// Added to the age of a retry for the time that it has spent in transit.
const TRANSIT_MARGIN_MILLIS: u64 = 10_000;

/// Recent calls by idempotency key.
#[derive(Default)]
pub struct DedupCache {
    /// The time up to which puts and deletes may be missing from the cache, because of a restart.
    incomplete_until: Timestamp,
    /// The time of the last delete, by the hash of its block or, for other selectors, of its app.
    delete_times: Vec<Timestamp>,
    /// Puts are kept apart from deletes, because they are far more frequent.
    puts: BoundedMap,
    deletes: BoundedMap,
    /// Retried calls are rare, so each stays for as long as a suspended worker may hold its first request.
    retried_calls: BoundedMap,
}

#[derive(Default)]
struct BoundedMap {
    /// The delete number and the deleted block count of each call.
    results: HashMap<u64, (u64, u64)>,
    insertion_order: VecDeque<(u64, Timestamp)>,
    /// The insertion time of the last call that was evicted.
    evicted_until: Timestamp,
}

fn get_bucket(hash: u64) -> usize {
    hash as usize % DELETE_BUCKET_COUNT
}

fn hash_app(app: &App) -> u64 {
    checksum(app.as_str().as_bytes())
}

impl DedupCache {
    /// Returns the delete number and the deleted block count of `call`, if it has taken effect.
    pub fn get_result(&self, call: CallId) -> Option<(u64, u64)> {
        let classes = [&self.retried_calls, &self.deletes, &self.puts];
        classes.into_iter().find_map(|class| class.results.get(&call.id)).copied()
    }

    /// Fails if the put `call`, whose block `key` is absent, has or may have taken effect before.
    pub fn check_put(
        &self,
        call: CallId,
        key: &BlockKey,
        is_journaled: bool,
        now: Timestamp,
    ) -> Result<()> {
        let sent_at =
            Timestamp(now.0.saturating_sub(call.age_millis.saturating_add(TRANSIT_MARGIN_MILLIS)));
        let is_deleted_since = |hash: u64| {
            self.delete_times.get(get_bucket(hash)).is_some_and(|&time| time >= sent_at)
        };
        let predates_restart =
            Timestamp(now.0.saturating_sub(call.age_millis)) < self.incomplete_until;
        let may_be_forgotten =
            self.puts.evicted_until >= sent_at || predates_restart && !is_journaled;
        let may_be_deleted = predates_restart
            || is_deleted_since(key.stable_hash())
            || is_deleted_since(hash_app(&key.app));
        let certainty = match self.get_result(call) {
            Some(_) => "has",
            None if call.repeated && may_be_forgotten && may_be_deleted => "may have",
            None => return Ok(()),
        };
        Err(ErrorKind::Unavailable.because(format!(
            "this put of {key} {certainty} been done before, and the block has gone since"
        )))
    }

    /// Records that calls before `now` are only known if they were journaled.
    pub(crate) fn mark_restart(&mut self, now: Timestamp) {
        self.incomplete_until = now;
    }

    /// Records that blocks of `selector` were deleted at `now`.
    pub fn record_delete_time(&mut self, selector: &Selector, now: Timestamp) {
        self.delete_times.resize(DELETE_BUCKET_COUNT, Timestamp::default());
        match selector {
            Selector::Block(key) => self.delete_times[get_bucket(key.stable_hash())] = now,
            Selector::Family(app, _) | Selector::App(app) => {
                self.delete_times[get_bucket(hash_app(app))] = now
            }
            Selector::Everything => self.delete_times.fill(now),
        }
    }

    /// Records that a call has taken effect at `now`.
    pub fn insert(
        &mut self,
        CallRecord { call, delete_number, deleted_count }: CallRecord,
        now: Timestamp,
    ) {
        let class = match delete_number {
            _ if call.repeated => &mut self.retried_calls,
            Some(_) => &mut self.deletes,
            None => &mut self.puts,
        };
        if class.results.insert(call.id, (delete_number.unwrap_or(0), deleted_count)).is_none() {
            class.insertion_order.push_back((call.id, now));
        }
        if class.insertion_order.len() == MAX_CALLS_PER_CLASS
            && let Some((oldest_id, inserted_at)) = class.insertion_order.pop_front()
        {
            class.evicted_until = inserted_at;
            class.results.remove(&oldest_id);
        }
    }

    /// Returns the records that rebuild the cache.
    pub(crate) fn list_records(&self) -> impl Iterator<Item = CallRecord> {
        let classes = [
            (&self.puts, false, false),
            (&self.deletes, true, false),
            (&self.retried_calls, true, true),
        ];
        classes.into_iter().flat_map(|(class, has_number, repeated)| {
            class.insertion_order.iter().map(move |&(id, _)| {
                let (number, deleted_count) = class.results[&id];
                CallRecord {
                    call: CallId { id, repeated, age_millis: 0 },
                    delete_number: has_number.then_some(number),
                    deleted_count,
                }
            })
        })
    }
}
