use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Period, Secret};

/// Where to say that a problem started or ended.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct Alert {
    pub webhook: Secret,
    #[serde(default)]
    pub format: AlertFormat,
    /// How often to repeat a problem that lasts.
    #[serde(default = "default_remind")]
    pub remind: Period,
}

fn default_remind() -> Period {
    Period::seconds(4 * 3600)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AlertFormat {
    #[default]
    Json,
    Slack,
    Alertmanager,
    Dingtalk,
    Feishu,
}
