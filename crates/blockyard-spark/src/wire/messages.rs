//! The messages inside frames: Spark's block messages, and those of blockyard's plugin.

use std::time::Duration;

use blockyard_core::{BlockId, BlockKind, Error, ErrorKind, Lifetime, PutOptions, Result};
use bytes::BufMut;

use super::{BlockList, Fields, malformed, put_bytes};

/// Spark's types end at 19. The plugin's messages start with this, its version, and a type of their own.
const PLUGIN: u8 = 0x60;
const PLUGIN_VERSION: u8 = 2;

#[derive(Debug)]
pub(crate) enum Message<'a> {
    Register { executor: &'a str, registration: Registration<'a> },
    Fetch { executor: &'a str, blocks: BlockList },
    Remove { executor: &'a str, files: Vec<&'a str> },
    LocalDirs { executors: Vec<&'a str> },
    Diagnose { executor: &'a str, diagnosis: Diagnosis<'a> },
    Heartbeat(Lease<'a>),
    Upload(Lease<'a>, Upload),
    RemoveShuffle { run_token: &'a str, shuffle: u32 },
    End { run_token: &'a str },
}

#[derive(Debug, PartialEq)]
pub(crate) struct Registration<'a> {
    pub(crate) directories: Vec<&'a str>,
    pub(crate) subdirectories: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Diagnosis<'a> {
    pub(crate) shuffle: u32,
    pub(crate) map: u64,
    pub(crate) partition: u32,
    pub(crate) readers_checksum: u64,
    pub(crate) algorithm: &'a str,
}

/// An application's settings, which each sign of its life repeats.
#[derive(Debug)]
pub(crate) struct Lease<'a> {
    /// The random token that the driver generates for its `SparkContext`.
    pub(crate) run_token: &'a str,
    pub(crate) timeout: Duration,
    pub(crate) options: PutOptions,
    pub(crate) quota: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Upload {
    pub(crate) shuffle: u32,
    pub(crate) map: u64,
    pub(crate) sizes: Vec<u64>,
}

impl<'a> Message<'a> {
    /// The application's id, and the message.
    pub(crate) fn parse(body: &'a [u8]) -> Result<(&'a str, Self)> {
        let fields = &mut Fields(body);
        let refused = |why: &str| Err(ErrorKind::Invalid.because(why));
        let parse: fn(&mut Fields<'a>) -> Result<Self> = match fields.byte()? {
            0 => |it| Ok(Self::Fetch { executor: it.text()?, blocks: named_blocks(it.texts()?)? }),
            2 => |it| {
                let executor = it.text()?;
                let registration =
                    Registration { directories: it.texts()?, subdirectories: it.int()? };
                it.text().map(|_shuffle_manager| Self::Register { executor, registration })
            },
            7 => |it| Ok(Self::Remove { executor: it.text()?, files: it.texts()? }),
            9 => |it| Ok(Self::Fetch { executor: it.text()?, blocks: shuffle_blocks(it)? }),
            10 => |it| Ok(Self::LocalDirs { executors: it.texts()? }),
            16 => |it| {
                let (executor, shuffle, map, partition) =
                    (it.text()?, it.int()?, it.long()?, it.int()?);
                let (readers_checksum, algorithm) = (it.long()?, it.text()?);
                let diagnosis = Diagnosis { shuffle, map, partition, readers_checksum, algorithm };
                Ok(Self::Diagnose { executor, diagnosis })
            },
            PLUGIN => match fields.byte()? {
                PLUGIN_VERSION => Self::parse_plugins,
                version => {
                    return refused(&format!(
                        "the plugin's jar sends message version {version}, and this daemon needs version \
                         {PLUGIN_VERSION}; install the blockyard-spark.jar of the daemon's release"
                    ));
                }
            },
            12 | 13 | 15 | 19 => return Err(Self::no_push()),
            kind => {
                return refused(&format!(
                    "the shuffle service does not take messages of type {kind}"
                ));
            }
        };
        Ok((fields.text()?, parse(fields)?))
    }

    fn parse_plugins(fields: &mut Fields<'a>) -> Result<Self> {
        let (run_token, kind) = (fields.text()?, fields.byte()?);
        let lease = |fields: &mut Fields<'_>| {
            let (timeout, level) = (Duration::from_millis(fields.long()?), fields.text()?.parse()?);
            let min_copies = Some(fields.byte()?).filter(|&copies| copies > 0);
            let [ttl, quota] = [fields.long()?, fields.long()?].map(|it| (it > 0).then_some(it));
            let lifetime =
                ttl.map(Duration::from_millis).map_or(Lifetime::Unlimited, Lifetime::For);
            let options = PutOptions { level, min_copies, lifetime, ..Default::default() };
            Result::<_>::Ok(Lease { run_token, timeout, options, quota })
        };
        Ok(match kind {
            0 => Self::Heartbeat(lease(fields)?),
            1 => {
                let (lease, shuffle, map) = (lease(fields)?, fields.int()?, fields.long()?);
                let sizes = fields.array()?.iter().copied().map(u64::from_be_bytes).collect();
                Self::Upload(lease, Upload { shuffle, map, sizes })
            }
            2 => Self::RemoveShuffle { run_token, shuffle: fields.int()? },
            3 => Self::End { run_token },
            _ => return Err(malformed("is of a kind that the plugin does not send")),
        })
    }

    pub(crate) fn no_push() -> Error {
        ErrorKind::Invalid.because("this service does not merge pushed shuffle blocks")
    }
}

/// The first name fixes the kind, and the shuffle, for all.
fn named_blocks(names: Vec<&str>) -> Result<BlockList> {
    let parse = |name: &str| match BlockId::new(name)?.kind() {
        BlockKind::Rdd { rdd, partition } => Ok((None, u64::from(rdd), partition)),
        BlockKind::Shuffle { shuffle, map, reduce } => Ok((Some(shuffle), map, reduce)),
        _ if name.starts_with("shuffleChunk_") => Err(Message::no_push()),
        _ => {
            Err(malformed(format_args!("names {name:?}, which is no block of a shuffle or an RDD")))
        }
    };
    let (shuffle, ..) = parse(names.first().ok_or_else(|| malformed("names no block"))?)?;
    let blocks = names.into_iter().map(|name| match parse(name)? {
        (its, owner, partition) if its == shuffle => {
            Ok((owner, partition..partition.saturating_add(1)))
        }
        _ => Err(malformed("mixes the blocks of several shuffles, or of RDDs and a shuffle")),
    });
    BlockList::new(shuffle, blocks)
}

fn shuffle_blocks(fields: &mut Fields<'_>) -> Result<BlockList> {
    let (shuffle, maps) = (fields.int()?, fields.array()?);
    if fields.int()? as usize != maps.len() {
        return Err(malformed("does not have a list of partitions for each map"));
    }
    let lists = maps.iter().map(|map| Ok((u64::from_be_bytes(*map), fields.array()?)));
    let (lists, batched) = (lists.collect::<Result<Vec<_>>>()?, fields.byte()? != 0);
    let int = |bytes: &[u8; 4]| Fields(bytes).int();
    if batched {
        let runs = lists.into_iter().map(|(map, ends)| match ends {
            [start, end] if int(start)? <= int(end)? => Ok((map, int(start)?..int(end)?)),
            _ => Err(malformed("has a batch that is not a start and an end")),
        });
        return BlockList::new(Some(shuffle), runs);
    }
    let each = lists.into_iter().flat_map(|(map, partitions)| {
        partitions.iter().map(move |partition| int(partition).map(|it| (map, it..it + 1)))
    });
    BlockList::new(Some(shuffle), each)
}

/// The body of a reply.
pub(crate) enum Answer {
    Done,
    Stream {
        id: u64,
        chunks: u32,
    },
    Removed(u32),
    /// Those of each executor.
    LocalDirs(Vec<(String, Vec<String>)>),
    Cause(u8),
}

impl Answer {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            Self::Done => {}
            Self::Stream { id, chunks } => {
                out.put_u8(3);
                out.put_u64(*id);
                out.put_u32(*chunks);
            }
            Self::Removed(count) => {
                out.put_u8(8);
                out.put_u32(*count);
            }
            Self::LocalDirs(executors) => {
                out.put_u8(11);
                out.put_u32(executors.len() as u32);
                executors.iter().for_each(|(executor, _)| put_bytes(&mut out, executor));
                out.put_u32(executors.len() as u32);
                executors.iter().for_each(|(_, directories)| out.put_u32(directories.len() as u32));
                let directories = executors.iter().flat_map(|(_, directories)| directories);
                out.put_u32(directories.clone().count() as u32);
                directories.for_each(|directory| put_bytes(&mut out, directory));
            }
            Self::Cause(cause) => out.extend([17, *cause]),
        }
        out
    }
}
