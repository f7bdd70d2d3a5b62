//! A simple model of what the broker guarantees. A broken guarantee is a panic.
//!
//! The oracle watches from both sides: clients report what they send and receive, and the disks
//! show what is appended and how much of it is synced. It never looks inside a shard. Where a race
//! has two valid outcomes it allows both, and it compares [`Moment`]s to recognise the real races.
//!
//! [`Oracle`] owns the models of the topics, the logs and the groups. It lends them to one check for
//! each kind of guarantee: publishes, deliveries, dead letters and feeds.

mod clock;
mod dead_letters;
mod deletions;
mod deliveries;
mod evictions;
mod feeds;
mod group;
mod groups;
mod ids;
mod leases;
mod limits;
mod log_model;
mod publishes;
mod shares;
mod tasks;
mod topic_model;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use millrace_core::{ApiError, Cursor, ErrorCode, Name};
use millrace_wal::record::Record;
use millrace_wal::{Event, FaultyDisk, Replayed};

use self::clock::Clock;
pub(crate) use self::clock::Moment;
pub(crate) use self::dead_letters::Browse;
use self::dead_letters::{DeadLetterCheck, Evictions};
use self::deletions::Deletions;
use self::deliveries::{Deliveries, DeliveryCheck};
pub(crate) use self::feeds::{ReaderModel, ReaderOptions};
use self::groups::GroupModel;
pub(crate) use self::ids::{GroupId, MemberId, PublishId};
pub(crate) use self::log_model::Effect;
use self::log_model::{LogEvent, LogModel};
pub(crate) use self::publishes::EventSpec;
use self::publishes::{PublishCheck, Publishes};
use self::shares::TopicSizes;
pub(crate) use self::tasks::Response;
use self::topic_model::{Entry, FrameEnd, TopicModel, integer, text};
use crate::coverage::{Case, Coverage};
use crate::network::Output;
use crate::plan::{self, Plan};
use crate::process::Stop;

pub(crate) struct Oracle {
    plan: Arc<Plan>,
    pub(crate) clock: Clock,
    topic_model: TopicModel,
    topic_sizes: TopicSizes,
    pub(crate) active_faults: ActiveFaults,
    pub(crate) coverage: Coverage,
    pub(crate) appended_at_ms: u64,
    publishes: Publishes,
    pub(crate) group_model: GroupModel,
    deliveries: Deliveries,
    pub(crate) deletions: Deletions,
    pub(crate) evictions: Evictions,
    log_models: Vec<LogModel>,
    /// The serial of the event that each cursor has referred to, in any run of the broker.
    cursors: HashMap<Cursor, u64>,
    last_serial: u64,
    digest: DefaultHasher,
}

/// The result of a run that passed every check.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// A hash of every append, delivery and event of a feed, and of when each happened.
    pub digest: u64,
    /// How often each fault and each path occurred.
    pub coverage: Coverage,
}

/// The faults in this run of the broker that allow it to refuse a request or to lose data.
#[derive(Default)]
pub(crate) struct ActiveFaults {
    pub(crate) full_disk: bool,
    pub(crate) failed_sync: bool,
    pub(crate) damaged_file: Option<String>,
    /// Set between two runs if the page cache was lost.
    pub(crate) lost_cache: bool,
    /// Set between two runs if the last append may have been undone after the log counted it as
    /// done.
    pub(crate) cut_append: bool,
}

impl Oracle {
    pub(crate) fn new(plan: Arc<Plan>) -> Self {
        Self {
            clock: Clock::default(),
            topic_model: TopicModel::new(plan.log_configs()),
            topic_sizes: TopicSizes::default(),
            active_faults: ActiveFaults::default(),
            coverage: Coverage::default(),
            appended_at_ms: 0,
            publishes: Publishes::default(),
            group_model: GroupModel::new(Arc::clone(&plan)),
            deliveries: Deliveries::default(),
            deletions: Deletions::default(),
            evictions: Evictions::default(),
            log_models: plan.log_configs().map(LogModel::new).collect(),
            cursors: HashMap::new(),
            last_serial: 0,
            digest: DefaultHasher::new(),
            plan,
        }
    }

    pub(crate) fn deliveries(&mut self) -> DeliveryCheck<'_> {
        let Self { deliveries, group_model, topic_model, clock, coverage, digest, .. } = self;
        DeliveryCheck { deliveries, group_model, topic_model, clock, coverage, digest }
    }

    pub(crate) fn publishes(&mut self) -> PublishCheck<'_> {
        let Self { publishes, topic_model, plan, clock, coverage, .. } = self;
        PublishCheck { publishes, topic_model, plan, clock, coverage }
    }

    pub(crate) fn dead_letters(&mut self) -> DeadLetterCheck<'_> {
        let Self { group_model, topic_model, evictions, plan, clock, coverage, .. } = self;
        DeadLetterCheck { group_model, topic_model, evictions, plan, clock, coverage }
    }

    pub(crate) fn now_ms(&self) -> u64 {
        self.clock.now.ms
    }

    pub(crate) fn tick(&mut self) {
        let can_sync = !self.active_faults.failed_sync;
        self.clock.tick(can_sync.then(|| self.plan.sync_deadline_ms()));
    }

    /// Returns a number that is unique within the simulation.
    pub(crate) fn new_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Reads what a turn has appended. Returns whether there was an event or a record.
    pub(crate) fn read_logs(&mut self, disks: &[Arc<FaultyDisk>]) -> bool {
        let mut found = false;
        for (log, disk) in disks.iter().enumerate() {
            disk.read_appended(|appended, end| {
                (found, self.appended_at_ms) = (true, self.clock.now.ms);
                (self.clock.now.ms, log, end).hash(&mut self.digest);
                let frame_end = FrameEnd { log, end };
                match appended {
                    Replayed::Event(event, mark) => {
                        mark.hash(&mut self.digest);
                        self.on_event(&event, frame_end);
                    }
                    Replayed::Record(record) => {
                        tracing::debug!("{}: {frame_end} gets {record:?}", self.clock.now.ms);
                        match record {
                            Record::MemberJoined(joined) => self.group_model.on_joined(
                                &joined,
                                log,
                                &self.topic_model,
                                &mut self.coverage,
                            ),
                            Record::Progress(progress) => self.group_model.on_progress(progress),
                            Record::ProgressChange(change) => {
                                self.coverage.record(Case::ProgressChange);
                                self.group_model.on_progress_change(change)
                            }
                            Record::Topic(topic) => {
                                self.dead_letters().on_replayed(&topic, frame_end)
                            }
                            Record::TopicDeleted(deleted) => {
                                self.deletions.on_deleted(&deleted, frame_end)
                            }
                            Record::TopicRemoved(removed) => {
                                self.deletions.on_removed(&removed, frame_end, &self.topic_model);
                                self.coverage.add(Case::TopicRemoved, (removed.through > 0).into());
                            }
                            Record::SnapshotsDropped(dropped) => {
                                self.log_models[log].on_dropped(&dropped, end)
                            }
                            _ => {}
                        }
                    }
                }
            });
            self.log_models[log].trimmed_to = disk.trimmed_to();
        }
        self.record_synced(disks);
        found
    }

    fn on_event(&mut self, event: &Event<'_>, frame_end: FrameEnd) {
        let (topic, offset) = (plan::topic(event.topic), event.offset);
        let set = usize::from(self.plan.sets.set_of(&topic).0);
        assert_eq!(
            frame_end.log / self.plan.config.logs,
            set,
            "{topic:?} is in another policy's log"
        );
        let head = self.topic_model.head(&topic);
        assert_eq!(offset, head.next(), "the offsets of {topic:?} have a hole or a repeat");
        self.topic_sizes.add(&topic, event);
        let created_by = match event.dead_letter {
            Some(dead_letter) => self.dead_letters().on_stored(event, dead_letter),
            None => self.publishes().on_stored(event, &topic),
        };
        tracing::debug!(
            "{}: {frame_end} gets {offset} of {topic:?}: {:.90}",
            self.clock.now.ms,
            event.json()
        );
        let entry = Entry {
            serial: self.new_serial(),
            json: event.json().into_owned(),
            frame_end,
            appended: self.clock.moment(),
            unix_ms: event.time_ms,
            colour: text(event, "colour"),
            key: integer(event, "partitionkey"),
            ttl_ms: integer(event, "emttl").map(|ms| ms as u64),
            created_by,
            confirmed_ms: None,
        };
        self.log_models[frame_end.log].push(LogEvent::new(event, frame_end.end, entry.appended));
        self.group_model.on_event(&topic, offset, &entry);
        self.topic_model.push(topic, entry);
        self.coverage.record(Case::Stored);
        self.coverage.add(Case::StoredByPolicy, (set > 0).into());
    }

    pub(crate) fn record_synced(&mut self, disks: &[Arc<FaultyDisk>]) {
        self.topic_model.record_synced(disks.iter().map(|disk| disk.synced()));
    }

    pub(crate) fn on_output(&mut self, output: &Output) {
        if let Output::Answer(_, Err(error)) | Output::Deliveries(Err(error)) = output {
            self.check_error(error);
        }
    }

    /// Clients send only valid requests, so each error needs a fault or a limit as its reason.
    pub(crate) fn check_error(&mut self, error: &ApiError) {
        self.coverage.record(match error.code {
            ErrorCode::StaleAttempt => Case::Stale,
            ErrorCode::SnapshotIncomplete
                if self.log_models.iter().any(|log_model| log_model.evictions.has_any()) =>
            {
                Case::Incomplete
            }
            ErrorCode::BacklogFull => Case::BacklogFull,
            ErrorCode::RetentionFull if self.plan.trims_any() => Case::RetentionFull,
            ErrorCode::DiskFull if self.active_faults.full_disk => Case::DiskFull,
            ErrorCode::StorageFailed if self.active_faults.failed_sync => Case::StorageFailed,
            ErrorCode::StorageDamaged if self.active_faults.damaged_file.is_some() => {
                Case::StorageDamaged
            }
            _ => panic!("an error has no reason: {error}"),
        });
    }

    pub(crate) fn on_stop(&mut self, stop: Stop, disks: &[Arc<FaultyDisk>]) {
        self.record_synced(disks);
        let ActiveFaults { full_disk, failed_sync, cut_append, .. } =
            std::mem::take(&mut self.active_faults);
        (self.active_faults.lost_cache, self.active_faults.cut_append) = (failed_sync, cut_append);
        if stop == Stop::Clean && !full_disk && !failed_sync {
            self.clock.stored_before_ms = self.clock.now.ms + 1;
        }
    }

    /// Checks what the logs have recovered, and removes from the model what they were allowed to
    /// lose.
    pub(crate) fn on_start(&mut self, disks: &[Arc<FaultyDisk>]) {
        self.evictions.on_start();
        let has_lost_cache = std::mem::take(&mut self.active_faults.lost_cache);
        let may_have_lost = std::mem::take(&mut self.active_faults.cut_append) || has_lost_cache;
        let due_before_ms = if has_lost_cache { self.clock.stored_before_ms } else { u64::MAX };
        let ends: Vec<_> = disks.iter().map(|disk| disk.end()).collect();
        tracing::debug!("{}: the logs recover up to {ends:x?}", self.clock.now.ms);
        let lost = self.topic_model.recover(&ends, due_before_ms);
        self.coverage.add(Case::LostInCrash, lost);
        self.deletions.recover(&ends);
        self.log_models
            .iter_mut()
            .zip(ends)
            .for_each(|(log_model, end)| log_model.recover(end, may_have_lost));
        self.group_model.forget_stored_progress();
        for group in &mut self.group_model.groups {
            group.recover(&self.topic_model, self.clock.stored_before_ms, &mut self.coverage);
        }
        self.clock.started = self.clock.moment();
        self.clock.allow_delay_until(self.clock.now.ms);
    }

    /// `pending` is the broker's own count of the events that its groups hold in memory.
    pub(crate) fn check_memory(&self, pending: u64) {
        self.group_model.check_memory(pending, &self.topic_model);
    }

    /// Checks the counts that a settled broker reports.
    pub(crate) fn check_counts(&self, subscriptions: u64, memberships: u64) {
        let groups = &self.group_model;
        assert_eq!(subscriptions, groups.subscriptions(1), "the count of subscriptions");
        let expected = groups.subscriptions(groups.memberships_per_pattern(&self.topic_model));
        assert_eq!(memberships, expected, "the count of memberships");
    }

    /// Checks a topic whose deletion was just answered, and to which nobody has published since.
    pub(crate) fn check_deleted(&self, topic: &Name) {
        assert_eq!(
            self.deletions.through(topic),
            self.topic_model.head(topic),
            "{topic:?} has events"
        );
    }

    pub(crate) fn unremoved_topic(&self) -> Option<&Name> {
        self.deletions.unremoved(&self.topic_model)
    }

    fn restarts(&self) -> usize {
        self.log_models[0].recovered_ends.len()
    }

    pub(crate) fn delivery_count(&self) -> u64 {
        self.deliveries.count
    }

    /// Whether something was delivered so recently that more may follow.
    pub(crate) fn has_recent_delivery(&self) -> bool {
        self.clock.now.ms < self.deliveries.last_at_ms + 200
    }

    /// Roughly the bytes that a checkpoint needs for topics and deduplication, which retention
    /// cannot free.
    pub(crate) fn state_bytes(&self) -> u64 {
        let (topics, events) = self.topic_model.size();
        let remembers = self.plan.configs().any(|config| config.dedup_window_ms.is_some());
        80 * topics + if remembers { 48 * events } else { 0 }
    }

    pub(crate) fn into_report(self) -> Report {
        Report { digest: self.digest.finish(), coverage: self.coverage }
    }
}
