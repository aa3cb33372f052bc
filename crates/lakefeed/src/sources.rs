//! The one place that knows every type of source.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use lakefeed_databases::{mysql, postgres};
use lakefeed_engine::Invalid;
use lakefeed_follow::LakeSource;
use lakefeed_kafka::KafkaSource;
use lakefeed_project::{Project, SETTINGS_FILE, SourceSettings};
use lakefeed_sources::{FilesSource, HttpSource, Source};

/// A project's sources by name. Building them connects to nothing.
#[derive(Default)]
pub struct Sources {
    pub all: BTreeMap<String, Arc<dyn Source>>,
    /// Those among them that the server posts to.
    pub http: BTreeMap<String, Arc<HttpSource>>,
}

impl Sources {
    pub fn of(project: &Project) -> Result<Self> {
        let mut sources = Self::default();
        for (name, settings) in &project.settings.sources {
            let source = sources
                .build(name, settings, project)
                .map_err(|error| Invalid(format!("{SETTINGS_FILE}: sources.{name}: {error:#}")))?;
            sources.all.insert(name.clone(), source);
        }
        Ok(sources)
    }

    fn build(
        &mut self,
        name: &str,
        settings: &SourceSettings,
        project: &Project,
    ) -> Result<Arc<dyn Source>> {
        let spool = project.cache_dir().join("spool");
        Ok(match settings {
            SourceSettings::Files(_) => Arc::new(FilesSource::new(name, project)?),
            SourceSettings::Http(_) => {
                let source = Arc::new(HttpSource::new(name, project)?);
                self.http.insert(name.into(), source.clone());
                source
            }
            SourceSettings::Mysql(database) => Arc::new(mysql(name, database, spool)),
            SourceSettings::Postgres(database) => Arc::new(postgres(name, database, spool)),
            SourceSettings::Lakefeed(lake) => Arc::new(LakeSource::new(lake, project)),
            SourceSettings::Kafka(_) => Arc::new(KafkaSource::new(name, project)?),
        })
    }
}
