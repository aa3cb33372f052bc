//! Which model reads which table, from the SQL alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use lakefeed_project::{Model, Project, ProjectError, Rule, matches_pattern};
use lakefeed_sql::SqlError;

use crate::model::wait_query;

pub(crate) type Definitions = BTreeMap<String, Arc<Model>>;

#[derive(Default)]
pub(crate) struct Graph {
    pub nodes: BTreeMap<String, Node>,
    /// Each model after those that it reads.
    pub order: Vec<String>,
    /// By model, why its file was not taken.
    pub problems: BTreeMap<String, ProjectError>,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub model: Arc<Model>,
    /// The stored tables that the query and its checks read, through any views.
    pub inputs: BTreeSet<String>,
    /// The views on the way to those.
    pub views: Definitions,
}

/// A name in a model's file.
struct Use {
    name: String,
    line: Option<usize>,
}

impl Graph {
    /// The graph of `files` laid over the `stored` definitions. A file at fault gives way to its
    /// stored definition, or is left out. `tables` are those that exist and belong to no model.
    pub fn new(
        project: &Project,
        files: &Definitions,
        stored: &Definitions,
        tables: &BTreeSet<String>,
    ) -> Self {
        let mut known = tables.clone();
        known
            .extend(project.settings.sources.iter().flat_map(|(name, source)| source.tables(name)));
        let mut definitions = stored.clone();
        definitions.extend(files.clone());
        let mut problems = BTreeMap::new();
        loop {
            let faults = match link(&definitions, &known, &problems) {
                Ok((nodes, order)) => return Self { nodes, order, problems },
                Err(faults) => faults,
            };
            let edited = |name: &String| definitions.get(name) != stored.get(name);
            // An edit can close a cycle of unchanged models, which must outlive it.
            let (edits, others): (Vec<_>, _) =
                faults.into_iter().partition(|(name, _)| edited(name));
            for (name, fault) in if edits.is_empty() { others } else { edits } {
                let failed = definitions.remove(&name);
                if let Some(last_good) =
                    stored.get(&name).filter(|last| Some(*last) != failed.as_ref())
                {
                    definitions.insert(name.clone(), last_good.clone());
                }
                problems.entry(name).or_insert(fault);
            }
        }
    }

    /// The models that read `table`, at any distance, in order.
    pub fn downstream(&self, table: &str) -> Vec<&str> {
        let mut found = vec![];
        for name in &self.order {
            let node = &self.nodes[name];
            let mut read = node.inputs.iter().chain(node.views.keys());
            if read.any(|input| input == table || found.contains(&input.as_str())) {
                found.push(name.as_str());
            }
        }
        found
    }

    /// The tables and views that `model` reads, at any distance.
    pub fn upstream(&self, model: &str) -> BTreeSet<&str> {
        let mut found = BTreeSet::new();
        for name in self.order.iter().rev() {
            if name == model || found.contains(name.as_str()) {
                let node = &self.nodes[name];
                found.extend(node.inputs.iter().chain(node.views.keys()).map(String::as_str));
            }
        }
        found
    }
}

type Faults = Vec<(String, ProjectError)>;

fn link(
    definitions: &Definitions,
    known: &BTreeSet<String>,
    broken: &BTreeMap<String, ProjectError>,
) -> Result<(BTreeMap<String, Node>, Vec<String>), Faults> {
    let (uses, faults): (BTreeMap<_, _>, Faults) = definitions
        .iter()
        .map(|(name, model)| match resolve(model, definitions, known, broken) {
            Ok(uses) => Ok((name.as_str(), uses)),
            Err(fault) => Err((name.clone(), fault)),
        })
        .partition_result();
    if !faults.is_empty() {
        return Err(faults);
    }

    let (mut nodes, mut order) = (BTreeMap::<String, Node>::new(), Vec::new());
    let mut left: Vec<&str> = uses.keys().copied().collect();
    while !left.is_empty() {
        let unlinked =
            |used: &&Use| definitions.contains_key(&used.name) && !nodes.contains_key(&used.name);
        let (ready, blocked): (Vec<&str>, _) =
            left.iter().partition(|name| !uses[**name].iter().any(|used| unlinked(&used)));
        if ready.is_empty() {
            let next = |name: &str| uses[name].iter().find(unlinked);
            return Err(cycle(left[0], definitions, next));
        }
        for name in ready {
            let node = node(&definitions[name], &uses[name], &nodes);
            nodes.insert(name.to_owned(), node);
            order.push(name.to_owned());
        }
        left = blocked;
    }
    Ok((nodes, order))
}

fn node(model: &Arc<Model>, uses: &[Use], linked: &BTreeMap<String, Node>) -> Node {
    let mut node = Node { model: model.clone(), inputs: BTreeSet::new(), views: BTreeMap::new() };
    for used in uses {
        match linked.get(&used.name).filter(|other| other.model.header.view) {
            Some(view) => {
                node.inputs.extend(view.inputs.iter().cloned());
                node.views.extend(view.views.clone());
                node.views.insert(used.name.clone(), view.model.clone());
            }
            None => drop(node.inputs.insert(used.name.clone())),
        }
    }
    node
}

/// Follows `next` from `start` until it meets itself, and blames each model on that ring.
fn cycle<'a>(
    start: &'a str,
    definitions: &Definitions,
    next: impl Fn(&str) -> Option<&'a Use>,
) -> Faults {
    let mut path = vec![start];
    while let Some(used) = next(path[path.len() - 1]) {
        if let Some(first) = path.iter().position(|name| *name == used.name) {
            path.drain(..first);
            break;
        }
        path.push(&used.name);
    }
    let blame = |(index, name): (usize, &&str)| {
        let ring = path.iter().cycle().skip(index).take(path.len() + 1).join(" -> ");
        let line = next(name).and_then(|used| used.line);
        let message = format!("models read each other in a cycle: {ring}");
        (name.to_string(), ProjectError::new(&definitions[*name].file, line, message))
    };
    path.iter().enumerate().map(blame).collect()
}

fn resolve(
    model: &Model,
    definitions: &Definitions,
    known: &BTreeSet<String>,
    broken: &BTreeMap<String, ProjectError>,
) -> Result<Vec<Use>, ProjectError> {
    let fault = |line, message: String| ProjectError::new(&model.file, line, message);
    if known.contains(&model.name) {
        return Err(fault(None, format!("{} is already a table that no model fills", model.name)));
    }
    let references =
        lakefeed_sql::references(&model.sql).map_err(|error| located(model, &error))?;
    let mut uses: Vec<Use> = references
        .into_iter()
        .map(|used| Use { line: Some(file_line(model, used.line as usize)), name: used.name })
        .collect();
    for check in &model.header.checks {
        let names = checked_against(&check.rule)
            .map_err(|error| fault(None, format!("{}: {}", check.name, error.message)))?;
        let others = names.into_iter().filter(|name| *name != model.name);
        uses.extend(others.map(|name| Use { name, line: None }));
    }
    for condition in &model.header.wait_for {
        let references = lakefeed_sql::references(&wait_query(condition));
        let references =
            references.map_err(|error| fault(None, format!("wait_for: {}", error.message)))?;
        uses.extend(references.into_iter().map(|used| Use { name: used.name, line: None }));
    }
    for Use { name, line, .. } in &uses {
        if definitions.contains_key(name)
            || known.iter().any(|pattern| matches_pattern(pattern, name))
        {
            continue;
        }
        return Err(fault(
            *line,
            match broken.get(name) {
                Some(cause) => {
                    format!("reads {name}, whose own file is at fault ({})", cause.place)
                }
                None => unknown("table", name, known.iter().chain(definitions.keys())),
            },
        ));
    }
    Ok(uses)
}

/// The tables that a check names.
pub(crate) fn checked_against(rule: &Rule) -> Result<Vec<String>, SqlError> {
    Ok(match rule {
        Rule::Relationships { to, .. } => vec![to.clone()],
        Rule::Sql(query) => {
            lakefeed_sql::references(query)?.into_iter().map(|used| used.name).collect()
        }
        _ => Vec::new(),
    })
}

/// An error in a model's query, at its place in the file.
pub(crate) fn located(model: &Model, error: &SqlError) -> ProjectError {
    let line = error.place.as_ref().map_or(1, |place| place.line as usize);
    ProjectError::new(&model.file, Some(file_line(model, line)), &error.message)
}

fn file_line(model: &Model, query_line: usize) -> usize {
    model.sql_line + query_line.saturating_sub(1)
}

/// Says that `name` does not exist, and which of `names` may be meant.
pub(crate) fn unknown<'a>(
    kind: &str,
    name: &str,
    names: impl IntoIterator<Item = &'a String>,
) -> String {
    let distance = |other: &str| {
        let without_schema = other.rsplit('.').next().unwrap_or(other);
        strsim::levenshtein(name, other).min(strsim::levenshtein(name, without_schema))
    };
    let nearest = names.into_iter().min_by_key(|other| distance(other));
    match nearest.filter(|other| distance(other) <= name.len().div_ceil(3)) {
        Some(other) => format!("there is no {kind} {name}; did you mean {other}?"),
        None => format!("there is no {kind} {name}"),
    }
}
