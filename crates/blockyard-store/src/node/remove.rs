//! Removing blocks.

use blockyard_core::{CopyStatus, Placement, Result, Selector};

use super::Node;
use crate::Key;
use crate::disk::Record;

impl Node {
    /// Removes the selected blocks from both tiers, and says how many there were. When it returns,
    /// they will not come back after any kind of stop. It does not wait for readers or for puts.
    pub async fn remove(&self, selector: &Selector) -> Result<u64> {
        self.remove_if(selector, |_| true).await
    }

    /// As [`Node::remove`], for those of the selected blocks that meet `condition`.
    pub async fn remove_if(
        &self,
        selector: &Selector,
        condition: impl Fn(&CopyStatus) -> bool,
    ) -> Result<u64> {
        let removed = self.take_if(selector, &condition).await?;
        let chosen = |record: &Record| {
            selector.matches(&record.info.key) && condition(&record.status(Placement::Disk))
        };
        match self.disk.settle(selector).await {
            Err(error) if self.disk.has_unburied(chosen) => Err(error),
            _ => Ok(removed),
        }
    }

    /// Removes, with one sync, the selected blocks that are not private and whose generations are
    /// below the one beside their selector. It says whether all removals so far are stored. If a directory
    /// fails, they are not, and its blocks are gone only until the node is opened again.
    pub async fn remove_shared(&self, removals: &[(Selector, u64)]) -> Result<bool> {
        for (selector, below) in removals {
            self.take_if(selector, |copy| !copy.private && copy.generation < *below).await?;
        }
        Ok(self.disk.settle(&Selector::Everything).await.is_ok())
    }

    pub(super) async fn take_if(
        &self,
        selector: &Selector,
        condition: impl Fn(&CopyStatus) -> bool,
    ) -> Result<u64> {
        self.check_open()?;
        // Memory first, so that a block that is moving to disk is seen in one or the other.
        let mut keys = self.memory.blocks.keys(selector);
        keys.extend(self.disk.records.keys(selector));
        let mut removed = 0;
        for owned_key in &keys {
            let key = Key::from(owned_key);
            let _moving = self.moves.lock(key).await;
            let mut expired = false;
            let mut chosen = |status: CopyStatus| {
                expired = self.clock.has_passed(status.expiry);
                condition(&status)
            };
            let on_disk = self.disk.take_if(key, |record| chosen(record.status(Placement::Disk)));
            // A replica in both tiers has one fate, although only the record can know its digest.
            let in_memory = self.memory.take_if(key, |block| {
                on_disk || !self.disk.records.contains(key) && chosen(block.get_status())
            });
            let taken = on_disk || in_memory.is_some();
            if taken && expired {
                self.count_expired(owned_key);
            }
            removed += u64::from(taken && !expired);
        }
        Ok(removed)
    }
}
