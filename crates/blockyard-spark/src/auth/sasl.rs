//! SASL DIGEST-MD5 (RFC 2831), with Spark's names and without encryption.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use blockyard_core::Result;
use blockyard_net::random;
use md5::{Digest, Md5};
use subtle::ConstantTimeEq;

use super::{Policy, wrong_secret};
use crate::wire::malformed;

const USER: &str = "sparkSaslUser";

pub(super) fn nonce() -> String {
    STANDARD.encode(random::<30>())
}

/// Encryption is offered, so that a client which wants it gets far enough to be told what to use.
pub(super) fn challenge(nonce: &str) -> String {
    format!(
        r#"realm="default",nonce="{nonce}",qop="auth-conf,auth",charset=utf-8,cipher="3des,rc4,des,rc4-56,rc4-40",algorithm=md5-sess"#
    )
}

/// Netty's Base64, which breaks its lines.
fn encoded(text: &str) -> Vec<u8> {
    Vec::from_iter(STANDARD.encode(text).as_bytes().chunks(76)).join(&b'\n')
}

fn md5(parts: &[&[u8]]) -> [u8; 16] {
    Md5::digest(parts.join(&b':')).into()
}

/// Checks the client's response, and gives the service's own proof.
pub(super) fn verify(secret: &str, nonce: &str, token: &[u8]) -> Result<String> {
    // No value that Spark sends has a comma in it.
    let token = String::from_utf8_lossy(token);
    let field = |name: &str| {
        let value =
            token.split(',').find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='));
        value
            .map(|it| it.trim_matches('"').as_bytes())
            .ok_or_else(|| malformed(format_args!("has no SASL {name}")))
    };
    if field("qop")? != b"auth" {
        return Err(Policy::no_sasl_encryption());
    }
    let (nonce, theirs) = (nonce.as_bytes(), field("cnonce")?);
    let key =
        hex::encode(md5(&[&md5(&[&encoded(USER), b"default", &encoded(secret)]), nonce, theirs]));
    let proof = |method: &[u8]| {
        let request = hex::encode(md5(&[method, b"null/default"]));
        hex::encode(md5(&[key.as_bytes(), nonce, b"00000001", theirs, b"auth", request.as_bytes()]))
    };
    let right = bool::from(proof(b"AUTHENTICATE").as_bytes().ct_eq(field("response")?));
    right.then(|| format!("rspauth={}", proof(b""))).ok_or_else(wrong_secret)
}
