//! The copies of each block, in as little memory as is reasonable. Names are sorted, so a page of a
//! listing and the removal of an RDD cost what they contain.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use blockyard_core::{
    App, BlockId, BlockKey, Durability, Family, Placement, Selector, StorageLevel, Timestamp,
};

#[derive(Default)]
pub(crate) struct Directory {
    apps: BTreeMap<App, Blocks>,
}

#[derive(Default)]
struct Blocks {
    entries: BTreeMap<BlockId, Entry>,
    /// The sum of their sizes.
    size: u64,
}

pub(crate) struct Entry {
    pub(crate) generation: u64,
    pub(crate) size: u64,
    pub(crate) stored_size: u64,
    /// The latest of any copy. One that expires earlier is then repaired.
    pub(crate) expiry: Timestamp,
    /// The content digest, or 0 if it is unknown.
    digest: u64,
    copies: Copies,
}

enum Copies {
    Few(u8, [Copy; 3]),
    #[allow(clippy::box_collection, reason = "a thin pointer keeps every entry small")]
    Many(Box<Vec<Copy>>),
}

/// The state of one worker's copy. From the top: its registration's slot in the roster (16 bits),
/// whether it expires before the block does, the level's flags (6) and copy count (6), and whether it is damaged, on disk and in memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Copy(u32);

impl Copy {
    pub(crate) const MAX_SLOTS: usize = 1 << 16;
    const SHORT_LIVED: u32 = 1 << 15;

    /// The slot of the external store.
    pub(crate) const EXTERNAL: usize = 0;

    /// Without a placement it stands for a copy that was evicted, which is not to be repaired, or for
    /// an object whose upload may or may not have completed.
    pub(crate) fn new(
        slot: usize,
        level: StorageLevel,
        place: Option<Placement>,
        damaged: bool,
    ) -> Self {
        let tiers = place
            .map_or(0, |it| u32::from(it != Placement::Memory) << 1 | u32::from(it.in_memory()));
        let level = u32::from(level.flags()) << 6 | u32::from(level.copies());
        Self((slot as u32) << 16 | level << 3 | u32::from(damaged) << 2 | tiers)
    }

    /// Creates the marker of a replica that its worker should have and does not report.
    pub(crate) fn new_missing(slot: usize, level: StorageLevel) -> Self {
        Self::new(slot, level, None, true)
    }

    pub(crate) fn is_missing(self) -> bool {
        self.damaged() && self.placement().is_none()
    }

    /// Returns whether the journal lists the replica: it is stored or missing, and survives a restart.
    pub(crate) fn is_persistent(self) -> bool {
        match self.placement() {
            Some(_) => self.level().durability() > Durability::Disposable,
            None => self.damaged(),
        }
    }

    pub(crate) fn slot(self) -> usize {
        (self.0 >> 16) as usize
    }

    pub(crate) fn is_short_lived(self) -> bool {
        self.0 & Self::SHORT_LIVED != 0
    }

    pub(crate) fn short_lived(self, is: bool) -> Self {
        Self(self.0 | if is { Self::SHORT_LIVED } else { 0 })
    }

    pub(crate) fn level(self) -> StorageLevel {
        StorageLevel::from_flags(self.0 >> 9 & 0x3f, self.0 >> 3 & 0x3f).expect("it was a level")
    }

    pub(crate) fn damaged(self) -> bool {
        self.0 & 4 != 0
    }

    pub(crate) fn placement(self) -> Option<Placement> {
        let places = [Placement::Memory, Placement::Disk, Placement::MemoryAndDisk];
        (self.0 as usize & 3).checked_sub(1).map(|tiers| places[tiers])
    }
}

impl Entry {
    pub(crate) fn new(generation: u64, size: u64) -> Self {
        let (expiry, copies) = (Timestamp::default(), Copies::Few(0, Default::default()));
        Self { generation, size, stored_size: size, expiry, digest: 0, copies }
    }

    pub(crate) fn get_digest(&self) -> Option<u64> {
        Some(self.digest).filter(|&digest| digest != 0)
    }

    /// Sets the content digest, if `digest` has one.
    pub(crate) fn set_digest(&mut self, digest: Option<u64>) {
        self.digest = digest.unwrap_or(self.digest);
    }

    pub(crate) fn is_persistent(&self) -> bool {
        self.copies().iter().any(|replica| replica.is_persistent())
    }

    pub(crate) fn list_missing(&self) -> impl Iterator<Item = Copy> {
        self.copies().iter().copied().filter(|replica| replica.is_missing())
    }

    pub(crate) fn copies(&self) -> &[Copy] {
        match &self.copies {
            Copies::Few(len, copies) => &copies[..usize::from(*len)],
            Copies::Many(copies) => copies,
        }
    }

    /// The copies that were not evicted.
    pub(crate) fn present(&self) -> impl Iterator<Item = Copy> {
        self.copies().iter().copied().filter(|copy| copy.placement().is_some())
    }

    pub(crate) fn is_external(&self) -> bool {
        self.present().any(|copy| copy.slot() == Copy::EXTERNAL)
    }

    /// Whether a removal has an object to delete.
    pub(crate) fn may_be_external(&self) -> bool {
        self.copies().iter().any(|copy| copy.slot() == Copy::EXTERNAL)
    }

    /// The strongest level of any copy.
    pub(crate) fn level(&self) -> StorageLevel {
        let levels = self.copies().iter().map(|copy| copy.level());
        levels.reduce(StorageLevel::merge).expect("an entry has a copy")
    }

    pub(crate) fn push(&mut self, copy: Copy) {
        match &mut self.copies {
            Copies::Few(len @ ..3, copies) => {
                copies[usize::from(*len)] = copy;
                *len += 1;
            }
            Copies::Few(_, few) => {
                self.copies = Copies::Many(Box::new([&few[..], &[copy]].concat()))
            }
            Copies::Many(copies) => copies.push(copy),
        }
    }

    /// Raises the expiry, which leaves the copies so far with an earlier one.
    pub(crate) fn live_until(&mut self, expiry: Timestamp) {
        if self.expiry < expiry {
            self.expiry = expiry;
            let copies = match &mut self.copies {
                Copies::Few(len, copies) => &mut copies[..usize::from(*len)],
                Copies::Many(copies) => copies,
            };
            copies.iter_mut().for_each(|copy| *copy = copy.short_lived(true));
        }
    }

    /// Takes out the first copy that `chosen` agrees to.
    pub(crate) fn take(&mut self, chosen: impl FnMut(&Copy) -> bool) -> Option<Copy> {
        let position = self.copies().iter().position(chosen)?;
        Some(match &mut self.copies {
            Copies::Few(len, copies) => {
                copies[position..].rotate_left(1);
                *len -= 1;
                copies[2]
            }
            Copies::Many(copies) => copies.remove(position),
        })
    }
}

impl Directory {
    pub(crate) fn len(&self) -> usize {
        self.apps.values().map(|blocks| blocks.entries.len()).sum()
    }

    pub(crate) fn size_of(&self, app: &App) -> u64 {
        self.apps.get(app).map_or(0, |blocks| blocks.size)
    }

    pub(crate) fn get(&self, key: &BlockKey) -> Option<&Entry> {
        self.apps.get(&key.app)?.entries.get(&key.id)
    }

    pub(crate) fn get_mut(&mut self, key: &BlockKey) -> Option<&mut Entry> {
        self.apps.get_mut(&key.app)?.entries.get_mut(&key.id)
    }

    pub(crate) fn get_or_insert(&mut self, key: &BlockKey, new: Entry) -> &mut Entry {
        let Blocks { entries, size } = self.apps.entry(key.app.clone()).or_default();
        entries.entry(key.id.clone()).or_insert_with(|| {
            *size = size.wrapping_add(new.size);
            new
        })
    }

    pub(crate) fn remove(&mut self, key: &BlockKey) -> Option<Entry> {
        let blocks = self.apps.get_mut(&key.app)?;
        let entry = blocks.entries.remove(&key.id)?;
        blocks.size = blocks.size.wrapping_sub(entry.size);
        if blocks.entries.is_empty() {
            self.apps.remove(&key.app);
        }
        Some(entry)
    }

    /// An app's blocks that start with `prefix` and come after `after`.
    pub(crate) fn list<'a>(
        &'a self,
        app: &App,
        prefix: &'a str,
        after: &'a str,
    ) -> impl Iterator<Item = (&'a BlockId, &'a Entry)> + use<'a> {
        let start = if after < prefix { Included(prefix) } else { Excluded(after) };
        let blocks =
            self.apps.get(app).map(|blocks| blocks.entries.range::<str, _>((start, Unbounded)));
        blocks.into_iter().flatten().take_while(move |(id, _)| id.as_str().starts_with(prefix))
    }

    /// The blocks of all apps that come after `after`.
    pub(crate) fn all_after<'a>(
        &'a self,
        after: Option<&'a BlockKey>,
    ) -> impl Iterator<Item = (&'a App, &'a BlockId, &'a Entry)> {
        self.all_from(after.map(|key| (&key.app, key.id.as_str())))
    }

    /// The blocks of all apps that come after a name of an app, which may be empty.
    pub(crate) fn all_from<'a>(
        &'a self,
        start: Option<(&'a App, &'a str)>,
    ) -> impl Iterator<Item = (&'a App, &'a BlockId, &'a Entry)> {
        let first_app = start.map_or(Unbounded, |(app, _)| Included(app));
        self.apps.range::<App, _>((first_app, Unbounded)).flat_map(move |(app, blocks)| {
            let after = start.filter(|(first, _)| *first == app).map_or("", |(_, name)| name);
            let rest = blocks.entries.range::<str, _>((Excluded(after), Unbounded));
            rest.map(move |(id, entry)| (app, id, entry))
        })
    }

    pub(crate) fn select(&self, selector: &Selector) -> Vec<BlockKey> {
        let key = |app: &App, id: &BlockId| BlockKey { app: app.clone(), id: id.clone() };
        let starting = |app, prefix: &str| {
            Vec::from_iter(self.list(app, prefix, "").map(|(id, _)| key(app, id)))
        };
        let mut keys = match selector {
            Selector::Block(key) => vec![key.clone()],
            Selector::Family(app, family @ Family::Broadcast(it)) => {
                [starting(app, &family.prefix()), vec![key(app, &BlockId::broadcast(*it))]].concat()
            }
            Selector::Family(app, family) => starting(app, &family.prefix()),
            Selector::App(app) => starting(app, ""),
            Selector::Everything => self.all_after(None).map(|(app, id, _)| key(app, id)).collect(),
        };
        keys.retain(|key| selector.matches(key));
        keys
    }
}
