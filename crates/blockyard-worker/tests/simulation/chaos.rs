//! Clients race on a few names while messages are late, lost and repeated, and processes are killed and
//! cut off, and start on empty or outdated directories or with wrong clocks. Their history is then
//! checked. `BLOCKYARD_CHAOS_SEEDS` sets how many schedules are run.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use blockyard_core::{ErrorKind, Family, Result, Selector};
use blockyard_net::messages::Drain;
use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

use crate::cluster::{
    Cluster, DIRECTORY, MASTER, TIMEOUT, Via, eventually, key, level, pattern, simulate,
};

const NAMES: usize = 6;
const FAULTS: usize = 12;
const SAVED_DIRECTORY: &str = "/saved";
const OLD_COPY: &str = "/old";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Isolate,
    IsolateMaster,
    Drain,
    Reject,
    RejectMajority,
    DropRequests,
    DropResponses,
    EmptyDirectory,
    OutdatedDirectory,
    EmptyMasterDirectory,
    OutdatedMasterDirectory,
    ClockSkew,
    MasterClockSkew,
    KillBothReplicas,
}

const FAULT_KINDS: [Fault; 16] = {
    use Fault::*;
    [
        Kill,
        Kill,
        Isolate,
        IsolateMaster,
        Drain,
        Reject,
        RejectMajority,
        DropRequests,
        DropResponses,
        EmptyDirectory,
        OutdatedDirectory,
        EmptyMasterDirectory,
        OutdatedMasterDirectory,
        ClockSkew,
        MasterClockSkew,
        KillBothReplicas,
    ]
};
/// No call may take longer, whatever happens.
const DEADLINE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// Of the content with this number.
    Put(u64),
    Got(Option<u64>),
    Remove,
}

/// Times count events. A call that failed may have had its effect, at any time up to `end`.
#[derive(Clone, Copy, Debug)]
struct Call {
    name: usize,
    kind: Kind,
    start: u64,
    end: u64,
    succeeded: bool,
}

#[derive(Default)]
struct World {
    clock: Cell<u64>,
    calls: RefCell<Vec<Call>>,
    workers: RefCell<Vec<Via>>,
    over: Cell<bool>,
}

fn name_of(name: usize) -> String {
    format!("rdd_{}_{}", name / 2, name % 2)
}

fn content(number: u64) -> Bytes {
    [
        &number.to_le_bytes()[..],
        &pattern(number, if number.is_multiple_of(16) { 300_000 } else { 50 }),
    ]
    .concat()
    .into()
}

impl World {
    fn now(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }

    async fn get(&self, via: &Via, name: usize) -> Result<()> {
        let (start, bytes) = (self.now(), via.get(&name_of(name)).await?);
        let number = bytes.as_ref().map(|bytes| u64::from_le_bytes(bytes[..8].try_into().unwrap()));
        assert!(bytes == number.map(content));
        self.calls.borrow_mut().push(Call {
            name,
            kind: Kind::Got(number),
            start,
            end: self.now(),
            succeeded: true,
        });
        Ok(())
    }

    async fn call(&self, via: &Via, random: &mut Rng, last_put: &mut [u64; NAMES]) -> Result<()> {
        let (name, start) = (random.usize(..NAMES), self.now());
        let (names, kind, result) = match random.u32(..20) {
            0..10 => return self.get(via, name).await,
            choice @ 10..17 => {
                // Sometimes the same bytes again, as a client does that has got no answer.
                let number = if choice == 10 { last_put[name] } else { start };
                last_put[name] = number;
                // The TTL is far longer than a run, and shorter than the clock skew.
                let options = match number % 2 {
                    0 => level("DURABLE_2"),
                    _ => level("DURABLE_2").with_ttl(Duration::from_secs(20 * 3600)),
                };
                let result = via.put(&name_of(name), content(number), options).await;
                (name..name + 1, Kind::Put(number), result.map(drop))
            }
            17..19 => (
                name..name + 1,
                Kind::Remove,
                via.remove(Selector::Block(key(&name_of(name)))).await.map(drop),
            ),
            _ => {
                let family = Selector::Family(Default::default(), Family::Rdd(name as u32 / 2));
                (name & !1..(name & !1) + 2, Kind::Remove, via.remove(family).await.map(drop))
            }
        };
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Conflict) {
            return Ok(());
        }
        let succeeded = result.is_ok();
        // The request of a removal that has failed may still be on its way.
        if kind == Kind::Remove && !succeeded {
            sleep(8 * TIMEOUT).await;
        }
        let end = self.now();
        self.calls.borrow_mut().extend(names.map(|name| Call {
            name,
            kind,
            start,
            end,
            succeeded,
        }));
        result
    }

    async fn client(&self, mut random: Rng) {
        let mut last_put = [random.u64(1 << 40..); NAMES];
        while !self.over.get() {
            let via = random.choice(self.workers.borrow().clone()).unwrap();
            let result = timeout(DEADLINE, self.call(&via, &mut random, &mut last_put)).await;
            if let Err(error) = result.expect("every call ends") {
                assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
            }
            sleep(Duration::from_millis(random.u64(..600))).await;
        }
    }

    fn note_running(&self, cluster: &Cluster) {
        self.workers.replace(cluster.running().map(|(_, via)| via).collect());
    }

    /// One worker at a time loses its files, as two copies allow, and the master may have a fault as well.
    async fn fault(&self, cluster: &mut Cluster, random: &mut Rng) {
        let fault = random.choice(FAULT_KINDS).unwrap();
        let worker = random.char('A'..='D');
        let neighbours = Vec::from_iter("ABCD".chars().filter(|&other| other != worker).take(2));
        let skew_hours = if random.bool() { 48 } else { -48 };
        let restarts_master = random.bool();
        let address = format!("{worker}:1");
        let file_system = match fault {
            Fault::EmptyMasterDirectory | Fault::OutdatedMasterDirectory => {
                cluster.master_fs.clone()
            }
            _ => cluster.machines[&worker].fs.clone(),
        };
        let mut pause = || sleep(TIMEOUT.mul_f64(random.f64() * 1.5));
        let swap_directory = || {
            file_system.move_directory(DIRECTORY, SAVED_DIRECTORY);
            file_system.move_directory(OLD_COPY, DIRECTORY);
        };
        if matches!(fault, Fault::OutdatedDirectory | Fault::OutdatedMasterDirectory) {
            file_system.copy_directory(DIRECTORY, OLD_COPY);
            self.put_marker(&cluster.via(worker), "DURABLE_4").await;
            sleep(2 * TIMEOUT).await;
        }
        println!("{}: {fault:?} of {worker}", self.now());
        match fault {
            Fault::Kill => cluster.kill(worker).await,
            Fault::KillBothReplicas => {
                cluster.kill(worker).await;
                cluster.kill(neighbours[0]).await;
            }
            Fault::Isolate => cluster.isolate(&address),
            Fault::IsolateMaster => cluster.isolate(MASTER),
            Fault::Drain => drop(cluster.drain(worker).await),
            Fault::Reject => cluster.net.reject(&address, MASTER),
            Fault::RejectMajority => {
                neighbours
                    .iter()
                    .chain([&worker])
                    .for_each(|name| cluster.net.reject(&format!("{name}:1"), MASTER));
            }
            Fault::DropRequests => cluster.drop_packets(&address, MASTER),
            Fault::DropResponses => cluster.drop_packets(MASTER, &address),
            Fault::EmptyDirectory | Fault::OutdatedDirectory => {
                cluster.kill(worker).await;
                swap_directory();
                cluster.launch(worker);
            }
            Fault::EmptyMasterDirectory | Fault::OutdatedMasterDirectory => {
                cluster.kill_master().await;
                swap_directory();
                cluster.start_master().await;
            }
            Fault::ClockSkew => cluster.machines[&worker].clock.set_skew_hours(skew_hours),
            Fault::MasterClockSkew => cluster.master_clock.set_skew_hours(skew_hours),
        }
        self.note_running(cluster);
        pause().await;
        if restarts_master {
            cluster.kill_master().await;
            pause().await;
            cluster.start_master().await;
        }
        pause().await;

        cluster.heal();
        cluster.machines[&worker].clock.set_skew_hours(0);
        cluster.master_clock.set_skew_hours(0);
        match fault {
            Fault::EmptyDirectory | Fault::OutdatedDirectory => {
                cluster.kill(worker).await;
                file_system.move_directory(SAVED_DIRECTORY, DIRECTORY);
            }
            Fault::EmptyMasterDirectory | Fault::OutdatedMasterDirectory => {
                cluster.kill_master().await;
                file_system.move_directory(SAVED_DIRECTORY, DIRECTORY);
                cluster.start_master().await;
            }
            _ => {}
        }
        for name in "ABCD".chars() {
            if cluster.running().all(|(running, _)| running != name) {
                cluster.launch(name);
            }
        }
        self.note_running(cluster);
        cluster.ask_master(Drain { worker: worker.into(), cancel: true }).await.ok();
        // The next fault waits until every worker is in service, and every block is repaired.
        for (_, via) in cluster.running() {
            self.put_marker(&via, "MEMORY_ONLY_4").await;
        }
        eventually(async || cluster.status().await.under_replicated == 0).await;
    }

    async fn put_marker(&self, via: &Via, level_name: &str) {
        eventually(async || via.put(&self.now().to_string(), "", level(level_name)).await.is_ok())
            .await;
    }
}

/// The first call that breaks a promise, and the promise.
fn violation(calls: &[Call]) -> Option<(Call, &'static str)> {
    calls.iter().filter(|call| call.succeeded).find_map(|&call| {
        let same = || calls.iter().filter(|other| other.name == call.name);
        let removals = || same().filter(|other| other.kind == Kind::Remove);
        // The puts that were surely in force, because no removal can have come between them and this.
        let mut in_force = same().filter(|put| {
            matches!(put.kind, Kind::Put(_))
                && put.succeeded
                && put.end < call.end
                && !removals().any(|it| it.end > put.start.min(call.start) && it.start < call.end)
        });
        let broken = match call.kind {
            Kind::Put(_) if in_force.any(|put| put.kind != call.kind) => {
                "two contents were accepted"
            }
            Kind::Got(None) if in_force.any(|put| put.end < call.start) => "a block was lost",
            Kind::Got(Some(got)) => {
                let removed = |put: &Call| {
                    removals().any(|it| it.succeeded && put.end < it.start && it.end < call.start)
                };
                if !same()
                    .any(|put| put.kind == Kind::Put(got) && put.start < call.end && !removed(put))
                {
                    "a removed block came back"
                } else if in_force.any(|put| put.end < call.start && put.kind != Kind::Put(got)) {
                    "other bytes came than were accepted"
                } else {
                    return None;
                }
            }
            _ => return None,
        };
        Some((call, broken))
    })
}

async fn run(seed: u64) -> Vec<Call> {
    let (mut cluster, world, mut random) =
        (Cluster::start("ABCD").await, World::default(), Rng::with_seed(seed));
    cluster.net.0.lock().weather = Some(random.fork());
    world.note_running(&cluster);
    let clients = join_all(Vec::from_iter((0..6).map(|_| world.client(random.fork()))));
    let faults = async {
        for _ in 0..FAULTS {
            world.fault(&mut cluster, &mut random).await;
        }
        world.over.set(true);
    };
    join(clients, faults).await;

    cluster.net.0.lock().weather = None;
    sleep(3 * TIMEOUT).await;
    for name in (0..NAMES).map(name_of) {
        eventually(async || {
            [0, 2].contains(&cluster.holders(&name).len())
                && cluster.holders(&name) == cluster.listed(&name).await
        })
        .await;
    }
    for (name, (_, via)) in (0..NAMES).flat_map(|name| cluster.running().map(move |it| (name, it)))
    {
        world.get(&via, name).await.unwrap();
    }
    world.calls.take()
}

#[test]
fn no_schedule_of_faults_loses_a_block_mixes_two_up_or_brings_one_back() {
    let seeds = std::env::var("BLOCKYARD_CHAOS_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let calls = simulate(run(seed));
        assert!(
            calls.iter().filter(|call| call.succeeded && matches!(call.kind, Kind::Put(_))).count()
                > 5
        );
        if let Some((call, broken)) = violation(&calls) {
            let near = calls.iter().filter(|it| {
                it.name == call.name && it.start < call.end && it.end + 600 > call.start
            });
            near.for_each(|call| println!("{call:?}"));
            panic!("{broken}: {call:?}");
        }
    }
}

#[test]
fn the_checker_finds_each_broken_promise() {
    use Kind::{Got, Put, Remove};
    for (kinds, expected) in [
        (&[Put(1), Remove, Got(None), Put(2), Got(Some(2))][..], None),
        (&[Put(1), Put(2)], Some("two contents were accepted")),
        (&[Put(1), Got(None)], Some("a block was lost")),
        (&[Put(1), Remove, Put(2), Got(Some(1))], Some("a removed block came back")),
    ] {
        let call = |(&kind, at): (&Kind, u64)| Call {
            name: 0,
            kind,
            start: 2 * at,
            end: 2 * at + 1,
            succeeded: true,
        };
        let calls = Vec::from_iter(kinds.iter().zip(0..).map(call));
        assert_eq!(violation(&calls).map(|(_, broken)| broken), expected);
    }
}
