//! One Hudi table: what its folder holds, and how a commit changes that.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use lakefeed_lake::Location;

use super::columns::avro_name;
use super::files::{File, Group, Groups, in_partition};
use super::shape::Shape;
use super::timeline::{
    Action, Commit, Document, Entry, Instant, Position, TIMELINE_FOLDER, Written,
};
use crate::SinkError;

const PROPERTIES: &str = ".hoodie/hoodie.properties";
const OWNER_PROPERTY: &str = "lakefeed.table=";
pub(super) const PARTITION_MARKER: &str = ".hoodie_partition_metadata";

pub(super) struct HudiTable {
    pub location: Location,
    name: String,
    pub folder: String,
    properties: Option<Bytes>,
    pub timeline: BTreeSet<Entry>,
    /// That of the newest commit.
    pub position: Option<Position>,
    /// What a reader of the newest commit merges, by partition.
    pub partitions: BTreeMap<String, Groups>,
    /// Files that only older commits need, each with the first commit that did not.
    pub outdated: Vec<(Instant, File)>,
    /// Files of commits that never completed.
    pub orphans: Vec<File>,
    /// The partitions that have a marker.
    pub marked: BTreeSet<String>,
}

impl HudiTable {
    /// Reads the table's state, and changes nothing.
    pub(super) fn open(location: Location, name: &str) -> Result<Self, SinkError> {
        let mut table = Self {
            location,
            name: name.into(),
            folder: name.replacen('.', "/", 1),
            properties: None,
            timeline: BTreeSet::new(),
            position: None,
            partitions: BTreeMap::new(),
            outdated: Vec::new(),
            orphans: Vec::new(),
            marked: BTreeSet::new(),
        };
        let objects = table.list("")?;
        table.properties = table.location.try_get(&table.path(PROPERTIES))?;
        let properties = table.properties.as_deref().map(String::from_utf8_lossy);
        if !objects.is_empty() && !properties.is_some_and(|text| text.contains(OWNER_PROPERTY)) {
            return Err(table.refuse("holds files that are not Lakefeed's"));
        }
        let mut files = Vec::new();
        for (path, bytes) in objects {
            if let Some(name) = path.strip_prefix(TIMELINE_FOLDER) {
                let entry = Entry::parse(name.trim_start_matches('/'));
                let foreign = || table.refuse(&format!("was changed by another writer ({path})"));
                let entry = entry.ok_or_else(foreign)?;
                table.timeline.insert(entry);
            } else if let Some(partition) = path.strip_suffix(PARTITION_MARKER) {
                table.marked.insert(partition.trim_end_matches('/').into());
            } else {
                files.extend(File::parse(&path, bytes));
            }
        }
        let newest = table.commits().next_back();
        if let Some(newest) = newest {
            let position = table.document(newest)?.position();
            let foreign = || table.refuse("was changed by another writer");
            table.position = Some(position.ok_or_else(foreign)?);
        }
        table.sort_out(files)?;
        Ok(table)
    }

    fn refuse(&self, problem: &str) -> SinkError {
        SinkError::Refused {
            message: format!("{} {problem}", self.location.url_of(&self.folder)),
            hint: "move that folder away, or give the sink another `path`".into(),
        }
    }

    /// Puts each file into its group, or among those that no reader of the newest commit needs.
    fn sort_out(&mut self, mut files: Vec<File>) -> Result<()> {
        let mut replaced = HashMap::new();
        for commit in self.commits().filter(|commit| commit.action == Action::Replace) {
            replaced.extend(self.document(commit)?.replaced().map(|id| (id, commit.instant)));
        }
        let completed: BTreeSet<_> = self.commits().map(|commit| commit.instant).collect();
        files.sort();
        for file in files {
            // To Hudi, all that is older than the timeline is committed.
            let is_older = completed.first().is_some_and(|first| file.instant < *first);
            if !is_older && !completed.contains(&file.instant) {
                self.orphans.push(file);
            } else if let Some(since) = replaced.get(&(file.partition.clone(), file.id)) {
                self.outdated.push((*since, file));
            } else {
                self.add(file);
            }
        }
        Ok(())
    }

    /// Files must come in the order in which they were written.
    fn add(&mut self, file: File) {
        let groups = self.partitions.entry(file.partition.clone()).or_default();
        let (number, since) = (file.id.number, file.instant);
        if file.log_version.is_none() {
            let old = groups.insert(number, Group { base: file, logs: Vec::new() });
            self.outdate(old, since);
        } else if let Some(group) = groups.get_mut(&number) {
            group.logs.push(file);
        } else {
            // A clean-up that was cut short had got as far as its base file.
            self.outdated.push((since, file));
        }
    }

    fn outdate(&mut self, group: Option<Group>, since: Instant) {
        let files = group.iter().flat_map(Group::files);
        self.outdated.extend(files.map(|file| (since, file.clone())));
    }

    /// False if the timeline was changed or removed from outside.
    pub(super) fn is_as_stored(&self) -> Result<bool> {
        let stored = self.list(TIMELINE_FOLDER)?.into_iter().map(|(path, _)| path);
        Ok(stored.collect::<BTreeSet<_>>() == self.timeline.iter().map(Entry::path).collect())
    }

    /// The completed entries, oldest first.
    pub(super) fn commits(&self) -> impl DoubleEndedIterator<Item = Entry> {
        self.timeline.iter().copied().filter(|entry| entry.completed.is_some())
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &Group> {
        self.partitions.values().flat_map(Groups::values)
    }

    pub(super) fn begin(&mut self, action: Action, operation: &'static str) -> Result<Commit> {
        // Readers put a log file with the last base file that was begun before it completed.
        let last = self.timeline.iter().map(|entry| entry.completed.unwrap_or(entry.instant)).max();
        let request = Entry { instant: Instant::after(last), action, completed: None };
        self.put(&request.path(), Bytes::new())?;
        self.timeline.insert(request);
        Ok(Commit { request, operation, written: Vec::new(), replaced: Vec::new() })
    }

    /// Shows the commit's files to readers, in one step.
    pub(super) fn complete(
        &mut self,
        commit: Commit,
        shape: &Shape,
        position: Position,
    ) -> Result<()> {
        let instant = commit.request.instant;
        let document = commit.document(&shape.data_avro, &position)?;
        let url = self.location.url_of(&self.folder);
        ensure!(self.is_as_stored()?, "another process changed the timeline of {url}");
        let entry = Entry { completed: Some(Instant::after(Some(instant))), ..commit.request };
        self.put(&entry.path(), document.into())?;
        self.timeline.insert(entry);
        self.position = Some(position);
        for (partition, id) in &commit.replaced {
            let group = self.partitions.get_mut(partition).and_then(|it| it.remove(&id.number));
            self.outdate(group, instant);
        }
        for Written { file, .. } in commit.written {
            self.marked.insert(file.partition.clone());
            self.add(file);
        }
        self.partitions.retain(|_, groups| !groups.is_empty());
        Ok(())
    }

    /// Writes a base or log file, after the marker by which readers find a new partition.
    pub(super) fn put_file(&self, file: &File, content: Bytes) -> Result<()> {
        let File { partition, instant, .. } = file;
        if file.log_version.is_none() && !self.marked.contains(partition) {
            let depth = partition.split_terminator('/').count();
            let marker = format!("commitTime={instant}\npartitionDepth={depth}\n");
            self.put(&in_partition(partition, PARTITION_MARKER), marker.into())?;
        }
        self.put(&file.path(), content)
    }

    /// Brings `hoodie.properties` in line with the shape.
    pub(super) fn describe(&mut self, shape: &Shape) -> Result<()> {
        let properties = Bytes::from(self.properties_for(shape));
        if self.properties.as_ref() != Some(&properties) {
            // Readers fail on a folder that is named after other partition fields.
            self.clean(Duration::ZERO)?;
            self.put(PROPERTIES, properties.clone())?;
            self.properties = Some(properties);
        }
        Ok(())
    }

    fn properties_for(&self, shape: &Shape) -> String {
        let (database, name) = self.name.split_once('.').unwrap_or(("default", &self.name));
        let (database, name) = (avro_name(database), avro_name(name));
        let checksum = crc32fast::hash(format!("{database}.{name}").as_bytes());
        let (key, partition_by) = (&shape.summary.key, &shape.summary.partition_by);
        let generator = match (key.len(), partition_by.len()) {
            (_, 0) => "NON_PARTITION",
            (1, 1) => "SIMPLE",
            _ => "COMPLEX",
        };
        let partition_fields = match partition_by.join(",") {
            fields if fields.is_empty() => fields,
            fields => format!("hoodie.table.partition.fields={fields}\n"),
        };
        format!(
            "{OWNER_PROPERTY}{database}.{name}\n\
             hoodie.database.name={database}\n\
             hoodie.table.name={name}\n\
             hoodie.table.checksum={checksum}\n\
             hoodie.table.recordkey.fields={key}\n\
             hoodie.table.keygenerator.type={generator}\n\
             {partition_fields}{constants}",
            key = key.join(","),
            constants = include_str!("hoodie.properties"),
        )
    }

    fn document(&self, commit: Entry) -> Result<Document> {
        let path = self.path(&commit.path());
        Document::parse(&self.location.get(&path)?)
            .with_context(|| format!("{} is not a commit", self.location.url_of(&path)))
    }

    /// From the sink's root.
    pub(super) fn path(&self, path: &str) -> String {
        format!("{}/{path}", self.folder)
    }

    fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.location.put(&self.path(path), content)
    }

    /// Paths from the table's folder, with their sizes.
    fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        let root = self.path("");
        let objects = self.location.list(self.path(folder).trim_end_matches('/'))?.into_iter();
        let relative = objects.filter_map(|object| {
            Some((object.location.as_ref().strip_prefix(&root)?.to_owned(), object.size))
        });
        Ok(relative.collect())
    }
}
