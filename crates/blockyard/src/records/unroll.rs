//! Putting records whose number is not known. The source is read once.
//!
//! Live values, and the bytes of a block that has only memory to go to, gather here under a reservation
//! that grows with them. If it is refused they go on to the disk, or else back to the caller.

use std::sync::Arc;
use std::{fmt, vec};

use blockyard_core::{Durability, Error, ErrorKind, PIECE_LEN, PutOptions, PutResult, Result};
use blockyard_store::Unrolling;
use blockyard_worker::Last;
use bytes::Bytes;
use get_size2::GetSize;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frames::{Deframer, Framer};
use super::live::{LiveRecords, heap_size};
use super::{Postcard, Records, Serializer};
use crate::Writer;

/// A put of records has failed.
pub struct Refused<T, I, S = Postcard> {
    /// Why.
    pub error: Error,
    /// All the records, in order, unless some are gone: those that have left for a disk, or one that
    /// could not be serialized. So they always come back from a `MEMORY_ONLY` put that finds no space.
    pub records: Option<Returned<T, I, S>>,
}

/// The records that a put had taken, and then the rest of its source. The memory that was reserved for
/// the former is given back when they are used up or dropped.
pub struct Returned<T, I, S = Postcard> {
    taken: Option<Box<Taken<T, S>>>,
    rest: I,
}

pub(crate) struct Taken<T, S> {
    live: vec::IntoIter<T>,
    deframer: Deframer<T, S>,
    pieces: vec::IntoIter<Bytes>,
    _room: Option<Unrolling>,
}

/// Why a put failed, with all that it had taken if it still has that.
pub(crate) struct Failure<T, S>(Error, Option<Box<Taken<T, S>>>);

impl<T, S> Failure<T, S> {
    pub(crate) fn with_rest<I>(self, rest: I) -> Refused<T, I, S> {
        Refused {
            error: self.0,
            records: self.1.map(|taken| Returned { taken: Some(taken), rest }),
        }
    }
}

impl<T, I, S> Refused<T, I, S> {
    /// For a put that has taken nothing.
    pub(crate) fn untouched(error: Error, rest: I) -> Self {
        Self { error, records: Some(Returned { taken: None, rest }) }
    }
}

impl<T: DeserializeOwned, I: Iterator<Item = T>, S: Serializer> Iterator for Returned<T, I, S> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        while let Some(taken) = &mut self.taken {
            if let Some(record) =
                taken.live.next().map(Ok).or_else(|| taken.deframer.next().transpose())
            {
                return Some(record.inspect_err(|_| self.taken = None));
            }
            match taken.pieces.next() {
                Some(piece) => taken.deframer.feed(piece),
                None => self.taken = None,
            }
        }
        self.rest.next().map(Ok)
    }
}

impl<T, I, S> From<Refused<T, I, S>> for Error {
    fn from(refused: Refused<T, I, S>) -> Self {
        refused.error
    }
}

impl<T, I, S> fmt::Debug for Refused<T, I, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

/// A put in progress. Records go in without waiting, until it says that it has to be flushed.
pub(crate) struct Unroller<T, S> {
    writer: Writer,
    serializer: S,
    /// `Some` while records are kept as values.
    live: Option<Vec<T>>,
    heap: u64,
    framer: Framer,
    /// `Some` while live values or frames gather under it.
    room: Option<Unrolling>,
    /// The frames that have been written, if they may have to be given back.
    sent: Option<Vec<Bytes>>,
    disposable: bool,
    unserializable: Option<Error>,
}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static, S: Serializer> Unroller<T, S> {
    pub(crate) async fn begin(
        records: &Records<T, S>,
        name: &str,
        options: PutOptions,
        may_stay_live: bool,
    ) -> Result<Self> {
        let (level, yard) = (options.level, &records.yard);
        let writer = yard.writer(name, records.options(name, options)?).await?;
        let (node, disposable) =
            (yard.worker().map(|it| it.node()), level.durability() == Durability::Disposable);
        let live = (may_stay_live && level.is_deserialized() && node.is_some()).then(Vec::new);
        let key = yard.owned_key(name)?;
        let room = node.filter(|_| disposable || live.is_some()).map(|node| node.unrolling(key));
        let (serializer, sent) = (records.serializer.clone(), disposable.then(Vec::new));
        Ok(Self {
            writer,
            serializer,
            live,
            heap: 0,
            framer: Framer::default(),
            room,
            sent,
            disposable,
            unserializable: None,
        })
    }

    /// Takes records until it has to be flushed, and says whether the source may have more.
    #[inline]
    pub(crate) fn take(&mut self, source: &mut impl Iterator<Item = T>) -> bool
    where
        T: GetSize,
    {
        let (Some(live), Some(room)) = (&mut self.live, &self.room) else {
            return self.serialize(source);
        };
        let room = room.size();
        for record in source {
            self.heap += heap_size(&record);
            live.push(record);
            if self.heap + size_of_val(&live[..]) as u64 > room {
                return true;
            }
        }
        false
    }

    #[inline]
    pub(crate) fn serialize(
        &mut self,
        source: &mut impl Iterator<Item: std::borrow::Borrow<T>>,
    ) -> bool {
        let due = self.room.as_ref().map_or(PIECE_LEN, |room| room.size() as usize);
        for record in source {
            match self.framer.push(std::borrow::Borrow::borrow(&record), &self.serializer) {
                Ok(ended) if ended && self.framer.bytes.len() >= due => return true,
                Ok(_) => {}
                Err(error) => return (self.unserializable = Some(error), true).1,
            }
        }
        false
    }

    fn gathered(&self) -> u64 {
        self.heap
            + (size_of_val(self.live.as_deref().unwrap_or_default()) + self.framer.bytes.len())
                as u64
    }

    /// Reserves for what has gathered, or passes it on.
    pub(crate) async fn flush(mut self) -> Result<Self, Failure<T, S>> {
        if let Some(error) = self.unserializable.take() {
            return Err(Failure(error, None));
        }
        match self.make_room().await {
            Ok(()) => Ok(self),
            Err(error) => Err(self.fail(error)),
        }
    }

    async fn make_room(&mut self) -> Result<()> {
        let gathered = self.gathered();
        if let Some(room) = &mut self.room {
            // A little ahead, so that this is not needed for each record.
            if room.grow_to(gathered + gathered / 16).await? || room.grow_to(gathered).await? {
                return Ok(());
            } else if self.disposable {
                return Err(ErrorKind::NoSpace.because(
                    "the records do not fit in memory; a put of unknown length evicts only for half of the budget",
                ));
            }
            for record in self.live.take().into_iter().flatten() {
                if self.framer.push(&record, &self.serializer)? {
                    self.send().await?;
                }
            }
            (self.room, self.heap) = (None, 0);
            return Ok(());
        }
        self.send().await
    }

    async fn send(&mut self) -> Result<()> {
        let next = Vec::with_capacity(self.framer.bytes.capacity());
        let frames = Bytes::from(std::mem::replace(&mut self.framer.bytes, next));
        self.sent.iter_mut().for_each(|sent| sent.push(frames.clone()));
        self.writer.write(frames).await
    }

    fn fail(mut self, error: Error) -> Failure<T, S> {
        self.framer.end_frame();
        let pieces = self.sent.map(|sent| [sent, vec![self.framer.bytes.into()]].concat());
        Failure(
            error,
            pieces.map(|pieces| {
                Taken::new(self.live.unwrap_or_default(), pieces, self.serializer, self.room)
            }),
        )
    }

    pub(crate) async fn finish(mut self) -> Result<PutResult, Failure<T, S>> {
        self.framer.end_frame();
        let Self { mut writer, serializer, live, heap, framer, room, sent, .. } = self;
        // The block takes the place of the reservation.
        let gathered = room.is_some();
        drop(room);
        if let Some(mut live) = live {
            live.shrink_to_fit();
            let live = Arc::new(live);
            let stored = async {
                writer
                    .finish_with(Last::Live(LiveRecords::measure(&live, heap, &serializer)?))
                    .await
            };
            let stored = stored.await;
            return stored.map_err(|error| {
                Failure(
                    error,
                    Arc::into_inner(live)
                        .map(|live| Taken::new(live, Vec::new(), serializer, None)),
                )
            });
        }
        let last = Bytes::from(framer.bytes.into_boxed_slice());
        let stored = async {
            if !gathered {
                writer.pass_on_gathered().await?;
            }
            writer.finish_with(last.clone()).await
        };
        let stored = stored.await;
        stored.map_err(|error| {
            Failure(
                error,
                sent.map(|sent| {
                    Taken::new(Vec::new(), [sent, vec![last]].concat(), serializer, None)
                }),
            )
        })
    }
}

impl<T: DeserializeOwned, S: Serializer> Taken<T, S> {
    fn new(live: Vec<T>, pieces: Vec<Bytes>, serializer: S, _room: Option<Unrolling>) -> Box<Self> {
        Box::new(Self {
            live: live.into_iter(),
            deframer: Deframer::new(serializer, false),
            pieces: pieces.into_iter(),
            _room,
        })
    }
}
