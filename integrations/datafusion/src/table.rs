//! Named tables. A table is its columns' blocks, and a manifest under its own name that is put last.
//! `docs/formats.md` gives the manifest.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use blockyard::{Block, ErrorKind, Lifetime, PutOptions, TypeDescription, Writer};
use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{
    DFSchema, ScalarValue, Statistics, TableReference, exec_datafusion_err, plan_err,
};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use datafusion::prelude::DataFrame;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::columns::{Chunk, Columns, Naming};
use crate::frame::{Frame, Partition, Progress};
use crate::scan::ScanExec;
use crate::summary::ColumnSummary;
use crate::{Blockyard, failure};

const DESCRIPTION: &str = "arrow table 1";
/// The key in the manifest's schema under which its JSON is.
const KEY: &str = "blockyard.table";
/// What follows a table's name in those of its columns' blocks.
const PARTS: &str = "#part-";
const CONCURRENT_REMOVALS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// It has a random part, so that no reader can mix two tables of one name.
    prefix: String,
    partitions: Vec<Vec<Chunk>>,
    columns: Vec<ManifestColumn>,
    /// How each partition is sorted.
    order: Vec<SortKey>,
}

#[derive(Serialize, Deserialize)]
struct ManifestColumn {
    nullable: bool,
    nulls: usize,
    bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct SortKey {
    column: usize,
    descending: bool,
    nulls_first: bool,
}

impl Blockyard {
    /// Computes a frame now, and stores it as a table, at a level or with options such as a time to live.
    /// Nobody sees the table before it is whole. If the name is taken, that is a conflict.
    pub async fn persist(
        &self,
        name: &str,
        frame: DataFrame,
        options: impl Into<PutOptions>,
    ) -> Result<()> {
        let schema = Arc::clone(frame.schema().inner());
        DFSchema::try_from_qualified_schema(name, &schema)?;
        let (task, plan) = (Arc::new(frame.task_ctx()), frame.create_physical_plan().await?);
        if plan.boundedness().is_unbounded() {
            return plan_err!("a frame that never ends cannot be stored");
        }
        // All its blocks expire together.
        let options: PutOptions = options.into();
        let lifetime = options.least_copies().map(|_| Lifetime::Until(options.lifetime.expiry()));
        let options = PutOptions { lifetime: lifetime.map_err(failure)?, len: None, ..options };
        let Some(mut writer) = self.take_free_name(name, options.clone()).await.map_err(failure)?
        else {
            return Err(failure(
                ErrorKind::Conflict.because(format!("{name:?} exists; drop it first")),
            ));
        };
        let prefix = format!("{name}{PARTS}{:016x}-", Uuid::new_v4().as_u64_pair().1);
        let (expiry, columns) =
            (options.lifetime.expiry(), self.columns(schema, prefix.clone(), options));
        let frame = Arc::new(Frame::new(columns, Arc::clone(plan.properties())));
        let chunk_len = self.chunk_len(plan.output_partitioning().partition_count());
        let mut cleanup =
            Cleanup { unfinished: Some((self.clone(), name.to_owned(), Arc::clone(&frame))) };
        let stored = async {
            frame.fill(plan, task, chunk_len).await?;
            if expiry.has_passed() {
                return plan_err!("{name:?} took longer to compute than its time to live");
            }
            writer.write(encode(&frame, prefix)?).await.map_err(failure)?;
            writer.finish().await.map_err(failure)
        };
        let stored = stored.await;
        if stored.is_err() {
            self.remove_unfinished(name, &frame).await;
        }
        cleanup.unfinished = None;
        stored.map(drop)
    }

    async fn remove_unfinished(&self, name: &str, frame: &Frame) {
        frame.writers_stopped().await;
        let _ = self.take_free_name(name, PutOptions::default()).await;
    }

    /// The table of this name, to register in a session or to read from.
    pub async fn table(&self, name: &str) -> Result<Arc<dyn TableProvider>> {
        let absent = || ErrorKind::NotFound.because(format!("there is no table {name:?}"));
        let manifest = self.manifest(name).await.and_then(|it| it.ok_or_else(absent));
        let (frame, prefix) = self.decode(&manifest.map_err(failure)?)?;
        let frame = Arc::new(frame);
        let source = provider_as_source(Arc::new(Table { frame: Arc::clone(&frame), plan: None }));
        let plan = LogicalPlanBuilder::scan(TableReference::bare(prefix), source, None)?.build()?;
        Ok(Arc::new(Table { frame, plan: Some(plan) }))
    }

    /// Removes a table, and says whether there was one. It also removes what a persist that was killed
    /// has left under the name.
    pub async fn drop_table(&self, name: &str) -> Result<bool> {
        let dropped = async {
            let existed = self.manifest(name).await?.is_some() && self.yard.remove(name).await?;
            self.take_free_name(name, PutOptions::default()).await.map(|_| existed)
        };
        dropped.await.map_err(failure)
    }

    async fn manifest(&self, name: &str) -> blockyard::Result<Option<Block>> {
        let Some(reader) = self.yard.reader(name, ..).await? else { return Ok(None) };
        if reader.type_description().as_bytes() != DESCRIPTION.as_bytes() {
            return Err(
                ErrorKind::Invalid.because(format!("{name:?} is a block, and no {DESCRIPTION:?}"))
            );
        }
        reader.rest().await.map(Some)
    }

    /// The manifest's writer, unless the name holds a block. Whoever has it knows that any columns under
    /// the name belong to nobody, so they are removed here.
    async fn take_free_name(
        &self,
        name: &str,
        options: PutOptions,
    ) -> blockyard::Result<Option<Writer>> {
        let options = options.with_type_description(TypeDescription::new(DESCRIPTION)?);
        let writer = self.yard.writer(name, options).await?;
        if writer.exists() {
            return Ok(None);
        }
        let prefix = format!("{name}{PARTS}");
        let mut left =
            Vec::from_iter(self.yard.list(&prefix).await?.into_iter().map(|block| block.id));
        left.retain(|id| is_column(&id.as_str()[prefix.len()..]));
        let removals = stream::iter(left).map(|id| self.yard.remove(id));
        removals.buffer_unordered(CONCURRENT_REMOVALS).try_collect::<Vec<_>>().await?;
        Ok(Some(writer))
    }

    fn columns(&self, schema: SchemaRef, prefix: String, options: PutOptions) -> Columns {
        Columns::new(self.yard.clone(), schema, Naming::Table(prefix), options, &self.views)
    }

    /// The frame of a manifest, and the prefix of its columns' blocks.
    fn decode(&self, block: &[u8]) -> Result<(Frame, String)> {
        let malformed = || exec_datafusion_err!("a table's manifest is malformed");
        let bounds = StreamReader::try_new(block, None)?.next().ok_or_else(malformed)??;
        let mut metadata = bounds.schema().metadata().clone();
        let json = metadata.remove(KEY).ok_or_else(malformed)?;
        let Manifest { prefix, partitions, columns, order } =
            serde_json::from_str(&json).map_err(|_| malformed())?;
        if columns.len() != bounds.num_columns()
            || bounds.num_rows() != 2
            || order.iter().any(|key| key.column >= columns.len())
        {
            return Err(malformed());
        }
        let fields = bounds.schema_ref().fields().iter().zip(&columns);
        let fields = Vec::from_iter(
            fields.map(|(field, it)| Field::clone(field).with_nullable(it.nullable)),
        );
        let schema = Arc::new(Schema::new_with_metadata(fields, metadata));
        let order = order.iter().map(|&SortKey { column, descending, nulls_first }| {
            let column = Arc::new(Column::new(schema.field(column).name(), column));
            PhysicalSortExpr::new(column, SortOptions { descending, nulls_first })
        });
        let properties = PlanProperties::new(
            EquivalenceProperties::new_with_orderings(Arc::clone(&schema), [order]),
            // Another release of DataFusion may hash differently.
            Partitioning::UnknownPartitioning(partitions.len()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let summary = |(&ManifestColumn { nulls, bytes, .. }, values): (_, &ArrayRef)| {
            let value = |row| ScalarValue::try_from_array(values, row);
            let bounds = (values.logical_null_count() == 0).then(|| Ok([value(0)?, value(1)?]));
            bounds.transpose().map(|bounds| ColumnSummary { nulls, bytes, bounds })
        };
        let columns = columns.iter().zip(bounds.columns()).map(summary).collect::<Result<_>>()?;
        let partitions =
            partitions.into_iter().map(|chunks| Partition { chunks, complete: true }).collect();
        let frame = Frame::new(
            self.columns(schema, prefix.clone(), PutOptions::default()),
            Arc::new(properties),
        );
        frame.progress.send_replace(Progress { partitions, columns, failure: None });
        Ok((frame, prefix))
    }
}

/// Removes the columns of a `persist` whose future is dropped.
struct Cleanup {
    unfinished: Option<(Blockyard, String, Arc<Frame>)>,
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        if let Some((blockyard, name, frame)) = self.unfinished.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { blockyard.remove_unfinished(&name, &frame).await });
        }
    }
}

/// Whether it is the random part, a chunk and a column, and so no name that a user has chosen.
fn is_column(rest: &str) -> bool {
    rest.split(['-', '.']).map(|part| u64::from_str_radix(part, 16).is_ok()).eq([true; 3])
        && rest.find('-') == Some(16)
}

fn encode(frame: &Frame, prefix: String) -> Result<Vec<u8>> {
    let (schema, progress) = (&frame.columns.schema, frame.progress.borrow());
    let (mut fields, mut columns, mut bounds) = (Vec::new(), Vec::new(), Vec::new());
    for (field, it) in schema.fields().iter().zip(&progress.columns) {
        fields.push(Field::clone(field).with_nullable(true));
        columns.push(ManifestColumn {
            nullable: field.is_nullable(),
            nulls: it.nulls,
            bytes: it.bytes,
        });
        let unknown = || Ok(new_null_array(field.data_type(), 2));
        bounds.push(it.bounds.clone().map_or_else(unknown, ScalarValue::iter_to_array)?);
    }
    let order = frame.properties.output_ordering().into_iter().flat_map(|order| order.iter());
    let order = order.map_while(|PhysicalSortExpr { expr, options }| {
        let SortOptions { descending, nulls_first } = *options;
        Some(SortKey { column: expr.downcast_ref::<Column>()?.index(), descending, nulls_first })
    });
    let partitions = progress.partitions.iter().map(|partition| partition.chunks.clone()).collect();
    let manifest = Manifest { prefix, partitions, columns, order: order.collect() };
    let mut metadata: HashMap<_, _> = schema.metadata().clone().into();
    metadata.insert(KEY.to_owned(), serde_json::to_string(&manifest).expect("its keys are text"));

    let schema = Arc::new(Schema::new_with_metadata(fields, metadata));
    let (mut writer, rows) = (
        StreamWriter::try_new(Vec::new(), &schema)?,
        RecordBatchOptions::new().with_row_count(Some(2)),
    );
    writer.write(&RecordBatch::try_new_with_options(schema, bounds, &rows)?)?;
    Ok(writer.into_inner()?)
}

struct Table {
    frame: Arc<Frame>,
    /// A scan of the table under a name that no other table has, which DataFusion puts in this one's place.
    /// It takes two scans for equal if their names and schemas are, and `read_table` names all alike.
    plan: Option<LogicalPlan>,
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.frame.columns.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        self.plan.as_ref().map(Cow::Borrowed)
    }

    fn statistics(&self) -> Option<Statistics> {
        self.frame.statistics(None)
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        ScanExec::plan(Arc::clone(&self.frame), projection, None)
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("schema", &self.frame.columns.schema).finish_non_exhaustive()
    }
}
