//! Who gets in: the handshake that is the first exchange on each connection.

mod ciphers;
mod engine;
mod sasl;
#[cfg(test)]
mod tests;

use blockyard_core::{Error, ErrorKind, Result};
use blockyard_net::random;

pub(crate) use self::ciphers::{Cipher, Keys};
pub(crate) use self::engine::Version;
use crate::wire::Fields;

/// The first bytes of the two handshakes' messages.
const SASL: u8 = 0xea;
const ENGINE: u8 = 0xfb;

pub(crate) struct Policy {
    pub(crate) secret: String,
    /// `None` without `spark.network.crypto.enabled`.
    pub(crate) engine: Option<(Version, Cipher)>,
    pub(crate) allows_sasl: bool,
}

fn denied(why: &str) -> Error {
    ErrorKind::Denied.because(why)
}

fn wrong_secret() -> Error {
    denied("spark.authenticate.secret differs from the service's --spark-secret-file")
}

impl Policy {
    pub(crate) fn no_sasl_encryption() -> Error {
        ErrorKind::Invalid.because(
            "SASL encryption is deprecated and not supported; set spark.network.crypto.enabled=true in \
             place of spark.authenticate.enableSaslEncryption",
        )
    }
}

/// How far a connection has come.
pub(crate) enum Gate {
    /// The service has no secret.
    Open,
    /// With the nonce of a SASL exchange that has begun.
    Closed(Option<String>),
    /// For this application alone.
    Passed(String),
}

impl Gate {
    pub(crate) fn is_handshake(body: &[u8]) -> bool {
        matches!(body.first(), Some(&SASL | &ENGINE))
    }

    pub(crate) fn admit(&self, app: &str) -> Result<()> {
        match self {
            Self::Closed(_) => Err(denied("the service demands spark.authenticate=true")),
            Self::Passed(own) if own != app => {
                Err(denied("the connection is another application's"))
            }
            Self::Open | Self::Passed(_) => Ok(()),
        }
    }

    /// Answers a message of a handshake. The keys are for all that follows the answer.
    ///
    /// After "denied" the connection has to end. After another error a client may try the other handshake.
    pub(crate) fn shake(
        &mut self,
        policy: Option<&Policy>,
        body: &[u8],
    ) -> Result<(Vec<u8>, Option<Keys>)> {
        let refused = |why: &str| Err(ErrorKind::Invalid.because(why));
        let (Some(policy), Self::Closed(nonce)) = (policy, &mut *self) else {
            return refused(
                "the service has no --spark-secret-file, or the connection is authenticated already",
            );
        };
        let fields = &mut Fields(body);
        let (kind, app) = (fields.byte()?, fields.text()?);
        let answer = match (kind, policy.engine) {
            (ENGINE, Some((version, cipher))) => {
                let (answer, keys) =
                    engine::respond(&policy.secret, body, version, cipher, random())?;
                (answer, Some(keys))
            }
            (ENGINE, None) => {
                return refused("the service does not have spark.network.crypto.enabled=true");
            }
            _ if !policy.allows_sasl => {
                return Err(denied("the service demands spark.network.crypto.enabled=true"));
            }
            _ => match nonce.take() {
                None => return Ok((sasl::challenge(nonce.insert(sasl::nonce())).into(), None)),
                Some(nonce) => {
                    (sasl::verify(&policy.secret, &nonce, fields.bytes()?)?.into(), None)
                }
            },
        };
        *self = Self::Passed(app.to_owned());
        Ok(answer)
    }
}
