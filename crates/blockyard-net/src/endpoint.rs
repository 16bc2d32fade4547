//! Calls to a service that may be in this process, and is then called without a socket or a task.

use std::sync::Arc;

use blockyard_core::{ErrorKind, Result};
use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::frame::{Method, decode};
use crate::session::Thing;
use crate::{Held, Link, Reply, Request, Service};

/// A service, or something that it holds. It takes calls that have no payload.
pub struct Endpoint(Place);

enum Place {
    Remote(Link),
    Held(Held),
    Local(Arc<dyn LocalService>, Option<Thing>),
}

trait LocalService: Send + Sync {
    fn call(self: Arc<Self>, request: Request) -> BoxFuture<'static, Result<Reply>>;
}

impl<S: Service> LocalService for S {
    fn call(self: Arc<Self>, request: Request) -> BoxFuture<'static, Result<Reply>> {
        Box::pin(Service::call(self, request))
    }
}

impl From<Link> for Endpoint {
    fn from(link: Link) -> Self {
        Self(Place::Remote(link))
    }
}

impl From<Held> for Endpoint {
    fn from(held: Held) -> Self {
        Self(Place::Held(held))
    }
}

impl Endpoint {
    /// A service in this process.
    pub fn local(service: Arc<impl Service>) -> Self {
        Self(Place::Local(service, None))
    }

    /// Whether its connection has ended.
    pub fn is_broken(&self) -> bool {
        match &self.0 {
            Place::Remote(link) => link.is_broken(),
            Place::Held(held) => held.link().is_broken(),
            Place::Local(..) => false,
        }
    }

    /// Makes a call.
    pub async fn ask<M: Method>(&self, request: &M) -> Result<M::Answer> {
        Ok(self.call(request).await?.0)
    }

    /// Makes a call that leaves something held, until the endpoint for that is dropped.
    pub async fn open<M: Method>(&self, request: &M) -> Result<(M::Answer, Self)> {
        let (answer, held) = self.call(request).await?;
        Ok((answer, held.ok_or_else(|| ErrorKind::Invalid.because("the answer holds nothing"))?))
    }

    async fn call<M: Method>(&self, request: &M) -> Result<(M::Answer, Option<Self>)> {
        let answer = match &self.0 {
            Place::Remote(link) => link.call(request, Bytes::new()).await?,
            Place::Held(held) => held.call(request, Bytes::new()).await?,
            Place::Local(service, thing) => {
                let reply =
                    Arc::clone(service).call(Request::local(request, thing.clone())).await?;
                let held = reply.held.map(|it| Self(Place::Local(Arc::clone(service), Some(it))));
                return Ok((decode(&reply.message)?, held));
            }
        };
        Ok((answer.message, answer.held.map(Self::from)))
    }
}
