//! Takes a group's unsettled events through their attempts.
//!
//! An event waits, is queued at a member, and is leased to that member's client. The attempt ends
//! with an ack, a nack, a timeout or a hang-up, and the event is then settled, waits again, or is
//! dead-lettered. Events with the same key are with one member at a time, in order.

use std::collections::BTreeSet;

use millrace_wal::record::Unsettled;
use millrace_wal::{Epoch, Offset, StoredEvent};
use xxhash_rust::xxh3::xxh3_64;

use super::batch::Batch;
use super::limits::Limits;
use super::members::{MemberId, Members};
use super::window::{DeadLetterReason, Entry, Lease, Recipient, State, Window};
use crate::leases::{Isolation, Leases, Sequence};
use crate::message::Consumer;
use crate::{
    ApiError, BackendOffset, DeliveryId, DeliveryUpdate, ErrorCode, Millis, Name, Now, Slice,
    Stats, Step, event,
};

/// The work of moving an event from one state to the next.
pub(crate) const STATE_CHANGE_WORK: usize = 120;
/// The most events that one group has read and not settled.
const WINDOW_MAX: usize = 200_000;

/// How many events may wait for their key, or for a delay to end, while others go ahead.
const WINDOW_SLACK: usize = 10_000;

/// All events of an exclusive group have this key, which keeps them in order.
const EXCLUSIVE_KEY: u64 = 0;

pub(crate) struct Scheduler {
    limits: Limits,
    is_queue_group: bool,
    window: Window,
    /// The members whose queued events are to be assigned again.
    to_reassign: BTreeSet<MemberId>,
    /// The unsettled events or their attempts have changed since they were saved.
    has_changed: bool,
}

/// An event that has to be written to the dead-letter topic.
pub(crate) struct DueDeadLetter<'a> {
    pub(crate) offset: Offset,
    pub(crate) event: &'a StoredEvent,
    pub(crate) reason: DeadLetterReason,
    pub(crate) attempts: u32,
    pub(crate) last_client: Option<&'a Name>,
}

impl Scheduler {
    pub(super) fn new(limits: Limits, is_queue_group: bool) -> Self {
        let window = Window::new(&limits);
        Self { limits, is_queue_group, window, to_reassign: BTreeSet::new(), has_changed: false }
    }

    pub(super) fn reconfigure(&mut self, limits: Limits, is_queue_group: bool) {
        (self.limits, self.is_queue_group) = (limits, is_queue_group);
        self.window.set_limits(&limits);
    }

    /// Assigns an event again under new options, which also decide what its key is.
    pub(super) fn reassign(&mut self, offset: Offset) {
        self.window.mark_unsaved(offset);
        if let State::Waiting | State::Blocked | State::Queued(_) = self.entry(offset).state {
            self.requeue(offset);
        }
        if let Entry { state: State::Waiting, event: Some(event), .. } = self.entry(offset) {
            self.load(offset, event.clone());
        }
    }

    fn entry(&self, offset: Offset) -> &Entry {
        self.window.get(offset).expect("the event is unsettled")
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(super) fn window(&self) -> &Window {
        &self.window
    }

    pub(crate) fn members(&self) -> &Members {
        self.window.members()
    }

    pub(crate) fn members_mut(&mut self) -> &mut Members {
        self.window.members_mut()
    }

    pub(super) fn window_mut(&mut self) -> &mut Window {
        &mut self.window
    }

    pub(super) fn set_backlog_bytes_max(&mut self, bytes: u64) {
        self.limits.backlog_bytes_max = bytes;
    }

    pub(crate) fn join(&mut self, client: Name, subscription: [u8; 16]) -> MemberId {
        self.window.members_mut().add(client, subscription)
    }

    /// Takes one event from a member that is leaving, or removes the member if it has none. Returns
    /// whether it had one. The last goes first, since an attempt counts only for a member's first event.
    pub(super) fn release_one(&mut self, id: MemberId) -> bool {
        let member = &self.members()[id];
        let Some(offset) = member.queued().last().or(member.leased().last()) else {
            self.to_reassign.remove(&id);
            self.window.members_mut().remove(id);
            return false;
        };
        if self.window.is_unstarted(offset, self.entry(offset), &self.limits) {
            self.window.discount_attempt(offset);
        }
        self.requeue(offset);
        true
    }

    pub(crate) fn set_live(&mut self, member: MemberId, is_live: bool) {
        if self.window.members_mut().set_live(member, is_live) && !is_live {
            self.to_reassign.insert(member);
        }
    }

    /// Starts the rotation at this index, so that a pattern's topics do not all begin with one member.
    pub(crate) fn start_rotation_at(&mut self, index: usize) {
        self.window.members_mut().start_rotation_at(index);
    }

    /// The members that may have got something to fetch since the last call.
    pub(crate) fn take_woken(&mut self) -> Vec<MemberId> {
        self.window.members_mut().take_woken()
    }

    /// The attempts that have ended since the last call, and must be passed to [`Leases::end`].
    pub(crate) fn take_ended(&mut self) -> Vec<(Name, Sequence)> {
        self.window.take_ended()
    }

    /// How many more events there is room for, up to `max`.
    pub(super) fn room_for(&self, max: usize) -> usize {
        let (members, limits) = (self.members(), &self.limits);
        let receivers = members.live().len().min(if limits.exclusive { 1 } else { usize::MAX });
        let window_max = (receivers * limits.inflight_max + WINDOW_SLACK).min(WINDOW_MAX);
        let max = max.min(window_max.saturating_sub(self.window.len()));
        match members.live().next().filter(|_| limits.exclusive) {
            Some(_) if self.window.keys().has_blocked(EXCLUSIVE_KEY) => 0,
            Some(oldest) => members.room_of(oldest).min(max),
            None => members.room_for(max),
        }
    }

    /// Adds the topic's next event. `attempts` are those that it had under the group's previous owner.
    pub(super) fn add(
        &mut self,
        event: StoredEvent,
        attempts: u32,
        backend_offset: Option<BackendOffset>,
    ) {
        // It is not known which attempts that owner counted, so only the first event's count.
        let is_behind = self.window.len() > 0 && self.limits.attempts_max > 1;
        let (offset, uncounted) = (event.offset(), if is_behind { attempts } else { 0 });
        let entry =
            Entry { backend_offset, uncounted, ..Entry::new(attempts, event.epoch(), None) };
        self.window.insert(offset, entry);
        self.load(offset, event);
        if attempts > 0 {
            self.requeue(offset);
        }
    }

    pub(super) fn add_replay(
        &mut self,
        offset: Offset,
        dead_letter: &StoredEvent,
        backend_offset: Option<BackendOffset>,
    ) -> bool {
        if self.window.len() >= WINDOW_MAX || self.window.get(offset).is_some() {
            return false;
        }
        let entry = Entry::new(0, dead_letter.epoch(), Some(dead_letter.offset()));
        self.window.insert(offset, Entry { backend_offset, ..entry });
        self.load(offset, dead_letter.clone());
        self.has_changed = true;
        true
    }

    fn load(&mut self, offset: Offset, event: StoredEvent) {
        let key = if self.limits.exclusive {
            Some(EXCLUSIVE_KEY)
        } else if self.is_queue_group || self.limits.ordered {
            event.attribute("partitionkey").map(|key| xxh3_64(key.to_text().as_bytes()))
        } else {
            None
        };
        let expiry_ms = event::expiry_ms(&event);
        self.window.load(offset, event, key, expiry_ms);
    }

    /// Takes in the events that were read for the entry at `offset`, which is settled if its own
    /// event is not among them.
    pub(super) fn reload(
        &mut self,
        offset: Offset,
        dead_letter: Option<Offset>,
        events: Vec<StoredEvent>,
        stats: &Stats,
    ) {
        for event in events {
            let (offset, dead_letter) = match (dead_letter, event.view().dead_letter) {
                (Some(_), Some(original)) => (Offset(original.offset), Some(event.offset())),
                (Some(_), None) => continue,
                (None, _) => (event.offset(), None),
            };
            if self.is_unloaded(offset, dead_letter) {
                self.load(offset, event);
            }
        }
        if self.is_unloaded(offset, dead_letter) {
            self.settle(offset);
            stats.gone.add(1);
        }
    }

    fn is_unloaded(&self, offset: Offset, dead_letter: Option<Offset>) -> bool {
        self.window.get(offset).is_some_and(|entry| {
            entry.event.is_none() && entry.state.is_unassigned() && entry.dead_letter == dead_letter
        })
    }

    /// Drops the reference to an event if retention has replaced its file, so that it is read again
    /// when it is needed. Events behind such a one must not go first, so `is_behind_retired` takes
    /// them from their member too. Returns whether the event was retired.
    pub(super) fn unload_if_retired(&mut self, offset: Offset, is_behind_retired: bool) -> bool {
        let Entry { state, event, .. } = self.entry(offset);
        let is_retired = event.as_ref().is_some_and(StoredEvent::is_retired);
        if matches!(state, State::Queued(_)) && (is_retired || is_behind_retired) {
            self.requeue(offset);
        }
        if is_retired {
            self.window.unload(offset);
        }
        is_retired
    }

    /// Assigns the waiting events, oldest first, until one has to go on waiting.
    pub(super) fn assign(&mut self, now: Now, slice: Slice, stats: &Stats) -> Step {
        while let Some(&member) = self.to_reassign.first() {
            match self.members()[member].queued().last() {
                Some(_) if slice.is_over(stats) => return Step::More,
                Some(offset) => _ = self.window.set_state(offset, State::Waiting),
                None => _ = self.to_reassign.pop_first(),
            }
            stats.charge(STATE_CHANGE_WORK);
        }
        while let Some((offset, entry)) = self.window.first_waiting()
            && entry.event.is_some()
        {
            if slice.is_over(stats) {
                return Step::More;
            }
            stats.charge(STATE_CHANGE_WORK);
            let is_blocked = entry.key.is_some_and(|key| self.window.keys().blocks(key));
            if self.settle_if_expired(offset, now, stats) {
                continue;
            }
            if is_blocked {
                self.window.set_state(offset, State::Blocked);
                continue;
            }
            let Some(member) = self.choose_member(offset) else { break };
            self.window.set_state(offset, State::Queued(member));
        }
        Step::Done
    }

    fn choose_member(&mut self, offset: Offset) -> Option<MemberId> {
        let (oldest, entry) = (self.members().live().next()?, self.window.get(offset)?);
        let holder = entry.key.and_then(|key| self.window.keys().member_of(key));
        if holder.is_some() || self.limits.exclusive {
            return Some(holder.unwrap_or(oldest));
        }
        let avoided = entry.last_client().cloned();
        match entry.key {
            Some(key) => self.members().for_key(key, avoided.as_ref()),
            None => self.window.members_mut().next_in_rotation(avoided.as_ref()),
        }
    }

    pub(super) fn settle_if_expired(&mut self, offset: Offset, now: Now, stats: &Stats) -> bool {
        let expiry_ms = self.window.get(offset).and_then(|entry| match &entry.event {
            // The clock may have been corrected since the event was loaded.
            Some(event) if event.is_corrected() => event::expiry_ms(event),
            _ => entry.expiry_ms,
        });
        let is_expired = self.limits.respect_ttl && expiry_ms.is_some_and(|ms| ms < now.unix_ms);
        if is_expired {
            self.settle(offset);
            stats.expired.add(1);
        }
        is_expired
    }

    /// The next event that a member may fetch.
    pub(super) fn next_fetchable(&mut self, member: MemberId) -> Option<Offset> {
        self.window.fetchable(member, self.limits.inflight_max)
    }

    /// Begins an attempt, and returns its number.
    pub(super) fn lease(
        &mut self,
        offset: Offset,
        member: MemberId,
        batch: &Batch,
        sequence: Sequence,
        now: Millis,
    ) -> u32 {
        let client = self.members()[member].client().clone();
        let attempt = self.window.count_attempt(offset, (client, sequence));
        let (consumer, is_on_stream) = (batch.consumer(), batch.is_for_stream());
        let until = now.after(self.limits.ack_timeout_ms);
        let lease = Lease { member, consumer, until, is_extended: false, is_on_stream };
        self.window.set_state(offset, State::Leased(lease));
        self.has_changed = true;
        attempt
    }

    /// Which client had a delivery last, if that is known.
    pub(crate) fn last_client(&self, id: DeliveryId) -> Option<&Name> {
        self.window.delivered(id)?.last_client()
    }

    /// Settles a delivery, whichever attempt has done the work. Returns `None` if it is unknown.
    pub(crate) fn ack(&mut self, id: DeliveryId) -> Option<Recipient> {
        self.window.delivered(id)?;
        Some(self.settle(id.offset).recipient)
    }

    /// Applies a nack or an extend. Returns `None` if the delivery is unknown.
    pub(crate) fn update(
        &mut self,
        id: DeliveryId,
        attempt: Option<u32>,
        update: DeliveryUpdate,
        now: Millis,
    ) -> Option<Result<Recipient, ApiError>> {
        let entry = self.window.delivered(id)?;
        if let Some(attempt) = attempt.filter(|attempt| *attempt != entry.attempts) {
            let message = format!("this is attempt {}, not {attempt}", entry.attempts);
            return Some(Err(ApiError::new(ErrorCode::StaleAttempt, message)));
        }
        let (recipient, offset) = (entry.recipient.clone(), id.offset);
        match (update, entry.state) {
            (DeliveryUpdate::Reject, _) => {
                self.take_from_member(offset, State::DeadLettering(DeadLetterReason::Rejected))
            }
            (DeliveryUpdate::Retry { delay_ms: delay_ms @ 1.. }, State::Leased(_))
                if !self.is_exhausted(entry) =>
            {
                self.take_from_member(offset, State::Delayed { until: now.after(delay_ms) });
                self.window.isolate(offset, Isolation::None);
            }
            (DeliveryUpdate::Retry { .. }, State::Leased(_)) => self.retry(offset, Isolation::None),
            // The attempt has timed out, so the event is being retried already.
            (DeliveryUpdate::Retry { .. }, _) => {}
            (DeliveryUpdate::Extend { timeout_ms }, State::Leased(lease)) => {
                let until = now.after(timeout_ms.unwrap_or(self.limits.ack_timeout_ms));
                let lease = Lease { until, is_extended: true, ..lease };
                self.window.set_state(offset, State::Leased(lease));
            }
            (DeliveryUpdate::Extend { .. }, _) => {
                let message = "the attempt has ended, and the event is to be delivered again";
                return Some(Err(ApiError::new(ErrorCode::StaleAttempt, message)));
            }
        }
        Some(Ok(recipient))
    }

    pub(crate) fn extended_until(&self, id: DeliveryId) -> Option<Millis> {
        self.window.delivered(id)?.state.lease().filter(|it| it.is_extended).map(|it| it.until)
    }

    /// Undoes the fetch of a delivery that never reached its client.
    pub(crate) fn unfetch(&mut self, id: DeliveryId, by: Consumer) {
        if self.window.delivered(id).is_some_and(|entry| entry.state.consumer() == Some(by)) {
            self.window.refund_attempt(id.offset);
            self.has_changed = true;
            self.requeue(id.offset);
        }
    }

    /// Retries an event if this stream had not acked it when it closed. The event may be the cause.
    pub(super) fn retry_if_held_by(&mut self, offset: Offset, consumer: Consumer) {
        if self.entry(offset).state.consumer() == Some(consumer) {
            self.retry(offset, Isolation::Alone);
        }
    }

    /// When the next lease or delay ends.
    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.window.timers().deadline()
    }

    /// The first event whose lease or delay has ended, and for a lease the client that has it.
    pub(crate) fn first_due(&self, now: Millis) -> Option<(Offset, Option<&Name>)> {
        let offset = self.window.timers().peek_due(now)?;
        let lease = self.window.get(offset)?.state.lease();
        Some((offset, lease.map(|lease| self.members()[lease.member].client())))
    }

    /// Handles what [`Self::first_due`] returned, with the leases of the client that it named.
    pub(crate) fn on_timeout(&mut self, offset: Offset, leases: Option<&mut Leases>, now: Millis) {
        let entry = self.window.get(offset).expect("a timer is removed with its event");
        let (Some(leases), Some(lease), &Some((_, sequence))) =
            (leases, entry.state.lease(), &entry.recipient)
        else {
            return self.requeue(offset);
        };
        let timeout_ms = self.limits.ack_timeout_ms;
        // With no other member to take it, a retry would only queue up behind its first copy.
        let is_behind = lease.is_on_stream
            && self.members().len() == 1
            && self.window.has_earlier(offset, leases.timed_out_at().after(timeout_ms) > now);
        let postponed = match leases.postponed(sequence, timeout_ms, now) {
            _ if lease.is_extended => None,
            None if is_behind && leases.await_response(sequence) => Some(now.after(timeout_ms)),
            postponed => postponed,
        };
        match postponed {
            Some(until) => {
                self.window.set_state(offset, State::Leased(Lease { until, ..lease }));
            }
            None => self.retry(offset, leases.time_out(sequence, now)),
        }
    }

    /// The oldest events that are to be dead-lettered, up to the first that is not loaded.
    pub(crate) fn due_dead_letters(&self) -> impl Iterator<Item = DueDeadLetter<'_>> {
        self.window.dead_lettering().map_while(|(offset, entry)| {
            let State::DeadLettering(reason) = entry.state else { return None };
            let (attempts, last_client) = (entry.attempts, entry.last_client());
            Some(DueDeadLetter {
                offset,
                event: entry.event.as_ref()?,
                reason,
                attempts,
                last_client,
            })
        })
    }

    pub(crate) fn has_due_dead_letters(&self) -> bool {
        self.due_dead_letters().next().is_some()
    }

    pub(super) fn settle(&mut self, offset: Offset) -> Entry {
        self.has_changed = true;
        self.take_from_member(offset, State::Waiting);
        self.window.remove(offset)
    }

    fn retry(&mut self, offset: Offset, isolation: Isolation) {
        self.requeue(offset);
        self.window.isolate(offset, isolation);
    }

    /// Has an event assigned again, or dead-lettered if it has had its last attempt.
    fn requeue(&mut self, offset: Offset) {
        let entry = self.window.get(offset).expect("only an unsettled event is requeued");
        let state = match self.is_exhausted(entry) {
            true => State::DeadLettering(DeadLetterReason::Exhausted),
            false => State::Waiting,
        };
        // While the event is being reloaded, those queued behind it must not go first.
        if entry.event.is_none() {
            let key_holder = entry.key.and_then(|key| self.window.keys().member_of(key));
            self.to_reassign.extend(entry.state.member().or(key_holder));
        }
        self.take_from_member(offset, state);
    }

    fn take_from_member(&mut self, offset: Offset, new_state: State) {
        // A member that is not live may have had events queued only because this one held their key.
        if let Some(member) = self.window.set_state(offset, new_state).member()
            && !self.members()[member].is_live()
        {
            self.to_reassign.insert(member);
        }
    }

    fn is_exhausted(&self, entry: &Entry) -> bool {
        entry.attempts - entry.uncounted >= self.limits.attempts_max
    }

    pub(super) fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub(super) fn mark_saved(&mut self) {
        self.has_changed = false;
    }

    /// Fills an empty window with stored runs. Until it is loaded, each event counts as `mean_bytes`.
    pub(super) fn restore(&mut self, runs: &[Unsettled], mean_bytes: u32) {
        for run in runs {
            let dead_letter = (run.dead_letter > 0).then_some(Offset(run.dead_letter));
            for offset in (0..run.count).map(|index| Offset(run.first) + index.into()) {
                let mut entry = Entry::new(run.attempts, Epoch(run.epoch), dead_letter);
                entry.bytes = if dead_letter.is_some() { 0 } else { mean_bytes };
                entry.uncounted = run.uncounted.min(run.attempts);
                self.window.insert(offset, entry);
                self.requeue(offset);
            }
        }
    }
}
