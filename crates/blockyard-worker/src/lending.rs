//! Answering clients that map this worker's memory: blocks are read in place, and written in place.

use blockyard_core::{
    App, BlockKey, Codec, Durability, Error, HoldKind, PutOptions, PutResult, Result, Source,
};
use blockyard_net::messages::{Glance, Glimpse, Glimpses, Got, LoanId};
use blockyard_net::{Reply, Request};
use blockyard_store::{Key, Unrolling};
use bytes::Bytes;

use crate::{Worker, Writer};

/// Sending fewer bytes costs less than hearing that a loan of them alone has ended.
const MIN_LENT_LEN: u64 = 16 << 10;

/// Memory that a client fills with a block, and its room in the budget until then.
pub(crate) struct Space {
    pub(crate) offset: u64,
    bytes: Bytes,
    room: Unrolling,
}

impl Worker {
    /// Whether it is worth trying to lend this many bytes of a block in memory.
    pub(crate) fn lends(&self, loan: Option<LoanId>, len: u64) -> bool {
        loan.is_some() && self.lender.is_some() && len >= MIN_LENT_LEN
    }

    /// The answer that lends these bytes, which keep their block pinned.
    pub(crate) fn lend(&self, loan: Option<LoanId>, bytes: Bytes, got: &Got) -> Option<Got> {
        let lent_at = self.lender.as_ref()?.lend(loan?, &bytes)?;
        Some(Got { lent_at: Some(lent_at), held_len: bytes.len() as u64, ..got.clone() })
    }

    pub(crate) fn answer_glance(&self, request: &Request) -> Result<Reply> {
        let Glance { app, names, loan } = request.decode()?;
        let app = App::new(&app)?;
        let glimpse = |name: &String| {
            let key = Key::new(&app, name);
            let block = self.peek(key).filter(|it| (it.len() as u64) < MIN_LENT_LEN)?;
            let (len, key) = (block.len() as u64, key.to_block_key().ok()?);
            let type_description = block.type_description().as_bytes().to_vec();
            let hold = self.holds.add(request.client.clone(), HoldKind::Pin, key, len);
            let offset = self.lender.as_ref()?.lend(loan, &hold.tied_to(block.into_bytes()))?;
            self.node.activity().hit(Source::Memory, len);
            Some(Glimpse { lent_at: Some(offset), len, type_description })
        };
        let glimpses = names.iter().map(|name| glimpse(name).unwrap_or_default()).collect();
        Ok(Reply::new(&Glimpses { glimpses }))
    }

    /// `None` if the block would not stay in this memory as it is, or if there is no room there now. It is
    /// then sent in pieces, and goes to disk or is refused as any other.
    pub(crate) async fn lend_space(
        &self,
        loan: LoanId,
        key: BlockKey,
        options: &PutOptions,
    ) -> Result<Option<Space>> {
        let (Some(lender), Some(len), level) = (&self.lender, options.len, options.level) else {
            return Ok(None);
        };
        // Nothing is evicted for a put that the disk budget is going to refuse.
        let fits_disk =
            level.durability() == Durability::Disposable || len < self.node.disk_room().0;
        let mut room = self.node.unrolling(key);
        if !level.uses_memory()
            || options.codec.unwrap_or_default() != Codec::None
            || !fits_disk
            || !room.grow_to(len).await?
        {
            return Ok(None);
        }
        let bytes = Bytes::from_owner(self.node.buffer(len)?);
        Ok(lender.lend(loan, &bytes).map(|offset| Space { offset, bytes, room }))
    }
}

impl Space {
    /// Stores the block, if the client has written all of it. Unwritten bytes are another block's.
    pub(crate) async fn finish(self, writer: Writer, written_len: u64) -> Result<PutResult> {
        if written_len != self.bytes.len() as u64 {
            return Err(Error::wrong_length(self.bytes.len() as u64, written_len));
        }
        let mut evicted = self.room.release();
        let mut result = writer.finish(self.bytes).await?;
        evicted.append(&mut result.evicted);
        Ok(PutResult { evicted, ..result })
    }
}
