//! `sum` and `avg` on [`Totals`]. DataFusion's wrap on overflow and depend on the order of rows.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::compute::{not, nullif, prep_null_mask_filter};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::{average::avg_udaf, sum::sum_udaf};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature,
};

use crate::totals::{Totals, WHOLE};

pub(super) fn functions() -> [AggregateUDF; 2] {
    [sum_udaf(), avg_udaf()].map(|builtin| Summing { builtin, gives_state: false }.into())
}

/// A sum as a model's hidden table keeps it: unrounded, and without a decimal's scale.
pub(crate) fn sum_state() -> AggregateUDF {
    Summing { builtin: sum_udaf(), gives_state: true }.into()
}

/// Takes its types from the built-in function, and leaves it the types that `Totals` lacks.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Summing {
    builtin: Arc<AggregateUDF>,
    gives_state: bool,
}

impl Summing {
    fn totals(&self, input: &[FieldRef], output: &FieldRef) -> Option<Totals> {
        Totals::new(input[0].data_type(), output.data_type(), self.name() == "avg")
    }

    fn single(&self, call: &AccumulatorArgs) -> Option<Box<dyn Accumulator>> {
        let mut totals = self.totals(call.expr_fields, &call.return_field)?;
        totals.resize(1);
        if call.is_distinct {
            let input = call.expr_fields[0].data_type().clone();
            return Some(Box::new(Distinct { empty: totals, input, seen: HashSet::new() }));
        }
        Some(Box::new(Single(totals)))
    }
}

impl AggregateUDFImpl for Summing {
    fn name(&self) -> &str {
        if self.gives_state { "sum_state" } else { self.builtin.name() }
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        self.builtin.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match self.gives_state {
            true => Ok(if arguments[0].is_floating() { DataType::Binary } else { WHOLE }),
            false => self.builtin.return_type(arguments),
        }
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.single(&call).map_or_else(|| self.builtin.accumulator(call), Ok)
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let single = self.single(&call).filter(|_| !call.is_distinct);
        single.map_or_else(|| self.builtin.create_sliding_accumulator(call), Ok)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let types = match self.totals(call.input_fields, &call.return_field) {
            None => return self.builtin.state_fields(call),
            Some(_) if call.is_distinct => {
                vec![DataType::new_list(call.input_fields[0].data_type().clone(), true)]
            }
            Some(totals) => totals.state_types().to_vec(),
        };
        let field = |(n, data_type)| Field::new(format!("{}[{n}]", call.name), data_type, true);
        Ok(types.into_iter().enumerate().map(field).map(Arc::new).collect())
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        !call.is_distinct && self.totals(call.expr_fields, &call.return_field).is_some()
    }

    fn create_groups_accumulator(
        &self,
        call: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        match self.totals(call.expr_fields, &call.return_field) {
            Some(totals) => Ok(Box::new(Grouped { empty: totals.clone(), totals })),
            None => self.builtin.create_groups_accumulator(call),
        }
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}

#[derive(Debug)]
struct Single(Totals);

impl Accumulator for Single {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.add(&values[0], |_| 0, 1)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.add(&values[0], |_| 0, -1)
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.state().iter().map(|column| ScalarValue::try_from_array(column, 0)).collect()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge(states, |_| 0)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.0.values()?, 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.0.size_bytes()
    }
}

#[derive(Debug)]
struct Distinct {
    empty: Totals,
    input: DataType,
    seen: HashSet<ScalarValue>,
}

impl Distinct {
    fn list(&self) -> Arc<arrow::array::ListArray> {
        ScalarValue::new_list_nullable(&Vec::from_iter(self.seen.iter().cloned()), &self.input)
    }
}

impl Accumulator for Distinct {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let values = &values[0];
        for row in (0..values.len()).filter(|row| values.is_valid(*row)) {
            self.seen.insert(ScalarValue::try_from_array(values, row)?);
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::List(self.list())])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0].as_list::<i32>().iter().flatten().try_for_each(|list| self.update_batch(&[list]))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut sum = Single(self.empty.clone());
        sum.update_batch(&[self.list().value(0)])?;
        sum.evaluate()
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.seen.capacity() * size_of::<ScalarValue>()
    }
}

struct Grouped {
    totals: Totals,
    empty: Totals,
}

/// Turns the values that a FILTER clause rejects into NULL.
fn filtered(values: &ArrayRef, filter: Option<&BooleanArray>) -> Result<ArrayRef> {
    Ok(match filter {
        Some(filter) if filter.null_count() > 0 => {
            nullif(values, &not(&prep_null_mask_filter(filter))?)?
        }
        Some(filter) => nullif(values, &not(filter)?)?,
        None => values.clone(),
    })
}

impl GroupsAccumulator for Grouped {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.totals.resize(group_count);
        self.totals.add(&filtered(&values[0], filter)?, |row| groups[row], 1)
    }

    fn merge_batch(&mut self, state: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.totals.resize(count);
        self.totals.merge(state, |row| groups[row])
    }

    fn evaluate(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        self.totals.take(groups).values()
    }

    fn state(&mut self, groups: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(self.totals.take(groups).state())
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let mut each_row = self.empty.clone();
        each_row.resize(values[0].len());
        each_row.add(&filtered(&values[0], filter)?, |row| row, 1)?;
        Ok(each_row.state())
    }

    fn size(&self) -> usize {
        self.totals.size_bytes()
    }
}
