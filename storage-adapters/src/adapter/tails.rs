//! Events on their way from the backend into the logs, and the readers that wait for them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use millrace_core::{Deferred, Millis, Mirrored, Name, Origin, Request, TailFrom, Ticket, Topics};

use super::{Link, NO_TICKET};
use crate::{Fetched, TailId};

/// The longest that a new reader waits for the log to catch up. It then starts from what is there.
const CATCH_UP_MS_MAX: u64 = 10_000;

/// How often the backend is asked for new topics, if a pattern follows them.
const LIST_INTERVAL_MS: u64 = 2000;

/// In a cluster, a reader's pattern is followed until the broker stops. Beyond so many, all of its
/// tenant's topics are instead.
const PATTERNS_MAX: usize = 1000;

#[derive(Default)]
pub(super) struct Tails {
    tails: BTreeMap<TailId, Tail>,
    by_stream: HashMap<Name, TailId>,
    last_id: u64,
    /// The shared tails that have not yet had all that the backend is known to hold.
    behind: BTreeSet<TailId>,
    /// In the order they came. None passes an earlier one for the same topics.
    waiters: VecDeque<Waiter>,
    /// The patterns that are followed, and whether the backend has listed its topics since.
    patterns: HashMap<Topics, bool>,
    /// The topics that a listing has found, and whose stores have yet to begin their mirrors.
    found: HashSet<Name>,
    list_at: Option<Millis>,
    is_draining: bool,
}

struct Tail {
    stream: Name,
    is_caught_up: bool,
    /// Its last report is on its way into the log, which a reader could overtake.
    is_storing: bool,
    /// By partition, the last write that was confirmed and has not come back.
    expected: BTreeMap<u32, u64>,
    /// By partition, the first offset that has not come.
    next: BTreeMap<u32, u64>,
    lag: u64,
}

struct Waiter {
    deadline: Millis,
    topics: Topics,
    /// Each tail, with the writes that it must bring. Absent until it is known which tails there are.
    needs: Option<Vec<(TailId, BTreeMap<u32, u64>)>>,
    deferred: Deferred,
}

impl Tail {
    fn has_brought(&self, writes: &BTreeMap<u32, u64>) -> bool {
        self.is_caught_up
            && !self.is_storing
            && writes.iter().all(|(partition, offset)| self.next.get(partition) > Some(offset))
    }
}

impl Tails {
    pub(super) fn start(&mut self, stream: Name, from: TailFrom, link: &mut Link) {
        self.end(&stream, link);
        self.found.remove(&stream);
        self.last_id += 1;
        let (id, is_shared) = (TailId(self.last_id), !stream.is_private());
        link.backend.tail(id, &stream.to_shared(), from, is_shared);
        self.behind.extend(is_shared.then_some(id));
        self.by_stream.insert(stream.clone(), id);
        let (expected, next) = Default::default();
        self.tails.insert(
            id,
            Tail { stream, is_caught_up: false, is_storing: false, expected, next, lag: 0 },
        );
        link.status.stats.tails.add(1);
    }

    pub(super) fn end(&mut self, stream: &Name, link: &mut Link) {
        let Some(id) = self.by_stream.remove(stream) else { return };
        let tail = self.tails.remove(&id).expect("a listed tail exists");
        self.behind.remove(&id);
        link.backend.untail(id);
        link.status.stats.tails.subtract(1);
        link.status.stats.lag.subtract(tail.lag as usize);
    }

    /// Notes that the backend has confirmed a write, which the topic's tail will bring.
    pub(super) fn expect(&mut self, topic: &Name, Origin { partition, offset }: Origin) {
        let Some(id) = self.by_stream.get(topic) else { return };
        let tail = self.tails.get_mut(id).expect("a listed tail exists");
        let has_come = tail.next.get(&partition) > Some(&offset);
        tail.expected.extend((!has_come).then_some((partition, offset)));
        self.behind.extend((!has_come || tail.is_storing).then_some(*id));
    }

    pub(super) fn on_fetched(&mut self, id: TailId, fetched: Fetched, link: &mut Link) {
        let Some(tail) = self.tails.get_mut(&id).filter(|_| !self.is_draining) else { return };
        let Fetched { events, next, is_caught_up, lag, unreadable, gone } = fetched;
        if unreadable + gone > 0 {
            tracing::warn!(topic = ?tail.stream, unreadable, gone, "passing over records of the backend");
        }
        let stats = &link.status.stats;
        stats.fetched.add(events.len());
        stats.unreadable.add(unreadable as usize);
        stats.gone.add(gone as usize);
        stats.lag.add(lag.wrapping_sub(std::mem::replace(&mut tail.lag, lag)) as usize);

        let after_events = events.iter().map(|(_, origin)| (origin.partition, origin.offset + 1));
        tail.next.extend(after_events.chain(next.iter().map(|next| (next.partition, next.offset))));
        tail.expected.retain(|partition, offset| tail.next.get(partition) <= Some(offset));
        tail.is_caught_up |= is_caught_up;
        tail.is_storing = true;
        let frontier = link.tuning.is_in_cluster.then(|| tail.next.clone().into());
        let mirrored = Mirrored { stream: tail.stream.clone(), events, next, frontier, lag };
        link.request(Ticket(id.0 as usize), Request::Mirror(Box::new(mirrored)));
    }

    pub(super) fn on_stored(&mut self, ticket: Ticket, link: &mut Link) {
        let id = TailId(ticket.0 as u64);
        let Some(tail) = self.tails.get_mut(&id) else { return };
        tail.is_storing = false;
        if tail.is_caught_up && tail.expected.is_empty() {
            self.behind.remove(&id);
        }
        link.backend.advance(id);
    }

    pub(super) fn follow(&mut self, topics: Topics, link: &mut Link) {
        match topics.single() {
            Some(topic) => link.request(NO_TICKET, Request::Follow(topic.clone())),
            None if self.patterns.contains_key(&topics) => {}
            None => {
                let topics =
                    if self.patterns.len() < PATTERNS_MAX { topics } else { topics.widened() };
                if let Entry::Vacant(new) = self.patterns.entry(topics) {
                    new.insert(false);
                    self.list_at = Some(link.now);
                }
            }
        }
    }

    pub(super) fn on_topics(&mut self, listed: Vec<Name>, link: &mut Link) {
        let selected = listed
            .iter()
            .flat_map(|name| self.patterns.keys().filter_map(|it| it.find_listed(name)));
        self.found = selected
            .filter(|it| !it.is_dead_letters() && !self.by_stream.contains_key(it))
            .collect();
        self.found.iter().for_each(|topic| link.request(NO_TICKET, Request::Follow(topic.clone())));
        self.patterns.values_mut().for_each(|is_listed| *is_listed = true);
    }

    pub(super) fn defer(&mut self, topics: Topics, deferred: Deferred, link: &mut Link) {
        if link.tuning.is_in_cluster && topics.single().is_none() {
            self.follow(topics.clone(), link);
        }
        let (deadline, needs) = (link.now.after(CATCH_UP_MS_MAX), self.needs_of(&topics));
        self.waiters.push_back(Waiter { deadline, topics, needs, deferred });
    }

    fn needs_of(&self, topics: &Topics) -> Option<Vec<(TailId, BTreeMap<u32, u64>)>> {
        let ids: Vec<_> = match topics.single() {
            Some(topic) => self
                .by_stream
                .get(topic)
                .filter(|id| self.behind.contains(id))
                .into_iter()
                .collect(),
            None if self.patterns.get(topics) == Some(&false)
                || self.found.iter().any(|it| topics.covers(it)) =>
            {
                return None;
            }
            None => self.behind.iter().filter(|id| topics.covers(&self.tails[id].stream)).collect(),
        };
        Some(ids.into_iter().map(|id| (*id, self.tails[id].expected.clone())).collect())
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Lets go the readers that have waited enough. Returns when there is more to do.
    pub(super) fn turn(&mut self, link: &mut Link) -> Millis {
        let mut held_up = HashSet::new();
        for _ in 0..self.waiters.len() {
            let mut waiter = self.waiters.pop_front().expect("they were just counted");
            waiter.needs = waiter.needs.or_else(|| self.needs_of(&waiter.topics));
            if let Some(needs) = &mut waiter.needs {
                needs.retain(|(id, writes)| {
                    self.tails.get(id).is_some_and(|tail| !tail.has_brought(writes))
                });
            }
            let is_ready = waiter.needs.as_ref().is_some_and(Vec::is_empty)
                && !held_up.contains(&waiter.topics);
            if is_ready || waiter.deadline <= link.now || link.fault.is_some() || self.is_draining {
                link.core.resume(waiter.deferred);
            } else {
                held_up.insert(waiter.topics.clone());
                self.waiters.push_back(waiter);
            }
        }
        std::mem::take(&mut link.tuning.followed).into_iter().for_each(|it| self.follow(it, link));
        if self.list_at.is_some_and(|at| at <= link.now) {
            link.backend.list_topics();
            self.list_at = Some(link.now.after(LIST_INTERVAL_MS));
        }
        let deadlines = self.waiters.front().map(|waiter| waiter.deadline).into_iter();
        deadlines.chain(self.list_at).min().unwrap_or(Millis(u64::MAX))
    }
}
