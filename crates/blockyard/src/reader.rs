//! Reading a block piece by piece.

use blockyard_core::{Result, Source, TypeDescription};
use blockyard_store::Block;
use bytes::Bytes;
use futures_util::Stream;

/// An open block, or a range of one. Removing the block does not disturb it, and every piece is
/// verified before it is handed over.
pub struct Reader(pub(crate) blockyard_worker::Reader);

impl Reader {
    /// How many bytes are still to come.
    pub fn remaining(&self) -> u64 {
        self.0.remaining()
    }

    /// Where the bytes come from.
    pub fn source(&self) -> Source {
        self.0.source()
    }

    /// What the put said the bytes are.
    pub fn type_description(&self) -> &TypeDescription {
        self.0.type_description()
    }

    /// The next piece, of at most 1 MiB, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.0.next().await
    }

    /// All the bytes that are still to come.
    pub async fn rest(self) -> Result<Block> {
        self.0.rest().await
    }

    /// The pieces as a stream, which ends after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes>> + Send {
        futures_util::stream::try_unfold(self, |mut reader| async {
            Ok(reader.next().await?.map(|piece| (piece, reader)))
        })
    }
}
