//! The functions that Lakefeed adds to DataFusion's, or puts in their place.

pub(crate) mod checked;
pub(crate) mod patterns;
mod spark;
pub(crate) mod sum;
mod times;
mod windows;
pub(crate) mod zone;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState};

pub(crate) fn register(state: &mut SessionState) -> Result<()> {
    datafusion_functions_json::register_all(state)?;
    // Spark's functions fill gaps. Where a name is taken, the Postgres-like meaning stays.
    for function in spark::functions() {
        let aliases = function.aliases().iter().map(String::as_str);
        if aliases.chain([function.name()]).all(|name| state.udf(name).is_err()) {
            state.register_udf(function)?;
        }
    }
    for function in datafusion_spark::all_default_aggregate_functions() {
        if state.udaf(function.name()).is_err() {
            state.register_udaf(function)?;
        }
    }
    for function in sum::functions() {
        state.register_udaf(function.into())?;
    }
    for function in windows::functions() {
        state.register_udf(function.into())?;
    }
    for name in times::NAMES {
        let builtin = state.udf(name)?;
        state.register_udf(Arc::new(times::Conversion { builtin }.into()))?;
    }
    Ok(())
}
