//! A master by itself.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockyard_core::{ClusterStatus, Error, ErrorKind, Result};
use blockyard_master::{Policy, RunningMaster};
use blockyard_net::{Access, Listener, Server};
use blockyard_store::{ExternalStore, Settings};

/// The file in a master's directory that names its external store.
const EXTERNAL_MARKER: &str = "external-store";

/// Without the store that it had, a master would call blocks absent that are there.
pub(crate) fn refuse_if_it_had_external(directory: &Path) -> Result<()> {
    let marker = directory.join(EXTERNAL_MARKER);
    let Ok(url) = std::fs::read_to_string(&marker) else { return Ok(()) };
    Err(ErrorKind::Invalid.because(format!(
        "blocks may be in the external store {url:?}; give --external, or delete {marker:?} to do without them"
    )))
}

pub(crate) async fn start_in(
    directory: &Path,
    external: Option<ExternalStore>,
    policy: Policy,
) -> Result<RunningMaster> {
    let url = external.as_ref().map(|store| store.url().to_owned());
    if url.is_none() {
        refuse_if_it_had_external(directory)?;
    }
    let marker = directory.join(EXTERNAL_MARKER);
    let previous_url = std::fs::read_to_string(&marker).ok();
    let master =
        RunningMaster::start(Settings::new(directory), external, previous_url.is_some(), policy)
            .await?;
    let new_url = url.filter(|url| previous_url.as_ref() != Some(url));
    let marked = new_url.map_or(Ok(()), |url| {
        std::fs::write(&marker, url)
            .and_then(|()| File::open(&marker)?.sync_all())
            .and_then(|()| File::open(directory)?.sync_all())
    });
    marked
        .map(|()| master)
        .map_err(|error| Error::system(format_args!("cannot write {marker:?}"), &error))
}

/// The directory of a cluster: it knows who holds what, and holds no block itself. Dropping it stops it.
pub struct Master {
    server: Server,
    master: RunningMaster,
}

impl Master {
    /// Starts a master on the current runtime. `directory` holds the cluster's identity, its workers,
    /// and the journaled index of its blocks.
    pub async fn start(
        directory: impl Into<PathBuf>,
        address: &str,
        access: Access,
        policy: impl Into<Policy>,
        external: Option<ExternalStore>,
    ) -> Result<Self> {
        let listener = Listener::bind(address, &access).await?;
        let master = start_in(&directory.into(), external, policy.into()).await?;
        Ok(Self { server: listener.serve(Arc::clone(&master.service)), master })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// The workers as they last reported, and the counts of blocks.
    pub fn status(&self) -> Result<ClusterStatus> {
        self.master.service.status()
    }

    /// Lets another cluster take over the external store without delay. [`Master::stop`] includes this.
    pub async fn release_external_store(&self) {
        self.master.release_external_store().await;
    }

    /// Stops it, and waits until its port is free.
    pub async fn stop(self) {
        self.server.stop().await;
        self.master.stop().await;
    }
}
