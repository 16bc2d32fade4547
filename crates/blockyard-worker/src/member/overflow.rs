//! Moving blocks to the external store: when the disk budget is spent, and for a drain with no peers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use blockyard_core::{
    BlockKey, CopyStatus, ErrorKind, IncidentKind, Result, Selector, StorageLevel,
};
use blockyard_net::messages::{Claim, Coded};
use blockyard_store::ExternalStore;
use bytes::Bytes;
use futures_util::StreamExt;

use super::Member;
use super::put::ClaimGuard;
use crate::Wanted;
use crate::worker::open_on;

const CONCURRENT_MOVES: usize = 8;
/// How often a put chooses other blocks to move, when its choice was being written or removed.
const MAX_ROUNDS: usize = 4;
/// What a block may take on disk beyond its bytes.
const MARGIN: u64 = 128 << 10;

/// Room on disk that a write is about to take. Other writes make room for it too, and so leave it alone.
pub(super) struct RoomWanted(Arc<Member>, u64);

impl Drop for RoomWanted {
    fn drop(&mut self) {
        self.0.disk_wanted.fetch_sub(self.1, Relaxed);
    }
}

impl Member {
    pub(super) fn external(&self) -> Result<&ExternalStore> {
        let none =
            || ErrorKind::Invalid.because("level EXTERNAL needs an object store; give --external");
        self.external.get().ok_or_else(none)
    }

    /// Moves the coldest blocks out until the disk budget has room for `len` more bytes. If that is not
    /// possible, the put finds out for itself.
    pub(super) async fn make_disk_room(self: &Arc<Self>, len: u64) -> Result<RoomWanted> {
        let wanted = RoomWanted(Arc::clone(self), len.min(self.node.disk_room().1));
        self.disk_wanted.fetch_add(wanted.1, Relaxed);
        for _ in 0..MAX_ROUNDS {
            if !self.overflow().await? {
                break;
            }
        }
        Ok(wanted)
    }

    /// It says whether room is still missing because blocks were busy.
    async fn overflow(self: &Arc<Self>) -> Result<bool> {
        // With some to spare, so that not each put has to move a block.
        let missing = |spare_share: u64| {
            let ((free, capacity), len) = (self.node.disk_room(), self.disk_wanted.load(Relaxed));
            (len + len / 4096 + MARGIN + capacity / spare_share).min(capacity).saturating_sub(free)
        };
        if missing(32) == 0 {
            return Ok(false);
        }
        let _turn = self.overflowing.lock().await;
        if missing(32) == 0 {
            return Ok(false);
        }
        let moves = Vec::from_iter(
            self.node.coldest(missing(16)).into_iter().map(|key| Arc::clone(self).move_out(key)),
        );
        let mut moves = futures_util::stream::iter(moves).buffer_unordered(CONCURRENT_MOVES);
        let mut any_busy = false;
        while let Some(moved) = moves.next().await {
            any_busy |= moved.as_ref().is_err_and(|error| error.kind() == ErrorKind::Conflict);
            // A block that is busy or damaged stays. A store that fails would fail for all the others too.
            if let Err(error) =
                moved.inspect_err(|error| tracing::debug!("cannot move a block out: {error}"))
                && [ErrorKind::Unavailable, ErrorKind::Denied].contains(&error.kind())
            {
                return if missing(u64::MAX) == 0 {
                    Ok(false)
                } else {
                    Err(error.context("the disk budget is spent"))
                };
            }
        }
        Ok(any_busy && missing(u64::MAX) > 0)
    }

    /// Deletes this worker's copy of a block, after making sure that the external store has it.
    pub(super) async fn move_out(self: Arc<Self>, key: BlockKey) -> Result<()> {
        let busy = |_| ErrorKind::Conflict.because(format!("{key} is being written or removed"));
        let mut claim = ClaimGuard::new(&self, key.clone(), Claim::default(), Duration::ZERO)
            .await
            .map_err(busy)?;
        let Some(block) = claim.claimed.existing.clone() else { return Ok(()) };
        let (generation, level) = (block.generation, StorageLevel::from_code(block.level)?);
        let object = match block.external {
            true => Some(self.external()?.content(&key, generation).await?),
            false => None,
        };
        if object.as_ref().is_none_or(|object| object.expiry < block.expires_at()) {
            let wanted =
                Wanted { generation: Some(generation), in_place: true, ..Wanted::new(key.clone()) };
            let Some(opened) = open_on(&self.node, &wanted).await? else { return Ok(()) };
            let mut reader = opened.alone(&self.allocate);
            let mut options = reader.options_for_copy(level, block.expires_at());
            // Readers of the object that this replaces must find the same chunks.
            options.codec = object.map(|object| object.codec).or(options.codec);
            let mut upload = claim.start_upload(&options, generation).await?;
            while let Some(piece) = reader.next().await? {
                upload.write(piece).await?;
            }
            claim.dirty = true;
            let (_, receipt) = upload.finish(Bytes::new().into()).await?;
            let to_error = |error: blockyard_core::Error| {
                if error.kind() == ErrorKind::Invalid {
                    ErrorKind::Unavailable.because(error.message())
                } else {
                    busy(error)
                }
            };
            claim.end(vec![receipt], false).await.map_err(to_error)?;
            let why = if self.fence.is_draining() { "for a drain" } else { "to make room on disk" };
            let reason = format!("moved to the external store {why}");
            self.node.activity().note(IncidentKind::Evicted, &key, reason);
        }
        let moved = |copy: &CopyStatus| !copy.private && copy.generation == generation;
        self.node.remove_if(&Selector::Block(key), moved).await.map(drop)
    }
}
