//! Writing a map's output. Its name is taken only for the commit, so a slow attempt holds up no other.

use blockyard_core::{
    BlockId, Codec, Error, ErrorKind, MapLayout, PIECE_LEN, PutOptions, Result, Selector,
};
use blockyard_net::messages::Remove;
use blockyard_store::WorkingMemory;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use super::Shuffle;
use super::spill::Spills;
use crate::records::{Framer, Squeezer};

/// What a writer may gather before it asks an embedded manager to lend it more.
const FIRST_ALLOWANCE: usize = PIECE_LEN;
/// How often a commit replaces an unreadable output, and finds another in its place.
const MAX_REPLACEMENTS: usize = 4;

/// How an attempt at a map has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    /// Whether this attempt is the map's output. If not, an earlier one is, and this one left nothing.
    pub won: bool,
    /// The size of each partition in the map's output.
    pub sizes: Vec<u64>,
}

/// One attempt at a map. Nobody sees it before [`MapWriter::commit`], and dropping it leaves nothing.
/// After a write has failed or was cancelled, the commit can only fail.
pub struct MapWriter {
    shuffle: Shuffle,
    map: u64,
    options: PutOptions,
    partitions: Vec<Framer>,
    /// For records.
    squeezer: Option<Squeezer>,
    /// The memory that the partitions take, and may take.
    gathered: usize,
    allowance: usize,
    loan: Option<WorkingMemory>,
    spills: Option<Spills>,
    /// Set during a wait, so that it stays set if that fails or is cancelled.
    broken: bool,
}

impl MapWriter {
    /// With a codec it takes records.
    pub(super) fn new(
        shuffle: &Shuffle,
        map: u64,
        options: PutOptions,
        codec: Option<Codec>,
    ) -> Result<Self> {
        check(shuffle, map, &options)?;
        Ok(Self {
            shuffle: shuffle.clone(),
            map,
            options,
            partitions: (0..shuffle.partitions()).map(|_| Framer::default()).collect(),
            squeezer: codec.map(Squeezer::new).transpose()?,
            gathered: 0,
            allowance: FIRST_ALLOWANCE.min(shuffle.write_buffer),
            loan: shuffle.yard.working_memory().ok(),
            spills: None,
            broken: false,
        })
    }

    /// Appends a copy of `bytes` to a partition.
    pub async fn write(&mut self, partition: u32, mut bytes: &[u8]) -> Result<()> {
        while self.write_some(partition, &mut bytes)? {
            Box::pin(self.make_room()).await?;
        }
        Ok(())
    }

    /// Takes from `bytes` until they end, or until it says that room has to be made.
    pub(crate) fn write_some(&mut self, partition: u32, bytes: &mut &[u8]) -> Result<bool> {
        loop {
            let some = bytes.split_off(..bytes.len().min(PIECE_LEN)).unwrap_or_default();
            let full = self.gather(partition, |to| {
                to.bytes.extend_from_slice(some);
                Ok(())
            })?;
            if full || bytes.is_empty() {
                return Ok(full);
            }
        }
    }

    /// Lets `add` append to a partition, and says whether room has to be made now.
    #[inline]
    pub(super) fn gather(
        &mut self,
        partition: u32,
        add: impl FnOnce(&mut Framer) -> Result<()>,
    ) -> Result<bool> {
        let Some(to) = self.partitions.get_mut(partition as usize).filter(|_| !self.broken) else {
            let checked = self.shuffle.layout.check(&(partition..partition.saturating_add(1)));
            return Err(checked.err().unwrap_or_else(Error::broken_writer));
        };
        let before = to.bytes.capacity();
        let added = add(to);
        self.gathered += to.bytes.capacity() - before;
        added.map(|()| self.gathered > self.allowance)
    }

    pub(crate) async fn make_room(&mut self) -> Result<()> {
        self.broken = true;
        let more = self.gathered.min(self.shuffle.write_buffer - self.allowance);
        self.allowance += match &mut self.loan {
            Some(loan) => loan.grow(more as u64).await? as usize,
            None => more,
        };
        if self.gathered > self.allowance {
            self.spill().await?;
        }
        self.broken = false;
        Ok(())
    }

    async fn spill(&mut self) -> Result<()> {
        let mut spills = match self.spills.take() {
            Some(spills) => spills,
            None => Spills::new(&self.shuffle.yard).await?,
        };
        spills.start_run();
        for partition in 0..self.shuffle.partitions() {
            let bytes = self.take(partition);
            if !bytes.is_empty() {
                spills.write(partition, bytes).await?;
            }
        }
        (self.spills, self.gathered) = (Some(spills), 0);
        Ok(())
    }

    fn take(&mut self, partition: u32) -> Bytes {
        let mut gathered = std::mem::take(&mut self.partitions[partition as usize]);
        gathered.end_frame();
        match &mut self.squeezer {
            Some(squeezer) => squeezer.squeeze(&gathered.bytes).into(),
            None => gathered.bytes.into(),
        }
    }

    /// Stores the output, unless another attempt at the map has done so first.
    pub async fn commit(mut self) -> Result<Committed> {
        if self.broken {
            return Err(Error::broken_writer());
        }
        let rest = Vec::from_iter((0..self.shuffle.partitions()).map(|it| self.take(it)));
        let mut sizes = Vec::from_iter(rest.iter().map(|part| part.len() as u64));
        let Self { shuffle, map, options, .. } = self;
        let Some(spills) = self.spills else {
            return commit(&shuffle, map, options, sizes, stream::iter(rest).map(Ok)).await;
        };
        spills.count(&mut sizes);
        commit(&shuffle, map, options, sizes, spills.merge(rest, self.allowance / 2).await?).await
    }

    /// Sends what has been spilled, so that the worker is free to hear that the writer is gone.
    pub(crate) async fn settle(&mut self) {
        if let Some(spills) = &mut self.spills {
            spills.scratch.destination.settle().await;
        }
    }
}

fn check(shuffle: &Shuffle, map: u64, options: &PutOptions) -> Result<()> {
    if options.private {
        return Err(ErrorKind::Invalid.because("a map's output cannot be private"));
    }
    options.least_copies().and(shuffle.check_map(map))
}

pub(super) async fn commit(
    shuffle: &Shuffle,
    map: u64,
    options: PutOptions,
    sizes: Vec<u64>,
    bytes: impl Stream<Item = Result<Bytes>>,
) -> Result<Committed> {
    check(shuffle, map, &options)?;
    let (name, layout) = (BlockId::map_output(shuffle.number(), map), shuffle.layout);
    let (count, given) = (layout.partitions(), sizes.len());
    if given != count as usize {
        let why = format!("{} has {count} partitions, and map {map} gave {given}", shuffle.id());
        return Err(ErrorKind::Invalid.because(why));
    }
    let len = sizes.iter().try_fold(layout.index_len(), |len, size| len.checked_add(*size));
    let mut options = PutOptions {
        len: Some(
            len.ok_or_else(|| ErrorKind::Invalid.because("the sizes add up to more than 64 bits"))?,
        ),
        type_description: layout.describe(&options.type_description)?,
        ..options
    };
    for _ in 0..MAX_REPLACEMENTS {
        // A node by itself refuses another description at once.
        let writer = match shuffle.yard.writer(&name, options.clone()).await {
            Err(error) if error.kind() == ErrorKind::Conflict => None,
            writer => Some(writer?).filter(|writer| !writer.exists()),
        };
        // With the name taken, a later removal of the shuffle ends this put too.
        shuffle.check_registered().await?;
        if let Some(mut writer) = writer {
            writer.write(MapLayout::index(&sizes)).await?;
            writer.write_all(bytes).await?;
            return writer.finish().await.map(|_| Committed { won: true, sizes });
        }
        let Some(earlier) = shuffle.yard.stat(&name).await? else { continue };
        // Readers have called an unreadable output missing, and this attempt is the engine's response.
        match read_through(shuffle, &name).await {
            Ok(Some(sizes)) => return Ok(Committed { won: false, sizes }),
            Ok(None) => {}
            // Its holders may return, so it must outlast this attempt if that fails.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                options.replaced_generation = Some(earlier.generation);
            }
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                let selector = (&Selector::Block(shuffle.yard.owned_key(name.as_str())?)).into();
                // Only that generation, because another attempt may be doing the same.
                let generation = Some(earlier.generation);
                shuffle.yard.ask(Remove { selector, generation, call: None }).await?;
            }
            Err(error) => return Err(error),
        }
    }
    Err(ErrorKind::Unavailable
        .because(format!("{name:?} is unreadable each time that it is replaced")))
}

/// Verifies the output that has the name, and returns its partition sizes.
async fn read_through(shuffle: &Shuffle, name: &BlockId) -> Result<Option<Vec<u64>>> {
    let Some(mut reader) = shuffle.yard.reader(name, ..).await? else { return Ok(None) };
    let (layout, size, mut index) =
        (MapLayout::of(reader.type_description())?.0, reader.remaining(), Vec::new());
    while let Some(piece) = reader.next().await? {
        index.extend_from_slice(
            &piece[..piece.len().min(layout.index_len() as usize - index.len())],
        );
    }
    let (range, sizes) = layout.locate(&index)?;
    let sound =
        layout == shuffle.layout && range == (layout.index_len()..size) && size >= range.start;
    sound.then_some(Some(sizes)).ok_or_else(MapLayout::malformed)
}
