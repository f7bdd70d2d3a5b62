//! A cluster's store: keys in the meta store, which every instance watches.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use millrace_cluster::{Change, Entry, MetaStore, Revision};
use millrace_core::ApiError;

use super::{ChangeSender, Changes, Edit, KvStore, meta_store_unavailable};

const PREFIX: &str = "registry/";
/// Every commit writes this key, so each commit causes a change, and one read finds the latest
/// revision.
const VERSION_KEY: &str = "registry/edition";

const WATCH_TIME: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(200);

pub(super) struct SharedStore(Arc<dyn MetaStore>);

impl SharedStore {
    pub(super) fn open(
        meta: Arc<dyn MetaStore>,
        change_sender: ChangeSender,
    ) -> anyhow::Result<Self> {
        let watched = Arc::clone(&meta);
        thread::Builder::new().name("registry-watch".into()).spawn(move || {
            while !change_sender.is_closed() {
                let Err(error) = follow(&*watched, &change_sender);
                tracing::debug!("{error:#}");
                thread::sleep(RETRY);
            }
        })?;
        Ok(Self(meta))
    }

    fn try_commit(&self, edits: Vec<Edit>, unless: Option<&str>) -> anyhow::Result<Revision> {
        let fences = Vec::from_iter(unless.map(|key| (format!("{PREFIX}{key}"), 0)));
        let change = |(key, value)| match value {
            Some(value) => Change::Put(format!("{PREFIX}{key}"), value, None),
            None => Change::Delete(format!("{PREFIX}{key}")),
        };
        let mut changes = Vec::from_iter(edits.into_iter().map(change));
        if !changes.is_empty() {
            changes.push(Change::Put(VERSION_KEY.into(), b"0".into(), None));
            if let Some(revision) = self.0.commit(&fences, &changes)? {
                return Ok(revision);
            }
        }
        Ok(self.0.list(VERSION_KEY)?.0.first().map_or(0, |version| version.mod_revision))
    }
}

impl KvStore for SharedStore {
    fn commit(&mut self, edits: Vec<Edit>, unless: Option<&str>) -> Result<Revision, ApiError> {
        self.try_commit(edits, unless).map_err(|error| {
            tracing::debug!("{error:#}");
            meta_store_unavailable()
        })
    }
}

/// Reads all rows and then watches them, until there is an error.
fn follow(meta: &dyn MetaStore, change_sender: &ChangeSender) -> anyhow::Result<Infallible> {
    let send = |entries: Vec<Entry>, revision, is_snapshot| {
        let edit = |Entry { key, value, .. }| {
            (key[PREFIX.len()..].to_owned(), Some(value).filter(|value| !value.is_empty()))
        };
        change_sender
            .send(Changes { revision, is_snapshot, edits: entries.into_iter().map(edit).collect() })
            .ok()
    };
    let (entries, mut revision) = meta.list(PREFIX)?;
    send(entries, revision, true);
    loop {
        meta.watch(PREFIX, revision, WATCH_TIME, &mut |entries| {
            revision = entries.last().map_or(revision, |entry| entry.mod_revision);
            send(entries, revision, false);
        })?;
    }
}
