//! Telling a reader whose block was corrupt whether the disk or the network is at fault.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use blockyard_core::Result;
use blockyard_core::checksum::CHUNK_LEN;
use blockyard_sys::peer::PeerUser;
use crc_fast::{CrcAlgorithm, Digest};

use super::Executors;
use super::files::OpenFile;
use crate::wire::{Block, Diagnosis};

const DISK_ISSUE: u8 = 0;
const NETWORK_ISSUE: u8 = 1;
const UNKNOWN_ISSUE: u8 = 2;
const CHECKSUM_VERIFY_PASS: u8 = 3;
const UNSUPPORTED_CHECKSUM_ALGORITHM: u8 = 4;

fn read_through(file: &File, range: Range<u64>, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_LEN];
    range.clone().step_by(CHUNK_LEN).try_for_each(|at| {
        let part = &mut buffer[..(range.end - at).min(CHUNK_LEN as u64) as usize];
        file.read_exact_at(part, at).map(|()| take(part))
    })
}

impl Executors {
    /// Gives the number of Spark's `Cause`.
    pub(crate) fn diagnose(
        &self,
        user: PeerUser,
        app: &str,
        id: &str,
        diagnosis: &Diagnosis<'_>,
    ) -> Result<u8> {
        let Diagnosis { shuffle, map, partition, readers_checksum, algorithm } = *diagnosis;
        let (executor, partitions) = (self.get(user, app, id)?, partition..partition + 1);
        let (file, range) = self.locate(&executor, &Block::Shuffle { shuffle, map, partitions })?;
        let crc = |algorithm| {
            let mut digest = Digest::new(algorithm);
            read_through(&file, range.clone(), |part| digest.update(part))
                .map(|()| digest.finalize())
        };
        let on_disk = match algorithm {
            "ADLER32" => {
                let mut adler = adler2::Adler32::new();
                read_through(&file, range.clone(), |part| adler.write_slice(part))
                    .map(|()| adler.checksum().into())
            }
            "CRC32" => crc(CrcAlgorithm::Crc32IsoHdlc),
            "CRC32C" => crc(CrcAlgorithm::Crc32Iscsi),
            _ => return Ok(UNSUPPORTED_CHECKSUM_ALGORITHM),
        };
        let checksums =
            OpenFile::open(&executor, &format!("shuffle_{shuffle}_{map}_0.checksum.{algorithm}"));
        Ok(match (checksums.and_then(|it| it.number(partition)), on_disk) {
            (Ok(written), Ok(on_disk)) if written != on_disk => DISK_ISSUE,
            (Ok(written), Ok(_)) if written != readers_checksum => NETWORK_ISSUE,
            (Ok(_), Ok(_)) => CHECKSUM_VERIFY_PASS,
            _ => UNKNOWN_ISSUE,
        })
    }
}
