//! Small tables that outlive the process: in a file, or for a cluster in the meta store.
//!
//! The gateway holds every row in memory. A write goes to the writer thread, which commits it to
//! the [`KvStore`] together with whatever else waits. Rows in memory change in one place only: when
//! the store reports [`Changes`], which it does for this instance's writes as for any other's.

mod file;
mod shared;
mod shares;
mod table;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use millrace_cluster::{MetaStore, Revision};
use millrace_core::{ApiError, ErrorCode};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{oneshot, watch};

pub use self::shares::has_share;
use self::table::AnyTable;
pub use self::table::Table;

/// etcd takes 128 operations and 1.5 MiB at once.
const COMMIT_KEYS_MAX: usize = 100;
const COMMIT_BYTES_MAX: usize = 1 << 20;

/// How long the meta store gets to commit a write and to report it.
const SHARED_TIMEOUT: Duration = Duration::from_secs(8);

/// A key with its new value, or with none if it is deleted.
type Edit = (String, Option<Vec<u8>>);

/// Stores rows. Each call blocks, and returns the revision of the [`Changes`] that will include it.
trait KvStore: Send + 'static {
    /// Makes all of the edits, or none if `unless` names a key that exists. Without edits, it only
    /// reads the revision.
    fn commit(&mut self, edits: Vec<Edit>, unless: Option<&str>) -> Result<Revision, ApiError>;
}

struct Changes {
    revision: Revision,
    /// Whether the edits are all rows that exist, and replace those in memory.
    is_snapshot: bool,
    edits: Vec<Edit>,
}

/// The channel is bounded by the writes in flight, and by what the meta store holds.
type ChangeSender = UnboundedSender<Changes>;

struct WriteRequest {
    edit: Option<Edit>,
    is_only_if_absent: bool,
    done: oneshot::Sender<Result<Revision, ApiError>>,
}

/// A set of [`Table`]s in one store.
pub struct Registry {
    /// Each write has a task that waits for it, which bounds this queue.
    writes: mpsc::Sender<WriteRequest>,
    tables: RefCell<HashMap<&'static str, Weak<dyn AnyTable>>>,
    /// The revision that the tables are at. It is negative until the first changes arrive.
    applied: watch::Sender<Revision>,
    is_shared: bool,
}

impl Registry {
    /// Opens the registry in a file, and blocks while it reads that. The file is created at the
    /// first write. Without a path, rows stay in memory.
    pub(crate) fn local(path: Option<PathBuf>) -> anyhow::Result<Rc<Self>> {
        let (change_sender, changes) = unbounded_channel();
        Self::start(file::FileStore::open(path, change_sender)?, changes, false)
    }

    pub(crate) fn shared(meta: Arc<dyn MetaStore>) -> anyhow::Result<Rc<Self>> {
        let (change_sender, changes) = unbounded_channel();
        Self::start(shared::SharedStore::open(meta, change_sender)?, changes, true)
    }

    /// The caller must create all tables before it next yields, or they would miss the first
    /// changes.
    fn start(
        store: impl KvStore,
        mut changes: UnboundedReceiver<Changes>,
        is_shared: bool,
    ) -> anyhow::Result<Rc<Self>> {
        let (writes, inbox) = mpsc::channel();
        thread::Builder::new().name("registry".into()).spawn(move || run_writer(store, &inbox))?;
        let applied = watch::Sender::new(-1);
        let registry = Rc::new(Self { writes, tables: RefCell::default(), applied, is_shared });
        let this = Rc::clone(&registry);
        tokio::task::spawn_local(async move {
            while let Some(changes) = changes.recv().await {
                this.apply(changes);
            }
        });
        Ok(registry)
    }

    /// Whether other instances write to it too.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Rows of a table that this version does not have are left as they are.
    fn apply(&self, Changes { revision, is_snapshot, edits }: Changes) {
        let tables = self.tables.borrow();
        if is_snapshot {
            tables.values().filter_map(Weak::upgrade).for_each(|table| table.clear());
        }
        for (key, value) in edits {
            if let Some((name, key)) = key.split_once('/')
                && let Some(table) = tables.get(name).and_then(Weak::upgrade)
            {
                table.apply(key, value.as_deref());
            }
        }
        self.applied.send_replace(revision);
    }

    /// Returns when the tables have every write that was answered before the call, by any instance.
    pub async fn refresh(&self) -> Result<(), ApiError> {
        match self.is_shared {
            true => self.send(None, false).await,
            false => self.await_revision(0).await,
        }
    }

    /// The write is queued at once, so edits are made in the order of these calls.
    fn send(
        &self,
        edit: Option<Edit>,
        is_only_if_absent: bool,
    ) -> impl Future<Output = Result<(), ApiError>> {
        let (done, result) = oneshot::channel();
        self.writes
            .send(WriteRequest { edit, is_only_if_absent, done })
            .expect("the writer outlives the registry");
        let applied =
            async { self.await_revision(result.await.expect("the writer answers")?).await };
        async {
            match self.is_shared {
                true => tokio::time::timeout(SHARED_TIMEOUT, applied)
                    .await
                    .map_err(|_| meta_store_unavailable())?,
                false => applied.await,
            }
        }
    }

    async fn await_revision(&self, revision: Revision) -> Result<(), ApiError> {
        let mut applied = self.applied.subscribe();
        applied
            .wait_for(|applied| *applied >= revision)
            .await
            .map(drop)
            .map_err(|_| ApiError::draining())
    }
}

fn meta_store_unavailable() -> ApiError {
    ApiError::new(ErrorCode::ClusterUnavailable, "the meta store is away")
}

fn run_writer(mut store: impl KvStore, inbox: &mpsc::Receiver<WriteRequest>) {
    let bytes_of =
        |it: &WriteRequest| it.edit.iter().flat_map(|(_, value)| value).map(Vec::len).sum();
    let mut next = None;
    while let Some(first) = next.take().or_else(|| inbox.recv().ok()) {
        let (mut bytes, mut batch): (usize, _) = (bytes_of(&first), vec![first]);
        while !batch[0].is_only_if_absent
            && batch.len() < COMMIT_KEYS_MAX
            && let Ok(write) = inbox.try_recv()
        {
            bytes += bytes_of(&write);
            if write.is_only_if_absent || bytes > COMMIT_BYTES_MAX {
                next = Some(write);
                break;
            }
            batch.push(write);
        }
        // A write whose caller has given up must not take effect long afterwards.
        batch.retain(|write| !write.done.is_closed());
        let Some(first) = batch.first() else { continue };
        let unless = first.edit.as_ref().filter(|_| first.is_only_if_absent).map(|it| it.0.clone());
        let edits = BTreeMap::from_iter(batch.iter_mut().filter_map(|write| write.edit.take()));
        let result = store.commit(edits.into_iter().collect(), unless.as_deref());
        batch.into_iter().for_each(|write| _ = write.done.send(result.clone()));
    }
}
