//! Decides which pieces a reader asks of whom, and when. It does no I/O.
//!
//! Each holder has a queue, in the reader's order of preference. A run starts in the first queue that
//! can serve it, and moves on when that fails. The last queue is for "any copy", whose answer is final.
//! Sizes are not known beforehand: the first request for a run brings its sizes, and its bytes if they fit.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use blockyard_core::{BlockId, Error, ErrorKind, Result};
use blockyard_net::messages::{FetchRuns, RunWanted};
use blockyard_store::Block;
use blockyard_worker::Run;
use foldhash::HashMap;

use super::resolver::Extent;
use super::tracker::{Outlook, Outputs};
use super::{Piece, Shuffle};

/// The most bytes in one answer. A longer piece is streamed by itself.
const REQUEST_LEN: u64 = 512 << 10;
/// How many requests to one holder may be under way or wait to be taken.
const REQUESTS_PER_HOLDER: usize = 4;
/// How many of the missing maps a message names.
const MAX_NAMED_MAPS: usize = 20;

/// What a reader is after.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    /// Each partition's bytes.
    Pieces,
    /// Each run's bytes, as one piece.
    Runs,
    Sizes,
}

pub(super) struct Fetcher {
    pub(super) aim: Aim,
    pub(super) shuffle: Shuffle,
    outputs: Arc<Outputs>,
    queues: Vec<Queue>,
    queue_by_holder: HashMap<u64, usize>,
    /// Zero if only sizes are wanted.
    request_len: u64,
    bytes_in_flight: u64,
    /// The generations that were found of maps which the tracker did not list.
    found: HashMap<u64, u64>,
    missing: BTreeMap<u64, Error>,
}

#[derive(Default)]
struct Queue {
    holder: Option<u64>,
    waiting: VecDeque<Waiting>,
    requests: usize,
    pieces: usize,
    failed: bool,
}

enum Waiting {
    /// With its length, if that is known.
    Run(RunWanted, Option<u64>),
    Long(Box<Piece<Extent>>),
}

/// What a request takes of the reader's limits, until its pieces have been handed over.
#[derive(Clone, Copy)]
pub(super) struct Share {
    queue: usize,
    pieces: usize,
    len: u64,
}

pub(super) enum Order {
    Fetch(FetchRuns),
    Stream(Box<Piece<Extent>>),
}

impl Fetcher {
    pub(super) async fn of_all_maps(
        shuffle: &Shuffle,
        partitions: Range<u32>,
        aim: Aim,
    ) -> Result<Self> {
        shuffle.layout.check(&partitions).map_err(|error| error.context(shuffle.id()))?;
        Self::new(shuffle, shuffle.needed_maps()?.map(|map| (map, partitions.clone())), aim).await
    }

    pub(super) async fn new(
        shuffle: &Shuffle,
        runs: impl Iterator<Item = (u64, Range<u32>)>,
        aim: Aim,
    ) -> Result<Self> {
        let (outputs, Outlook { mut workers, partial }) = shuffle.locate().await?;
        // At random among equals, which spreads readers and keeps each one to few holders.
        fastrand::shuffle(&mut workers);
        workers.sort_by_key(|worker| worker.rank);
        let holders = workers.iter().map(|worker| Some(worker.id)).chain([None]);
        let mut fetcher = Self {
            aim,
            shuffle: shuffle.clone(),
            outputs: Arc::clone(&outputs),
            queues: holders.map(|holder| Queue { holder, ..Queue::default() }).collect(),
            queue_by_holder: workers.iter().map(|worker| worker.id).zip(0..).collect(),
            request_len: if aim != Aim::Sizes {
                REQUEST_LEN.min(shuffle.max_bytes_in_flight)
            } else {
                0
            },
            bytes_in_flight: 0,
            found: HashMap::default(),
            missing: BTreeMap::new(),
        };
        let (mut absent, mut any_lost) = (Vec::new(), false);
        for (map, partitions) in runs {
            shuffle.layout.check(&partitions).map_err(|error| error.context(shuffle.id()))?;
            let output = outputs.get(map);
            if output.map_or(partial, |output| !output.lost) {
                let generation = output.map(|output| output.generation);
                let (from, to) = (partitions.start, partitions.end);
                fetcher.enqueue(RunWanted { map, generation, from, to }, None, 0);
            } else {
                any_lost |= output.is_some();
                absent.push(map);
            }
        }
        absent.sort_unstable();
        absent.dedup();
        let cause = match any_lost {
            _ if absent.is_empty() => return Ok(fetcher),
            true => ErrorKind::Unavailable.because("their holders are lost"),
            false => ErrorKind::NotFound.because("they were not committed, or are gone"),
        };
        Err(lacking(shuffle, absent, cause))
    }

    /// Puts a run in the first queue from `first` on whose holder has it.
    fn enqueue(&mut self, run: RunWanted, len: Option<u64>, first: usize) {
        let holders = self.outputs.get(run.map).map_or(&[][..], |output| &output.holders);
        let queues = holders.iter().filter_map(|holder| self.queue_by_holder.get(holder).copied());
        let queue = queues.filter(|&queue| queue >= first && !self.queues[queue].failed).min();
        let queue = queue.unwrap_or(self.queues.len() - 1);
        self.queues[queue].waiting.push_back(Waiting::Run(run, len));
    }

    /// Gives `start` every request that the limits allow now.
    pub(super) fn plan(&mut self, mut start: impl FnMut(Share, Order)) {
        for position in 0..self.queues.len() {
            while let Some((share, order)) = self.next_order(position) {
                let queue = &mut self.queues[position];
                (queue.requests, queue.pieces) = (queue.requests + 1, queue.pieces + share.pieces);
                self.bytes_in_flight += share.len;
                start(share, order);
            }
        }
    }

    fn next_order(&mut self, position: usize) -> Option<(Share, Order)> {
        let (queue, shuffle) = (&mut self.queues[position], &self.shuffle);
        let max_pieces = shuffle.max_pieces_per_worker - queue.pieces;
        let most_len = match queue.waiting.front()? {
            Waiting::Run(..) => self.request_len,
            Waiting::Long(piece) => piece.data.range.end - piece.data.range.start,
        };
        let fits = most_len <= shuffle.max_bytes_in_flight.saturating_sub(self.bytes_in_flight);
        if queue.requests == REQUESTS_PER_HOLDER
            || max_pieces == 0
            || !fits && self.bytes_in_flight > 0
        {
            return None;
        }
        let joined = self.aim == Aim::Runs;
        let mut share = Share { queue: position, pieces: 0, len: 0 };
        if let Some(Waiting::Long(piece)) =
            queue.waiting.pop_front_if(|it| matches!(it, Waiting::Long(_)))
        {
            return Some((Share { pieces: 1, len: most_len, ..share }, Order::Stream(piece)));
        }
        let (max_pieces, mut runs) = (max_pieces.min(FetchRuns::MAX_PIECES), Vec::new());
        while let Some(Waiting::Run(run, len)) = queue.waiting.front_mut()
            && runs.len() < FetchRuns::MAX_RUNS
            && share.pieces < max_pieces
            && len.is_none_or(|len| share.len + len <= most_len)
        {
            let to = if joined {
                run.to
            } else {
                run.to.min(run.from + (max_pieces - share.pieces) as u32)
            };
            runs.push(RunWanted { to, ..*run });
            share.pieces += if joined { 1 } else { (run.from..to).len() };
            share.len = len.map_or(most_len, |len| share.len + len);
            run.from = to;
            if run.from == run.to {
                queue.waiting.pop_front();
            }
        }
        let (shuffle, holder) = (shuffle.id().clone(), queue.holder);
        Some((
            share,
            Order::Fetch(FetchRuns {
                shuffle,
                holder,
                max_len: share.len,
                runs,
                relayed: false,
                joined,
            }),
        ))
    }

    pub(super) fn release(&mut self, Share { queue, pieces, len }: Share) {
        let queue = &mut self.queues[queue];
        (queue.requests, queue.pieces) = (queue.requests - 1, queue.pieces - pieces);
        self.bytes_in_flight -= len;
    }

    /// Takes an answer, and gives `deliver` each run that needs nothing more. It fails if not even the
    /// reader's own worker could be asked.
    pub(super) fn take_answer(
        &mut self,
        Share { queue, .. }: Share,
        wanted: Vec<RunWanted>,
        answer: Result<Vec<Result<Run>>>,
        mut deliver: impl FnMut(RunWanted, Run),
    ) -> Result<()> {
        let is_last = self.queues[queue].holder.is_none();
        let runs = match answer {
            Ok(runs) => runs,
            Err(error) if is_last => return Err(error.context(self.shuffle.id())),
            Err(_) => {
                self.give_up_on(queue, wanted);
                return Ok(());
            }
        };
        for (wanted, run) in wanted.into_iter().zip(runs) {
            match run.and_then(|run| self.check_generation(&wanted, run)) {
                Ok(run) if run.bytes.is_some() || self.aim == Aim::Sizes => deliver(wanted, run),
                Ok(run) => self.divide(wanted, &run, queue),
                Err(error) if is_last => self.note_missing(wanted.map, error),
                Err(_) => self.enqueue(wanted, None, queue + 1),
            }
        }
        Ok(())
    }

    fn give_up_on(&mut self, queue: usize, asked: Vec<RunWanted>) {
        self.queues[queue].failed = true;
        asked.into_iter().for_each(|run| self.enqueue(run, None, queue));
        for waiting in std::mem::take(&mut self.queues[queue].waiting) {
            match waiting {
                Waiting::Run(run, len) => self.enqueue(run, len, queue),
                // A stream finds a copy by itself.
                long => self.queues[queue].waiting.push_back(long),
            }
        }
    }

    /// The pieces of two attempts must not be mixed.
    fn check_generation(&mut self, wanted: &RunWanted, run: Run) -> Result<Run> {
        let first = wanted
            .generation
            .unwrap_or_else(|| *self.found.entry(wanted.map).or_insert(run.generation));
        let replaced = || ErrorKind::NotFound.because("an output was replaced during the read");
        (first == run.generation).then_some(run).ok_or_else(replaced)
    }

    /// Queues a run whose sizes are now known, in parts that each fit in an answer.
    fn divide(&mut self, wanted: RunWanted, run: &Run, queue: usize) {
        let (map, generation) = (wanted.map, run.generation);
        let (mut start, mut part) = (run.start, None::<(RunWanted, u64)>);
        for (partition, &size) in (wanted.from..).zip(&run.sizes).filter(|(_, size)| **size > 0) {
            if let Some((full, len)) = part.take_if(|(_, len)| *len + size > self.request_len) {
                self.enqueue(full, Some(len), queue);
            }
            if size > self.request_len {
                let output = BlockId::map_output(self.shuffle.number(), map);
                let (range, values) = (start..start + size, run.values.clone());
                let data = Extent { output, generation, range, values };
                self.queues[queue].waiting.push_back(Waiting::Long(Box::new(Piece {
                    map,
                    partition,
                    data,
                })));
            } else {
                let new = RunWanted { map, generation: Some(generation), from: partition, to: 0 };
                let (part, len) = part.get_or_insert((new, 0));
                part.to = if self.aim == Aim::Runs { wanted.to } else { partition + 1 };
                *len += size;
            }
            start += size;
        }
        part.into_iter().for_each(|(last, len)| self.enqueue(last, Some(len), queue));
    }

    pub(super) fn note_missing(&mut self, map: u64, cause: Error) {
        self.missing.entry(map).or_insert(cause);
    }

    /// Once nothing is left to ask for: whether every piece has come.
    pub(super) fn outcome(&self) -> Result<()> {
        let graver = self.missing.values().find(|cause| cause.kind() != ErrorKind::NotFound);
        let Some(cause) = graver.or(self.missing.values().next()) else { return Ok(()) };
        Err(lacking(&self.shuffle, self.missing.keys().copied().collect(), cause.clone()))
    }
}

/// The pieces of a run that are not empty.
pub(super) fn pieces_of(wanted: RunWanted, run: Run) -> impl Iterator<Item = Piece> {
    let Run { sizes, values, source, bytes, .. } = run;
    let (map, mut bytes) = (wanted.map, bytes.unwrap_or_default());
    (wanted.from..).zip(sizes).filter(|&(_, size)| size > 0).map(move |(partition, size)| {
        let data = Block::new(bytes.split_to(size as usize), values.clone(), source);
        Piece { map, partition, data }
    })
}

pub(super) fn lacking(shuffle: &Shuffle, maps: Vec<u64>, cause: Error) -> Error {
    let named = Vec::from_iter(maps.iter().take(MAX_NAMED_MAPS).map(u64::to_string)).join(", ");
    let which = match maps.len() {
        1 => format!("the output of map {named}"),
        ..=MAX_NAMED_MAPS => format!("the outputs of maps {named}"),
        count => format!("the outputs of maps {named} and {} more", count - MAX_NAMED_MAPS),
    };
    cause.context(format_args!("{} lacks {which}", shuffle.id())).with_missing_maps(maps)
}
