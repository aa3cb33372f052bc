//! Rows by partition, and in the table's order.

use std::collections::BTreeMap;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{concat, interleave_record_batch};
use arrow::row::{RowConverter, Rows, SortField};
use rayon::prelude::*;

use crate::scalar::Scalar;
use crate::shape::Shape;

/// Rows of one partition.
pub(crate) struct Piece {
    pub partition: Vec<Option<Scalar>>,
    pub batches: Vec<RecordBatch>,
}

pub(crate) fn arrange(
    shape: &Shape,
    batches: Vec<RecordBatch>,
    group_rows: usize,
) -> Result<Vec<Piece>> {
    let whole = |column: usize| {
        concat(&batches.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<_>>())
    };
    let mut partitions = Vec::new();
    for field in &shape.partitions {
        let column = shape.position_of(field.source_id).expect("partitions follow the columns");
        partitions.push(field.transform.apply(&whole(column)?)?);
    }
    let sort_by = shape.layout.sort_by.iter().filter_map(|name| shape.schema().index_of(name).ok());
    let order = sort_by.map(whole).collect::<Result<Vec<_>, _>>()?;
    let partition_at = |row| partitions.iter().map(|values| Scalar::at(values, row)).collect();

    let spots: Vec<(usize, usize)> = match partitions.is_empty() && order.is_empty() {
        true => return Ok(vec![Piece { partition: Vec::new(), batches }]),
        false => batches
            .iter()
            .enumerate()
            .flat_map(|(index, batch)| (0..batch.num_rows()).map(move |row| (index, row)))
            .collect(),
    };
    let (partition_keys, order) = (comparable(&partitions)?, comparable(&order)?);
    let mut members: BTreeMap<&[u8], Vec<usize>> = BTreeMap::new();
    for row in 0..spots.len() {
        let key = partition_keys.as_ref().map_or(&[][..], |keys| keys.row(row).data());
        members.entry(key).or_default().push(row);
    }
    if members.len() == 1 && order.is_none() {
        return Ok(vec![Piece { partition: partition_at(0), batches }]);
    }
    let sources: Vec<&RecordBatch> = batches.iter().collect();
    let piece = |(_, mut rows): (_, Vec<usize>)| {
        if let Some(order) = &order {
            rows.par_sort_by_key(|row| order.row(*row));
        }
        let gather = |rows: &[usize]| {
            interleave_record_batch(
                &sources,
                &rows.iter().map(|row| spots[*row]).collect::<Vec<_>>(),
            )
        };
        let batches = rows.par_chunks(group_rows).map(gather).collect::<Result<_, _>>()?;
        Ok(Piece { partition: partition_at(rows[0]), batches })
    };
    members.into_par_iter().map(piece).collect()
}

fn comparable(columns: &[ArrayRef]) -> Result<Option<Rows>> {
    if columns.is_empty() {
        return Ok(None);
    }
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
    Ok(Some(RowConverter::new(fields.collect())?.convert_columns(columns)?))
}
