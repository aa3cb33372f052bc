//! DataFusion's functions between times and text, with a shortcut and a correction.

use std::sync::Arc;

use arrow::array::{Array, AsArray, UInt32Array, make_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

const MICROS_PER_SECOND: i64 = 1_000_000;

pub(super) const NAMES: [&str; 6] = [
    "to_char",
    "to_timestamp",
    "to_timestamp_seconds",
    "to_timestamp_millis",
    "to_timestamp_micros",
    "to_timestamp_nanos",
];

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Conversion {
    pub builtin: Arc<ScalarUDF>,
}

impl ScalarUDFImpl for Conversion {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        self.builtin.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.builtin.return_type(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.name() == "to_char" { self.format(call) } else { self.parse(call) }
    }
}

impl Conversion {
    /// For a column of text, the built-in function gives the right instants without their zone.
    fn parse(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let promised = call.return_type().clone();
        Ok(match self.builtin.inner().invoke_with_args(call)? {
            ColumnarValue::Array(times) => {
                let zoned = times.to_data().into_builder().data_type(promised).build()?;
                ColumnarValue::Array(make_array(zoned))
            }
            constant => constant,
        })
    }

    /// Formats a run of times within one second once. That costs hundreds of nanoseconds, and
    /// events mostly come in order.
    fn format(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let times = match &call.args[..] {
            // Only `%+` and the fields that end in `f` show fractions of a second.
            [
                ColumnarValue::Array(times),
                ColumnarValue::Scalar(ScalarValue::Utf8(Some(pattern))),
            ] if !pattern.contains(['f', '+']) => {
                times.as_primitive_opt::<TimestampMicrosecondType>()
            }
            _ => None,
        };
        let Some(times) = times else { return self.builtin.invoke_with_args(call) };
        let (mut first_rows, mut last) = (Vec::new(), None);
        let runs = (0..times.len()).map(|row| {
            let second =
                times.is_valid(row).then(|| times.value(row).div_euclid(MICROS_PER_SECOND));
            if last.replace(second) != Some(second) {
                first_rows.push(row as u32);
            }
            first_rows.len() as u32 - 1
        });
        let runs = UInt32Array::from_iter_values(runs);
        let count = first_rows.len();
        let firsts = take(times, &UInt32Array::from(first_rows), None)?;
        (call.args[0], call.number_rows) = (ColumnarValue::Array(firsts), count);
        let texts = self.builtin.invoke_with_args(call)?.into_array(count)?;
        Ok(ColumnarValue::Array(take(&texts, &runs, None)?))
    }
}
