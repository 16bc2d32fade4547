//! The operations on blocks. They go to the node, or to the cluster if the node is a member of one.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::sync::Arc;

use blockyard_core::{
    ByteRange, CopyStatus, HoldKind, Lifetime, PutOptions, PutResult, Result, Scope, Source,
    Timestamp,
};
use blockyard_net::CallId;
use blockyard_net::messages::{BlockStatus, Peer};
use blockyard_net::{Allocate, Lender};
use blockyard_store::{Block, Key, Node};
use bytes::Bytes;

use crate::accounts::{count_put, count_refusal};
use crate::holds::Holds;
use crate::local_calls::LocalCalls;
use crate::member::{ClusterWriter, Member};
use crate::reader::Opened;
use crate::shuffle::{Gate, IndexCache};
use crate::writer::{Destination, Watch};
use crate::{Reader, Wanted, Writer};

/// A node, with its membership of a cluster if it has one.
pub struct Worker {
    pub(crate) node: Arc<Node>,
    pub(crate) member: Option<Arc<Member>>,
    pub(crate) indexes: IndexCache,
    pub(crate) outputs: Gate,
    pub(crate) lender: Option<Arc<Lender>>,
    pub(crate) holds: Holds,
    pub(crate) local_calls: LocalCalls,
    allocate: Allocate,
}

pub(crate) fn buffers_of(node: &Arc<Node>) -> Allocate {
    let node = Arc::clone(node);
    Arc::new(move |len| node.buffer(len))
}

impl Worker {
    pub(crate) fn new(node: Arc<Node>, member: Option<Arc<Member>>) -> Arc<Self> {
        let lender = node.shared_memory().cloned().map(Lender::new).transpose();
        let lender = lender.inspect_err(|error| tracing::warn!("memory is not shared: {error}"));
        Arc::new(Self {
            allocate: buffers_of(&node),
            lender: lender.ok().flatten(),
            local_calls: LocalCalls::new(Arc::clone(node.clock())),
            node,
            member,
            indexes: IndexCache::default(),
            outputs: Gate::default(),
            holds: Holds::default(),
        })
    }

    /// The node's own blocks.
    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Whether it can store blocks at present, which a member cannot without its master.
    pub fn has_master(&self) -> bool {
        self.member.as_ref().is_none_or(|member| member.in_contact() && member.lease.covers_any())
    }

    #[inline]
    pub(crate) fn cluster_for(&self, options: &PutOptions) -> Option<&Arc<Member>> {
        self.member.as_ref().filter(|_| !options.private)
    }

    /// Converts an absolute expiry in `options` from the wall clock to the node's clock.
    fn convert_expiry<'a>(&self, options: &'a PutOptions) -> Cow<'a, PutOptions> {
        let Some(expiry) = get_absolute_expiry(options) else { return Cow::Borrowed(options) };
        let expiry =
            Timestamp(expiry.0.saturating_add_signed(self.node.clock().get_offset_millis()));
        Cow::Owned(PutOptions { lifetime: Lifetime::Until(expiry), ..options.clone() })
    }

    /// See [`Node::put_at_once`].
    #[inline]
    pub fn put_at_once(
        &self,
        key: Key<'_>,
        bytes: Bytes,
        options: &PutOptions,
    ) -> ControlFlow<Result<PutResult>, Bytes> {
        if self.cluster_for(options).is_some() || get_absolute_expiry(options).is_some() {
            return ControlFlow::Continue(bytes);
        }
        let put = self.node.put_at_once(key, bytes, options);
        if let ControlFlow::Break(result) = &put {
            count_put(self.node.activity(), key, result);
        }
        put
    }

    /// Stores a block.
    pub async fn put(&self, key: Key<'_>, bytes: Bytes, options: &PutOptions) -> Result<PutResult> {
        self.put_for(None, key, bytes, options).await
    }

    pub(crate) async fn put_for(
        &self,
        call: Option<CallId>,
        key: Key<'_>,
        bytes: Bytes,
        options: &PutOptions,
    ) -> Result<PutResult> {
        let options = &*self.convert_expiry(options);
        let result = match self.cluster_for(options) {
            None => match self.local_calls.check_put(call, key, &self.node) {
                Ok(()) => self
                    .node
                    .put(key, bytes, options)
                    .await
                    .inspect(|_| self.local_calls.record_put(call)),
                Err(error) => Err(error),
            },
            Some(member) => {
                Box::pin(async {
                    ClusterWriter::begin(member, key, options, call)
                        .await?
                        .finish(bytes.into())
                        .await
                })
                .await
            }
        };
        count_put(self.node.activity(), key, &result);
        result
    }

    /// Starts a put in pieces.
    pub async fn writer(&self, key: Key<'_>, options: &PutOptions) -> Result<Writer> {
        self.writer_for(None, None, key, options).await
    }

    pub(crate) async fn writer_for(
        &self,
        client: Option<Arc<str>>,
        call: Option<CallId>,
        key: Key<'_>,
        options: &PutOptions,
    ) -> Result<Writer> {
        let options = &*self.convert_expiry(options);
        let destination = match self.cluster_for(options) {
            None => self.own_writer(key, options).await.and_then(|destination| {
                self.local_calls.check_put(call, key, &self.node).map(|()| destination)
            }),
            Some(member) => ClusterWriter::begin(member, key, options, call)
                .await
                .map(Box::new)
                .map(Destination::Cluster),
        };
        let destination =
            destination.inspect_err(|it| count_refusal(self.node.activity(), key, it))?;
        let hold =
            self.holds.add(client, HoldKind::Put, key.to_block_key()?, options.len.unwrap_or(0));
        Ok(Writer(destination, Some(Watch::new(&self.node, hold))))
    }

    async fn own_writer(&self, key: Key<'_>, options: &PutOptions) -> Result<Destination> {
        let writer = Box::new(self.node.writer(key, options, None).await?);
        Ok(match self.outputs.permit(&self.node, key)?.filter(|_| !options.private) {
            Some(permit) => Destination::Output(writer, permit),
            None => Destination::Node(writer),
        })
    }

    /// Returns the block from `get`, unless the lease has ended or the block's put has not committed.
    #[inline(always)]
    fn get_servable(
        &self,
        key: Key<'_>,
        get: impl FnOnce(&Node) -> Option<Block>,
    ) -> Option<Block> {
        match &self.member {
            None => get(&self.node),
            Some(member) if member.lease.covers_any() => {
                get(&self.node).filter(|_| !member.uncommitted.contains(key))
            }
            Some(_) => None,
        }
    }

    /// See [`Node::get_cached`].
    #[inline(always)]
    pub fn get_cached(&self, key: Key<'_>) -> Option<Block> {
        self.get_servable(
            key,
            #[inline(always)]
            |node| node.get_cached(key),
        )
    }

    /// See [`Node::peek`].
    #[inline(always)]
    pub fn peek(&self, key: Key<'_>) -> Option<Block> {
        self.get_servable(
            key,
            #[inline(always)]
            |node| node.peek(key),
        )
    }

    /// See [`Node::get_live`].
    pub fn get_live(&self, key: Key<'_>) -> Option<Block> {
        self.get_servable(key, |node| node.get_live(key))
            .inspect(|_| self.node.activity().hit(Source::Memory, 0))
    }

    /// A range of a block. Gets of a whole block from another worker at the same time share one fetch.
    pub async fn get(&self, key: Key<'_>, range: ByteRange, scope: Scope) -> Result<Option<Block>> {
        let got = self.find(key, range, scope).await;
        self.count_get(&got, |block| (block.source(), block.len() as u64));
        got
    }

    async fn find(&self, key: Key<'_>, range: ByteRange, scope: Scope) -> Result<Option<Block>> {
        let reader = match &self.member {
            None if scope != Scope::Remote => match self.node.reader(key, range).await? {
                Some(reader) => return reader.rest().await.map(Some),
                None => None,
            },
            _ => {
                let wanted = Wanted { range, scope, ..Wanted::new(key.to_block_key()?) };
                Box::pin(self.open(wanted, u64::MAX)).await?
            }
        };
        match reader {
            Some(reader) => Box::pin(reader.rest()).await.map(Some),
            None => Ok(None),
        }
    }

    /// Opens a block.
    pub async fn reader(&self, wanted: Wanted) -> Result<Option<Reader>> {
        // A generation is named by a peer, or to go on with a get that has been counted.
        let counts = wanted.generation.is_none();
        let got = self.open(wanted, blockyard_net::MAX_PAYLOAD_LEN as u64).await;
        if counts {
            self.count_get(&got, |reader| (reader.source(), reader.remaining()));
        }
        got
    }

    /// A block of up to `gather_len` bytes may be fetched whole.
    pub(crate) async fn open(&self, wanted: Wanted, gather_len: u64) -> Result<Option<Reader>> {
        match &self.member {
            Some(member) => Box::pin(member.open(wanted, gather_len)).await,
            None if wanted.scope == Scope::Remote => Ok(None),
            None => {
                Ok(open_on(&self.node, &wanted).await?.map(|opened| opened.alone(&self.allocate)))
            }
        }
    }
}

#[inline]
fn get_absolute_expiry(options: &PutOptions) -> Option<Timestamp> {
    match options.lifetime {
        Lifetime::Until(expiry) if expiry < Timestamp::AT_STOP => Some(expiry),
        _ => None,
    }
}

/// Returns the status of a block as far as its `replica` on `node`, which is `peer`, tells.
pub(crate) fn describe_replica(node: &Node, replica: &CopyStatus, peer: Peer) -> BlockStatus {
    let has_ttl = replica.expiry < Timestamp::AT_STOP;
    let clock_offset_millis = if has_ttl { node.clock().get_offset_millis() } else { 0 };
    BlockStatus { clock_offset_millis, ..BlockStatus::of_copy(replica, peer) }
}

/// Opens a node's own copy, if it has the generation that is wanted.
pub(crate) async fn open_on(node: &Node, wanted: &Wanted) -> Result<Option<Opened>> {
    let reader = node.open_reader((&wanted.key).into(), wanted.range, !wanted.in_place).await?;
    Ok(reader
        .filter(|it| wanted.generation.is_none_or(|wanted| it.generation() == wanted))
        .map(Into::into))
}
