//! Events on their way from the backend into the logs, and the readers that wait for them.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use millrace_core::{Deferred, Millis, Mirrored, Name, Origin, Request, TailFrom, Ticket, Topics};

use super::{Link, NO_TICKET};
use crate::{Fetched, TailId};

/// The longest that a new reader waits for the log to catch up. It then starts from what is there.
const CATCH_UP_MS_MAX: u64 = 10_000;

/// How often the backend is asked for new topics, if a pattern follows them.
const LIST_INTERVAL_MS: u64 = 2000;

#[derive(Default)]
pub(super) struct Tails {
    tails: BTreeMap<TailId, Tail>,
    by_stream: HashMap<Name, TailId>,
    last_id: u64,
    /// The shared tails that have not yet had all that the backend is known to hold.
    behind: BTreeSet<TailId>,
    /// In the order they came. A later one for the same topics never waits for less.
    waiters: VecDeque<Waiter>,
    list_at: Option<Millis>,
    is_draining: bool,
}

struct Tail {
    stream: Name,
    is_caught_up: bool,
    /// By partition, the last write that was confirmed and has not come back.
    expected: BTreeMap<u32, u64>,
    /// By partition, the first offset that has not come.
    next: BTreeMap<u32, u64>,
    lag: u64,
}

struct Waiter {
    deadline: Millis,
    /// Each tail, with the writes that it must bring.
    needs: Vec<(TailId, BTreeMap<u32, u64>)>,
    deferred: Deferred,
}

impl Tail {
    fn has_brought(&self, writes: &BTreeMap<u32, u64>) -> bool {
        self.is_caught_up
            && writes.iter().all(|(partition, offset)| self.next.get(partition) > Some(offset))
    }
}

impl Tails {
    pub(super) fn start(&mut self, stream: Name, from: TailFrom, link: &mut Link) {
        self.end(&stream, link);
        self.last_id += 1;
        let (id, is_shared) = (TailId(self.last_id), !stream.is_private());
        link.backend.tail(id, &stream.to_shared(), from, is_shared);
        self.behind.extend(is_shared.then_some(id));
        self.by_stream.insert(stream.clone(), id);
        let (expected, next) = Default::default();
        self.tails.insert(id, Tail { stream, is_caught_up: false, expected, next, lag: 0 });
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
        if tail.next.get(&partition) <= Some(&offset) {
            tail.expected.insert(partition, offset);
            self.behind.insert(*id);
        }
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
        if tail.is_caught_up && tail.expected.is_empty() {
            self.behind.remove(&id);
        }
        let mirrored = Mirrored { stream: tail.stream.clone(), events, next };
        link.request(Ticket(id.0 as usize), Request::Mirror(Box::new(mirrored)));
    }

    pub(super) fn on_stored(&mut self, ticket: Ticket, link: &mut Link) {
        let id = TailId(ticket.0 as u64);
        if self.tails.contains_key(&id) {
            link.backend.advance(id);
        }
    }

    pub(super) fn on_topics(&self, topics: Vec<Name>, link: &mut Link) {
        for topic in topics.into_iter().filter(|topic| !self.by_stream.contains_key(topic)) {
            if link.tuning.followed.iter().any(|followed| followed.covers(&topic)) {
                link.request(NO_TICKET, Request::Follow(topic));
            }
        }
    }

    pub(super) fn defer(&mut self, topics: &Topics, deferred: Deferred, now: Millis) {
        let ids: Vec<_> = match topics.single() {
            Some(topic) => self
                .by_stream
                .get(topic)
                .filter(|id| self.behind.contains(id))
                .into_iter()
                .collect(),
            None => self.behind.iter().filter(|id| topics.covers(&self.tails[id].stream)).collect(),
        };
        let needs = ids.into_iter().map(|id| (*id, self.tails[id].expected.clone())).collect();
        self.waiters.push_back(Waiter { deadline: now.after(CATCH_UP_MS_MAX), needs, deferred });
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Lets go the readers that have waited enough. Returns when there is more to do.
    pub(super) fn turn(&mut self, link: &mut Link) -> Millis {
        for _ in 0..self.waiters.len() {
            let mut waiter = self.waiters.pop_front().expect("they were just counted");
            waiter.needs.retain(|(id, writes)| {
                self.tails.get(id).is_some_and(|tail| !tail.has_brought(writes))
            });
            let is_in_vain =
                waiter.deadline <= link.now || link.fault.is_some() || self.is_draining;
            match waiter.needs.is_empty() || is_in_vain {
                true => link.core.resume(waiter.deferred),
                false => self.waiters.push_back(waiter),
            }
        }
        if self.list_at.is_none() {
            let named = link.tuning.followed.iter().filter_map(Topics::single).cloned().collect();
            self.on_topics(named, link);
        }
        if self.list_at.is_none_or(|at| at <= link.now) {
            let has_pattern = link.tuning.followed.iter().any(|topics| topics.single().is_none());
            has_pattern.then(|| link.backend.list_topics());
            self.list_at =
                Some(link.now.after(if has_pattern { LIST_INTERVAL_MS } else { u64::MAX }));
        }
        let deadlines = self.waiters.front().map(|waiter| waiter.deadline).into_iter();
        deadlines.chain(self.list_at).min().unwrap_or(Millis(u64::MAX))
    }
}
