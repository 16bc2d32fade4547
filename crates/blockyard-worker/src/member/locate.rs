//! Finding out who holds a block: from memory, from the master, or from the workers themselves.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{BlockKey, Result, StorageLevel, Timestamp};
use blockyard_net::Endpoint;
use blockyard_net::messages::{BlockStatus, Coded, Inspect, Inspected, Peer, Stat};
use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use super::lease::Lease;
use super::master_calls::CallClass;
use super::{LONG_PATIENCE, Member, SHORT_PATIENCE};
use crate::worker::describe_replica;

/// The cache holds up to twice this many blocks.
const CACHE_LEN: usize = 8192;
/// How long the master may take before the workers are asked too.
const SURVEY_AFTER: Duration = Duration::from_secs(1);

/// Recent answers. They need no invalidation: a holder is asked for a generation, and says if it has
/// that no more.
#[derive(Default)]
pub(super) struct LocationCache {
    recent: HashMap<BlockKey, Arc<BlockStatus>>,
    older: HashMap<BlockKey, Arc<BlockStatus>>,
}

impl LocationCache {
    pub(super) fn get(&mut self, key: &BlockKey) -> Option<Arc<BlockStatus>> {
        if let Some(block) = self.recent.get(key) {
            return Some(Arc::clone(block));
        }
        self.older.remove(key).inspect(|block| self.set(key, Some(block)))
    }

    fn set(&mut self, key: &BlockKey, block: Option<&Arc<BlockStatus>>) {
        self.older.remove(key);
        let Some(block) = block else { return drop(self.recent.remove(key)) };
        if self.recent.len() == CACHE_LEN {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(key.clone(), Arc::clone(block));
    }
}

impl Member {
    /// What the master says of a block, once any put of it has ended.
    pub(super) async fn listed(&self, key: &BlockKey) -> Result<Option<BlockStatus>> {
        let attempt = |wait_millis| async move {
            let (app, names) = (key.app.to_string(), vec![key.id.to_string()]);
            let stat = &Stat { app, names, wait_millis: Some(wait_millis), survey: false };
            let call = |master: Arc<Endpoint>| async move { master.ask(stat).await };
            let mut listing = self.with_master(CallClass::for_wait(wait_millis), call).await?;
            Ok((!listing.busy).then(|| listing.blocks.pop()))
        };
        self.lookup_queue.wait_for(key, self.node.write_wait(), attempt).await
    }

    /// Who holds a block now. Only the master can say that nobody does.
    pub(super) async fn locate(&self, key: &BlockKey) -> Result<Option<Arc<BlockStatus>>> {
        let survey = || Box::pin(self.survey(key, false, 1));
        let found_without_master = async {
            if self.in_contact() {
                sleep(SURVEY_AFTER).await;
            }
            survey().await
        };
        let block = tokio::select! {
            biased;
            listed = self.listed(key) => match listed {
                Ok(block) => block,
                Err(error) => Some(survey().await.ok_or(error)?),
            },
            // The other holders are left out, so this is not worth remembering.
            Some(block) = found_without_master => return Ok(Some(Arc::new(block))),
        };
        let block = block.map(Arc::new);
        self.locations.lock().set(key, block.as_ref());
        Ok(block)
    }

    /// Asks every worker for its copy, until `enough` have one.
    pub(crate) async fn survey(
        &self,
        key: &BlockKey,
        private: bool,
        enough: usize,
    ) -> Option<BlockStatus> {
        let peers = self.peers();
        let asked =
            peers.list.iter().filter(|peer| !peer.lost).map(|peer| self.inspect(peer, key, false));
        let (mut answers, mut found) = (FuturesUnordered::from_iter(asked), None::<BlockStatus>);
        while let Some(answer) = answers.next().await {
            let Some(mut copy) =
                answer.ok().and_then(|it| it.status).filter(|it| private || !it.private)
            else {
                continue;
            };
            match &mut found {
                Some(block) if block.generation == copy.generation => {
                    block.holders.append(&mut copy.holders)
                }
                Some(block) if block.generation > copy.generation => {}
                _ => found = Some(copy),
            }
            let intact =
                found.iter().flat_map(|block| &block.holders).filter(|holder| !holder.damaged);
            if intact.count() >= enough {
                break;
            }
        }
        found
    }

    pub(super) async fn inspect(
        &self,
        peer: &Peer,
        key: &BlockKey,
        verify: bool,
    ) -> Result<Inspected> {
        if peer.id == self.me.id {
            return self.inspect_own(key, verify).await;
        }
        let (connection, inspect) = (self.connection(peer), Inspect { key: key.into(), verify });
        let patience = if verify { LONG_PATIENCE } else { SHORT_PATIENCE };
        let mut inspected =
            connection.while_alive(Some(patience), connection.call(&inspect)).await??.message;
        // Whoever has taken over the address does not speak for this worker.
        inspected
            .status
            .take_if(|copy| copy.holders.iter().any(|holder| holder.peer.id != peer.id));
        Ok(inspected)
    }

    pub(crate) async fn inspect_own(&self, key: &BlockKey, verify: bool) -> Result<Inspected> {
        self.wait_for_lease(Lease::covers_any).await?;
        // Before the copy is looked at. A trim that starts later will find the asker's own mark.
        let mut inspected =
            Inspected { leaving: self.leaving.lock().contains(key), ..Inspected::default() };
        let copy = if verify {
            self.node.inspect(key.into()).await?.map(|(copy, _)| copy)
        } else {
            // Without the master, the put of an uncommitted replica may have been acknowledged.
            self.node
                .stat(key.into())?
                .filter(|_| !self.uncommitted.contains(key.into()) || !self.in_contact())
        };
        if verify && copy.as_ref().is_none_or(|copy| copy.private) {
            self.correct_master(key).await;
        }
        let me = Peer { ready: true, ..self.me.clone() };
        inspected.status = copy.map(|copy| describe_replica(&self.node, &copy, me));
        Ok(inspected)
    }

    /// Someone was sent here for a copy that is not here, and is about to ask the master again.
    pub(super) async fn correct_master(&self, key: &BlockKey) {
        if self.in_contact() {
            self.node.changes().note([key.clone()]);
            Box::pin(self.report_changes(false)).await;
        }
    }
}

/// Whether a copy is intact, is of the block and at the level that is wanted, and lives long enough.
pub(super) fn is_sound(
    copy: &BlockStatus,
    generation: u64,
    level: StorageLevel,
    expiry: Timestamp,
) -> bool {
    let strong = StorageLevel::from_code(copy.level).is_ok_and(|it| it.merge(level) == it);
    strong
        && copy.generation == generation
        && copy.expires_at() >= expiry
        && !copy.private
        && copy.holders.iter().all(|it| !it.damaged)
}
