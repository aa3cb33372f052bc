//! Projects that ship inside the binary.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use lakefeed_engine::{Invalid, Report};

/// Each file's path and content.
pub struct Template(&'static [(&'static str, &'static str)]);

macro_rules! template {
    ($folder:literal: $($file:literal),+) => {
        Template(&[$(($file, include_str!(concat!("../templates/", $folder, "/", $file)))),+])
    };
}

const STARTER: Template = template!("starter":
    "lakefeed.yaml",
    "data/orders/first.csv",
    "models/dws/sales.sql",
    "tests/sales.yaml"
);

pub const SHOP: Template = template!("shop":
    "lakefeed.yaml",
    "data/products.csv",
    "models/dwd/orders.sql",
    "models/dws/sales.sql",
    "models/dws/traffic.sql",
    "models/ads/revenue_by_minute.sql",
    "models/ads/top_products.sql"
);

impl Template {
    /// Overwrites nothing.
    pub fn write(&self, folder: &Path) -> Result<()> {
        if let Some(path) = self.0.iter().map(|(name, _)| folder.join(name)).find(|p| p.exists()) {
            return Err(Invalid(format!("{} exists already", path.display())).into());
        }
        self.0.iter().try_for_each(|(name, text)| write_file(&folder.join(name), text))
    }
}

fn write_file(path: &Path, text: &str) -> Result<()> {
    let written =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {}", path.display()))
}

pub fn init(folder: &Path) -> Result<Report> {
    STARTER.write(folder)?;
    let ignore_file = folder.join(".gitignore");
    if !ignore_file.exists() {
        write_file(&ignore_file, "/lake/\n/.lakefeed/\n/.env\n")?;
    }
    let next = format!(
        "Wrote a project to {}. In that folder, try:\n  lakefeed run --once\n  \
         lakefeed sql \"select * from dws.sales\"",
        folder.canonicalize()?.display()
    );
    Ok(Report { messages: vec![next], ..Report::default() })
}
