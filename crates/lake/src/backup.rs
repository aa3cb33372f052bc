//! Checking and copying all that the lake's history names.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::floor::Floor;
use crate::lake::Lake;
use crate::log::{LOG_FOLDER, log_path};
use crate::storage::Location;
use crate::table::table_folder;

/// The kept part of the log, and the objects that it names with their checksums.
struct Inventory {
    floor: Floor,
    numbers: Vec<u64>,
    objects: BTreeMap<String, Option<u64>>,
}

impl Lake {
    /// Fails at the first log object that is missing or damaged.
    fn inventory(&self) -> Result<Inventory> {
        let (floor, newest) = (Floor::read(self)?, self.newest_number()?);
        let numbers: Vec<u64> =
            floor.kept.iter().cloned().flatten().chain(floor.number..=newest).collect();
        let named = numbers.par_iter().map(|number| {
            let entry = self.entry(*number)?;
            entry.body().with_context(|| self.damaged(*number))?;
            Ok(entry.header.objects())
        });
        let mut objects = BTreeMap::new();
        for named in named.collect::<Vec<Result<_>>>() {
            objects.extend(named?);
        }
        Ok(Inventory { floor, numbers, objects })
    }

    fn checked(&self, path: &str, checksum: u64) -> Result<bytes::Bytes> {
        let bytes = self.location().get(path)?;
        ensure!(
            xxh3_64(&bytes) == checksum,
            "{} has a wrong checksum",
            self.location().url_of(path)
        );
        Ok(bytes)
    }

    /// Checks the checksums of the log, and of the files of these tables, or with none of all.
    /// Gives the number of objects checked, or names the first bad one.
    pub fn verify_files(&self, tables: &[String]) -> Result<usize> {
        let Inventory { numbers, mut objects, .. } = self.inventory()?;
        let folders: Vec<String> = tables.iter().map(|table| table_folder(table) + "/").collect();
        objects.retain(|path, _| {
            tables.is_empty() || folders.iter().any(|folder| path.starts_with(folder))
        });
        let files: Vec<_> =
            objects.iter().filter_map(|(path, sum)| Some((path, (*sum)?))).collect();
        let failure = files.par_iter().find_map_first(|(path, sum)| self.checked(path, *sum).err());
        failure.map_or(Ok(numbers.len() + files.len()), Err)
    }

    /// Copies the lake with its history to an empty place, and gives the newest snapshot copied.
    /// The writer may go on meanwhile.
    pub fn backup(&self, to: Location) -> Result<u64> {
        ensure!(to.list(LOG_FOLDER)?.is_empty(), "{} already holds a lake", to.url);
        let Inventory { floor, numbers, objects } = self.inventory()?;
        objects.par_iter().try_for_each(|(path, checksum)| {
            // Iceberg metadata names this lake's place; adopting the copy writes its own.
            checksum.map_or(Ok(()), |checksum| to.put(path, self.checked(path, checksum)?))
        })?;
        let copy = Self::open(to, crate::LakeOptions::default());
        floor.write(&copy)?;
        let copy_entry = |number: &u64| {
            copy.location().put(&log_path(*number), self.location().get(&log_path(*number))?)
        };
        // The newest goes first, so that a copy cut short has a gap and refuses to open.
        let (newest, older) = numbers.split_last().context("the lake has no snapshot")?;
        copy_entry(newest)?;
        older.par_iter().try_for_each(copy_entry)?;
        Ok(*newest)
    }
}
