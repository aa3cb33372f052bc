//! Models that keep what they derived from rows which `retain` has removed.

use anyhow::Result;
use lakefeed_project::Keep;

use super::job::{Job, Plan};
use crate::calendar::Span;
use crate::stored::{Cause, Fault};
use crate::upkeep::{Aged, outlived_inputs};

impl Job {
    /// Refreshes the model's own rows, as if those of its inputs that aged out had never been there.
    pub(super) fn refresh_rows(&mut self, target: &str, plan: &Plan) -> Result<(), Fault> {
        let outlasts = |input: &&String| {
            self.context.outlived_options(input).is_some_and(|options| {
                let only_grows = options.key.is_empty() || options.keep == Keep::First;
                plan.compiled.outlasts(input, only_grows)
            })
        };
        self.made.built.outlasts =
            plan.compiled.inputs().keys().filter(outlasts).cloned().collect();

        let outlived = self.outlived()?;
        if !self.can_apply_changes(target, plan) {
            if let Some((input, aged)) = outlived.first() {
                self.refuse_loss("a rebuild", input, aged)?;
            }
            self.made.built.whole_at = self.head.number() + 1;
            return self.refresh(target, plan, false);
        }
        let seen = self.before.clone();
        for (input, aged) in &outlived {
            let Some(stored) = self.unit.inputs.get(input) else { continue };
            let (before, after) = (&self.before[stored], &self.after[stored]);
            let removed = before.only(&after.changes_since(before).removed);
            if removed.rows() > 0 {
                let condition = self.context.session.condition(before.schema(), &aged.condition);
                let gone = condition.map_err(anyhow::Error::from)?.matching(&removed)?;
                if gone.len() < removed.rows() && !plan.compiled.outlasts(input, false) {
                    self.refuse_loss("seeking a `min` or `max` again after a delete", input, aged)?;
                }
                self.before.insert(stored.clone(), before.only(&before.ids().minus(&gone)));
            }
        }
        self.refresh(target, plan, !outlived.is_empty())?;
        // Its checks go by the inputs as they are.
        self.before.extend(self.unit.inputs_among(&seen));
        Ok(())
    }

    /// Refuses to run an interval again once some of its input is gone.
    pub(super) fn guard_interval(&self, span: Span) -> Result<(), Fault> {
        let outlived = self.outlived()?;
        match outlived.iter().find(|(_, aged)| span.start < aged.cutoff) {
            Some((input, aged)) if self.made.built.covered.overlaps(span) => {
                self.refuse_loss("running that interval again", input, aged)
            }
            _ => Ok(()),
        }
    }

    fn outlived(&self) -> Result<Vec<(String, Aged)>> {
        let Some(built) = &self.previous.built else { return Ok(Vec::new()) };
        Ok(outlived_inputs(&self.head, built)?.into_iter().collect())
    }

    fn refuse_loss(&self, action: &str, input: &str, aged: &Aged) -> Result<(), Fault> {
        if self.orders.accept {
            return Ok(());
        }
        Err(Cause::Check.fault(format!(
            "{action} would lose what it derived from the rows of {input} before {}, which `retain` has removed",
            self.context.calendar.show(aged.cutoff)
        )))
    }
}
