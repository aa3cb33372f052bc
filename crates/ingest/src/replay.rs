//! Reading dead letters again.

use anyhow::Result;
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::SchemaRef;
use arrow::json::ReaderBuilder;
use lakefeed_formats::Records;
use lakefeed_lake::Snapshot;
use lakefeed_sources::{Action, Change, DeadLetter, Delivery, Source, Start};

use crate::Stamp;
use crate::letters::{DECODED_DELETE, DECODED_PART, DECODED_ROW, each_letter};

/// Dead letters that followed each other with no good record between them.
#[derive(Clone, Debug)]
pub struct Letters {
    pub letters: Vec<DeadLetter>,
    pub(crate) ids: Vec<u64>,
    pub(crate) stamps: Vec<Stamp>,
}

/// A source's dead letters, oldest first.
pub fn stored_letters(snapshot: &Snapshot, source: &str) -> Result<Vec<Letters>> {
    let mut all = Vec::new();
    each_letter(snapshot, source, |id, letter| all.push((id, letter)))?;
    all.sort_by_key(|(id, letter)| (letter.stamp, *id));
    let mut groups: Vec<Letters> = Vec::new();
    for (id, letter) in all {
        let (stamp, record) = (letter.stamp, letter.record);
        let follows = |group: &&mut Letters| {
            let first = &group.letters[0];
            group.stamps.last().is_some_and(|last| stamp - last <= 1)
                && (&first.table, &first.origin, &first.context)
                    == (&record.table, &record.origin, &record.context)
        };
        match groups.last_mut().filter(follows) {
            Some(group) => {
                group.letters.push(record);
                group.ids.push(id);
                group.stamps.push(stamp);
            }
            None => {
                groups.push(Letters { letters: vec![record], ids: vec![id], stamps: vec![stamp] })
            }
        }
    }
    Ok(groups)
}

/// Decodes the letters under today's settings, for [`crate::Ingest::push_replay`].
pub async fn read_again(
    source: &dyn Source,
    mut start: Start,
    groups: Vec<Letters>,
) -> Result<Vec<(Letters, Delivery)>> {
    let mut replays = Vec::new();
    for group in groups {
        let first = &group.letters[0];
        let delivery = match first.context.as_deref() {
            // What the source left out is no more known than it was.
            Some(DECODED_PART) => continue,
            Some(DECODED_ROW | DECODED_DELETE) => {
                let schema = first.table.as_ref().and_then(|table| start.schemas.get(table));
                let Some(schema) = schema else { continue };
                decoded_rows(&group.letters, schema)?
            }
            _ => source.replay(&start, group.letters.clone()).await?,
        };
        // The next group is read with what the decoder has learned from this one.
        for (key, value) in delivery.checkpoint.iter().flat_map(|checkpoint| &checkpoint.state) {
            match value {
                Some(value) => start.state.insert(key.clone(), value.clone()),
                None => start.state.remove(key),
            };
        }
        replays.push((group, delivery));
    }
    Ok(replays)
}

fn decoded_rows(letters: &[DeadLetter], schema: &SchemaRef) -> Result<Delivery> {
    let reader = ReaderBuilder::new(schema.clone()).with_coerce_primitive(true);
    let mut decoder = reader.with_batch_size(letters.len()).build_decoder()?;
    for letter in letters {
        decoder.decode(&letter.raw)?;
    }
    let DeadLetter { table, origin, context, .. } = letters[0].clone();
    let changes = decoder.flush()?.zip(table).map(|(rows, table)| {
        let deletes = context.as_deref() == Some(DECODED_DELETE);
        let deleted = deletes.then(|| BooleanBuffer::new_set(rows.num_rows()));
        let records = Records { deleted, ..rows.into() };
        Change { table, action: Action::Rows { records, origin } }
    });
    Ok(Delivery { changes: changes.into_iter().collect(), ..Delivery::default() })
}
