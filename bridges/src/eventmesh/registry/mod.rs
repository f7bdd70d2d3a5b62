//! Small tables that outlive the process: in a file, or for a cluster in the meta store.
//!
//! The bridge holds every row in memory. A write goes to the *keeper's* thread, which commits it to
//! the [`Shelf`] together with whatever else waits. Rows then change in one place: the shelf's
//! [`News`], which tells of this instance's writes as it does of any other's.

mod file;
mod shared;
mod table;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use millrace_core::{ApiError, ErrorCode};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{oneshot, watch};

use self::table::Listener;
pub(super) use self::table::Table;
use millrace_cluster::{MetaStore, Revision};

/// etcd takes 128 operations and 1.5 MiB at once.
const COMMIT_KEYS_MAX: usize = 100;
const COMMIT_BYTES_MAX: usize = 1 << 20;

/// How long the meta store gets for a write and for its news.
const SHARED_PATIENCE: Duration = Duration::from_secs(8);

/// A key with its new value, or with none if it is deleted.
type Edit = (String, Option<Vec<u8>>);

/// Where rows are stored. Each call blocks, and returns the revision of the news that covers it.
trait Shelf: Send + 'static {
    /// Makes all of the edits, or none if `unless` names a key that is present. No edits are a read.
    fn commit(&mut self, edits: Vec<Edit>, unless: Option<&str>) -> Result<Revision, ApiError>;
}

struct News {
    revision: Revision,
    /// These are all the rows that there are.
    is_whole: bool,
    edits: Vec<Edit>,
}

/// Bounded by the writes under way, and by what the meta store holds.
type Herald = UnboundedSender<News>;

struct Errand {
    edit: Option<Edit>,
    is_only_if_absent: bool,
    done: oneshot::Sender<Result<Revision, ApiError>>,
}

pub(super) struct Registry {
    /// Each errand has a task that waits for it, which bounds them.
    errands: mpsc::Sender<Errand>,
    tables: RefCell<HashMap<&'static str, Weak<dyn Listener>>>,
    /// Negative until the first news.
    heard: watch::Sender<Revision>,
    is_shared: bool,
}

impl Registry {
    /// Reads the file, which blocks. It is made at the first write; without a path there is none.
    pub(super) fn local(path: Option<PathBuf>) -> anyhow::Result<Rc<Self>> {
        let (herald, news) = unbounded_channel();
        Self::start(file::File::open(path, herald)?, news, false)
    }

    pub(super) fn shared(meta: Arc<dyn MetaStore>) -> anyhow::Result<Rc<Self>> {
        let (herald, news) = unbounded_channel();
        Self::start(shared::Shared::open(meta, herald)?, news, true)
    }

    /// Its tables must be made before the caller next yields.
    fn start(
        shelf: impl Shelf,
        mut news: UnboundedReceiver<News>,
        is_shared: bool,
    ) -> anyhow::Result<Rc<Self>> {
        let (errands, inbox) = mpsc::channel();
        thread::Builder::new().name("registry".into()).spawn(move || keep(shelf, &inbox))?;
        let heard = watch::Sender::new(-1);
        let registry = Rc::new(Self { errands, tables: RefCell::default(), heard, is_shared });
        let this = Rc::clone(&registry);
        tokio::task::spawn_local(async move {
            while let Some(news) = news.recv().await {
                this.take_in(news);
            }
        });
        Ok(registry)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Rows of a table that this version does not have are left as they are.
    fn take_in(&self, News { revision, is_whole, edits }: News) {
        let tables = self.tables.borrow();
        if is_whole {
            tables.values().filter_map(Weak::upgrade).for_each(|table| table.clear());
        }
        for (key, value) in edits {
            if let Some((name, key)) = key.split_once('/')
                && let Some(table) = tables.get(name).and_then(Weak::upgrade)
            {
                table.hear(key, value.as_deref());
            }
        }
        self.heard.send_replace(revision);
    }

    /// Returns when the tables have every write that was answered before the call, by any instance.
    pub(super) async fn refresh(&self) -> Result<(), ApiError> {
        match self.is_shared {
            true => self.send(None, false).await,
            false => self.await_news(0).await,
        }
    }

    /// The errand is queued at once, so edits are made in the order of these calls.
    fn send(
        &self,
        edit: Option<Edit>,
        is_only_if_absent: bool,
    ) -> impl Future<Output = Result<(), ApiError>> {
        let (done, outcome) = oneshot::channel();
        self.errands
            .send(Errand { edit, is_only_if_absent, done })
            .expect("the keeper outlives it");
        let heard = async { self.await_news(outcome.await.expect("the keeper answers")?).await };
        async {
            match self.is_shared {
                true => tokio::time::timeout(SHARED_PATIENCE, heard).await.map_err(|_| away())?,
                false => heard.await,
            }
        }
    }

    async fn await_news(&self, revision: Revision) -> Result<(), ApiError> {
        let mut heard = self.heard.subscribe();
        heard.wait_for(|heard| *heard >= revision).await.map(drop).map_err(|_| ApiError::draining())
    }
}

fn away() -> ApiError {
    ApiError::new(ErrorCode::ClusterUnavailable, "the meta store is away")
}

fn keep(mut shelf: impl Shelf, inbox: &mpsc::Receiver<Errand>) {
    let bytes_of = |it: &Errand| it.edit.iter().flat_map(|(_, value)| value).map(Vec::len).sum();
    let mut next = None;
    while let Some(first) = next.take().or_else(|| inbox.recv().ok()) {
        let (mut bytes, mut batch): (usize, _) = (bytes_of(&first), vec![first]);
        while !batch[0].is_only_if_absent
            && batch.len() < COMMIT_KEYS_MAX
            && let Ok(errand) = inbox.try_recv()
        {
            bytes += bytes_of(&errand);
            if errand.is_only_if_absent || bytes > COMMIT_BYTES_MAX {
                next = Some(errand);
                break;
            }
            batch.push(errand);
        }
        // One that has been given up on must not take effect long after.
        batch.retain(|errand| !errand.done.is_closed());
        let Some(first) = batch.first() else { continue };
        let unless = first.edit.as_ref().filter(|_| first.is_only_if_absent).map(|it| it.0.clone());
        let edits = BTreeMap::from_iter(batch.iter_mut().filter_map(|errand| errand.edit.take()));
        let outcome = shelf.commit(edits.into_iter().collect(), unless.as_deref());
        batch.into_iter().for_each(|errand| _ = errand.done.send(outcome.clone()));
    }
}
