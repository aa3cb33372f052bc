//! `lakefeed demo`: a small shop, with made-up customers.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use lakefeed_engine::Report;
use lakefeed_project::{Project, SETTINGS_FILE};
use lakefeed_server::{Button, TOKEN_VARIABLE, stored_token};
use lakefeed_sources::{HttpSource, Post};
use serde_json::{Value, json};

use crate::cli::{Demo, RunOptions};
use crate::run::{Running, watch_signals};
use crate::{output, template};

const PRODUCTS: u32 = 12;
const CUSTOMERS: u32 = 2000;
const REGIONS: [&str; 4] = ["north", "east", "south", "west"];
const PAGES: [&str; 6] = ["home", "search", "product", "product", "product", "cart"];
const STEP: Duration = Duration::from_millis(250);

pub async fn run(demo: Demo, directory: &Path) -> Result<Report> {
    let stop_asked = watch_signals()?;
    let scratch = tempfile::Builder::new().prefix("lakefeed-demo-").tempdir()?;
    let folder = demo.folder.map_or_else(|| scratch.path().into(), |name| directory.join(name));
    // Made-up orders must never reach a project of someone's own.
    let is_earlier_demo =
        Project::load(&folder, None).is_ok_and(|p| p.settings.name == "demo-shop");
    if !is_earlier_demo {
        template::SHOP.write(&folder)?;
    }
    std::fs::write(folder.join(".env"), format!("DEMO_PORT={}\n", demo.port))?;
    let project = Project::load(&folder, None)?;
    let root = project.root.clone();
    let running = Running::start(project, &RunOptions::default(), buttons()).await?;

    let source = |name| {
        let missing = || anyhow::anyhow!("the source `{name}` is gone from {SETTINGS_FILE}");
        running.http_sources.get(name).cloned().ok_or_else(missing)
    };
    let traffic = tokio::spawn(send_traffic(source("orders")?, source("clicks")?));
    output::print(welcome(&root, running.http_url.as_deref().unwrap_or_default())?.as_bytes())?;
    let report = running.finish(stop_asked).await;
    traffic.abort();
    report
}

/// One order, with a quantity that fails the check of `dwd.orders` and with one that passes.
fn buttons() -> Vec<Button> {
    let button = |label, quantity: i32| Button {
        label,
        source: "orders",
        records: json!([{
            "order_id": 1, "user_id": 1, "product_id": 11, "quantity": quantity,
            "region": "north", "status": "paid", "created_at": Utc::now(),
        }]),
    };
    vec![button("Send a broken order", -3), button("Correct that order", 3)]
}

fn welcome(root: &Path, url: &str) -> Result<String> {
    // A token of the person's own may guard more than this demo, so it is not shown.
    let is_own = std::env::var_os(TOKEN_VARIABLE).is_some_and(|token| !token.is_empty());
    let token = stored_token(root)?.filter(|_| !is_own);
    let login = token.map(|token| format!("#token={}", token.expose())).unwrap_or_default();
    let root = root.display();
    Ok(format!(
        "
The demo shop is taking orders. Ctrl-C stops it.

  Console   {url}/{login}
  Project   {root}

The console can break an order, to show how a check holds the models below it.
In another terminal:

  lakefeed -C {root} status
  lakefeed -C {root} sql \"select * from ads.top_products\"
  lakefeed -C {root} explain dws.sales

"
    ))
}

async fn send_traffic(orders: Arc<HttpSource>, clicks: Arc<HttpSource>) {
    let mut shop = Shop::default();
    // Half an hour of the past gives the first charts something to show.
    let mut time = Utc::now() - TimeDelta::minutes(30);
    loop {
        let (mut new_orders, mut new_clicks) = (Vec::new(), Vec::new());
        while time < Utc::now() {
            shop.step(time, &mut new_orders, &mut new_clicks);
            time += STEP;
        }
        tokio::join!(post(&orders, new_orders), post(&clicks, new_clicks));
        tokio::time::sleep(STEP).await;
    }
}

async fn post(source: &HttpSource, records: Vec<Value>) {
    let body = bytes::Bytes::from(Value::from(records).to_string());
    let attempt = || source.ingest(Post { body: body.clone(), gzip: false, idempotency_key: None });
    while let Err(error) = attempt().await {
        tracing::debug!("the demo posts again: {error}");
        tokio::time::sleep(STEP).await;
    }
}

#[derive(Default)]
struct Shop {
    unpaid: VecDeque<Value>,
}

impl Shop {
    /// What happens in one [`STEP`]. Ids come from the time, so a restarted demo repeats none.
    fn step(&mut self, time: DateTime<Utc>, orders: &mut Vec<Value>, clicks: &mut Vec<Value>) {
        let stamp = time.to_rfc3339_opts(SecondsFormat::Millis, true);
        let first_id = time.timestamp_millis();
        let busyness = 2.5 + 1.5 * (time.timestamp() as f64 / 150.0).sin();
        let count = |mean: f64| (mean * 2.0 * fastrand::f64()).round() as i64;
        clicks.extend((0..count(busyness * 2.0)).map(|offset| {
            json!({
                "click_id": first_id + offset,
                "user_id": fastrand::u32(1..=CUSTOMERS),
                "page": fastrand::choice(PAGES),
                "clicked_at": stamp,
            })
        }));
        for offset in 0..count(busyness / 2.0) {
            let order = json!({
                "order_id": first_id + offset,
                "user_id": fastrand::u32(1..=CUSTOMERS),
                "product_id": fastrand::u32(1..=PRODUCTS).min(fastrand::u32(1..=PRODUCTS)),
                "quantity": fastrand::u32(1..=3),
                "region": fastrand::choice(REGIONS),
                "status": "placed",
                "created_at": stamp,
            });
            orders.push(order.clone());
            self.unpaid.push_back(order);
        }
        for mut order in self.unpaid.drain(..self.unpaid.len().saturating_sub(20)) {
            order["status"] = if fastrand::u8(..10) == 0 { "cancelled" } else { "paid" }.into();
            orders.push(order);
        }
    }
}
