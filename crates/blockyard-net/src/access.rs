//! Who gets in.

use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use blockyard_core::{Error, ErrorKind, Result};
use ring::rand::{SecureRandom, SystemRandom};

use crate::Secret;

const TOKEN_LEN: usize = 32;

/// How a server and its clients know each other.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Access {
    /// By the token in this user's configuration directory, which a server makes if it is missing.
    /// A server with a token listens only on loopback, because direct connections are not encrypted.
    #[default]
    User,
    /// By this token.
    Token(Token),
    /// By the cluster's secret. Connections are encrypted, and may cross any network.
    Secret(Secret),
    /// Not at all. A server admits everyone, and a client trusts whoever answers.
    Insecure,
}

impl Access {
    /// What `--secret-file` and `--insecure` mean. A secret comes first.
    pub fn of_flags(secret_file: Option<&Path>, insecure: bool) -> Result<Self> {
        match secret_file {
            Some(file) => Secret::read(file).map(Self::Secret),
            None => Ok(if insecure { Self::Insecure } else { Self::User }),
        }
    }

    /// The token that opens the dashboard of a server with this access, or `None` if it admits everyone.
    /// It gives no access to blocks. The user's token is created if it is missing.
    pub fn derive_dashboard_token(&self) -> Result<Option<String>> {
        Ok(match self.demanded()? {
            Self::Insecure => None,
            Self::Secret(secret) => Some(secret.dashboard_token()),
            token => Some(token.shown()?.derive_secret().dashboard_token()),
        })
    }

    /// What a server demands, with its user's token found or made.
    pub(crate) fn demanded(&self) -> Result<Self> {
        match self {
            Self::User => Token::read_or_create(&user_token_path()?).map(Self::Token),
            other => Ok(other.clone()),
        }
    }

    /// The token that a client shows when it is asked for one.
    pub(crate) fn shown(&self) -> Result<Token> {
        let Self::Token(token) = self else {
            let path = user_token_path()?;
            return Token::read(&path)?.ok_or_else(|| {
                ErrorKind::Denied
                    .because(format!("it admits only its own user, and {path:?} has no token"))
            });
        };
        Ok(token.clone())
    }
}

fn user_token_path() -> Result<PathBuf> {
    let missing = || ErrorKind::Invalid.because("no place for the token: set HOME");
    Ok(dirs::config_dir().ok_or_else(missing)?.join("blockyard/token"))
}

/// Random bytes that a server shares with its clients. They never cross the connection.
#[derive(Clone)]
pub struct Token(pub(crate) [u8; TOKEN_LEN]);

impl Token {
    /// A new token.
    pub fn generate() -> Self {
        Self(random())
    }

    pub(crate) fn derive_secret(&self) -> Secret {
        Secret::new(&self.0).expect("TOKEN_LEN exceeds the minimum length of a secret")
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        match fs::read(path).map(TryInto::try_into) {
            Ok(Ok(token)) => Ok(Some(Self(token))),
            Ok(Err(_)) => Err(ErrorKind::Invalid
                .because(format!("{path:?} is not a token; delete it and start the daemon again"))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::system(format_args!("cannot read {path:?}"), &error)),
        }
    }

    fn read_or_create(path: &Path) -> Result<Self> {
        if let Some(token) = Self::read(path)? {
            return Ok(token);
        }
        let (token, directory) = (Self::generate(), path.parent().unwrap_or(path));
        let create = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            let mut private_file = tempfile::NamedTempFile::new_in(directory)?;
            private_file.write_all(&token.0)?;
            private_file.as_file().sync_all()?;
            io::Result::Ok(private_file.persist_noclobber(path)?)
        };
        match create() {
            Ok(_) => Ok(token),
            // Another daemon may have been quicker.
            Err(error) => Self::read(path)?
                .ok_or_else(|| Error::system(format_args!("cannot create {path:?}"), &error)),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Bytes that nobody can guess.
pub fn random<const LEN: usize>() -> [u8; LEN] {
    let mut bytes = [0; LEN];
    SystemRandom::new().fill(&mut bytes).expect("the system gives random bytes");
    bytes
}
