//! Whether a model stays right when rows that it has already taken in vanish unannounced.

use super::folds::Function;
use super::join::Alone;
use super::node::{Node, Operator};
use super::source::Origin;
use super::{Program, Rule};

impl Program {
    /// What it derived from the vanished rows must stay as it is. So no step may go back to the
    /// input to compute a result afresh.
    pub(crate) fn outlasts(&self, input: &str, only_grows: bool) -> bool {
        let steps_hold = self.steps.iter().all(|step| {
            let Some(node) = step.input().filter(|node| reads(node, input)) else { return true };
            let looks_back = match &step.rule {
                Rule::Aggregate(aggregation) => {
                    // An extreme is sought again only when a row leaves.
                    let has_extreme = aggregation
                        .calls
                        .iter()
                        .any(|call| matches!(call.function, Function::Extreme { .. }));
                    has_extreme && !(only_grows && node.sources().len() == 1)
                }
                Rule::Store(_) => false,
                Rule::Recompute(_) | Rule::Top(_) | Rule::Lookup(_) | Rule::Constant(..) => true,
            };
            !looks_back && passes_through(node, input)
        });
        steps_hold && passes_through(&self.result, input)
    }
}

fn reads(node: &Node, input: &str) -> bool {
    node.sources()
        .iter()
        .any(|source| matches!(&source.origin, Origin::Input(name) if name == input))
}

/// Whether no row of the node depends on the absence of one of the input's.
fn passes_through(node: &Node, input: &str) -> bool {
    let here = match &node.operator {
        Operator::Join(join) => (0..2).all(|side| {
            let other = &join.sides[1 - side];
            !reads(&join.sides[side].node, input)
                || matches!(other.alone, Alone::Never) && !reads(&other.node, input)
        }),
        _ => true,
    };
    here && node.inputs().into_iter().all(|child| passes_through(child, input))
}
