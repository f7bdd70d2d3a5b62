//! A dull model of what the broker has promised. Each broken promise is a panic.
//!
//! It watches from both sides: clients tell it what they send and hear, and the disks show it what
//! is appended and how much is on the platter. It never looks inside a shard. Where a race leaves
//! two outcomes open it allows both, which [`Moment`]s keep to the real races.

mod deliveries;
mod families;
mod feeds;
mod groups;
mod journal;
mod ledger;
mod letters;
mod limits;
mod publishes;
mod tasks;
mod turns;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use millrace_core::{ApiError, Cursor, ErrorCode};
use millrace_wal::record::Record;
use millrace_wal::{FaultyDisk, Replayed};

use self::deliveries::Ids;
pub(crate) use self::feeds::{Reading, Wish};
use self::groups::Roster;
pub(crate) use self::groups::{GroupId, MemberId};
pub(crate) use self::journal::Effect;
use self::journal::Journal;
use self::ledger::Ledger;
pub(crate) use self::letters::Browse;
use self::publishes::Publishes;
pub(crate) use self::publishes::{EventSpec, PublishId};
pub(crate) use self::tasks::Verdict;
use crate::Report;
use crate::coverage::{Coverage, Seen};
use crate::plan::{Plan, UNIX_MS_AT_START};
use crate::restart::Stop;
use crate::wire::Heard;

pub(crate) struct Oracle {
    plan: Arc<Plan>,
    pub(crate) now: Moment,
    pub(crate) ledger: Ledger,
    pub(crate) excuses: Excuses,
    pub(crate) coverage: Coverage,
    pub(crate) deliveries: u64,
    pub(crate) appended_at_ms: u64,
    publishes: Publishes,
    roster: Roster,
    ids: Ids,
    /// One for each log.
    journals: Vec<Journal>,
    /// The serial of the event that each cursor has named, in any run.
    cursors: HashMap<Cursor, u64>,
    /// Whatever was answered before this time has had its chance to reach the platter.
    stored_before_ms: u64,
    troubled_until_ms: u64,
    started: Moment,
    delivered_at_ms: u64,
    clock_lag_ms: u64,
    /// The latest that the wall clock has ever shown.
    unix_ms_max: u64,
    last_serial: u64,
    digest: DefaultHasher,
}

/// A point in the run. Steps order what happens within one millisecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment {
    step: u64,
    pub(crate) ms: u64,
    pub(crate) unix_ms: u64,
}

/// The faults of this run of the broker that allow it to refuse or to lose something.
#[derive(Default)]
pub(crate) struct Excuses {
    pub(crate) full_disk: bool,
    pub(crate) failed_sync: bool,
    pub(crate) rotten_file: Option<String>,
    /// Between two runs: the page cache did not come through.
    pub(crate) lost_cache: bool,
    /// Between two runs: the last append may have been undone after the log took it for done.
    pub(crate) cut_append: bool,
}

impl Oracle {
    pub(crate) fn new(plan: Arc<Plan>) -> Self {
        Self {
            now: Moment::default(),
            ledger: Ledger::new(plan.config.logs),
            excuses: Excuses::default(),
            coverage: Coverage::default(),
            deliveries: 0,
            appended_at_ms: 0,
            publishes: Publishes::default(),
            roster: Roster::default(),
            ids: Ids::default(),
            journals: (0..plan.config.logs).map(|_| Journal::new(&plan.config)).collect(),
            cursors: HashMap::new(),
            stored_before_ms: 0,
            troubled_until_ms: 0,
            started: Moment::default(),
            delivered_at_ms: 0,
            clock_lag_ms: 0,
            unix_ms_max: 0,
            last_serial: 0,
            digest: DefaultHasher::new(),
            plan,
        }
    }

    pub(crate) fn tick(&mut self) {
        self.now.ms += 1;
        self.now.unix_ms = UNIX_MS_AT_START + self.now.ms - self.clock_lag_ms;
        self.unix_ms_max = self.unix_ms_max.max(self.now.unix_ms);
        let since_ms = self.now.ms.saturating_sub(self.plan.storing_ms());
        if since_ms >= self.troubled_until_ms && !self.excuses.failed_sync {
            self.stored_before_ms = since_ms;
        }
    }

    /// A moment after all earlier ones.
    pub(crate) fn moment(&mut self) -> Moment {
        self.now.step += 1;
        self.now
    }

    /// A number that nothing else in the run has.
    pub(crate) fn new_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Until then, the broker cannot be expected to store anything on time.
    pub(crate) fn trouble_until(&mut self, ms: u64) {
        self.troubled_until_ms = self.troubled_until_ms.max(ms);
    }

    pub(crate) fn is_troubled(&self) -> bool {
        self.now.ms < self.troubled_until_ms
    }

    pub(crate) fn set_clock_back(&mut self, ms: u64) {
        self.clock_lag_ms += ms;
        self.coverage.note(Seen::ClockSetBack);
    }

    /// Takes in what a turn has appended. Returns whether there was an event or record.
    pub(crate) fn read_logs(&mut self, disks: &[Arc<FaultyDisk>]) -> bool {
        let mut found = false;
        for (log, disk) in disks.iter().enumerate() {
            disk.read_appended(|appended, end| {
                (found, self.appended_at_ms) = (true, self.now.ms);
                (self.now.ms, log, end).hash(&mut self.digest);
                let place = ledger::Place { log, end };
                match appended {
                    Replayed::Event(event, mark) => {
                        mark.hash(&mut self.digest);
                        self.on_event(event, place);
                    }
                    Replayed::Record(record) => {
                        tracing::debug!("{}: {place} gets {record:?}", self.now.ms);
                        match record {
                            Record::Joined(joined) => self.on_joined(&joined, log),
                            Record::Progress(progress) => self.on_progress(&progress),
                            Record::Topic(topic) => self.on_replayed(&topic, place),
                            Record::Dropped(dropped) => {
                                self.journals[log].on_dropped(&dropped, end)
                            }
                            _ => {}
                        }
                    }
                }
            });
            self.journals[log].trimmed_to = disk.trimmed_to();
        }
        self.note_synced(disks);
        found
    }

    pub(crate) fn note_synced(&mut self, disks: &[Arc<FaultyDisk>]) {
        self.ledger.note_synced(disks.iter().map(|disk| disk.synced()));
    }

    pub(crate) fn on_heard(&mut self, heard: &Heard) {
        if let Heard::Answer(_, Err(refusal)) | Heard::Deliveries(Err(refusal)) = heard {
            self.check_refusal(refusal);
        }
    }

    /// Clients ask for nothing wrong, so each refusal needs a fault or a limit as its reason.
    pub(crate) fn check_refusal(&mut self, refusal: &ApiError) {
        self.coverage.note(match refusal.code {
            ErrorCode::StaleAttempt => Seen::Stale,
            ErrorCode::SnapshotIncomplete
                if self.journals.iter().any(Journal::may_have_evicted) =>
            {
                Seen::Incomplete
            }
            ErrorCode::BacklogFull => Seen::BacklogFull,
            ErrorCode::RetentionFull if self.plan.trims() => Seen::RetentionFull,
            ErrorCode::DiskFull if self.excuses.full_disk => Seen::DiskFull,
            ErrorCode::StorageFailed if self.excuses.failed_sync => Seen::StorageFailed,
            ErrorCode::StorageDamaged if self.excuses.rotten_file.is_some() => Seen::StorageDamaged,
            _ => panic!("a refusal has no reason: {refusal}"),
        });
    }

    pub(crate) fn on_stop(&mut self, stop: Stop, disks: &[Arc<FaultyDisk>]) {
        self.note_synced(disks);
        let Excuses { full_disk, failed_sync, cut_append, .. } = std::mem::take(&mut self.excuses);
        (self.excuses.lost_cache, self.excuses.cut_append) = (failed_sync, cut_append);
        if stop == Stop::Clean && !full_disk && !failed_sync {
            self.stored_before_ms = self.now.ms + 1;
        }
    }

    /// Checks what the logs have recovered, and forgets what they were free to lose.
    pub(crate) fn on_start(&mut self, disks: &[Arc<FaultyDisk>]) {
        let has_lost_cache = std::mem::take(&mut self.excuses.lost_cache);
        let may_have_lost = std::mem::take(&mut self.excuses.cut_append) || has_lost_cache;
        let due_before_ms = if has_lost_cache { self.stored_before_ms } else { u64::MAX };
        let ends: Vec<_> = disks.iter().map(|disk| disk.end()).collect();
        tracing::debug!("{}: the logs recover up to {ends:x?}", self.now.ms);
        let lost = self.ledger.recover(&ends, due_before_ms);
        self.coverage.add(Seen::TakenBack, lost);
        self.journals
            .iter_mut()
            .zip(ends)
            .for_each(|(journal, end)| journal.recover(end, may_have_lost));
        for group in &mut self.roster.groups {
            group.recover(&self.ledger, self.stored_before_ms, &mut self.coverage);
        }
        self.started = self.moment();
        self.trouble_until(self.now.ms);
    }

    /// Whether something was delivered so recently that more may follow.
    pub(crate) fn is_restless(&self) -> bool {
        self.now.ms < self.delivered_at_ms + 200
    }

    /// About what a checkpoint takes for topics and deduplication, which retention cannot free.
    pub(crate) fn state_bytes(&self) -> u64 {
        let (topics, events) = self.ledger.size();
        80 * topics + self.plan.config.dedup_window_ms.map_or(0, |_| 48 * events)
    }

    pub(crate) fn into_report(self) -> Report {
        Report { digest: self.digest.finish(), coverage: self.coverage }
    }
}
