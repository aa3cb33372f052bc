use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Secret;
use crate::scalars::written_as_text;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct HiveSink {
    /// The metastore, as `thrift://host:9083`.
    pub url: ThriftUrl,
    #[serde(flatten)]
    pub tables: CatalogTables,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct RestSink {
    /// The catalog, without `/v1`.
    pub url: Secret,
    /// Which of the server's warehouses to use.
    pub warehouse: Option<String>,
    /// A bearer token.
    pub token: Option<Secret>,
    /// Gets tokens with OAuth2 client credentials, instead of `token`.
    pub oauth: Option<OauthClient>,
    #[serde(flatten)]
    pub tables: CatalogTables,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct OauthClient {
    pub client_id: String,
    pub client_secret: Secret,
    #[serde(default = "catalog_scope")]
    pub scope: String,
    /// The token endpoint, if not the catalog's own.
    pub url: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct CatalogTables {
    /// Full names or `*` patterns.
    pub tables: Vec<String>,
    /// By default each table goes to the database that is named like its schema.
    pub database: Option<String>,
}

impl CatalogTables {
    pub(crate) fn patterns(&self) -> Vec<&str> {
        self.tables.iter().map(String::as_str).collect()
    }

    /// The database and the name that a table gets.
    pub fn place<'a>(&'a self, table: &'a str) -> (&'a str, &'a str) {
        let (schema, name) = table.split_once('.').unwrap_or(("default", table));
        (self.database.as_deref().unwrap_or(schema), name)
    }

    pub(crate) fn target(&self, table: &str) -> String {
        let (database, name) = self.place(table);
        format!("{database}.{name}")
    }
}

/// `thrift://host:port`
#[derive(Clone, Debug, PartialEq)]
pub struct ThriftUrl(String);
written_as_text!(ThriftUrl, "thrift-url");

impl ThriftUrl {
    /// `host:port`
    pub fn address(&self) -> &str {
        &self.0
    }
}

impl FromStr for ThriftUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_valid = |address: &&str| {
            let has_port = address.rsplit_once(':').is_some_and(|it| it.1.parse::<u16>().is_ok());
            has_port && !address.contains(['@', ',', '/'])
        };
        let address = text.strip_prefix("thrift://").filter(is_valid);
        // The text is not repeated, as a mistaken one may hold a password.
        address.map(|it| Self(it.into())).ok_or_else(|| "write it as thrift://host:9083".into())
    }
}

impl fmt::Display for ThriftUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "thrift://{}", self.0)
    }
}

fn catalog_scope() -> String {
    "catalog".into()
}
