//! `--select`.

use std::collections::BTreeSet;

use anyhow::Result;
use lakefeed_project::matches_pattern;

use crate::Invalid;
use crate::graph::{Graph, unknown};

/// The tables that the selectors name, with the checks on their sources. `None` means all.
pub(crate) fn select(graph: &Graph, selectors: &[String]) -> Result<Option<BTreeSet<String>>> {
    let inputs = graph.nodes.values().flat_map(|node| &node.inputs);
    let known: BTreeSet<&String> = graph.nodes.keys().chain(inputs).collect();
    let mut selected = BTreeSet::new();
    for selector in
        selectors.iter().flat_map(|text| text.split([',', ' '])).filter(|text| !text.is_empty())
    {
        let pattern = selector.trim_matches('+');
        let fits = |name: &str| {
            matches_pattern(pattern, name)
                || name.split_once('.').is_some_and(|(_, short)| short == pattern)
        };
        let names: Vec<&str> =
            known.iter().map(|name| name.as_str()).filter(|name| fits(name)).collect();
        if names.is_empty() {
            return Err(Invalid(format!("--select: {}", unknown("model", pattern, known))).into());
        }
        for name in names {
            selected.insert(name);
            selected.extend(
                selector.starts_with('+').then(|| graph.upstream(name)).into_iter().flatten(),
            );
            selected.extend(
                selector.ends_with('+').then(|| graph.downstream(name)).into_iter().flatten(),
            );
        }
    }
    let nodes = selected.iter().filter_map(|name| graph.nodes.get(*name));
    let read = nodes.flat_map(|node| {
        node.inputs.iter().filter(|name| !graph.nodes.contains_key(*name)).chain(node.views.keys())
    });
    let all = read.cloned().chain(selected.iter().map(|name| (*name).to_owned()));
    Ok((!selected.is_empty()).then(|| all.collect()))
}
