//! A cached frame: a table whose rows are computed by the first query that reads them.
//!
//! That query only starts the *run*, which then belongs to the table. So a query that ends early leaves
//! nothing half done, and others that come meanwhile read along.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use blockyard::{BlockManager, Durability, PutOptions};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Column, Statistics, exec_datafusion_err, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::session_state::{CacheFactory, SessionState};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::physical_expr::projection::ProjectionMapping;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use uuid::Uuid;

use crate::columns::{Columns, Naming, Pins, dropped};
use crate::frame::Frame;
use crate::scan::ScanExec;
use crate::{Blockyard, failure};

/// How long a cluster keeps the blocks of a process that has died.
const LEASE: Duration = Duration::from_secs(300);
const RENEWAL_PERIOD: Duration = Duration::from_secs(30);

impl CacheFactory for Blockyard {
    fn create(&self, source: LogicalPlan, _: &SessionState) -> Result<LogicalPlan> {
        plan(self, source)
    }
}

/// A scan of a new cached frame, with the names and the qualifiers that `source` gives its columns.
pub(crate) fn plan(blockyard: &Blockyard, source: LogicalPlan) -> Result<LogicalPlan> {
    let (mut taken, mut fields, mut columns) = (HashSet::new(), Vec::new(), Vec::new());
    for (qualifier, field) in source.schema().iter() {
        // A join may have two columns of one name, and a table cannot.
        let mut name = field.name().clone();
        while !taken.insert(name.clone()) {
            name.push('\'');
        }
        let column = Expr::Column(Column::new_unqualified(&name));
        columns.push(column.alias_qualified(qualifier.cloned(), field.name()));
        fields.push(field.as_ref().clone().with_name(name));
    }
    let schema = Schema::new_with_metadata(fields, source.schema().metadata().clone()).into();
    let table =
        CachedFrame { blockyard: blockyard.clone(), source, schema, run: Default::default() };
    // DataFusion takes two scans for equal if their names and schemas are, whatever their providers.
    let name = format!("cached_{}", Uuid::new_v4().simple());
    LogicalPlanBuilder::scan(name, provider_as_source(Arc::new(table)), None)?
        .project(columns)?
        .build()
}

struct CachedFrame {
    blockyard: Blockyard,
    source: LogicalPlan,
    schema: SchemaRef,
    run: tokio::sync::Mutex<Option<Arc<Run>>>,
}

/// One computation of a cached frame. Dropping it ends that, and removes the blocks.
struct Run {
    frame: Arc<Frame>,
    estimate: Statistics,
    chunk_len: usize,
    unstarted: Mutex<Option<Start>>,
    _wanted: oneshot::Sender<()>,
}

/// A run's plan, and what tells it that it is no longer wanted.
type Start = (Arc<dyn ExecutionPlan>, oneshot::Receiver<()>);

/// A query's hold on a run.
pub(crate) struct Use {
    run: Arc<Run>,
    _pins: Option<Arc<Pins>>,
}

#[async_trait]
impl TableProvider for CachedFrame {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    /// The session is the query's. To keep the one that the frame came from would make a cycle, once the
    /// frame is in its catalog.
    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut latest = self.run.lock().await;
        let hold = match latest.as_ref().map(Run::hold) {
            Some(Ok(hold)) => hold,
            _ => latest.insert(self.new_run(session).await?).hold()?,
        };
        ScanExec::plan(Arc::clone(&hold.run.frame), projection, Some(hold))
    }
}

impl CachedFrame {
    async fn new_run(&self, session: &dyn Session) -> Result<Arc<Run>> {
        let (plan, schema) = (session.create_physical_plan(&self.source).await?, self.schema());
        if plan.boundedness().is_unbounded() {
            return plan_err!("a frame that never ends cannot be cached");
        }
        // The plan's properties, with the table's names.
        let physical = plan.schema();
        let renamed = schema.fields().iter().enumerate().map(|(at, field)| {
            let column =
                datafusion::physical_expr::expressions::Column::new(physical.field(at).name(), at);
            (Arc::new(column) as _, field.name().clone())
        });
        let (mapping, known) =
            (ProjectionMapping::try_new(renamed, &physical)?, plan.equivalence_properties());
        let properties = plan.properties().as_ref().clone();
        let properties = properties
            .with_eq_properties(known.project(&mapping, Arc::clone(&schema)))
            .with_partitioning(plan.output_partitioning().project(&mapping, known));

        let Blockyard { yard, level, views, budget, .. } = &self.blockyard;
        let stays_here =
            budget.is_some() && level.copies() == 1 && level.durability() < Durability::External;
        let app = format!("datafusion cache {}", Uuid::new_v4().simple());
        let (yard, options) = (yard.app(app).map_err(failure)?, PutOptions::from(*level));
        let options = if stays_here { options.temporary() } else { options };
        let columns = Columns::new(yard, schema, Naming::Cached, options, views);
        let estimate = StatisticsContext::new().compute(&*plan, &StatisticsArgs::new())?;
        let (_wanted, unwanted) = oneshot::channel();
        Ok(Arc::new(Run {
            frame: Arc::new(Frame::new(columns, Arc::new(properties))),
            // An exact one would answer `count(*)` without the frame being computed.
            estimate: Arc::unwrap_or_clone(estimate).to_inexact(),
            chunk_len: self.blockyard.chunk_len(plan.output_partitioning().partition_count()),
            unstarted: Mutex::new(Some((plan, unwanted))),
            _wanted,
        }))
    }
}

impl fmt::Debug for CachedFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachedFrame").field("blockyard", &self.blockyard).finish_non_exhaustive()
    }
}

impl Run {
    /// It fails if the run is of no more use. Any query that has it fails then too, so none can mix the
    /// rows of two runs.
    fn hold(self: &Arc<Self>) -> Result<Use> {
        self.frame.check()?;
        let options = &self.frame.columns.options;
        let may_be_dropped =
            options.private && options.level.durability() == Durability::Disposable;
        let pins = may_be_dropped.then(|| self.pin_all()).transpose();
        Ok(Use { run: Arc::clone(self), _pins: pins.map_err(|error| self.frame.fail(error))? })
    }

    /// Pins the blocks so far, and those that are written while the result lives.
    fn pin_all(&self) -> Result<Arc<Pins>> {
        let columns = &self.frame.columns;
        let mut shared = columns.pins.lock();
        if let Some(pins) = shared.upgrade() {
            return Ok(pins);
        }
        let progress = self.frame.progress.borrow();
        let chunks = progress.partitions.iter().flat_map(|partition| &partition.chunks);
        let names = chunks.flat_map(|it| {
            (0..columns.schema.fields().len()).map(|at| columns.name(it.number, at))
        });
        let blocks = names.map(|name| columns.yard.get_cached(name)).collect::<Option<_>>();
        let pins = Arc::new(Pins::new(blocks.ok_or_else(|| failure(dropped()))?));
        *shared = Arc::downgrade(&pins);
        Ok(pins)
    }
}

impl Use {
    pub(crate) fn estimate(&self) -> Statistics {
        self.run.estimate.clone()
    }

    /// Starts the run, unless that has been done.
    pub(crate) fn start(&self, task: Arc<TaskContext>) {
        let Run { frame, chunk_len, unstarted, .. } = &*self.run;
        let Some((plan, unwanted)) = unstarted.lock().take() else { return };
        let (keeper, chunk_len) = (Keeper(Arc::clone(frame)), *chunk_len);
        tokio::spawn(async move {
            tokio::select! {
                _ = unwanted => {}
                () = keeper.fill_and_keep(plan, task, chunk_len) => {}
            }
            keeper.clear().await;
        });
    }
}

/// Looks after a run's blocks.
struct Keeper(Arc<Frame>);

impl Keeper {
    /// It returns only if the run has failed.
    async fn fill_and_keep(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        task: Arc<TaskContext>,
        chunk_len: usize,
    ) {
        let (Self(frame), Columns { yard, options, .. }) = (self, &self.0.columns);
        let fill = async {
            if !options.private {
                yard.keep_app_for(LEASE).await.map_err(failure)?;
            }
            frame.fill(plan, task, chunk_len).await?;
            drop(frame.progress.subscribe().wait_for(|progress| progress.failure.is_some()).await);
            Ok(())
        };
        tokio::select! {
            ended = fill => drop(ended.map_err(|error| frame.fail(error))),
            () = keep_renewing(yard), if !options.private => {}
        }
    }

    async fn clear(self) {
        self.0.writers_stopped().await;
        // What this leaves goes with the store, or with the lease.
        let _ = self.0.columns.yard.clear().await;
    }
}

/// A runtime that shuts down drops its tasks, and queries on another would wait for ever.
impl Drop for Keeper {
    fn drop(&mut self) {
        if self.0.statistics(None).is_none() {
            self.0.fail(exec_datafusion_err!(
                "the runtime that was computing a cached frame has stopped"
            ));
        }
    }
}

async fn keep_renewing(yard: &BlockManager) {
    loop {
        tokio::time::sleep(RENEWAL_PERIOD).await;
        // The lease outlasts several failures.
        let _ = yard.keep_app_for(LEASE).await;
    }
}
