//! The answering end of a connection.
//!
//! A call is first polled on the connection's own task, which is all that most calls need. One that
//! has to wait gets a task of its own. Reading pauses while too much waits or is unsent, so a client
//! cannot make the server buffer without bound.

use std::any::Any;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use blockyard_core::{Error, ErrorKind, Result};
use bytes::Bytes;
use foldhash::HashMap;
use futures_util::FutureExt;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::coop::unconstrained;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, Sleep};

use crate::frame::{Frame, Label, MAX_MESSAGE_LEN, MAX_PAYLOAD_LEN, Method, PULSE, decode, kind};
use crate::inbox::Inbox;
use crate::messages::Failure;
use crate::outbox::Outbox;
use crate::vigil::Vigil;
use crate::{Lender, Sink, Source};

/// Answers are sent after this many bytes have come or gone, even if more requests are there.
const BATCH_LEN: usize = 256 << 10;
pub(crate) const MAX_WAITING_CALLS: usize = 4096;
/// The bytes of waiting requests, and again those of answers in the making.
pub(crate) const MAX_WAITING_LEN: usize = 2 * MAX_PAYLOAD_LEN;

pub(crate) type Thing = Arc<dyn Any + Send + Sync>;

/// What a server does with requests.
pub trait Service: Send + Sync + 'static {
    /// The buffer that a payload of this length is received into.
    fn buffer(&self, len: u64) -> Result<blockyard_sys::Extent>;

    /// What lends its memory to clients on this machine, if anything does.
    fn lender(&self) -> Option<&Arc<Lender>> {
        None
    }

    /// Answers a request. Up to their first wait, a connection's calls run in the order they came.
    fn call(self: Arc<Self>, request: Request) -> impl Future<Output = Result<Reply>> + Send;
}

/// A call, as a service gets it.
pub struct Request {
    /// The [`Method::KIND`] of its message.
    pub kind: u8,
    /// Its block bytes, verified.
    pub payload: Bytes,
    /// Who makes it, unless that is this process.
    pub client: Option<Arc<str>>,
    message: Bytes,
    target: Option<Thing>,
    answer_room: Option<Arc<Semaphore>>,
}

impl Request {
    pub(crate) fn local<M: Method>(message: &M, target: Option<Thing>) -> Self {
        let (message, payload) = (message.encode_to_vec().into(), Bytes::new());
        Self { kind: M::KIND, payload, client: None, message, target, answer_room: None }
    }

    /// The request's message.
    pub fn decode<M: Method>(&self) -> Result<M> {
        decode(&self.message)
    }

    /// The held thing that the request addresses.
    pub fn target<T: Any>(&self) -> Result<&T> {
        let target = self.target.as_ref().and_then(|target| target.downcast_ref());
        target
            .ok_or_else(|| ErrorKind::Invalid.because("the request addresses nothing that is held"))
    }

    /// Whether it addresses a held thing of this type.
    pub fn addresses<T: Any>(&self) -> bool {
        self.target.as_ref().is_some_and(|target| target.is::<T>())
    }

    /// Waits until the connection may have another `len` bytes made for it.
    pub async fn room_for_answer(&self, len: u64) -> Result<Option<OwnedSemaphorePermit>> {
        if len > MAX_PAYLOAD_LEN as u64 {
            return Err(ErrorKind::Invalid.because(format!("{len} bytes do not fit in one frame")));
        }
        let Some(room) = self.answer_room.clone() else { return Ok(None) };
        Ok(room.acquire_many_owned(len as u32).await.ok())
    }

    /// The error for a kind of request that the service does not know.
    pub fn unknown(&self) -> Error {
        let kind = self.kind;
        ErrorKind::Invalid.because(format!("this daemon does not know requests of kind {kind}"))
    }
}

/// A service's answer.
#[derive(Default)]
pub struct Reply {
    pub(crate) message: Vec<u8>,
    payload: Bytes,
    pub(crate) held: Option<Thing>,
    _room: Option<OwnedSemaphorePermit>,
}

impl Reply {
    /// An answer with this message.
    pub fn new(message: &impl Message) -> Self {
        Self { message: message.encode_to_vec(), ..Self::default() }
    }

    /// Adds block bytes, with the room that was waited for if they take memory of their own.
    pub fn with_payload(self, payload: Bytes, room: Option<OwnedSemaphorePermit>) -> Self {
        Self { payload, _room: room, ..self }
    }

    /// Keeps `thing` until the client lets go of it.
    pub fn holding(self, thing: impl Any + Send + Sync) -> Self {
        Self { held: Some(Arc::new(thing)), ..self }
    }
}

/// Serves the connection of `client` until it ends, and says why it did.
pub async fn serve_connection(
    source: Source,
    sink: Sink,
    client: &str,
    service: Arc<impl Service>,
) -> Error {
    let mut session = Session::new(source, sink, client.into(), service);
    let Err(error) = poll_fn(|cx| session.poll(cx)).await;
    error
}

struct Session<S> {
    service: Arc<S>,
    client: Arc<str>,
    inbox: Inbox,
    outbox: Outbox,
    held: HashMap<u64, Thing>,
    tasks: JoinSet<(u64, Result<Reply>)>,
    /// The calls that have tasks, with the lengths of their requests.
    waiting: HashMap<u64, (AbortHandle, usize)>,
    waiting_len: usize,
    answer_room: Arc<Semaphore>,

    /// The bytes of requests since the last write.
    received: usize,
    next_pulse: Pin<Box<Sleep>>,
    vigil: Vigil,
}

impl<S: Service> Session<S> {
    fn new(source: Source, sink: Sink, client: Arc<str>, service: Arc<S>) -> Self {
        let allocator = Arc::clone(&service);
        Self {
            service,
            client,
            inbox: Inbox::new(source, Arc::new(move |len| allocator.buffer(len))),
            outbox: Outbox::new(sink),
            held: HashMap::default(),
            tasks: JoinSet::new(),
            waiting: HashMap::default(),
            waiting_len: 0,
            answer_room: Arc::new(Semaphore::new(MAX_WAITING_LEN)),

            received: 0,
            next_pulse: Box::pin(tokio::time::sleep(PULSE)),
            vigil: Vigil::default(),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<!>> {
        loop {
            let mut progress = true;
            while progress && self.received + self.outbox.len() < BATCH_LEN {
                progress = self.step(cx)?;
            }
            // Inline work is slow at times, and the client should hear of that too.
            if (progress || !self.waiting.is_empty()) && self.next_pulse.poll_unpin(cx).is_ready() {
                self.outbox.push(Label::new(kind::PULSE, 0), &[], Bytes::new());
                self.next_pulse.as_mut().reset(Instant::now() + PULSE);
                progress = true;
            }
            if std::mem::take(&mut self.received) > 0 {
                self.vigil.end();
            }
            if self.outbox.len() > 0 && self.waiting.is_empty() {
                self.vigil.begin();
            }
            ready!(self.outbox.poll_flush(cx))?;
            if !progress {
                self.vigil.keep(cx);
                return Poll::Pending;
            }
        }
    }

    /// Does one thing, and says whether there was one to do.
    fn step(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let has_room = self.waiting.len() < MAX_WAITING_CALLS && self.waiting_len < MAX_WAITING_LEN;
        if let Poll::Ready(Some(ended)) = self.tasks.poll_join_next(cx) {
            match ended {
                Ok((call, reply)) if self.stop_waiting(call) => self.answer(call, reply),
                Err(error) if error.is_panic() => return Err(std::io::Error::from(error).into()),
                _cancelled => {}
            }
        } else if has_room && let Poll::Ready(frame) = self.inbox.poll_frame(cx) {
            self.take(frame?);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn take(&mut self, Frame { label, message, payload }: Frame) {
        let Label { kind, call, target } = label;
        let len = message.len() + payload.len();
        self.received += len;
        if kind == kind::RELEASE {
            self.stop_waiting(call);
            self.held.remove(&call);
            return;
        }
        let (target, answer_room) =
            (self.held.get(&target).cloned(), Some(self.answer_room.clone()));
        let client = Some(Arc::clone(&self.client));
        let request = Request { kind, payload, client, message, target, answer_room };
        let mut reply = Box::pin(Arc::clone(&self.service).call(request));
        // Unconstrained, because Tokio would otherwise make a call wait that has no need to.
        match unconstrained(&mut reply).now_or_never() {
            Some(reply) => self.answer(call, reply),
            None => {
                let task = self.tasks.spawn(reply.map(move |reply| (call, reply)));
                self.stop_waiting(call);
                self.waiting.insert(call, (task, len));
                self.waiting_len += len;
            }
        }
    }

    /// Ends a call's task, and says whether it had one.
    fn stop_waiting(&mut self, call: u64) -> bool {
        let Some((task, len)) = self.waiting.remove(&call) else { return false };
        task.abort();
        self.waiting_len -= len;
        true
    }

    fn answer(&mut self, call: u64, reply: Result<Reply>) {
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => {
                let label = Label::new(kind::FAILURE, call);
                return self.outbox.push(
                    label,
                    &Failure::from(&error).encode_to_vec(),
                    Bytes::new(),
                );
            }
        };
        let mut parts = reply.message.chunks(MAX_MESSAGE_LEN);
        let last = parts.next_back().unwrap_or_default();
        parts.for_each(|part| self.outbox.push(Label::new(kind::PART, call), part, Bytes::new()));
        let kind = if reply.held.is_some() { kind::HOLDING } else { kind::ANSWER };
        self.held.extend(reply.held.map(|thing| (call, thing)));
        self.outbox.push(Label::new(kind, call), last, reply.payload);
    }
}
