//! Answers the native protocol's requests about single blocks.

use std::sync::Arc;

use blockyard_core::{App, ByteRange, Error, ErrorKind, Family, HoldKind, Result, Scope, Source};
use blockyard_net::messages::{
    Coded, DropFromMemory, Dropped, FetchRuns, FindDoor, Finish, Get, GiveUp, Glance, Got, Inspect,
    LeaseVoteRequest, LoanId, Mirror, OpenWriter, Put, Read, ReadBack, Status, Stored, Thin, Write,
    WriterOpened,
};
use blockyard_net::{CallId, Lender, MAX_PAYLOAD_LEN, Method, Reply, Request, Service};
use blockyard_store::Key;
use blockyard_sys::Extent;
use tokio::sync::Mutex;

use crate::holds::Hold;
use crate::lending::Space;
use crate::reader::Pieces;
use crate::writer::Destination;
use crate::{Wanted, Worker, Writer};

/// The lock is fair, so pieces keep their order.
type HeldWriter = Mutex<Option<OpenPut>>;

/// With its place among the pins, if it reads from memory.
struct HeldReader(Arc<Pieces>, #[expect(dead_code, reason = "it is only held")] Option<Hold>);

struct OpenPut {
    writer: Writer,
    received: u64,
    /// If the client writes the block in place.
    space: Option<Space>,
    /// The idempotency key of a put that no master sees.
    local_call: Option<CallId>,
}

impl Service for Worker {
    /// In the store's own memory, so that a small block stays where it was received.
    fn buffer(&self, len: u64) -> Result<Extent> {
        self.node.buffer(len)
    }

    fn lender(&self) -> Option<&Arc<Lender>> {
        self.lender.as_ref()
    }

    async fn call(self: Arc<Self>, request: Request) -> Result<Reply> {
        // A view that was dropped before such a call began must not be in its way.
        if matches!(request.kind, Put::KIND | OpenWriter::KIND | Status::KIND) {
            self.lender.iter().for_each(|lender| lender.collect());
        }
        // Each is boxed so that a hit in memory does not pay for moving their larger futures.
        match request.kind {
            Get::KIND => self.answer_get(&request).await,
            Glance::KIND => self.answer_glance(&request),
            Read::KIND => Box::pin(read(&request)).await,
            Put::KIND => Box::pin(self.answer_put(request)).await,
            FetchRuns::KIND => Box::pin(self.answer_fetch_runs(&request)).await,
            OpenWriter::KIND | Write::KIND | Finish::KIND => {
                Box::pin(self.answer_writer(request)).await
            }
            _ => Box::pin(self.answer_other(request)).await,
        }
    }
}

impl Worker {
    async fn answer_get(&self, request: &Request) -> Result<Reply> {
        let get: Get = request.decode()?;
        let (app, scope) = (App::new(&get.key.app)?, Scope::from_code(get.scope)?);
        let (key, range) =
            (Key::new(&app, &get.key.name), ByteRange { start: get.start, end: get.end });
        if (range, scope, get.generation) == (ByteRange::ALL, Scope::Anywhere, None)
            && let Some(block) = self.peek(key)
            && block.len() <= MAX_PAYLOAD_LEN
            && !self.lends(get.loan, block.len() as u64)
        {
            self.node.activity().hit(Source::Memory, block.len() as u64);
            let type_description = block.type_description().as_bytes().to_vec();
            let got = Got { type_description, ..Got::default() };
            return Ok(Reply::new(&got).with_payload(block.into_bytes(), None));
        }
        let Get { generation, in_place, .. } = get;
        let wanted = Wanted { key: key.to_block_key()?, range, scope, generation, in_place };
        Box::pin(self.open_reader(request, wanted, get.loan)).await
    }

    async fn open_reader(
        &self,
        request: &Request,
        wanted: Wanted,
        loan: Option<LoanId>,
    ) -> Result<Reply> {
        let key = wanted.key.clone();
        let pin = |len| self.holds.add(request.client.clone(), HoldKind::Pin, key.clone(), len);
        let Some(mut reader) = self.reader(wanted).await? else {
            return Ok(Reply::new(&Got { missing: true, ..Got::default() }));
        };
        let (source, len) = (reader.source().code(), reader.remaining());
        let type_description = reader.type_description().as_bytes().to_vec();
        let got = Got { source, type_description, codec: reader.codec as u32, ..Got::default() };
        if self.lends(loan, len)
            && let Some(pinned) = reader.pinned().await
            && let Some(lent) = self.lend(loan, pin(len).tied_to(pinned), &got)
        {
            return Ok(Reply::new(&lent));
        } else if len > MAX_PAYLOAD_LEN as u64 {
            let got = Got { held_len: len, generation: reader.generation, ..got };
            let hold = reader.is_in_memory().then(|| pin(len));
            return Ok(Reply::new(&got).holding(HeldReader(reader.into_pieces(), hold)));
        }
        let room = request.room_for_answer(if reader.is_in_memory() { 0 } else { len }).await?;
        Ok(Reply::new(&got).with_payload(reader.rest().await?.into_bytes(), room))
    }

    async fn answer_put(&self, request: Request) -> Result<Reply> {
        let put: Put = request.decode()?;
        if put.mandate.is_some() {
            let stored =
                async { self.open_writer(None, put).await?.finish_for_peer(request.payload).await };
            return Ok(Reply::new(&Box::pin(stored).await?));
        }
        let (key, options) = (put.key.checked()?, put.options.checked()?);
        Ok(Reply::new(&Stored::new(
            self.put_for(put.call, (&key).into(), request.payload, &options).await?,
            None,
        )))
    }

    async fn open_writer(
        &self,
        client: Option<Arc<str>>,
        Put { key, options, mandate, call }: Put,
    ) -> Result<Writer> {
        let (key, options) = (key.checked()?, options.checked()?);
        let Some(mandate) = mandate else {
            return self.writer_for(client, call, (&key).into(), &options).await;
        };
        let incoming = self.in_cluster()?.receive(key, options, mandate, false).await?;
        Ok(Writer(Destination::Copy(Box::new(incoming)), None))
    }

    async fn answer_writer(&self, request: Request) -> Result<Reply> {
        if request.kind == OpenWriter::KIND {
            let OpenWriter { put, loan } = request.decode()?;
            let (key, options) = (put.key.checked()?, put.options.checked()?);
            let local_call = put.call.filter(|_| self.cluster_for(&options).is_none());
            let writer = Box::pin(self.open_writer(request.client.clone(), put)).await?;
            let space = match loan.filter(|_| !writer.exists()) {
                Some(loan) => Box::pin(self.lend_space(loan, key, &options)).await?,
                None => None,
            };
            let opened = WriterOpened {
                exists: writer.exists(),
                lent_at: space.as_ref().map(|it| it.offset),
            };
            let open = OpenPut { writer, received: 0, space, local_call };
            return Ok(Reply::new(&opened).holding(HeldWriter::new(Some(open))));
        }
        let (last, piece) = (request.kind == Finish::KIND, request.payload.clone());
        let Write { offset, block_len } =
            if last { request.decode::<Finish>()?.write } else { request.decode()? };
        let mut held = request.target::<HeldWriter>()?.lock().await;
        // It is taken out, so that it ends with a write that fails or is cancelled.
        let OpenPut { mut writer, received, space, local_call } =
            held.take().ok_or_else(Error::broken_writer)?;
        if let Some(space) = space.filter(|_| last) {
            let result = space.finish(writer, offset).await?;
            self.local_calls.record_put(local_call);
            return Ok(Reply::new(&Stored::new(result, None)));
        } else if offset != received {
            return Err(ErrorKind::Invalid.because("a piece of the block came out of order"));
        }
        if let Some(len) = block_len {
            writer.expect(len);
        }
        if last {
            let response = writer.finish_for_peer(piece).await?;
            self.local_calls.record_put(local_call);
            return Ok(Reply::new(&response));
        }
        let received = received + piece.len() as u64;
        writer.write(piece).await?;
        *held = Some(OpenPut { writer, received, space: None, local_call });
        Ok(Reply::default())
    }

    async fn answer_other(&self, request: Request) -> Result<Reply> {
        match request.kind {
            DropFromMemory::KIND => {
                let key = request.decode::<DropFromMemory>()?.key.checked()?;
                let fate = self.node.drop_from_memory((&key).into()).await?;
                Ok(Reply::new(&Dropped { fate: fate.map(Coded::code) }))
            }
            Inspect::KIND => {
                let Inspect { key, verify } = request.decode()?;
                Ok(Reply::new(&self.in_cluster()?.inspect_own(&key.checked()?, verify).await?))
            }
            LeaseVoteRequest::KIND => {
                Ok(Reply::new(&self.in_cluster()?.cast_vote(&request.decode()?)))
            }
            ReadBack::KIND => {
                let writer = request.target::<HeldWriter>()?.lock().await.take();
                let writer = writer.ok_or_else(Error::broken_writer)?.writer;
                Ok(Reply::default().holding(HeldReader(writer.read_back().await?.0, None)))
            }
            FindDoor::KIND => Ok(Reply::new(&self.lender.as_ref().map_or_default(|it| it.door()))),
            Mirror::KIND => {
                let Mirror { key, digest } = request.decode()?;
                let key = key.checked()?;
                if !matches!(key.id.family(), Some(Family::Broadcast(_))) {
                    return Err(ErrorKind::Invalid.because(format!("{key} is of no broadcast")));
                } else if let Some(member) = &self.member {
                    member.mirror(&key, digest).await?;
                }
                Ok(Reply::default())
            }
            Thin::KIND => Ok(Reply::new(&match &self.member {
                Some(member) => member.thin(&request.decode::<Thin>()?.key.checked()?).await?,
                None => 0,
            })),
            GiveUp::KIND => Ok(Reply::new(
                &self.in_cluster()?.give_up(&request.decode::<GiveUp>()?.task).await?,
            )),
            _ => self.answer_about_cluster(&request).await,
        }
    }
}

async fn read(request: &Request) -> Result<Reply> {
    let Read { start, end } = request.decode()?;
    let room = request.room_for_answer(end.saturating_sub(start)).await?;
    let piece = request.target::<HeldReader>()?.0.read(start..end).await?;
    Ok(Reply::default().with_payload(piece, room))
}
