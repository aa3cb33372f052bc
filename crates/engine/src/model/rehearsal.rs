//! Runs models on tables without rows, which finds every fault that their text can have.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use lakefeed_lake::{IdSet, Snapshot, Table};

use super::base_tables;
use super::job::{Job, Made, Orders, Plan, Plans};
use super::unit::{Keys, Tables, Unit};
use crate::graph::{Definitions, Graph};
use crate::setup::{Context, empty_snapshot};
use crate::stored::{Cause, DEFINITIONS, Fault, KEYS, Standing};

pub(crate) struct Rehearsal {
    pub graph: Graph,
    pub units: Vec<Arc<Unit>>,
    /// Each table whose columns are known, without rows.
    pub tables: Tables,
    pub keys: Keys,
    /// By unit, its compiled query or its fault. One whose inputs have no columns yet is missing.
    results: BTreeMap<String, Result<Option<Arc<Plan>>, Fault>>,
}

impl Rehearsal {
    /// Of `files` laid over the definitions in `head`.
    pub fn new(context: &Arc<Context>, head: &Snapshot, files: &Definitions) -> Result<Self> {
        Self::with(context, head, files, &[])
    }

    /// `expected` are source tables that the lake does not have yet.
    pub fn with(
        context: &Arc<Context>,
        head: &Snapshot,
        files: &Definitions,
        expected: &[Table],
    ) -> Result<Self> {
        let stored = DEFINITIONS.all(head)?;
        let mut bases = base_tables(head, &stored);
        bases.extend(expected.iter().map(|table| table.name().to_owned()));
        let graph = Graph::new(&context.project, files, &stored, &bases);
        let units = Unit::all(context, &graph, bases.iter());
        let emptied = head
            .tables()
            .chain(expected)
            .map(|table| (table.name().to_owned(), table.only(&IdSet::default())));
        let (mut tables, mut keys): (Tables, _) = (emptied.collect(), KEYS.all(head)?);
        let mut results = BTreeMap::new();
        for unit in &units {
            if !unit.inputs.values().all(|name| tables.contains_key(name)) {
                continue;
            }
            let mut job = Job::apart(context, unit, &tables, &keys)?;
            let result = match job.run() {
                Err(fault) if fault.cause == Cause::Definition => Err(fault),
                _ => Ok(job.plans.remove("")),
            };
            tables.extend(
                job.made
                    .drafts
                    .iter()
                    .map(|draft| (draft.name().to_owned(), draft.table().clone())),
            );
            keys.extend(job.made.keys);
            results.insert(unit.name().to_owned(), result);
        }
        Ok(Self { graph, units, tables, keys, results })
    }

    pub fn unit(&self, name: &str) -> Option<&Arc<Unit>> {
        self.units.iter().find(|unit| unit.name() == name)
    }

    pub fn compiled(&self, model: &str) -> Option<&lakefeed_sql::Model> {
        self.results.get(model)?.as_ref().ok()?.as_ref().map(|plan| &plan.compiled)
    }

    /// By model or source table, what is wrong with its definition.
    pub fn faults(&self) -> BTreeMap<String, String> {
        let faults = self
            .results
            .iter()
            .filter_map(|(name, result)| Some((name, result.as_ref().err()?.message.clone())));
        let problems =
            self.graph.problems.iter().map(|(name, problem)| (name, problem.to_string()));
        faults.chain(problems).map(|(name, message)| (name.clone(), message)).collect()
    }
}

impl Job {
    /// A first run on these tables, which reads nothing else of the lake.
    pub fn apart(
        context: &Arc<Context>,
        unit: &Arc<Unit>,
        tables: &Tables,
        keys: &Keys,
    ) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            unit: unit.clone(),
            head: empty_snapshot()?,
            previous: Standing::default(),
            orders: Orders::default(),
            before: Tables::new(),
            after: unit.inputs_among(tables),
            keys: keys.clone(),
            plans: Plans::new(),
            now: context.now(),
            made: Made::default(),
        })
    }
}
