//! The log of one store, with the actions that wait for its syncs and the readers that wait for its
//! reads.
//!
//! Every promise that an event or a record is on disk is made here, when the log is synced that far.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;
use millrace_wal::record::Record;
use millrace_wal::{
    Corruption, EventAddress, Job, JobOutcome, JobResult, Log, Offset, Position, ReadRequest,
    ScanRequest, StoredEvent,
};

use super::topics::TopicId;
use crate::fair_queue::FairQueue;
use crate::group::{GroupId, GroupRead};
use crate::log_errors;
use crate::message::{
    Context, DeadLetterScan, LiteFetch, PageRequest, ReturnTo, StaleScan, Waiter,
};
use crate::{Answer, ApiError, BackendRequest, LogId, LogSet, Millis, TopicRead};

/// How many actions a turn releases after a sync, besides two for each one that it adds.
const RELEASES_PER_TURN: usize = 256;

/// One read runs on the helper thread and one waits behind it. The others wait here, in turn.
const READS_RUNNING_MAX: usize = 2;

/// Set in the tokens of [`CommitLog::fetch`], and in those of no feed's scan.
const FETCH_TOKEN_BIT: u64 = 1 << 63;

pub(crate) enum AfterSync {
    Answer(ReturnTo, Answer),
    /// Let the topic's groups have its events up to this offset.
    Deliver(TopicId, Offset),
    DeliverLite(TopicId, Offset),
    BackendRequest(Box<BackendRequest>),
}

/// Who gets the events of a read that went to the disk.
pub(crate) enum Reader {
    Group(GroupId, GroupRead),
    Feed(PageRequest),
    DeadLetters(Box<DeadLetterScan>, ReturnTo),
    Topic(Box<TopicRead>, ReturnTo),
    /// A poll, with the first and the last offset that it could get when the read began.
    Lite(Box<LiteFetch>, (Offset, Offset)),
    /// They are to become merged states.
    Snapshots,
    Stale(Box<StaleScan>, ReturnTo),
}

pub(crate) struct CommitLog {
    id: LogId,
    wal: Log,
    /// If present, publishes are answered at once, and the log is synced this often.
    sync_interval_ms: Option<u64>,
    /// When the publishes that were answered without a sync get one.
    sync_at: Option<Millis>,
    /// What to do once the log is synced up to each position, in rising order.
    awaiting_sync: VecDeque<(Position, AfterSync)>,
    /// How many more of them may be released in this turn.
    releases_left: usize,
    /// In memory, the definitions that another log has yet to be sent.
    definitions: VecDeque<(Vec<Record>, Waiter)>,
    /// By their tokens.
    reads: BTreeMap<u64, Reader>,
    next_token: u64,
    /// The reads of old segments, by a hash of whom they are for.
    waiting_reads: FairQueue<u64, Box<Job>>,
    reads_running: usize,
    is_closing: bool,
    spare_list: Vec<StoredEvent>,
}

impl CommitLog {
    pub(super) fn new(id: LogId, wal: Log, sync_interval_ms: Option<u64>) -> Self {
        let (sync_at, awaiting_sync, reads, is_closing) = Default::default();
        let (waiting_reads, reads_running) = Default::default();
        let releases_left = RELEASES_PER_TURN;
        Self {
            id,
            wal,
            sync_interval_ms,
            sync_at,
            awaiting_sync,
            releases_left,
            definitions: VecDeque::new(),
            reads,
            next_token: 0,
            waiting_reads,
            reads_running,
            is_closing,
            spare_list: Vec::new(),
        }
    }

    pub(super) fn reconfigure(&mut self, set: &LogSet) {
        self.sync_interval_ms = set.config.sync_interval_ms;
        self.wal.reconfigure(set.config.retention_ms);
    }

    pub(super) fn id(&self) -> LogId {
        self.id
    }

    pub(super) fn wal(&self) -> &Log {
        &self.wal
    }

    pub(super) fn wal_mut(&mut self) -> &mut Log {
        &mut self.wal
    }

    /// An empty list that one append after another uses, so that none has to allocate one.
    pub(super) fn spare_list(&mut self) -> &mut Vec<StoredEvent> {
        &mut self.spare_list
    }

    pub(super) fn has_failed(&self) -> bool {
        self.wal.failure().is_some()
    }

    /// Whether a publish is answered, and its events delivered, only after the sync. On a failed log
    /// it always is, and so gets an error.
    pub(super) fn publishes_await_sync(&self) -> bool {
        (self.sync_interval_ms.is_none() && !self.wal.is_in_memory()) || self.has_failed()
    }

    /// Queues an action until the events that were just appended are on disk.
    pub(super) fn after_sync(&mut self, action: AfterSync) {
        let tail = self.wal.tail().position;
        debug_assert!(!self.is_released(tail), "nothing would come to release the action");
        self.releases_left += 2;
        self.awaiting_sync.push_back((tail, action));
    }

    /// Answers once all that has been appended so far is on disk, which may be at once.
    pub(super) fn answer_after_sync(&mut self, to: ReturnTo, answer: Answer, cx: &mut Context) {
        let definitions = self.wal.take_definitions();
        if !definitions.is_empty() {
            return self.definitions.push_back((definitions, Some((to, answer))));
        }
        if self.is_released(self.wal.tail().position) {
            return cx.answer(to, Ok(answer));
        }
        self.after_sync(AfterSync::Answer(to, answer));
        self.refuse_if_failed(cx);
    }

    /// The next definitions of a log in memory, which another log must store before their answer is sent.
    pub(super) fn pop_definitions(&mut self) -> Option<(Vec<Record>, Waiter)> {
        let unanswered = || Some((self.wal.take_definitions(), None)).filter(|it| !it.0.is_empty());
        self.definitions.pop_front().or_else(unanswered)
    }

    /// Sends a request to the adapter once the log is on disk up to `position`. It never overtakes an
    /// earlier request that waits for the same position.
    pub(super) fn send_after_sync(
        &mut self,
        position: Position,
        request: BackendRequest,
        cx: &mut Context,
    ) {
        if self.is_released(position) {
            return cx.backend_request(request);
        }
        let index = self.awaiting_sync.partition_point(|(other, _)| *other <= position);
        self.awaiting_sync.insert(index, (position, AfterSync::BackendRequest(Box::new(request))));
        self.refuse_if_failed(cx);
    }

    /// Whether the log is on disk up to `position`, and nothing that waited for that is left.
    fn is_released(&self, position: Position) -> bool {
        position <= self.wal.synced()
            && self.awaiting_sync.front().is_none_or(|(first, _)| *first > position)
    }

    /// Whether some actions whose position is on disk have yet to be released.
    pub(super) fn has_synced_actions(&self) -> bool {
        !self.is_released(self.wal.synced())
    }

    /// The next action whose position is on disk, unless this turn has had its share of them.
    pub(super) fn pop_synced(&mut self) -> Option<AfterSync> {
        if self.releases_left == 0 || !self.has_synced_actions() {
            return None;
        }
        self.releases_left -= 1;
        self.awaiting_sync.pop_front().map(|(_, action)| action)
    }

    pub(super) fn end_turn(&mut self) {
        self.releases_left = RELEASES_PER_TURN;
    }

    /// A failed log never syncs again, so all who wait for a sync get an error.
    pub(super) fn refuse_if_failed(&mut self, cx: &mut Context) {
        if !self.has_failed() {
            return;
        }
        let synced = self.wal.synced();
        let first = self.awaiting_sync.partition_point(|(position, _)| *position <= synced);
        for (_, action) in self.awaiting_sync.drain(first..) {
            let (to, is_publish) = match action {
                AfterSync::Answer(to, answer) => (to, matches!(answer, Answer::Accepted(_))),
                AfterSync::BackendRequest(request) => match *request {
                    BackendRequest::Produce { publisher, .. } => (publisher.0, true),
                    _ => continue,
                },
                AfterSync::Deliver(..) | AfterSync::DeliverLite(..) => continue,
            };
            cx.stats.publishes_failed.add(is_publish.into());
            cx.answer(to, Err(log_errors::storage_failed()));
        }
    }

    /// Requests a sync if one is due. Returns when the next periodic one is.
    pub(super) fn sync_if_due(&mut self, now: Millis) -> Option<Millis> {
        let is_clean = self.wal.synced() == self.wal.tail().position || self.has_failed();
        let may_wait = self.awaiting_sync.is_empty() && !self.is_closing;
        match self.sync_interval_ms.filter(|_| may_wait) {
            _ if is_clean => self.sync_at = None,
            Some(interval_ms) => {
                if *self.sync_at.get_or_insert(Millis(now.0 + interval_ms)) <= now {
                    self.sync_at = Some(Millis(now.0 + interval_ms));
                    self.wal.request_sync();
                }
            }
            None => {
                self.sync_at = None;
                self.wal.request_sync();
            }
        }
        self.sync_at
    }

    /// Returns `state` with the events if they are in memory. Otherwise `state` becomes a [`Reader`],
    /// which gets them when the disk has answered.
    pub(super) fn read<T>(
        &mut self,
        query: ReadRequest,
        owner: impl Hash,
        state: T,
        into_reader: impl FnOnce(T) -> Reader,
    ) -> Option<(T, Vec<StoredEvent>)> {
        let Some(events) = self.wal.read(query, self.next_token) else {
            self.reads.insert(self.next_token, into_reader(state));
            self.next_token += 1;
            self.queue_read(owner);
            return None;
        };
        Some((state, events))
    }

    /// Reads the first of some events, which are in the order of the log. Returns `reader` with them if
    /// they are in memory. Otherwise it gets them when the disk has answered.
    pub(super) fn fetch(
        &mut self,
        addresses: Vec<EventAddress>,
        bytes_max: usize,
        reader: Reader,
        cx: &Context,
    ) -> Option<(Reader, Result<Vec<StoredEvent>, ApiError>)> {
        let token = self.next_token | FETCH_TOKEN_BIT;
        let Some(found) = self.wal.scan(ScanRequest::Addresses(addresses), bytes_max, token) else {
            self.reads.insert(token, reader);
            self.next_token += 1;
            self.queue_read(());
            return None;
        };
        Some((reader, check_read(found, cx).map(|found| found.events)))
    }

    /// Has the read or scan that the log could not answer at once take turns with those of other
    /// owners, so that nobody waits for all the reads of a client that has many.
    pub(super) fn queue_read(&mut self, owner: impl Hash) {
        self.waiting_reads
            .push(FixedState::default().hash_one(owner), self.wal.take_read_job().into());
    }

    pub(super) fn poll_job(&mut self) -> Option<Job> {
        if self.reads_running < READS_RUNNING_MAX && !self.waiting_reads.is_empty() {
            self.reads_running += 1;
            return self.waiting_reads.pop().map(|job| *job);
        }
        self.wal.poll_job()
    }

    pub(super) fn complete(&mut self, done: JobResult) -> JobOutcome {
        let outcome = self.wal.complete(done);
        let is_read = matches!(outcome, JobOutcome::Read { .. } | JobOutcome::Scanned { .. });
        self.reads_running -= usize::from(is_read);
        match outcome {
            JobOutcome::Scanned { token, found } if token & FETCH_TOKEN_BIT != 0 => {
                JobOutcome::Read { token, found: found.map(|found| found.events) }
            }
            other => other,
        }
    }

    pub(super) fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    pub(super) fn take_reader(&mut self, token: u64) -> Reader {
        self.reads.remove(&token).expect("a read ends once")
    }

    pub(super) fn close(&mut self) {
        self.is_closing = true;
        self.wal.close();
    }

    pub(super) fn is_closing(&self) -> bool {
        self.is_closing
    }
}

/// Counts and logs a read that met damage, and turns that into an error for the client.
pub(super) fn check_read<T>(found: Result<T, Corruption>, cx: &Context) -> Result<T, ApiError> {
    cx.stats.damaged_reads.add(found.is_err().into());
    found.map_err(|damage| log_errors::damaged(&damage))
}
