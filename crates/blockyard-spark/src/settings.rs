//! The service's settings, most of which have Spark's own names.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use blockyard_core::{Error, ErrorKind, Result};
use blockyard_sys::path::expand_home;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::auth::{Cipher, Policy, Version};

/// Keys that tune Spark's own service, and that this one has no use for.
const WITHOUT_EFFECT: [&str; 5] = [
    "spark.shuffle.service.",
    "spark.shuffle.io.",
    "spark.shuffle.maxchunksbeingtransferred",
    "spark.ssl.rpc.opensslenabled",
    "spark.ssl.rpc.protocol",
];

/// How to run the Spark port.
#[derive(Clone, Default)]
pub struct Settings {
    /// Where the executors' registrations are kept.
    pub state: PathBuf,
    /// The directories under which executors may register theirs. The default is `SPARK_LOCAL_DIRS`, or
    /// else `spark.local.dir`, or else the temporary directory.
    pub roots: Vec<PathBuf>,
    /// The file with the value of `spark.authenticate.secret`.
    pub secret_file: Option<PathBuf>,
    /// Spark's own service-side settings, each as `KEY=VALUE`.
    pub conf: Vec<String>,
    /// Whether, without a secret, it may listen beyond loopback and serves every user's files to everyone.
    pub insecure: bool,
}

pub(crate) struct Checked {
    /// Without symbolic links.
    pub(crate) roots: Vec<PathBuf>,
    /// `None` if everybody is admitted.
    pub(crate) auth: Option<Policy>,
    /// Without a secret and without `--insecure`, each local user reaches only that user's executors.
    pub(crate) isolates_users: bool,
    pub(crate) tls: Option<Arc<ServerConfig>>,
    /// The silence after which a connection is closed.
    pub(crate) timeout: Duration,
}

fn invalid(why: impl Into<String>) -> Error {
    ErrorKind::Invalid.because(why)
}

/// The settings that have not been asked for yet.
struct Conf<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Conf<'a> {
    fn new(pairs: &'a [String]) -> Result<Self> {
        let split = |pair: &'a String| {
            let (key, value) = pair
                .split_once('=')
                .ok_or_else(|| invalid(format!("{pair:?} is not KEY=VALUE")))?;
            Ok((key.trim(), value.trim()))
        };
        pairs.iter().map(split).collect::<Result<_>>().map(Self)
    }

    fn text(&mut self, key: &str) -> Option<&'a str> {
        self.0.extract_if(.., |(it, _)| it.eq_ignore_ascii_case(key)).last().map(|(_, value)| value)
    }

    fn choice<T: Copy>(&mut self, key: &str, choices: [(&str, T); 2]) -> Result<Option<T>> {
        let Some(value) = self.text(key) else { return Ok(None) };
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
        let unknown =
            || invalid(format!("{key} is {} or {}, not {value:?}", choices[0].0, choices[1].0));
        chosen.map(|&(_, it)| Some(it)).ok_or_else(unknown)
    }

    fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.choice(key, [("true", true), ("false", false)])
    }

    fn time(&mut self, key: &str) -> Result<Option<Duration>> {
        let Some(value) = self.text(key) else { return Ok(None) };
        let time = value
            .parse()
            .map(Duration::from_secs)
            .or(humantime::parse_duration(&value.to_ascii_lowercase()));
        let time = time.ok().filter(|time| !time.is_zero());
        time.map(Some)
            .ok_or_else(|| invalid(format!("{key} is a time such as 120s, not {value:?}")))
    }

    /// A mistyped key for encryption must not pass silently.
    fn refuse_the_rest(self) -> Result<()> {
        self.0.into_iter().try_for_each(|(key, _)| {
            let lower = key.to_ascii_lowercase();
            if lower.starts_with("spark.authenticate.secret") {
                Err(invalid("every user can see a command line; give the secret with --spark-secret-file"))
            } else if lower.starts_with("spark.ssl.rpc.keystore") {
                Err(invalid("key stores are not read; give PEM files as spark.ssl.rpc.privateKey and certChain"))
            } else if WITHOUT_EFFECT.iter().any(|prefix| lower.starts_with(prefix)) {
                tracing::warn!("{key:?} has no effect on this service");
                Ok(())
            } else {
                Err(invalid(format!("{key:?} is not a setting of the service; docs/spark.md lists them")))
            }
        })
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<Checked> {
        let conf = &mut Conf::new(&self.conf)?;
        let general_timeout =
            conf.time("spark.network.timeout")?.unwrap_or(Duration::from_secs(120));
        let checked = Checked {
            roots: self.roots(conf)?,
            auth: self.auth(conf)?,
            isolates_users: self.secret_file.is_none() && !self.insecure,
            tls: tls(conf)?,
            timeout: conf.time("spark.shuffle.io.connectionTimeout")?.unwrap_or(general_timeout),
        };
        Conf(std::mem::take(&mut conf.0)).refuse_the_rest().map(|()| checked)
    }

    fn roots(&self, conf: &mut Conf<'_>) -> Result<Vec<PathBuf>> {
        let listed = std::env::var("SPARK_LOCAL_DIRS")
            .ok()
            .or(conf.text("spark.local.dir").map(String::from));
        let roots = match listed {
            _ if !self.roots.is_empty() => self.roots.clone(),
            Some(list) => list.split(',').map(|root| root.trim().into()).collect(),
            // Java's is /tmp, whatever TMPDIR says.
            None => vec!["/tmp".into(), std::env::temp_dir()],
        };
        let resolve = |root: &PathBuf| {
            let resolved = expand_home(root)
                .and_then(|root| std::fs::create_dir_all(&root).and_then(|()| root.canonicalize()));
            resolved
                .map_err(|error| invalid(format!("cannot use {root:?} for Spark's files: {error}")))
        };
        let mut roots = roots.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        roots.dedup();
        Ok(roots)
    }

    fn auth(&self, conf: &mut Conf<'_>) -> Result<Option<Policy>> {
        for key in
            ["spark.authenticate.enableSaslEncryption", "spark.network.sasl.serverAlwaysEncrypt"]
        {
            if conf.flag(key)? == Some(true) {
                return Err(Policy::no_sasl_encryption());
            }
        }
        let (demanded, encrypts) =
            (conf.flag("spark.authenticate")?, conf.flag("spark.network.crypto.enabled")?);
        let version = conf.choice(
            "spark.network.crypto.authEngineVersion",
            [("1", Version::One), ("2", Version::Two)],
        )?;
        let ciphers = [("AES/CTR/NoPadding", Cipher::Ctr), ("AES/GCM/NoPadding", Cipher::Gcm)];
        let engine = (
            version.unwrap_or(Version::One),
            conf.choice("spark.network.crypto.cipher", ciphers)?.unwrap_or(Cipher::Ctr),
        );
        let engine = (encrypts == Some(true)).then_some(engine);
        let allows_sasl =
            conf.flag("spark.network.crypto.saslFallback")? != Some(false) || engine.is_none();
        match (&self.secret_file, demanded) {
            (Some(_), Some(false)) => {
                Err(invalid("--spark-secret-file contradicts spark.authenticate=false"))
            }
            (Some(file), _) => Ok(Some(Policy { secret: read_secret(file)?, engine, allows_sasl })),
            (None, _) if demanded == Some(true) || engine.is_some() => {
                Err(invalid("authentication and encryption need --spark-secret-file"))
            }
            (None, _) => Ok(None),
        }
    }
}

fn read_secret(file: &Path) -> Result<String> {
    let secret =
        String::from_utf8(blockyard_net::read_secret(file)?).ok().filter(|it| !it.is_empty());
    secret.ok_or_else(|| invalid(format!("{file:?} must hold Spark's secret, as text in UTF-8")))
}

fn tls(conf: &mut Conf<'_>) -> Result<Option<Arc<ServerConfig>>> {
    let files = conf.text("spark.ssl.rpc.privateKey").zip(conf.text("spark.ssl.rpc.certChain"));
    let (key, chain) = match (conf.flag("spark.ssl.rpc.enabled")?, files) {
        (Some(true), Some(files)) => files,
        (Some(false), _) | (None, None) => return Ok(None),
        _ => {
            return Err(invalid(
                "TLS needs spark.ssl.rpc.enabled=true, and PEM files as spark.ssl.rpc.privateKey and certChain",
            ));
        }
    };
    let read = |file: &str| {
        let path = expand_home(file.as_ref()).map_err(|error| invalid(error.to_string()))?;
        blockyard_net::read_secret(&path)
    };
    let unreadable =
        |file: &str, what: &str, error| invalid(format!("{file:?} has no {what} in PEM: {error}"));
    let key = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|it| unreadable(key, "unencrypted private key", it))?;
    let certificates = CertificateDer::pem_slice_iter(&read(chain)?).collect::<Result<_, _>>();
    let certificates = certificates.map_err(|it| unreadable(chain, "certificates", it))?;
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, and nor has Java 17")]
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = builder
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_no_client_auth().with_single_cert(certificates, key));
    config
        .map(|it| Some(it.into()))
        .map_err(|error| invalid(format!("cannot use {chain:?} and its key: {error}")))
}
