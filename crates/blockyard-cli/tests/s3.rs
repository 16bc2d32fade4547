//! The external tier against a real S3 server. `scripts/test-integrations.sh s3` runs this.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const ADDRESS: &str = "127.0.0.1:7470";

/// Killed on drop.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn blockyard(home: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blockyard"));
    command.args(line.split(' ')).current_dir(home).env_clear().env("HOME", home);
    command.envs([("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")]);
    command.env("AWS_ENDPOINT", "http://127.0.0.1:8333");
    command
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came to hold");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// A request to SeaweedFS's own view of its files, which shows unfinished uploads too.
fn filer(request: &str) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect("127.0.0.1:8888").ok()?, String::new());
    write!(stream, "{request} HTTP/1.0\r\nAccept: application/json\r\nContent-Length: 0\r\n\r\n")
        .ok()?;
    stream.read_to_string(&mut answer).ok().map(|_| answer)
}

fn has_uploads() -> bool {
    filer("GET /buckets/bucket/.uploads/").unwrap().contains("FullPath")
}

fn start_s3(home: &Path) -> Process {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/s3-server.sh");
    let mut server = Process(Command::new(script).arg(home.join("s3")).spawn().unwrap());
    eventually(|| {
        assert_eq!(server.0.try_wait().unwrap(), None, "the S3 server has ended");
        filer("POST /buckets/bucket/").is_some() && TcpStream::connect("127.0.0.1:8333").is_ok()
    });
    server
}

#[track_caller]
fn assert_code(output: &Output, code: i32) {
    assert_eq!(output.status.code(), Some(code), "{}", String::from_utf8_lossy(&output.stderr));
}

/// One test, because its steps share a server that takes long to start.
#[test]
fn blocks_outlive_their_cluster_and_failures_of_the_server() {
    let (home, mut bytes) = (tempfile::tempdir().unwrap(), vec![0; 40_000_000]);
    let home = home.path();
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    std::fs::write(home.join("large"), &bytes).unwrap();
    std::fs::write(home.join("small"), b"small ".repeat(1000)).unwrap();
    let run = |line: &str| blockyard(home, line).output().unwrap();
    let serve = |directory: &str| {
        let flags = format!(
            "--listen {ADDRESS} --dir {directory} --disk 64MiB --external s3://bucket/some/prefix"
        );
        let daemon = Process(blockyard(home, &format!("serve {flags}")).spawn().unwrap());
        eventually(|| run("ls").status.success());
        daemon
    };
    let begin_upload = || {
        let mut put = blockyard(home, "put unfinished --level EXTERNAL");
        let put = put.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        put.stdin.as_ref().unwrap().write_all(&bytes).unwrap();
        eventually(has_uploads);
        put
    };

    let (s3, daemon) = (start_s3(home), serve("first"));
    eventually(|| run("put small small --level EXTERNAL --compress zstd").status.success());
    for line in
        ["put large large --level EXTERNAL", "put overflows large", "put stays large", "rm stays"]
    {
        assert_code(&run(line), 0);
    }
    assert!(run("get large --range 9000001..31000000").stdout == bytes[9_000_001..31_000_000]);

    // A client that dies leaves no parts behind.
    drop(Process(begin_upload()));
    eventually(|| !has_uploads());

    // The server dies in the middle of an upload.
    let put = begin_upload();
    drop(s3);
    let start = Instant::now();
    let _refused_early = put.stdin.as_ref().unwrap().write_all(&bytes);
    assert_code(&put.wait_with_output().unwrap(), 6);
    assert_code(&run("get large"), 6);
    assert_code(&run("rm small"), 6);
    assert!(start.elapsed() < Duration::from_secs(60));
    assert_code(&run("stat unfinished"), 3);

    // A new cluster finds what was stored, and not what was removed or never finished.
    let s3 = start_s3(home);
    eventually(|| run("rm small").status.code() == Some(3));
    drop(daemon);
    let _daemon = serve("second");
    assert_eq!(String::from_utf8(run("ls").stdout).unwrap().lines().count(), 2);
    for name in ["large", "overflows"] {
        eventually(|| run(&format!("get {name}")).stdout == bytes);
    }

    // A server that is frozen is unavailable in bounded time as well.
    kill_process(Pid::from_child(&s3.0), Signal::STOP).unwrap();
    let start = Instant::now();
    assert_code(&run("get large"), 6);
    assert!(start.elapsed() < Duration::from_secs(60));
}
