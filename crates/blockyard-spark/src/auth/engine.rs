//! Spark's AuthEngine: an X25519 exchange whose public keys are sealed with the secret.

use blockyard_core::Result;
use ring::aead::{Aad, Nonce};
use x25519_dalek::{PublicKey, StaticSecret};

use super::ciphers::{Cipher, Keys, derive, gcm_key};
use super::{ENGINE, wrong_secret};
use crate::wire::{Fields, malformed, put_bytes};

const KEY_LEN: usize = 32;
const SALT_LEN: usize = 16;
const NONCE_LEN: usize = 12;

/// `spark.network.crypto.authEngineVersion`. It is not on the wire, so both ends must be set alike.
#[derive(Clone, Copy)]
pub(crate) enum Version {
    One,
    Two,
}

/// Answers a challenge. `random` is the private key, the salt and the nonce.
pub(super) fn respond(
    secret: &str,
    challenge: &[u8],
    version: Version,
    cipher: Cipher,
    random: [u8; KEY_LEN + SALT_LEN + NONCE_LEN],
) -> Result<(Vec<u8>, Keys)> {
    let fields = &mut Fields(challenge);
    let (_kind, app, their_salt, sealed) =
        (fields.byte()?, fields.text()?, fields.bytes()?, fields.bytes()?);
    let wrapping = |salt: &[u8], earlier: &[u8]| {
        let context = [app.as_bytes(), salt, earlier].concat();
        (gcm_key(&derive(secret.as_bytes(), salt, &context, 16)), Aad::from(context))
    };

    let (their_nonce, sealed) =
        sealed.split_first_chunk().ok_or_else(|| malformed("is cut short"))?;
    let ((key, context), mut sealed) = (wrapping(their_salt, &[]), sealed.to_vec());
    let theirs =
        key.open_in_place(Nonce::assume_unique_for_key(*their_nonce), context, &mut sealed);
    let theirs =
        theirs.ok().and_then(|it| <[u8; KEY_LEN]>::try_from(it).ok()).ok_or_else(wrong_secret)?;

    let (private, rest) = random.split_first_chunk::<KEY_LEN>().expect("it is long enough");
    let (salt, nonce) = rest.split_last_chunk::<NONCE_LEN>().expect("it is long enough");
    let (private, (key, context)) = (StaticSecret::from(*private), wrapping(salt, challenge));
    let mut ours = PublicKey::from(&private).to_bytes().to_vec();
    key.seal_in_place_append_tag(Nonce::assume_unique_for_key(*nonce), context, &mut ours)
        .expect("it is short");
    let mut response = vec![ENGINE];
    for field in [app.as_bytes(), salt, &[nonce, &ours[..]].concat()] {
        put_bytes(&mut response, field);
    }

    let shared = Some(private.diffie_hellman(&theirs.into())).filter(|it| it.was_contributory());
    let (shared, transcript) =
        (shared.ok_or_else(wrong_secret)?.to_bytes(), [challenge, &response].concat());
    let derived = |purpose: &str| derive(&shared, &transcript, purpose.as_bytes(), 16);
    let session = match version {
        Version::One => shared.to_vec(),
        Version::Two => derived("derivedKey"),
    };
    // The names are from the client's side.
    Ok((
        response,
        Keys { cipher, session, reading_iv: derived("outputIv"), writing_iv: derived("inputIv") },
    ))
}
