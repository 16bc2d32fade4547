//! `blockyard bench`: a load tool.

mod load;

use std::path::PathBuf;
use std::time::Duration;

use blockyard::{
    Access, BlockManager, ErrorKind, Result, StorageLevel, Token, display_size, parse_size,
};
use clap::{Args, value_parser};

use self::load::{Load, Measurement};
use crate::client::Trust;
use crate::{output, signals};

#[derive(Args)]
pub struct Bench {
    /// Load this daemon, in an app of the bench's own that is removed afterwards. Its other blocks
    /// may be evicted [default: start a node]
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Where a node that the bench starts keeps its temporary directory
    #[arg(long, value_name = "PATH", default_value = ".", value_parser = crate::settings::parse_path(), conflicts_with = "connect")]
    dir: PathBuf,
    /// The sizes of blocks
    #[arg(long, value_delimiter = ',', default_value = "4KiB,1MiB", value_parser = parse_size)]
    size: Vec<u64>,
    /// The storage levels
    #[arg(long, value_delimiter = ',', default_value = "MEMORY_AND_DISK,DISK_ONLY,DURABLE")]
    level: Vec<StorageLevel>,
    /// How many calls are under way at a time
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    clients: u16,
    /// The most that is stored at a time
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = parse_size)]
    data: u64,
    /// How long each measurement lasts at most
    #[arg(long, default_value = "0.5", value_parser = parse_seconds)]
    seconds: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    trust: Trust,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    let refused = || ErrorKind::Invalid.because("give a number of seconds, up to a day");
    seconds.map(Duration::from_secs_f64).ok_or_else(refused)
}

impl Bench {
    #[tokio::main]
    pub async fn run(self) -> Result<()> {
        if self.size.iter().any(|&size| size > self.data) {
            return Err(ErrorKind::Invalid.because("--data must be at least as large as --size"));
        }
        let results = match &self.connect {
            Some(address) => {
                let yard = BlockManager::connect_with(address, self.trust.access()?).await?;
                self.measure("connected", &yard).await?
            }
            None => self.measure_own_node().await?,
        };
        if self.json {
            return output::json([serde_json::json!({ "results": results })]);
        }
        let heading = "MODE\tLEVEL\tSIZE\tCALL\tPER SECOND\tMB/S\tMEDIAN µs\t99% µs".to_owned();
        output::table([heading].into_iter().chain(results.iter().map(row)))
    }

    async fn measure_own_node(&self) -> Result<Vec<Measurement>> {
        let directory =
            tempfile::Builder::new().prefix("blockyard-bench-").tempdir_in(&self.dir)?;
        let node = BlockManager::open(directory.path()).await?;
        let mut results = self.measure("embedded", &node).await?;
        let access = Access::Token(Token::generate());
        let server = node.listen("127.0.0.1:0", access.clone()).await?;
        let client = BlockManager::connect_with(&server.address().to_string(), access).await?;
        results.extend(self.measure("connected", &client).await?);
        server.stop().await;
        node.close().await.map(|()| results)
    }

    async fn measure(&self, mode: &'static str, yard: &BlockManager) -> Result<Vec<Measurement>> {
        let yard = yard.app(format!("bench-{:016x}", fastrand::u64(..)))?;
        let (clients, data, time, mut results) =
            (self.clients, self.data, self.seconds, Vec::new());
        for (&level, &size) in self.level.iter().flat_map(|l| self.size.iter().map(move |s| (l, s)))
        {
            let load = Load { mode, level, size, clients, data, time };
            let measured = signals::interruptible(load.run(&yard)).await;
            let cleared = yard.clear().await;
            results.extend(measured?);
            cleared?;
        }
        Ok(results)
    }
}

fn row(result: &Measurement) -> String {
    let Measurement { mode, level, operation, per_second, median_us, p99_us, .. } = result;
    let (size, rate) = (display_size(result.size), result.bytes_per_second / 1e6);
    format!(
        "{mode}\t{level}\t{size}\t{operation}\t{per_second:.0}\t{rate:.0}\t{median_us:.1}\t{p99_us:.1}"
    )
}
