//! One level and size: puts until the data is stored or the time is up, and then random gets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use blockyard::{BlockManager, Bytes, ErrorKind, Result, StorageLevel};
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::task::coop::consume_budget;

/// Each block is the same random bytes from one of this many offsets, so that a mix-up shows.
const OFFSETS: u64 = 4093;
/// What a block is taken to cost beside its bytes, so that tiny ones are not stored without end.
const OVERHEAD: u64 = 512;

#[derive(Clone, Copy)]
pub struct Load {
    pub mode: &'static str,
    pub level: StorageLevel,
    pub size: u64,
    pub clients: u16,
    pub data: u64,
    pub time: Duration,
}

#[derive(Serialize)]
pub struct Measurement {
    pub mode: &'static str,
    pub operation: &'static str,
    pub level: String,
    pub size: u64,
    clients: u16,
    calls: u64,
    /// Gets of `MEMORY_ONLY` blocks that had been dropped.
    misses: u64,
    pub per_second: f64,
    pub bytes_per_second: f64,
    pub median_us: f64,
    pub p99_us: f64,
}

#[derive(Clone, Copy)]
enum Operation {
    Put { at_most: u64 },
    Get { among: u64 },
}

/// What the clients of one measurement share.
struct Run {
    load: Load,
    operation: Operation,
    yard: BlockManager,
    noise: Bytes,
    deadline: Instant,
    next_block: AtomicU64,
    misses: AtomicU64,
}

impl Load {
    pub async fn run(self, yard: &BlockManager) -> Result<[Measurement; 2]> {
        let mut noise = vec![0; (self.size + OFFSETS) as usize];
        fastrand::fill(&mut noise);
        let (noise, at_most) =
            (Bytes::from(noise), self.data.div_ceil(self.size + OVERHEAD).max(1));
        let puts = self.measure(Operation::Put { at_most }, yard, &noise).await?;
        let gets = self.measure(Operation::Get { among: puts.calls }, yard, &noise).await?;
        Ok([puts, gets])
    }

    async fn measure(
        self,
        operation: Operation,
        yard: &BlockManager,
        noise: &Bytes,
    ) -> Result<Measurement> {
        let (start, yard, noise) = (Instant::now(), yard.clone(), noise.clone());
        let (deadline, [next_block, misses]) = (start + self.time, Default::default());
        let run =
            Arc::new(Run { load: self, operation, yard, noise, deadline, next_block, misses });
        let clients = JoinSet::from_iter((0..self.clients).map(|_| Arc::clone(&run).client()));
        let clients = clients.join_all().await;
        let seconds = start.elapsed().as_secs_f64();
        let nanos: Histogram<u64> = clients.into_iter().sum::<Result<_>>()?;
        let (calls, misses) = (nanos.len(), run.misses.load(Relaxed));
        let [median_us, p99_us] = [0.5, 0.99].map(|q| nanos.value_at_quantile(q) as f64 / 1e3);
        Ok(Measurement {
            mode: self.mode,
            operation: if let Operation::Put { .. } = operation { "put" } else { "get" },
            level: self.level.to_string(),
            size: self.size,
            clients: self.clients,
            calls,
            misses,
            per_second: calls as f64 / seconds,
            bytes_per_second: (calls - misses) as f64 * self.size as f64 / seconds,
            median_us,
            p99_us,
        })
    }
}

impl Run {
    /// Makes one call after another, and gives their durations in nanoseconds.
    async fn client(self: Arc<Self>) -> Result<Histogram<u64>> {
        let mut nanos = Histogram::new(2).expect("two significant digits are allowed");
        while let Some(block) = self.next_block() {
            let (name, offset) = (block.to_string(), (block % OFFSETS) as usize);
            let content = offset..offset + self.load.size as usize;
            let start = Instant::now();
            let got = match self.operation {
                Operation::Put { .. } => {
                    self.yard
                        .put_with(&name, self.noise.slice(content.clone()), self.load.level)
                        .await?;
                    None
                }
                Operation::Get { .. } => Some(self.yard.get(&name).await?),
            };
            let end = Instant::now();
            nanos += (end - start).as_nanos() as u64;
            match got {
                Some(Some(block)) if *block != self.noise[content] => {
                    return Err(ErrorKind::Corrupt.because(format!("block {name} came back wrong")));
                }
                Some(None) => drop(self.misses.fetch_add(1, Relaxed)),
                _ => {}
            }
            if end > self.deadline {
                break;
            }
            // A memory hit never waits, and the other clients want their turn.
            consume_budget().await;
        }
        Ok(nanos)
    }

    fn next_block(&self) -> Option<u64> {
        match self.operation {
            Operation::Put { at_most } => {
                Some(self.next_block.fetch_add(1, Relaxed)).filter(|&block| block < at_most)
            }
            Operation::Get { among } => Some(fastrand::u64(..among)),
        }
    }
}
