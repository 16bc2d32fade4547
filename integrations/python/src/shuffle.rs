//! A shuffle, and its reader.

use blockyard::shuffle::ShuffleReader;
use blockyard::{Result, blocking};
use pyo3::prelude::*;
use tokio::sync::Mutex;

use crate::buffer::{Described, Parts, described};
use crate::calls::{Owned, settle, wait};
use crate::store::Options;

#[pyclass(frozen, module = "blockyard._native")]
pub struct Shuffle(Owned<(blockyard::Shuffle, blocking::BlockManager)>);

impl Shuffle {
    pub fn new(yard: blocking::BlockManager, shuffle: blockyard::Shuffle) -> Self {
        Self(Owned::new((shuffle, yard)))
    }

    fn taking(
        &self,
        maps: Option<Vec<u64>>,
    ) -> PyResult<(blockyard::Shuffle, &blocking::BlockManager)> {
        let (shuffle, yard) = self.0.get()?;
        Ok((maps.map_or_else(|| shuffle.clone(), |maps| shuffle.with_maps(maps)), yard))
    }
}

#[pymethods]
impl Shuffle {
    /// The counts of maps and of partitions, and what tells it from another shuffle with its id.
    #[getter]
    fn registration(&self) -> PyResult<(Option<u64>, u32, u64)> {
        self.0.get().map(|(it, _)| (it.maps(), it.partitions(), it.registration()))
    }

    fn write(
        &self,
        py: Python<'_>,
        map: u64,
        description: &[u8],
        partitions: Vec<Parts>,
        options: &Options,
    ) -> PyResult<(bool, Vec<u64>)> {
        let ((shuffle, yard), options) = (self.0.get()?, options.described(description)?);
        let committed = wait(py, yard, async {
            let values = partitions.iter().map(|parts| yard.as_async().join(&parts.slices()));
            let values = values.collect::<Result<Vec<_>>>()?;
            shuffle.write(map, values, options).await
        })?;
        Ok((committed.won, committed.sizes))
    }

    fn read(&self, py: Python<'_>, partition: u32, maps: Option<Vec<u64>>) -> PyResult<Pieces> {
        let (shuffle, yard) = self.taking(maps)?;
        let reader = wait(py, yard, shuffle.read(partition))?;
        Ok(Pieces(Owned::new((reader.into(), yard.clone()))))
    }

    fn missing_maps(&self, py: Python<'_>, maps: Option<Vec<u64>>) -> PyResult<Vec<u64>> {
        let (shuffle, yard) = self.taking(maps)?;
        wait(py, yard, shuffle.missing_maps())
    }
}

#[pyclass(frozen, module = "blockyard._native")]
pub struct Pieces(Owned<(Mutex<ShuffleReader>, blocking::BlockManager)>);

#[pymethods]
impl Pieces {
    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Described>> {
        let (reader, yard) = self.0.get()?;
        let piece = match reader.try_lock().ok().and_then(|mut reader| reader.next_at_hand()) {
            Some(piece) => Some(piece),
            None => wait(py, yard, async { reader.lock().await.next().await })?,
        };
        Ok(piece.map(|piece| described(py, piece.data)))
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        if let Some((reader, yard)) = self.0.own() {
            Python::attach(|py| {
                py.detach(|| settle(yard, async { reader.lock().await.settle().await }))
            });
        }
    }
}
