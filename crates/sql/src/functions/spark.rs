//! Spark's functions, with the arguments that Spark itself would accept.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    TypeSignature,
};

pub(super) fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    datafusion_spark::all_default_scalar_functions().into_iter().map(|inner| {
        if inner.signature().type_signature == TypeSignature::UserDefined
            || inner.signature().type_signature.supports_zero_argument()
        {
            return inner;
        }
        let signature = Signature::user_defined(inner.signature().volatility);
        Arc::new(Narrowing { inner, signature }.into())
    })
}

/// A whole number is an `int` in Spark and a `bigint` here, and Spark takes a timestamp for a date.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Narrowing {
    inner: Arc<ScalarUDF>,
    signature: Signature,
}

impl ScalarUDFImpl for Narrowing {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn aliases(&self) -> &[String] {
        self.inner.aliases()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        let coerce = |narrow: fn(&DataType) -> DataType| {
            let fields =
                arguments.iter().map(|given| Arc::new(Field::new("", narrow(given), true)));
            fields_with_udf(&fields.collect::<Vec<_>>(), self.inner.as_ref())
        };
        let narrowed = |given: &DataType| match given {
            DataType::Int64 => DataType::Int32,
            DataType::Timestamp(..) => DataType::Date32,
            other => other.clone(),
        };
        let fields = coerce(DataType::clone).or_else(|error| coerce(narrowed).or(Err(error)))?;
        Ok(fields.iter().map(|field| field.data_type().clone()).collect())
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.inner.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.inner.return_field_from_args(arguments)
    }

    fn simplify(
        &self,
        arguments: Vec<Expr>,
        context: &SimplifyContext,
    ) -> Result<ExprSimplifyResult> {
        self.inner.simplify(arguments, context)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.inner.invoke_with_args(call)
    }
}
