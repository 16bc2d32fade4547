//! The flags of a worker's Spark port.

use std::path::PathBuf;

use blockyard::Result;
use blockyard_spark::{Settings, SparkListener};
use clap::Args;

use crate::settings::parse_path;

/// Where the executors' registrations are kept, inside the worker's first directory.
const STATE_DIRECTORY: &str = "spark-executors";

#[derive(Args)]
#[command(next_help_heading = "Spark")]
pub struct SparkFlags {
    /// Serve Spark's shuffle protocol here, such as 127.0.0.1:7337 [default: off]
    #[arg(long, value_name = "ADDR", env = "BLOCKYARD_SPARK_LISTEN")]
    spark_listen: Option<String>,
    /// A directory under which executors may have their files; may be repeated [default: Spark's]
    #[arg(long, value_name = "PATH", env = "BLOCKYARD_SPARK_DIR", value_parser = parse_path(), requires = "spark_listen")]
    spark_dir: Vec<PathBuf>,
    /// The file with the value of spark.authenticate.secret
    #[arg(
        long,
        value_name = "PATH",
        env = "BLOCKYARD_SPARK_SECRET_FILE",
        value_parser = parse_path(),
        requires = "spark_listen"
    )]
    spark_secret_file: Option<PathBuf>,
    /// One of Spark's service-side settings, such as spark.network.crypto.enabled=true; may be repeated
    #[arg(long, value_name = "KEY=VALUE", env = "BLOCKYARD_SPARK_CONF", requires = "spark_listen")]
    spark_conf: Vec<String>,
}

impl SparkFlags {
    /// `None` if the port is off.
    pub async fn bind(
        &self,
        directories: &[PathBuf],
        insecure: bool,
    ) -> Result<Option<SparkListener>> {
        let Some(address) = self.spark_listen.as_ref().filter(|&address| address != "off") else {
            return Ok(None);
        };
        // The directories may come in another order than last time.
        let states = Vec::from_iter(directories.iter().map(|it| it.join(STATE_DIRECTORY)));
        let settings = Settings {
            state: states.iter().find(|state| state.exists()).unwrap_or(&states[0]).clone(),
            roots: self.spark_dir.clone(),
            secret_file: self.spark_secret_file.clone(),
            conf: self.spark_conf.clone(),
            insecure,
        };
        SparkListener::bind(address, &settings).await.map(Some)
    }
}
