//! Serves few connections at a time, so that the HTTP port cannot use up the descriptors.

use std::time::Duration;

use axum::serve::Listener;
use axum::{Extension, Router};
use blockyard_sys::machine::descriptor_limit;
use blockyard_sys::peer::PeerUser;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

const MAX_CONNECTIONS: u64 = 256;
/// A connection that asks for nothing must not keep a health check waiting for its place.
const MAX_IDLE: Duration = Duration::from_secs(5);

pub async fn serve(mut listener: TcpListener, routes: Router) {
    let limit = MAX_CONNECTIONS.min(descriptor_limit() / 16) as usize;
    let (mut connections, mut http) = (JoinSet::new(), http1::Builder::new());
    http.timer(TokioTimer::new()).header_read_timeout(MAX_IDLE);
    loop {
        if connections.len() >= limit {
            connections.join_next().await;
        }
        let (stream, peer_address) = Listener::accept(&mut listener).await;
        let user = stream
            .local_addr()
            .map_or(PeerUser::Unknown, |address| PeerUser::identify(address, peer_address));
        let service = TowerToHyperService::new(routes.clone().layer(Extension(user)));
        connections.spawn(http.serve_connection(TokioIo::new(stream), service));
    }
}
