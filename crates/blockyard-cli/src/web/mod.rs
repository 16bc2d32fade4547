//! A daemon's HTTP port: the dashboard, `/metrics` and `/healthz`. Nothing on it changes anything.

mod charts;
mod door;
mod guard;
mod metrics;
mod pages;
mod subject;
mod views;

use std::sync::{Arc, OnceLock};

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Router, middleware};
use blockyard::{Access, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use self::charts::Samples;
use self::guard::Guard;
pub use self::subject::Subject;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7480";

/// The port at work. Dropping it closes it.
pub struct Web {
    site: Arc<Site>,
    tasks: JoinSet<()>,
}

#[derive(Default)]
struct Site {
    /// The port answers before the daemon has started, which may take long.
    subject: OnceLock<Subject>,
    samples: Mutex<Samples>,
}

impl Site {
    fn subject(&self) -> Result<&Subject> {
        let why = "the daemon is starting, or is waiting for its master";
        self.subject.get().ok_or_else(|| ErrorKind::Unavailable.because(why))
    }
}

impl Web {
    /// Listens on `address`, or else on the default one.
    pub async fn start(address: Option<&str>, access: &Access) -> Result<Self> {
        let guarded = matches!(access, Access::Insecure | Access::Secret(_));
        let risk = (!guarded).then_some("see every block's name; give a --secret-file");
        let listener = match blockyard_net::bind(address.unwrap_or(DEFAULT_ADDRESS), risk).await {
            // A second daemon on a machine should not fail for a port that nobody has asked for.
            Err(_) if address.is_none() => blockyard_net::bind("127.0.0.1:0", risk).await?,
            listener => listener.map_err(|error| error.context("--http"))?,
        };
        let (address, site) = (listener.local_addr()?, Arc::<Site>::default());
        let asset = |kind, text| get(move || async move { ([(header::CONTENT_TYPE, kind)], text) });
        let routes = Router::new()
            .merge(pages::routes())
            .route(guard::METRICS_PATH, get(metrics::answer))
            .route(guard::HEALTH_PATH, get(health))
            .route("/style.css", asset("text/css", include_str!("../../assets/style.css")))
            .route("/live.js", asset("text/javascript", include_str!("../../assets/live.js")))
            .route("/icon.svg", asset("image/svg+xml", include_str!("../../assets/icon.svg")))
            .layer(middleware::from_fn_with_state(
                Arc::new(Guard::new(address, access)?),
                guard::check,
            ))
            .with_state(Arc::clone(&site));
        let mut tasks = JoinSet::new();
        tasks.spawn(door::serve(listener, routes));
        tracing::info!("the dashboard is at http://{address}/");
        Ok(Self { site, tasks })
    }

    /// Gives it the daemon to show, once that has started.
    pub fn show(&mut self, subject: Subject) {
        self.site.subject.get_or_init(|| subject);
        self.tasks.spawn(charts::keep_sampling(Arc::clone(&self.site)));
    }
}

async fn health(State(site): State<Arc<Site>>) -> impl IntoResponse {
    match site.subject().map(Subject::is_in_service) {
        Ok(true) => (StatusCode::OK, "ok\n"),
        Ok(false) => (StatusCode::SERVICE_UNAVAILABLE, "the worker has no master\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
    }
}
