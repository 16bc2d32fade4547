//! Gets of `shuffle_S_M_R` and `shuffle_S_M_FROM_TO`, which name parts of a map's output.

use std::ops::Range;

use blockyard_core::{BlockId, BlockKey, BlockKind, ByteRange, ErrorKind, Result, TypeDescription};
use blockyard_net::messages::{FetchRuns, RunWanted, ShuffleId};
use blockyard_worker::{Run, Wanted};

use crate::manager::Backend::{Connected, Embedded};
use crate::{BlockManager, Reader};

/// Some bytes of one generation of an output.
#[derive(Clone)]
pub(super) struct Extent {
    pub(super) output: BlockId,
    pub(super) generation: u64,
    pub(super) range: Range<u64>,
    pub(super) values: TypeDescription,
}

impl BlockManager {
    pub(super) async fn fetch_runs(&self, request: &FetchRuns) -> Result<Vec<Result<Run>>> {
        let runs = match &self.backend {
            Embedded(host) => host.worker.fetch_runs(request).await?,
            Connected(client) => client.fetch_runs(request).await?,
        };
        let answers = |(run, wanted): (&Result<Run>, &RunWanted)| {
            run.as_ref().map_or(true, |run| run.sizes.len() == request.pieces_in(wanted))
        };
        if runs.len() != request.runs.len() || !runs.iter().zip(&request.runs).all(answers) {
            return Err(
                ErrorKind::Corrupt.because("an answer has other pieces than were asked for")
            );
        }
        Ok(runs)
    }

    pub(super) async fn open_extent(&self, extent: Extent) -> Result<Option<Reader>> {
        let wanted = Wanted {
            range: ByteRange::new(extent.range),
            scope: self.scope,
            generation: Some(extent.generation),
            in_place: true,
            key: BlockKey { app: self.app.clone(), id: extent.output },
        };
        Ok(self
            .open_wanted(wanted)
            .await?
            .map(|reader| Reader(reader.0.described_as(extent.values))))
    }

    /// For a name that no block has.
    pub(crate) async fn resolve(&self, name: &str, range: ByteRange) -> Result<Option<Reader>> {
        let id = BlockId::new(name)?;
        let (shuffle, map, from, to) = match id.kind() {
            BlockKind::Shuffle { shuffle, map, reduce } => {
                (shuffle, map, reduce, reduce.saturating_add(1))
            }
            BlockKind::ShuffleRun { shuffle, map, from, to } if from <= to => {
                (shuffle, map, from, to)
            }
            _ => return Ok(None),
        };
        // Only the two ends are asked for, so a run can be of any length.
        let ends = [(from, to.min(from.saturating_add(1))), (to, to)];
        let runs = ends.map(|(from, to)| RunWanted { map, generation: None, from, to }).into();
        let request =
            FetchRuns { shuffle: ShuffleId::new(&self.app, shuffle), runs, ..Default::default() };
        let (first, last) = match &self.fetch_runs(&request).await?[..] {
            [Ok(first), Ok(last)] if first.generation == last.generation => {
                (first.clone(), last.start)
            }
            [Err(error), _] | [_, Err(error)] if error.kind() != ErrorKind::NotFound => {
                return Err(error.clone().context(format_args!("{id:?}")));
            }
            // It was absent, if only between two generations.
            _ => return Ok(None),
        };
        let Run { generation, start, values, .. } = first;
        let within = range.within(last.saturating_sub(start))?;
        let (output, range) =
            (BlockId::map_output(shuffle, map), start + within.start..start + within.end);
        self.open_extent(Extent { output, generation, range, values }).await
    }
}
