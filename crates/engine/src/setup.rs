//! What the engine is given, and what all of its parts share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lakefeed_cluster::Cluster;
use lakefeed_lake::{Clock, Lake, LakeOptions, Location, Snapshot, SystemClock, Writer};
use lakefeed_project::{Project, SourceSettings, Variables, matches_pattern};
use lakefeed_sources::Source;
use lakefeed_sql::{Options, Session};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::calendar::{Calendar, Time};

/// Everything that the engine takes from outside.
#[derive(Clone)]
pub struct Setup {
    pub project: Project,
    /// One for each source in the settings.
    pub sources: BTreeMap<String, Arc<dyn Source>>,
    /// Where the lake is, if not where the settings say.
    pub location: Option<Location>,
    pub clock: Arc<dyn Clock>,
    /// How long a tick waits for a model before it leaves that model behind.
    pub patience: Duration,
}

impl Setup {
    pub fn new(project: Project, sources: BTreeMap<String, Arc<dyn Source>>) -> Self {
        let (clock, patience) = (Arc::new(SystemClock), Duration::from_millis(500));
        Self { project, sources, location: None, clock, patience }
    }
}

/// How to run.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// Read each source to its present end, refresh what is due, flush and stop.
    pub once: bool,
    /// The models to refresh, each as `name`, `+name`, `name+` or a pattern. Empty means all.
    pub select: Vec<String>,
}

pub(crate) struct Context {
    pub project: Project,
    pub sources: BTreeMap<String, Arc<dyn Source>>,
    pub lake: Lake,
    pub session: Session,
    pub cluster: Option<Cluster>,
    pub calendar: Calendar,
    pub patience: Duration,
    pub memory_bytes: usize,
    pub runtime: tokio::runtime::Handle,
}

impl Context {
    /// Without `create`, a folder that is not there reads as an empty place and is not made.
    pub fn new(setup: Setup, create: bool) -> Result<Arc<Self>> {
        let Setup { project, sources, location, clock, patience } = setup;
        let memory_bytes =
            project.settings.memory.map_or_else(default_memory, |size| size.0) as usize;
        let place = &project.settings.lake;
        let location = match location {
            Some(location) => location,
            None if create || place.contains("://") || project.path(place).exists() => {
                Location::parse(place, &project.root, Variables::load(&project.root)?.all())?
            }
            None => Location { url: project.lake_location(), ..Location::memory() },
        };
        let cache_folder = project.cache_dir();
        let file_bytes = project.settings.upkeep.file_size.0 as _;
        let timezone = project.settings.timezone;
        let spill_folder = cache_folder.join("spill");
        let session =
            Session::new(Options { timezone, memory_bytes: memory_bytes / 3, spill_folder })?;
        let lake =
            Lake::open(location, LakeOptions { clock, memory_bytes, cache_folder, file_bytes });
        let cluster = Cluster::of(&project, &session, &lake)?;
        cluster.iter().for_each(|cluster| session.set_remote(Arc::new(cluster.clone())));
        Ok(Arc::new(Self {
            session,
            lake,
            cluster,
            calendar: Calendar(timezone),
            runtime: tokio::runtime::Handle::current(),
            project,
            sources,
            patience,
            memory_bytes,
        }))
    }

    pub fn now(&self) -> Time {
        self.lake.clock().now()
    }

    /// The most that one tick takes from the sources. More would be slower, as fresh memory is.
    pub fn tick_bytes(&self) -> usize {
        (self.memory_bytes / 16).min(48 << 20)
    }

    /// The size of the tail that starts a flush. At twice this, sources wait.
    pub fn tail_bytes(&self) -> usize {
        (self.memory_bytes / 16).min(64 << 20)
    }

    /// The source whose settings name the table, or else the first with a pattern for it.
    pub fn source_of(&self, table: &str) -> Option<(&str, &SourceSettings)> {
        let find = |fits: &dyn Fn(&str) -> bool| {
            let mut sources = self.project.settings.sources.iter();
            sources.find(|(name, source)| source.tables(name).iter().any(|pattern| fits(pattern)))
        };
        let found = find(&|pattern| pattern == table)
            .or_else(|| find(&|pattern| matches_pattern(pattern, table)));
        found.map(|(name, source)| (name.as_str(), source))
    }
}

/// Half of what the machine or the cgroup has.
fn default_memory() -> u64 {
    let memory = MemoryRefreshKind::nothing().with_ram();
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(memory));
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) / 2
}

/// Stands in for a lake that does not exist.
pub(crate) fn empty_snapshot() -> Result<Arc<Snapshot>> {
    Ok(Writer::open(&Lake::in_memory())?.head())
}
