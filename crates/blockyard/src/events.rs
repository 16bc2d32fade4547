//! What the master learns, as a stream.

use std::sync::Arc;
use std::vec;

use blockyard_core::{ErrorKind, Event, Result};
use blockyard_net::Endpoint;
use blockyard_net::messages::{self, NextEvents, Subscribe};
use futures_util::Stream;
use futures_util::future::BoxFuture;

use crate::BlockManager;
use crate::manager::Backend::{Connected, Embedded};

type Batch = BoxFuture<'static, Result<(Endpoint, Vec<messages::Event>)>>;

/// A subscription to the events of a whole cluster, in all apps. A slow subscriber holds nothing up:
/// it gets [`Event::Missed`].
pub struct Events {
    manager: BlockManager,
    received: vec::IntoIter<messages::Event>,
    /// It is kept here so that cancelling a call of `next` loses nothing. `None` after a break.
    next_batch: Option<Batch>,
}

fn next_batch(subscription: Endpoint) -> Option<Batch> {
    Some(Box::pin(async move {
        let batch = subscription.ask(&NextEvents {}).await?;
        Ok((subscription, batch.events))
    }))
}

impl BlockManager {
    /// Subscribes to the cluster's events from now on.
    pub async fn subscribe(&self) -> Result<Events> {
        let next_batch = next_batch(self.subscription().await?);
        Ok(Events { manager: self.clone(), received: Vec::new().into_iter(), next_batch })
    }

    async fn subscription(&self) -> Result<Endpoint> {
        match &self.backend {
            Embedded(host) => {
                Ok(Endpoint::local(Arc::clone(&host.worker)).open(&Subscribe {}).await?.1)
            }
            Connected(client) => {
                let held = client.call(&Subscribe {}).await?.held;
                held.map(Into::into)
                    .ok_or_else(|| ErrorKind::Invalid.because("the answer holds nothing"))
            }
        }
    }
}

impl Events {
    /// Waits for the next event. It fails while the master is out of reach, and may be called again.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.received.next() {
                return event.checked();
            }
            let Some(batch) = &mut self.next_batch else {
                self.next_batch = next_batch(self.manager.subscription().await?);
                return Ok(Event::Missed);
            };
            (self.next_batch, self.received) = match batch.await {
                Ok((subscription, events)) => (next_batch(subscription), events.into_iter()),
                Err(_) => (None, Vec::new().into_iter()),
            };
        }
    }

    /// The events as a stream that never ends.
    pub fn into_stream(self) -> impl Stream<Item = Result<Event>> + Send {
        futures_util::stream::unfold(self, |mut events| async {
            Some((events.next().await, events))
        })
    }
}
