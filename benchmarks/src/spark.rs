//! Spark's side. Each harness prints lines of a work, a block size and a value.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::process::{Process, output_of};
use crate::race::Table;

const SERVICE_PORT: u16 = 7337;

fn java(arguments: &str, directory: &Path) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/spark/run.sh"));
    command.args(arguments.split_whitespace()).current_dir(directory);
    command
}

fn record(harness: &mut Command, system: &'static str, table: &mut Table) {
    for line in output_of(harness).lines() {
        let [work, size, value] = Vec::from_iter(line.split('\t'))[..] else { panic!("{line}") };
        table.add(work, size.parse().unwrap(), system, value.parse().unwrap());
    }
}

pub fn block_manager(group: &str, table: &mut Table) {
    let options = "-Xms4g -Xmx4g -XX:+AlwaysPreTouch -XX:+UseTransparentHugePages \
                   -XX:CompileThresholdScaling=0.2";
    let directory = tempfile::tempdir().unwrap();
    let arguments = format!("{options} SparkBlockManagerBench {group}");
    record(&mut java(&arguments, directory.path()), "Spark", table);
}

/// Spark's own shuffle service with its best settings, once it listens, and its port.
pub fn shuffle_service(directory: &Path) -> (Process, u16) {
    let arguments = "-Xmx1g -Dio.netty.leakDetection.level=disabled \
                     org.apache.spark.deploy.ExternalShuffleService";
    let service = Process::spawn(&mut java(arguments, directory));
    let listens = (0..60_000).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        TcpStream::connect(("127.0.0.1", SERVICE_PORT)).is_ok()
    });
    assert!(listens, "Spark's service did not start");
    (service, SERVICE_PORT)
}

/// Loads a shuffle service with Spark's client. Its files go to `directory`.
pub fn load(
    (service, port): &(Process, u16),
    sizes: &[usize],
    options: &str,
    directory: &Path,
    system: &'static str,
    table: &mut Table,
) {
    let sizes = Vec::from_iter(sizes.iter().map(usize::to_string)).join(",");
    let arguments = format!(
        "-Xms512m -Xmx512m -Dwarmup=14 -Dseconds=3 -Dsizes={sizes} {options} SparkShuffleLoad 127.0.0.1 {port} {}",
        service.id()
    );
    record(&mut java(&arguments, directory), system, table);
}
