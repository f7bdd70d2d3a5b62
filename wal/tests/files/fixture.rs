//! A data directory with one log, and helpers that inspect and corrupt its files.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use millrace_event::{Attribute, Attributes};
use millrace_wal::record::{GroupRemoved, Record};
use millrace_wal::repair::{self, VerifyReport};
use millrace_wal::{
    AppendError, Config, Corruption, Directory, Event, EventRef, JobOutcome, Log, Mark, Offset,
    OpenError, Position, ReadRequest, Replayed, RetainSet, SizeBudget, StoredEvent, Value,
    stored_bytes_max,
};
use tempfile::TempDir;

pub(crate) const TOPIC: &str = "orders";

/// What [`TestDir::filled`] holds: ten segments or so, a checkpoint, and three more.
pub(crate) const EVENTS: u64 = 130;
pub(crate) const BEFORE_CHECKPOINT: u64 = 100;
/// An event that a start does not read, and one that it does.
pub(crate) const OLD: u64 = 25;
pub(crate) const RECENT: u64 = 115;

/// Stands for the user's state in a checkpoint.
pub(crate) const STATE: Record = Record::GroupRemoved(GroupRemoved { group: 7 });

/// Stands for the random number of each start: no two are the same.
static RUNS: AtomicU32 = AtomicU32::new(100);

pub(crate) fn json(offset: u64) -> String {
    format!(r#"{{"id":"{offset:04}","data":"{}"}}"#, "x".repeat(260))
}

/// The log does not look into an event, so this need not be a valid one.
pub(crate) fn in_json_form<'a>(text: &'a str, table: &'a [Attribute]) -> EventRef<'a> {
    let (shared, own) = (Attributes::default(), Attributes { text, table });
    EventRef { shared, own, binary: None, json_len: text.len() }
}

pub(crate) fn offsets(range: RangeInclusive<u64>) -> Vec<u64> {
    range.collect()
}

pub(crate) struct TestDir(TempDir);

impl TestDir {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn filled() -> Self {
        let dir = Self::new();
        let mut run = dir.open().unwrap();
        run.append_each(1..=BEFORE_CHECKPOINT);
        run.checkpoint();
        run.append_each(BEFORE_CHECKPOINT + 1..=EVENTS);
        run.close();
        dir
    }

    pub(crate) fn copy(&self) -> Self {
        let copy = Self::new();
        fs::create_dir(copy.file("")).unwrap();
        for (name, bytes) in self.contents() {
            fs::write(copy.path().join(name), bytes).unwrap();
        }
        copy
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// A file of the log.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.path().join("log-0000").join(name)
    }

    /// The log's files with this extension, oldest first.
    pub(crate) fn files(&self, extension: &str) -> Vec<PathBuf> {
        let all = self.contents().into_keys().map(|name| self.path().join(name));
        all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
    }

    /// The manifest and every file of the log, by relative path.
    pub(crate) fn contents(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let files = fs::read_dir(self.file("")).unwrap().map(|entry| entry.unwrap().path());
        let read = |path: PathBuf| {
            Some((path.strip_prefix(self.path()).unwrap().to_owned(), fs::read(&path).ok()?))
        };
        files.chain([self.path().join("manifest")]).filter_map(read).collect()
    }

    /// Where the frame of an event starts.
    pub(crate) fn locate(&self, offset: u64) -> Location {
        self.find(
            |content| matches!(content, Replayed::Event(event, _) if event.offset.0 == offset),
        )
    }

    pub(crate) fn locate_state(&self) -> Location {
        self.find(|content| matches!(content, Replayed::Record(_)))
    }

    fn find(&self, is_wanted: impl Fn(&Replayed<'_>) -> bool) -> Location {
        let mut location = None;
        repair::inspect(self.path(), |frame| {
            location = is_wanted(&frame.content)
                .then(|| Location { file: frame.file.into(), at: frame.at });
            location.is_none()
        })
        .unwrap();
        location.expect("the log holds the frame")
    }

    pub(crate) fn verify(&self) -> VerifyReport {
        repair::verify(self.path()).unwrap()
    }

    pub(crate) fn open(&self) -> Result<OpenLog, OpenError> {
        let directory = Directory::open(self.path(), 1).unwrap();
        let config = Config {
            segment_bytes: 4096,
            batch_bytes_max: 1 << 20,
            page_cache_bytes: 8192,
            retention_ms: 1000,
            size_budget: Arc::new(SizeBudget::new(u64::MAX, 1)),
        };
        let (mut replayed, mut records) = (Vec::new(), Vec::new());
        let replay = |content: Replayed<'_>| match content {
            Replayed::Event(event, _) => replayed.push(event.offset.0),
            Replayed::Record(record) => records.push(record),
        };
        let log =
            Log::open(Arc::new(directory.disk(0)), config, RUNS.fetch_add(1, Relaxed), replay)?;
        Ok(OpenLog { log, replayed, records, _lock: directory })
    }

    /// The damage for which the log refuses to open. Checks that refusing changed nothing.
    #[track_caller]
    pub(crate) fn open_error(&self) -> Corruption {
        let before = self.contents();
        let Err(OpenError::Corrupt(corruption)) = self.open() else {
            panic!("no damage was reported")
        };
        assert!(self.contents() == before, "a refused start changed the files");
        assert!(
            self.verify().corruption.contains(&corruption.to_string()),
            "verify omits {corruption}"
        );
        corruption
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Location {
    pub(crate) file: PathBuf,
    pub(crate) at: usize,
}

impl Location {
    pub(crate) fn of(corruption: &Corruption) -> Self {
        Self { file: corruption.file.clone().into(), at: corruption.at }
    }

    /// Flips a bit so many bytes further on.
    pub(crate) fn flip(&self, byte: usize) {
        edit(&self.file, |bytes| bytes[self.at + byte] ^= 0x10);
    }
}

pub(crate) fn edit(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

/// One run of the log. Dropping it is a kill: nothing more is synced or stamped.
pub(crate) struct OpenLog {
    pub(crate) log: Log,
    /// The offsets and records that the start replayed.
    pub(crate) replayed: Vec<u64>,
    pub(crate) records: Vec<Record>,
    _lock: Directory,
}

impl OpenLog {
    /// Appends one batch, and does not sync it.
    pub(crate) fn append(&mut self, topic: &str, offsets: RangeInclusive<u64>) -> Mark {
        self.append_timed(topic, offsets, |offset| offset)
    }

    pub(crate) fn append_timed(
        &mut self,
        topic: &str,
        offsets: RangeInclusive<u64>,
        time_of: impl Fn(u64) -> u64,
    ) -> Mark {
        let table = &[Attribute::new(2..4, Value::Text("0000"), 7)];
        let bytes =
            offsets.clone().count() * stored_bytes_max(topic.len(), in_json_form(&json(0), table));
        while let Err(error) = self.log.reserve(bytes) {
            assert_eq!(error, AppendError::WouldBlock);
            self.log.run_jobs();
        }
        for offset in offsets.clone() {
            let text = &json(offset);
            let event = Event {
                offset: Offset(offset),
                time_ms: time_of(offset),
                bytes_before: (offset - 1) * text.len() as u64,
                topic,
                content: in_json_form(text, table),
                dead_letter: None,
                flags: Default::default(),
            };
            self.log.append_event(&event, offset < *offsets.end());
        }
        self.log.tail()
    }

    /// Appends each event by itself, and syncs them.
    pub(crate) fn append_each(&mut self, offsets: RangeInclusive<u64>) {
        offsets.for_each(|offset| _ = self.append(TOPIC, offset..=offset));
        self.log.run_jobs();
    }

    pub(crate) fn checkpoint(&mut self) {
        assert!(self.log.begin_checkpoint(), "a checkpoint is due");
        self.log.append_records(&[STATE]).unwrap();
        self.log.end_checkpoint();
        self.log.run_jobs();
    }

    /// Has retention remove all that it may at this time.
    pub(crate) fn compact(&mut self, retained: RetainSet, now_ms: u64) {
        self.log.run_jobs();
        let end = self.log.plan_compaction(now_ms).expect("a segment is due");
        self.log.begin_compaction(end, retained, now_ms);
        self.log.run_jobs();
        assert!(self.log.end_compaction().unwrap().has_retired);
    }

    /// Stops as a broker does on SIGTERM.
    pub(crate) fn close(mut self) {
        self.log.run_jobs();
        self.log.stamp();
        self.log.run_jobs();
    }

    pub(crate) fn read(&mut self, query: ReadRequest) -> Result<Vec<StoredEvent>, Corruption> {
        let answer = |outcome| match outcome {
            JobOutcome::Read { found, .. } => Some(found),
            _ => None,
        };
        match self.log.read(query, 0) {
            Some(events) => Ok(events),
            None => self.log.run_jobs().into_iter().find_map(answer).expect("a read is answered"),
        }
    }

    /// Reads a topic in small pages, checking each event, until its end or some damage.
    pub(crate) fn read_from(&mut self, topic: &str, from: u64) -> (Vec<u64>, Option<Corruption>) {
        let mut offsets = Vec::new();
        loop {
            match self.read(query(topic, offsets.last().map_or(from, |last| last + 1))) {
                Ok(events) if !events.is_empty() => offsets.extend(events.iter().map(|event| {
                    assert_eq!(
                        (event.topic(), &*event.view().json()),
                        (topic, &*json(event.offset().0))
                    );
                    event.offset().0
                })),
                end => return (offsets, end.err()),
            }
        }
    }

    #[track_caller]
    pub(crate) fn read_all(&mut self) -> Vec<u64> {
        let (offsets, corruption) = self.read_from(TOPIC, 1);
        assert_eq!(corruption, None);
        offsets
    }
}

pub(crate) fn query(topic: &str, from: u64) -> ReadRequest {
    ReadRequest {
        topic: topic.into(),
        from: Offset(from),
        not_before_ms: 0,
        hint: Position::default(),
        events_max: 7,
        bytes_max: usize::MAX,
    }
}
