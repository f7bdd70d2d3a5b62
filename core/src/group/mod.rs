//! The progress of one consumer group through one topic. A broadcast subscription is a group of one.
//!
//! Every event below `next` is settled, except those in the [`Scheduler`]'s window. From `next` on,
//! the backlog is only in the log and costs no memory. A group reads nothing itself: it asks for
//! events with [`Group::next_read`], and gets them through [`Group::on_read`].

mod backend_progress;
mod batch;
mod keys;
mod limits;
mod members;
mod scheduler;
mod window;

use millrace_wal::record::{self, Progress};
use millrace_wal::{Offset, Position, RetainSet, StoredEvent};

pub(crate) use self::backend_progress::BackendProgress;
pub(crate) use self::batch::Batch;
pub(crate) use self::limits::{Limits, options_of};
pub(crate) use self::members::{Member, MemberId};
use self::scheduler::Scheduler;
pub(crate) use self::window::{DeadLetterReason, Recipient};
use self::window::{Entry, State};
use crate::access::View;
use crate::api::DeliveredEvent;
use crate::backend::is_for_snapshot;
use crate::cluster::InstanceId;
use crate::cluster::progress::GroupProgress;
use crate::event::subject_of;
pub(crate) use crate::ids::GroupId;
use crate::leases::Leases;
use crate::{
    BackendOffset, Config, Delivery, DeliveryId, Filter, LogId, Mode, Name, Now, PartitionOffsets,
    Stats,
};

/// How many events to read at a time.
pub(crate) const READ_EVENTS_MAX: usize = 256;

/// The end of a topic, in offsets and in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    /// The newest event.
    pub(crate) head: Offset,
    /// The newest event that subscribers may see: one that is synced, unless nothing waits for syncs.
    pub(crate) deliverable: Offset,
    /// The JSON bytes up to `head`.
    pub(crate) bytes: u64,
}

/// What a group needs from the log.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GroupRead {
    /// Up to `count` new events.
    Next { from: Offset, count: usize, hint: Position },
    /// An unsettled event that a restart or retention has taken out of memory, and those after it.
    Reload { offset: Offset, dead_letter: Option<Offset> },
}

pub(crate) struct Group {
    instance_id: Option<InstanceId>,
    log: LogId,
    topic: Name,
    definition: record::Group,
    filter: Option<Filter>,
    /// The filter has changed, and the window has yet to be checked against it.
    has_new_filter: bool,
    /// Absent if the members may see all of the topic.
    view: Option<View>,
    next: Offset,
    /// The JSON bytes of the topic below `next`.
    taken_bytes: u64,
    /// Where in the log the last event that was read lies.
    hint: Position,
    /// `next` has moved since the progress was saved.
    has_advanced: bool,
    scheduler: Scheduler,
    /// Present in a cluster, once it is known where in the backend the group began.
    backend_progress: Option<Box<BackendProgress>>,
}

impl Group {
    pub(crate) fn new(log: LogId, topic: Name, definition: record::Group, config: &Config) -> Self {
        let limits = Limits::new(&options_of(&definition), &topic, config);
        Self {
            instance_id: config.instance_id,
            log,
            topic,
            scheduler: Scheduler::new(limits, definition.mode == Mode::LoadBalance as u8),
            definition,
            filter: None,
            has_new_filter: false,
            view: None,
            next: Offset(1),
            taken_bytes: 0,
            hint: Position::default(),
            has_advanced: false,
            backend_progress: None,
        }
    }

    pub(crate) fn id(&self) -> GroupId {
        GroupId(self.definition.id)
    }

    pub(crate) fn topic(&self) -> &Name {
        &self.topic
    }

    pub(crate) fn definition(&self) -> &record::Group {
        &self.definition
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.scheduler.limits()
    }

    pub(crate) fn is_queue_group(&self) -> bool {
        self.definition.mode == Mode::LoadBalance as u8
    }

    pub(crate) fn members(&self) -> impl ExactSizeIterator<Item = (MemberId, &Member)> {
        self.scheduler.members().iter()
    }

    pub(crate) fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub(crate) fn scheduler_mut(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    /// Changes the options, also for the unsettled events that are not with a client.
    pub(crate) fn redefine(&mut self, definition: record::Group, config: &Config) {
        let limits = Limits::new(&options_of(&definition), &self.topic, config);
        self.definition = definition;
        self.scheduler.reconfigure(limits, self.is_queue_group());
    }

    pub(crate) fn filter(&self) -> Option<&Filter> {
        self.filter.as_ref()
    }

    /// Changes the filter, also for loaded events that were never delivered. Returns the old one.
    pub(crate) fn replace_filter(&mut self, filter: Option<Filter>) -> Option<Filter> {
        self.has_new_filter = true;
        std::mem::replace(&mut self.filter, filter)
    }

    /// Settles the events that a new filter rejects. It runs before any event is assigned or fetched.
    fn apply_new_filter(&mut self, stats: &Stats) {
        if !std::mem::take(&mut self.has_new_filter) {
            return;
        }
        let rejected = self.scheduler.window().offsets_where(|entry| {
            entry.attempts == 0
                && entry.dead_letter.is_none()
                && entry.event.as_ref().is_some_and(|event| !self.accepts(event, stats))
        });
        for offset in rejected {
            self.scheduler.settle(offset);
        }
    }

    pub(crate) fn view(&self) -> Option<&View> {
        self.view.as_ref()
    }

    pub(crate) fn set_view(&mut self, view: Option<View>) {
        self.view = view;
    }

    fn is_in_view(&self, event: &StoredEvent) -> bool {
        self.view.as_ref().is_none_or(|view| view.allows(self.topic.as_str(), subject_of(event)))
    }

    fn accepts(&self, event: &StoredEvent, stats: &Stats) -> bool {
        self.filter.as_ref().is_none_or(|it| it.matches(|name| event.attribute(name), stats))
            && self.is_in_view(event)
    }

    /// Whether the group may skip some of the events that it reads.
    pub(crate) fn is_selective(&self) -> bool {
        self.filter.is_some()
            || self.view.is_some()
            || self.backend_progress.as_ref().is_some_and(|it| it.is_inheriting())
    }

    pub(crate) fn next(&self) -> Offset {
        self.next
    }

    /// The ack floor: every event up to it is settled.
    pub(crate) fn floor(&self) -> Offset {
        self.scheduler.window().entries().next().map_or(self.next, |(offset, _)| offset).previous()
    }

    /// How many events the group has read and not settled.
    pub(crate) fn pending(&self) -> usize {
        self.scheduler.window().len()
    }

    /// How many events the group has yet to settle, read or not.
    pub(crate) fn lag(&self, topic: Extent) -> u64 {
        self.pending() as u64 + topic.head.next().0.saturating_sub(self.next.0)
    }

    pub(crate) fn backlog_bytes(&self, topic: Extent) -> u64 {
        topic.bytes.saturating_sub(self.taken_bytes) + self.scheduler.window().bytes()
    }

    /// Skips the rest of the topic. The caller knows that the filter rejects all of it.
    pub(crate) fn skip_to_head(&mut self, topic: Extent) {
        self.advance_to(topic.head.next());
        self.taken_bytes = topic.bytes;
    }

    fn advance_to(&mut self, next: Offset) {
        self.has_advanced |= next > self.next;
        self.next = self.next.max(next);
    }

    /// Drops the events that the group no longer wants, and assigns the waiting ones to members.
    pub(crate) fn assign(&mut self, topic: Extent, now: Now, stats: &Stats) {
        self.apply_new_filter(stats);
        self.advance_to(Offset(self.definition.first).min(topic.deliverable.next()));
        if self.next > topic.head {
            self.taken_bytes = topic.bytes;
        }
        self.drop_oldest(topic, stats);
        self.scheduler.assign(now, stats);
    }

    /// Under `drop-oldest`, settles events that no client holds until the backlog fits.
    fn drop_oldest(&mut self, topic: Extent, stats: &Stats) {
        while self.is_overflowing(topic) {
            let droppable = self.scheduler.window().entries().filter(|(_, entry)| {
                entry.dead_letter.is_none()
                    && !matches!(entry.state, State::Leased(_) | State::DeadLettering(_))
            });
            let oldest = Vec::from_iter(droppable.map(|(offset, _)| offset).take(READ_EVENTS_MAX));
            if oldest.is_empty() {
                return;
            }
            for offset in oldest {
                if self.is_overflowing(topic) {
                    self.scheduler.settle(offset);
                    stats.dropped_oldest.add(1);
                }
            }
        }
    }

    /// The newest event stays even if it is larger than the cap.
    fn is_overflowing(&self, topic: Extent) -> bool {
        self.limits().drop_oldest
            && self.lag(topic) > 1
            && self.backlog_bytes(topic) > self.limits().backlog_bytes_max
    }

    /// What to read before more can be assigned or dead-lettered. Call it after [`Self::assign`].
    pub(crate) fn next_read(&self, topic: Extent) -> Option<GroupRead> {
        let window = self.scheduler.window();
        let waiting = window.first_waiting();
        let has_live_members = window.members().live().len() > 0;
        let mut first = window.dead_lettering().take(1).chain(waiting.filter(|_| has_live_members));
        if let Some((offset, entry)) = first.find(|(_, entry)| entry.event.is_none()) {
            return Some(GroupRead::Reload { offset, dead_letter: entry.dead_letter });
        }
        let room = || {
            let available = (topic.deliverable.next().0 - self.next.0) as usize;
            self.scheduler.room_for(available.min(READ_EVENTS_MAX))
        };
        let count = match waiting {
            _ if self.next > topic.deliverable => 0,
            _ if self.is_overflowing(topic) => READ_EVENTS_MAX,
            Some(_) => 0,
            // Even without a live member it skips what its filter rejects, since that is no backlog.
            None if self.is_selective() && window.len() == 0 => room().max(1),
            None => room(),
        };
        (count > 0).then_some(GroupRead::Next { from: self.next, count, hint: self.hint })
    }

    /// Takes in the events that the log returned for `read`.
    pub(crate) fn on_read(
        &mut self,
        read: GroupRead,
        events: Vec<StoredEvent>,
        topic: Extent,
        stats: &Stats,
    ) {
        match read {
            GroupRead::Next { count, .. } => self.add_events(events, count, topic, stats),
            GroupRead::Reload { offset, dead_letter } => {
                self.scheduler.reload(offset, dead_letter, events, stats)
            }
        }
    }

    fn add_events(&mut self, events: Vec<StoredEvent>, max: usize, topic: Extent, stats: &Stats) {
        if events.is_empty() {
            self.skip_gap(topic.deliverable.next(), stats);
        }
        let mut added = 0;
        for event in events {
            let offset = event.offset();
            self.skip_gap(offset.min(topic.deliverable.next()), stats);
            if offset != self.next || offset > topic.deliverable {
                continue;
            }
            (self.taken_bytes, self.hint) = (event.bytes_through(), event.mark().position);
            self.advance_to(offset.next());
            if is_for_snapshot(&event) {
                continue;
            }
            let backend_offset = self.backend_offset_of(&event);
            let attempts = match (&mut self.backend_progress, backend_offset) {
                (Some(progress), Some(backend_offset)) => progress.on_event(backend_offset),
                _ => Some(0),
            };
            let Some(attempts) = attempts.filter(|_| self.accepts(&event, stats)) else { continue };
            self.scheduler.add(event, attempts, backend_offset);
            stats.dispatched.add(1);
            added += 1;
            if added == max {
                return;
            }
        }
    }

    /// Moves on to `offset`, below which the log has nothing for the group. Before the group's first
    /// event that is only where it starts. Afterwards it means that events are missing.
    fn skip_gap(&mut self, offset: Offset, stats: &Stats) {
        if self.next.0 > self.definition.first && self.definition.not_before_ms == 0 {
            stats.gone.add(offset.0.saturating_sub(self.next.0) as usize);
        }
        self.advance_to(offset);
    }

    /// Moves a member's queued events into `batch`, oldest first. Returns true if it stopped because
    /// the batch was full.
    pub(crate) fn fetch(
        &mut self,
        member: MemberId,
        batch: &mut Batch,
        leases: &mut Leases,
        now: Now,
        stats: &Stats,
    ) -> bool {
        self.apply_new_filter(stats);
        while let Some(offset) = self.scheduler.next_fetchable(member, now, stats) {
            let entry = self.scheduler.window().get(offset).expect("a queued event is unsettled");
            let event = entry.event.as_ref().expect("only loaded events are queued");
            // The event may have been read, or dead-lettered, under a wider view.
            if !self.is_in_view(event) {
                self.scheduler.settle(offset);
                stats.withheld.add(1);
                continue;
            }
            let isolation = entry.isolation;
            if !batch.accepts(isolation) {
                return true;
            }
            let (instance_id, log, group) = (self.instance_id, self.log, self.id());
            let (epoch, dead_letter) = (entry.epoch, entry.dead_letter);
            let id = DeliveryId { instance_id, log, group, epoch, offset, dead_letter };
            let (topic, event) = (self.topic.clone(), DeliveredEvent::Stored(event.clone()));
            let sequence = leases.begin(isolation, self.limits().ack_timeout_ms, now.steady);
            let attempt = self.scheduler.lease(offset, member, batch, sequence, now.steady);
            stats.delivered.add(1);
            stats.redelivered.add(usize::from(attempt > 1));
            batch.push(Delivery { id, topic, attempt, event }, isolation);
        }
        false
    }

    /// Settles an event whose dead letter has been appended at offset `dead_letter`.
    pub(crate) fn on_dead_lettered(&mut self, offset: Offset, dead_letter: Offset) {
        let Entry { backend_offset, attempts, .. } = self.scheduler.settle(offset);
        if let (Some(progress), Some(at)) = (&mut self.backend_progress, backend_offset) {
            progress.on_dead_lettered(dead_letter, at, attempts);
        }
    }

    /// Delivers a dead letter again, in place of the event at `offset`. Returns false if the window
    /// has no room for it.
    pub(crate) fn replay(&mut self, offset: Offset, dead_letter: &StoredEvent) -> bool {
        self.scheduler.add_replay(offset, dead_letter, self.backend_offset_of(dead_letter))
    }

    /// Whether [`Self::progress`] may differ from what was last saved.
    pub(crate) fn has_changed(&self) -> bool {
        self.has_advanced || self.scheduler.has_changed()
    }

    pub(crate) fn mark_saved(&mut self) {
        self.has_advanced = false;
        self.scheduler.mark_saved();
    }

    /// Leases and delays are left out: after a restart, every unsettled event is due at once.
    pub(crate) fn progress(&self) -> Progress {
        Progress {
            group: self.definition.id,
            next: self.next.0,
            taken_bytes: self.taken_bytes,
            unsettled: self.scheduler.window().unsettled_runs(self.limits()),
        }
    }

    /// Replaces the group's progress with a stored one.
    pub(crate) fn restore(&mut self, progress: &Progress) {
        self.hint = Position::default();
        (self.next, self.taken_bytes) = (Offset(progress.next), progress.taken_bytes);
        let mean_bytes = (progress.taken_bytes / self.next.previous().0.max(1)) as u32;
        self.scheduler.restore(&progress.unsettled, mean_bytes);
    }

    /// Adds the events that retention must keep for this group.
    pub(crate) fn add_retained(&self, retained: &mut RetainSet) {
        retained.add_range(self.topic.key(), self.next..=Offset(u64::MAX), 0);
        for run in self.scheduler.window().unsettled_runs(self.limits()) {
            if run.dead_letter == 0 {
                let last = run.first + u64::from(run.count) - 1;
                retained.add_range(self.topic.key(), Offset(run.first)..=Offset(last), 0);
            } else {
                let dead_letter = Offset(run.dead_letter);
                retained.add_range(self.topic.dead_letters().key(), dead_letter..=dead_letter, 0);
            }
        }
    }

    fn backend_offset_of(&self, event: &StoredEvent) -> Option<BackendOffset> {
        self.backend_progress.as_ref().and_then(|_| BackendOffset::of_original(event))
    }

    pub(crate) fn has_backend_progress(&self) -> bool {
        self.backend_progress.is_some()
    }

    pub(crate) fn set_backend_progress(&mut self, progress: BackendProgress) {
        self.backend_progress = Some(Box::new(progress));
    }

    /// Notes that the backend has the dead letters up to `through`. Returns whether it lacks any.
    pub(crate) fn confirm_dead_letters(&mut self, through: Offset) -> bool {
        self.backend_progress.as_mut().is_some_and(|it| it.confirm_dead_letters(through))
    }

    /// The progress from which another instance could go on. `passed` is where the mirror ends, if
    /// the group has read or skipped all of it.
    pub(crate) fn report_progress(
        &mut self,
        passed: Option<&PartitionOffsets>,
    ) -> Option<GroupProgress> {
        let entries = self.scheduler.window().entries();
        let pending = entries.filter_map(|(_, it)| Some((it.backend_offset?, it.attempts)));
        Some(self.backend_progress.as_mut()?.report(passed, pending))
    }
}
