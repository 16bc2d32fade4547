//! The start of a connection: both ends name their version, and prove that they have the token or
//! the secret.
//!
//! The server proves it too, so that another user who takes the port first is sent no blocks.
//!
//! A proof of the token covers the server's address, so it is valid only on a direct connection. If it fails,
//! both ends continue with TLS keyed by the token, which a port forwarder can neither read nor alter.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use blockyard_core::{Error, ErrorKind, Result};
use blockyard_sys::fork::Withheld;
use blockyard_sys::peer::PeerUser;
use ring::hmac;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::access::{Access, Token, random};
use crate::network::withheld;
use crate::{Secret, Sink, Source};

const MAGIC: &[u8; 9] = b"blockyard";
const VERSION: u8 = 2;
const DEADLINE: Duration = Duration::from_secs(10);
/// After this much silence the kernel starts to ask whether the other machine is still there.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// What a server demands.
const NOTHING: u8 = 0;
const TOKEN: u8 = 1;
const SECRET: u8 = 2;
/// It admits nobody at present.
const FULL: u8 = 3;

type Nonce = [u8; 32];

/// Dials `address`, and gives the halves of the connection.
pub(crate) async fn connect(address: &str, access: &Access) -> Result<(Source, Sink)> {
    within_deadline(async {
        let mut stream = TcpStream::connect(address).await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => ErrorKind::Invalid.because("an address is HOST:PORT"),
            io::ErrorKind::ConnectionRefused => ErrorKind::Unavailable
                .because("no daemon listens there; start one with `blockyard serve`"),
            _ => ErrorKind::Unavailable.because(error.to_string()),
        })?;
        let ours = greet(&mut stream, &[]).await?;
        let nonces = [ours, read_greeting(&mut stream).await?];
        let demand = read(&mut stream).await?;
        if demand == [FULL] {
            let why =
                "it has as many connections as it may; raise its limit on open files (ulimit -n)";
            return Err(ErrorKind::Unavailable.because(why));
        }
        let (local, server) = (stream.local_addr()?, stream.peer_addr()?);
        let denied = |why: &str| Err(ErrorKind::Denied.because(why));
        match (demand, access) {
            ([SECRET], Access::Secret(secret)) => return connect_with_tls(stream, secret).await,
            ([SECRET], _) => return denied("it demands the cluster's secret; give --secret-file"),
            (_, Access::Secret(_)) => return denied("it has no secret, so it cannot prove itself"),
            ([NOTHING], _) => check_open_server(access, local, server)?,
            ([TOKEN], _) => return connect_with_token(stream, &access.shown()?, &nonces).await,
            _ => return denied("it demands a proof that is unknown here"),
        }
        Ok(withheld(Withheld::new(&stream), halves(stream)))
    })
    .await
}

async fn connect_with_tls(stream: TcpStream, secret: &Secret) -> Result<(Source, Sink)> {
    let stream = secret.connect(stream).await?;
    Ok(withheld(Withheld::new(stream.get_ref().0), split(stream)))
}

async fn connect_with_token(
    mut stream: TcpStream,
    token: &Token,
    nonces: &[Nonce; 2],
) -> Result<(Source, Sink)> {
    let server = stream.peer_addr()?;
    // Only after the server's greeting: a socket has no owner until it is accepted.
    let is_other_user =
        matches!(PeerUser::identify(stream.local_addr()?, server), PeerUser::Other(_));
    let proofs = Proofs::new(token, nonces, server);
    // Another user could relay a valid proof through a tunnel, to a daemon that has the same address on
    // another machine. An invalid one makes the server continue with TLS.
    let client_proof = if is_other_user { random() } else { proofs.sign("client") };
    write(&mut stream, &client_proof).await?;
    match (proofs.is_valid("server", &read(&mut stream).await?), is_other_user) {
        (true, false) => Ok(withheld(Withheld::new(&stream), halves(stream))),
        (false, true) => Err(ErrorKind::Denied.because(
            "the port belongs to another user: a daemon admits only the user who started it, and a \
             port forwarder must run as the client's user or as root",
        )),
        _ => connect_with_tls(stream, &token.derive_secret()).await.map_err(describe_token_error),
    }
}

async fn accept_with_token(
    mut stream: TcpStream,
    token: &Token,
    nonces: &[Nonce; 2],
) -> Result<(Source, Sink)> {
    let proofs = Proofs::new(token, nonces, stream.local_addr()?);
    write(&mut stream, &proofs.sign("server")).await?;
    if proofs.is_valid("client", &read(&mut stream).await?) {
        return Ok(halves(stream));
    }
    token.derive_secret().accept(stream).await.map(split).map_err(describe_token_error)
}

/// Restates a failed TLS handshake in terms of the token that its key was derived from.
fn describe_token_error(error: Error) -> Error {
    if error.kind() != ErrorKind::Denied {
        return error;
    }
    ErrorKind::Denied.because(
        "the tokens differ: a daemon admits only the user who started it; from another machine, use a \
         copy of that user's ~/.config/blockyard/token",
    )
}

/// Admits a client that meets `demanded`, and gives the halves of the connection.
pub(crate) async fn accept(mut stream: TcpStream, demanded: &Access) -> Result<(Source, Sink)> {
    within_deadline(async {
        let demand = match demanded {
            Access::Insecure => NOTHING,
            Access::Secret(_) => SECRET,
            Access::User | Access::Token(_) => TOKEN,
        };
        // Before the client's greeting is judged, so that it can name the version that is wanted.
        let ours = greet(&mut stream, &[demand]).await?;
        let nonces = [read_greeting(&mut stream).await?, ours];
        match demanded {
            Access::Insecure => Ok(halves(stream)),
            Access::Secret(secret) => secret.accept(stream).await.map(split),
            token => accept_with_token(stream, &token.shown()?, &nonces).await,
        }
    })
    .await
}

/// Tells a client that there is no seat for it. It does not wait, because that would take a descriptor.
pub(crate) fn refuse(stream: &TcpStream) {
    let _ =
        SockRef::from(stream).send(&[MAGIC, &[VERSION][..], &Nonce::default(), &[FULL]].concat());
}

pub(crate) async fn within_deadline<T>(handshake: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| ErrorKind::Unavailable.because(format!("no greeting came in {DEADLINE:?}"));
    timeout(DEADLINE, handshake).await.map_err(late)?
}

async fn greet(stream: &mut TcpStream, demand: &[u8]) -> Result<Nonce> {
    stream.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 3);
    SockRef::from(&*stream).set_tcp_keepalive(&keepalive)?;
    let nonce: Nonce = random();
    write(stream, &[MAGIC, &[VERSION][..], &nonce, demand].concat()).await.map(|()| nonce)
}

async fn read_greeting(stream: &mut TcpStream) -> Result<Nonce> {
    if read(stream).await? != *MAGIC {
        return Err(ErrorKind::Unavailable.because("the other end is not blockyard"));
    }
    match read(stream).await? {
        [VERSION] => read(stream).await,
        [other] => Err(ErrorKind::Unavailable.because(format!(
            "the other end speaks version {other} of the protocol, and this one version {VERSION}"
        ))),
    }
}

/// A server that asks for nothing proves nothing either. On loopback the kernel can vouch for it.
fn check_open_server(access: &Access, local: SocketAddr, server: SocketAddr) -> Result<()> {
    let suspect = !matches!(access, Access::Insecure)
        && server.ip().to_canonical().is_loopback()
        && PeerUser::identify(local, server) != PeerUser::Trusted;
    if suspect {
        let why = "the daemon is another user's, and open to all; trust it with --insecure";
        return Err(ErrorKind::Denied.because(why));
    }
    Ok(())
}

/// The proofs of the token for one connection. With the server's address in them, a process that listens
/// elsewhere cannot relay them.
struct Proofs<'a> {
    key: hmac::Key,
    nonces: &'a [Nonce; 2],
    server: SocketAddr,
}

impl<'a> Proofs<'a> {
    fn new(token: &Token, nonces: &'a [Nonce; 2], server: SocketAddr) -> Self {
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, &token.0), nonces, server }
    }

    fn build_message(&self, role: &str) -> Vec<u8> {
        let context = format!("{role} {} {}", self.server.ip().to_canonical(), self.server.port());
        [self.nonces.as_flattened(), context.as_bytes()].concat()
    }

    fn sign(&self, role: &str) -> [u8; 32] {
        let tag = hmac::sign(&self.key, &self.build_message(role));
        tag.as_ref().try_into().expect("HMAC-SHA-256 has 32 bytes")
    }

    fn is_valid(&self, role: &str, proof: &[u8; 32]) -> bool {
        hmac::verify(&self.key, &self.build_message(role), proof).is_ok()
    }
}

async fn read<const LEN: usize>(stream: &mut TcpStream) -> Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    stream.read_exact(&mut bytes).await.map(|_| bytes).map_err(cut_off)
}

async fn write(stream: &mut TcpStream, bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await.map_err(cut_off)
}

fn cut_off(error: io::Error) -> Error {
    Error::system("the greeting was cut off", &error)
}

fn halves(stream: TcpStream) -> (Source, Sink) {
    let (source, sink) = stream.into_split();
    (Box::pin(source), Box::pin(sink))
}

/// For a stream whose halves have to share a lock.
fn split(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> (Source, Sink) {
    let (source, sink) = tokio::io::split(stream);
    (Box::pin(source), Box::pin(sink))
}
