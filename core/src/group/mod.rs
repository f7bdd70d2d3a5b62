//! Progress of one group through one topic. A broadcast subscription is a group of one.
//!
//! Everything below `next` is settled, except what is in the window. From `next` on, the backlog is
//! only in the log and costs no memory. The group reads nothing itself: it says what it
//! [`wants`](Group::wants), and is handed the events.

mod assign;
mod attempts;
mod course;
mod keys;
mod limits;
mod members;
mod progress;
mod window;

use std::collections::BTreeSet;

use millrace_wal::{Offset, Position, StoredEvent, record};

pub(crate) use self::assign::READ_EVENTS_MAX;
pub(crate) use self::attempts::{Batch, Recipient};
pub(crate) use self::course::Course;
pub(crate) use self::limits::{Limits, options_of};
use self::members::Members;
pub(crate) use self::members::{Member, MemberId};
pub(crate) use self::window::{Entry, Reason};
use self::window::{State, Window};
use crate::access::View;
use crate::cluster::InstanceId;
use crate::event::subject_of;
pub(crate) use crate::ids::GroupId;
use crate::{Config, Filter, LogId, Mode, Name, Now, Stats};

/// The most events that one group has taken up and not settled.
const WINDOW_MAX: usize = 200_000;

/// How far a topic has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    /// Its newest event.
    pub(crate) head: Offset,
    /// Its newest event that subscribers may see: one that is synced, unless nothing waits for syncs.
    pub(crate) deliverable: Offset,
    /// The JSON bytes up to `head`.
    pub(crate) bytes: u64,
}

/// What a group needs from the log.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Want {
    /// So many new events.
    Next { from: Offset, count: usize, hint: Position },
    /// The event of a window entry that lost it to a restart or to retention, and those after it.
    Again { offset: Offset, letter: Option<Offset> },
}

pub(crate) struct Group {
    instance_id: Option<InstanceId>,
    log: LogId,
    pub(crate) topic: Name,
    pub(crate) definition: record::Group,
    pub(crate) limits: Limits,
    filter: Option<Filter>,
    /// The window has yet to be checked against a new filter.
    is_refiltered: bool,
    /// Absent if its members may see all of the topic.
    view: Option<View>,
    next: Offset,
    /// The JSON bytes of the topic below `next`.
    taken_bytes: u64,
    /// Where in the log the last event taken lies.
    hint: Position,
    window: Window,
    /// In a cluster, once it is known where in the backend the group began.
    course: Option<Box<Course>>,
    /// Members whose queue is to be dealt out again.
    to_release: BTreeSet<MemberId>,
    /// Whether `progress` would differ from when it was last taken.
    pub(crate) changed: bool,
}

impl Group {
    pub(crate) fn new(log: LogId, topic: Name, definition: record::Group, config: &Config) -> Self {
        let limits = Limits::new(&options_of(&definition), &topic, config);
        Self {
            instance_id: config.instance_id,
            log,
            limits,
            topic,
            definition,
            filter: None,
            is_refiltered: false,
            view: None,
            next: Offset(1),
            taken_bytes: 0,
            hint: Position::default(),
            window: Window::new(Members::new(limits.inflight_max), limits.ordered),
            course: None,
            to_release: BTreeSet::new(),
            changed: false,
        }
    }

    pub(crate) fn id(&self) -> GroupId {
        GroupId(self.definition.id)
    }

    pub(crate) fn is_pool(&self) -> bool {
        self.definition.mode == Mode::LoadBalance as u8
    }

    /// Takes on new options. Whatever is not with a client is judged by them afresh.
    pub(crate) fn redefine(&mut self, definition: record::Group, config: &Config) {
        self.limits = Limits::new(&options_of(&definition), &self.topic, config);
        self.definition = definition;
        self.window.members.set_load_max(self.limits.inflight_max);
        self.window.keys.is_ordered = self.limits.ordered;
        self.take_back(|state| matches!(state, State::Waiting | State::Blocked | State::Queued(_)));
        // The options decide what an event's key is.
        let waiting = self.window.entries().filter(|(_, entry)| entry.state == State::Waiting);
        let loaded = waiting.filter_map(|(offset, entry)| Some((offset, entry.event.clone()?)));
        for (offset, event) in loaded.collect::<Vec<_>>() {
            self.load(offset, event);
        }
    }

    pub(crate) fn filter(&self) -> Option<&Filter> {
        self.filter.as_ref()
    }

    /// Takes on a new filter, also for what is at hand and was never delivered. Returns the old one.
    pub(crate) fn refilter(&mut self, filter: Option<Filter>) -> Option<Filter> {
        let old = std::mem::replace(&mut self.filter, filter);
        self.is_refiltered = true;
        old
    }

    /// Drops the events that a new filter does not want. It comes before anything is dealt out or fetched.
    fn apply_new_filter(&mut self, stats: &Stats) {
        if !std::mem::take(&mut self.is_refiltered) {
            return;
        }
        let is_unwanted = |entry: &Entry| {
            entry.attempts == 0
                && entry.letter.is_none()
                && entry.event.as_ref().is_some_and(|event| !self.admits(event, stats))
        };
        let unwanted = self.window.entries().filter(|(_, entry)| is_unwanted(entry));
        for offset in unwanted.map(|(offset, _)| offset).collect::<Vec<_>>() {
            self.settle(offset);
        }
    }

    fn admits(&self, event: &StoredEvent, stats: &Stats) -> bool {
        self.filter.as_ref().is_none_or(|it| it.matches(|name| event.attribute(name), stats))
            && self.may_see(event)
    }

    pub(crate) fn view(&self) -> Option<&View> {
        self.view.as_ref()
    }

    pub(crate) fn set_view(&mut self, view: Option<View>) {
        self.view = view;
    }

    /// Whether it may pass over events.
    pub(crate) fn is_selective(&self) -> bool {
        self.filter.is_some()
            || self.view.is_some()
            || self.course.as_ref().is_some_and(|it| it.is_inheriting())
    }

    fn may_see(&self, event: &StoredEvent) -> bool {
        self.view.as_ref().is_none_or(|view| view.shows(self.topic.as_str(), subject_of(event)))
    }

    /// Whether it has settled every event that the topic has.
    pub(crate) fn is_done_with(&self, topic: Extent) -> bool {
        self.next > topic.head && self.window.len() == 0
    }

    /// Passes over all events that the topic has, none of which it wants.
    pub(crate) fn skip_to_head(&mut self, topic: Extent) {
        self.advance_to(topic.head.next());
        self.taken_bytes = topic.bytes;
    }

    /// All up to this offset is settled.
    pub(crate) fn floor(&self) -> Offset {
        self.window.entries().next().map_or(self.next, |(offset, _)| offset).previous()
    }

    pub(crate) fn next(&self) -> Offset {
        self.next
    }

    pub(crate) fn pending(&self) -> usize {
        self.window.len()
    }

    /// How many events it has yet to settle, taken up or not.
    pub(crate) fn unsettled(&self, topic: Extent) -> u64 {
        self.window.len() as u64 + topic.head.next().0.saturating_sub(self.next.0)
    }

    pub(crate) fn backlog_bytes(&self, topic: Extent) -> u64 {
        topic.bytes.saturating_sub(self.taken_bytes) + self.window.bytes()
    }

    pub(crate) fn members(&self) -> impl ExactSizeIterator<Item = (MemberId, &Member)> {
        self.window.members.iter()
    }

    pub(crate) fn member(&self, id: MemberId) -> &Member {
        &self.window.members[id]
    }

    /// The members that share the events, longest live first.
    pub(crate) fn live_clients(&self) -> impl Iterator<Item = &Name> {
        self.window.members.live().map(|member| &self.member(member).client)
    }

    pub(crate) fn join(&mut self, client: Name, subscription: [u8; 16]) -> MemberId {
        self.window.members.add(client, subscription)
    }

    /// Whatever the member had goes to the others.
    pub(crate) fn leave(&mut self, member: MemberId) {
        let Member { queue, out, .. } = self.member(member);
        let (queue, out) = (queue.clone(), out.clone());
        queue.into_iter().for_each(|offset| self.requeue(offset));
        let unstarted = Vec::from_iter(out.iter().copied().filter(|it| self.is_unstarted(*it)));
        unstarted.into_iter().for_each(|offset| self.window.excuse_attempt(offset));
        out.into_iter().for_each(|offset| self.requeue(offset));
        self.to_release.remove(&member);
        self.window.members.remove(member);
    }

    /// Returns whether that changed anything.
    pub(crate) fn set_live(&mut self, member: MemberId, live: bool) -> bool {
        let has_changed = self.window.members.set_live(member, live);
        self.to_release.extend((has_changed && !live).then_some(member));
        has_changed
    }

    /// Starts its rotation further on. A pattern's topics would otherwise all begin with one member.
    pub(crate) fn stagger(&mut self, places: usize) {
        self.window.members.turn = places;
    }

    /// The members that may have something to fetch since the last call.
    pub(crate) fn take_woken(&mut self) -> Vec<MemberId> {
        self.window.members.take_woken()
    }

    /// The oldest events that await their dead letter and are at hand.
    pub(crate) fn doomed(&self) -> impl Iterator<Item = (Offset, &Entry, &StoredEvent, Reason)> {
        self.window.doomed().map_while(|(offset, entry)| match entry.state {
            State::Doomed(reason) => Some((offset, entry, entry.event.as_ref()?, reason)),
            _ => None,
        })
    }

    pub(crate) fn settle(&mut self, offset: Offset) -> Entry {
        self.changed = true;
        self.put(offset, State::Waiting);
        self.window.remove(offset)
    }

    /// Takes up a dead letter again. Returns false if the window has no place for it.
    pub(crate) fn replay(&mut self, offset: Offset, letter: StoredEvent) -> bool {
        if self.window.len() >= WINDOW_MAX || self.window.get(offset).is_some() {
            return false;
        }
        let entry = Entry::new(0, letter.epoch(), Some(letter.offset()));
        self.window.insert(offset, Entry { origin: self.origin_of(&letter), ..entry });
        self.load(offset, letter);
        self.changed = true;
        true
    }

    /// Lets go of events whose file retention has replaced. They are read again when needed.
    /// Returns whether there were any.
    pub(crate) fn release_retired(&mut self) -> bool {
        let any = self
            .window
            .entries()
            .any(|(_, entry)| entry.event.as_ref().is_some_and(StoredEvent::is_retired));
        if any {
            self.take_back(|state| matches!(state, State::Queued(_)));
            self.window.unload_retired();
        }
        any
    }

    fn is_exhausted(&self, entry: &Entry) -> bool {
        entry.attempts - entry.excused >= self.limits.attempts_max
    }

    fn take_back(&mut self, matches: impl Fn(State) -> bool) {
        let offsets = self
            .window
            .entries()
            .filter(|(_, entry)| matches(entry.state))
            .map(|(offset, _)| offset);
        for offset in offsets.collect::<Vec<_>>() {
            self.requeue(offset);
        }
    }

    /// Has an event assigned again, or dead-lettered if that was its last attempt.
    fn requeue(&mut self, offset: Offset) {
        let entry = self.window.get(offset).expect("only an unsettled event is requeued");
        let state = if self.is_exhausted(entry) {
            State::Doomed(Reason::Exhausted)
        } else {
            State::Waiting
        };
        // While it is being read again, the events queued behind it must not go first.
        if entry.event.is_none() {
            let of_key = entry.key.and_then(|key| self.window.keys.member_of(key));
            self.to_release.extend(entry.state.member().or(of_key));
        }
        self.put(offset, state);
    }

    fn put(&mut self, offset: Offset, state: State) {
        let holder = self.window.set_state(offset, state).member();
        // An absent member may have had events queued only because this one held their key.
        self.to_release.extend(holder.filter(|member| !self.window.members[*member].is_live()));
    }

    fn skip_if_expired(&mut self, offset: Offset, now: Now, stats: &Stats) -> bool {
        let expiry_ms = self.window.get(offset).and_then(|entry| match &entry.event {
            // The clock may have been set right since the entry was loaded.
            Some(event) if event.is_corrected() => crate::event::expiry_ms(event),
            _ => entry.expiry_ms,
        });
        let is_expired =
            self.limits.respect_ttl && expiry_ms.is_some_and(|expiry_ms| expiry_ms < now.unix_ms);
        if is_expired {
            self.settle(offset);
            stats.expired.add(1);
        }
        is_expired
    }
}
