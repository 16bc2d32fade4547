//! Settings from flags, variables and a file; the log; completions.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{User, assert_fails, text};

const SETTINGS: &str = "name = \"böx\"\nmemory = \"8MiB\" # a comment\ndisk = 16777216\nworkers = 1\n\
                        dir = [\"one\", \"two\"]\nrejoin = false\nmaster = \"only for workers\"\n";

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let user = User::new();
    let settings =
        format!("{SETTINGS}rack = \"file\"\nlisten = \"not used\"\nquota = [\"5\", \"a=b=7\"]");
    fs::write(user.path("by.toml"), settings).unwrap();
    let mut command = user.command("serve --config by.toml --listen 127.0.0.1:0 --memory 9MiB");
    command.env("BLOCKYARD_MEMORY", "10MiB").env("BLOCKYARD_RACK", "variable");
    let daemon = user.start_command(command);
    let worker = &daemon.json("status")["workers"][0];
    assert_eq!((&worker["memory_limit"], &worker["rack"]), (&(9 << 20).into(), &"variable".into()));
    assert!(
        worker["name"] == "böx" && worker["disk_limit"] == 16 << 20 && user.path("two").exists()
    );
    assert!(daemon.json("quota")["limit"] == 5 && daemon.json("quota --app a=b")["limit"] == 7);

    fs::write(user.path("client.toml"), format!("{SETTINGS}connect = \"{}\"", daemon.address))
        .unwrap();
    let status = user.command("status").env("BLOCKYARD_CONFIG", "client.toml").output().unwrap();
    assert!(text(status).contains("böx"));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", SETTINGS.replace('\n', " \r\n\r\n\t"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let loose = SETTINGS.replace("memory = \"8MiB\"", "Memory='8 mib'") + "WORKER_TIMEOUT = \"5S\"";
    for bytes in [windows.into_bytes(), utf16, loose.into_bytes()] {
        let user = User::new();
        fs::write(user.path("by.toml"), bytes).unwrap();
        let worker = &user.serve("--config by.toml").json("status")["workers"][0];
        assert!(worker["name"] == "böx" && worker["memory_limit"] == 8 << 20, "{worker}");
    }
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line_and_its_mending() {
    let user = User::new();
    for (line, complaint) in [
        ("memroy = \"1GiB\"", r#"line 2: there is no setting "memroy"; did you mean "memory"?"#),
        ("memory = \"4 gigs\"", r#"line 2: memory: "4 gigs" is not a size; did you mean 4GiB?"#),
        (
            "memory = 512MiB",
            r#"line 2: the value needs plain quotes; did you mean memory = "512MiB"?"#,
        ),
        ("worker-timeout = 30", "did you mean 30s?"),
        ("memory = [\"1g\"]", "memory: it takes one value"),
        ("log-format = \"xml\"", r#"log-format: "xml" is not one of text, json"#),
        ("workers = 0", "line 2: workers: 0 is not in 1..=64"),
        ("memory = 64", "line 2: memory: a memory budget of 64 bytes is below the minimum"),
        ("memory = 16384", "write it like 16384MiB"),
        ("dir = \"~alice/data\"", r#"line 2: dir: "~alice/data" starts with ~ but not with ~/"#),
        ("[worker]", "settings have no sections"),
        ("RACK = \"b\"", "rack is set twice"),
    ] {
        fs::write(user.path("by.toml"), format!("rack = \"a\"\n{line}\n")).unwrap();
        assert_fails(user.command("serve --config by.toml").output().unwrap(), 2, complaint);
    }
    assert_fails(user.command("serve --config absent.toml").output().unwrap(), 2, "absent.toml");
    assert!(!user.path("blockyard-data").exists());
}

#[test]
fn the_log_can_be_json_to_its_last_line_and_is_quiet_while_all_is_well() {
    let user = User::new();
    let mut failing = user.command("serve --log-format JSON --listen 0.0.0.0:0 --http off");
    let output = failing.env("BLOCKYARD_MEMROY", "1g").env("BLOCKYARD_PORT", "1").output().unwrap();
    let log = serde_json::Deserializer::from_slice(&output.stderr).into_iter::<Value>();
    let [warning, error] = &Vec::from_iter(log.map(Result::unwrap))[..] else {
        panic!("{output:?}")
    };
    assert!(warning["message"].as_str().unwrap().ends_with("did you mean BLOCKYARD_MEMORY?"));
    assert!(error["level"] == "ERROR" && output.status.code() == Some(2));

    let daemon = user.serve("--memory 1MiB");
    for n in 0..5 {
        text(daemon.feed(&format!("put {n} --level MEMORY_ONLY --ttl 1ms"), &[0; 600_000]));
        daemon.run(&format!("get {n}"));
    }
    let log = daemon.stop_with_log(Signal::TERM);
    assert!(log.len() == 1 && log[0].ends_with("stopping"), "{log:?}");
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = text(User::new().command("completions bash").output().unwrap());
    let ask = r#"COMP_WORDS=(blockyard put --t); COMP_CWORD=2; _blockyard blockyard --t put; echo "${COMPREPLY[@]}""#;
    let mut bash = std::process::Command::new("bash");
    let mut bash = bash
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    std::io::Write::write_all(&mut bash.stdin.take().unwrap(), format!("{script}{ask}").as_bytes())
        .unwrap();
    assert_eq!(text(bash.wait_with_output().unwrap()), "--ttl\n");
}

#[test]
fn a_leading_tilde_is_the_home_directory_in_files_variables_and_flags() {
    let user = User::new();
    let working_directory = user.path("working");
    fs::create_dir(&working_directory).unwrap();
    text(user.command("secret secret").output().unwrap());
    let settings = "dir = [\"~/data\"]\nspark-listen = \"127.0.0.1:0\"\n\
                    spark-conf = [\"spark.local.dir=~/spark\"]";
    fs::write(user.path("by.toml"), settings).unwrap();
    let build_command = || {
        let mut command = user.command("serve --listen 127.0.0.1:0 --secret-file=~/secret");
        command.env("BLOCKYARD_CONFIG", "~/by.toml").current_dir(&working_directory);
        command
    };
    drop(user.start_command(build_command()));
    assert!(user.path("data").is_dir() && user.path("spark").is_dir());
    assert_eq!(fs::read_dir(&working_directory).unwrap().count(), 0);

    // It may hold blocks, which would seem to be lost.
    fs::create_dir_all(working_directory.join("~/data")).unwrap();
    assert_fails(build_command().output().unwrap(), 2, "a directory that is named ~");
}

#[test]
fn the_smallest_memory_budget_stores_blocks() {
    let user = User::new();
    let too_small = user.command("serve --memory 64KiB --workers 2").output().unwrap();
    assert_fails(too_small, 2, "divided among 2 workers");
    let builder = blockyard::BlockManager::builder(user.path("embedded")).memory(64);
    assert!(builder.open_blocking().unwrap_err().message().contains("64MiB"));
    let daemon = user.serve("--memory 64KiB");
    for (name, len) in [("small", 100), ("large", 3_000_000)] {
        text(daemon.feed(&format!("put {name}"), &vec![b'x'; len]));
        assert_eq!(text(daemon.run(&format!("get {name}"))).len(), len);
    }
}

#[test]
fn a_client_warns_of_a_mistyped_variable() {
    let user = User::new();
    let daemon = user.serve("");
    let output = daemon.command("ls").env("BLOCKYARD_APPP", "etl").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("did you mean BLOCKYARD_APP?"));
}
