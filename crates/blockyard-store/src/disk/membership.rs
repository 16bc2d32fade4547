//! Which directories a node consists of, and whether those it was given are all present and current.
//!
//! Each directory has an id, a member marker for each of the node's directories, and an epoch that
//! rises at each open and clean stop. An epoch is committed once it is synced in every directory, so
//! no crash leaves a directory below a committed epoch. One that is below it is outdated.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use blockyard_core::{Error, ErrorKind, Result};
use url::form_urlencoded;

use super::directory::Directory;
use super::fs::new_id;
use super::markers::{Listing, Marker, replace_marker};
use crate::sync::Mutex;

/// The directory's id and the end of its path follow.
const MEMBER_PREFIX: &str = "member-";
/// How much of a path fits in a file name after percent-encoding.
const MAX_PATH_LEN: usize = 72;

/// A directory that has been locked and not yet changed.
pub(super) struct Candidate {
    pub(super) directory: Arc<Directory>,
    pub(super) listing: Listing,
    pub(super) has_segments: bool,
}

/// A reason why the directories can lack blocks, or hold blocks that were removed.
pub(super) struct Discrepancy {
    pub(super) description: String,
    /// What the operator can do, apart from `rejoin`.
    pub(super) remedy: &'static str,
    /// What opening in spite of it means.
    pub(super) consequence: &'static str,
    /// Whether a master's block index cannot make up for it.
    pub(super) needs_rejoin_in_cluster: bool,
}

impl Discrepancy {
    pub(super) fn to_error(&self, kind: ErrorKind) -> Error {
        let Self { description, remedy, consequence, .. } = self;
        kind.because(format!("{description}; {remedy}, or use --rejoin to {consequence}"))
    }
}

/// The result of comparing the directories' markers.
pub(super) struct Survey {
    pub(super) node_id: u64,
    /// The directories that are not outdated, the most recently used first.
    pub(super) current: Vec<Arc<Directory>>,
    pub(super) discrepancies: Vec<Discrepancy>,
}

fn get_epoch(directory: &Directory) -> Option<u64> {
    directory.get_marker(Marker::Generation).max(directory.get_marker(Marker::Closed))
}

/// The highest value of `marker` in `directories`, or 0.
pub(super) fn find_highest(directories: &[Arc<Directory>], marker: Marker) -> u64 {
    directories.iter().filter_map(|directory| directory.get_marker(marker)).max().unwrap_or(0)
}

impl Survey {
    /// Fails if the directories cannot be one node's, whatever `rejoin` says.
    pub(super) fn new(candidates: &[Candidate]) -> Result<Self> {
        let all =
            Vec::from_iter(candidates.iter().map(|candidate| Arc::clone(&candidate.directory)));
        let node_id = find_node_id(&all)?;
        let incomplete_run = find_highest(&all, Marker::Incomplete);
        let committed_epoch = find_highest(&all, Marker::Committed).max(incomplete_run);
        let is_below = |candidate: &Candidate, limit| {
            get_epoch(&candidate.directory).is_some_and(|epoch| epoch < limit)
        };
        let (outdated, current): (Vec<_>, Vec<_>) =
            candidates.iter().partition(|candidate| is_below(candidate, committed_epoch));
        let mut members: BTreeMap<_, _> =
            current.iter().flat_map(|candidate| parse_members(&candidate.listing)).collect();
        let mut current =
            Vec::from_iter(current.iter().map(|candidate| Arc::clone(&candidate.directory)));
        current.sort_by_key(|directory| std::cmp::Reverse(get_epoch(directory)));

        let mut discrepancies = Vec::new();
        for candidate in outdated {
            let id = candidate.directory.get_marker(Marker::Directory);
            if candidate.has_segments || id.is_some_and(|id| members.contains_key(&id)) {
                discrepancies.push(Discrepancy {
                    needs_rejoin_in_cluster: is_below(candidate, incomplete_run),
                    ..describe_outdated(&candidate.directory)
                });
            }
        }
        for id in all.iter().filter_map(|directory| directory.get_marker(Marker::Directory)) {
            members.remove(&id);
        }
        discrepancies.extend(members.values().map(|path| {
            describe_missing(format!("directory {path:?} is left out, empty or replaced"))
        }));
        let expected_count = find_highest(&current, Marker::DirectoryCount);
        let (used, unused): (Vec<_>, Vec<_>) =
            all.iter().partition(|directory| directory.get_marker(Marker::Node).is_some());
        if (used.len() as u64) < expected_count {
            let [used, unused] = [used, unused]
                .map(|group| Vec::from_iter(group.into_iter().map(|directory| &directory.path)));
            discrepancies.push(describe_missing(format!(
                "the node had {expected_count} directories, and only {used:?} are present \
                 (empty directories: {unused:?})"
            )));
        }
        Ok(Self { node_id, current, discrepancies })
    }
}

pub(super) fn describe_outdated(directory: &Directory) -> Discrepancy {
    Discrepancy {
        description: format!(
            "directory {:?} is an outdated copy or was left out of an earlier run, so it can lack \
             blocks and hold removed ones",
            directory.path
        ),
        remedy: "restore the current directory, or empty it if it was left out",
        consequence: "take its blocks as they are",
        needs_rejoin_in_cluster: false,
    }
}

fn describe_missing(description: String) -> Discrepancy {
    Discrepancy {
        description,
        remedy: "restore or mount the missing directory and pass it",
        consequence: "give up its blocks",
        needs_rejoin_in_cluster: false,
    }
}

fn find_node_id(directories: &[Arc<Directory>]) -> Result<u64> {
    for [first, second] in directories.iter().enumerate().flat_map(|(index, first)| {
        directories[index + 1..].iter().map(move |second| [first, second])
    }) {
        let compare = |marker| Some(first.get_marker(marker)? == second.get_marker(marker)?);
        let relation = match (compare(Marker::Node), compare(Marker::Directory)) {
            (Some(false), _) => "belong to different nodes",
            (_, Some(true)) => "are copies of one directory",
            _ => continue,
        };
        let message = format!("directories {:?} and {:?} {relation}", first.path, second.path);
        return Err(ErrorKind::Invalid.because(message));
    }
    let node_id = directories.iter().find_map(|directory| directory.get_marker(Marker::Node));
    Ok(node_id.unwrap_or_else(new_id))
}

/// The id and the path of each member.
fn parse_members(listing: &Listing) -> impl Iterator<Item = (u64, String)> {
    listing.find_suffixes(MEMBER_PREFIX).filter_map(|suffix| {
        let (id, path) = form_urlencoded::parse(suffix.as_bytes()).next()?;
        Some((id.parse().ok()?, path.into_owned()))
    })
}

fn format_member(id: u64, directory: &Directory) -> String {
    let path = directory.path.as_os_str().as_bytes();
    let start = path.len().saturating_sub(MAX_PATH_LEN);
    let ellipsis = if start > 0 { "..." } else { "" };
    format!("{id}={ellipsis}{}", String::from_iter(form_urlencoded::byte_serialize(&path[start..])))
}

/// The directories of this run.
pub(super) struct Membership {
    run: u64,
    members: Vec<Member>,
}

struct Member {
    directory: Arc<Directory>,
    id: u64,
    /// The suffixes of the member markers in the directory.
    listed_members: Mutex<BTreeSet<String>>,
}

impl Membership {
    pub(super) fn new(candidates: &[Candidate], run: u64) -> Self {
        let members = candidates.iter().map(|Candidate { directory, listing, .. }| Member {
            directory: Arc::clone(directory),
            id: directory.get_marker(Marker::Directory).unwrap_or_else(new_id),
            listed_members: Mutex::new(
                listing.find_suffixes(MEMBER_PREFIX).map(str::to_owned).collect(),
            ),
        });
        Self { run, members: members.collect() }
    }

    /// Stores `markers`, the run and the list of members in every directory, and gives the result
    /// for each. It can be repeated after a failure.
    pub(super) fn store(&self, markers: &[(Marker, Option<u64>)]) -> Vec<Result<()>> {
        let results =
            Vec::from_iter(self.members.iter().map(|Member { directory, id, .. }| {
                let own_markers =
                    [(Marker::Directory, Some(*id)), (Marker::Generation, Some(self.run))];
                directory.store_markers(&[markers, &own_markers].concat())
            }));
        let committed_epoch = results.iter().all(Result::is_ok).then_some(self.run);
        let present = self.members.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let present =
            present.map(|(member, _)| format_member(member.id, &member.directory)).collect();
        let commit = |(member, result): (&Member, Result<()>)| {
            result?;
            member.directory.change_and_sync(|| member.list_members(&present, committed_epoch))
        };
        self.members.iter().zip(results).map(commit).collect()
    }

    /// Advances the epoch at a clean stop, which outdates the copies that were made during the run.
    pub(super) fn record_close(&self) -> Result<()> {
        if self.members.len() > 1 {
            for marker in [Marker::Closed, Marker::Committed] {
                for member in &self.members {
                    member
                        .directory
                        .store_markers(&[(marker, Some(self.run.saturating_add(1)))])?;
                }
            }
        }
        Ok(())
    }
}

impl Member {
    /// Adds the `present` members. With a `committed_epoch`, which outdates all others, it also
    /// removes those.
    fn list_members(
        &self,
        present: &BTreeSet<String>,
        committed_epoch: Option<u64>,
    ) -> io::Result<()> {
        let Directory { fs, path, .. } = &*self.directory;
        let to_path = |suffix: &String| Some(path.join(format!("{MEMBER_PREFIX}{suffix}")));
        let mut listed = self.listed_members.lock();
        for suffix in present - &listed {
            replace_marker(&**fs, None, to_path(&suffix))?;
            listed.insert(suffix);
        }
        if committed_epoch.is_some() {
            self.directory.set_markers(&[
                (Marker::Committed, committed_epoch),
                (Marker::DirectoryCount, None),
            ])?;
            for suffix in &*listed - present {
                replace_marker(&**fs, to_path(&suffix), None)?;
                listed.remove(&suffix);
            }
        }
        Ok(())
    }
}
