//! The shelf of a broker that is in no cluster: one table in a `redb` file.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use millrace_core::{ApiError, ErrorCode};
use redb::backends::InMemoryBackend;
use redb::{Database, ReadableTable, TableDefinition};

use super::{Edit, Herald, News, Shelf};
use millrace_cluster::Revision;

const ROWS: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("rows");
/// Rows are read from it only at the start.
const CACHE_BYTES: usize = 4 << 20;

pub(super) struct File {
    path: Option<PathBuf>,
    /// Absent before the first write, and after a failed one, which leaves it unusable.
    database: Option<Database>,
    revision: Revision,
    herald: Herald,
}

impl File {
    pub(super) fn open(path: Option<PathBuf>, herald: Herald) -> anyhow::Result<Self> {
        let mut file = Self { path, database: None, revision: 0, herald };
        let rows = match file.path.clone().filter(|path| path.exists()) {
            Some(path) => file.read().with_context(|| format!("cannot read {}", path.display()))?,
            None => Vec::new(),
        };
        file.herald.send(News { revision: 0, is_whole: true, edits: rows }).ok();
        Ok(file)
    }

    fn database(&mut self) -> Result<&Database, redb::Error> {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES);
        let database = match (self.database.take(), &self.path) {
            (Some(database), _) => database,
            (None, None) => builder.create_with_backend(InMemoryBackend::new())?,
            (None, Some(path)) if path.exists() => builder.open(path)?,
            (None, Some(path)) => create(&builder, path)?,
        };
        Ok(self.database.insert(database))
    }

    fn read(&mut self) -> Result<Vec<Edit>, redb::Error> {
        let transaction = self.database()?.begin_write()?;
        let table = transaction.open_table(ROWS)?;
        let row = |row: Result<(redb::AccessGuard<'_, &str>, redb::AccessGuard<'_, &[u8]>), _>| {
            row.map(|(key, value)| (key.value().to_owned(), Some(value.value().to_vec())))
        };
        Ok(table.iter()?.map(row).collect::<Result<_, redb::StorageError>>()?)
    }

    /// Returns whether it wrote them.
    fn write(&mut self, edits: &[Edit], unless: Option<&str>) -> Result<bool, redb::Error> {
        let transaction = self.database()?.begin_write()?;
        let mut table = transaction.open_table(ROWS)?;
        if let Some(key) = unless
            && table.get(key)?.is_some()
        {
            return Ok(false);
        }
        for (key, value) in edits {
            match value {
                Some(value) => table.insert(&**key, &**value)?,
                None => table.remove(&**key)?,
            };
        }
        drop(table);
        transaction.commit()?;
        Ok(true)
    }
}

/// It gets its name only once it is whole. It holds secrets, so it is for the broker's user alone.
fn create(builder: &redb::Builder, path: &Path) -> Result<Database, redb::Error> {
    let (draft, mut options) = (path.with_extension("new"), OpenOptions::new());
    let file =
        options.read(true).write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let database = builder.create_file(file)?;
    std::fs::rename(&draft, path)?;
    std::fs::File::open(path.parent().unwrap_or(path))?.sync_all()?;
    Ok(database)
}

impl Shelf for File {
    fn commit(&mut self, edits: Vec<Edit>, unless: Option<&str>) -> Result<Revision, ApiError> {
        let is_written = self.write(&edits, unless).map_err(|error| {
            self.database = None;
            tracing::error!(path = ?self.path, %error, "cannot write the registry");
            match error {
                redb::Error::Io(cause) if cause.kind() == ErrorKind::StorageFull => {
                    ApiError::new(ErrorCode::DiskFull, "the broker's disk is full")
                }
                _ => {
                    ApiError::new(ErrorCode::StorageFailed, "the broker cannot write its registry")
                }
            }
        })?;
        if is_written {
            self.revision += 1;
            self.herald.send(News { revision: self.revision, is_whole: false, edits }).ok();
        }
        Ok(self.revision)
    }
}
