//! Who gets in, and what happens when a connection or its other end goes wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use blockyard::ErrorKind::{Denied, Invalid, Unavailable};
use blockyard::{Access, BlockManager, Bytes, StorageLevel as Level, Token};
use blockyard_net::messages::{Get, Status};
use blockyard_net::{Lender, Link, Listener, Method, Reply, Request, Service};
use blockyard_store::{Node, Settings};
use blockyard_worker::{Host, Worker};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Daemon, builder, eventually, kind, pattern, usage};

fn open_daemon(directory: &TempDir) -> Daemon {
    Daemon::start_at(builder(directory), "127.0.0.1:0", Access::Insecure)
}

/// Passes connections on to `target`, with `alter` applied to each byte and its position.
async fn relay(target: &str, alter: fn(bool, usize, &mut u8)) -> String {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), target.to_owned());
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (from_server, to_server) = TcpStream::connect(&target).await.unwrap().into_split();
            let (from_client, to_client) = client.into_split();
            for (upward, mut from, mut to) in
                [(true, from_client, to_server), (false, from_server, to_client)]
            {
                tokio::spawn(async move {
                    let (mut buffer, mut positions) = (vec![0; 1 << 16], 0..);
                    while let Ok(len @ 1..) = from.read(&mut buffer).await {
                        for (byte, position) in buffer[..len].iter_mut().zip(&mut positions) {
                            alter(upward, position, byte);
                        }
                        let _ = to.write_all(&buffer[..len]).await;
                    }
                });
            }
        }
    });
    address
}

/// A server that sends `greeting` and then nothing.
async fn mute_server(greeting: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        let mut streams = Vec::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            stream.write_all(&greeting).await.unwrap();
            streams.push(stream);
        }
    });
    address
}

#[tokio::test]
async fn another_token_is_denied() {
    let directory = TempDir::new().unwrap();
    let daemon = Daemon::start(builder(&directory));
    let stranger = BlockManager::connect_with(&daemon.address, Access::Token(Token::generate()));
    assert_eq!(kind(stranger.await), Some(Denied));
}

#[tokio::test]
async fn a_port_forwarder_carries_only_ciphertext_and_needs_the_right_token() {
    static FORWARDED: std::sync::Mutex<Vec<u8>> = std::sync::Mutex::new(Vec::new());
    let directory = TempDir::new().unwrap();
    let daemon = Daemon::start(builder(&directory));
    let forwarder =
        relay(&daemon.address, |_, _, byte| FORWARDED.lock().unwrap().push(*byte)).await;
    let client = BlockManager::connect_with(&forwarder, daemon.access.clone()).await.unwrap();
    client.put("private name", "private value").await.unwrap();
    assert_eq!(&*client.get("private name").await.unwrap().unwrap(), b"private value");
    let forwarded = String::from_utf8_lossy(&FORWARDED.lock().unwrap()).into_owned();
    assert!(forwarded.contains("\x16\x03\x03"), "no TLS handshake record was forwarded");
    assert!(!forwarded.contains("private"));

    let stranger = BlockManager::connect_with(&forwarder, Access::Token(Token::generate()));
    assert_eq!(kind(stranger.await), Some(Denied));
}

#[tokio::test]
async fn listening_beyond_loopback_needs_consent() {
    let directory = TempDir::new().unwrap();
    let yard = builder(&directory).open().await.unwrap();
    assert_eq!(
        kind(yard.listen("0.0.0.0:0", Access::Token(Token::generate())).await),
        Some(Invalid)
    );
}

#[tokio::test]
async fn another_protocol_or_version_is_named() {
    for (greeting, cause) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], "not blockyard"),
        (b"blockyard\x63", "version 99"),
        (b"blockyard\x01", "speaks version 1 of the protocol, and this one version 2"),
    ] {
        let error = BlockManager::connect(&mute_server(greeting.into()).await).await.unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_call_to_a_server_that_has_gone_silent_ends() {
    let address = mute_server([&b"blockyard\x02"[..], &[0; 33]].concat()).await;
    let link =
        Link::connect(&address, &Access::Insecure, Arc::new(|_| unreachable!())).await.unwrap();
    tokio::time::pause();
    assert_eq!(kind(link.call(&Status {}, Bytes::new()).await), Some(Unavailable));
}

#[tokio::test]
async fn a_call_may_wait_longer_than_a_silent_server_is_given() {
    let directory = TempDir::new().unwrap();
    let node = builder(&directory).write_wait(Duration::from_secs(1000)).open().await.unwrap();
    let server = node.listen("127.0.0.1:0", Access::Insecure).await.unwrap();
    let yard = BlockManager::connect(&server.address().to_string()).await.unwrap();
    let writer = node.writer("a", Level::MEMORY_ONLY).await.unwrap();
    tokio::time::pause();
    let slow_write = async {
        for _ in 0..3000 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        writer.finish().await.unwrap();
    };
    assert!(tokio::join!(yard.get("a"), slow_write).0.unwrap().is_some());
}

#[tokio::test]
async fn bytes_damaged_on_the_way_are_neither_stored_nor_returned() {
    let (directory, bytes) = (TempDir::new().unwrap(), pattern("a", 100_000));
    let daemon = open_daemon(&directory);
    let up = relay(&daemon.address, |up, position, byte| *byte ^= u8::from(up && position == 5000));
    assert!(BlockManager::connect(&up.await).await.unwrap().put("a", bytes.clone()).await.is_err());
    assert!(!daemon.manager.contains("a").unwrap());

    daemon.manager.put("a", bytes).unwrap();
    let down =
        relay(&daemon.address, |up, position, byte| *byte ^= u8::from(!up && position == 5000));
    let error = BlockManager::connect(&down.await).await.unwrap().get("a").await.unwrap_err();
    assert!(error.message().contains("checksum"), "{error}");
}

#[tokio::test]
async fn noise_ends_only_its_own_connection() {
    let directory = TempDir::new().unwrap();
    let daemon = open_daemon(&directory);
    let yard = daemon.connect().await;
    for seed in 0..20 {
        let mut stream = TcpStream::connect(&daemon.address).await.unwrap();
        let greeting: &[u8] = if seed % 2 == 0 { b"blockyard\x01" } else { b"" };
        let _ = stream.write_all(&[greeting, &pattern(&seed.to_string(), 999)].concat()).await;
        let _closed_by_the_server = stream.read_to_end(&mut Vec::new()).await;
        yard.put(seed.to_string(), "still serving").await.unwrap();
    }
}

#[tokio::test]
async fn a_client_carries_on_after_the_server_restarts() {
    let directory = TempDir::new().unwrap();
    let (node, access) =
        (builder(&directory).open().await.unwrap(), Access::Token(Token::generate()));
    let server = node.listen("127.0.0.1:0", access.clone()).await.unwrap();
    let address = server.address().to_string();
    let yard = BlockManager::connect_with(&address, access.clone()).await.unwrap();
    yard.put("a", "before").await.unwrap();
    let writer = yard.writer("b", Level::DURABLE).await.unwrap();

    server.stop().await;
    assert_eq!(kind(yard.get("a").await), Some(Unavailable));
    let _server = node.listen(&address, access).await.unwrap();
    assert_eq!(*yard.get("a").await.unwrap().unwrap(), *b"before");
    assert_eq!(kind(writer.finish().await), Some(Unavailable));
    assert!(yard.get("b").await.unwrap().is_none());
}

#[tokio::test]
async fn a_client_that_vanishes_leaves_no_pin_and_no_claim() {
    let directory = TempDir::new().unwrap();
    let daemon = open_daemon(&directory);
    daemon.manager.put_with("a", pattern("a", 2_000_000), Level::MEMORY_ONLY).unwrap();
    let address = daemon.address.clone();
    let vanish = move || {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let yard = BlockManager::connect(&address).await.unwrap();
            let held = (yard.reader("a", ..).await, yard.writer("b", Level::DURABLE).await);
            std::mem::forget(held);
        })
    };
    std::thread::spawn(vanish).join().unwrap();
    let yard = daemon.connect().await;
    assert!(yard.remove("a").await.unwrap() && yard.get("b").await.unwrap().is_none());
    eventually(async || usage(&yard).await.memory_used == 0).await;
}

/// Carries out the first get, loses its blocks, and then ends the connection in place of the answer.
struct LosesAnAnswer(Arc<Worker>, AtomicBool);

impl Service for LosesAnAnswer {
    fn buffer(&self, len: u64) -> blockyard::Result<blockyard_sys::Extent> {
        self.0.buffer(len)
    }

    fn lender(&self) -> Option<&Arc<Lender>> {
        self.0.lender()
    }

    async fn call(self: Arc<Self>, request: Request) -> blockyard::Result<Reply> {
        let lost = request.kind == Get::KIND && !self.1.swap(true, Relaxed);
        let reply = Arc::clone(&self.0).call(request).await;
        if lost {
            self.0.node().remove(&blockyard_core::Selector::Everything).await?;
            if self.0.node().usage()?.memory_used == 0 {
                return Err(Invalid.because("the block was not lent"));
            }
            std::panic::resume_unwind(Box::new("the answer is lost"));
        }
        reply
    }
}

#[tokio::test]
async fn memory_that_was_lent_in_a_lost_answer_comes_back() {
    let directory = TempDir::new().unwrap();
    let settings = Settings { shared_memory: true, ..Settings::new(directory.path()) };
    let host = Host::alone(Node::open(settings).unwrap());
    let service = LosesAnAnswer(Arc::clone(&host.worker), AtomicBool::new(false));
    let listener = Listener::bind("127.0.0.1:0", &Access::Insecure).await.unwrap();
    let server = listener.serve(Arc::new(service));
    let yard = BlockManager::connect(&server.address().to_string()).await.unwrap();
    yard.put_with("a", pattern("a", 100_000), Level::MEMORY_ONLY).await.unwrap();
    assert!(yard.get("a").await.unwrap().is_none());
    eventually(async || usage(&yard).await.memory_used == 0).await;
}

#[tokio::test]
async fn thousands_of_calls_that_wait_for_a_writer_do_not_keep_it_from_finishing() {
    let directory = TempDir::new().unwrap();
    let daemon = open_daemon(&directory);
    let yard = daemon.connect().await;
    let mut writer = yard.writer("a", Level::MEMORY_ONLY).await.unwrap();
    let gets = futures_util::future::try_join_all((0..6000).map(|_| yard.get("a")));
    let write = async {
        writer.write(pattern("a", 1000)).await?;
        writer.finish().await
    };
    let (blocks, _) = tokio::try_join!(biased; gets, write).unwrap();
    assert!(blocks.iter().all(|block| block.as_ref().is_some_and(|it| it.len() == 1000)));
}
