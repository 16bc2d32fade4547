//! One connection's requests, answered in the order they come.
//!
//! Spark retries a closed connection, and never a failure. So what may pass ends the connection, and only
//! what is lost or wrong gets a failure.

use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::Arc;

use blockyard_core::{Error, ErrorKind, Result};
use blockyard_sys::peer::PeerUser;
use foldhash::HashMap;
use rustls::{ServerConnection, StreamOwned};

use crate::auth::Gate;
use crate::executors::Executor;
use crate::link::{Link, Socket, Transport};
use crate::outputs::{Outputs, Prefetch};
use crate::server::{Connection, Service};
use crate::wire::{
    Answer, BlockList, ChunkName, MAX_FRAME_LEN, Message, Reply, Request, malformed,
};

/// The longest frame before a client has proved the secret.
const MAX_HANDSHAKE_LEN: u64 = 8 << 10;
/// The memory for one connection's open streams, and what each takes beside its list.
const MAX_STREAMS_WEIGHT: usize = 32 << 20;
const STREAM_WEIGHT: usize = 512;
/// The most buffer that is kept between frames.
const MAX_IDLE_FRAME_LEN: usize = 4 << 10;

struct Session<'a> {
    service: &'a Service,
    connection: &'a Connection,
    gate: Gate,
    /// Decides which executors' files the client may use.
    user: PeerUser,
    streams: HashMap<u64, Stream>,
    streams_weight: usize,
    last_stream: u64,
}

struct Stream {
    origin: Result<Origin>,
    blocks: BlockList,
    next_index: u32,
    weight: usize,
}

enum Origin {
    Files(Arc<Executor>),
    Cluster(Box<Prefetch>),
}

/// Serves a connection until it ends, and says why it did.
pub(crate) fn serve(connection: &Connection, service: &Service) -> Error {
    let socket = &connection.socket;
    let gate = if service.settings.auth.is_some() { Gate::Closed(None) } else { Gate::Open };
    let user = match (socket.local_addr(), socket.peer_addr()) {
        _ if !service.settings.isolates_users => PeerUser::Trusted,
        (Ok(local_address), Ok(peer_address)) => PeerUser::identify(local_address, peer_address),
        _ => PeerUser::Unknown,
    };
    let last_stream = fastrand::u64(..1 << 62);
    let mut session = Session {
        service,
        connection,
        gate,
        user,
        streams: HashMap::default(),
        streams_weight: 0,
        last_stream,
    };
    let mut link = match open(socket, service) {
        Ok(transport) => Link::new(transport),
        Err(error) => return error.into(),
    };
    let Err(cause) = session.run(&mut link);
    drop(session);
    let _ = link.close(socket);
    cause
}

fn open(
    socket: &Arc<TcpStream>,
    Service { settings, .. }: &Service,
) -> io::Result<Box<dyn Transport>> {
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(settings.timeout))?;
    socket.set_write_timeout(Some(settings.timeout))?;
    let socket = Socket(Arc::clone(socket));
    Ok(
        match settings
            .tls
            .clone()
            .map(ServerConnection::new)
            .transpose()
            .map_err(io::Error::other)?
        {
            Some(tls) => Box::new(StreamOwned::new(tls, socket)),
            None => Box::new(socket),
        },
    )
}

/// Settings that differ between the two ends show only as bytes that make no sense.
fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => malformed(format_args!(
            "is unreadable ({error}); are spark.ssl.rpc.* and spark.network.crypto.* the same at both ends?"
        )),
        _ => error.into(),
    }
}

impl Session<'_> {
    fn run(&mut self, link: &mut Link) -> Result<!> {
        let mut frame = Vec::new();
        loop {
            self.read_frame(link, &mut frame).map_err(unreadable)?;
            match Request::parse(&frame)? {
                Request::Chunk(name) => self.send_chunk(link, name)?,
                Request::Rpc { id, body } if Gate::is_handshake(body) => {
                    self.shake(link, id, body)?
                }
                Request::Rpc { id, body } => {
                    let answer =
                        self.admitted(body).and_then(|(app, message)| self.answer(app, message));
                    reply(link, id, answer.map(|answer| answer.encode()))?;
                    if self.streams_weight > MAX_STREAMS_WEIGHT {
                        return Err(malformed("opens one stream too many, and none is being read"));
                    }
                }
                Request::Upload { id, meta, len } => self.take_upload(link, id, meta, len)?,
                Request::MergedMeta { id } => reply(link, id, Err(Message::no_push()))?,
                Request::OneWay => {}
            }
        }
    }

    /// Memory grows with the bytes that come, and not with the length that is claimed.
    fn read_frame(&self, link: &mut Link, frame: &mut Vec<u8>) -> io::Result<()> {
        frame.clear();
        frame.shrink_to(MAX_IDLE_FRAME_LEN);
        let most = if let Gate::Closed(_) = self.gate { MAX_HANDSHAKE_LEN } else { MAX_FRAME_LEN };
        let mut len = [0; 8];
        link.read_exact(&mut len)?;
        let len = u64::from_be_bytes(len).wrapping_sub(8);
        if !(1..=most).contains(&len) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("a frame may have {most} bytes, not {len}"),
            ));
        }
        frame.resize((len as usize).min(MAX_IDLE_FRAME_LEN), 0);
        link.read_exact(frame)?;
        let rest = len - frame.len() as u64;
        if rest > 0 && link.take(rest).read_to_end(frame)? as u64 != rest {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    fn admitted<'b>(&self, body: &'b [u8]) -> Result<(&'b str, Message<'b>)> {
        let (app, message) = Message::parse(body)?;
        self.gate.admit(app).map(|()| (app, message))
    }

    fn shake(&mut self, link: &mut Link, id: u64, body: &[u8]) -> Result<()> {
        match self.gate.shake(self.service.settings.auth.as_ref(), body) {
            Ok((answer, keys)) => {
                self.connection.deadline.lock().take_if(|_| matches!(self.gate, Gate::Passed(_)));
                reply(link, id, Ok(answer))?;
                keys.map_or(Ok(()), |keys| Ok(link.wrap(|transport| keys.wrap(transport))?))
            }
            Err(error) => {
                reply(link, id, Err(error.clone()))?;
                if error.kind() == ErrorKind::Denied { Err(error) } else { Ok(()) }
            }
        }
    }

    fn answer(&mut self, app: &str, message: Message<'_>) -> Result<Answer> {
        let Service { executors, outputs, .. } = self.service;
        let done = |result: Result<()>| result.map(|()| Answer::Done);
        match message {
            Message::Register { executor, registration } => {
                done(executors.register(self.user, app, executor, &registration))
            }
            Message::Fetch { executor, blocks } => Ok(self.open_stream(app, executor, blocks)),
            // The plugin removes its own outputs.
            Message::Remove { executor, .. } if Outputs::parse_run_token(executor).is_some() => {
                Ok(Answer::Removed(0))
            }
            Message::Remove { executor, files } => {
                executors.remove(self.user, app, executor, &files).map(Answer::Removed)
            }
            Message::LocalDirs { executors: ids } => {
                executors.local_dirs(self.user, app, ids).map(Answer::LocalDirs)
            }
            Message::Diagnose { executor, diagnosis } => {
                executors.diagnose(self.user, app, executor, &diagnosis).map(Answer::Cause)
            }
            Message::Heartbeat(lease) => done(outputs.heartbeat(app, &lease)),
            Message::RemoveShuffle { run_token, shuffle } => {
                done(outputs.remove_shuffle(app, run_token, shuffle))
            }
            Message::End { run_token } => done(outputs.end(app, run_token)),
            Message::Upload(..) => Err(malformed("is an upload without its bytes")),
        }
    }

    /// No file is touched yet. What is wrong shows in the chunks.
    fn open_stream(&mut self, app: &str, executor: &str, blocks: BlockList) -> Answer {
        let origin = match Outputs::parse_run_token(executor) {
            Some(run_token) => {
                self.service.outputs.prefetch(app, run_token).map(Box::new).map(Origin::Cluster)
            }
            None => self.service.executors.get(self.user, app, executor).map(Origin::Files),
        };
        let (chunks, weight) =
            (blocks.remaining(), blocks.weight() + STREAM_WEIGHT + app.len() + executor.len());
        self.last_stream += 1;
        if chunks > 0 {
            self.streams_weight += weight;
            self.streams.insert(self.last_stream, Stream { origin, blocks, next_index: 0, weight });
        }
        Answer::Stream { id: self.last_stream, chunks }
    }

    fn send_chunk(&mut self, link: &mut Link, name: ChunkName<'_>) -> Result<()> {
        let wanted =
            name.numbers().and_then(|(id, index)| Some((id, index, self.streams.get_mut(&id)?)));
        let Some((id, _, stream)) = wanted.filter(|(_, index, stream)| *index == stream.next_index)
        else {
            return Ok(
                link.reply(Reply::NoChunk(name, "it is not the next chunk of an open stream"))?
            );
        };
        let block = stream.blocks.next().expect("a stream is forgotten with its last block");
        stream.next_index += 1;
        let start = |link: &mut Link, found: Result<u64>| match found {
            Ok(len) if name.can_carry(len) => {
                Ok(link.reply(Reply::Chunk(name, len)).map(|()| true)?)
            }
            Ok(_) => Ok(link
                .reply(Reply::NoChunk(name, "a block of 2 GiB must be fetched as a stream"))
                .map(|()| false)?),
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            Err(error) => {
                tracing::warn!("cannot serve a block to Spark: {error}");
                Ok(link.reply(Reply::NoChunk(name, &error.to_string())).map(|()| false)?)
            }
        };
        let Service { executors, outputs, .. } = self.service;
        match &mut stream.origin {
            Err(error) => drop(start(link, Err(error.clone()))?),
            Ok(Origin::Files(executor)) => {
                let found = executors.locate(executor, &block);
                if start(
                    link,
                    found.as_ref().map(|(_, it)| it.end - it.start).map_err(Error::clone),
                )? {
                    found.and_then(|(file, range)| Ok(link.send_file(&file, range)?))?;
                }
            }
            Ok(Origin::Cluster(prefetch)) => {
                let found = outputs.locate(prefetch, block, &stream.blocks);
                if start(link, found.as_ref().map(|it| it.len()).map_err(Error::clone))? {
                    outputs.send(found?, link)?;
                }
            }
        }
        if stream.blocks.remaining() == 0 {
            self.streams_weight -= stream.weight;
            self.streams.remove(&id);
        }
        Ok(())
    }

    fn take_upload(&mut self, link: &mut Link, id: u64, meta: &[u8], len: u64) -> Result<()> {
        let (app, lease, upload) = match self.admitted(meta) {
            Ok((app, Message::Upload(lease, upload))) => (app, lease, upload),
            other => {
                let refusal = other.err().unwrap_or_else(|| malformed("is no upload"));
                return reply(link, id, Err(refusal.clone())).and(Err(refusal));
            }
        };
        let mut body = link.take(len);
        let stored = self.service.outputs.upload(app, &lease, upload, &mut body);
        // The client hears of a failure only if it can finish sending.
        io::copy(&mut body, &mut io::sink())?;
        reply(link, id, stored.map(|()| Vec::new()))
    }
}

fn reply(link: &mut Link, id: u64, answer: Result<Vec<u8>>) -> Result<()> {
    Ok(match answer {
        Ok(body) => link.reply(Reply::Rpc(id, &body)),
        Err(error) => link.reply(Reply::RpcFailure(id, &error.to_string())),
    }?)
}
