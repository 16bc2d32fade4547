//! Spark's own client, against Spark's shuffle service and against blockyard's Spark port.

use std::process::Command;
use std::time::Instant;

use crate::process::Process;
use crate::race::{Table, per_step};
use crate::spark;

const SIZES: [usize; 4] = [1 << 10, 16 << 10, 256 << 10, 4 << 20];
/// 200 requests for 4,000 blocks each, over 50 connections.
const FLOOD: &str =
    "-Dmaps=4000 -DinFlight=200 -Dspark.shuffle.io.numConnectionsPerPeer=50 -Dwarmup=1";

fn blockyard(directory: &std::path::Path) -> (Process, u16) {
    let mut command = Command::new(std::env::var_os("BLOCKYARD").expect("run.sh sets BLOCKYARD"));
    command.args("serve --insecure --spark-listen 127.0.0.1:0 --spark-dir .".split(' '));
    let (daemon, port) =
        Process::start(command.current_dir(directory), "serving Spark on 127.0.0.1:");
    (daemon, port.parse().unwrap())
}

pub fn run(table: &mut Table) {
    for (system, start) in
        [("blockyard", blockyard as fn(&_) -> _), ("Spark", spark::shuffle_service)]
    {
        let (directory, started) = (tempfile::tempdir().unwrap(), Instant::now());
        let service = start(directory.path());
        table.add("start", 0, system, per_step(started, 1));
        spark::load(&service, &SIZES, "", directory.path(), system, table);
        table.add("peak memory, MiB", 0, system, service.0.peak_mebibytes());
        spark::load(&service, &[16 << 10], FLOOD, directory.path(), system, &mut Table::default());
        table.add(
            "peak memory with 800,000 blocks outstanding, MiB",
            0,
            system,
            service.0.peak_mebibytes(),
        );
    }
}
