//! Compares a put with the block that already has its name.
//!
//! Equal means the same bytes, so the put is compared with a valid replica. With no such replica left, a
//! put of the same size and content digest replaces the block under a new generation.

use std::sync::Arc;

use blockyard_core::checksum::{Digest, compute_content_digest};
use blockyard_core::{
    BlockKey, ByteRange, Codec, Error, ErrorKind, Placement, PutOptions, PutResult, Result,
    StorageLevel, TypeDescription,
};
use blockyard_net::messages::{BlockStatus, Coded};
use blockyard_store::Content;
use bytes::Bytes;
use futures_util::future::join_all;

use super::Member;
use super::fetch::Search;
use super::locate::is_sound;
use crate::{Reader, Wanted};

pub(super) struct Comparison {
    reference: Reference,
    /// The result of a put that has nothing to store. `copies` counts the replicas that satisfy the put.
    pub(super) result: PutResult,
    /// The codec of the block's object, which a new object of the same generation has to keep.
    pub(super) object_codec: Option<Codec>,
}

enum Reference {
    /// A valid replica, and its bytes that have been read but not compared.
    Replica(Box<Reader>, Bytes),
    Digest {
        expected: u64,
        actual: Digest,
        type_description: TypeDescription,
    },
}

impl Comparison {
    /// Prepares the comparison of a put with `block`. Returns `None` if the master's list of replicas
    /// has turned out to be outdated.
    pub(super) async fn prepare(
        member: &Arc<Member>,
        key: &BlockKey,
        block: &BlockStatus,
        options: &PutOptions,
    ) -> Result<Option<Self>> {
        let level = StorageLevel::from_code(block.level)?.merge(options.level);
        let expiry = member.node.clock().compute_expiry(options.lifetime);
        let mut result = PutResult {
            size: block.size,
            level,
            placement: Placement::External,
            copies: 0,
            existed: true,
            evicted: Vec::new(),
        };
        let object =
            if block.external { verify_object(member, key, block.generation).await? } else { None };
        let mut sources =
            BlockStatus { holders: Vec::new(), external: object.is_some(), ..block.clone() };
        if let Some(object) = &object {
            result.copies = if object.expiry >= expiry { level.copies() } else { 0 };
        } else {
            let live_holders =
                Vec::from_iter(block.holders.iter().filter(|holder| !holder.peer.lost));
            let inspections =
                live_holders.iter().map(|holder| member.inspect(&holder.peer, key, true));
            let responses = join_all(Vec::from_iter(inspections)).await;
            let mut is_outdated = false;
            for (holder, response) in live_holders.iter().zip(&responses) {
                let Ok(response) = response else { continue };
                let replica = response
                    .status
                    .as_ref()
                    .filter(|replica| replica.generation == block.generation && !replica.private);
                let Some(replica) = replica else {
                    is_outdated = true;
                    continue;
                };
                sources.digest = sources.digest.or(replica.digest);
                if let Some(valid) = replica.holders.first().filter(|location| !location.damaged) {
                    result.placement = Coded::from_code(valid.placement)?;
                    sources.holders.push((*holder).clone());
                }
                let is_sufficient = !block.external
                    && !response.leaving
                    && is_sound(replica, block.generation, level, expiry);
                result.copies += u8::from(is_sufficient);
            }
            if sources.holders.is_empty() {
                if responses.iter().any(Result::is_err) {
                    return Err(create_unreachable_error(key));
                } else if is_outdated {
                    return Ok(None);
                }
                let expected = sources.digest.ok_or_else(|| create_unreachable_error(key))?;
                let type_description = options.type_description.clone();
                let reference =
                    Reference::Digest { expected, actual: Digest::default(), type_description };
                return Ok(Some(Self { reference, result, object_codec: None }));
            }
        }

        let request = Wanted {
            generation: Some(block.generation),
            in_place: true,
            ..Wanted::new(key.clone())
        };
        let mut search = Search::new(member, request);
        search.located = Some(Arc::new(sources));
        let Some(reader) = search.open().await? else { return Ok(None) };
        if *reader.type_description() != options.type_description {
            return Err(Error::conflict(key));
        }
        let reference = Reference::Replica(Box::new(reader), Bytes::new());
        Ok(Some(Self { reference, result, object_codec: object.map(|object| object.codec) }))
    }

    /// Returns whether the put has to store its own bytes under a new generation.
    pub(super) fn is_replacement(&self) -> bool {
        matches!(self.reference, Reference::Digest { .. })
    }

    /// Takes the put's next `bytes`, and returns `false` if they prove a difference.
    pub(super) async fn compare(&mut self, mut bytes: &[u8], is_last: bool) -> Result<bool> {
        match &mut self.reference {
            Reference::Replica(reader, stored) => {
                while !bytes.is_empty() {
                    if stored.is_empty() {
                        let Some(next) = reader.next().await? else { return Ok(false) };
                        *stored = next;
                    }
                    let expected = stored.split_to(stored.len().min(bytes.len()));
                    if bytes.split_off(..expected.len()) != Some(&expected[..]) {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Reference::Digest { expected, actual, type_description } => {
                actual.update(bytes);
                Ok(!is_last
                    || compute_content_digest(actual.value(), type_description.as_bytes())
                        == *expected)
            }
        }
    }
}

pub(super) fn create_unreachable_error(key: &BlockKey) -> Error {
    ErrorKind::Unavailable.because(format!(
        "{key} exists, but no worker that holds it answers; wait for one, or remove the block first"
    ))
}

/// Reads the whole object, and returns its metadata unless it is corrupt or missing.
async fn verify_object(
    member: &Member,
    key: &BlockKey,
    generation: u64,
) -> Result<Option<Content>> {
    let store = member.external()?;
    let verification = async {
        let mut reader = store.reader(key, generation, ByteRange::ALL).await?;
        while reader.next().await?.is_some() {}
        store.content(key, generation).await
    };
    match verification.await {
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(None),
        result => result.map(Some),
    }
}
