//! The pieces of work that follow a tick: models, and the checks on source tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use lakefeed_lake::Table;
use lakefeed_project::{Check, Header, Model, OnFail, Rule};
use lakefeed_sql::Catalog;

use crate::graph::{Definitions, Graph, Node, checked_against};
use crate::setup::Context;

/// Tables by their names in the lake.
pub(crate) type Tables = BTreeMap<String, Table>;
/// By table, columns that are known to be unique.
pub(crate) type Keys = BTreeMap<String, Arc<[String]>>;

#[derive(Clone, PartialEq)]
pub(crate) struct Unit {
    /// For a source table, one with its checks and no query.
    pub model: Arc<Model>,
    pub is_source: bool,
    /// For each table that it names, the one it reads: without the rows that checks set aside.
    pub inputs: BTreeMap<String, String>,
    pub views: Definitions,
    /// The units that run before it.
    pub follows: BTreeSet<String>,
    /// Changes with every edit that can change its rows.
    pub fingerprint: String,
}

impl Unit {
    /// The units of a graph and of these source tables, each after those that it follows.
    pub fn all<'a>(
        context: &Context,
        graph: &Graph,
        tables: impl Iterator<Item = &'a String>,
    ) -> Vec<Arc<Self>> {
        let tables = tables.filter(|table| !graph.nodes.contains_key(*table));
        let sources: Vec<_> = tables.filter_map(|table| Self::of_source(context, table)).collect();
        let models: Vec<_> = graph
            .order
            .iter()
            .map(|name| Self::of_model(&graph.nodes[name], graph, &sources))
            .collect();
        sources.into_iter().chain(models).map(Arc::new).collect()
    }

    fn of_source(context: &Context, table: &str) -> Option<Self> {
        let checks = context.source_of(table)?.1.table_options(table).checks;
        if checks.is_empty() {
            return None;
        }
        let others =
            checks.iter().flat_map(|check| checked_against(&check.rule).unwrap_or_default());
        let inputs = others.chain([table.to_owned()]).map(|name| (name.clone(), name)).collect();
        let header = Header { checks, ..Header::default() };
        let model = Model {
            name: table.into(),
            file: "lakefeed.yaml".into(),
            header,
            sql: String::new(),
            sql_line: 1,
        };
        let (views, follows, fingerprint) = Default::default();
        Some(Self { model: Arc::new(model), is_source: true, inputs, views, follows, fingerprint })
    }

    fn of_model(node: &Node, graph: &Graph, sources: &[Self]) -> Self {
        let source = |name: &str| sources.iter().find(|unit| unit.name() == name);
        let stored = |name: &String| match source(name).filter(|unit| unit.quarantines()) {
            Some(unit) => unit.hidden("passed"),
            None => name.clone(),
        };
        let named = node.inputs.iter().chain(node.views.keys());
        let follows =
            named.filter(|name| graph.nodes.contains_key(*name) || source(name).is_some());
        Self {
            model: node.model.clone(),
            is_source: false,
            inputs: node.inputs.iter().map(|name| (name.clone(), stored(name))).collect(),
            views: node.views.clone(),
            follows: follows.cloned().collect(),
            fingerprint: fingerprint(node),
        }
    }

    /// The same unit, reading each table under the name that its query uses.
    pub fn unfiltered(&self) -> Arc<Self> {
        let inputs = self.inputs.keys().map(|name| (name.clone(), name.clone())).collect();
        Arc::new(Self { inputs, ..self.clone() })
    }

    pub fn name(&self) -> &str {
        &self.model.name
    }

    pub fn header(&self) -> &Header {
        &self.model.header
    }

    /// Whether times, and not changes, make it run.
    pub fn is_timed(&self) -> bool {
        self.header().schedule.is_some() || self.header().interval.is_some()
    }

    /// Whether it must run for each change of its inputs.
    pub fn is_live(&self) -> bool {
        !self.is_timed() && !self.header().view
    }

    pub fn quarantines(&self) -> bool {
        self.header().checks.iter().any(|check| check.on_fail == OnFail::Quarantine)
    }

    /// Its checks, with the one that `key` implies.
    pub fn checks(&self) -> Vec<Check> {
        let Header { key, checks, .. } = self.header();
        let name = format!("key({})", key.join(", "));
        let unique = Check { name, rule: Rule::Unique(key.clone()), on_fail: OnFail::Block };
        checks.iter().cloned().chain((!key.is_empty()).then_some(unique)).collect()
    }

    /// The name of a table that belongs to it and that people do not see.
    pub fn hidden(&self, purpose: &str) -> String {
        hidden_name(self.name(), purpose)
    }

    /// Those of `tables` that it reads.
    pub fn inputs_among(&self, tables: &Tables) -> Tables {
        let found = self.inputs.values().filter_map(|name| tables.get_key_value(name));
        found.map(|(name, table)| (name.clone(), table.clone())).collect()
    }

    /// Whether each of its inputs is the same in both.
    pub fn has_seen(&self, seen: &Tables, tables: &Tables) -> bool {
        self.inputs
            .values()
            .all(|name| seen.get(name).zip(tables.get(name)).is_some_and(|(a, b)| same(a, b)))
    }

    /// What its SQL can name: its views, its inputs, and whatever else is in `tables`.
    pub fn catalog(&self, tables: &Tables, keys: &Keys) -> Catalog {
        let mut catalog = Catalog::default();
        for (stored, table) in tables {
            let name = self
                .inputs
                .iter()
                .find(|(_, read)| *read == stored)
                .map_or(stored, |(name, _)| name);
            catalog.add_table(name, table.clone(), keys.get(stored).map_or(&[], |key| &key[..]));
        }
        self.views.iter().for_each(|(name, view)| catalog.add_view(name, &view.sql));
        catalog
    }
}

pub(crate) fn hidden_name(owner: &str, purpose: &str) -> String {
    format!("_state.{}-{purpose}", owner.replace('.', "-"))
}

fn fingerprint(node: &Node) -> String {
    let queries = [&node.model].into_iter().chain(node.views.values());
    let queries =
        queries.map(|model| lakefeed_sql::fingerprint(&model.sql).unwrap_or_default()).join(" ");
    let Header { lookup, view, interval, as_of, .. } = &node.model.header;
    digest(&format!("{queries} {}", serde_json::json!([lookup, view, interval, as_of])))
}

pub(crate) fn digest(text: &str) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
}

/// Whether two versions have the same columns and rows.
pub(crate) fn same(a: &Table, b: &Table) -> bool {
    a.rows() == b.rows()
        && continues(a, b)
        && a.schema().fields().len() == b.schema().fields().len()
        && b.changes_since(a).is_empty()
}

/// Whether a row id means the same values in both, so that changes lead from one to the other.
pub(crate) fn continues(older: &Table, newer: &Table) -> bool {
    older.uuid() == newer.uuid()
        && newer.schema().fields().starts_with(older.schema().fields())
        && newer.field_ids().starts_with(&older.field_ids())
}
