//! A reader's way through one log: what it has had, and so what it is owed.

use std::collections::BTreeMap;

use millrace_core::InitialState;
use millrace_wal::Position;

use super::View;
use crate::oracle::journal::{Effect, Fact, snapshot_of};

pub(super) const END: Position = Position(u64::MAX);

pub(super) struct Track {
    pub(super) log: usize,
    pub(super) initial: InitialState,
    /// The log's last event when the feed last opened or began anew, and when that was.
    pub(super) asked_at: (Position, u64),
    /// Where the preface ended. Only what follows it can tell.
    start: Option<Position>,
    /// Everything up to here is accounted for.
    through: Position,
    /// The events that the reader holds, in order.
    pub(super) received: Vec<Position>,
}

impl Track {
    pub(super) fn new(log: usize, initial: InitialState) -> Self {
        let (asked_at, start, through, received) = Default::default();
        Self { log, initial, asked_at, start, through, received }
    }

    /// Goes back to a cursor's place.
    pub(super) fn resume(&mut self, place: Position) {
        self.received.retain(|end| *end <= place);
        self.start = Some(self.start.map_or(place, |start| start.min(place)));
        self.through = place;
    }

    /// The broker has the reader at this place, or beyond.
    pub(super) fn place(&self) -> Position {
        self.start.map_or(self.asked_at.0, |_| self.through)
    }

    pub(super) fn on_preface_event(&mut self, fact: &Fact) {
        assert!(self.start.is_none(), "a feed gets {fact} as a preface, after the preface");
        self.receive(fact);
    }

    /// Returns how many events it has been spared.
    pub(super) fn on_event(&mut self, fact: &Fact, view: View<'_>) -> u64 {
        assert!(fact.end > self.through, "a feed gets {fact} again, or out of order");
        let spared = self.advance(Position(fact.end.0 - 1), view);
        self.receive(fact);
        spared
    }

    fn receive(&mut self, fact: &Fact) {
        assert!(fact.end > self.through, "a preface has {fact} again, or out of order");
        self.through = fact.end;
        self.received.push(fact.end);
    }

    /// The broker says that the reader has had all up to `place`. Returns how many events it has
    /// been spared, which is right only if it conflates and has later ones coming.
    pub(super) fn advance(&mut self, place: Position, view: View<'_>) -> u64 {
        let last = self.received.last().copied().unwrap_or_default();
        assert!(place >= last, "a feed's cursor, at {place}, is behind its event at {last}");
        if self.start.is_none() {
            self.through = self.end_of_preface(place, view);
            self.start = Some(self.through);
        }
        let passed = view.journal.between(self.through, place).iter();
        self.through = self.through.max(place);
        let spared = passed.filter(|fact| view.wants(fact)).inspect(|fact| {
            assert!(view.wish.conflates() && view.journal.is_outdated(fact), "a feed skips {fact}");
        });
        spared.count() as u64
    }

    /// Finds a place, from the head when the feed was asked for up to `latest`, of which the
    /// preface is a true picture.
    fn end_of_preface(&self, latest: Position, view: View<'_>) -> Position {
        let earliest = self.asked_at.0.max(self.through);
        assert!(earliest <= latest, "a feed starts at {latest}, before the head at {earliest}");
        let Err(mut flaw) = view.check_preface(self, latest) else { return latest };
        let facts = view.journal.between(earliest, latest).iter().rev();
        for fact in facts.filter(|fact| view.covers(&fact.key)) {
            let end = Position(fact.end.0 - 1);
            match view.check_preface(self, end) {
                Ok(()) => return end,
                Err(earlier) => flaw = earlier,
            }
        }
        panic!("a preface fits no place from {earliest} to {latest}: it {flaw}")
    }

    /// A snapshot that the reader holds, though it had expired by `place`.
    pub(super) fn expired<'a>(&self, place: Position, view: View<'a>) -> Option<&'a Fact> {
        let View { journal, wish, .. } = view;
        let is_told = wish.state.hears_expiry && self.initial == InitialState::SNAPSHOT;
        let mut held = self.received.iter().filter(|_| is_told).map(|end| journal.at(*end));
        held.find(|fact| {
            journal.has_expired(fact, place)
                && snapshot_of(journal.story(&fact.key)).is_some_and(|it| it.end == fact.end)
        })
    }

    /// An event that the reader has yet to get.
    pub(super) fn owed<'a>(&self, view: View<'a>) -> Option<&'a Fact> {
        let is_due = |fact: &Fact| !(view.wish.conflates() && view.journal.is_outdated(fact));
        view.journal.between(self.through, END).iter().find(|it| view.wants(it) && is_due(it))
    }

    /// Checks what the reader has made of all its events, over however many connections and
    /// restarts, against the log up to `place`. Returns how many subjects it could compare.
    pub(super) fn check_state(&self, place: Position, view: View<'_>) -> u64 {
        let (View { journal, wish, .. }, mut compared) = (view, 0);
        let start = self.start.expect("a feed that is live has started");
        let held = self.received.iter().map(|end| journal.at(*end));
        let held = held.filter(|fact| wish.conflates() || fact.effect != Effect::Keep);
        let held: BTreeMap<_, _> = held.map(|fact| (&fact.key, fact)).collect();
        for key in journal.keys().filter(|key| view.covers(key)) {
            let (mut story, held) = (journal.story(key), held.get(key).copied());
            let (held, due) = if wish.conflates() {
                let is_due = |it: &&Fact| start < it.end && it.end <= place && view.wants(it);
                let Some(newest) = story.next().filter(is_due) else { continue };
                (held, Some(newest))
            } else if self.initial == InitialState::SNAPSHOT && !wish.interest.sieve.is_some() {
                let held = snapshot_of(held.into_iter());
                let is_due = |it: &&Fact| held.is_some() || it.end > start || view.keeps(it, self);
                (held, snapshot_of(story.filter(|fact| fact.end <= place)).filter(is_due))
            } else {
                continue;
            };
            let name = |fact: Option<&Fact>| fact.map_or("nothing".into(), Fact::to_string);
            let is_right = held.map(|fact| fact.end) == due.map(|fact| fact.end);
            assert!(is_right, "a reader ends on {}, and not on {}", name(held), name(due));
            compared += 1;
        }
        compared
    }
}
