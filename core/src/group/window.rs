//! The unsettled events of one group, and who holds each.
//!
//! Every queue, timer and count here is an index of the entries' [`State`]s, and only
//! [`Window::set_state`] updates them.

use std::iter;

use millrace_wal::{Epoch, Offset, StoredEvent};

use super::keys::{KeyUse, Keys};
use super::limits::Limits;
use super::members::{MemberId, Members};
use super::offset_map::OffsetMap;
use super::offset_set::OffsetSet;
use super::offset_timers::OffsetTimers;
use super::unsaved::Unsaved;
use crate::leases::{Isolation, Sequence};
use crate::message::Consumer;
use crate::{BackendOffset, DeliveryId, Millis, Name};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    /// The event waits for a member with room.
    #[default]
    Waiting,
    /// It waits behind an earlier event of its key, and takes no member's room meanwhile.
    Blocked,
    /// It is assigned to a member, which has not fetched it.
    Queued(MemberId),
    /// A client has it.
    Leased(Lease),
    /// It was nacked with a delay.
    Delayed { until: Millis },
    /// It waits for its dead letter to be written.
    DeadLettering(DeadLetterReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease {
    pub(super) member: MemberId,
    pub(super) consumer: Consumer,
    pub(super) until: Millis,
    /// The client has set `until`, and so is known to have started the event.
    pub(super) is_extended: bool,
    /// The event was sent on a stream, so the client has it for as long as that is open.
    pub(super) is_on_stream: bool,
}

impl State {
    pub(super) fn member(self) -> Option<MemberId> {
        match self {
            Self::Queued(member) | Self::Leased(Lease { member, .. }) => Some(member),
            Self::Waiting | Self::Blocked | Self::Delayed { .. } | Self::DeadLettering(_) => None,
        }
    }

    pub(super) fn lease(self) -> Option<Lease> {
        if let Self::Leased(lease) = self { Some(lease) } else { None }
    }

    pub(super) fn consumer(self) -> Option<Consumer> {
        self.lease().map(|lease| lease.consumer)
    }

    /// Whether the event is in the index of no member and no key.
    pub(super) fn is_unassigned(self) -> bool {
        matches!(self, Self::Waiting | Self::DeadLettering(_))
    }
}

/// Why an event is dead-lettered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadLetterReason {
    Exhausted,
    Rejected,
}

/// The client that last had an event, and the number of that delivery. It is lost in a restart.
pub(crate) type Recipient = Option<(Name, Sequence)>;

/// An unsettled event. The window lends its entries out only to be read.
#[derive(Default)]
pub(super) struct Entry {
    pub(super) state: State,
    pub(super) attempts: u32,
    /// How many attempts do not count, because they were cut short while it waited behind others.
    pub(super) uncounted: u32,
    pub(super) epoch: Epoch,
    /// The dead letter that stands in for the event, if this is a replay.
    pub(super) dead_letter: Option<Offset>,
    /// Absent after a restart, and after retention has moved it.
    pub(super) event: Option<StoredEvent>,
    /// Events with the same key go to one member at a time, in order.
    pub(super) key: Option<u64>,
    pub(super) expiry_ms: Option<u64>,
    /// Present only in a cluster.
    pub(super) backend_offset: Option<BackendOffset>,
    /// What the event adds to the backlog. After a restart this is an estimate, until it is loaded.
    pub(super) bytes: u32,
    pub(super) recipient: Recipient,
    /// The isolation of the running attempt, or else of the next.
    pub(super) isolation: Isolation,
}

impl Entry {
    pub(super) fn new(attempts: u32, epoch: Epoch, dead_letter: Option<Offset>) -> Self {
        Self { attempts, epoch, dead_letter, ..Self::default() }
    }

    /// Whether the client's leases must be told when this attempt ends.
    fn is_tracked(&self, lease: Lease) -> bool {
        lease.is_extended || self.isolation == Isolation::Alone
    }

    pub(super) fn last_client(&self) -> Option<&Name> {
        self.recipient.as_ref().map(|(client, _)| client)
    }
}

/// About what an event takes in the indexes.
const INDEX_BYTES: usize = 80;

pub(super) struct Window {
    entries: OffsetMap<Entry>,
    bytes: u64,
    members: Members,
    waiting: OffsetSet,
    dead_lettering: OffsetSet,
    timers: OffsetTimers,
    keys: Keys,
    /// The attempts that have ended, of those that were extended or were a suspect's.
    ended: Vec<(Name, Sequence)>,
    /// Present while the window is stored by its changes.
    pub(super) unsaved: Option<Box<Unsaved>>,
}

impl Window {
    pub(super) fn new(limits: &Limits) -> Self {
        let (entries, bytes, waiting, dead_lettering, timers, ended) = Default::default();
        let (members, keys) = (Members::new(limits.inflight_max), Keys::new(limits.ordered));
        Self {
            entries,
            bytes,
            members,
            waiting,
            dead_lettering,
            timers,
            keys,
            ended,
            unsaved: None,
        }
    }

    pub(super) fn set_limits(&mut self, limits: &Limits) {
        self.members.set_load_max(limits.inflight_max);
        self.keys.set_ordered(limits.ordered);
    }

    pub(super) fn members(&self) -> &Members {
        &self.members
    }

    pub(super) fn members_mut(&mut self) -> &mut Members {
        &mut self.members
    }

    pub(super) fn keys(&self) -> &Keys {
        &self.keys
    }

    pub(super) fn take_ended(&mut self) -> Vec<(Name, Sequence)> {
        std::mem::take(&mut self.ended)
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// About how much memory the events take, with their indexes.
    pub(super) fn memory_bytes(&self) -> usize {
        self.entries.memory_bytes() + self.len() * INDEX_BYTES
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn get(&self, offset: Offset) -> Option<&Entry> {
        self.entries.get(offset)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (Offset, &Entry)> {
        self.entries_from(Offset(0))
    }

    pub(super) fn entries_from(&self, first: Offset) -> impl Iterator<Item = (Offset, &Entry)> {
        self.entries.iter_from(first)
    }

    /// The entry that a delivery id names, if that has had an attempt.
    pub(super) fn delivered(&self, id: DeliveryId) -> Option<&Entry> {
        let entry = self.get(id.offset)?;
        let is_same = (entry.epoch, entry.dead_letter) == (id.epoch, id.dead_letter);
        (is_same && entry.attempts > 0).then_some(entry)
    }

    /// Whether one of the oldest events comes before this one and is leased. One that waits for an
    /// attempt counts only just after a timeout, since it may be waiting for this one's room.
    pub(super) fn has_earlier(&self, offset: Offset, is_after_timeout: bool) -> bool {
        let mut oldest = self.entries().take(16).take_while(|(other, _)| *other < offset);
        oldest.any(|(_, entry)| match entry.state {
            State::Leased(_) => true,
            State::Waiting | State::Queued(_) => is_after_timeout,
            _ => false,
        })
    }

    pub(super) fn last(&self) -> Option<Offset> {
        self.entries.last()
    }

    /// Whether an attempt goes uncounted if an unsubscribe or a restart cuts it short: the event is
    /// behind an earlier one at its member, which may never have started it. With a limit of one
    /// attempt no event may be sent twice, so every attempt counts.
    pub(super) fn is_unstarted(&self, offset: Offset, entry: &Entry, limits: &Limits) -> bool {
        limits.attempts_max > 1
            && entry.state.lease().is_some_and(|it| {
                !it.is_extended && self.members[it.member].leased().first() != Some(offset)
            })
    }

    /// Notes that an event would now be stored differently.
    pub(super) fn mark_unsaved(&mut self, offset: Offset) {
        self.unsaved.iter_mut().for_each(|unsaved| unsaved.add(offset));
    }

    pub(super) fn first_waiting(&self) -> Option<(Offset, &Entry)> {
        self.waiting.first().map(|offset| (offset, &self.entries[offset]))
    }

    pub(super) fn dead_lettering(&self) -> impl Iterator<Item = (Offset, &Entry)> {
        let next = |offset: &Offset| self.dead_lettering.first_from(*offset + 1);
        iter::successors(self.dead_lettering.first(), next)
            .map(|offset| (offset, &self.entries[offset]))
    }

    pub(super) fn timers(&self) -> &OffsetTimers {
        &self.timers
    }

    /// Adds a waiting entry.
    pub(super) fn insert(&mut self, offset: Offset, entry: Entry) {
        self.bytes += u64::from(entry.bytes);
        self.entries.insert(offset, entry);
        self.mark_unsaved(offset);
        self.waiting.insert(offset);
    }

    /// Removes a waiting entry.
    pub(super) fn remove(&mut self, offset: Offset) -> Entry {
        assert!(self.waiting.remove(offset), "an entry is unlinked before it is removed");
        let entry = self.entries.remove(offset).expect("a waiting entry is in the window");
        self.bytes -= u64::from(entry.bytes);
        self.mark_unsaved(offset);
        self.unblock(entry.key);
        entry
    }

    /// Gives an unassigned entry its event.
    pub(super) fn load(
        &mut self,
        offset: Offset,
        event: StoredEvent,
        key: Option<u64>,
        expiry_ms: Option<u64>,
    ) {
        let entry = self.entries.get_mut(offset).expect("only an unsettled event is loaded");
        assert!(entry.state.is_unassigned(), "a key must not change while it is indexed");
        let bytes = if entry.dead_letter.is_some() { 0 } else { event.json_len() as u32 };
        self.bytes = self.bytes - u64::from(entry.bytes) + u64::from(bytes);
        (entry.bytes, entry.epoch, entry.key, entry.expiry_ms) =
            (bytes, event.epoch(), key, expiry_ms);
        entry.event = Some(event);
        self.mark_unsaved(offset);
    }

    pub(super) fn unload(&mut self, offset: Offset) {
        self.entry_mut(offset).event = None;
    }

    fn entry_mut(&mut self, offset: Offset) -> &mut Entry {
        self.mark_unsaved(offset);
        self.entries.get_mut(offset).expect("only an unsettled event has attempts")
    }

    /// Returns the attempt's number.
    pub(super) fn count_attempt(&mut self, offset: Offset, recipient: (Name, Sequence)) -> u32 {
        let entry = self.entry_mut(offset);
        entry.attempts = entry.attempts.saturating_add(1);
        entry.recipient = Some(recipient);
        entry.attempts
    }

    /// Sets the isolation for the next attempt of an entry that is not leased.
    pub(super) fn isolate(&mut self, offset: Offset, isolation: Isolation) {
        self.entry_mut(offset).isolation = isolation;
    }

    pub(super) fn discount_attempt(&mut self, offset: Offset) {
        self.entry_mut(offset).uncounted += 1;
    }

    pub(super) fn refund_attempt(&mut self, offset: Offset) {
        self.entry_mut(offset).attempts -= 1;
    }

    /// Returns the previous state.
    pub(super) fn set_state(&mut self, offset: Offset, state: State) -> State {
        let entry = self.entries.get_mut(offset).expect("only an unsettled event has a state");
        let (old, key) = (std::mem::replace(&mut entry.state, state), entry.key);
        if old == state {
            return old;
        }
        if let (Some(lease), None) = (old.lease(), state.lease())
            && entry.is_tracked(lease)
        {
            self.ended.extend(entry.recipient.clone());
        }
        self.index(offset, key, old, false);
        self.index(offset, key, state, true);
        if old.member() != state.member() {
            for member in old.member().into_iter().chain(state.member()) {
                self.members.update_room(member);
            }
        }
        if old != State::Blocked && state.is_unassigned() {
            self.unblock(key);
        }
        old
    }

    fn unblock(&mut self, key: Option<u64>) {
        let Some(key) = key else { return };
        for offset in self.keys.unblocked(key) {
            // Later events of the key may still be queued at its member, and must not go first.
            let holder = self.keys.member_of(key).filter(|_| self.entries[offset].event.is_some());
            self.set_state(offset, holder.map_or(State::Waiting, State::Queued));
        }
    }

    /// Adds an entry in `state` to the indexes, or takes it out of them.
    fn index(&mut self, offset: Offset, key: Option<u64>, state: State, add: bool) {
        fn update(set: &mut OffsetSet, offset: Offset, add: bool) {
            let changed = if add { set.insert(offset) } else { set.remove(offset) };
            assert!(changed, "an index disagrees with an entry's state");
        }

        let mut update_timer = |at| {
            let changed =
                if add { self.timers.insert(at, offset) } else { self.timers.remove(at, offset) };
            assert!(changed, "a timer disagrees with an entry's state");
        };
        let key_use = match state {
            State::Waiting => return update(&mut self.waiting, offset, add),
            State::DeadLettering(_) => return update(&mut self.dead_lettering, offset, add),
            State::Blocked => KeyUse::Blocked(offset),
            State::Delayed { until } => {
                update_timer(until);
                KeyUse::Delayed
            }
            State::Queued(member) => {
                update(self.members.queued_mut(member), offset, add);
                if add {
                    self.members.wake(member);
                }
                KeyUse::Held(member)
            }
            State::Leased(Lease { member, until, .. }) => {
                update_timer(until);
                update(self.members.leased_mut(member), offset, add);
                if let Some(unsaved) = &mut self.unsaved {
                    unsaved.add(offset);
                    // Whether the next event counts as started depends on this one.
                    let leased = self.members[member].leased();
                    if leased.first().is_some_and(|first| first >= offset) {
                        leased
                            .first_from(offset + 1)
                            .into_iter()
                            .for_each(|next| unsaved.add(next));
                    }
                }
                // The member now has room to fetch what is queued for it.
                if !add {
                    self.members.wake(member);
                }
                KeyUse::Held(member)
            }
        };
        match key {
            Some(key) if add => self.keys.add(key, key_use),
            Some(key) => self.keys.remove(key, key_use),
            None => {}
        }
    }

    /// The member's first queued event, if it has room for that. Events whose key has been delayed since
    /// they were queued are blocked on the way.
    pub(super) fn fetchable(&mut self, member: MemberId, inflight_max: usize) -> Option<Offset> {
        loop {
            let member =
                Some(&self.members[member]).filter(|it| it.leased().len() < inflight_max)?;
            let offset = member.queued().first()?;
            if !self.entries[offset].key.is_some_and(|key| self.keys.is_delayed(key)) {
                return Some(offset);
            }
            self.set_state(offset, State::Blocked);
        }
    }
}
