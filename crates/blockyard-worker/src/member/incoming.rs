//! Storing one copy of a cluster's block, on this node or in the external store.

use std::mem::DropGuard;
use std::sync::Arc;

use blockyard_core::{BlockKey, Durability, PutOptions, PutResult, Result, Timestamp};
use blockyard_net::messages::{Coded, CopyState, EXTERNAL_HOLDER, Mandate, Receipt};
use blockyard_store::{ExternalWriter, Terms};
use bytes::Bytes;

use super::Member;
use super::fence::Pass;
use super::overflow::RoomWanted;
use crate::writer::Last;

/// A copy that is being written to this worker.
pub(crate) struct Incoming {
    sink: Sink,
    expiry: Timestamp,
    /// Whether a put stores the replica, rather than a repair of a committed block.
    awaits_commit: bool,
    /// Last, so that it outlasts what the writer has to clear away.
    pass: Pass,
}

enum Sink {
    /// If it `overflows`, other blocks move to the external store to make room for it.
    Node {
        writer: Box<blockyard_store::Writer>,
        overflows: bool,
        len: Option<u64>,
    },
    External(Box<ExternalWriter>),
}

impl Member {
    /// Starts to store one copy. A `gentle` one drops no other block.
    pub(crate) async fn receive(
        self: &Arc<Self>,
        key: BlockKey,
        options: PutOptions,
        mandate: Mandate,
        gentle: bool,
    ) -> Result<Incoming> {
        let pass = self.admit(&key, mandate, false).await?;
        let options = PutOptions { min_copies: Some(1), private: false, ..options };
        let terms = Terms { generation: mandate.generation, gentle };
        let overflows = self.external.get().is_some()
            && !gentle
            && options.level.durability() > Durability::Disposable;
        let writer = Box::new(self.node.writer((&key).into(), &options, Some(terms)).await?);
        Ok(Incoming {
            sink: Sink::Node { writer, overflows, len: options.len },
            expiry: self.node.clock().compute_expiry(options.lifetime),
            awaits_commit: !gentle,
            pass,
        })
    }

    /// Starts to store a block in the external store. A draining worker may.
    pub(super) async fn upload(
        self: &Arc<Self>,
        key: BlockKey,
        options: &PutOptions,
        mandate: Mandate,
    ) -> Result<Incoming> {
        let pass = self.admit(&key, mandate, true).await?;
        Ok(Incoming {
            sink: Sink::External(Box::new(self.external()?.writer(
                key,
                options,
                mandate.generation,
            )?)),
            expiry: self.node.clock().compute_expiry(options.lifetime),
            awaits_commit: false,
            pass,
        })
    }
}

impl Incoming {
    pub(super) fn is_upload(&self) -> bool {
        matches!(self.sink, Sink::External(_))
    }

    pub(crate) fn expect(&mut self, expected: u64) {
        if let Sink::Node { writer, len, .. } = &mut self.sink {
            writer.expect(expected);
            len.get_or_insert(expected);
        }
    }

    async fn make_disk_room(&mut self, more: u64) -> Result<Option<RoomWanted>> {
        let Sink::Node { writer, overflows: true, len } = &self.sink else { return Ok(None) };
        // Room for an announced length is taken at once. Otherwise what has gathered in memory needs it.
        let need = len.filter(|_| writer.received() == 0).unwrap_or(more + writer.gathered());
        Box::pin(self.pass.member.make_disk_room(need)).await.map(Some)
    }

    pub(crate) async fn write(&mut self, piece: Bytes) -> Result<()> {
        let _room = self.make_disk_room(piece.len() as u64).await?;
        match &mut self.sink {
            Sink::Node { writer, .. } => writer.write(piece).await,
            Sink::External(writer) => Box::pin(writer.write(piece)).await,
        }
    }

    pub(crate) async fn finish(mut self, mut last: Last) -> Result<(PutResult, Receipt)> {
        let _room = self.make_disk_room(last.size()).await?;
        if let Sink::External(writer) = &mut self.sink {
            // A removal waits for what comes after, so that should be short.
            Box::pin(writer.write(std::mem::replace(&mut last, Bytes::new().into()).into_bytes()?))
                .await?;
        }
        let Self { sink, expiry, awaits_commit, pass } = self;
        let (key, generation) = pass.begin_finishing()?;
        let registration = pass.registration;
        let writer = match sink {
            Sink::Node { writer, .. } => writer,
            Sink::External(writer) => {
                // The task keeps the permit even if this call is cancelled, so that a delete waits for the object.
                let upload =
                    tokio::spawn(async move { (writer.finish(Bytes::new()).await, pass).0 });
                let (result, object) = upload.await.map_err(std::io::Error::from)??;
                let receipt = Receipt {
                    worker: EXTERNAL_HOLDER,
                    registration,
                    position: 0,
                    copy: (&object).into(),
                };
                return Ok((result, receipt));
            }
        };

        let member = &*pass.member;
        if awaits_commit {
            member.uncommitted.insert(key.clone());
        }
        let queue_report = || member.uncommitted.queue_report(&key, member.node.changes());
        let report_guard = DropGuard::new((), |()| _ = queue_report());
        let result = last.finish(*writer).await?;
        let replica = member.node.stat((&key).into())?;
        let digest = replica.as_ref().and_then(|replica| replica.digest);
        if digest.is_none() && result.level.durability() > Durability::Disposable {
            member.digests.push(key.clone());
        }
        let copy = CopyState {
            generation,
            size: result.size,
            stored_size: replica.map_or(result.size, |replica| replica.stored_size),
            level: result.level.code(),
            placement: result.placement.code(),
            damaged: false,
            expiry: expiry.expiry_code(),
            digest,
        };
        DropGuard::dismiss(report_guard);
        Ok((result, Receipt { worker: member.me.id, registration, position: queue_report(), copy }))
    }
}
