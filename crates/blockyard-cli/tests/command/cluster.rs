//! A cluster of real processes, which are killed and frozen.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Daemon, User, assert_fails, eventually, pattern, stdout, text};

const BLOCKS: u64 = 6;

struct Cluster<'a> {
    user: &'a User,
    address: String,
    /// The master, and workers by their names.
    daemons: BTreeMap<&'static str, Daemon<'a>>,
}

fn content(block: u64) -> Vec<u8> {
    pattern(block, [10, 300_000, 2_500_000][block as usize % 3])
}

impl<'a> Cluster<'a> {
    fn start(user: &'a User, workers: &[&'static str]) -> Self {
        let mut cluster = Self { user, address: "127.0.0.1:0".into(), daemons: BTreeMap::new() };
        ["master"].iter().chain(workers).for_each(|name| cluster.restart(name));
        cluster
    }

    fn line(&self, name: &str) -> String {
        match name {
            "master" => format!("master --listen {} --worker-timeout 3s", self.address),
            _ => format!(
                "worker --master {} --dir {name} --name {name} --memory 64MiB",
                self.address
            ),
        }
    }

    fn restart(&mut self, name: &'static str) {
        self.daemons.insert(name, self.user.start(&self.line(name)));
        if name == "master" {
            self.address = self.daemons[name].address.clone();
        }
    }

    fn kill(&mut self, name: &str) {
        self.daemons.remove(name).unwrap().stop(Signal::KILL);
    }

    fn fill(&self) {
        for (block, worker) in (0..BLOCKS).zip(["a", "b", "c"].iter().cycle()) {
            stdout(
                self.daemons[worker]
                    .feed(&format!("put {block} --level DURABLE_2"), &content(block)),
            );
        }
    }

    fn read_all_through(&self, name: &str) {
        for block in 0..BLOCKS {
            assert!(stdout(self.daemons[name].run(&format!("get {block}"))) == content(block));
        }
    }

    /// Waits until the workers have these states, and every block has exactly its two copies.
    fn settle(&self, states: &str) {
        eventually(|| {
            let status = self.daemons["master"].json("status");
            let workers = status["workers"].as_array().unwrap();
            let copies = workers
                .iter()
                .filter(|it| it["state"] != "lost")
                .map(|it| it["blocks"].as_u64().unwrap());
            workers.iter().map(|it| it["state"].as_str().unwrap()).eq(states.split(' '))
                && status["under_replicated"] == 0
                && copies.sum::<u64>() == 2 * BLOCKS
        });
    }
}

#[test]
fn killing_any_one_process_loses_no_block_and_fails_no_read() {
    let user = User::new();
    let mut cluster = Cluster::start(&user, &["a", "b", "c"]);
    cluster.fill();
    cluster.kill("master");
    ["a", "b", "c"].iter().for_each(|worker| cluster.read_all_through(worker));
    assert_fails(cluster.daemons["a"].feed("put new", b"x"), 6, "no master");
    assert_fails(cluster.daemons["a"].run("get unknown"), 6, "no master");
    cluster.restart("master");
    cluster.settle("live live live");

    cluster.kill("b");
    ["master", "a", "c"].iter().for_each(|daemon| cluster.read_all_through(daemon));
    cluster.settle("live lost live");
    cluster.restart("b");
    cluster.settle("live live live");
    cluster.kill("a");
    cluster.read_all_through("b");
}

#[test]
fn freezing_any_one_process_fails_no_read() {
    let user = User::new();
    let cluster = Cluster::start(&user, &["a", "b", "c"]);
    cluster.fill();
    cluster.daemons["master"].signal(Signal::STOP);
    // Each of these waits two seconds for the master, so together they outlast the workers' timeout.
    for _ in 0..2 {
        assert_fails(cluster.daemons["a"].feed("put new", b"x"), 6, "no master");
    }
    cluster.read_all_through("a");
    cluster.daemons["master"].signal(Signal::CONT);
    cluster.settle("live live live");

    cluster.daemons["c"].signal(Signal::STOP);
    cluster.read_all_through("a");
    cluster.settle("live live lost");
    cluster.daemons["c"].signal(Signal::CONT);
    cluster.settle("live live live");
}

#[test]
fn a_name_that_was_removed_and_reused_never_gives_its_old_bytes() {
    for signal in [Signal::KILL, Signal::STOP] {
        let user = User::new();
        let mut cluster = Cluster::start(&user, &["a", "b"]);
        for name in ["reused", "removed"] {
            stdout(cluster.daemons["b"].feed(&format!("put {name} --level DURABLE_2"), b"old"));
        }
        cluster.daemons["b"].signal(signal);
        stdout(cluster.daemons["a"].run("rm reused removed"));
        stdout(cluster.daemons["a"].feed("put reused", b"new"));
        cluster.kill("master");
        if signal == Signal::STOP {
            cluster.daemons["b"].signal(Signal::CONT);
            assert_eq!(text(cluster.daemons["b"].run("get reused")), "new");
            assert_fails(cluster.daemons["b"].run("get removed"), 6, "unavailable");
        }
        cluster.restart("master");
        if signal == Signal::KILL {
            cluster.restart("b");
        }
        assert_eq!(text(cluster.daemons["b"].run("get reused")), "new");
        assert_fails(cluster.daemons["b"].run("get removed"), 3, "removed");
    }
}

#[test]
fn a_drained_worker_can_be_stopped_and_is_then_forgotten() {
    let user = User::new();
    let mut cluster = Cluster::start(&user, &["a", "b", "c"]);
    cluster.fill();
    assert!(text(cluster.daemons["master"].run("drain b")).contains("can be stopped"));
    assert_fails(cluster.daemons["b"].feed("put new", b"x"), 6, "draining");
    cluster.kill("b");
    cluster.settle("live live");

    assert_fails(cluster.daemons["a"].run("drain c"), 6, "6 blocks left");
    stdout(cluster.daemons["a"].run("drain c --cancel"));
    assert_fails(cluster.daemons["a"].run("drain nobody"), 3, "nobody");
    cluster.settle("live live");
    cluster.read_all_through("c");
}

#[test]
fn a_forgotten_or_foreign_worker_with_blocks_needs_rejoin() {
    let user = User::new();
    let mut cluster = Cluster::start(&user, &["a", "b"]);
    stdout(cluster.daemons["b"].feed("put only-there", b"kept"));
    assert_fails(cluster.daemons["a"].run("forget b"), 4, "drain");
    cluster.daemons["b"].signal(Signal::STOP);
    eventually(|| cluster.daemons["a"].json("status")["workers"][1]["state"] == "lost");
    assert_fails(cluster.daemons["a"].run("get only-there"), 6, "lost");
    stdout(cluster.daemons["a"].run("forget b"));
    assert_fails(cluster.daemons["a"].run("get only-there"), 3, "only-there");
    let b = cluster.daemons.remove("b").unwrap();
    b.signal(Signal::CONT);
    assert_eq!(b.exit_code(), Some(4));

    assert_fails(user.command(&cluster.line("b")).output().unwrap(), 4, "--rejoin");
    assert_fails(
        user.command("serve --listen 127.0.0.1:0 --dir b").output().unwrap(),
        4,
        "belong to a cluster",
    );
    let _b = user.start(&format!("{} --rejoin", cluster.line("b")));
    assert_eq!(text(cluster.daemons["a"].run("get only-there")), "kept");
}

#[test]
fn serve_runs_several_workers_on_shares_of_its_budgets() {
    let (user, flags) = (User::new(), "--workers 3 --memory 96MiB --name w");
    let daemon = user.serve(flags);
    assert!(text(daemon.feed("put a --level DURABLE_2", b"x")).contains("2 of 2 copies"));
    assert_fails(daemon.feed("put b --level DURABLE_4", b"x"), 6, "--workers");
    assert!(
        text(daemon.feed("put b --level DURABLE_4 --min-copies 2", b"x")).contains("3 of 4 copies")
    );
    let status = daemon.json("status");
    let limits = status["workers"].as_array().unwrap().iter().map(|it| it["memory_limit"].clone());
    assert!(limits.eq([32 << 20; 3].map(Value::from)) && status["under_replicated"] == 1);
    stdout(daemon.run("rm b"));
    stdout(daemon.run("drain w"));
    stdout(daemon.feed("put c --level DURABLE_2", b"x"));
    daemon.stop(Signal::KILL);

    assert_fails(user.command("serve --listen 127.0.0.1:0").output().unwrap(), 2, "--workers");
    assert_eq!(text(user.serve(flags).run("ls")).lines().count(), 2);
}

#[test]
fn a_secret_file_reads_the_same_however_an_editor_saved_it() {
    let user = User::new();
    stdout(user.command("secret made").output().unwrap());
    assert_fails(user.command("secret made").output().unwrap(), 2, "exists");
    let daemon = user.serve("--secret-file made");
    let secret = fs::read_to_string(user.path("made")).unwrap().trim().to_owned();
    for saved in [secret.clone(), format!("{secret}\r\n"), format!("\u{feff}{secret} \n\n")] {
        fs::write(user.path("copy"), saved).unwrap();
        stdout(daemon.run("status --secret-file copy"));
    }
    assert_fails(daemon.run("status"), 8, "--secret-file");
    fs::write(user.path("other"), stdout(user.command("secret").output().unwrap())).unwrap();
    assert_fails(daemon.run("status --secret-file other"), 8, "different secrets");
    fs::write(user.path("short"), "password").unwrap();
    assert_fails(daemon.run("status --secret-file short"), 2, "blockyard secret");
}
