//! A mutation fuzzer that runs as an ordinary test.
//!
//! By default it tries the same few thousand inputs each time. With `LAKEFEED_FUZZ_SECONDS` it
//! goes on for that long from a random seed. No build is instrumented: an input is mutated further
//! if it was refused in words that no other was, which leads deeper into a parser.

use std::collections::{BTreeMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::Result;
use fastrand::Rng;

use crate::mutate;

const QUICK_CASES: u64 = 3000;
const MOST_KEPT: usize = 2000;
/// Each prints a message, so a long run ends after this many.
const MOST_PANICS: usize = 500;

/// The messages that a parser reads together, such as a schema and a row.
pub type Case<const N: usize> = [Vec<u8>; N];

/// `parse` must accept each of `samples`. It may refuse a mutation of one, but must not panic.
pub fn fuzz<const N: usize>(samples: &[Case<N>], mut parse: impl FnMut(&Case<N>) -> Result<()>) {
    for sample in samples {
        parse(sample).unwrap_or_else(|error| panic!("{error:#} for the sample {}", show(sample)));
    }
    let seconds = std::env::var("LAKEFEED_FUZZ_SECONDS").ok();
    let seconds = seconds.map(|text| text.parse().expect("a whole number of seconds"));
    let seed = if seconds.is_some() { fastrand::u64(..) } else { 0 };
    let (mut random, started) = (Rng::with_seed(seed), Instant::now());
    let (mut kept, mut refusals, mut findings) =
        (samples.to_vec(), HashSet::new(), BTreeMap::new());
    let (mut cases, mut accepted, mut panics) = (0, 0, 0);
    while seconds.map_or(cases < QUICK_CASES, |limit| started.elapsed().as_secs() < limit)
        && panics < MOST_PANICS
    {
        let parents = if random.bool() { samples } else { &kept };
        let mut case = parents[random.usize(..parents.len())].clone();
        for _ in 0..1 << random.u8(..3) {
            let part = random.usize(..N);
            let donor = &samples[random.usize(..samples.len())][part];
            mutate(&mut random, &mut case[part], donor);
        }
        cases += 1;
        let is_worth_keeping = match catch_unwind(AssertUnwindSafe(|| parse(&case))) {
            Ok(Ok(())) => {
                accepted += 1;
                random.u8(..16) == 0
            }
            Ok(Err(error)) => refusals.insert(gist(&error.root_cause().to_string())),
            Err(panic) => {
                let formatted = panic.downcast_ref::<String>().map(String::as_str);
                let message = formatted.or(panic.downcast_ref().copied()).unwrap_or_default();
                findings.entry(gist(message)).or_insert(format!("{message}\n{}", show(&case)));
                panics += 1;
                false
            }
        };
        match is_worth_keeping {
            true if kept.len() < MOST_KEPT => kept.push(case),
            true => kept[random.usize(..MOST_KEPT)] = case,
            false => {}
        }
    }
    let seconds = started.elapsed().as_secs();
    println!("seed {seed}: {cases} cases in {seconds} s, of which {accepted} were accepted");
    assert!(findings.is_empty(), "{}", findings.into_values().collect::<Vec<_>>().join("\n\n"));
    assert!(0 < accepted && accepted < cases, "the mutations reach only one outcome");
}

/// The start of a message, without the numbers and quoted input that make each one differ.
fn gist(message: &str) -> String {
    let unquoted = message.split(['`', '"', '\'']).step_by(2);
    unquoted.flat_map(str::chars).filter(char::is_ascii_alphabetic).take(48).collect()
}

/// As Rust literals, to be pasted into a test.
fn show(case: &[Vec<u8>]) -> String {
    let parts = case.iter().map(|part| format!("b\"{}\"", part.escape_ascii()));
    format!("[{}]", parts.collect::<Vec<_>>().join(", "))
}
