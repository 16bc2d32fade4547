//! A small engine that joins generated sales with a broadcast price list, shuffles them by customer, and
//! adds up what each customer has spent. It runs on three executor processes, and kills one on the way.
//!
//! With two copies of each map's output nothing has to be run again. With one, the reducers name the maps
//! that were lost, and the driver runs those again. Both times it checks every total.
//!
//! `cargo run --release --example join`

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use blockyard::blocking::BlockManager;
use blockyard::{Access, Builder, Result, Secret, StorageLevel, Timing};

const EXECUTORS: usize = 3;
const MAPS: u64 = 12;
const PARTITIONS: u32 = 8;
const SALES_PER_MAP: usize = 50_000;
const CUSTOMERS: u32 = 20_000;
const PRODUCTS: usize = 100_000;
/// The ids of the broadcast and of the shuffle.
const PRICES: u64 = 0;
const SALES: u32 = 0;

/// A customer, and an amount in cents.
type Spending = (u32, u64);

/// One map's input, joined with the prices.
fn sales(map: u64, prices: &[u64]) -> impl Iterator<Item = Spending> {
    let mut random = fastrand::Rng::with_seed(map);
    (0..SALES_PER_MAP).map(move |_| (random.u32(..CUSTOMERS), prices[random.usize(..PRODUCTS)]))
}

fn totals(spendings: impl Iterator<Item = Result<Spending>>) -> Result<Vec<Spending>> {
    let mut totals = BTreeMap::new();
    for spending in spendings {
        let (customer, cents) = spending?;
        *totals.entry(customer).or_default() += cents;
    }
    Ok(totals.into_iter().collect())
}

fn map_task(yard: &BlockManager, map: u64, level: StorageLevel) -> Result<()> {
    let prices = yard.records::<u64>().read_broadcast(PRICES)?.expect("the driver has made it");
    let by_customer = sales(map, &prices).map(|sale| (sale.0 % PARTITIONS, sale));
    yard.open_shuffle(SALES)?.records().write(map, by_customer, level).map(drop)
}

fn reduce_task(yard: &BlockManager, partition: u32, level: StorageLevel) -> Result<()> {
    let totals = totals(yard.open_shuffle(SALES)?.records().read(partition)?)?;
    yard.records().put_slice(format!("totals_{partition}"), &totals, level).map(drop)
}

fn node(home: &Path, name: &str) -> Result<Builder> {
    let access = Access::Secret(Secret::read(&home.join("secret"))?);
    Ok(BlockManager::builder(home.join(name)).name(name).memory(128 << 20).access(access))
}

/// Runs the tasks that come on standard input, and answers each with the maps that it has missed.
fn execute(home: &Path, name: &str, master: &str, level: StorageLevel) -> Result<()> {
    let yard = node(home, name)?.join(master).open_blocking()?;
    println!();
    for task in std::io::stdin().lines() {
        let outcome = match task?.split_once(' ') {
            Some(("map", map)) => map_task(&yard, map.parse().unwrap(), level),
            Some((_, partition)) => reduce_task(&yard, partition.parse().unwrap(), level),
            None => unreachable!("the driver sends a kind and a number"),
        };
        match outcome {
            Ok(()) => println!(),
            Err(error) if error.missing_maps().is_empty() => return Err(error),
            Err(error) => {
                println!(
                    "{}",
                    Vec::from_iter(error.missing_maps().iter().map(u64::to_string)).join(" ")
                )
            }
        }
    }
    yard.close()
}

struct Executor(Child, Lines<BufReader<ChildStdout>>);

impl Executor {
    fn start(home: &Path, name: &str, master: &str, level: StorageLevel) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--execute", name, master, &level.to_string()]).arg(home);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut executor = Self(process, answers);
        executor.answer().map(|_ready| executor)
    }

    fn answer(&mut self) -> Result<Vec<u64>> {
        let line = self.1.next().expect("the executor is alive")?;
        Ok(line.split_whitespace().map(|map| map.parse().unwrap()).collect())
    }
}

/// With SIGKILL, so that it saves nothing.
impl Drop for Executor {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs tasks side by side, and gives each one's missing maps.
fn stage(executors: &mut [Executor], kind: &str, tasks: &[u64]) -> Result<Vec<Vec<u64>>> {
    let turns = (0..executors.len()).cycle();
    for (task, turn) in tasks.iter().zip(turns.clone()) {
        writeln!(executors[turn].0.stdin.as_ref().unwrap(), "{kind} {task}")?;
    }
    turns.take(tasks.len()).map(|turn| executors[turn].answer()).collect()
}

/// It gives how many maps were run again.
fn drive(level: StorageLevel) -> Result<usize> {
    let temporary = tempfile::tempdir()?;
    let (home, start) = (temporary.path(), Instant::now());
    Secret::create(&home.join("secret"))?;
    let yard = node(home, "driver")?.lead(Timing::default()).open_blocking()?;
    let master = yard.address().expect("it listens").to_string();
    let executors =
        (0..EXECUTORS).map(|n| Executor::start(home, &format!("executor-{n}"), &master, level));
    let mut executors = executors.collect::<Result<Vec<_>>>()?;

    let prices = Vec::from_iter((0..PRODUCTS).map(|_| fastrand::u64(1..10_000)));
    yard.records().broadcast(PRICES, &prices, level)?;
    let shuffle = yard.shuffle(SALES, MAPS, PARTITIONS)?;
    stage(&mut executors, "map", &Vec::from_iter(0..MAPS))?;

    drop(executors.pop());
    let (mut partitions, mut redone) = (Vec::from_iter(0..PARTITIONS.into()), 0);
    while !partitions.is_empty() {
        let missed = stage(&mut executors, "reduce", &partitions)?;
        let mut failed = missed.iter().map(|maps| !maps.is_empty());
        partitions.retain(|_| failed.next() == Some(true));
        let mut maps = missed.concat();
        maps.sort_unstable();
        maps.dedup();
        redone += stage(&mut executors, "map", &maps)?.len();
    }

    let mut answer = Vec::<Spending>::new();
    for partition in 0..PARTITIONS {
        answer.extend(
            yard.records::<Spending>().get_all(format!("totals_{partition}"))?.unwrap().iter(),
        );
    }
    answer.sort_unstable();
    assert!(answer == totals((0..MAPS).flat_map(|map| sales(map, &prices)).map(Ok))?);
    shuffle.remove()?;
    println!(
        "{level}: the totals of {} customers are right after {:.1?}; an executor was killed, and \
         {redone} maps were run again",
        answer.len(),
        start.elapsed()
    );
    Ok(redone)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if let [flag, name, master, level, home] = &arguments[..]
        && flag == "--execute"
    {
        return execute(home.as_ref(), name, master, level.parse()?);
    }
    assert_eq!(drive(StorageLevel::MEMORY_AND_DISK_SER.with_copies(2)?)?, 0);
    assert_eq!(drive(StorageLevel::MEMORY_AND_DISK_SER)?, MAPS as usize / EXECUTORS);
    Ok(())
}
