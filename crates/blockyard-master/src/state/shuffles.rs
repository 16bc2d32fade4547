//! The map output tracker. Only registrations are stored: an output is a block like any other, so its
//! holders are in the directory.

use std::collections::BTreeMap;

use blockyard_core::{App, BlockKey, BlockKind, Family, Result, Selector};
use blockyard_net::messages::{
    JournalEntry, LocateMaps, MapLocations, MapOutput, OpenShuffle, RegisteredShuffle, ShuffleId,
};

use super::State;

#[derive(Default)]
pub(super) struct Shuffles {
    registered: BTreeMap<(App, u32), Tracked>,
}

struct Tracked {
    registration: RegisteredShuffle,
    /// The epoch of the last answer, with that of the peers then. `None` if an output has changed since.
    answered: Option<(u64, u64)>,
}

fn key_of(shuffle: &ShuffleId) -> Result<(App, u32)> {
    Ok((App::new(&shuffle.app)?, shuffle.number))
}

fn entry(registration: &RegisteredShuffle) -> JournalEntry {
    JournalEntry { shuffle: Some(Box::new(registration.clone())), ..JournalEntry::default() }
}

impl Shuffles {
    pub(super) fn len(&self) -> usize {
        self.registered.len()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = JournalEntry> {
        self.registered.values().map(|tracked| entry(&tracked.registration))
    }

    pub(super) fn has_any(&self, app: &App) -> bool {
        self.registered.range((app.clone(), 0)..=(app.clone(), u32::MAX)).next().is_some()
    }

    pub(super) fn maps_of(&self, app: &App, shuffle: u32) -> Option<u64> {
        self.registered.get(&(app.clone(), shuffle))?.registration.shape.maps
    }

    pub(super) fn insert(&mut self, registration: RegisteredShuffle) -> Result<()> {
        let key = key_of(&registration.shuffle)?;
        self.registered.insert(key, Tracked { registration, answered: None });
        Ok(())
    }

    /// Forgets the shuffles that a removal takes whole.
    pub(super) fn remove(&mut self, selector: &Selector) {
        match selector {
            Selector::Family(app, Family::Shuffle(it)) => {
                self.registered.remove(&(app.clone(), *it));
            }
            Selector::App(app) => self.registered.retain(|(its_app, _), _| its_app != app),
            Selector::Everything => self.registered.clear(),
            Selector::Block(_) | Selector::Family(..) => {}
        }
    }

    /// The copies of a block may have changed.
    pub(super) fn note_change(&mut self, key: &BlockKey) {
        if !self.registered.is_empty()
            && let BlockKind::ShuffleData { shuffle, .. } = key.id.kind()
            && let Some(tracked) = self.registered.get_mut(&(key.app.clone(), shuffle))
        {
            tracked.answered = None;
        }
    }
}

impl State {
    /// Finds or makes a registration. The answer must not leave before the journal is stored.
    pub fn open_shuffle(&mut self, request: &OpenShuffle) -> Result<RegisteredShuffle> {
        let known = self.shuffles.registered.get(&key_of(&request.shuffle)?);
        let known = known.map(|tracked| tracked.registration.clone());
        let registration = request.answer(known.as_ref(), || self.next_number())?;
        if known.is_none() {
            self.record(entry(&registration));
            self.shuffles.insert(registration.clone())?;
        }
        Ok(registration)
    }

    /// Who holds each output of a shuffle, unless the asker knows that already.
    pub fn locate_maps(&mut self, request: &LocateMaps) -> Result<MapLocations> {
        let (key, fresh) = (key_of(&request.shuffle)?, self.next_number());
        let tracked = self.shuffles.registered.get_mut(&key);
        let tracked = tracked.filter(|it| it.registration.number == request.registration);
        let answered = &mut tracked.ok_or_else(|| request.shuffle.unknown())?.answered;
        answered.take_if(|(_, of_peers)| *of_peers != self.epoch);
        let (epoch, _) = *answered.get_or_insert((fresh, self.epoch));
        let outputs = if epoch == request.epoch { Vec::new() } else { self.outputs_of(key) };
        Ok(MapLocations { epoch, outputs, partial: !self.ready, workers: Vec::new() })
    }

    fn outputs_of(&self, (app, shuffle): (App, u32)) -> Vec<MapOutput> {
        let prefix = Family::Shuffle(shuffle).prefix();
        let outputs = self.directory.list(&app, &prefix, "").filter_map(|(id, entry)| {
            let BlockKind::ShuffleData { map, .. } = id.kind() else { return None };
            let reachable = || self.roster.holders(entry).filter(|(_, it)| !it.peer.lost);
            let intact = reachable().filter(|(copy, _)| !copy.damaged());
            self.is_visible(&app, id, entry).then(|| MapOutput {
                map,
                generation: entry.generation,
                holders: intact.map(|(_, member)| member.peer.id).collect(),
                lost: reachable().next().is_none() && !entry.is_external(),
            })
        });
        outputs.collect()
    }
}
