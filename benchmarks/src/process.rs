//! The other programs that a benchmark runs.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A server, which is killed on drop.
pub struct Process(Child);

impl Process {
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// The most memory that it has had resident.
    pub fn peak_mebibytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let (_, rest) = status.split_once("VmHWM:").unwrap();
        rest.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")))
    }

    /// Starts `command`, and gives what follows `ready` in the first line of output that has it.
    pub fn start(command: &mut Command, ready: &str) -> (Self, String) {
        let (output, input) = std::io::pipe().unwrap();
        let process = Self::spawn(command.stdout(input.try_clone().unwrap()).stderr(input));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut lines = BufReader::new(output).lines().map(Result::unwrap);
        let rest = lines.find_map(|line| Some(line.split_once(ready)?.1.to_owned()));
        std::thread::spawn(|| lines.for_each(drop));
        (process, rest.unwrap_or_else(|| panic!("{command:?} did not start")))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

pub fn output_of(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed");
    String::from_utf8(output.stdout).unwrap()
}

/// Starts a daemon of the `blockyard` command in `directory`, and gives its address.
pub fn blockyard(arguments: &str, directory: &Path) -> (Process, String) {
    let mut command = Command::new(std::env::var_os("BLOCKYARD").expect("run.sh sets BLOCKYARD"));
    Process::start(command.args(arguments.split(' ')).current_dir(directory), "listening on ")
}
