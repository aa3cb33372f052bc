use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;

/// Decoded records in source order.
///
/// Columns meet the table's by name. A column that the table lacks is added, a wider type widens
/// it, and a column missing here is NULL.
#[derive(Clone, Debug)]
pub struct Records {
    pub rows: RecordBatch,
    /// Set for each row that deletes its key; in a table without a key, one equal row.
    pub deleted: Option<BooleanBuffer>,
    /// By column, the rows whose value the source left out because it did not change.
    ///
    /// The value comes from the key's previous version. A change of key is a delete followed by
    /// an insert, and there it comes from the row that this delete removed.
    pub unchanged: Vec<(String, BooleanBuffer)>,
}

impl From<RecordBatch> for Records {
    fn from(rows: RecordBatch) -> Self {
        Self { rows, deleted: None, unchanged: Vec::new() }
    }
}
