//! Other local users, and port forwarders. A test that gives a socket or a file to another user needs root.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::support::{User, assert_fails, pattern, stdout, text};

const OTHER_USER_ID: u32 = 60_001;

/// Returns the whole HTTP response. The client's socket belongs to `user_id`, if that is given.
async fn fetch_page(address: SocketAddr, path: &str, user_id: Option<u32>, token: &str) -> String {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.unwrap();
    fchown(&socket, user_id, None).unwrap();
    let mut stream = socket.connect(address).await.unwrap();
    let request =
        format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

/// Forwards a new port to `target`. The accepted sockets belong to `user_id`, if that is given.
async fn start_forwarder(target: String, user_id: Option<u32>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (mut client, _) = listener.accept().await.unwrap();
            fchown(&client, user_id, None).unwrap();
            let mut server = TcpStream::connect(&target).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
        }
    });
    address
}

#[tokio::test]
#[ignore = "needs root; `scripts/test-integrations.sh users` runs it"]
async fn other_users_see_names_on_the_dashboard_only_with_the_token() {
    let user = User::new();
    stdout(user.command("secret secret").output().unwrap());
    for (http_address, flags) in
        [("127.0.0.1:0", ""), ("[::1]:0", ""), ("127.0.0.1:0", "--secret-file secret")]
    {
        let daemon = user.serve(&format!("--http {http_address} {flags}"));
        let address = daemon.http_address.unwrap();
        stdout(daemon.feed(&format!("put private-name --app private-app {flags}"), b"bytes"));
        let token = text(user.command(&format!("token {flags}")).output().unwrap());
        let token = token.trim();
        assert!(fetch_page(address, "/blocks", None, "").await.contains("private-name"));
        let other_user = Some(OTHER_USER_ID);
        assert!(fetch_page(address, "/blocks", other_user, token).await.contains("private-name"));
        for path in ["/", "/apps", "/blocks", "/block", "/memory", "/events", "/metrics/../blocks"]
        {
            for wrong_token in ["", &token[1..]] {
                let response = fetch_page(address, path, other_user, wrong_token).await;
                assert!(
                    response.starts_with("HTTP/1.1 401") && !response.contains("private"),
                    "{response}"
                );
            }
        }
        for path in ["/metrics", "/healthz"] {
            let response = fetch_page(address, path, other_user, "").await;
            assert!(
                response.starts_with("HTTP/1.1 200") && !response.contains("private"),
                "{response}"
            );
        }
    }
    let daemon = user.serve("--http 127.0.0.1:0 --insecure");
    let response =
        fetch_page(daemon.http_address.unwrap(), "/blocks", Some(OTHER_USER_ID), "").await;
    assert!(response.contains("private-name"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_token_works_through_a_port_forwarder() {
    let owner = User::new();
    let daemon = owner.serve("");
    let forwarder = start_forwarder(daemon.address.clone(), None).await;
    let run_as = |user: &User, line: &str| {
        user.command(&format!("{line} --connect {forwarder}")).output().unwrap()
    };
    let bytes = pattern(1, 3_000_000);
    fs::write(owner.path("input"), &bytes).unwrap();
    stdout(run_as(&owner, "put block input"));
    assert!(stdout(run_as(&owner, "get block")) == bytes);

    let stranger = User::new();
    stdout(stranger.command("token").output().unwrap());
    assert_fails(run_as(&stranger, "ls"), 8, "the tokens differ");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root; `scripts/test-integrations.sh users` runs it"]
async fn other_users_port_forwarders_are_rejected() {
    let user = User::new();
    let daemon = user.serve("");
    let forwarder = start_forwarder(daemon.address.clone(), Some(OTHER_USER_ID)).await;
    let output = user.command(&format!("ls --connect {forwarder}")).output().unwrap();
    assert_fails(output, 8, "the port belongs to another user");
}

#[test]
#[ignore = "needs root; `scripts/test-integrations.sh users` runs it"]
fn other_users_files_keep_their_owner_group_and_mode_when_get_replaces_them() {
    let user = User::new();
    let daemon = user.serve("");
    stdout(daemon.feed("put block", b"new"));
    let path = user.path("output");
    fs::write(&path, "old").unwrap();
    chown(&path, Some(OTHER_USER_ID), Some(OTHER_USER_ID)).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o660)).unwrap();
    stdout(daemon.run("get block -o output"));
    let metadata = path.metadata().unwrap();
    assert_eq!(
        (metadata.uid(), metadata.gid(), metadata.mode() & 0o777),
        (OTHER_USER_ID, OTHER_USER_ID, 0o660)
    );
    assert_eq!(fs::read(&path).unwrap(), b"new");
}
