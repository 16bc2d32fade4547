//! Asking who holds a shuffle's outputs. An answer is kept, and each reader asks only whether its epoch
//! still stands.

use std::sync::Arc;

use blockyard_core::Result;
use blockyard_net::messages::{LocateMaps, MapOutput, RankedWorker};
use quick_cache::sync::Cache;

use super::Shuffle;

/// How many shuffles a manager remembers the holders of.
const CACHED_SHUFFLES: usize = 64;

/// The last answer for each registration, by its number.
pub(crate) struct LocationCache(Cache<u64, Arc<Outputs>>);

impl Default for LocationCache {
    fn default() -> Self {
        Self(Cache::new(CACHED_SHUFFLES))
    }
}

pub(super) struct Outputs {
    pub(super) epoch: u64,
    /// Sorted by map.
    outputs: Vec<MapOutput>,
}

impl Outputs {
    pub(super) fn get(&self, map: u64) -> Option<&MapOutput> {
        self.outputs.binary_search_by_key(&map, |it| it.map).ok().map(|at| &self.outputs[at])
    }
}

/// What comes with each answer.
pub(super) struct Outlook {
    pub(super) workers: Vec<RankedWorker>,
    /// Whether a map may have an output that is not listed.
    pub(super) partial: bool,
}

impl Shuffle {
    pub(super) async fn locate(&self) -> Result<(Arc<Outputs>, Outlook)> {
        let (LocationCache(cache), registration) =
            (&*self.yard.locations, self.registration.number);
        let cached = cache.get(&registration);
        let epoch = cached.as_ref().map_or(0, |outputs| outputs.epoch);
        let request = LocateMaps { shuffle: self.id().clone(), registration, epoch };
        let mut located = self.yard.ask(request).await?;
        let outputs = cached.filter(|_| located.epoch == epoch).unwrap_or_else(|| {
            located.outputs.sort_unstable_by_key(|output| output.map);
            let outputs = Arc::new(Outputs { epoch: located.epoch, outputs: located.outputs });
            cache.insert(registration, Arc::clone(&outputs));
            outputs
        });
        Ok((outputs, Outlook { workers: located.workers, partial: located.partial }))
    }
}
