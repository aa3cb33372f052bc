//! Decides which units run next.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::interval::{first_start, next_interval};
use super::job::Orders;
use super::unit::Unit;
use super::{Models, RetryWhen, Slot, World};
use crate::calendar::{Span, Time};
use crate::stored::{Cause, State};

/// The clock may jump while the loop sleeps.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Outlook {
    /// In order.
    pub(super) due: Vec<Due>,
    /// The units with a request or a retry that will run without anyone's help.
    pending: BTreeSet<String>,
    /// How long until the clock alone may change this outlook.
    pub wake: Option<Duration>,
}

pub(super) struct Due {
    pub unit: Arc<Unit>,
    pub orders: Orders,
    /// It need not run if those before it change nothing.
    pub only_if_changed: bool,
}

impl Outlook {
    pub fn has_work(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn is_settled(&self, names: &[String]) -> bool {
        !names.iter().any(|name| self.pending.contains(name))
    }

    pub fn is_all_settled(&self) -> bool {
        self.pending.is_empty() && self.due.is_empty()
    }

    fn wake_in(&mut self, wait: Duration) {
        self.wake = Some(self.wake.unwrap_or(LONGEST_SLEEP).min(wait));
    }

    /// Whether `time` has come. If not, the loop wakes for it.
    fn reached(&mut self, time: Option<Time>, now: Time) -> bool {
        let Some(time) = time else { return false };
        if time > now {
            self.wake_in((time - now).to_std().unwrap_or_default());
        }
        time <= now
    }
}

enum Wish {
    Rest,
    /// It has failed, and does not try again now.
    Stay,
    Run(Orders, bool),
}

impl Models {
    /// `catching_up` tells whether a table's source has yet to reach its present end.
    pub fn outlook(&self, world: &World, catching_up: &dyn Fn(&str) -> bool) -> Outlook {
        let mut outlook = Outlook::default();
        let entries = || self.waves.iter().flat_map(|wave| &wave.entries);
        outlook.pending.extend(
            entries().filter(|entry| entry.is_requested()).map(|entry| entry.unit.name().into()),
        );
        let busy: BTreeSet<&str> = entries().map(|entry| entry.unit.name()).collect();
        let (lagging, feeds_lagging) = self.lagging(&busy);

        let (mut blocking, mut due) = (BTreeSet::new(), BTreeSet::new());
        for unit in &self.units {
            let (name, slot) = (unit.name(), &self.slots[unit.name()]);
            let follows = |names: &BTreeSet<&str>| {
                unit.follows.iter().any(|name| names.contains(name.as_str()))
            };
            let is_selected = self.selection.as_ref().is_none_or(|names| names.contains(name));
            // A slow model waits for a late one with which it shares a dependant. Otherwise the
            // two could take turns for ever, and never stand at one snapshot.
            let must_wait = busy.contains(name) || (slot.is_slow && feeds_lagging.contains(name));
            let is_free = self.obstacle(unit, world).is_none();
            if is_selected
                && is_free
                && slot.is_requested()
                && (must_wait || lagging.contains(name))
            {
                outlook.pending.insert(name.into());
            }
            let is_stuck = if must_wait || !is_free || follows(&blocking) {
                true
            } else if !is_selected {
                let is_stale =
                    unit.is_live() && (follows(&due) || !unit.has_seen(&slot.seen, &world.tables));
                is_stale || slot.standing.built.is_none() || slot.standing.fault.is_some()
            } else {
                match self.wish(unit, world, follows(&due), catching_up, &mut outlook) {
                    Wish::Rest => false,
                    Wish::Stay => true,
                    Wish::Run(orders, only_if_changed) => {
                        due.insert(name);
                        outlook.pending.extend(slot.is_requested().then(|| name.into()));
                        outlook.due.push(Due { unit: unit.clone(), orders, only_if_changed });
                        false
                    }
                }
            };
            // Between its runs, a timed model is to its dependants like any stored table.
            let stands = unit.is_timed()
                && slot.standing.built.is_some()
                && slot.standing.state != State::Held;
            if is_stuck && (!stands || busy.contains(name)) {
                blocking.insert(name);
            }
        }
        outlook
    }

    /// The idle units below busy ones, and those together with all above them.
    fn lagging<'a>(&'a self, busy: &BTreeSet<&str>) -> (BTreeSet<&'a str>, BTreeSet<&'a str>) {
        let mut lagging = BTreeSet::new();
        for unit in self.units.iter().filter(|unit| !busy.contains(unit.name())) {
            if unit
                .follows
                .iter()
                .any(|name| busy.contains(name.as_str()) || lagging.contains(name.as_str()))
            {
                lagging.insert(unit.name());
            }
        }
        let mut above = lagging.clone();
        for unit in self.units.iter().rev() {
            if above.contains(unit.name()) {
                above.extend(unit.follows.iter().map(String::as_str));
            }
        }
        (lagging, above)
    }

    /// What outside the models keeps a unit from running.
    pub(super) fn obstacle(&self, unit: &Unit, world: &World) -> Option<(State, String)> {
        if let Some(reason) = world.pause.as_ref().filter(|_| !unit.is_source) {
            return Some((State::Paused, reason.clone()));
        }
        let hold = unit.inputs.keys().find_map(|name| world.holds.get_key_value(name));
        if let Some((name, reason)) = hold.filter(|_| !unit.is_source) {
            return Some((State::Held, format!("{name}: {reason}")));
        }
        let mut bases = unit.inputs.keys().filter(|name| !unit.follows.contains(*name));
        bases.find_map(|name| {
            let is_loading =
                || !self.graph.nodes.contains_key(name) && self.context.source_of(name).is_some();
            let reason = if !world.tables.contains_key(name) {
                format!("{name} has had no record yet, so its columns are unknown")
            } else if !world.loaded.contains(name) && is_loading() {
                format!("{name} is still on its first load")
            } else if world.lagging.get(name) == Some(&true) && is_loading() {
                format!("{name} is stopped or being copied again")
            } else {
                return None;
            };
            Some((State::Waiting, reason))
        })
    }

    fn wish(
        &self,
        unit: &Unit,
        world: &World,
        follows_due: bool,
        catching_up: &dyn Fn(&str) -> bool,
        outlook: &mut Outlook,
    ) -> Wish {
        let (slot, now) = (&self.slots[unit.name()], self.context.now());
        let mut orders = slot.request.unwrap_or_default();
        orders.rebuild |= slot.retry.as_ref().is_some_and(|retry| retry.rebuilds);
        let by_clock = outlook.reached(slot.again_at, now);
        orders.next_look = slot.again_at.filter(|_| slot.request.is_none());
        let is_forced = orders.accept || orders.rebuild;
        let has_all_data =
            || is_forced || !self.graph.upstream(unit.name()).into_iter().any(catching_up);
        if unit.is_timed() {
            self.look_at_clock(unit, slot, &mut orders, &has_all_data, outlook);
        }
        let is_time = orders.due || orders.span.is_some();
        // A run that leaves out what has failed would pass, and clear the fault.
        let has_failed =
            slot.standing.fault.is_some() && self.stored.get(unit.name()) == Some(&unit.model);
        if unit.is_timed() && has_failed && !is_time && !has_all_data() {
            return Wish::Stay;
        }
        if slot.request.is_some() {
            return Wish::Run(orders, false);
        }
        let Some(retry) = &slot.retry else {
            let is_stale = unit.is_live() && !unit.has_seen(&slot.seen, &world.tables);
            return match by_clock || is_time || is_stale {
                false if !(follows_due && unit.is_live()) => Wish::Rest,
                has_cause => Wish::Run(orders, !has_cause),
            };
        };

        let has_cause = match retry.when {
            RetryWhen::InputsChange => follows_due || !unit.has_seen(&retry.tried, &world.tables),
            RetryWhen::Soon => true,
            RetryWhen::Later => false,
        };
        let wait = retry.not_before.saturating_duration_since(Instant::now());
        if by_clock || (has_cause && wait.is_zero()) {
            return Wish::Run(orders, false);
        }
        if has_cause {
            outlook.wake_in(wait);
            if retry.when == RetryWhen::Soon || self.patience.is_none() {
                outlook.pending.insert(unit.name().into());
            }
        }
        Wish::Stay
    }

    /// Fills in what the clock asks of a timed model.
    fn look_at_clock(
        &self,
        unit: &Unit,
        slot: &Slot,
        orders: &mut Orders,
        has_all_data: &dyn Fn() -> bool,
        outlook: &mut Outlook,
    ) {
        let (calendar, header, now) = (self.context.calendar, unit.header(), self.context.now());
        let Some(built) = &slot.standing.built else { return };

        let Some(length) = header.interval else {
            let next =
                |schedule| calendar.next_run(schedule, built.ran_at.unwrap_or(Time::UNIX_EPOCH));
            orders.due =
                outlook.reached(header.schedule.as_ref().and_then(next), now) && has_all_data();
            return;
        };
        let redo =
            slot.standing.redo.iter().next().map(|span| calendar.interval(length, span.start));
        let next = next_interval(calendar, header, built);
        let is_due = outlook.reached(next.map(|(_, due)| due), now) && has_all_data();
        let next = next.filter(|_| is_due).map(|(span, _)| span);
        orders.span = redo.into_iter().chain(next).find(|span| self.is_covered_above(unit, *span));
    }

    /// Whether each interval model above the unit is done with this stretch of time.
    fn is_covered_above(&self, unit: &Unit, span: Span) -> bool {
        let above = self.graph.upstream(unit.name()).into_iter().filter_map(|name| self.unit(name));
        above.filter(|other| other.header().interval.is_some()).all(|other| {
            let standing = &self.slots[other.name()].standing;
            let Some(built) = &standing.built else { return false };
            let first = first_start(self.context.calendar, other.header(), built);
            let needed = Span { start: span.start.max(first.unwrap_or(span.start)), ..span };
            !standing.redo.overlaps(span)
                && (needed.start >= needed.end || built.covered.contains(needed))
        })
    }
}

impl Slot {
    pub(super) fn is_requested(&self) -> bool {
        let waits = self.standing.fault.as_ref().is_some_and(|fault| fault.cause == Cause::Cluster);
        self.request.is_some() || !self.standing.redo.is_empty() || waits
    }
}
