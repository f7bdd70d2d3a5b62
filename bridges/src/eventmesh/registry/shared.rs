//! The shelf of a cluster: keys in the meta store, which every instance watches.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use millrace_core::ApiError;

use super::{Edit, Herald, News, Shelf, away};
use millrace_cluster::{Change, Entry, MetaStore, Revision};

const PREFIX: &str = "registry/";
/// Written with every commit, so that each has news, and one read tells which news is the latest.
const EDITION: &str = "registry/edition";

const WATCH_TIME: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(200);

pub(super) struct Shared(Arc<dyn MetaStore>);

impl Shared {
    pub(super) fn open(meta: Arc<dyn MetaStore>, herald: Herald) -> anyhow::Result<Self> {
        let watched = Arc::clone(&meta);
        thread::Builder::new().name("registry-watch".into()).spawn(move || {
            while !herald.is_closed() {
                let Err(error) = follow(&*watched, &herald);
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
            changes.push(Change::Put(EDITION.into(), b"0".into(), None));
            if let Some(revision) = self.0.commit(&fences, &changes)? {
                return Ok(revision);
            }
        }
        Ok(self.0.list(EDITION)?.0.first().map_or(0, |edition| edition.modified))
    }
}

impl Shelf for Shared {
    fn commit(&mut self, edits: Vec<Edit>, unless: Option<&str>) -> Result<Revision, ApiError> {
        self.try_commit(edits, unless).map_err(|error| {
            tracing::debug!("{error:#}");
            away()
        })
    }
}

/// After any break, everything is read again.
fn follow(meta: &dyn MetaStore, herald: &Herald) -> anyhow::Result<Infallible> {
    let tell = |entries: Vec<Entry>, revision, is_whole| {
        let edit = |Entry { key, value, .. }| {
            (key[PREFIX.len()..].to_owned(), Some(value).filter(|value| !value.is_empty()))
        };
        herald
            .send(News { revision, is_whole, edits: entries.into_iter().map(edit).collect() })
            .ok()
    };
    let (entries, mut revision) = meta.list(PREFIX)?;
    tell(entries, revision, true);
    loop {
        meta.watch(PREFIX, revision, WATCH_TIME, &mut |entries| {
            revision = entries.last().map_or(revision, |entry| entry.modified);
            tell(entries, revision, false);
        })?;
    }
}
