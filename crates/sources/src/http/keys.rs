//! The `Idempotency-Key`s of the latest requests. They commit with those requests' rows.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};

use serde_json::json;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::{Checkpoint, SourceState};

/// Keys are stored in pages, so that a commit rewrites little and the state has few entries.
const PREFIX: &str = "keys:";
const PAGE_KEYS: usize = 50;
const PAGES: usize = 2000;

/// A request's key and body, as hashes.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    key: u128,
    body: u64,
}

impl Identity {
    pub fn of(key: &str, body: &[u8]) -> Self {
        Self { key: xxh3_128(key.as_bytes()), body: xxh3_64(body) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Counts {
    pub accepted: u64,
    pub rejected: u64,
}

pub(super) enum Seen {
    Never,
    Before(Counts),
    WithAnotherBody,
}

#[derive(Default)]
pub(super) struct Keys {
    answers: HashMap<u128, (u64, Counts)>,
    pages: BTreeMap<u64, Vec<u128>>,
    /// The first page that differs from the committed state.
    changed_from: Option<u64>,
}

impl Keys {
    pub fn load(state: &SourceState) -> Result<Self> {
        let mut keys = Self::default();
        for (name, page) in state {
            let Some(number) = name.strip_prefix(PREFIX) else { continue };
            keys.load_page(number, page.as_str().unwrap_or_default())
                .context("the stored idempotency keys are damaged")?;
        }
        Ok(keys)
    }

    fn load_page(&mut self, number: &str, page: &str) -> Option<()> {
        for line in page.split_terminator(';') {
            let mut parts = line.split(' ').map(|part| u128::from_str_radix(part, 16).ok());
            let key = parts.next()??;
            let mut small = || u64::try_from(parts.next()??).ok();
            self.answers.insert(key, (small()?, Counts { accepted: small()?, rejected: small()? }));
            self.pages.entry(number.parse().ok()?).or_default().push(key);
        }
        Some(())
    }

    pub fn seen(&self, identity: Identity) -> Seen {
        match self.answers.get(&identity.key) {
            None => Seen::Never,
            Some((body, counts)) if *body == identity.body => Seen::Before(*counts),
            Some(_) => Seen::WithAnotherBody,
        }
    }

    pub fn insert(&mut self, identity: Identity, counts: Counts) {
        let last = self.pages.last_key_value();
        let number = last.map_or(0, |(number, page)| number + u64::from(page.len() >= PAGE_KEYS));
        self.pages.entry(number).or_default().push(identity.key);
        self.answers.insert(identity.key, (identity.body, counts));
        self.changed_from.get_or_insert(number);
    }

    /// Puts the new keys into a checkpoint, and forgets the oldest.
    pub fn save(&mut self, checkpoint: &mut Checkpoint) {
        let Some(first) = self.changed_from.take() else { return };
        for (number, page) in self.pages.range(first..) {
            let line = |key: &u128| {
                let (body, Counts { accepted, rejected }) = self.answers[key];
                format!("{key:x} {body:x} {accepted:x} {rejected:x};")
            };
            let page: String = page.iter().map(line).collect();
            checkpoint.state.insert(format!("{PREFIX}{number}"), Some(json!(page)));
        }
        while self.pages.len() > PAGES + 1
            && let Some((number, page)) = self.pages.pop_first()
        {
            page.iter().for_each(|key| _ = self.answers.remove(key));
            checkpoint.state.insert(format!("{PREFIX}{number}"), None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_keys_survive_a_restart_and_older_ones_go() {
        let (mut keys, mut state) = (Keys::default(), SourceState::new());
        let identity = |number: usize| Identity::of(&number.to_string(), b"body");
        let (kept, total) = (PAGES * PAGE_KEYS, PAGES * PAGE_KEYS + 5 * PAGE_KEYS + 7);
        for number in 0..total {
            keys.insert(identity(number), Counts { accepted: number as u64, rejected: 1 });
            if number % 999 == 0 || number + 1 == total {
                let mut checkpoint = Checkpoint::default();
                keys.save(&mut checkpoint);
                for (name, value) in checkpoint.state {
                    match value {
                        Some(value) => state.insert(name, value),
                        None => state.remove(&name),
                    };
                }
            }
        }
        let keys = Keys::load(&state).unwrap();
        assert_eq!(state.len(), PAGES + 1);
        assert!(matches!(keys.seen(identity(0)), Seen::Never));
        for number in [total - kept, total - 1] {
            let expected = Counts { accepted: number as u64, rejected: 1 };
            assert!(
                matches!(keys.seen(identity(number)), Seen::Before(counts) if counts == expected)
            );
        }
        let other = Identity::of(&(total - 1).to_string(), b"other");
        assert!(matches!(keys.seen(other), Seen::WithAnotherBody));
    }
}
