//! A user with a home directory, who starts daemons and runs commands.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub struct User {
    home: TempDir,
    descriptors: Option<u32>,
}

impl User {
    pub fn new() -> Self {
        Self { home: TempDir::new().unwrap(), descriptors: None }
    }

    /// With a hard limit on each process's descriptors.
    pub fn with_descriptors(self, limit: u32) -> Self {
        Self { descriptors: Some(limit), ..self }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// `blockyard` with the words of `line`, in the home directory.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        let limit = self.descriptors.map_or_default(|limit| format!("ulimit -n {limit} &&"));
        command.args([
            "-c",
            &format!(r#"{limit} exec "$0" "$@""#),
            env!("CARGO_BIN_EXE_blockyard"),
        ]);
        command.args(line.split_whitespace()).current_dir(self.home.path());
        command.env_clear().env("HOME", self.home.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn serve(&self, flags: &str) -> Daemon<'_> {
        self.start(&format!("serve --listen 127.0.0.1:0 {flags}"))
    }

    /// Starts a daemon, and waits until it listens.
    pub fn start(&self, line: &str) -> Daemon<'_> {
        self.start_command(self.command(line))
    }

    pub fn start_command(&self, mut command: Command) -> Daemon<'_> {
        let mut process = command.spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let mut http_address = None;
        let address = log.find_map(|line| {
            if let Some((_, url)) = line.split_once("the dashboard is at http://") {
                http_address = url.trim_end_matches('/').parse().ok();
            }
            Some(line.split_once("listening on ")?.1.to_owned())
        });
        let log = Some(std::thread::spawn(|| log.inspect(|line| eprintln!("{line}")).collect()));
        Daemon {
            user: self,
            process,
            log,
            http_address,
            address: address.expect("the daemon starts"),
        }
    }
}

pub struct Daemon<'a> {
    user: &'a User,
    process: Child,
    log: Option<JoinHandle<Vec<String>>>,
    pub address: String,
    pub http_address: Option<SocketAddr>,
}

impl Daemon<'_> {
    pub fn command(&self, line: &str) -> Command {
        self.user.command(&format!("{line} --connect {}", self.address))
    }

    pub fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Runs a command with `input` in a pipe.
    pub fn feed(&self, line: &str, input: &[u8]) -> Output {
        let mut child = self.command(line).stdin(Stdio::piped()).spawn().unwrap();
        let _refused_early = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap()
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_slice(&stdout(self.run(&format!("{line} --json")))).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn stop(mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.process.wait().unwrap()
    }

    /// The lines that it has logged since it listened.
    pub fn stop_with_log(mut self, signal: Signal) -> Vec<String> {
        self.signal(signal);
        self.log.take().unwrap().join().unwrap()
    }

    /// Waits until it ends by itself.
    pub fn exit_code(mut self) -> Option<i32> {
        self.process.wait().unwrap().code()
    }

    /// The most memory that the daemon has had resident, in bytes.
    pub fn peak_memory(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The output of a command that must have succeeded.
#[track_caller]
pub fn stdout(output: Output) -> Vec<u8> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[track_caller]
pub fn text(output: Output) -> String {
    String::from_utf8(stdout(output)).unwrap()
}

#[track_caller]
pub fn assert_fails(output: Output, code: i32, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && message.contains(cause),
        "{}: {message}",
        output.status
    );
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came to hold");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
