//! A put stores its whole source or nothing.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{User, assert_fails, eventually, pattern, stdout, text};

#[test]
fn exec_stores_the_output_only_if_the_command_exits_with_0() {
    let user = User::new();
    let daemon = user.serve("");
    let run_put = |name: &str, command: &str| {
        let mut put = daemon.command(&format!("put {name}"));
        put.args(["--exec", command]).env("PATH", "/usr/bin:/bin").output().unwrap()
    };
    for (command, cause) in [
        ("echo partial; echo complaint >&2; exit 3", "complaint"),
        ("head -c 3145728 /dev/zero; exit 3", "exit status: 3"),
        ("echo partial; exec >&-; sleep 0.2; exit 1", "exit status: 1"),
        ("echo partial; kill -KILL $$", "SIGKILL"),
        ("no-such-program", "exit status: 127"),
    ] {
        assert_fails(run_put("block", command), 1, cause);
        assert_fails(daemon.run("get block"), 3, "block");
    }
    let bytes = pattern(1, 3 << 20);
    fs::write(user.path("input"), &bytes).unwrap();
    stdout(run_put("block", "cat input | cat"));
    assert!(stdout(daemon.run("get block")) == bytes);
    assert_fails(run_put("block", "cat input; exit 1"), 1, "exit status: 1");
    assert_fails(run_put("block", "yes"), 4, "different content");
    stdout(run_put("empty", "true"));
    assert_eq!(text(daemon.run("get empty")), "");
    assert_fails(daemon.run("put other input --exec true"), 2, "cannot be used with");
}

#[test]
fn a_file_that_is_modified_during_the_put_is_not_stored() {
    let user = User::new();
    let daemon = user.serve("");
    let modifications: [fn(&File, u64); 3] = [
        |file, len| file.set_len(len + 1).unwrap(),
        |file, len| file.set_len(len / 2).unwrap(),
        |file, _| file.write_all_at(b"new", 0).unwrap(),
    ];
    for len in [1000, 3_000_000] {
        for modify in modifications {
            fs::write(user.path("input"), pattern(1, len)).unwrap();
            let file = File::options().read(true).write(true).open(user.path("input")).unwrap();
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
            // The put records the file's metadata before it connects, and reads only afterwards.
            daemon.signal(Signal::STOP);
            let put = daemon.command("put block").stdin(file.try_clone().unwrap()).spawn().unwrap();
            eventually(|| {
                let descriptors = fs::read_dir(format!("/proc/{}/fd", put.id())).unwrap().flatten();
                let mut targets = descriptors.flat_map(|entry| fs::read_link(entry.path()));
                targets.any(|target| target.to_string_lossy().contains("eventpoll"))
            });
            modify(&file, len as u64);
            daemon.signal(Signal::CONT);
            assert_fails(put.wait_with_output().unwrap(), 2, "was modified during the put");
            assert_fails(daemon.run("get block"), 3, "block");
        }
    }
}

#[test]
fn an_interrupted_put_stores_nothing() {
    let user = User::new();
    let daemon = user.serve("");
    for signal in [Signal::TERM, Signal::KILL] {
        let mut put = daemon.command("put block").stdin(Stdio::piped()).spawn().unwrap();
        put.stdin.as_ref().unwrap().write_all(&pattern(1, 5 << 20)).unwrap();
        kill_process(Pid::from_child(&put), signal).unwrap();
        assert!(!put.wait().unwrap().success());
        assert_fails(daemon.run("get block"), 3, "block");
    }
}
