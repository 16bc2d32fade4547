//! Get-or-compute. The name's write lock is what makes one caller compute and the others wait.

use std::sync::Arc;

use blockyard_core::{
    BlockKey, Error, ErrorKind, PutOptions, Result, Scope, Source, TypeDescription,
};
use blockyard_store::Block;
use bytes::Bytes;

use crate::manager::Backend;
use crate::{BlockManager, Writer};

/// A block, and the address that identifies its store or connection.
type Computation = (usize, BlockKey);

tokio::task_local! {
    /// The blocks whose `compute` functions enclose the running code.
    static ENCLOSING: Vec<Computation>;
}

pub(crate) enum Lookup {
    Found(Block),
    Vacant(Box<Vacancy>),
}

/// The right to compute a block. If it is dropped, one of the waiting callers gets it.
pub(crate) struct Vacancy {
    writer: Writer,
    type_description: TypeDescription,
    /// This computation and those that enclose it.
    computations: Vec<Computation>,
}

impl BlockManager {
    /// The block, computed and stored first if there is none. Of all callers that ask at the same
    /// time, in any process, one computes; if that fails or is cancelled, the next one does.
    ///
    /// If there is no space for the result it is still returned, with
    /// [`Source::ComputedNotStored`]. If `compute` asks for the same name, that call is invalid.
    pub async fn get_or_compute<
        B: Into<Bytes>,
        E: From<Error>,
        F: Future<Output = Result<B, E>>,
    >(
        &self,
        name: impl AsRef<str>,
        options: impl Into<PutOptions>,
        compute: impl FnOnce() -> F,
    ) -> Result<Block, E> {
        if let Some(block) = self.get_cached(&name) {
            return Ok(block);
        }
        match Box::pin(self.look_up(name.as_ref(), options.into())).await? {
            Lookup::Found(block) => Ok(block),
            Lookup::Vacant(vacancy) => {
                let computation = async { compute().await };
                let bytes =
                    ENCLOSING.scope(vacancy.computations.clone(), computation).await?.into();
                Ok(Box::pin(vacancy.fill(bytes)).await?)
            }
        }
    }

    pub(crate) async fn look_up(&self, name: &str, options: PutOptions) -> Result<Lookup> {
        let backend = match &self.backend {
            Backend::Embedded(host) => Arc::as_ptr(host).addr(),
            Backend::Connected(client) => Arc::as_ptr(client).addr(),
        };
        let computation = (backend, self.owned_key(name)?);
        let mut computations = ENCLOSING.try_with(Vec::clone).unwrap_or_default();
        if computations.contains(&computation) {
            return Err(ErrorKind::Invalid.because(format!(
                "get_or_compute({name:?}) is reentrant: its compute function asks for the same name"
            )));
        }
        computations.push(computation);
        loop {
            if let Some(block) = self.scope(Scope::Anywhere).get(name).await? {
                return Ok(Lookup::Found(block));
            }
            let writer = self.writer(name, options.clone()).await?;
            if !writer.exists() {
                let type_description = options.type_description;
                let vacancy = Vacancy { writer, type_description, computations };
                return Ok(Lookup::Vacant(Box::new(vacancy)));
            }
        }
    }
}

impl Vacancy {
    /// Runs a blocking `compute` function, within which a call for the same block fails at once.
    pub(crate) fn run<T>(&self, compute: impl FnOnce() -> T) -> T {
        ENCLOSING.sync_scope(self.computations.clone(), compute)
    }

    pub(crate) async fn fill(self, bytes: Bytes) -> Result<Block> {
        let source = match self.writer.finish_with(bytes.clone()).await {
            Ok(_) => Source::Computed,
            Err(error) if error.kind() == ErrorKind::NoSpace => Source::ComputedNotStored,
            Err(error) => return Err(error),
        };
        Ok(Block::new(bytes, self.type_description, source))
    }
}
