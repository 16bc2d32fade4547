//! Reading partitions: this carries out what the [`Fetcher`] decides.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use blockyard_core::{BlockId, Error, ErrorKind, Location, Result};
use blockyard_net::messages::RunWanted;
use blockyard_store::Block;
use blockyard_worker::Run;
use futures_util::future::{BoxFuture, poll_immediate};
use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};

use super::Shuffle;
use super::fetcher::{Aim, Fetcher, Order, Share, lacking, pieces_of};
use super::resolver::Extent;
use crate::{BlockManager, Reader};

/// All that one map wrote to one partition. It is never empty.
#[derive(Clone, Debug)]
pub struct Piece<Data = Block> {
    /// The map's id.
    pub map: u64,
    /// The partition's number.
    pub partition: u32,
    /// The bytes, verified.
    pub data: Data,
}

impl<Data> Piece<Data> {
    fn split(self) -> (Piece<()>, Data) {
        (Piece { map: self.map, partition: self.partition, data: () }, self.data)
    }

    fn with<Other>(&self, data: Other) -> Piece<Other> {
        Piece { map: self.map, partition: self.partition, data }
    }
}

/// Where a piece is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PieceStatus {
    /// Its name, which a get takes.
    pub id: BlockId,
    /// The map's id.
    pub map: u64,
    /// The partition's number.
    pub partition: u32,
    /// Its length in bytes.
    pub size: u64,
    /// The copies of the map's output.
    pub locations: Vec<Location>,
}

/// The pieces of some partitions: local ones first, and the others as they arrive.
///
/// It ends with `None` only after every piece. If outputs turn out to be missing, it hands over the
/// others, and then fails with their [maps](Error::missing_maps). Dropping it frees all that it holds.
pub struct ShuffleReader {
    fetcher: Fetcher,
    under_way: FuturesUnordered<BoxFuture<'static, (Share, Arrival)>>,
    arrived: VecDeque<(Share, std::vec::IntoIter<Piece<Body>>)>,
    /// Whether the limits may allow more requests.
    may_plan: bool,
    /// Where only sizes are wanted, the runs so far.
    measured: Option<Vec<(RunWanted, Run)>>,
    requests: u64,
    failure: Option<Error>,
}

enum Arrival {
    Runs(Vec<RunWanted>, Result<Vec<Result<Run>>>),
    Long(Piece<Result<Body>>),
}

enum Body {
    Whole(Block),
    /// A long piece that is to be streamed, or is larger than what may be in flight.
    Open(Box<Reader>),
}

async fn open_long(yard: BlockManager, extent: Extent, max_len: u64) -> Result<Body> {
    let gone = ErrorKind::NotFound.because(format!("{:?} is not there", extent.output));
    let reader = yard.open_extent(extent).await?.ok_or(gone)?;
    if reader.remaining() > max_len {
        return Ok(Body::Open(Box::new(reader)));
    }
    reader.rest().await.map(Body::Whole)
}

impl ShuffleReader {
    pub(super) fn new(fetcher: Fetcher) -> Self {
        let measured = (fetcher.aim == Aim::Sizes).then(Vec::new);
        let (under_way, arrived, requests, failure) = Default::default();
        Self { fetcher, under_way, arrived, may_plan: true, measured, requests, failure }
    }

    /// The next piece, or `None` after the last. After a failure it keeps failing.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        let max_len = self.fetcher.shuffle.max_bytes_in_flight;
        let Some((piece, body)) = self.next_body(max_len).await?.map(Piece::split) else {
            return Ok(None);
        };
        let reader = match body {
            Body::Whole(block) => return Ok(Some(piece.with(block))),
            Body::Open(reader) => reader,
        };
        // The piece is lost if this is cancelled.
        self.failure = Some(ErrorKind::Invalid.because("an earlier read of a piece was cancelled"));
        let block = Box::pin(reader.rest()).await.map_err(|cause| self.lost(piece.map, cause));
        self.failure = block.as_ref().err().cloned();
        block.map(|block| Some(piece.with(block)))
    }

    /// As [`ShuffleReader::next`], with long pieces streamed. That bounds memory whatever their size,
    /// and is faster. If such a piece fails midway, its map is the one that is missing.
    pub async fn next_reader(&mut self) -> Result<Option<Piece<Reader>>> {
        Ok(self.next_body(0).await?.map(Piece::split).map(|(piece, body)| {
            piece.with(match body {
                Body::Whole(block) => Reader(block.into()),
                Body::Open(reader) => *reader,
            })
        }))
    }

    /// The pieces as a stream, which ends after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Piece>> + Send {
        futures_util::stream::try_unfold(self, |mut reader| async {
            Ok(reader.next().await?.map(|piece| (piece, reader)))
        })
    }

    /// How many requests it has made so far, those to its own worker included.
    pub fn requests(&self) -> u64 {
        self.requests
    }

    /// The error for a piece that has failed after it was handed over.
    pub(super) fn lost(&self, map: u64, cause: Error) -> Error {
        lacking(&self.fetcher.shuffle, vec![map], cause)
    }

    /// The next piece, if that needs no waiting and no request has to be sent.
    pub fn next_at_hand(&mut self) -> Option<Piece> {
        let next = self.arrived.front()?.1.as_slice().first()?;
        if self.may_plan || self.failure.is_some() || matches!(next.data, Body::Open(_)) {
            return None;
        }
        let (piece, Body::Whole(block)) = self.take_arrived()?.split() else { return None };
        Some(piece.with(block))
    }

    /// Long pieces of up to `max_len` bytes are fetched whole.
    async fn next_body(&mut self, max_len: u64) -> Result<Option<Piece<Body>>> {
        loop {
            if self.failure.is_none() && std::mem::take(&mut self.may_plan) {
                self.plan(max_len);
                // Polling is what sends a request.
                if let Some(Some(arrival)) = poll_immediate(self.under_way.next()).await {
                    self.take(arrival);
                }
            }
            self.failure.clone().map_or(Ok(()), Err)?;
            if let Some(piece) = self.take_arrived() {
                return Ok(Some(piece));
            } else if self.may_plan {
                continue;
            }
            match self.under_way.next().await {
                Some(arrival) => self.take(arrival),
                None => return Box::pin(self.end()).await.map(|()| None),
            }
        }
    }

    async fn end(&mut self) -> Result<()> {
        let Err(lacking) = self.fetcher.outcome() else { return Ok(()) };
        // Running maps again is of no use if the whole shuffle is gone.
        let removed = self.fetcher.shuffle.check_registered().await.err();
        let failure = removed.filter(|it| it.kind() == ErrorKind::NotFound).unwrap_or(lacking);
        Err(self.failure.insert(failure).clone())
    }

    fn plan(&mut self, max_len: u64) {
        let yard = self.fetcher.shuffle.yard.clone();
        self.fetcher.plan(|share, order| {
            let yard = yard.clone();
            self.requests += 1;
            self.under_way.push(match order {
                Order::Fetch(request) => Box::pin(async move {
                    let answer = yard.fetch_runs(&request).await;
                    (share, Arrival::Runs(request.runs, answer))
                }),
                Order::Stream(piece) => Box::pin(async move {
                    let (piece, extent) = piece.split();
                    (share, Arrival::Long(piece.with(open_long(yard, extent, max_len).await)))
                }),
            });
        });
    }

    fn take(&mut self, (share, arrival): (Share, Arrival)) {
        let mut pieces = Vec::new();
        match arrival {
            Arrival::Runs(wanted, answer) => {
                let deliver = |wanted, run| match &mut self.measured {
                    Some(measured) => measured.push((wanted, run)),
                    None => pieces.extend(
                        pieces_of(wanted, run)
                            .map(Piece::split)
                            .map(|(it, block)| it.with(Body::Whole(block))),
                    ),
                };
                self.failure = self.fetcher.take_answer(share, wanted, answer, deliver).err();
            }
            Arrival::Long(piece) => match piece.split() {
                (piece, Ok(body)) => pieces.push(piece.with(body)),
                (piece, Err(cause)) => self.fetcher.note_missing(piece.map, cause),
            },
        }
        self.may_plan = true;
        if pieces.is_empty() {
            self.fetcher.release(share);
        } else {
            self.arrived.push_back((share, pieces.into_iter()));
        }
    }

    fn take_arrived(&mut self) -> Option<Piece<Body>> {
        let piece = self.arrived.front_mut()?.1.next();
        if let Some((share, _)) = self.arrived.pop_front_if(|(_, rest)| rest.len() == 0) {
            self.fetcher.release(share);
            self.may_plan = true;
        }
        piece
    }

    /// Receives what was asked for, so that the worker is free to hear that the reader is gone.
    pub async fn settle(&mut self) {
        while self.under_way.next().await.is_some() {}
    }
}

pub(super) async fn stat(shuffle: &Shuffle, partitions: Range<u32>) -> Result<Vec<PieceStatus>> {
    let mut reader =
        ShuffleReader::new(Fetcher::of_all_maps(shuffle, partitions, Aim::Sizes).await?);
    reader.next_body(0).await?;
    let number = shuffle.number();
    let outputs = shuffle.yard.list(&format!("shuffle_{number}_")).await?;
    let locations = HashMap::<_, _>::from_iter(outputs.into_iter().map(|it| (it.id, it.locations)));
    let mut pieces = Vec::new();
    for (RunWanted { map, from, .. }, run) in reader.measured.unwrap_or_default() {
        let locations = locations.get(&BlockId::map_output(number, map));
        for (partition, size) in (from..).zip(run.sizes).filter(|&(_, size)| size > 0) {
            let (id, locations) =
                (BlockId::shuffle(number, map, partition), locations.cloned().unwrap_or_default());
            pieces.push(PieceStatus { id, map, partition, size, locations });
        }
    }
    pieces.sort_unstable_by_key(|piece| (piece.map, piece.partition));
    Ok(pieces)
}
