//! What a pass over the files hands to the loop.

use tokio::sync::mpsc;

use crate::{Action, Change, Checkpoint, Delivery, Scope};

pub(super) struct Sent {
    pub delivery: Delivery,
    pub file: Option<String>,
    pub unread_bytes: u64,
}

/// The delivery that is being filled.
pub(super) struct Outbox {
    pub sender: mpsc::Sender<Sent>,
    pub delivery: Delivery,
    pub checkpoint: Checkpoint,
    pub bytes: usize,
    pub unread_bytes: u64,
    /// The tables whose replacement has begun. Until it ends nothing may become visible.
    pub replacing: Vec<String>,
    pub is_resync: bool,
}

impl Outbox {
    pub fn new(sender: mpsc::Sender<Sent>, is_resync: bool) -> Self {
        let (delivery, checkpoint, replacing) = Default::default();
        Self { sender, delivery, checkpoint, bytes: 0, unread_bytes: 0, replacing, is_resync }
    }

    pub fn begin_replace(&mut self, tables: impl Iterator<Item = String>, scope: &Scope) {
        self.replacing = tables.collect();
        let begin = |table: &String| Change {
            table: table.clone(),
            action: Action::BeginReplace(scope.clone()),
        };
        self.delivery.changes.extend(self.replacing.iter().map(begin));
    }

    pub fn end_replace(&mut self) {
        let end = |table| Change { table, action: Action::EndReplace };
        self.delivery.changes.extend(self.replacing.drain(..).map(end));
    }
}
