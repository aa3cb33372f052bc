//! Arithmetic that fails where DataFusion's operators wrap or give infinity.

use arrow::array::{Array, ArrayRef, AsArray, Datum};
use arrow::compute::cast;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Float64Type};
use arrow::error::ArrowError;
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr_common::datum::apply;

/// The checked form of an operator, if it needs one for two operands of this type.
pub(crate) fn operator(operator: Operator, operands: &DataType) -> Option<ScalarUDF> {
    let name = match operator {
        Operator::Plus if operands.is_integer() => "add",
        Operator::Minus if operands.is_integer() => "subtract",
        Operator::Multiply if operands.is_integer() => "multiply",
        Operator::Divide if operands.is_floating() => "divide",
        _ => return None,
    };
    Some(Checked { name, operator, signature: Signature::any(2, Volatility::Immutable) }.into())
}

pub(crate) fn all() -> impl Iterator<Item = ScalarUDF> {
    let whole = [Operator::Plus, Operator::Minus, Operator::Multiply];
    let whole = whole.map(|each| operator(each, &DataType::Int64));
    whole.into_iter().chain([operator(Operator::Divide, &DataType::Float64)]).flatten()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    name: &'static str,
    operator: Operator,
    signature: Signature,
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = match self.operator {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            Operator::Multiply => numeric::mul,
            _ => divide_floats,
        };
        apply(&call.args[0], &call.args[1], kernel)
    }
}

fn divide_floats(dividends: &dyn Datum, divisors: &dyn Datum) -> Result<ArrayRef, ArrowError> {
    let quotients = numeric::div(dividends, divisors)?;
    let (divisors, is_constant) = divisors.get();
    let divisors = cast(divisors, &DataType::Float64)?;
    let divisors = divisors.as_primitive::<Float64Type>().values();
    let by_zero =
        |row| divisors[if is_constant { 0 } else { row }] == 0.0 && quotients.is_valid(row);
    if divisors.contains(&0.0) && (0..quotients.len()).any(by_zero) {
        return Err(ArrowError::DivideByZero);
    }
    Ok(quotients)
}
