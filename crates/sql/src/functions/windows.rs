//! Time windows: `tumble(time, size)` is the start of the window that holds a time, and
//! `hop(time, slide, size)` lists the starts of all overlapping windows that hold it.

use std::sync::Arc;

use arrow::array::{AsArray, ListArray, TimestampMicrosecondArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit, TimestampMicrosecondType};
use datafusion::common::{Result, ScalarValue, exec_err, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

const MOST_WINDOWS_PER_ROW: i64 = 10_000;

pub(super) fn functions() -> [ScalarUDF; 2] {
    let signature = || Signature::user_defined(Volatility::Immutable);
    [false, true].map(|hopping| Windows { hopping, signature: signature() }.into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Windows {
    hopping: bool,
    signature: Signature,
}

impl Windows {
    fn microseconds(&self, interval: &ColumnarValue) -> Result<i64> {
        if let ColumnarValue::Scalar(ScalarValue::IntervalMonthDayNano(Some(length))) = interval
            && length.months == 0
            && let Some(days) = i64::from(length.days).checked_mul(86_400_000_000)
            && let Some(total @ 1..) = days.checked_add(length.nanoseconds / 1000)
        {
            return Ok(total);
        }
        exec_err!("{} needs constant, positive intervals without months", self.name())
    }
}

impl ScalarUDFImpl for Windows {
    fn name(&self) -> &str {
        if self.hopping { "hop" } else { "tumble" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        match arguments {
            [DataType::Timestamp(_, zone), lengths @ ..]
                if lengths.len() == 1 + usize::from(self.hopping) =>
            {
                let mut types = vec![DataType::Interval(IntervalUnit::MonthDayNano); lengths.len()];
                types.insert(0, DataType::Timestamp(TimeUnit::Microsecond, zone.clone()));
                Ok(types)
            }
            _ => plan_err!("expected tumble(timestamp, size) or hop(timestamp, slide, size)"),
        }
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let time = arguments[0].clone();
        Ok(if self.hopping { DataType::new_list(time, true) } else { time })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let times = call.args[0].to_array(call.number_rows)?;
        let time_type = times.data_type().clone();
        let times = times.as_primitive::<TimestampMicrosecondType>();
        let slide = self.microseconds(&call.args[1])?;
        let latest_start = |time: i64| time.saturating_sub(time.rem_euclid(slide));
        if !self.hopping {
            let starts: TimestampMicrosecondArray = times.unary(latest_start);
            return Ok(ColumnarValue::Array(Arc::new(starts.with_data_type(time_type))));
        }
        let size = self.microseconds(&call.args[2])?;
        if size / slide > MOST_WINDOWS_PER_ROW {
            return exec_err!("hop would put a row in more than {MOST_WINDOWS_PER_ROW} windows");
        }
        let mut starts = Vec::new();
        let offsets = OffsetBuffer::from_lengths(times.iter().map(|time| {
            let Some(time) = time else { return 0 };
            let before = starts.len();
            let earlier = std::iter::successors(Some(latest_start(time)), |s| s.checked_sub(slide));
            starts.extend(earlier.take_while(|start| time - start < size));
            starts.len() - before
        }));
        let starts = TimestampMicrosecondArray::from(starts).with_data_type(time_type.clone());
        let item = Arc::new(Field::new_list_field(time_type, true));
        Ok(ColumnarValue::Array(Arc::new(ListArray::try_new(
            item,
            offsets,
            Arc::new(starts),
            None,
        )?)))
    }
}
