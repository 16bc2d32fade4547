//! The ciphers that follow the AuthEngine's handshake. Each wraps the whole stream of bytes.

use std::io::{self, Read, Write};

use aes::{Aes128, Aes256};
use blockyard_net::random;
use ctr::Ctr128BE;
use ctr::cipher::{KeyIvInit, StreamCipher};
use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf;

use crate::link::Transport;

/// The most that is encrypted at a time.
const MAX_WRITE_LEN: usize = 2 * SEGMENT_LEN;
const SEGMENT_LEN: usize = 32_752;
const TAG_LEN: usize = 16;
const PREFIX_LEN: usize = 7;

/// `spark.network.crypto.cipher`.
#[derive(Clone, Copy)]
pub(crate) enum Cipher {
    Ctr,
    Gcm,
}

pub(crate) struct Keys {
    pub(super) cipher: Cipher,
    /// 16 or 32 bytes.
    pub(super) session: Vec<u8>,
    pub(super) reading_iv: Vec<u8>,
    pub(super) writing_iv: Vec<u8>,
}

/// HKDF with SHA-256, for up to 32 bytes.
pub(super) fn derive(key: &[u8], salt: &[u8], info: &[u8], len: usize) -> Vec<u8> {
    let (secret, info, mut derived) =
        (hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(key), [info], vec![0; 32]);
    secret
        .expand(&info, hkdf::HKDF_SHA256)
        .and_then(|it| it.fill(&mut derived))
        .expect("it is one block");
    derived.truncate(len);
    derived
}

pub(super) fn gcm_key(key: &[u8]) -> LessSafeKey {
    let algorithm = if key.len() == 16 { &AES_128_GCM } else { &AES_256_GCM };
    LessSafeKey::new(UnboundKey::new(algorithm, key).expect("it has 16 or 32 bytes"))
}

impl Keys {
    pub(crate) fn wrap(self, inner: Box<dyn Transport>) -> Box<dyn Transport> {
        let Self { cipher, session, reading_iv, writing_iv } = self;
        match cipher {
            Cipher::Ctr => {
                let [reading, writing] =
                    [reading_iv, writing_iv].map(|iv| key_stream(&session, &iv));
                Box::new(Ctr { inner, reading, writing, scratch: Vec::new() })
            }
            Cipher::Gcm => {
                Box::new(Gcm { inner, session, record: None, opened: Default::default() })
            }
        }
    }
}

type KeyStream = Box<dyn FnMut(&mut [u8]) + Send>;

fn key_stream(key: &[u8], iv: &[u8]) -> KeyStream {
    fn of<C: KeyIvInit + StreamCipher + Send + 'static>(key: &[u8], iv: &[u8]) -> KeyStream {
        let mut cipher = C::new_from_slices(key, iv).expect("the lengths are the cipher's");
        Box::new(move |bytes| cipher.apply_keystream(bytes))
    }
    if key.len() == 16 { of::<Ctr128BE<Aes128>>(key, iv) } else { of::<Ctr128BE<Aes256>>(key, iv) }
}

/// One key stream for each direction, and no check of integrity.
struct Ctr {
    inner: Box<dyn Transport>,
    reading: KeyStream,
    writing: KeyStream,
    scratch: Vec<u8>,
}

impl Read for Ctr {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.inner.read(into).inspect(|&len| (self.reading)(&mut into[..len]))
    }
}

impl Write for Ctr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes[..bytes.len().min(MAX_WRITE_LEN)].clone_into(&mut self.scratch);
        (self.writing)(&mut self.scratch);
        self.inner.write_all(&self.scratch).map(|()| self.scratch.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Records that each have a key of their own, and segments that are verified one by one.
struct Gcm {
    inner: Box<dyn Transport>,
    session: Vec<u8>,
    /// The record that is being read, and how many bytes of it are left.
    record: Option<(Record, u64)>,
    opened: io::Cursor<Vec<u8>>,
}

struct Record {
    key: LessSafeKey,
    prefix: [u8; PREFIX_LEN],
    segments: u32,
}

impl Record {
    /// The header is the record's length, a byte, a salt as long as the key, and the nonces' prefix.
    fn header_len(session: &[u8]) -> usize {
        8 + 1 + session.len() + PREFIX_LEN
    }

    fn new(session: &[u8], header: &[u8]) -> Self {
        let (salt, prefix) = header[9..].split_last_chunk().expect("it is a whole header");
        Self {
            key: gcm_key(&derive(session, salt, &header[..8], session.len())),
            prefix: *prefix,
            segments: 0,
        }
    }

    fn next_nonce(&mut self, last: bool) -> Nonce {
        let nonce = [&self.prefix[..], &self.segments.to_be_bytes(), &[last.into()]].concat();
        self.segments = self.segments.wrapping_add(1);
        Nonce::try_assume_unique_for_key(&nonce).expect("it has 12 bytes")
    }
}

/// One record. `random` gives the salt and the prefix.
pub(super) fn seal_record(session: &[u8], plain: &[u8], random: &[u8]) -> Vec<u8> {
    let (header_len, segments) = (Record::header_len(session), plain.len().div_ceil(SEGMENT_LEN));
    let len = header_len + plain.len() + segments * TAG_LEN;
    let mut out = Vec::with_capacity(len);
    out.extend((len as u64).to_be_bytes());
    out.push(header_len as u8 - 8);
    out.extend(&random[..header_len - 9]);
    let mut record = Record::new(session, &out);
    for (number, segment) in (1..).zip(plain.chunks(SEGMENT_LEN)) {
        let (start, nonce) = (out.len(), record.next_nonce(number == segments));
        out.extend_from_slice(segment);
        let tag = record.key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut out[start..]);
        out.extend(tag.expect("a segment is short").as_ref());
    }
    out
}

fn undecipherable() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a record fails its check")
}

impl Gcm {
    fn start_record(&mut self) -> io::Result<(Record, u64)> {
        let mut header = vec![0; Record::header_len(&self.session)];
        self.inner.read_exact(&mut header)?;
        let len = header.first_chunk().map(|len| u64::from_be_bytes(*len));
        let left = len.and_then(|len| len.checked_sub(header.len() as u64));
        let left = left
            .filter(|_| usize::from(header[8]) == header.len() - 8)
            .ok_or_else(undecipherable)?;
        Ok((Record::new(&self.session, &header), left))
    }
}

impl Read for Gcm {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.opened.position() == self.opened.get_ref().len() as u64 {
            let Some((record, left @ 1..)) = &mut self.record else {
                self.record = Some(self.start_record()?);
                continue;
            };
            let segment = self.opened.get_mut();
            segment.resize((*left).min((SEGMENT_LEN + TAG_LEN) as u64) as usize, 0);
            self.inner.read_exact(segment)?;
            *left -= segment.len() as u64;
            let nonce = record.next_nonce(*left == 0);
            let len = record
                .key
                .open_in_place(nonce, Aad::empty(), segment)
                .map_err(|_| undecipherable())?
                .len();
            segment.truncate(len);
            self.opened.set_position(0);
        }
        self.opened.read(into)
    }
}

impl Write for Gcm {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let plain = &bytes[..bytes.len().min(MAX_WRITE_LEN)];
        let record = seal_record(&self.session, plain, &random::<{ 32 + PREFIX_LEN }>());
        self.inner.write_all(&record).map(|()| plain.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl Transport for Ctr {}
impl Transport for Gcm {}
