//! A network in memory, whose connections are late, stall and break.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{ErrorKind, Result};
use blockyard_net::{Network, Service, Sink, Source, serve_connection};
use fastrand::Rng;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

type Accept = Arc<dyn Fn(Source, Sink) -> AbortHandle + Send + Sync>;

#[derive(Default)]
pub struct Wires {
    listeners: HashMap<String, Accept>,
    /// Each connection's ends and tasks.
    connections: Vec<([String; 2], [AbortHandle; 2])>,
    /// The processes whose packets go nowhere.
    pub isolated: HashSet<String>,
    /// The processes that refuse connections from all but the master.
    pub refusing: HashSet<String>,
    /// The sources and destinations between which a firewall rejects connections.
    rejected: HashSet<[String; 2]>,
    /// The sources and destinations between which packets are dropped in that direction only.
    pub dropped: HashSet<[String; 2]>,
    /// While the predicate is true, packets to this address are dropped.
    pub conditional_drop: Option<(String, Box<dyn Fn() -> bool + Send>)>,
    /// Who has dialled whom, in order.
    pub dials: Vec<[String; 2]>,
    /// The bytes that each process has been sent.
    pub received: HashMap<String, usize>,
    /// With this, packets are late, and now and then one breaks its connection.
    pub weather: Option<Rng>,
}

#[derive(Clone, Default)]
pub struct SimNet(pub Arc<Mutex<Wires>>);

impl SimNet {
    pub fn listen(&self, address: &str, service: Arc<impl Service>) {
        let accept = move |source, sink| {
            tokio::spawn(serve_connection(source, sink, "a peer", Arc::clone(&service)))
                .abort_handle()
        };
        self.0.lock().listeners.insert(address.to_owned(), Arc::new(accept));
    }

    /// Breaks a process's connections, as its end does.
    pub fn unplug(&self, address: &str) {
        let mut wires = self.0.lock();
        let listener = wires.listeners.remove(address);
        let its_own =
            wires.connections.extract_if(.., |(ends, _)| ends.iter().any(|end| end == address));
        its_own.for_each(|(_, tasks)| tasks.iter().for_each(AbortHandle::abort));
        drop(wires);
        drop(listener);
    }

    /// Resets and from now on refuses the connections between two live processes, as a firewall does.
    pub fn reject(&self, first: &str, second: &str) {
        let wires = &mut *self.0.lock();
        wires.rejected.extend([[first.into(), second.into()], [second.into(), first.into()]]);
        let connections =
            wires.connections.extract_if(.., |(ends, _)| wires.rejected.contains(ends));
        connections.for_each(|(_, tasks)| tasks.iter().for_each(AbortHandle::abort));
    }

    /// Ends all partitions.
    pub fn clear_faults(&self) {
        let mut wires = self.0.lock();
        wires.isolated.clear();
        wires.rejected.clear();
        wires.dropped.clear();
        wires.conditional_drop = None;
    }

    fn is_blocked(&self, ends: &[String; 2]) -> bool {
        let wires = self.0.lock();
        ends.iter().any(|end| wires.isolated.contains(end))
            || wires.dropped.contains(ends)
            || wires
                .conditional_drop
                .as_ref()
                .is_some_and(|(address, is_active)| *address == ends[1] && is_active())
    }

    /// The network as one run of a process sees it, for as long as `life` is kept.
    pub fn port(&self, address: &str, life: &Arc<()>) -> Arc<dyn Network> {
        Arc::new(Port {
            net: self.clone(),
            address: address.to_owned(),
            life: Arc::downgrade(life),
        })
    }

    async fn until_joined(&self, ends: &[String; 2]) {
        while self.is_blocked(ends) {
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn carry(
        &self,
        mut from: ReadHalf<DuplexStream>,
        mut to: WriteHalf<DuplexStream>,
        ends: [String; 2],
    ) {
        let mut packet = vec![0; 16 << 10];
        while let Ok(len @ 1..) = from.read(&mut packet).await {
            let fate =
                self.0.lock().weather.as_mut().map(|random| (random.u32(..400), random.u64(..)));
            match fate {
                Some((0, _)) => return,
                Some((1..4, late)) => sleep(Duration::from_millis(late % 3000)).await,
                Some((_, late)) => sleep(Duration::from_millis(late % 8)).await,
                None => {}
            }
            self.until_joined(&ends).await;
            *self.0.lock().received.entry(ends[1].clone()).or_default() += len;
            if to.write_all(&packet[..len]).await.is_err() {
                return;
            }
        }
    }
}

struct Port {
    net: SimNet,
    address: String,
    life: std::sync::Weak<()>,
}

impl Network for Port {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<(Source, Sink)>> {
        Box::pin(async move {
            let (net, ends) = (self.net.clone(), [self.address.clone(), address.to_owned()]);
            let failed = |why| ErrorKind::Unavailable.because(why);
            net.0.lock().dials.push(ends.clone());
            timeout(Duration::from_secs(10), net.until_joined(&ends))
                .await
                .map_err(|_| failed("timed out"))?;
            let mut wires = self.net.0.lock();
            let open = self.life.strong_count() > 0
                && !wires.refusing.contains(address)
                && !wires.rejected.contains(&ends);
            let accept =
                wires.listeners.get(address).filter(|_| open).ok_or_else(|| failed("refused"))?;
            let [(client, near), (server, far)] = [(); 2].map(|()| duplex(64 << 10));
            let [client, near, server, far] = [client, near, server, far].map(split);
            let session = accept(Box::pin(server.0), Box::pin(server.1));
            let (there, back) = (ends.clone(), [ends[1].clone(), ends[0].clone()]);
            let pump = tokio::spawn(async move {
                tokio::select! {
                    () = net.carry(near.0, far.1, there) => {}
                    () = net.carry(far.0, near.1, back) => {}
                }
            });
            wires.connections.retain(|(_, tasks)| !tasks.iter().all(AbortHandle::is_finished));
            wires.connections.push((ends, [session, pump.abort_handle()]));
            Ok((Box::pin(client.0) as Source, Box::pin(client.1) as Sink))
        })
    }
}
