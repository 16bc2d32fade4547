//! Getting a block in a cluster: the worker's own copy, and then every other, nearest first.

use std::sync::Arc;

use blockyard_core::{BlockKey, ByteRange, Error, ErrorKind, Result, Scope, Source};
use blockyard_master::placement::distance;
use blockyard_net::messages::{BlockStatus, EXTERNAL_HOLDER, Holder};
use blockyard_store::Block;
use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use parking_lot::Mutex;

use super::lease::Lease;
use super::{LONG_PATIENCE, Member, SHORT_PATIENCE};
use crate::reader::{Failover, Opened};
use crate::worker::open_on;
use crate::{Reader, Wanted};

/// How often a get asks where a block is, while it finds the block gone from where it was said to be.
const MAX_LOOKUPS: usize = 4;

/// The fetches of whole blocks that are under way.
pub(super) type Flights = Mutex<HashMap<BlockKey, WeakShared<BoxFuture<'static, Result<Fetched>>>>>;

#[derive(Clone)]
pub(super) enum Fetched {
    /// With its generation.
    Block(Block, u64),
    Absent,
    /// The caller has to fetch the block for itself.
    Unshared,
}

/// Takes a fetch off the list, however it ends.
struct Landing(Arc<Member>, BlockKey);

impl Drop for Landing {
    fn drop(&mut self) {
        self.0.flights.lock().remove(&self.1);
    }
}

impl Member {
    /// A block of up to `gather_len` bytes may be fetched whole, and once for all who want it.
    pub(crate) async fn open(
        self: &Arc<Self>,
        wanted: Wanted,
        gather_len: u64,
    ) -> Result<Option<Reader>> {
        let search = Search::new(self, wanted);
        let Wanted { key, range, scope, generation, .. } = &search.wanted;
        if *scope == Scope::Local {
            let opened = self.open_own(&search.wanted).await?;
            if opened.is_none() && generation.is_some() {
                self.correct_master(key).await;
            }
            return Ok(opened.map(|opened| opened.alone(&self.allocate)));
        }
        // Without a lease, the master has to say whether the own copy is still good.
        if *scope == Scope::Anywhere && (self.lease.covers_any() || self.is_private(key)) {
            match self.open_own(&search.wanted).await {
                Ok(Some(opened)) => return Ok(Some(search.reader(opened, self.me.id))),
                Err(error) if error.kind() == ErrorKind::Invalid || self.is_private(key) => {
                    return Err(error);
                }
                Err(error) => return search.after_failure(self.me.id, error).open().await,
                Ok(None) => {}
            }
        }
        if (*range, *scope, *generation) == (ByteRange::ALL, Scope::Anywhere, None) {
            match self.fetch_merged(key, gather_len).await? {
                Fetched::Block(block, _) => {
                    return Ok(Some(block.into()));
                }
                Fetched::Absent => return Ok(None),
                Fetched::Unshared => {}
            }
        }
        search.open().await
    }

    fn is_private(&self, key: &BlockKey) -> bool {
        self.node.stat(key.into()).is_ok_and(|copy| copy.is_some_and(|copy| copy.private))
    }

    async fn open_own(&self, wanted: &Wanted) -> Result<Option<Opened>> {
        let covers =
            if wanted.generation.is_some() { Lease::covers_named } else { Lease::covers_any };
        if !covers(&self.lease) && !self.is_private(&wanted.key) {
            self.wait_for_lease(covers).await?;
        }
        // The node would wait for a copy that is being written, but others may have the block already.
        if !self.node.holds((&wanted.key).into()) && self.fence.is_receiving(&wanted.key) {
            return Ok(None);
        }
        let opened = open_on(&self.node, wanted).await?;
        match opened {
            Some(replica)
                if wanted.generation.is_none()
                    && self.uncommitted.contains((&wanted.key).into()) =>
            {
                Ok(Box::pin(self.may_be_committed(&wanted.key, replica.generation))
                    .await?
                    .then_some(replica))
            }
            opened => Ok(opened),
        }
    }

    /// Waits for the put of `key` to end, and returns `false` if it has not committed `generation`.
    async fn may_be_committed(&self, key: &BlockKey, generation: u64) -> Result<bool> {
        if !self.in_contact() || self.is_private(key) {
            return Ok(true);
        }
        match self.listed(key).await {
            Ok(block) => Ok(block.is_some_and(|block| block.generation == generation)),
            Err(_) if !self.in_contact() && self.lease.covers_any() => Ok(true),
            Err(error) => Err(error),
        }
    }

    async fn fetch_merged(self: &Arc<Self>, key: &BlockKey, gather_len: u64) -> Result<Fetched> {
        let (flight, leads) = {
            let mut flights = self.flights.lock();
            flights
                .get(key)
                .and_then(WeakShared::upgrade)
                .map(|flight| (flight, false))
                .unwrap_or_else(|| {
                    let flight = fetch_whole(Landing(Arc::clone(self), key.clone()), gather_len)
                        .boxed()
                        .shared();
                    flights.extend(flight.downgrade().map(|weak| (key.clone(), weak)));
                    (flight, true)
                })
        };
        let fetched = flight.await;
        if leads {
            return fetched;
        }
        // The fetch began before this get did, and a removal or a put may have come in between.
        let Fetched::Block(block, generation) = fetched? else { return Ok(Fetched::Unshared) };
        let nothing_of_it = Wanted {
            range: ByteRange::new(0..0),
            generation: Some(generation),
            in_place: true,
            ..Wanted::new(key.clone())
        };
        let still_there = Search::new(self, nothing_of_it).open().await?.is_some();
        Ok(if still_there { Fetched::Block(block, generation) } else { Fetched::Unshared })
    }
}

async fn fetch_whole(landing: Landing, gather_len: u64) -> Result<Fetched> {
    let Landing(member, key) = &landing;
    Ok(match Search::new(member, Wanted::new(key.clone())).open().await? {
        None => Fetched::Absent,
        Some(reader) if reader.remaining() > gather_len => Fetched::Unshared,
        Some(reader) => {
            let generation = reader.generation;
            Fetched::Block(reader.rest().await?, generation)
        }
    })
}

/// One get's way through a block's copies.
pub(super) struct Search {
    member: Arc<Member>,
    wanted: Wanted,
    /// Where to look first, in place of the cache.
    pub(super) located: Option<Arc<BlockStatus>>,
    /// The worker whose copy is being read.
    current: u64,
    failed: Vec<u64>,
    failure: Option<Error>,
}

impl Search {
    pub(super) fn new(member: &Arc<Member>, wanted: Wanted) -> Self {
        Self {
            member: Arc::clone(member),
            wanted,
            located: None,
            current: 0,
            failed: Vec::new(),
            failure: None,
        }
    }

    /// A copy that may come back counts for more than one that is known to be damaged.
    fn note_failure(&mut self, worker: u64, error: Error) {
        self.failed.push(worker);
        self.failure =
            self.failure.take().filter(|first| first.kind() != ErrorKind::Corrupt).or(Some(error));
    }

    fn after_failure(mut self, worker: u64, error: Error) -> Self {
        self.note_failure(worker, error);
        self
    }

    pub(super) async fn open(mut self) -> Result<Option<Reader>> {
        let (opened, worker) = (self.next_copy().await?, self.current);
        Ok(opened.map(|opened| self.reader(opened, worker)))
    }

    fn reader(mut self, opened: Opened, worker: u64) -> Reader {
        let member = Arc::clone(&self.member);
        (self.current, self.wanted.generation) = (worker, Some(opened.generation));
        opened.into_reader(&member.allocate, || Some(Box::new(self)))
    }

    async fn next_copy(&mut self) -> Result<Option<Opened>> {
        // The external store would not say that a block has expired, or that an object is an orphan.
        let cached = || {
            self.member
                .locations
                .lock()
                .get(&self.wanted.key)
                .filter(|block| !block.external || !self.member.in_contact())
        };
        let known = self.located.take().or_else(cached);
        if let Some(block) =
            known.filter(|block| !self.member.node.clock().has_passed(block.expires_at()))
            && let Round::Found(opened) = self.try_holders(&block).await?
        {
            return Ok(Some(opened));
        }
        for _ in 0..MAX_LOOKUPS {
            let located = Box::pin(self.member.locate(&self.wanted.key)).await;
            let located = located.map_err(|error| self.failure.clone().unwrap_or(error))?;
            let Some(block) = located else { return Ok(None) };
            match self.try_holders(&block).await? {
                Round::Found(opened) => return Ok(Some(opened)),
                Round::Moved => {}
                Round::Exhausted
                    if block.holders.iter().any(|it| it.peer.lost) && self.is_wanted(&block) =>
                {
                    let names = Vec::from_iter(
                        block.holders.iter().filter(|it| it.peer.lost).map(|it| &it.peer.name),
                    );
                    let why = format!(
                        "{} has no good copy but on lost workers: {names:?}",
                        self.wanted.key
                    );
                    return Err(ErrorKind::Unavailable.because(why));
                }
                Round::Exhausted if !self.is_wanted(&block) => return Ok(None),
                Round::Exhausted if !block.missing_from.is_empty() && self.failure.is_none() => {
                    return Err(ErrorKind::Unavailable.because(format!(
                        "{} is missing from the directories of workers {:?}; restore them, put \
                         the same content again, or remove the block",
                        self.wanted.key, block.missing_from
                    )));
                }
                Round::Exhausted => return self.failure.clone().map_or(Ok(None), Err),
            }
        }
        let restless = || {
            ErrorKind::Unavailable.because(format!("{} is not where it is listed", self.wanted.key))
        };
        Err(self.failure.clone().unwrap_or_else(restless))
    }

    fn is_wanted(&self, block: &BlockStatus) -> bool {
        self.wanted.generation.is_none_or(|generation| generation == block.generation)
    }

    async fn try_holders(&mut self, block: &BlockStatus) -> Result<Round> {
        let (member, mut round) = (Arc::clone(&self.member), Round::Exhausted);
        let untried = |Holder { peer, .. }: &&Holder| {
            let excluded = self.wanted.scope == Scope::Remote && peer.id == member.me.id;
            self.is_wanted(block) && !peer.lost && !excluded && !self.failed.contains(&peer.id)
        };
        let doubtful = |it: &Holder| it.damaged || !it.peer.ready || member.is_suspect(&it.peer);
        let mut holders =
            Vec::from_iter(block.holders.iter().filter(untried).map(|it| (doubtful(it), &it.peer)));
        // At random among equals, to spread the readers.
        fastrand::shuffle(&mut holders);
        holders.sort_by_key(|&(doubtful, peer)| {
            (doubtful, peer.id != member.me.id, distance(&member.me, peer))
        });

        let wanted = Wanted {
            scope: Scope::Local,
            generation: Some(block.generation),
            ..self.wanted.clone()
        };
        let last_hope =
            holders.iter().rposition(|&(doubtful, _)| !doubtful).or(holders.len().checked_sub(1));
        for (position, &(_, peer)) in holders.iter().enumerate() {
            let patience =
                Some(if last_hope == Some(position) { LONG_PATIENCE } else { SHORT_PATIENCE });
            let opened = if peer.id == member.me.id {
                Box::pin(member.open_own(&wanted)).await
            } else {
                let connection = member.connection(peer);
                let opened =
                    connection.while_alive(patience, connection.open(&wanted, patience)).await;
                opened.flatten().map(|it| it.map(|it| Opened { source: Source::Network, ..it }))
            };
            match opened {
                Ok(Some(opened)) => {
                    self.current = peer.id;
                    return Ok(Round::Found(Opened { generation: block.generation, ..opened }));
                }
                Ok(None) if peer.id == member.me.id => {
                    round = (member.correct_master(&wanted.key).await, Round::Moved).1
                }
                Ok(None) => round = Round::Moved,
                Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
                Err(error) => self
                    .note_failure(peer.id, error.context(format_args!("worker {:?}", peer.name))),
            }
        }
        if block.external && self.is_wanted(block) && !self.failed.contains(&EXTERNAL_HOLDER) {
            // An object is deleted before its removal returns, so a stale location finds none.
            match Box::pin(member.external()?.reader(&wanted.key, block.generation, wanted.range))
                .await
            {
                Ok(reader) => {
                    return Ok((self.current = EXTERNAL_HOLDER, Round::Found(reader.into())).1);
                }
                Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    (self.failure, round) = (self.failure.take().or(Some(error)), Round::Moved);
                }
                Err(error) => self.note_failure(EXTERNAL_HOLDER, error),
            }
        }
        Ok(round)
    }
}

/// How trying the listed holders has ended.
enum Round {
    Found(Opened),
    /// One of them has the block no more, so the list may be out of date.
    Moved,
    Exhausted,
}

impl Failover for Search {
    fn reopen(&mut self, cause: Error) -> BoxFuture<'_, Result<Opened>> {
        Box::pin(async move {
            self.note_failure(self.current, cause.clone());
            // Bringing all of it into memory would hold up a read that is under way.
            self.wanted.in_place = true;
            self.next_copy().await?.ok_or(cause)
        })
    }
}
