//! A put in a cluster: claim the name, store the copies, and commit.
//!
//! If the name holds a block, the bytes are compared with it before any copy is finished, and the put
//! keeps the block's generation unless it replaces a block that has no valid replica.

use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{
    BlockKey, Durability, Error, ErrorKind, Lifetime, Placement, PutOptions, PutResult, Result,
};
use blockyard_net::messages::{Claim, Claimed, Commit, EXTERNAL_HOLDER, Mandate, Put, Receipt};
use blockyard_net::{CallId, Endpoint};
use blockyard_store::Key;
use bytes::Bytes;
use futures_util::future::{OptionFuture, join};
use tokio::time::timeout;

use super::compare::{Comparison, create_unreachable_error};
use super::lease::Lease;
use super::master_calls::CallClass;
use super::replicas::Replicas;
use super::{CONTACT_WAIT, Incoming, Member};
use crate::writer::Last;

/// How often a put claims its name again, when the block that had it turns out to be gone.
const MAX_CLAIMS: usize = 4;

pub(crate) struct ClusterWriter {
    claim: ClaimGuard,
    options: PutOptions,
    call: Option<CallId>,
    received: u64,
    /// `None` before the first byte, and after a write that failed or was cancelled.
    copies: Option<Copies>,
}

pub(super) struct ClaimGuard {
    member: Arc<Member>,
    key: BlockKey,
    pub(super) claimed: Claimed,
    /// `None` once it has ended.
    held: Option<Endpoint>,
    /// Whether a copy may have been stored.
    pub(super) dirty: bool,
}

struct Copies {
    comparison: Option<Box<Comparison>>,
    /// `None` if the block that has the name needs nothing more.
    own: Option<Incoming>,
    others: Option<Box<Replicas>>,
    least: u8,
}

impl ClaimGuard {
    /// Acquires the write lock of `key` as `request` describes, and waits up to `max_wait` for it.
    pub(super) async fn new(
        member: &Arc<Member>,
        key: BlockKey,
        request: Claim,
        max_wait: Duration,
    ) -> Result<Self> {
        member.wait_for_lease(Lease::covers_any).await?;
        let attempt = |wait_millis| {
            let request = Claim { key: (&key).into(), wait_millis, ..request };
            async move {
                let request = &request;
                let call = |master: Arc<Endpoint>| async move { master.open(request).await };
                let (claimed, held) =
                    member.with_master(CallClass::for_wait(wait_millis), call).await?;
                Ok((!claimed.busy).then_some((claimed, held)))
            }
        };
        let (claimed, held) = member.lock_queue.wait_for(&key, max_wait, attempt).await?;
        Ok(Self { member: Arc::clone(member), key, claimed, held: Some(held), dirty: false })
    }

    /// Starts the upload of the given `generation` of the locked block.
    pub(super) async fn start_upload(
        &self,
        options: &PutOptions,
        generation: u64,
    ) -> Result<Incoming> {
        if let Some(cause) = &self.claimed.external_error {
            return Err(ErrorKind::Unavailable.because(cause));
        }
        let token = Mandate { worker: self.member.me.id, generation, number: self.claimed.number };
        self.member.upload(self.key.clone(), options, token).await
    }

    pub(super) async fn end(&mut self, receipts: Vec<Receipt>, undo: bool) -> Result<()> {
        let held = self.held.take().ok_or_else(Error::broken_writer)?;
        let first_receipt = receipts.first().copied();
        let result = self.member.while_in_contact(held.ask(&Commit { receipts, undo })).await;
        match (&result, first_receipt) {
            (Ok(()), Some(receipt)) => {
                self.member.uncommitted.mark_committed(&self.key, receipt.position)
            }
            // The object is in a store that the master does not see, and so will never clean up.
            (Err(error), Some(Receipt { worker: EXTERNAL_HOLDER, copy, .. }))
                if error.kind() == ErrorKind::Invalid
                    && self.claimed.existing.as_ref().is_none_or(|block| {
                        !block.external || block.generation != copy.generation
                    }) =>
            {
                let _ = Box::pin(
                    self.member.external()?.delete(&[(self.key.clone(), copy.generation)]),
                )
                .await;
            }
            _ => {}
        }
        result
    }
}

impl Drop for ClaimGuard {
    /// Merely letting go would have the master remove the name everywhere, which is slow.
    fn drop(&mut self) {
        if let Some(held) = self.held.take().filter(|_| !self.dirty) {
            self.member.runtime.spawn(async move { held.ask(&Commit::default()).await });
        }
    }
}

impl ClusterWriter {
    pub(crate) async fn begin(
        member: &Arc<Member>,
        key: Key<'_>,
        options: &PutOptions,
        call: Option<CallId>,
    ) -> Result<Self> {
        let (key, least) = (key.to_block_key()?, options.least_copies()?);
        let least = match options.level.durability() {
            Durability::External => member.external().map(|_| 1)?,
            _ => least,
        };
        member.refuse_if_draining()?;
        let claim = ClaimGuard::new(
            member,
            key,
            create_claim(options, call, options.replaced_generation),
            member.node.write_wait(),
        )
        .await?;
        if options.level.copies() > 1 || claim.claimed.existing.is_some() {
            // A worker may have joined so recently that only the master knows.
            let mut peers = member.peers.subscribe();
            let _ =
                timeout(CONTACT_WAIT, peers.wait_for(|it| it.epoch >= claim.claimed.epoch)).await;
            let peers = member.peers();
            let others =
                peers.list.iter().filter(|it| it.takes_copies() && it.id != member.me.id).count();
            if others + 1 < least.into() && claim.claimed.existing.is_none() {
                return Err(Error::too_few_workers(least, others + 1));
            }
        }
        let writer = Self { claim, options: options.clone(), call, received: 0, copies: None };
        // Without a length it may be only to hold the name, as for a clean-up.
        options.len.map_or(Ok(()), |_| writer.check_quota()).map(|()| writer)
    }

    /// It spares a put the work that the master would refuse at the end.
    fn check_quota(&self) -> Result<()> {
        let (ClaimGuard { claimed, key, .. }, size) = (&self.claim, self.options.len);
        claimed.quota.map_or(Ok(()), |quota| quota.admit(key, size.unwrap_or(self.received)))
    }

    pub(crate) fn exists(&self) -> bool {
        let existing = self.claim.claimed.existing.as_ref();
        existing.is_some_and(|block| Some(block.generation) != self.options.replaced_generation)
    }

    pub(crate) fn expect(&mut self, len: u64) {
        if self.received == 0 {
            self.options.len = self.options.len.or(Some(len));
        }
    }

    /// Prepares the comparison with the block that has the name, if there still is one.
    async fn prepare_comparison(&mut self) -> Result<Option<Box<Comparison>>> {
        let mut replaced_generation = None;
        for _ in 0..MAX_CLAIMS {
            let ClaimGuard { member, key, claimed, .. } = &self.claim;
            let Some(block) = &claimed.existing else { return Ok(None) };
            let is_replacing = replaced_generation == Some(block.generation);
            replaced_generation =
                match Comparison::prepare(member, key, block, &self.options).await? {
                    Some(comparison) if comparison.is_replacement() == is_replacing => {
                        return Ok(Some(Box::new(comparison)));
                    }
                    Some(comparison) => comparison.is_replacement().then_some(block.generation),
                    None => None,
                };
            let (member, key) = (Arc::clone(member), key.clone());
            let request = create_claim(&self.options, self.call, replaced_generation);
            self.claim.end(Vec::new(), true).await?;
            self.claim = ClaimGuard::new(&member, key, request, member.node.write_wait()).await?;
        }
        Err(create_unreachable_error(&self.claim.key))
    }

    async fn start(&mut self) -> Result<Copies> {
        let expiry = self.claim.member.node.clock().compute_expiry(self.options.lifetime);
        self.options.lifetime = Lifetime::Until(expiry);
        let comparison =
            if self.exists() { Box::pin(self.prepare_comparison()).await? } else { None };
        let ClaimGuard { member, key, claimed, .. } = &self.claim;
        let mut options = self.options.clone();
        options.level = comparison.as_ref().map_or(options.level, |it| it.result.level);
        if let Some(block) = &claimed.existing {
            options.lifetime = Lifetime::Until(expiry.max(block.expires_at()));
        }
        // Readers of an object that is being rewritten must find the same chunks.
        options.codec =
            comparison.as_ref().and_then(|comparison| comparison.object_codec).or(options.codec);
        options.len = options.len.or(comparison.as_ref().map(|it| it.result.size));
        let (wanted, least) = (options.level.copies(), options.least_copies()?);
        if comparison.as_ref().is_some_and(|it| it.result.copies >= wanted) {
            return Ok(Copies { comparison, own: None, others: None, least });
        }
        let is_replacement =
            comparison.as_ref().is_none_or(|comparison| comparison.is_replacement());
        let kept_block = claimed.existing.as_ref().filter(|_| !is_replacement);
        let generation = kept_block.map_or(claimed.number, |block| block.generation);
        let mandate = Mandate { worker: member.me.id, generation, number: claimed.number };
        let durability = options.level.durability();
        let too_large =
            |len| durability > Durability::Disposable && len + len / 16 > member.node.disk_room().1;
        if durability == Durability::External
            || claimed.existing.as_ref().is_some_and(|block| block.external)
            || member.external.get().is_some() && options.len.is_some_and(too_large)
        {
            let own = Some(Box::pin(self.claim.start_upload(&options, generation)).await?);
            return Ok(Copies { comparison, own, others: None, least });
        }
        let others = (wanted > 1).then(|| {
            let put = Put { mandate: Some(mandate), ..Put::new(key, &options) };
            let holders =
                claimed.existing.iter().flat_map(|block| &block.holders).map(|it| it.peer.id);
            Box::new(Replicas::new(member, key, put, holders.collect(), usize::from(wanted) - 1))
        });
        let own = Some(member.receive(key.clone(), options, mandate, false).await?);
        Ok(Copies { comparison, own, others, least })
    }

    /// Counts a piece, and checks the length so far, or the whole length and content if it is the last.
    async fn check(&mut self, copies: &mut Copies, piece: &[u8], last: bool) -> Result<()> {
        self.received += piece.len() as u64;
        let differs = |len| self.received > len || last && self.received < len;
        if let Some(len) = self.options.len.filter(|&len| differs(len)) {
            return Err(Error::wrong_length(len, self.received));
        }
        let Some(comparison) = &mut copies.comparison else {
            return self.check_quota();
        };
        let size = comparison.result.size;
        if differs(size)
            || self.options.len.is_some_and(|len| len != size)
            || !Box::pin(comparison.compare(piece, last)).await?
        {
            return Err(Error::conflict(&self.claim.key));
        }
        Ok(())
    }

    pub(crate) async fn write(&mut self, piece: Bytes) -> Result<()> {
        if piece.is_empty() {
            return Ok(());
        }
        let mut copies = match self.copies.take() {
            Some(copies) => copies,
            None if self.received > 0 => return Err(Error::broken_writer()),
            None => {
                // So that it counts as broken if this does not complete.
                self.received = 1;
                let mut copies = self.start().await?;
                OptionFuture::from(copies.others.as_mut().map(|others| others.open_streams()))
                    .await;
                self.received = 0;
                copies
            }
        };
        self.check(&mut copies, &piece, false).await?;
        let others = OptionFuture::from(copies.others.as_mut().map(|others| others.write(&piece)));
        let own = OptionFuture::from(copies.own.as_mut().map(|own| own.write(piece.clone())));
        join(others, own).await.1.transpose()?;
        self.copies = Some(copies);
        Ok(())
    }

    pub(crate) async fn finish(mut self, last: Last) -> Result<PutResult> {
        let stays_here = self.options.level.copies() == 1 && !self.exists();
        let (mut last, live) = match last {
            Last::Live(live) if stays_here => (Bytes::new(), Some(Last::Live(live))),
            last => (last.into_bytes()?, None),
        };
        let streamed = self.received > 0;
        let mut copies = if streamed {
            Box::pin(self.write(std::mem::take(&mut last))).await?;
            self.copies.take().ok_or_else(Error::broken_writer)?
        } else {
            if live.is_none() {
                self.expect(last.len() as u64);
            }
            self.start().await?
        };
        self.check(&mut copies, &last, true).await?;
        let Copies { comparison, own, others, least } = copies;
        // This also releases the replica that was compared.
        let existing_result = comparison.map(|comparison| comparison.result);
        let existed = existing_result.is_some();
        let Some(own) = own else {
            self.claim.end(Vec::new(), false).await?;
            return Ok(existing_result.expect("only an existing block needs no copy"));
        };

        self.claim.dirty = true;
        // A failed upload may have completed all the same.
        let alone = others.is_none() && !own.is_upload();
        let stored = match others {
            None => own
                .finish(live.unwrap_or(last.into()))
                .await
                .map(|(result, receipt)| (result, vec![receipt])),
            Some(others) => {
                Box::pin(finish_all(own, *others, (!streamed).then_some(last), least)).await
            }
        };
        match stored {
            Ok((result, receipts)) => {
                let (copies, doing) = (
                    if result.placement == Placement::External {
                        result.level.copies()
                    } else {
                        receipts.len() as u8
                    },
                    "the put may or may not have taken effect",
                );
                // Only a quota and a wrong external store are refused for sure.
                self.claim.end(receipts, false).await.map_err(|error| match error.kind() {
                    ErrorKind::NoSpace | ErrorKind::Invalid => error,
                    _ => error.context(doing),
                })?;
                Ok(PutResult { copies, existed, ..result })
            }
            Err(error) => {
                // If this takes long, the master finishes it without us.
                let _ = Box::pin(timeout(CONTACT_WAIT, self.claim.end(Vec::new(), !alone))).await;
                Err(error)
            }
        }
    }
}

/// `whole` is the block, unless it has been streamed.
async fn finish_all(
    own: Incoming,
    mut others: Replicas,
    whole: Option<Bytes>,
    least: u8,
) -> Result<(PutResult, Vec<Receipt>)> {
    // The peers come first, because the own copy may block the thread.
    let (result, receipt) = match &whole {
        Some(bytes) => {
            join(others.complete(Some(bytes)), own.finish(bytes.clone().into())).await.1?
        }
        None => join(others.finish_streams(), own.finish(Bytes::new().into())).await.1?,
    };
    if whole.is_none() {
        others.complete(None).await;
    }
    Ok((result, [receipt].into_iter().chain(others.receipts(least)?).collect()))
}

fn create_claim(
    options: &PutOptions,
    call: Option<CallId>,
    replaced_generation: Option<u64>,
) -> Claim {
    let durability = options.level.durability();
    Claim {
        call,
        persistent: durability > Durability::Disposable,
        synced: durability == Durability::Synced,
        replaced_generation,
        ..Claim::default()
    }
}
