//! Sending a put's other copies to peers, all at once, and replacing the peers that fail.

use std::sync::Arc;

use blockyard_core::{BlockKey, Error, ErrorKind, Result};
use blockyard_master::placement::Placer;
use blockyard_net::messages::{Mandate, Peer, Put, Receipt, Stored};
use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{LONG_PATIENCE, Member, Peers, SHORT_PATIENCE};
use crate::Wanted;
use crate::connection::{Connection, Patience};
use crate::remote_writer::RemoteWriter;
use crate::worker::open_on;

pub(super) struct Replicas {
    member: Arc<Member>,
    key: BlockKey,
    put: Put,
    peers: Arc<Peers>,
    /// The workers that have the block already, at some level.
    holders: Vec<u64>,
    wanted: usize,
    attempts: Mutex<Attempts>,
    /// The peers that get each piece as it comes.
    streams: Vec<(Target, RemoteWriter)>,
}

#[derive(Default)]
struct Attempts {
    /// Positions in the list of peers.
    chosen: Vec<usize>,
    failures: Vec<(usize, Error)>,
    receipts: Vec<Receipt>,
}

struct Target {
    peer: usize,
    connection: Arc<Connection>,
    patience: Patience,
    put: Put,
}

impl Target {
    async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.connection.while_alive(self.patience, work).await?
    }
}

impl Replicas {
    /// `put` has a mandate for the writer's own copy, and `wanted` more are to be made.
    pub(super) fn new(
        member: &Arc<Member>,
        key: &BlockKey,
        put: Put,
        holders: Vec<u64>,
        wanted: usize,
    ) -> Self {
        let (member, key, peers) = (Arc::clone(member), key.clone(), member.peers());
        Self {
            member,
            key,
            put,
            peers,
            holders,
            wanted,
            attempts: Mutex::default(),
            streams: Vec::new(),
        }
    }

    fn choose(&self) -> Option<Target> {
        let (member, list, attempts) = (&self.member, &self.peers.list, &mut *self.attempts.lock());
        if attempts.failures.len() > member.settings.replication_failures {
            return None;
        }
        let failed = Vec::from_iter(attempts.failures.iter().map(|(peer, _)| list[*peer].id));
        let open = list.iter().filter(|it| it.takes_copies() && !failed.contains(&it.id));
        let placed =
            [&member.me].into_iter().chain(attempts.chosen.iter().map(|&peer| &list[peer]));
        let mut placer = Placer::new(&self.key, placed.collect());
        let answers = |peer: &&Peer| !member.is_suspect(peer);
        let peer = placer
            .pick(open.clone().filter(|it| self.holders.contains(&it.id)).filter(answers))
            .or_else(|| placer.pick(open.clone().filter(answers)))
            .or_else(|| placer.pick(open.clone()))?;
        let patience =
            Some(if open.count() > 1 + self.wanted { SHORT_PATIENCE } else { LONG_PATIENCE });
        let mandate = self.put.mandate.map(|mandate| Mandate { worker: peer.id, ..mandate });
        let position = list.iter().position(|it| it.id == peer.id)?;
        attempts.chosen.push(position);
        Some(Target {
            peer: position,
            connection: member.connection(peer),
            patience,
            put: Put { mandate, ..self.put.clone() },
        })
    }

    /// Keeps a result, or notes that its peer has failed.
    fn check<T>(&self, target: &Target, result: Result<T>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => {
                error.context(format_args!("worker {:?}", self.peers.list[target.peer].name))
            }
        };
        tracing::debug!("no copy of {} on {}", self.key, error.message());
        let mut attempts = self.attempts.lock();
        attempts.chosen.retain(|&peer| peer != target.peer);
        attempts.failures.push((target.peer, error));
        None
    }

    fn count(&self, target: &Target, stored: Result<Stored>) -> bool {
        let no_receipt = || ErrorKind::Invalid.because("it gave no receipt");
        let receipt =
            self.check(target, stored.and_then(|stored| stored.receipt.ok_or_else(no_receipt)));
        receipt.map(|receipt| self.attempts.lock().receipts.push(receipt)).is_some()
    }

    /// Opens the peers' writers, for a block that comes in pieces.
    pub(super) async fn open_streams(&mut self) {
        let open = async || {
            while let Some(target) = self.choose() {
                if let Some(writer) =
                    self.check(&target, target.run(target.connection.writer(&target.put)).await)
                {
                    return Some((target, writer));
                }
            }
            None
        };
        self.streams =
            join_all((0..self.wanted).map(|_| open())).await.into_iter().flatten().collect();
    }

    /// A peer that fails here is replaced at the end, from the writer's own copy.
    pub(super) async fn write(&mut self, piece: &Bytes) {
        let mut streams = std::mem::take(&mut self.streams);
        let writes =
            streams.iter_mut().map(|(target, writer)| target.run(writer.write(piece.clone())));
        let mut results = join_all(Vec::from_iter(writes)).await.into_iter();
        streams.retain(|(target, _)| {
            results.next().and_then(|result| self.check(target, result)).is_some()
        });
        self.streams = streams;
    }

    pub(super) async fn finish_streams(&mut self) {
        let (streams, this) = (std::mem::take(&mut self.streams), &*self);
        let finish = |(target, writer): (Target, RemoteWriter)| async move {
            this.count(&target, target.run(writer.finish(Bytes::new())).await);
        };
        join_all(Vec::from_iter(streams.into_iter().map(finish))).await;
    }

    /// Makes the copies that are still missing, from `bytes` or else from the writer's own copy.
    pub(super) async fn complete(&self, bytes: Option<&Bytes>) {
        let make_one = async || {
            while let Some(target) = self.choose() {
                let stored = match bytes {
                    Some(bytes) => {
                        target.run(target.connection.put(&target.put, bytes.clone())).await
                    }
                    None => Box::pin(target.run(self.send_own_copy(&target))).await,
                };
                if self.count(&target, stored) {
                    break;
                }
            }
        };
        let missing = self.wanted - self.attempts.lock().receipts.len();
        join_all((0..missing).map(|_| make_one())).await;
    }

    async fn send_own_copy(&self, target: &Target) -> Result<Stored> {
        let generation = self.put.mandate.map(|mandate| mandate.generation);
        let wanted = Wanted { generation, in_place: true, ..Wanted::new(self.key.clone()) };
        let gone = || ErrorKind::Unavailable.because("the first copy is gone already");
        let mut reader = open_on(&self.member.node, &wanted)
            .await?
            .ok_or_else(gone)?
            .alone(&self.member.allocate);
        let mut writer = target.connection.writer(&target.put).await?;
        while let Some(piece) = reader.next().await? {
            writer.write(piece).await?;
        }
        writer.finish(Bytes::new()).await
    }

    /// The peers' receipts, if with the writer's own they are at least `least`.
    pub(super) fn receipts(self, least: u8) -> Result<Vec<Receipt>> {
        let Attempts { receipts, failures, .. } = self.attempts.into_inner();
        let made = receipts.len() + 1;
        let Some((_, last)) = failures.last().filter(|_| made < least.into()) else {
            return if made < least.into() {
                Err(Error::too_few_workers(least, made))
            } else {
                Ok(receipts)
            };
        };
        let all_full = failures.iter().all(|(_, error)| error.kind() == ErrorKind::NoSpace);
        let kind = if all_full { ErrorKind::NoSpace } else { ErrorKind::Unavailable };
        Err(kind.because(format!(
            "only {made} of {least} copies of {} could be made, so none is kept; run more workers \
             (--workers) or accept fewer copies (--min-copies); {}",
            self.key,
            last.message()
        )))
    }
}
