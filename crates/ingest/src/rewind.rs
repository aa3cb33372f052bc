//! What it takes to put a source back to an earlier snapshot.

use std::collections::BTreeSet;

use anyhow::Result;
use lakefeed_lake::{IdSet, Snapshot, StateChange};

use crate::letters::each_letter;
use crate::memo::{HOLDS, LAGGING, SOURCES, SourceMemo, TABLES, load, source_namespace, store};
use crate::origins::Origins;
use crate::remains;

/// The way from one snapshot back to another, for one source.
#[derive(Default)]
pub struct Rewind {
    /// Its tables at either snapshot, with the hidden ones.
    pub tables: BTreeSet<String>,
    /// Its position and all else that is remembered of it, but for its rows' origins.
    pub state: Vec<StateChange>,
    /// Its dead letters now, and then.
    pub letters: [IdSet; 2],
}

pub fn rewind(head: &Snapshot, target: &Snapshot, source: &str) -> Result<Rewind> {
    let (mut rewind, position) = (Rewind::default(), source_namespace(source));
    let mut entries = BTreeSet::new();
    for (snapshot, letters) in [head, target].into_iter().zip(&mut rewind.letters) {
        let own = snapshot.state(TABLES).iter().filter(|(_, memo)| memo["source"] == source);
        for (table, _) in own {
            rewind.tables.extend(remains(snapshot, table).0.into_iter().chain([table.clone()]));
            entries.extend([TABLES, HOLDS, LAGGING].map(|namespace| (namespace, table)));
        }
        entries.extend(snapshot.state(&position).keys().map(|key| (position.as_str(), key)));
        let mut ids = Vec::new();
        each_letter(snapshot, source, |id, _| ids.push(id))?;
        *letters = ids.into_iter().collect();
    }
    for (namespace, key) in entries {
        rewind.state.extend(store(head, namespace, key, target.state(namespace).get(key))?);
    }
    // Stamps never go back.
    let clock = load::<SourceMemo>(head, SOURCES, source)?.clock;
    rewind.state.extend(store(
        head,
        SOURCES,
        source,
        SourceMemo { clock, ..load(target, SOURCES, source)? },
    )?);
    Ok(rewind)
}

/// The rows of a table by the file that they came from. The sets may hold dead ids too.
pub fn origins(snapshot: &Snapshot, table: &str) -> Result<Vec<(String, IdSet)>> {
    let ranges = Origins::new(table).take_all(snapshot)?;
    Ok(ranges.into_iter().map(|(ids, origin)| (origin, ids.into())).collect())
}

/// The changes that make these the only origins of a table with the rows `live`.
pub fn set_origins(
    head: &Snapshot,
    table: &str,
    live: &IdSet,
    all: &[(String, IdSet)],
) -> Result<Vec<StateChange>> {
    let mut origins = Origins::new(table);
    origins.take_all(head)?;
    for (origin, ids) in all {
        origins.add(head, origin, ids.iter().map(|id| id..id + 1))?;
    }
    origins.finish(head, live)
}
