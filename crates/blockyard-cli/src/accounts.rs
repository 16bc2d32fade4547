//! `blockyard apps`, `quota`, `memory` and `events`.

use blockyard::{
    AppStatus, BlockId, BlockKey, Footprint, Incident, IncidentFilter, IncidentKind, MemoryStatus,
    Result, display_size, parse_size,
};
use clap::Args;
use serde_json::json;

use crate::client::Connection;
use crate::{json, output, words};

#[derive(Args)]
pub struct Apps {
    /// Print a JSON object for each app
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Apps {
    pub fn run(self) -> Result<()> {
        let apps = self.connection.open()?.apps()?;
        if self.json {
            return output::json(apps.iter().map(json::app));
        }
        let heading = "APP\tGROUP\tBLOCKS\tSIZE\tMEMORY\tDISK\tEXTERNAL\tLEVEL OR QUOTA";
        output::listing(heading, apps.iter().flat_map(app_rows))
    }
}

fn app_rows(AppStatus { app, quota, footprint, groups }: &AppStatus) -> Vec<String> {
    let sizes = |it: &Footprint| {
        let sizes = [it.size, it.memory_bytes, it.disk_bytes, it.external_bytes];
        sizes.map(|size| display_size(size).to_string()).join("\t")
    };
    let quota = quota.map_or("no quota".to_owned(), |limit| display_size(limit).to_string());
    let all = format!("{app}\tall\t{}\t{}\t{quota}", footprint.blocks, sizes(footprint));
    let groups = groups.iter().map(|it| {
        let (name, blocks, level) = (words::group(it), words::blocks_of(it), words::level(it));
        format!("{app}\t{name}\t{blocks}\t{}\t{level}", sizes(&it.footprint))
    });
    [all].into_iter().chain(groups).collect()
}

#[derive(Args)]
pub struct Quota {
    /// The new limit, such as 10GiB, or none for what the master's settings say
    #[arg(value_name = "SIZE", value_parser = parse_limit)]
    limit: Option<Limit>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone)]
struct Limit(Option<u64>);

fn parse_limit(text: &str) -> Result<Limit> {
    (!text.eq_ignore_ascii_case("none")).then(|| parse_size(text)).transpose().map(Limit)
}

impl Quota {
    pub fn run(self) -> Result<()> {
        let (yard, app) = (self.connection.open()?, &self.connection.app);
        let blockyard::Quota { limit, used } = match self.limit {
            Some(Limit(limit)) => yard.set_quota(limit)?,
            None => yard.quota()?,
        };
        if self.json {
            return output::json([json!({"app": app.as_str(), "limit": limit, "used": used})]);
        }
        let of =
            limit.map_or(", and no quota".to_owned(), |it| format!(" of {}", display_size(it)));
        output::lines([format!("app \"{app}\" has {}{of}", display_size(used))])
    }
}

#[derive(Args)]
pub struct Memory {
    /// Only the holders of this block
    name: Option<BlockId>,
    /// Print a JSON object for each worker
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Memory {
    pub fn run(self) -> Result<()> {
        let yard = self.connection.open()?;
        let workers = self.name.map_or_else(|| yard.memory(), |name| yard.holders_of(name))?;
        if self.json {
            return output::json(workers.iter().map(json::memory));
        }
        let parts = workers.iter().map(|it| {
            let parts = [it.cached, it.pinned, it.working, it.in_flight, it.bookkeeping, it.limit];
            format!(
                "{}\t{}",
                it.worker,
                parts.map(|part| display_size(part).to_string()).join("\t")
            )
        });
        let heading = "WORKER\tCACHED\tPINNED\tWORKING\tIN FLIGHT\tBOOKKEEPING\tBUDGET";
        output::table([heading.to_owned()].into_iter().chain(parts))?;
        let mut holders = Vec::from_iter(workers.iter().flat_map(holder_rows));
        holders.insert(
            0,
            match holders.is_empty() {
                true => "\nNobody holds a pin or a reservation.".to_owned(),
                false => "\nWORKER\tHOLDER\tHOLDS\tSIZE\tSINCE\tLARGEST".to_owned(),
            },
        );
        output::table(holders)
    }
}

fn holder_rows(
    MemoryStatus { worker, holders, .. }: &MemoryStatus,
) -> impl Iterator<Item = String> {
    holders.iter().map(move |it| {
        let (holds, size) = (words::holds(it), display_size(it.bytes));
        let since = it.since.map_or_default(|since| words::age(&since));
        let blocks = Vec::from_iter(it.blocks.iter().map(BlockKey::to_string)).join(", ");
        format!("{worker}\t{}\t{holds}\t{size}\t{since}\t{blocks}", it.who)
    })
}

#[derive(Args)]
pub struct Events {
    /// Only what has happened to this block, which need not exist any more
    name: Option<BlockId>,
    /// Only evicted, refused, expired, removed, corrupt, repaired, worker-joined, worker-lost, disk-failed or lost
    #[arg(long)]
    kind: Option<IncidentKind>,
    /// The latest so many of each kind
    #[arg(long, value_name = "N", default_value_t = IncidentFilter::default().limit)]
    limit: usize,
    /// Print a JSON object for each event
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Events {
    pub fn run(self) -> Result<()> {
        let block = self.name.map(|id| BlockKey { app: self.connection.app.clone(), id });
        let filter = IncidentFilter { kind: self.kind, block, limit: self.limit };
        let incidents = self.connection.open()?.incidents(&filter)?;
        let in_order = incidents.iter().rev();
        if self.json {
            return output::json(in_order.map(json::incident));
        }
        let rows = in_order.map(|Incident { time, kind, worker, blocks, reason }| {
            let blocks = blocks.as_ref().map_or_default(ToString::to_string);
            format!("{time}\t{kind}\t{worker}\t{blocks}\t{reason}")
        });
        output::listing("TIME\tEVENT\tWORKER\tBLOCKS\tREASON", rows)
    }
}
