//! The unsettled events of one group, and who holds each.
//!
//! An entry's [`State`] is the truth. Every queue, timer and count here is an index of it, kept by
//! [`Window::set_state`] alone.

use std::collections::BTreeSet;

use foldhash::HashMap;
use millrace_wal::{Epoch, Offset, StoredEvent};

use super::Recipient;
use super::keys::{Keys, Use};
use super::members::{MemberId, Members};
use crate::leases::{Isolation, Sequence};
use crate::message::Consumer;
use crate::timers::Timers;
use crate::{BackendOffset, Millis, Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// For a member with room.
    Waiting,
    /// Behind an earlier event of its key. It is with no member, and so takes nobody's room.
    Blocked,
    /// Assigned, and not yet fetched.
    Queued(MemberId),
    /// With a client.
    Leased(Lease),
    /// Given back with a delay.
    Delayed { until: Millis },
    /// For its dead letter to be written.
    Doomed(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease {
    pub(super) member: MemberId,
    pub(super) consumer: Consumer,
    pub(super) until: Millis,
    /// The client has set `until`, and so is known to have started the event.
    pub(super) is_extended: bool,
    /// The client has it for as long as that stream is open.
    pub(super) is_on_stream: bool,
}

impl State {
    pub(super) fn member(self) -> Option<MemberId> {
        match self {
            Self::Queued(member) | Self::Leased(Lease { member, .. }) => Some(member),
            Self::Waiting | Self::Blocked | Self::Delayed { .. } | Self::Doomed(_) => None,
        }
    }

    pub(super) fn lease(self) -> Option<Lease> {
        if let Self::Leased(lease) = self { Some(lease) } else { None }
    }

    pub(super) fn consumer(self) -> Option<Consumer> {
        self.lease().map(|lease| lease.consumer)
    }

    /// Whether no member or key knows of the event.
    pub(super) fn is_free(self) -> bool {
        matches!(self, Self::Waiting | Self::Doomed(_))
    }
}

/// Why an event is dead-lettered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Exhausted,
    Rejected,
}

pub(crate) struct Entry {
    pub(super) state: State,
    pub(crate) attempts: u32,
    /// How many of them were cut short while it waited behind others.
    pub(super) excused: u32,
    pub(super) epoch: Epoch,
    /// The dead letter that stands in for the event, if this is a replay.
    pub(super) letter: Option<Offset>,
    /// Absent after a restart, and after retention has moved it.
    pub(super) event: Option<StoredEvent>,
    /// Events with the same key go to one member at a time, in order.
    pub(super) key: Option<u64>,
    pub(super) expiry_ms: Option<u64>,
    /// Only in a cluster.
    pub(super) origin: Option<BackendOffset>,
    /// What it adds to the backlog. After a restart that is an estimate, until it is loaded.
    pub(super) bytes: u32,
    pub(super) recipient: Recipient,
    /// That of its running attempt, or else of its next.
    pub(super) isolation: Isolation,
}

impl Entry {
    pub(super) fn new(attempts: u32, epoch: Epoch, letter: Option<Offset>) -> Self {
        let state = State::Waiting;
        Self {
            state,
            attempts,
            excused: 0,
            epoch,
            letter,
            event: None,
            key: None,
            expiry_ms: None,
            origin: None,
            bytes: 0,
            recipient: None,
            isolation: Isolation::None,
        }
    }

    pub(crate) fn last_client(&self) -> Option<&Name> {
        self.recipient.as_ref().map(|(client, _)| client)
    }
}

pub(super) struct Window {
    /// An event is looked up a dozen times on its way through, and its order is seldom asked for.
    entries: HashMap<Offset, Entry>,
    order: BTreeSet<Offset>,
    bytes: u64,
    pub(super) members: Members,
    waiting: BTreeSet<Offset>,
    doomed: BTreeSet<Offset>,
    timers: Timers<Offset>,
    pub(super) keys: Keys,
    /// Attempts that were extended or a suspect's, and have ended.
    pub(super) ended: Vec<(Name, Sequence)>,
}

impl Window {
    pub(super) fn new(members: Members, is_ordered: bool) -> Self {
        let (entries, order, bytes, waiting, doomed, timers, ended) = Default::default();
        let keys = Keys::new(is_ordered);
        Self { entries, order, bytes, members, waiting, doomed, timers, keys, ended }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn get(&self, offset: Offset) -> Option<&Entry> {
        self.entries.get(&offset)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (Offset, &Entry)> {
        self.order.iter().map(|offset| (*offset, &self.entries[offset]))
    }

    pub(super) fn first_waiting(&self) -> Option<(Offset, &Entry)> {
        self.waiting.first().map(|offset| (*offset, &self.entries[offset]))
    }

    pub(super) fn doomed(&self) -> impl Iterator<Item = (Offset, &Entry)> {
        self.doomed.iter().map(|offset| (*offset, &self.entries[offset]))
    }

    pub(super) fn timers(&self) -> &Timers<Offset> {
        &self.timers
    }

    /// Adds a waiting entry.
    pub(super) fn insert(&mut self, offset: Offset, entry: Entry) {
        self.bytes += u64::from(entry.bytes);
        self.entries.insert(offset, entry);
        self.order.insert(offset);
        self.waiting.insert(offset);
    }

    /// Removes a waiting entry.
    pub(super) fn remove(&mut self, offset: Offset) -> Entry {
        assert!(self.waiting.remove(&offset), "an entry is unlinked before it is removed");
        let entry = self.entries.remove(&offset).expect("a waiting entry is in the window");
        self.bytes -= u64::from(entry.bytes);
        self.order.remove(&offset);
        if self.entries.is_empty() {
            self.entries.shrink_to(1);
        }
        self.unblock(entry.key);
        entry
    }

    /// Gives a free entry its event.
    pub(super) fn load(
        &mut self,
        offset: Offset,
        event: StoredEvent,
        key: Option<u64>,
        expiry_ms: Option<u64>,
    ) {
        let entry = self.entries.get_mut(&offset).expect("only an unsettled event is loaded");
        assert!(entry.state.is_free(), "a key must not change while it is indexed");
        let bytes = if entry.letter.is_some() { 0 } else { event.json().len() as u32 };
        self.bytes = self.bytes - u64::from(entry.bytes) + u64::from(bytes);
        (entry.bytes, entry.epoch, entry.key, entry.expiry_ms) =
            (bytes, event.epoch(), key, expiry_ms);
        entry.event = Some(event);
    }

    pub(super) fn unload_retired(&mut self) {
        for entry in self.entries.values_mut() {
            entry.event.take_if(|event| event.is_retired());
        }
    }

    /// Returns the attempt's number.
    pub(super) fn count_attempt(&mut self, offset: Offset, recipient: (Name, Sequence)) -> u32 {
        let entry = self.entries.get_mut(&offset).expect("only an unsettled event is delivered");
        entry.attempts = entry.attempts.saturating_add(1);
        entry.recipient = Some(recipient);
        entry.attempts
    }

    /// For the next attempt of an entry that is not leased.
    pub(super) fn isolate(&mut self, offset: Offset, isolation: Isolation) {
        self.entries.get_mut(&offset).expect("only an unsettled event is isolated").isolation =
            isolation;
    }

    pub(super) fn excuse_attempt(&mut self, offset: Offset) {
        self.entries.get_mut(&offset).expect("only an unsettled event is excused").excused += 1;
    }

    pub(super) fn refund_attempt(&mut self, offset: Offset) {
        self.entries.get_mut(&offset).expect("only an unsettled event is refunded").attempts -= 1;
    }

    /// Returns the state that it had.
    pub(super) fn set_state(&mut self, offset: Offset, state: State) -> State {
        let entry = self.entries.get_mut(&offset).expect("only an unsettled event has a state");
        let (old, key) = (std::mem::replace(&mut entry.state, state), entry.key);
        if old == state {
            return old;
        }
        if let (Some(lease), None) = (old.lease(), state.lease())
            && (lease.is_extended || entry.isolation == Isolation::Alone)
        {
            self.ended.extend(entry.recipient.clone());
        }
        self.index(offset, key, old, false);
        self.index(offset, key, state, true);
        if old.member() != state.member() {
            old.member()
                .into_iter()
                .chain(state.member())
                .for_each(|id| self.members.review_room(id));
        }
        if old != State::Blocked && state.is_free() {
            self.unblock(key);
        }
        old
    }

    fn unblock(&mut self, key: Option<u64>) {
        let Some(key) = key else { return };
        for offset in self.keys.unblocked(key) {
            // Later events of the key may still be queued at its member, and must not go first.
            let holder = self.keys.member_of(key).filter(|_| self.entries[&offset].event.is_some());
            self.set_state(offset, holder.map_or(State::Waiting, State::Queued));
        }
    }

    /// Adds an entry in `state` to the indexes, or takes it out of them.
    fn index(&mut self, offset: Offset, key: Option<u64>, state: State, add: bool) {
        fn mark<T: Ord>(set: &mut BTreeSet<T>, item: T, add: bool) {
            let changed = if add { set.insert(item) } else { set.remove(&item) };
            assert!(changed, "an index disagrees with an entry's state");
        }

        let mut mark_timer = |at| {
            let changed =
                if add { self.timers.insert(at, offset) } else { self.timers.remove(at, offset) };
            assert!(changed, "a timer disagrees with an entry's state");
        };
        let to_key = match state {
            State::Waiting => return mark(&mut self.waiting, offset, add),
            State::Doomed(_) => return mark(&mut self.doomed, offset, add),
            State::Blocked => Use::Blocked(offset),
            State::Delayed { until } => {
                mark_timer(until);
                Use::Delayed
            }
            State::Queued(member) => {
                mark(&mut self.members.get_mut(member).queue, offset, add);
                // It has something new to fetch.
                add.then(|| self.members.wake(member));
                Use::Held(member)
            }
            State::Leased(Lease { member, until, .. }) => {
                mark_timer(until);
                mark(&mut self.members.get_mut(member).out, offset, add);
                // It has room to fetch what it had queued.
                (!add).then(|| self.members.wake(member));
                Use::Held(member)
            }
        };
        match key {
            Some(key) if add => self.keys.add(key, to_key),
            Some(key) => self.keys.remove(key, to_key),
            None => {}
        }
    }

    /// The member's first queued event, if it has room for that. Those whose key has been delayed since
    /// they were queued are blocked on the way.
    pub(super) fn fetchable(&mut self, member: MemberId, inflight_max: usize) -> Option<Offset> {
        loop {
            let member = Some(&self.members[member]).filter(|it| it.out.len() < inflight_max)?;
            let offset = *member.queue.first()?;
            if !self.entries[&offset].key.is_some_and(|key| self.keys.is_delayed(key)) {
                return Some(offset);
            }
            self.set_state(offset, State::Blocked);
        }
    }
}
