//! The names that SQL can use.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Context;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::view::ViewTable;
use datafusion::catalog::{CatalogProvider, MemTable, SchemaProvider, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;
use lakefeed_lake::Table;
use parking_lot::Mutex;

use crate::error::external;
use crate::scan::LakeTable;
use crate::types::{conform, sql_schema};
use crate::{Reference, Session, SqlError, parse};

type Compute = Arc<dyn Fn() -> anyhow::Result<RecordBatch> + Send + Sync>;

type History = Arc<dyn Fn(&str, &str) -> anyhow::Result<Table> + Send + Sync>;

#[derive(Clone)]
enum Entry {
    Table { table: Table, key: Vec<String> },
    View(Arc<str>),
    Computed(SchemaRef, Compute),
}

/// All that a plan depends on in a name.
#[derive(PartialEq)]
pub(crate) enum Definition {
    /// With the logarithm of its rows, which decide the order of joins.
    Table(SchemaRef, Option<u32>),
    Columns(SchemaRef),
    View(Arc<str>),
}

/// Tables and views by their `schema.name`. Cheap to clone. Adding a name again replaces it.
#[derive(Clone, Default)]
pub struct Catalog {
    entries: Arc<BTreeMap<String, Entry>>,
    history: Option<History>,
}

impl Catalog {
    /// `key` lists columns that are known to be unique together, or is empty.
    pub fn add_table(&mut self, name: impl Into<String>, table: Table, key: &[String]) {
        self.add(name.into(), Entry::Table { table, key: key.to_vec() });
    }

    pub fn add_view(&mut self, name: impl Into<String>, sql: impl AsRef<str>) {
        self.add(name.into(), Entry::View(sql.as_ref().into()));
    }

    /// A table whose rows are made each time a query reads it.
    pub fn add_computed(
        &mut self,
        name: impl Into<String>,
        schema: SchemaRef,
        rows: impl Fn() -> anyhow::Result<RecordBatch> + Send + Sync + 'static,
    ) {
        self.add(name.into(), Entry::Computed(schema, Arc::new(rows)));
    }

    /// Allows `FOR SYSTEM_TIME AS OF`. `find` gets a table's name and the time as it was written,
    /// and may block.
    pub fn set_history(
        &mut self,
        find: impl Fn(&str, &str) -> anyhow::Result<Table> + Send + Sync + 'static,
    ) {
        self.history = Some(Arc::new(find));
    }

    /// Only tables that are in the catalog now have a past, so it shows no more than the present.
    pub(crate) fn past_table(&self, name: &str, when: &str) -> anyhow::Result<Table> {
        let find =
            self.history.as_ref().context("AS OF is for queries, not for models or views")?;
        self.table(name).with_context(|| format!("there is no stored table {name}"))?;
        find(name, when)
    }

    fn add(&mut self, name: String, entry: Entry) {
        Arc::make_mut(&mut self.entries).insert(name, entry);
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.keyed_table(name).map(|(table, _)| table)
    }

    pub(crate) fn keyed_table(&self, name: &str) -> Option<(&Table, &[String])> {
        match self.entries.get(name)? {
            Entry::Table { table, key } => Some((table, key)),
            _ => None,
        }
    }

    pub(crate) fn definition(&self, name: &str) -> Option<Definition> {
        Some(match self.entries.get(name)? {
            Entry::Table { table, .. } => {
                Definition::Table(table.schema().clone(), table.rows().checked_ilog2())
            }
            Entry::Computed(schema, _) => Definition::Columns(schema.clone()),
            Entry::View(sql) => Definition::View(sql.clone()),
        })
    }

    /// Refuses a name that is not here, and suggests the one that was likely meant.
    pub(crate) fn check(&self, reference: &Reference) -> Result<(), SqlError> {
        let name = reference.name.strip_prefix("lakefeed.").filter(|rest| rest.contains('.'));
        let name = name.unwrap_or(&reference.name);
        if self.entries.contains_key(name) || name.starts_with("information_schema.") {
            return Ok(());
        }
        let distance = |known: &&String| match known.split_once('.') {
            Some((_, table)) if table == name => 0,
            _ => strsim::damerau_levenshtein(known, name),
        };
        let nearest = self.entries.keys().min_by_key(distance).filter(|known| distance(known) <= 3);
        let hint = nearest.map(|known| format!("; did you mean {known}?")).unwrap_or_default();
        let message = format!("there is no table {name}{hint}");
        Err(SqlError { message, place: Some(reference.place()) })
    }
}

/// Shows a catalog, or one schema of it, to DataFusion.
#[derive(Clone)]
pub(crate) struct Provider {
    pub session: Session,
    pub catalog: Catalog,
    /// The views that are being expanded, outermost first.
    pub views: Vec<String>,
    pub schema: String,
    /// Every name that planning has asked for.
    pub resolved: Arc<Mutex<Vec<String>>>,
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.catalog.entries.keys()).finish()
    }
}

impl Provider {
    pub(crate) fn new(session: &Session, catalog: &Catalog) -> Self {
        let (session, catalog) = (session.clone(), catalog.clone());
        Self {
            session,
            catalog,
            views: Vec::new(),
            schema: String::new(),
            resolved: Arc::default(),
        }
    }

    fn entry(&self, table: &str) -> Option<&Entry> {
        self.catalog.entries.get(&format!("{}.{table}", self.schema))
    }

    fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.catalog.entries.keys().filter_map(|name| name.split_once('.'))
    }

    /// What a name stands for, unless it is a view.
    pub(crate) fn scannable(&self, name: &str) -> Option<Arc<dyn TableProvider>> {
        let zone = self.session.zone();
        Some(match self.catalog.entries.get(name)? {
            Entry::View(_) => return None,
            Entry::Table { table, .. } => Arc::new(LakeTable::new(table.clone(), zone)),

            Entry::Computed(schema, rows) => {
                Arc::new(Computed { schema: sql_schema(schema, zone), rows: rows.clone() })
            }
        })
    }

    async fn view(&self, name: String, sql: &str) -> Result<ViewTable, SqlError> {
        if self.views.contains(&name) {
            return Err(SqlError::new(format!("the view {name} reads itself")));
        }
        let mut inner = self.clone();
        inner.views.push(name.clone());
        inner.catalog.history = None;
        let planned = async { inner.plan_select(parse::select(sql)?).await };
        match planned.await {
            Ok((_, plan)) => Ok(ViewTable::new(plan, Some(sql.to_owned()))),
            Err(error) => Err(SqlError::new(format!("in the view {name}: {error}"))),
        }
    }
}

impl CatalogProvider for Provider {
    fn schema_names(&self) -> Vec<String> {
        self.names().map(|(schema, _)| schema.to_owned()).unique().collect()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        Some(Arc::new(Self { schema: name.to_owned(), ..self.clone() }))
    }
}

#[async_trait]
impl SchemaProvider for Provider {
    fn table_names(&self) -> Vec<String> {
        let own = self.names().filter(|(schema, _)| *schema == self.schema);
        own.map(|(_, table)| table.to_owned()).collect()
    }

    fn table_exist(&self, name: &str) -> bool {
        self.entry(name).is_some()
    }

    async fn table_type(&self, name: &str) -> Result<Option<TableType>> {
        Ok(self.entry(name).map(|entry| match entry {
            Entry::View(_) => TableType::View,
            _ => TableType::Base,
        }))
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let name = format!("{}.{name}", self.schema);
        self.resolved.lock().push(name.clone());
        match self.catalog.entries.get(&name) {
            Some(Entry::View(sql)) => Ok(Some(Arc::new(self.view(name, sql).await?))),
            _ => Ok(self.scannable(&name)),
        }
    }
}

struct Computed {
    schema: SchemaRef,
    rows: Compute,
}

impl fmt::Debug for Computed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Computed")
    }
}

#[async_trait]
impl TableProvider for Computed {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn datafusion::catalog::Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let compute = self.rows.clone();
        let rows = tokio::task::spawn_blocking(move || compute()).await;
        let rows = rows.map_err(anyhow::Error::from).flatten().map_err(external)?;
        let table = MemTable::try_new(self.schema(), vec![vec![conform(&self.schema, &rows)?]])?;
        table.scan(state, projection, filters, limit).await
    }
}
