//! Where each table and column comes from, and where it goes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use arrow::array::RecordBatch;
use itertools::Itertools;
use lakefeed_lake::Snapshot;
use serde_json::{Value, json};

use super::refuse;
use crate::columns::Columns;
use crate::graph::{Definitions, unknown};
use crate::model::Rehearsal;
use crate::stored::{DEFINITIONS, PLAIN, user_tables};
use crate::{Engine, LineageForm, Report};

const OPEN_LINEAGE: &str = "https://openlineage.io/spec";

/// A table, a source or a sink, or one column of a table.
type Place = (String, Option<String>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Edge {
    to: Place,
    from: Place,
}

/// The edges between tables and between columns, from the stored definitions.
pub(crate) fn edges(engine: &Engine, snapshot: &Snapshot) -> Result<Vec<Edge>> {
    let rehearsal = Rehearsal::new(&engine.context, snapshot, &Definitions::new())?;
    let mut edges = Vec::new();
    for table in user_tables(snapshot).map(|table| table.name()) {
        let is_filled = !DEFINITIONS.has(snapshot, table) && !PLAIN.has(snapshot, table);
        let source = engine.context.source_of(table).filter(|_| is_filled);
        edges.extend(source.map(|(source, _)| Edge {
            to: (table.into(), None),
            from: (format!("source:{source}"), None),
        }));
        let sinks = engine.project().settings.sinks.iter().filter(|(_, sink)| sink.takes(table));
        edges.extend(sinks.map(|(sink, _)| Edge {
            to: (format!("sink:{sink}"), None),
            from: (table.into(), None),
        }));
    }
    for (name, node) in &rehearsal.graph.nodes {
        let read = lakefeed_sql::references(&node.model.sql)?.into_iter();
        edges.extend(read.map(|table| Edge { to: (name.clone(), None), from: (table.name, None) }));
        for (column, origins) in
            rehearsal.compiled(name).into_iter().flat_map(|model| model.lineage())
        {
            let to = (name.clone(), Some(column.clone()));
            edges.extend(origins.iter().map(|(table, column)| Edge {
                to: to.clone(),
                from: (table.clone(), Some(column.clone())),
            }));
        }
    }
    edges.sort();
    Ok(edges)
}

pub(crate) fn edges_batch(edges: &[Edge]) -> Result<RecordBatch> {
    Columns::of(edges)
        .text("table_name", |edge| &edge.to.0)
        .maybe_text("column_name", |edge| edge.to.1.as_ref())
        .text("upstream_table", |edge| &edge.from.0)
        .maybe_text("upstream_column", |edge| edge.from.1.as_ref())
        .finish()
}

impl Engine {
    pub(super) fn lineage(
        &self,
        name: &str,
        form: LineageForm,
        at: Option<&str>,
    ) -> Result<Report> {
        let snapshot = self.snapshot_at(at)?;
        let all = edges(self, &snapshot)?;
        let mut known: BTreeMap<String, Place> = all
            .iter()
            .flat_map(|edge| [&edge.to, &edge.from])
            .map(|place| (shown(place), place.clone()))
            .collect();
        for table in user_tables(&snapshot) {
            let columns = table.schema().fields().iter().map(|field| Some(field.name().clone()));
            known.extend(
                columns
                    .chain([None])
                    .map(|column| (table.name().to_owned(), column))
                    .map(|place| (shown(&place), place)),
            );
        }
        let Some(start) = known.get(name) else {
            return refuse(unknown("table or column", name, known.keys()));
        };
        let above = walk(&all, start, |edge| (&edge.to, &edge.from))
            .into_iter()
            .map(|(distance, edge)| ("upstream", distance, edge));
        let below = walk(&all, start, |edge| (&edge.from, &edge.to))
            .into_iter()
            .map(|(distance, edge)| ("downstream", distance, edge));
        let found = above.chain(below).collect_vec();
        let edges = found.iter().map(|(.., edge)| *edge);
        let text = match form {
            LineageForm::Mermaid => mermaid(edges.collect()),
            LineageForm::Openlineage => {
                let models = edges.map(|edge| &edge.to.0).unique();
                models.map(|table| self.event(&snapshot, table, &all)).join("\n")
            }
            LineageForm::Rows => {
                let rows = Columns::of(&found)
                    .text("direction", |(direction, ..)| direction)
                    .count("distance", |(_, distance, _)| *distance)
                    .text("from", |(.., edge)| shown(&edge.from))
                    .text("to", |(.., edge)| shown(&edge.to));
                return Ok(rows.finish()?.into());
            }
        };
        Ok(Report { text: Some(text), ..Report::default() })
    }

    /// An OpenLineage job event for what fills `table`.
    fn event(&self, snapshot: &Snapshot, table: &str, edges: &[Edge]) -> Value {
        let namespace = format!("lakefeed://{}", self.project().settings.name);
        let producer = concat!("urn:lakefeed:", env!("CARGO_PKG_VERSION"));
        let (mut inputs, mut fields) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for Edge { to, from } in edges.iter().filter(|edge| edge.to.0 == table) {
            match &to.1 {
                Some(column) => fields
                    .entry(column)
                    .or_default()
                    .push(json!({"namespace": namespace, "name": from.0, "field": from.1})),
                None => inputs.push(json!({"namespace": namespace, "name": from.0})),
            }
        }
        let fields: BTreeMap<_, _> = fields
            .into_iter()
            .map(|(column, origins)| (column, json!({"inputFields": origins})))
            .collect();
        let facet = format!(
            "{OPEN_LINEAGE}/facets/1-2-0/ColumnLineageDatasetFacet.json#/$defs/ColumnLineageDatasetFacet"
        );
        json!({
            "eventTime": snapshot.created_at(),
            "producer": producer,
            "schemaURL": format!("{OPEN_LINEAGE}/2-0-2/OpenLineage.json#/$defs/JobEvent"),
            "job": {"namespace": namespace, "name": table},
            "inputs": inputs,
            "outputs": [{
                "namespace": namespace,
                "name": table,
                "facets": {"columnLineage": {"_producer": producer, "_schemaURL": facet, "fields": fields}},
            }],
        })
    }
}

/// The edges that lead away from `start`, nearest first. `ends` gives an edge's near and far end.
fn walk<'a>(
    edges: &'a [Edge],
    start: &'a Place,
    ends: fn(&Edge) -> (&Place, &Place),
) -> Vec<(u64, &'a Edge)> {
    let (mut found, mut reached, mut front) = (Vec::new(), BTreeSet::from([start]), vec![start]);
    for distance in 1.. {
        let next = edges.iter().filter(|edge| front.contains(&ends(edge).0)).collect_vec();
        if next.is_empty() {
            break;
        }
        front =
            next.iter().map(|edge| ends(edge).1).filter(|place| reached.insert(place)).collect();
        found.extend(next.into_iter().map(|edge| (distance, edge)));
    }
    found
}

fn shown((table, column): &Place) -> String {
    column.as_ref().map_or_else(|| table.clone(), |column| format!("{table}.{column}"))
}

fn mermaid(edges: Vec<&Edge>) -> String {
    let places = edges.iter().flat_map(|edge| [&edge.from, &edge.to]).unique().collect_vec();
    let id = |place: &Place| places.iter().take_while(|other| **other != place).count();
    let escape = |c: char| {
        if c.is_alphanumeric() || "._: ".contains(c) { c.into() } else { format!("#{};", c as u32) }
    };
    let nodes = places.iter().map(|place| {
        format!("  n{}[\"{}\"]", id(place), shown(place).chars().map(escape).join(""))
    });
    let arrows = edges.iter().map(|edge| format!("  n{} --> n{}", id(&edge.from), id(&edge.to)));
    ["flowchart LR".to_owned()].into_iter().chain(nodes).chain(arrows).join("\n")
}
