//! The instant at which a zone's clocks show a wall-clock value.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

pub(crate) fn in_zone(unit: TimeUnit, zone: &Arc<str>) -> ScalarUDF {
    InZone {
        name: format!("in_zone[{zone}]"),
        target: DataType::Timestamp(unit, Some(zone.clone())),
        signature: Signature::any(1, Volatility::Immutable),
    }
    .into()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct InZone {
    name: String,
    target: DataType,
    signature: Signature,
}

impl ScalarUDFImpl for InZone {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.target.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        call.args[0].cast_to(&self.target, None)
    }
}
