//! A source that plays seeded transactions on two tables.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use async_trait::async_trait;
use lakefeed_formats::Records;
use lakefeed_lake::Snapshot;
use lakefeed_sources::{
    Action, Change, Checkpoint, Delivery, Feed, Problem, Source, SourceError, Start,
};

pub const SETTINGS: &str = "
sources:
  shop: {type: postgres, url: 'postgres://unused', tables: [orders, users]}
";

pub const MODELS: [(&str, &str); 4] = [
    (
        "dwd.orders",
        "select o.id, u.value as region from ods.orders o left join ods.users u on o.value = u.id",
    ),
    (
        "dws.regions",
        "select region, count(*) as orders, max(id) as last from dwd.orders group by 1",
    ),
    // It reads a source table both directly and through two models.
    (
        "ads.users",
        "select u.id, r.orders from ods.users u join dws.regions r on u.value = r.region",
    ),
    ("ads.top", "select id, value from ods.orders order by value desc, id limit 3"),
];

pub const TABLES: [&str; 2] = ["ods.orders", "ods.users"];

/// Sets a row of a table, or with `None` deletes it.
type Write = (usize, i64, Option<i64>);

pub struct Script {
    transactions: Vec<Vec<Write>>,
    /// How many transactions it was told are durable.
    pub acknowledged: AtomicUsize,
}

impl Script {
    /// A longer script of the same seed starts with the shorter one.
    pub fn new(seed: u64, length: usize) -> Arc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut write = |table| {
            (table, random.i64(0..[12, 5][table]), (random.u8(..4) > 0).then(|| random.i64(0..5)))
        };
        let transactions = (0..length).map(|_| [0, 0, 1, 0, 1].map(&mut write).to_vec()).collect();
        Arc::new(Self { transactions, acknowledged: AtomicUsize::new(0) })
    }

    /// How many transactions a snapshot says that it has.
    pub fn position(snapshot: &Snapshot) -> usize {
        position(&lakefeed_ingest::source_state(snapshot, "shop"))
    }

    /// A table's rows after so many transactions, as sorted lines.
    pub fn lines(&self, table: usize, position: usize) -> Vec<String> {
        let writes =
            self.transactions[..position].iter().flatten().filter(|write| write.0 == table);
        let last: BTreeMap<_, _> = writes.map(|(_, id, value)| (id, value)).collect();
        let mut lines: Vec<_> = last
            .into_iter()
            .filter_map(|(id, value)| Some(format!("{id}|{}", (*value)?)))
            .collect();
        lines.sort();
        lines
    }
}

fn position(state: &lakefeed_sources::SourceState) -> usize {
    state.get("next").and_then(|next| next.as_u64()).unwrap_or(0) as usize
}

fn changes((table, id, value): &Write) -> [Change; 2] {
    let column = |value: Option<i64>| -> ArrayRef { Arc::new(Int64Array::from(vec![value])) };
    let columns = [("id", column(Some(*id)), true), ("value", column(*value), true)];
    let rows = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
    let define = Action::Define { schema: rows.schema(), key: vec!["id".into()] };
    let records = Records { deleted: Some(vec![value.is_none()].into()), ..rows.into() };
    [define, Action::Rows { records, origin: None }]
        .map(|action| Change { table: TABLES[*table].into(), action })
}

#[async_trait]
impl Source for Script {
    async fn check(&self, _: &Start) -> Vec<Problem> {
        Vec::new()
    }

    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError> {
        for (index, writes) in self.transactions.iter().enumerate().skip(position(&start.state)) {
            // Some transactions come in two deliveries, of which the first is staged.
            let (staged, rest) = writes.split_at(index % 3);
            let delivery = |writes: &[Write]| Delivery {
                changes: writes.iter().flat_map(changes).collect(),
                ..Delivery::default()
            };
            if !staged.is_empty() {
                feed.send(delivery(staged)).await?;
            }
            let state = BTreeMap::from([("next".into(), Some((index + 1).into()))]);
            let checkpoint = Some(Checkpoint { state, ..Checkpoint::default() });
            feed.send(Delivery { checkpoint, ..delivery(rest) }).await?.snapshot().await?;
            self.acknowledged.store(index + 1, Ordering::SeqCst);
            feed.loaded(TABLES.map(String::from).into());
        }
        feed.loaded(TABLES.map(String::from).into());
        Ok(())
    }
}
