//! The local registry's store: one table in a `redb` file.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use millrace_cluster::Revision;
use millrace_core::{ApiError, ErrorCode};
use redb::backends::InMemoryBackend;
use redb::{Database, ReadableTable, TableDefinition};

use super::{ChangeSender, Changes, Edit, KvStore};

const ROWS: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("rows");
/// The cache is small, because rows are read only at the start.
const CACHE_BYTES: usize = 4 << 20;

pub(super) struct FileStore {
    path: Option<PathBuf>,
    /// It is absent before the first write, and after a failed one, which leaves it unusable.
    database: Option<Database>,
    revision: Revision,
    change_sender: ChangeSender,
}

impl FileStore {
    pub(super) fn open(path: Option<PathBuf>, change_sender: ChangeSender) -> anyhow::Result<Self> {
        let mut file = Self { path, database: None, revision: 0, change_sender };
        let rows = match file.path.clone().filter(|path| path.exists()) {
            Some(path) => file.read().with_context(|| format!("cannot read {}", path.display()))?,
            None => Vec::new(),
        };
        file.change_sender.send(Changes { revision: 0, is_snapshot: true, edits: rows }).ok();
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

    /// Returns whether it wrote the edits.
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

/// The file gets its name only once it is complete. It holds secrets, so only the broker's user may
/// read it.
fn create(builder: &redb::Builder, path: &Path) -> Result<Database, redb::Error> {
    let (temporary, mut options) = (path.with_extension("new"), OpenOptions::new());
    let file =
        options.read(true).write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    let database = builder.create_file(file)?;
    std::fs::rename(&temporary, path)?;
    std::fs::File::open(path.parent().unwrap_or(path))?.sync_all()?;
    Ok(database)
}

impl KvStore for FileStore {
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
            self.change_sender
                .send(Changes { revision: self.revision, is_snapshot: false, edits })
                .ok();
        }
        Ok(self.revision)
    }
}
