//! The calling end of a connection.
//!
//! A task receives the answers. Requests are written by their caller when the line is idle, which
//! saves waking that task, and by the task when it is busy, which sends many in one write.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use blockyard_core::{Error, ErrorKind, Result};
use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{Instant, Sleep};

use crate::frame::{Allocate, Frame, Label, Method, PULSE, decode, kind};
use crate::inbox::Inbox;
use crate::messages::Failure;
use crate::outbox::Outbox;
use crate::session::{MAX_WAITING_CALLS, MAX_WAITING_LEN};
use crate::vigil::Vigil;
use crate::{Network, Sink, Source};

/// How many pulses a server may miss before its calls fail.
const MAX_MISSED_PULSES: u32 = 6;
/// With this much to send, waiting for more gains nothing.
const FULL_WRITE_LEN: usize = 64 << 10;
/// How long many bytes of requests go without any response before they count as waiting.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);

/// A connection to a server. Clones share it, and it closes when they and their calls are gone.
#[derive(Clone)]
pub struct Link(Arc<Owner>);

struct Owner {
    state: Arc<Mutex<State>>,
    driver: AbortHandle,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

struct State {
    /// An error once the connection has ended.
    outbox: Result<Outbox>,
    waiters: HashMap<u64, Waiter>,
    /// The total length of the requests in `waiters`.
    pending_len: usize,
    /// Since when `pending_len` has been near the server's limit without a response.
    stalled_since: Option<Instant>,
    last_call: u64,
    /// How many calls were started since the last write.
    unsent: usize,
    driver: Waker,
    /// Whether the driver is counting pulses.
    watching: bool,
    vigil: Vigil,
}

struct Waiter {
    answer: oneshot::Sender<Frame>,
    /// The start of a long message.
    parts: BytesMut,
    request_len: usize,
}

impl Link {
    /// Connects and authenticates. Payloads are received into what `allocate` gives.
    pub async fn connect(address: &str, network: &dyn Network, allocate: Allocate) -> Result<Self> {
        let halves = network
            .dial(address)
            .await
            .map_err(|error| error.context(format_args!("cannot connect to {address:?}")))?;
        Ok(Self::over(halves, address, allocate))
    }

    pub(crate) fn over((source, sink): (Source, Sink), address: &str, allocate: Allocate) -> Self {
        let state = Arc::new(Mutex::new(State {
            outbox: Ok(Outbox::new(sink)),
            waiters: HashMap::default(),
            pending_len: 0,
            stalled_since: None,
            last_call: 0,
            unsent: 0,
            driver: Waker::noop().clone(),
            watching: false,
            vigil: Vigil::default(),
        }));
        let mut driver = Driver {
            state: Arc::clone(&state),
            inbox: Inbox::new(source, allocate),
            next_pulse: Box::pin(tokio::time::sleep(PULSE)),
            missed_pulses: 0,
            address: address.to_owned(),
            ended_by: ErrorKind::Unavailable.because("its runtime has stopped"),
        };
        let driver = tokio::spawn(async move {
            let error = poll_fn(|cx| driver.poll(cx).err().map_or(Poll::Pending, Poll::Ready));
            driver.ended_by = error.await;
            drop(driver);
        });
        Self(Arc::new(Owner { state, driver: driver.abort_handle() }))
    }

    /// Whether the connection has ended. All its calls then fail.
    pub fn is_broken(&self) -> bool {
        self.0.state.lock().outbox.is_err()
    }

    /// Returns whether the connection is open, and has too few waiting calls to hold up a new one.
    pub fn accepts_calls(&self) -> bool {
        let state = self.0.state.lock();
        state.outbox.is_ok()
            && state.waiters.len() < MAX_WAITING_CALLS / 2
            && state.stalled_since.is_none_or(|since| since.elapsed() < STALL_TIMEOUT)
    }

    /// Starts a call. It is sent when any call is awaited, or on [`Link::send`].
    pub fn call<M: Method>(&self, request: &M, payload: Bytes) -> Call<M::Answer> {
        self.call_on(0, request, payload)
    }

    fn call_on<M: Method>(&self, target: u64, request: &M, payload: Bytes) -> Call<M::Answer> {
        let ((answer, answered), request) = (oneshot::channel(), request.encode_to_vec());
        let state = &mut *self.0.state.lock();
        state.last_call += 1;
        let call = state.last_call;
        if let Ok(outbox) = &mut state.outbox {
            let request_len = request.len() + payload.len();
            outbox.push(Label { kind: M::KIND, call, target }, &request, payload);
            state.waiters.insert(call, Waiter { answer, parts: BytesMut::new(), request_len });
            state.pending_len += request_len;
            state.update_stall();
            state.unsent += 1;
        }
        Call { held: Some(Held { link: self.clone(), call }), answered, answer: PhantomData }
    }

    /// Sends the calls that have been started.
    pub fn send(&self) {
        let mut state = self.0.state.lock();
        if state.unsent > 0 {
            state.send();
        }
    }
}

impl State {
    fn update_stall(&mut self) {
        if self.pending_len >= MAX_WAITING_LEN / 2 {
            self.stalled_since.get_or_insert_with(Instant::now);
        }
    }

    fn remove_waiter(&mut self, call: u64) -> Option<Waiter> {
        let waiter = self.waiters.remove(&call)?;
        self.pending_len -= waiter.request_len;
        self.stalled_since = None;
        self.update_stall();
        Some(waiter)
    }
    /// Several calls at a time keep both ends busy by themselves.
    fn await_answer(&mut self, cx: &mut Context<'_>) {
        let alone = self.waiters.len() == 1;
        if self.unsent > 0 {
            self.send();
            if alone {
                self.vigil.begin();
            }
        }
        if alone {
            self.vigil.keep(cx);
        }
    }

    fn send(&mut self) {
        let Ok(outbox) = &mut self.outbox else { return };
        let (idle, mut sent) = (self.waiters.len() <= self.unsent, false);
        if idle || outbox.len() >= FULL_WRITE_LEN {
            // If the socket fills up or fails, the driver is the one to hear of it.
            sent = outbox.poll_flush(&mut Context::from_waker(&self.driver)) == Poll::Ready(Ok(()));
        }
        self.unsent = 0;
        if !sent || !self.watching {
            self.driver.wake_by_ref();
        }
    }
}

/// What a server keeps for this client after a call. Dropping this lets go of it.
pub struct Held {
    link: Link,
    /// Zero if there is nothing to let go of.
    call: u64,
}

impl Held {
    /// Starts a call that addresses the held thing.
    pub fn call<M: Method>(&self, request: &M, payload: Bytes) -> Call<M::Answer> {
        self.link.call_on(self.call, request, payload)
    }

    /// The connection that it lives and ends with.
    pub fn link(&self) -> &Link {
        &self.link
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.call == 0 {
            return;
        }
        let state = &mut *self.link.0.state.lock();
        state.remove_waiter(self.call);
        if let Ok(outbox) = &mut state.outbox {
            outbox.push(Label::new(kind::RELEASE, self.call), &[], Bytes::new());
            // At once, because a blocking client's driver runs only during its calls.
            state.unsent = usize::MAX;
            state.send();
        }
    }
}

/// What a call gave.
pub struct Answer<A> {
    /// The answer's message.
    pub message: A,
    /// Its block bytes, verified.
    pub payload: Bytes,
    /// What the server now keeps, if anything.
    pub held: Option<Held>,
}

/// A call that waits for its answer. Dropping it cancels the call.
pub struct Call<A> {
    held: Option<Held>,
    answered: oneshot::Receiver<Frame>,
    answer: PhantomData<fn() -> A>,
}

impl<A: Message + Default> Future for Call<A> {
    type Output = Result<Answer<A>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Poll::Ready(answered) = Pin::new(&mut self.answered).poll(cx) else {
            self.held.iter().for_each(|held| held.link.0.state.lock().await_answer(cx));
            return Poll::Pending;
        };
        let mut held = self.held.take().expect("a call is not polled after its end");
        let Ok(Frame { label, message, payload }) = answered else {
            let ended = held.link.0.state.lock().outbox.as_ref().err().cloned();
            return Poll::Ready(Err(ended.expect("waiters are dropped when the connection ends")));
        };
        if label.kind != kind::HOLDING {
            held.call = 0;
        }
        Poll::Ready(match label.kind {
            kind::FAILURE => Err(decode::<Failure>(&message)?.into()),
            _ => {
                let held = (held.call != 0).then_some(held);
                decode(&message).map(|message| Answer { message, payload, held })
            }
        })
    }
}

/// The connection's task. However it ends, every call learns why.
struct Driver {
    state: Arc<Mutex<State>>,
    inbox: Inbox,
    next_pulse: Pin<Box<Sleep>>,
    missed_pulses: u32,
    address: String,
    ended_by: Error,
}

impl Driver {
    /// Does all that can be done now.
    fn poll(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while let Poll::Ready(frame) = self.inbox.poll_frame(cx) {
            self.deliver(frame?);
        }
        let mut state = self.state.lock();
        state.driver.clone_from(cx.waker());
        if let Ok(outbox) = &mut state.outbox {
            let _ = outbox.poll_flush(cx)?;
        }
        state.unsent = 0;
        if !state.watching && !state.waiters.is_empty() {
            (state.watching, self.missed_pulses) = (true, 0);
            self.next_pulse.as_mut().reset(Instant::now() + PULSE);
        }
        let watching = state.watching;
        drop(state);
        if watching {
            let _ = self.poll_pulses(cx)?;
        }
        Ok(())
    }

    /// Counts pulses and not time, so that this process being stopped is not blamed on the server.
    fn poll_pulses(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            ready!(self.next_pulse.as_mut().poll(cx));
            let mut state = self.state.lock();
            state.watching = !state.waiters.is_empty();
            if !state.watching {
                return Poll::Ready(Ok(()));
            }
            let heard = std::mem::take(&mut self.inbox.heard);
            self.missed_pulses = if heard { 0 } else { self.missed_pulses + 1 };
            if self.missed_pulses == MAX_MISSED_PULSES {
                let why = format!("nothing came for {:?}", PULSE * MAX_MISSED_PULSES);
                return Poll::Ready(Err(ErrorKind::Unavailable.because(why)));
            }
            self.next_pulse.as_mut().reset(Instant::now() + PULSE);
        }
    }

    /// A frame for no call is a pulse, or answers a call that was cancelled.
    fn deliver(&self, mut frame: Frame) {
        let mut state = self.state.lock();
        if frame.label.kind == kind::PART {
            if let Some(waiter) = state.waiters.get_mut(&frame.label.call) {
                waiter.parts.extend_from_slice(&frame.message);
            }
        } else if let Some(Waiter { answer, mut parts, .. }) = state.remove_waiter(frame.label.call)
        {
            state.vigil.end();
            drop(state);
            if !parts.is_empty() {
                parts.extend_from_slice(&frame.message);
                frame.message = parts.freeze();
            }
            let _ = answer.send(frame);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let doing = format_args!("lost the connection to {:?}", self.address);
        let mut state = self.state.lock();
        state.outbox = Err(self.ended_by.clone().context(doing));
        state.waiters.clear();
    }
}
