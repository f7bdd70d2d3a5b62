//! The progress of one consumer group through one topic. A broadcast subscription is a group of one.
//!
//! Every event below `next` is settled, except those in the [`Scheduler`]'s window. From `next` on,
//! the backlog is only in the log and costs no memory. It takes events into its window only while
//! a member is fetching. A group reads nothing itself: it asks for
//! events with [`Group::next_read`], and gets them through [`Group::on_read`].

mod backend_progress;
mod batch;
mod keys;
mod limits;
mod members;
mod offset_map;
mod offset_set;
mod offset_timers;
mod position;
mod scheduler;
mod selector;
mod stored;
mod sweeps;
mod unsaved;
mod window;

use millrace_wal::record;
use millrace_wal::{Offset, Position, StoredEvent};

pub(crate) use self::backend_progress::BackendProgress;
pub(crate) use self::batch::Batch;
pub(crate) use self::limits::{Limits, default_backlog_bytes_max, options_of, stored_bytes_of};
pub(crate) use self::members::{Member, MemberId};
pub(crate) use self::position::{Extent, Lookahead, ReadPosition};
pub(crate) use self::scheduler::STATE_CHANGE_WORK;
use self::scheduler::Scheduler;
use self::selector::Selector;
pub(crate) use self::stored::StoredProgress;
use self::sweeps::{Sweep, Sweeps};
pub(crate) use self::window::{DeadLetterReason, Recipient};
use self::window::{Entry, State};
use crate::access::View;
use crate::api::DeliveredEvent;
use crate::backend::is_for_snapshot;
use crate::cluster::InstanceId;
use crate::cluster::progress::GroupProgress;
pub(crate) use crate::ids::GroupId;
use crate::leases::Leases;
use crate::message::Consumer;
use crate::{
    BackendOffset, Config, Delivery, DeliveryId, Filter, LogId, Mode, Name, Now, PartitionOffsets,
    Slice, Stats, Step,
};

/// How many events to read at a time.
pub(crate) const READ_EVENTS_MAX: usize = 256;

/// A group reads at least this many for a fetch, so that small polls do not each wait for the disk.
pub(crate) const READ_EVENTS_MIN: usize = 32;
/// The work of reading one event and adding it to a window.
const READ_WORK: usize = 150;
/// What a group needs from the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GroupRead {
    /// Up to `count` new events. With a count of zero, the group only looks for one that it wants.
    Next { from: Offset, count: usize, hint: Position, not_before_ms: u64 },
    /// An unsettled event that a restart or retention has taken out of memory, and those after it.
    Reload { offset: Offset, dead_letter: Option<Offset> },
}

pub(crate) struct Group {
    instance_id: Option<InstanceId>,
    log: LogId,
    topic: Name,
    definition: record::Group,
    selector: Selector,
    position: ReadPosition,
    /// Where in the log the last event that was read lies.
    hint: Position,
    /// `next` has moved since the progress was saved.
    has_advanced: bool,
    /// The most stored bytes that the backlog keeps under `drop-oldest`.
    share_bytes: u64,
    scheduler: Scheduler,
    sweeps: Sweeps,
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
            selector: Selector::default(),
            position: ReadPosition::START,
            sweeps: Sweeps::default(),
            hint: Position::default(),
            has_advanced: false,
            share_bytes: u64::MAX,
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

    pub(crate) fn members(&self) -> impl Iterator<Item = (MemberId, &Member)> {
        self.scheduler.members().iter()
    }

    pub(crate) fn member_count(&self) -> usize {
        self.scheduler.members().len()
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
        self.sweep(Sweep::Reassign);
    }

    /// Follows the limits that can change: the broker's cap on backlogs, unless the group has its own,
    /// and a backlog's share of the disk.
    pub(crate) fn apply_caps(&mut self, config: &Config, share_bytes: u64) {
        self.share_bytes = share_bytes;
        if self.definition.backlog_bytes_max.is_none() {
            self.scheduler.set_backlog_bytes_max(default_backlog_bytes_max(config));
        }
    }

    fn sweep(&mut self, sweep: Sweep) {
        if self.pending() > 0 {
            self.sweeps.add(sweep);
        }
    }

    /// Removes a member. Its events go to the others.
    pub(crate) fn leave(&mut self, member: MemberId) {
        self.scheduler.members_mut().begin_leaving(member);
        if self.scheduler.members()[member].load() > 0 {
            self.sweeps.add(Sweep::Leave(member));
        } else {
            self.scheduler.release_one(member);
        }
    }

    /// Retries what a member's stream had not acked when it closed.
    pub(crate) fn hang_up(&mut self, member: MemberId, consumer: Consumer) {
        if !self.scheduler.members()[member].leased().is_empty() {
            self.sweeps.add(Sweep::HangUp(member, consumer));
        }
    }

    /// Lets go of the events whose files retention has replaced. They are read again when needed.
    pub(crate) fn unload_retired(&mut self) {
        self.sweep(Sweep::Unload { has_found_one: false });
    }

    /// Frees the window of a group that has been removed. That ends its attempts, for
    /// [`Scheduler::take_ended`].
    pub(crate) fn discard(&mut self, slice: Slice, stats: &Stats) -> Step {
        self.scheduler.window_mut().unsaved = None;
        while let Some(offset) = self.scheduler.window().last() {
            if slice.is_over(stats) {
                return Step::More;
            }
            self.scheduler.settle(offset);
            stats.charge(STATE_CHANGE_WORK);
        }
        Step::Done
    }

    /// About how much memory the unsettled events take.
    pub(crate) fn window_bytes(&self) -> usize {
        self.scheduler.window().memory_bytes()
    }

    pub(crate) fn filter(&self) -> Option<&Filter> {
        self.selector.filter.as_ref()
    }

    /// Changes the filter, also for loaded events that were never delivered. Returns the old one.
    pub(crate) fn replace_filter(&mut self, filter: Option<Filter>) -> Option<Filter> {
        self.sweep(Sweep::Recheck);
        self.look_again();
        std::mem::replace(&mut self.selector.filter, filter)
    }

    pub(crate) fn view(&self) -> Option<&View> {
        self.selector.view.as_ref()
    }

    pub(crate) fn set_view(&mut self, view: Option<View>) {
        self.selector.view = view;
        self.look_again();
    }

    fn look_again(&mut self) {
        if self.position.lookahead == Lookahead::Wanted {
            self.position.lookahead = Lookahead::None;
        }
    }

    /// Gives up the events of a topic that was deleted.
    pub(crate) fn skip_deleted(&mut self, through: Offset) {
        if self.selector.deleted_through < through {
            self.selector.deleted_through = through;
            self.sweep(Sweep::Recheck);
            if self.position.next <= through {
                self.advance_to(through.next());
                self.position.lookahead = Lookahead::Due;
            }
        }
    }

    /// Whether the group may skip some of the events that it reads.
    pub(crate) fn is_selective(&self) -> bool {
        !self.selector.is_everything()
            || self.backend_progress.as_ref().is_some_and(|it| it.is_inheriting())
    }

    /// Whether the group has yet to find an event that it wants, so that its backlog may be none.
    pub(crate) fn is_searching(&self) -> bool {
        self.is_selective() && self.pending() == 0 && self.position.lookahead != Lookahead::Wanted
    }

    pub(crate) fn position(&self) -> ReadPosition {
        self.position
    }

    /// Gives a new group its position.
    pub(crate) fn set_position(&mut self, position: ReadPosition) {
        self.position = position;
    }

    pub(crate) fn next(&self) -> Offset {
        self.position.next
    }

    /// The ack floor: every event up to it is settled.
    pub(crate) fn floor(&self) -> Offset {
        self.scheduler
            .window()
            .entries()
            .next()
            .map_or(self.next(), |(offset, _)| offset)
            .previous()
    }

    /// How many events the group has read and not settled.
    pub(crate) fn pending(&self) -> usize {
        self.scheduler.window().len()
    }

    /// How many events the group has yet to settle, read or not.
    pub(crate) fn lag(&self, topic: Extent) -> u64 {
        self.pending() as u64 + topic.head.next().0.saturating_sub(self.next().0)
    }

    pub(crate) fn backlog_bytes(&self, topic: Extent) -> u64 {
        topic.bytes.saturating_sub(self.settled_bytes())
    }

    /// The JSON bytes of the topic that are no longer the group's backlog.
    pub(crate) fn settled_bytes(&self) -> u64 {
        self.position.taken_bytes.saturating_sub(self.scheduler.window().bytes())
    }

    /// Skips to a later position. The caller knows that the filter rejects all before it.
    pub(crate) fn skip_to(&mut self, position: ReadPosition) {
        if position.next > self.next() {
            (self.position, self.has_advanced) = (position, true);
        }
    }

    fn advance_to(&mut self, next: Offset) {
        if next > self.next() {
            (self.position.next, self.has_advanced) = (next, true);
            self.look_again();
        }
    }

    /// Drops the events that the group no longer wants, and assigns the waiting ones to members.
    /// Nothing may be fetched or read until this is done.
    pub(crate) fn assign(&mut self, topic: Extent, now: Now, slice: Slice, stats: &Stats) -> Step {
        let keeps =
            |offset, entry: &Entry| self.selector.keeps(self.topic.as_str(), offset, entry, stats);
        if self.sweeps.step(&mut self.scheduler, keeps, slice, stats) == Step::More {
            return Step::More;
        }
        self.advance_to(Offset(self.definition.first).min(topic.deliverable.next()));
        if self.next() > topic.head {
            self.position =
                ReadPosition { next: self.next(), ..ReadPosition::before(self.next(), topic) };
        }
        if self.drop_oldest(topic, slice, stats) == Step::More {
            return Step::More;
        }
        self.scheduler.assign(now, slice, stats)
    }

    /// Under `drop-oldest`, settles events that no client holds until the backlog fits.
    fn drop_oldest(&mut self, topic: Extent, slice: Slice, stats: &Stats) -> Step {
        let mut from = Offset(0);
        while self.is_overflowing(topic) {
            let droppable = self.scheduler.window().entries_from(from).find(|(_, entry)| {
                stats.charge(4);
                entry.dead_letter.is_none()
                    && !matches!(entry.state, State::Leased(_) | State::DeadLettering(_))
            });
            let Some((offset, _)) = droppable else { break };
            self.scheduler.settle(offset);
            stats.dropped_oldest.add(1);
            stats.charge(2 * STATE_CHANGE_WORK);
            from = offset;
            if slice.is_over(stats) {
                return Step::More;
            }
        }
        Step::Done
    }

    /// The newest event stays even if it is larger than the cap.
    fn is_overflowing(&self, topic: Extent) -> bool {
        self.limits().drop_oldest && {
            let (bytes, events) = (self.backlog_bytes(topic), self.lag(topic));
            events > 1
                && (bytes > self.limits().backlog_bytes_max
                    || stored_bytes_of(bytes, events) > self.share_bytes)
        }
    }

    /// What to read before more can be assigned or dead-lettered. A fetch has room for `wanted`
    /// events, which is zero if nobody is fetching. Call it after [`Self::assign`].
    pub(crate) fn next_read(&self, topic: Extent, wanted: usize) -> Option<GroupRead> {
        let (window, ReadPosition { next, lookahead, .. }) =
            (self.scheduler.window(), self.position);
        let waiting = window.first_waiting();
        let mut first = window.dead_lettering().take(1).chain(waiting.filter(|_| wanted > 0));
        if let Some((offset, entry)) = first.find(|(_, entry)| entry.event.is_none()) {
            return Some(GroupRead::Reload { offset, dead_letter: entry.dead_letter });
        }
        if next > topic.deliverable {
            return None;
        }
        let is_overflowing = self.is_overflowing(topic);
        let count = match waiting {
            None if wanted > 0 && !is_overflowing => {
                // The fetching member gets only its share of what is read.
                let shares = wanted.saturating_mul(window.members().live().len());
                let available = (topic.deliverable.next().0 - next.0) as usize;
                self.scheduler
                    .room_for(shares.clamp(READ_EVENTS_MIN, READ_EVENTS_MAX).min(available))
            }
            _ => 0,
        };
        // Even without a fetch it skips what it does not want, since that is no backlog.
        let must_look = match lookahead {
            Lookahead::None => self.is_selective(),
            Lookahead::Due => true,
            Lookahead::Wanted => false,
        };
        let (hint, not_before_ms) = (self.hint, self.definition.not_before_ms);
        let read = GroupRead::Next { from: next, count, hint, not_before_ms };
        (count > 0 || must_look || is_overflowing).then_some(read)
    }

    /// Takes in the events that the log returned for `read`. Those that the slice leaves no time for
    /// are read again.
    pub(crate) fn on_read(
        &mut self,
        read: GroupRead,
        events: Vec<StoredEvent>,
        topic: Extent,
        slice: Slice,
        stats: &Stats,
    ) {
        match read {
            GroupRead::Reload { offset, dead_letter } => {
                stats.charge(READ_WORK * events.len());
                self.scheduler.reload(offset, dead_letter, events, stats)
            }
            GroupRead::Next { .. } if events.is_empty() => {
                self.skip_gap(topic.deliverable.next(), stats)
            }
            GroupRead::Next { count: mut room, .. } => {
                for event in events {
                    stats.charge(READ_WORK);
                    if !self.take_event(event, &mut room, topic, stats) || slice.is_over(stats) {
                        return;
                    }
                }
            }
        }
    }

    /// Adds the next event to the window, or skips it. Returns false if the group wants the event and
    /// has no room for it.
    fn take_event(
        &mut self,
        event: StoredEvent,
        room: &mut usize,
        topic: Extent,
        stats: &Stats,
    ) -> bool {
        let offset = event.offset();
        self.skip_gap(offset.min(topic.deliverable.next()), stats);
        if offset != self.next() || offset > topic.deliverable {
            return true;
        }
        self.position.taken_bytes = event.view().bytes_through() - event.json_len() as u64;
        let is_wanted = self.position.lookahead == Lookahead::Wanted
            || (!is_for_snapshot(&event.view())
                && self.selector.accepts(self.topic.as_str(), &event, stats));
        let is_dropped = *room == 0 && self.is_overflowing(topic);
        if is_wanted && *room == 0 && !is_dropped {
            self.position.lookahead = Lookahead::Wanted;
            return false;
        }
        let (next, taken_bytes) = (offset.next(), event.view().bytes_through());
        self.skip_to(ReadPosition { next, taken_bytes, lookahead: Lookahead::None });
        self.hint = event.mark().position;
        let backend_offset =
            self.backend_offset_of(&event).filter(|_| !is_for_snapshot(&event.view()));
        let attempts = match (&mut self.backend_progress, backend_offset) {
            (Some(progress), Some(backend_offset)) => progress.on_event(backend_offset),
            _ => Some(0),
        };
        match attempts.filter(|_| is_wanted) {
            Some(_) if is_dropped => stats.dropped_oldest.add(1),
            Some(attempts) => {
                self.scheduler.add(event, attempts, backend_offset);
                stats.dispatched.add(1);
                *room -= 1;
            }
            None => {}
        }
        true
    }

    /// Moves on to `offset`, below which the log has nothing for the group. Before the group's first
    /// event that is only where it starts. Afterwards it means that events are missing.
    fn skip_gap(&mut self, offset: Offset, stats: &Stats) {
        if self.next().0 > self.definition.first && self.definition.not_before_ms == 0 {
            stats.gone.add(offset.0.saturating_sub(self.next().0) as usize);
        }
        self.advance_to(offset);
    }

    /// Moves a member's queued events into `batch`, oldest first. Returns `More` if it stopped because
    /// the batch was full or the slice was over.
    pub(crate) fn fetch(
        &mut self,
        member: MemberId,
        batch: &mut Batch,
        leases: &mut Leases,
        now: Now,
        slice: Slice,
        stats: &Stats,
    ) -> Step {
        while let Some(offset) = self.scheduler.next_fetchable(member) {
            if slice.is_over(stats) {
                return Step::More;
            }
            stats.charge(2 * STATE_CHANGE_WORK);
            if self.scheduler.settle_if_expired(offset, now, stats) {
                continue;
            }
            let entry = self.scheduler.window().get(offset).expect("a queued event is unsettled");
            let event = entry.event.as_ref().expect("only loaded events are queued");
            // The event may have been read, or dead-lettered, under a wider view.
            if !self.selector.may_see(self.topic.as_str(), event) {
                self.scheduler.settle(offset);
                stats.withheld.add(1);
                continue;
            }
            let isolation = entry.isolation;
            if !batch.accepts(isolation) {
                return Step::More;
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
        Step::Done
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

    fn backend_offset_of(&self, event: &StoredEvent) -> Option<BackendOffset> {
        self.backend_progress.as_ref().and_then(|_| BackendOffset::of_original(&event.view()))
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
