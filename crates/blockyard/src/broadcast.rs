//! Handing one value to every node. Each reader's worker keeps the pieces, and serves them to others.
//!
//! The pieces are `broadcast_N_piece0` and so on. The block `broadcast_N` lists their digests. It is
//! taken first and stored last, so nobody sees a broadcast that is incomplete.

use std::collections::HashSet;

use blockyard_core::checksum::Digest;
use blockyard_core::{
    BlockId, Error, ErrorKind, Lifetime, PutOptions, Result, Scope, Source, TypeDescription,
};
use blockyard_net::messages::{Mirror, Thin};
use blockyard_store::Block;
use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::BlockManager;

/// What the type description of `broadcast_N` starts with. That of the value follows.
const FORMAT: &[u8] = b"broadcast 1 ";
const DEFAULT_PIECE_LEN: usize = 4 << 20;
/// A piece is held whole while it is checked, and each one is a block that the master tracks.
const MAX_PIECE_LEN: usize = 64 << 20;
const MAX_PIECES: usize = 1 << 20;
const CONCURRENT_PIECES: usize = 4;

/// The value's length, that of a piece, and each piece's digest, in 8 bytes each.
struct Manifest {
    len: usize,
    piece_len: usize,
    digests: Vec<u64>,
}

impl Manifest {
    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let numbers = [self.len as u64, self.piece_len as u64].into_iter();
        numbers.chain(self.digests.iter().copied()).for_each(|number| bytes.put_u64_le(number));
        bytes
    }

    /// With the value's description.
    fn decode(block: &Block) -> Option<(Self, TypeDescription)> {
        let values =
            TypeDescription::new(block.type_description().as_bytes().strip_prefix(FORMAT)?);
        let mut bytes = &block[..];
        let mut numbers = std::iter::from_fn(|| bytes.try_get_u64_le().ok());
        let (len, piece_len) = (numbers.next()? as usize, numbers.next()? as usize);
        let digests = Vec::from_iter(numbers);
        let sane =
            (1..=MAX_PIECE_LEN).contains(&piece_len) && digests.len() == len.div_ceil(piece_len);
        sane.then_some((Self { len, piece_len, digests }, values.ok()?))
    }
}

impl BlockManager {
    /// Makes a value available to every node, in pieces of 4 MiB that each have the given level.
    ///
    /// Broadcasting the same value again succeeds and restores lost pieces. Another is a conflict.
    pub async fn broadcast(
        &self,
        broadcast: u64,
        value: impl Into<Bytes>,
        options: impl Into<PutOptions>,
    ) -> Result<()> {
        self.broadcast_in_pieces(broadcast, value, DEFAULT_PIECE_LEN, options).await
    }

    /// As [`BlockManager::broadcast`], with pieces of another length, up to 64 MiB.
    pub async fn broadcast_in_pieces(
        &self,
        broadcast: u64,
        value: impl Into<Bytes>,
        piece_len: usize,
        options: impl Into<PutOptions>,
    ) -> Result<()> {
        let (value, options) = (value.into(), options.into());
        if options.private {
            return Err(ErrorKind::Invalid.because("a broadcast cannot be private"));
        } else if !(1..=MAX_PIECE_LEN).contains(&piece_len) || value.len() / piece_len > MAX_PIECES
        {
            return Err(ErrorKind::Invalid.because(format!(
                "a broadcast can have {MAX_PIECES} pieces, of 1 to {MAX_PIECE_LEN} bytes"
            )));
        }
        let digests = value.chunks(piece_len).map(Digest::of).collect();
        let manifest = Manifest { len: value.len(), piece_len, digests }.encode();
        let description =
            TypeDescription::new([FORMAT, options.type_description.as_bytes()].concat())?;
        // All its blocks expire together.
        let (len, lifetime) = (None, options.least_copies().map(|_| options.lifetime.expiry())?);
        let (lifetime, type_description) = (Lifetime::Until(lifetime), Default::default());
        let of_pieces = PutOptions { len, lifetime, type_description, ..options };
        let of_manifest = of_pieces.clone().with_type_description(description);

        let all_pieces = 0..value.len().div_ceil(piece_len);
        let take_name = || self.writer(BlockId::broadcast(broadcast), of_manifest.clone());
        let writer = take_name().await?;
        if writer.exists() {
            writer.finish_with(Bytes::from(manifest)).await?;
            // Equal digests do not prove an equal value. The stored pieces are compared before any lost
            // one is restored, so that a conflict leaves no mixture of two values.
            let stored_pieces = self.list(&format!("broadcast_{broadcast}_piece")).await?;
            let stored_names =
                HashSet::<_>::from_iter(stored_pieces.into_iter().map(|piece| piece.id));
            let (stored, lost): (Vec<_>, Vec<_>) = all_pieces.partition(|&piece| {
                stored_names.contains(&BlockId::broadcast_piece(broadcast, piece))
            });
            self.put_pieces(broadcast, &value, piece_len, stored, &of_pieces).await?;
            return self.put_pieces(broadcast, &value, piece_len, lost, &of_pieces).await;
        }
        // Any that are there were left by an attempt that was killed.
        self.remove_pieces(broadcast).await?;
        let stored = async {
            self.put_pieces(broadcast, &value, piece_len, all_pieces.collect(), &of_pieces).await?;
            writer.finish_with(Bytes::from(manifest)).await.map(drop)
        };
        let stored = stored.await;
        // The name may have been lost on the way, and the pieces be someone else's by now.
        if stored.is_err()
            && let Ok(writer) = take_name().await
            && !writer.exists()
        {
            let _ = self.remove_pieces(broadcast).await;
        }
        stored
    }

    async fn put_pieces(
        &self,
        broadcast: u64,
        value: &Bytes,
        piece_len: usize,
        pieces: Vec<usize>,
        options: &PutOptions,
    ) -> Result<()> {
        let put = |piece: usize| async move {
            let name = BlockId::broadcast_piece(broadcast, piece);
            let bytes = value.slice(piece * piece_len..value.len().min((piece + 1) * piece_len));
            // A slice would keep all of the value in memory for as long as one piece is there.
            match bytes.len() == value.len() || self.worker().is_none() {
                true => self.put_with(name, bytes, options.clone()).await.map(drop),
                false => self.put_slice(name, &bytes, options.clone()).await.map(drop),
            }
        };
        stream::iter(pieces).map(put).buffer_unordered(CONCURRENT_PIECES).try_collect().await
    }

    async fn remove_pieces(&self, broadcast: u64) -> Result<()> {
        for piece in self.list(&format!("broadcast_{broadcast}_piece")).await? {
            self.remove(piece.id).await?;
        }
        Ok(())
    }

    /// The value, or `None` if there is no such broadcast. The pieces that this manager's worker lacks
    /// are fetched in random order, and kept there if it has room.
    pub async fn read_broadcast(&self, broadcast: u64) -> Result<Option<Block>> {
        let (yard, name) = (self.scope(Scope::Anywhere), BlockId::broadcast(broadcast));
        let Some(block) = yard.get_and_keep(&name, None).await? else { return Ok(None) };
        let not_one = || ErrorKind::Invalid.because(format!("{name:?} was put, and not broadcast"));
        let (Manifest { len, piece_len, digests }, values) =
            Manifest::decode(&block).ok_or_else(not_one)?;

        // Pieces of a later broadcast of this id can have the same digests, so the generation has to
        // show that there was none. It is unknown while no master responds.
        let find_generation =
            async || Some(yard.stat(&name).await.ok()?.map(|status| status.generation));
        let generation = if digests.len() > 1 { find_generation().await } else { None };
        let mut order = Vec::from_iter(digests.into_iter().enumerate());
        fastrand::shuffle(&mut order);
        let yard = &yard;
        let get = |(piece, digest)| async move {
            let name = BlockId::broadcast_piece(broadcast, piece);
            let (key, block) =
                (yard.owned_key(name.as_str())?, yard.get_and_keep(&name, Some(digest)).await?);
            let block =
                block.ok_or_else(|| ErrorKind::NotFound.because(format!("{key} is gone")))?;
            let sound = block.len() == piece_len.min(len - piece * piece_len)
                && Digest::of(&block) == digest;
            sound.then_some((piece, block)).ok_or_else(|| Error::wrong_piece(&key))
        };
        let mut pieces = stream::iter(order).map(get).buffer_unordered(CONCURRENT_PIECES);
        let (mut value, mut source) = (None, Source::Memory);
        while let Some((piece, block)) = pieces.try_next().await? {
            source = if source == Source::Memory { block.source() } else { source };
            if block.len() == len {
                return Ok(Some(Block::new(block.into_bytes(), values, source)));
            }
            let whole = value.take().map_or_else(|| self.buffer(len as u64), Ok)?;
            value.insert(whole)[piece * piece_len..][..block.len()].copy_from_slice(&block);
        }
        if generation.is_some()
            && find_generation().await.is_some_and(|last| Some(last) != generation)
        {
            return Err(
                ErrorKind::NotFound.because(format!("{name:?} was removed during the read"))
            );
        }
        Ok(Some(Block::new(value.map_or_default(Bytes::from_owner), values, source)))
    }

    async fn get_and_keep(&self, name: &BlockId, digest: Option<u64>) -> Result<Option<Block>> {
        self.ask(Mirror { key: (&self.owned_key(name.as_str())?).into(), digest }).await?;
        self.get(name).await
    }

    /// Deletes the copies that readers have kept, as Spark's `unpersist` does, and says how many there
    /// were. The broadcast keeps those that its level asks for, first of all the one on this manager's
    /// worker. [`BlockManager::remove_broadcast`] removes it everywhere.
    pub async fn release_broadcast(&self, broadcast: u64) -> Result<u64> {
        let pieces = self.list(&format!("broadcast_{broadcast}_piece")).await?;
        let names = pieces.into_iter().map(|piece| piece.id).chain([BlockId::broadcast(broadcast)]);
        let thin = |name: BlockId| async move {
            self.ask(Thin { key: (&self.owned_key(name.as_str())?).into() }).await
        };
        let counts = stream::iter(names).map(thin).buffer_unordered(CONCURRENT_PIECES);
        counts.try_fold(0, |sum, count| async move { Ok(sum + count) }).await
    }
}
