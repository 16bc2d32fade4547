//! Opening an object store by its URL, with the provider's usual environment variables.

use std::sync::Arc;

use blockyard_core::{ErrorKind, Result};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;

use super::ExternalStore;
use crate::fs::{FileSystem, RealFileSystem};

type Opened<T> = Result<T, Box<dyn std::error::Error>>;

impl ExternalStore {
    /// Opens `file:///path`, or with the feature `cloud` also `s3://`, `gs://` or `az://bucket/prefix`.
    /// The machine's metadata service is asked for credentials only with `ask_metadata_service`.
    pub fn open_url(url: &str, ask_metadata_service: bool) -> Result<Self> {
        let invalid = |why| ErrorKind::Invalid.because(format!("cannot use {url:?}: {why}"));
        let store = open(url.trim(), ask_metadata_service).map_err(invalid)?;
        Ok(Self { url: url.trim().trim_end_matches('/').into(), ..store })
    }
}

fn open(url: &str, ask_metadata_service: bool) -> Opened<ExternalStore> {
    let (scheme, rest) =
        url.split_once("://").ok_or("it must start with file://, s3://, gs:// or az://")?;
    if scheme.eq_ignore_ascii_case("file") {
        let path = url::Url::parse(url)?
            .to_file_path()
            .map_err(|()| "a directory is file:///its/whole/path")?;
        RealFileSystem.create_dir(&path)?;
        // The clean-up of empty directories stops at the root, so the object directory keeps its mode.
        let blocks =
            LocalFileSystem::new_with_prefix(super::local::create_object_directory(&path)?)?;
        let owner_records = Arc::new(LocalFileSystem::new_with_prefix(&path)?.with_fsync(true));
        return Ok(ExternalStore {
            objects: Arc::new(blocks.with_fsync(true).with_automatic_cleanup(true)),
            root: Default::default(),
            local_root: Some(path.into()),
            ..ExternalStore::new(owner_records, "")?
        });
    }
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    Ok(ExternalStore::new(
        cloud(&scheme.to_ascii_lowercase(), bucket, ask_metadata_service)?,
        prefix,
    )?)
}

#[cfg(not(feature = "cloud"))]
fn cloud(_: &str, _: &str, _: bool) -> Opened<Arc<dyn ObjectStore>> {
    Err("anything but file:// needs blockyard's feature `cloud`".into())
}

#[cfg(feature = "cloud")]
fn cloud(scheme: &str, bucket: &str, ask_metadata_service: bool) -> Opened<Arc<dyn ObjectStore>> {
    use std::time::Duration;

    use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
    use object_store::azure::MicrosoftAzureBuilder;
    use object_store::gcp::GoogleCloudStorageBuilder;
    use object_store::{ClientConfigKey, RetryConfig};

    // Any provider that the program has installed already is as good.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is small to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // The default keeps trying for three minutes.
    let retry = RetryConfig {
        max_retries: 5,
        retry_timeout: Duration::from_secs(10),
        ..Default::default()
    };
    let is_set =
        |name: &str| std::env::var(name).is_ok_and(|value| !["", "false", "0"].contains(&&*value));
    // Without one of these sets of variables, the client would turn to the metadata service by itself.
    let require = |sets: &[&str]| {
        if ask_metadata_service || sets.iter().any(|set| set.split(" and ").all(is_set)) {
            return Ok(());
        }
        Err(format!(
            "there are no credentials; set {}, or allow the machine's own with --external-metadata",
            sets[0]
        ))
    };
    Ok(match scheme {
        "s3" => {
            require(&[
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                "AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN",
                "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                "AWS_CONTAINER_CREDENTIALS_FULL_URI and AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            ])?;
            let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
            let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint];
            let plain = endpoints
                .iter()
                .filter_map(|key| builder.get_config_value(key))
                .any(|it| it.starts_with("http://"));
            Arc::new(
                builder
                    .with_config(
                        AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp),
                        plain.to_string(),
                    )
                    .build()?,
            )
        }
        "gs" => {
            require(&[
                "GOOGLE_APPLICATION_CREDENTIALS",
                "GOOGLE_SERVICE_ACCOUNT",
                "GOOGLE_SERVICE_ACCOUNT_PATH",
                "GOOGLE_SERVICE_ACCOUNT_KEY",
            ])?;
            Arc::new(
                GoogleCloudStorageBuilder::from_env()
                    .with_bucket_name(bucket)
                    .with_retry(retry)
                    .build()?,
            )
        }
        "az" => {
            require(&[
                "AZURE_STORAGE_ACCOUNT_KEY",
                "AZURE_STORAGE_ACCESS_KEY",
                "AZURE_STORAGE_SAS_TOKEN",
                "AZURE_CLIENT_ID and AZURE_TENANT_ID and AZURE_CLIENT_SECRET",
                "AZURE_CLIENT_ID and AZURE_TENANT_ID and AZURE_FEDERATED_TOKEN_FILE",
            ])?;
            Arc::new(
                MicrosoftAzureBuilder::from_env()
                    .with_container_name(bucket)
                    .with_retry(retry)
                    .build()?,
            )
        }
        _ => return Err("it must start with file://, s3://, gs:// or az://".into()),
    })
}
