//! Answers the requests about a whole cluster. A member passes them on to its master and adds its own
//! private blocks. A node by itself answers as a cluster of one.

use std::sync::Arc;

use blockyard_core::{App, BlockKey, CopyStatus, ErrorKind, Result};
use blockyard_net::messages::{
    AppLifetime, AppQuota, Audit, BlockStatus, ClusterStatus, Drain, Forget, Greeting, Hello, List,
    Listing, LocateMaps, NextEvents, OpenShuffle, Peer, Recall, Remove, Search, Stat, Status,
    Subscribe, Tally, Usage, WorkerStatus,
};
use blockyard_net::{Endpoint, Method, Reply, Request};
use blockyard_store::offload;
use futures_util::future::join_all;

use crate::Worker;
use crate::member::Member;
use crate::worker::describe_replica;

impl Worker {
    pub(crate) fn in_cluster(&self) -> Result<&Arc<Member>> {
        let alone = || ErrorKind::Invalid.because("this store is in no cluster");
        self.member.as_ref().ok_or_else(alone)
    }

    pub(crate) async fn answer_about_cluster(&self, request: &Request) -> Result<Reply> {
        match request.kind {
            Hello::KIND => Ok(Reply::new(&self.greeting(&request.decode()?).await)),
            Stat::KIND => Ok(Reply::new(&self.stat(request.decode()?).await?)),
            List::KIND => Ok(Reply::new(&self.list(request.decode()?).await?)),
            Status::KIND => Ok(Reply::new(&self.status().await?)),
            Remove::KIND => Ok(Reply::new(&self.remove(request.decode()?).await?)),
            OpenShuffle::KIND => Ok(Reply::new(&self.open_shuffle(&request.decode()?).await?)),
            LocateMaps::KIND => Ok(Reply::new(&self.locate_maps(&request.decode()?).await?)),
            Recall::KIND => Ok(Reply::new(&self.recall(request.decode()?).await?)),
            Audit::KIND => Ok(Reply::new(&self.audit(request.decode()?).await?)),
            AppQuota::KIND if self.member.is_none() => Err(ErrorKind::Invalid
                .because("this store is in no cluster, and was not opened with a quota")),
            AppQuota::KIND => self.pass_on::<AppQuota>(request).await,
            AppLifetime::KIND => self.pass_on::<AppLifetime>(request).await,
            Search::KIND => self.pass_on::<Search>(request).await,
            Tally::KIND => self.pass_on::<Tally>(request).await,
            Drain::KIND => self.pass_on::<Drain>(request).await,
            Forget::KIND => self.pass_on::<Forget>(request).await,
            Subscribe::KIND => {
                Ok(Reply::default()
                    .holding(self.in_cluster()?.open_at_master(&Subscribe {}).await?.1))
            }
            NextEvents::KIND => {
                Ok(Reply::new(&request.target::<Endpoint>()?.ask(&NextEvents {}).await?))
            }
            _ => Err(request.unknown()),
        }
    }

    /// The master gets to hear of this worker's changes first.
    async fn pass_on<M: Method>(&self, request: &Request) -> Result<Reply> {
        let member = self.in_cluster()?;
        member.report_changes(false).await;
        Ok(Reply::new(&member.ask_master(&request.decode::<M>()?).await?))
    }

    pub(crate) async fn greeting(&self, hello: &Hello) -> Greeting {
        match &self.member {
            Some(member) => member.greeting(hello).await,
            None => Greeting { serving: true, ..Greeting::default() },
        }
    }

    /// Whether this worker answers for a copy, and not a master.
    fn answers_for(&self, copy: &CopyStatus) -> bool {
        copy.private || self.member.is_none()
    }

    fn as_peer(&self) -> Peer {
        Peer { name: self.node.name().to_owned(), ..Peer::default() }
    }

    fn describe_local_block(&self, replica: &CopyStatus) -> BlockStatus {
        describe_replica(&self.node, replica, self.as_peer())
    }

    async fn stat(&self, mut request: Stat) -> Result<Listing> {
        let (app, mut blocks, mut elsewhere) = (App::new(&request.app)?, Vec::new(), Vec::new());
        for name in std::mem::take(&mut request.names) {
            let key = BlockKey { app: app.clone(), id: name.parse()? };
            match self.node.stat((&key).into())?.filter(|copy| self.answers_for(copy)) {
                Some(copy) => blocks.push(self.describe_local_block(&copy)),
                None => elsewhere.push((name, key)),
            }
        }
        let Some(member) = self.member.as_ref().filter(|_| !elsewhere.is_empty()) else {
            return Ok(Listing { blocks, ..Listing::default() });
        };
        let (names, keys): (Vec<_>, Vec<_>) = elsewhere.into_iter().unzip();
        let survey = async |private| {
            join_all(keys.iter().map(|key| member.survey(key, private, usize::MAX))).await
        };
        if request.survey {
            let found = survey(true).await;
            // A block that no worker reports may be on one that is down.
            let unreported = names.into_iter().zip(&found).filter(|(_, block)| block.is_none());
            let names = Vec::from_iter(unreported.map(|(name, _)| name));
            if !names.is_empty() {
                member.report_changes(false).await;
                let listing = member.ask_master(&Stat { names, survey: false, ..request }).await?;
                blocks.extend(listing.blocks);
            }
            blocks.extend(found.into_iter().flatten());
        } else {
            member.report_changes(false).await;
            blocks.extend(match member.ask_master(&Stat { names, ..request }).await {
                Ok(listing) => listing.blocks,
                // The workers can tell that a block exists, but not that it does not.
                Err(error) => {
                    survey(false).await.into_iter().collect::<Option<_>>().ok_or(error)?
                }
            });
        }
        Ok(Listing { blocks, ..Listing::default() })
    }

    async fn list(&self, request: List) -> Result<Listing> {
        let mut listing = Listing::default();
        if let Some(member) = &self.member {
            member.report_changes(false).await;
            listing = member.ask_master(&request).await?;
            if self.node.usage()?.private_blocks == 0 {
                return Ok(listing);
            }
        }
        let (node, app, last) =
            (Arc::clone(&self.node), App::new(&request.app)?, listing.after.clone());
        let on_page = move |name: &str| {
            name.starts_with(&request.prefix)
                && *name > *request.after
                && last.as_deref().is_none_or(|last| name <= last)
        };
        let own = offload(move || node.list(&app, on_page)).await?;
        let own = own.iter().filter(|copy| self.answers_for(copy));
        // A private block hides a shared one of its name, as it does in a get.
        let mut blocks = Vec::from_iter(own.map(|copy| self.describe_local_block(copy)));
        blocks.append(&mut listing.blocks);
        blocks.sort_by(|one, other| one.name.cmp(&other.name));
        blocks.dedup_by(|next, kept| next.name == kept.name);
        Ok(Listing { blocks, ..listing })
    }

    async fn status(&self) -> Result<ClusterStatus> {
        if let Some(member) = &self.member {
            member.report_changes(true).await;
            return member.ask_master(&Status {}).await;
        }
        let (usage, under_replicated) = (self.node.usage()?, self.node.wanting_copies());
        let own = Usage::new(usage, self.node.activity().uptime());
        let workers = vec![WorkerStatus { peer: self.as_peer(), usage: own }];
        Ok(ClusterStatus { blocks: usage.blocks - usage.private_blocks, under_replicated, workers })
    }

    async fn remove(&self, request: Remove) -> Result<u64> {
        let selector = request.selector.checked()?;
        let shared = match &self.member {
            Some(member) => member.ask_master(&request).await?,
            None => 0,
        };
        if let Some(deleted_count) = self.local_calls.get_deleted_count(request.call) {
            return Ok(shared + deleted_count);
        }
        let selected = |copy: &CopyStatus| {
            self.answers_for(copy)
                && request.generation.is_none_or(|generation| generation == copy.generation)
        };
        let deleted_count =
            self.unregistering(&selector, self.node.remove_if(&selector, selected)).await?;
        self.local_calls.record_delete(request.call, &selector, deleted_count);
        Ok(shared + deleted_count)
    }
}
