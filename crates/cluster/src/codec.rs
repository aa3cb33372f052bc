//! Plans as bytes, and the settings under which each process of a cluster reads them.

use std::sync::Arc;

use ballista_core::config::{
    BALLISTA_BROADCAST_JOIN_THRESHOLD_BYTES, BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, BallistaConfig,
};
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::{Result, internal_err, not_impl_err};
use datafusion::execution::{FunctionRegistry, SessionState, TaskContext};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use lakefeed_sql::Session;

use crate::broadcast::Broadcast;
use crate::errand::{Errand, Task};
use crate::link::{Link, MESSAGE_BYTES};

/// The first byte of a node says what it is. Errands use the numbers of their tasks.
const BALLISTA: u8 = 0;
const BROADCAST: u8 = 1;

pub(crate) type Plan = Arc<dyn ExecutionPlan>;

#[derive(Debug)]
pub(crate) struct Codec {
    /// The project's functions and settings, as each process of the cluster has them.
    pub state: SessionState,
    ballista: BallistaPhysicalExtensionCodec,
}

impl Codec {
    pub fn new(session: &Session, link: &Link) -> anyhow::Result<Arc<Self>> {
        let (mut state, secured) = (session.portable_state()?, link.clone());
        let mut config = (state.config().clone().with_option_extension(BallistaConfig::default()))
            .with_ballista_use_tls(link.has_tls())
            .with_ballista_grpc_client_max_message_size(MESSAGE_BYTES)
            .with_ballista_override_create_grpc_client_endpoint(Arc::new(move |endpoint| {
                Ok(secured.secure(endpoint)?)
            }));
        let options = config.options_mut();
        options.set(BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, "200")?;
        // Joins are chosen before the plan is sent.
        options.set(BALLISTA_BROADCAST_JOIN_THRESHOLD_BYTES, "0")?;
        // These two pass rows or bounds between the partitions of one process.
        options.optimizer.enable_round_robin_repartition = false;
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false")?;
        options.optimizer.repartition_file_scans = false;
        *state.config_mut() = config;
        Ok(Arc::new(Self { state, ballista: BallistaPhysicalExtensionCodec::default() }))
    }

    pub fn encode(&self, plan: Plan) -> Result<Vec<u8>> {
        Ok(physical_plan_to_bytes_with_extension_codec(plan, self)?.into())
    }

    pub fn decode(&self, bytes: &[u8], context: &TaskContext) -> Result<Plan> {
        physical_plan_from_bytes_with_extension_codec(bytes, context, self)
    }
}

/// A function travels as its name, so it must be the one that has this name over there.
fn ensure_same<F: PartialEq>(name: &str, function: &F, named: Result<Arc<F>>) -> Result<()> {
    match named.is_ok_and(|named| *named == *function) {
        true => Ok(()),
        false => not_impl_err!("executors do not have this form of {name}()"),
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        node: Plan,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        // The inputs are encoded by the caller.
        let hollow = |plan: &Plan| Arc::new(EmptyExec::new(plan.schema())) as Plan;
        if let Some(errand) = node.downcast_ref::<Errand>() {
            bytes.push(errand.task as u8);
            bytes.extend(self.encode(hollow(&node))?);
        } else if let Some(Broadcast(join)) = node.downcast_ref() {
            let inputs = join.children().into_iter().map(hollow).collect();
            bytes.push(BROADCAST);
            bytes.extend(self.encode(replace_children_if_necessary(join.clone(), inputs)?)?);
        } else {
            bytes.push(BALLISTA);
            self.ballista.try_encode(node, bytes, converter)?;
        }
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        match bytes {
            [BALLISTA, node @ ..] => self.ballista.try_decode(node, inputs, context, converter),
            [BROADCAST, join @ ..] => {
                let join = self.decode(join, context)?;
                Ok(Arc::new(Broadcast(replace_children_if_necessary(join, inputs.to_vec())?)))
            }
            [number, schema @ ..] if let Some(task) = Task::numbered(*number) => {
                Errand::over(task, self.decode(schema, context)?.schema(), inputs.to_vec())
            }
            _ => internal_err!("the plan has a node of an unknown kind"),
        }
    }

    fn try_encode_udf(&self, function: &ScalarUDF, _: &mut Vec<u8>) -> Result<()> {
        ensure_same(function.name(), function, self.state.udf(function.name()))
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, _: &mut Vec<u8>) -> Result<()> {
        ensure_same(function.name(), function, self.state.udaf(function.name()))
    }
}
