//! An Iceberg REST catalog.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use lakefeed_project::RestSink;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};

use super::{CONNECT_TIMEOUT, TIMEOUT, folder_of, is_ours, metadata_prefix, require_ours};
use crate::Catalog;

/// How long a session lasts if the catalog does not say.
const SESSION_SECONDS: u64 = 3600;

pub(crate) struct RestCatalog {
    settings: RestSink,
    client: Client,
    session: Option<Session>,
}

#[derive(Clone)]
struct Session {
    client: Client,
    /// Down to the prefix that the catalog asks for.
    root: Url,
    token: Option<String>,
    renew_at: Instant,
}

struct Reply {
    status: StatusCode,
    body: Value,
}

/// What the catalog has under a name.
enum Entry {
    Missing,
    At(Option<String>),
    /// Ours, and the catalog cannot load it, since its metadata was expired or dropped.
    Dangling,
}

impl RestCatalog {
    pub(crate) fn new(settings: RestSink) -> Result<Self> {
        // A redirect would turn a POST into a GET, which succeeds without registering.
        let client = Client::builder().redirect(reqwest::redirect::Policy::none());
        let client = client.timeout(TIMEOUT).connect_timeout(CONNECT_TIMEOUT).build()?;
        Ok(Self { settings, client, session: None })
    }

    fn session(&mut self) -> Result<Session> {
        if let Some(session) = self.session.as_ref().filter(|it| Instant::now() < it.renew_at) {
            return Ok(session.clone());
        }
        let url = Url::parse(self.settings.url.expose()).context("`url` is not valid")?;
        let root = below(&url, ["v1"])?;
        let (token, seconds) = self.token(&root)?;
        let renew_at = Instant::now() + Duration::from_secs(seconds.min(SESSION_SECONDS) / 2);
        let mut session = Session { client: self.client.clone(), root, token, renew_at };

        let warehouse: Vec<_> =
            self.settings.warehouse.iter().map(|it| ("warehouse", it)).collect();
        let request = session.request(Method::GET, &["config"])?.query(&warehouse);
        let config = send(request)?.success("read the catalog's configuration")?;
        let prefix = ["overrides", "defaults"].iter().find_map(|it| config[it]["prefix"].as_str());
        if let Some(prefix) = prefix.filter(|prefix| !prefix.is_empty()) {
            // It comes ready for a URL, and may have several segments.
            let path = format!("{}/{prefix}", session.root.path());
            session.root.set_path(&path);
        }
        Ok(self.session.insert(session).clone())
    }

    /// The bearer token, and the seconds for which it holds.
    fn token(&self, root: &Url) -> Result<(Option<String>, u64)> {
        let Some(oauth) = &self.settings.oauth else {
            let token = self.settings.token.as_ref().map(|token| token.expose().into());
            return Ok((token, SESSION_SECONDS));
        };
        let url = match &oauth.url {
            Some(url) => Url::parse(url.expose()).context("`oauth.url` is not valid")?,
            None => below(root, ["oauth", "tokens"])?,
        };
        let reply = send(self.client.post(url).form(&[
            ("grant_type", "client_credentials"),
            ("client_id", &oauth.client_id),
            ("client_secret", oauth.client_secret.expose()),
            ("scope", &oauth.scope),
        ]))?;
        // The reply's text is left out, as it may repeat the request.
        let Some(token) = reply.body["access_token"].as_str() else {
            bail!("the OAuth server gave no token, and answered {}", reply.status)
        };
        Ok((Some(token.into()), reply.body["expires_in"].as_u64().unwrap_or(SESSION_SECONDS)))
    }
}

impl Catalog for RestCatalog {
    fn check(&mut self) -> Result<()> {
        let request = self.session()?.request(Method::GET, &["namespaces"])?;
        send(request)?.success("list the catalog's namespaces").map(drop)
    }

    fn register(&mut self, table: &str, metadata_location: &str, metadata: &Value) -> Result<()> {
        let (session, folder) = (self.session()?, folder_of(metadata)?);
        let (namespace, name) = self.settings.tables.place(table);
        let action = format!("register {namespace}.{name}");
        let register = |body: Value| {
            send(session.request(Method::POST, &["namespaces", namespace, "register"])?.json(&body))
        };
        let request = json!({"name": name, "metadata-location": metadata_location});
        match session.entry(namespace, name, folder)? {
            Entry::Missing => session.ensure_namespace(namespace)?,
            Entry::Dangling => session.remove(namespace, name)?,
            Entry::At(current) if current.as_deref() == Some(metadata_location) => return Ok(()),
            Entry::At(current) => {
                require_ours(&format!("{namespace}.{name}"), current.as_deref(), folder)?;
                let mut overwrite = request.clone();
                overwrite["overwrite"] = true.into();
                let reply = register(overwrite)?;
                // A catalog that cannot overwrite has no other way to move an entry.
                if reply.status != StatusCode::CONFLICT {
                    return reply.success(&action).map(drop);
                }
                session.remove(namespace, name)?;
            }
        }
        register(request)?.success(&action).map(drop)
    }

    fn withdraw(&mut self, table: &str, folder: &str) -> Result<()> {
        let session = self.session()?;
        let (namespace, name) = self.settings.tables.place(table);
        match session.entry(namespace, name, folder)? {
            Entry::Missing => Ok(()),
            Entry::At(current) if !is_ours(current.as_deref(), folder) => Ok(()),
            Entry::At(_) | Entry::Dangling => session.remove(namespace, name),
        }
    }
}

impl Session {
    fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let request = self.client.request(method, below(&self.root, path.iter().copied())?);
        Ok(self.token.iter().fold(request, RequestBuilder::bearer_auth))
    }

    fn entry(&self, namespace: &str, name: &str, folder: &str) -> Result<Entry> {
        let reply = send(self.request(Method::GET, &["namespaces", namespace, "tables", name])?)?;
        // Hadoop writes `file:/a` for `file:///a`.
        let tidy = |text: &str| text.replace("file://", "file:");
        if tidy(reply.message()).contains(&tidy(&metadata_prefix(folder))) {
            return Ok(Entry::Dangling);
        }
        if reply.status == StatusCode::NOT_FOUND {
            return Ok(Entry::Missing);
        }
        let table = reply.success(&format!("load {namespace}.{name}"))?;
        Ok(Entry::At(table["metadata-location"].as_str().map(String::from)))
    }

    fn ensure_namespace(&self, namespace: &str) -> Result<()> {
        let mut reply = send(self.request(Method::GET, &["namespaces", namespace])?)?;
        if reply.status == StatusCode::NOT_FOUND {
            let body = json!({"namespace": [namespace]});
            reply = send(self.request(Method::POST, &["namespaces"])?.json(&body))?;
        }
        reply.success(&format!("create the namespace {namespace}")).map(drop)
    }

    fn remove(&self, namespace: &str, name: &str) -> Result<()> {
        let request = self.request(Method::DELETE, &["namespaces", namespace, "tables", name])?;
        // Said outright, because some catalogs purge by default.
        let reply = send(request.query(&[("purgeRequested", "false")]))?;
        reply.success(&format!("remove the entry {namespace}.{name}")).map(drop)
    }
}

impl Reply {
    fn message(&self) -> &str {
        self.body["error"]["message"].as_str().unwrap_or_default()
    }

    fn success(self, action: &str) -> Result<Value> {
        if !self.status.is_success() {
            bail!(format!("cannot {action}: {} {}", self.status, self.message()).trim().to_owned());
        }
        Ok(self.body)
    }
}

fn send(request: RequestBuilder) -> Result<Reply> {
    let exchange = || {
        let reply = request.send()?;
        Ok((reply.status(), reply.bytes()?))
    };
    let (status, body) =
        exchange().map_err(reqwest::Error::without_url).context("cannot reach the catalog")?;
    // Some replies are empty, and a proxy's errors are not JSON.
    Ok(Reply { status, body: serde_json::from_slice(&body).unwrap_or_default() })
}

fn below<'a>(url: &Url, segments: impl IntoIterator<Item = &'a str>) -> Result<Url> {
    let mut url = url.clone();
    let mut path = url.path_segments_mut().map_err(|()| anyhow!("`url` must start with http"))?;
    path.pop_if_empty().extend(segments);
    drop(path);
    Ok(url)
}
