//! Answering an operator. Whatever has to look at every block does so in slices, so that other calls are
//! answered in between.

use std::task::Poll;

use blockyard_core::{
    App, BlockId, BlockKey, BlockKind, Family, Footprint, GroupStatus, Incident, IncidentKind,
    Result, Selector,
};
use blockyard_net::messages::{
    GroupPart, Incidents, Key, Match, Matches, Recall, Search, Tallied, Tally,
};

use super::State;
use crate::directory::Entry;

const SLICE: usize = 20_000;
const MAX_MATCHES: u64 = 4096;

fn cursor(app: &App, id: &BlockId) -> Option<Key> {
    Some(Key { app: app.to_string(), name: id.to_string() })
}

impl State {
    pub(super) fn note(
        &mut self,
        kind: IncidentKind,
        worker: &str,
        blocks: Option<Selector>,
        reason: String,
    ) {
        let (time, worker) = (self.cluster_time, worker.to_owned());
        self.history.note(Incident { time, kind, worker, blocks, reason });
    }

    /// The master's own incidents.
    pub fn incidents(&self, request: &Recall) -> Result<Incidents> {
        Ok(self.history.latest(&request.checked()?).into())
    }

    /// The matches in the next slice.
    pub fn search(&self, Search { app, text, after, limit }: &Search) -> Poll<Result<Matches>> {
        if !self.ready {
            return Poll::Pending;
        }
        let only = app.as_deref().map(App::new).transpose()?;
        let after = after.as_ref().map(Key::checked).transpose()?;
        let start = match &after {
            Some(BlockKey { app, id }) => Some((app, id.as_str())),
            None => only.as_ref().map(|app| (app, "")),
        };
        let slice = self.directory.all_from(start);
        let slice = slice.take_while(|(app, ..)| only.as_ref().is_none_or(|only| only == *app));
        let mut matches = Matches::default();
        for (seen, (app, id, entry)) in (1..).zip(slice) {
            if id.as_str().contains(text.as_str())
                && let Some(block) = self.status_of(app, id, entry, false)
            {
                matches.blocks.push(Match { app: app.to_string(), block });
            }
            if seen == SLICE || matches.blocks.len() as u64 >= MAX_MATCHES.min(*limit) {
                matches.after = cursor(app, id);
                break;
            }
        }
        Poll::Ready(Ok(matches))
    }

    /// What the groups in the next slice take.
    pub fn tally(&self, Tally { after }: &Tally) -> Poll<Result<Tallied>> {
        if !self.ready {
            return Poll::Pending;
        }
        let after = after.as_ref().map(Key::checked).transpose()?;
        let (mut parts, mut next) = (Vec::<(&App, GroupStatus)>::new(), None);
        for (seen, (app, id, entry)) in (1..=SLICE).zip(self.directory.all_after(after.as_ref())) {
            next = if seen == SLICE { cursor(app, id) } else { None };
            let Some(block) = self.is_visible(app, id, entry).then(|| self.as_group(id, entry))
            else {
                continue;
            };
            match parts.last_mut() {
                Some((its_app, part)) if part.family == block.family && *its_app == app => {
                    part.absorb(block)
                }
                _ => parts.push((app, block)),
            }
        }
        if next.is_none() {
            let nothing = GroupStatus {
                family: None,
                level: None,
                whole: 0,
                footprint: Footprint::default(),
            };
            let with_quotas = self.stored_quotas.0.keys().chain(self.quotas.apps.keys());
            parts.extend(with_quotas.map(|app| (app, nothing.clone())));
        }
        let encode = |(app, mut part): (&App, GroupStatus)| {
            if let Some(Family::Shuffle(shuffle)) = part.family {
                part.whole = part.whole.max(self.shuffles.maps_of(app, shuffle).unwrap_or(0));
            }
            GroupPart::new(app, self.limit_of(app), &part)
        };
        Poll::Ready(Ok(Tallied { parts: parts.into_iter().map(encode).collect(), after: next }))
    }

    fn as_group(&self, id: &BlockId, entry: &Entry) -> GroupStatus {
        let (mut in_memory, mut on_disk, external) = (0, 0, u64::from(entry.is_external()));
        for (copy, _) in self.roster.holders(entry).filter(|(_, member)| !member.peer.lost) {
            in_memory += u64::from(copy.placement().is_some_and(|it| it.in_memory()));
            on_disk += u64::from(copy.placement().is_some_and(|it| it.on_disk()));
        }
        let footprint = Footprint {
            blocks: 1,
            in_memory: in_memory.min(1),
            on_disk: u64::from(in_memory == 0 && on_disk > 0),
            external: if in_memory + on_disk == 0 { external } else { 0 },
            size: entry.size,
            memory_bytes: in_memory * entry.stored_size,
            disk_bytes: on_disk * entry.stored_size,
            external_bytes: external * entry.stored_size,
        };
        let (family, whole) = match id.kind() {
            BlockKind::Rdd { rdd, partition } => (Some(Family::Rdd(rdd)), u64::from(partition) + 1),
            BlockKind::Plain => (None, 1),
            _ => (id.family(), 1),
        };
        GroupStatus { family, level: Some(entry.level()), whole, footprint }
    }
}
