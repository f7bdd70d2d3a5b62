//! Events on their way from the backend into the logs, and the readers that wait for them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use millrace_core::{
    BackendOffset, Coverage, Deferred, Millis, MirrorStep, Name, Request, RequestId, TailFrom,
    Topics,
};

use super::lateness::Lateness;
use super::mirror::Mirror;
use super::{Link, NO_REQUEST_ID};
use crate::{Fetched, TailId};

/// The longest that a new reader waits for the log to catch up. A feed is then told that it is stale.
const CATCH_UP_MS_MAX: u64 = 10_000;

/// How often all mirrors are checked for being late.
const REVIEW_INTERVAL_MS: u64 = 250;

/// How often the backend is asked for new topics, if a pattern follows them.
const LIST_INTERVAL_MS: u64 = 2000;

/// In a cluster, a reader's pattern is followed until the broker stops. Beyond so many, all of its
/// tenant's topics are instead.
const PATTERNS_MAX: usize = 1000;

#[derive(Default)]
pub(super) struct Tails {
    tails: HashMap<Name, Tail>,
    by_id: HashMap<TailId, Name>,
    last_id: u64,
    /// The shared tails that have not yet had all that the backend is known to hold.
    behind: BTreeSet<Name>,
    review_at: Millis,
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
    /// That of the backend's tail, which a mirror may replace.
    id: TailId,
    mirror: Mirror,
    /// Its last report is on its way into the log, which a reader could overtake.
    is_storing: bool,
    /// By partition, the last write that was confirmed and has not come back.
    expected: BTreeMap<u32, u64>,
    lag: u64,
    lateness: Lateness,
    is_cut_off: bool,
    /// As its store was last told.
    is_stale: bool,
}

struct Waiter {
    deadline: Millis,
    topics: Topics,
    /// Each tail, with the writes that it must bring. Absent until it is known which tails there are.
    needs: Option<Vec<(Name, BTreeMap<u32, u64>)>>,
    deferred: Deferred,
}

impl Tail {
    fn has_brought(&self, writes: &BTreeMap<u32, u64>) -> bool {
        let has_come =
            |(&partition, &offset)| self.mirror.has_passed(BackendOffset { partition, offset });
        self.mirror.is_caught_up()
            && !self.is_storing
            && !self.is_stale
            && writes.iter().all(has_come)
    }

    /// Tells its store if it has become stale or current, and returns whether it is stale.
    fn review(&mut self, stream: &Name, link: &mut Link) -> bool {
        let is_stale = !stream.is_private() && (self.is_cut_off || self.lateness.is_late(link.now));
        if std::mem::replace(&mut self.is_stale, is_stale) != is_stale {
            link.core.set_stale(Some(stream), is_stale);
            let count = &link.status.stats.stale_topics;
            if is_stale { count.add(1) } else { count.subtract(1) }
        }
        is_stale
    }
}

impl Tails {
    pub(super) fn start(
        &mut self,
        stream: Name,
        from: TailFrom,
        coverage: Option<Coverage>,
        link: &mut Link,
    ) {
        self.end(&stream, link);
        self.found.remove(&stream);
        self.behind.extend((!stream.is_private()).then(|| stream.clone()));
        let tail = Tail {
            id: self.open(&stream, from.clone(), link),
            mirror: Mirror::new(stream.clone(), from, coverage),
            is_storing: false,
            expected: BTreeMap::new(),
            lag: 0,
            lateness: Lateness::new(link.now),
            is_cut_off: false,
            is_stale: false,
        };
        self.tails.insert(stream, tail);
        link.status.stats.tails.add(1);
    }

    fn open(&mut self, stream: &Name, from: TailFrom, link: &mut Link) -> TailId {
        self.last_id += 1;
        let id = TailId(self.last_id);
        link.backend.tail(id, &stream.to_shared(), from, !stream.is_private());
        self.by_id.insert(id, stream.clone());
        id
    }

    /// Replaces the backend's tail if its mirror asks for that, and returns whether it did.
    fn restart(&mut self, stream: &Name, link: &mut Link) -> bool {
        let tail = self.tails.get_mut(stream).expect("the caller found it");
        let Some(from) = tail.mirror.take_restart() else { return false };
        link.backend.untail(tail.id);
        self.by_id.remove(&tail.id);
        let id = self.open(stream, from, link);
        self.tails.get_mut(stream).expect("it was just found").id = id;
        true
    }

    pub(super) fn end(&mut self, stream: &Name, link: &mut Link) {
        let Some(tail) = self.tails.remove(stream) else { return };
        self.by_id.remove(&tail.id);
        self.behind.remove(stream);
        link.backend.untail(tail.id);
        link.status.stats.tails.subtract(1);
        link.status.stats.lag.subtract(tail.lag as usize);
    }

    /// Has each mirror catch up anew after an outage, in which others may have gone on writing.
    pub(super) fn on_backend_back(&mut self, link: &mut Link) {
        for stream in Vec::from_iter(self.tails.keys().cloned()) {
            let tail = self.tails.get_mut(&stream).expect("it was just listed");
            if tail.mirror.doubt() {
                tail.lateness.set_late();
                tail.review(&stream, link);
                if !tail.is_storing {
                    self.restart(&stream, link);
                }
                self.behind.insert(stream);
            }
        }
    }

    /// Notes that the backend has confirmed a write, which the topic's tail will bring.
    pub(super) fn expect(&mut self, topic: &Name, origin: BackendOffset) {
        let Some(tail) = self.tails.get_mut(topic) else { return };
        let has_come = tail.mirror.has_passed(origin);
        tail.expected.extend((!has_come).then_some((origin.partition, origin.offset)));
        if (!has_come || tail.is_storing) && !self.behind.contains(topic) {
            self.behind.insert(topic.clone());
        }
    }

    pub(super) fn on_fetched(&mut self, id: TailId, fetched: Fetched, link: &mut Link) {
        let Some(stream) = self.by_id.get(&id).filter(|_| !self.is_draining) else { return };
        let tail = self.tails.get_mut(stream).expect("a listed tail exists");
        let Fetched { lag, unreadable, gone, is_cut_off, .. } = fetched;
        if unreadable + gone > 0 {
            tracing::warn!(topic = ?stream, unreadable, gone, "passing over records of the backend");
        }
        tail.lateness.on_fetched(fetched.events.len() as u64 + unreadable, link.now);
        let mirrored = tail.mirror.take_in(fetched, link.unix_ms, link.tuning.is_in_cluster);
        let stats = &link.status.stats;
        stats.fetched.add(mirrored.events.len());
        stats.unreadable.add(unreadable as usize);
        stats.gone.add(gone as usize);
        stats.lag.add(lag.wrapping_sub(std::mem::replace(&mut tail.lag, lag)) as usize);

        if let MirrorStep::BeginRebuild { since_ms } = mirrored.step {
            tracing::info!(topic = ?stream, since_ms, "rebuilding the snapshots from the backend");
            tail.lateness.set_late();
        }
        // A write that the backend has lost since will never come.
        let is_awaited =
            |partition, offset| !tail.mirror.has_passed(BackendOffset { partition, offset });
        tail.expected.retain(|partition, offset| gone == 0 && is_awaited(*partition, *offset));
        (tail.is_storing, tail.is_cut_off) = (true, is_cut_off);
        // It is current again only when these events are in the log.
        if !tail.is_stale && tail.review(stream, link) {
            self.behind.insert(stream.clone());
        }
        link.request(RequestId(id.0 as usize), Request::Mirror(Box::new(mirrored)));
    }

    pub(super) fn on_stored(&mut self, request_id: RequestId, link: &mut Link) {
        let id = TailId(request_id.0 as u64);
        let Some(stream) = self.by_id.get(&id).cloned() else { return };
        let tail = self.tails.get_mut(&stream).expect("a listed tail exists");
        tail.is_storing = false;
        if tail.mirror.is_caught_up() {
            tail.lateness.on_stored(tail.lag, link.now);
        }
        if !tail.review(&stream, link) && tail.mirror.is_caught_up() && tail.expected.is_empty() {
            self.behind.remove(&stream);
        }
        if !self.restart(&stream, link) {
            link.backend.advance(id);
        }
    }

    pub(super) fn follow(&mut self, topics: Topics, link: &mut Link) {
        match topics.single() {
            Some(topic) => link.request(NO_REQUEST_ID, Request::Follow(topic.clone())),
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
        self.found =
            selected.filter(|it| !it.is_dead_letters() && !self.tails.contains_key(it)).collect();
        self.found
            .iter()
            .for_each(|topic| link.request(NO_REQUEST_ID, Request::Follow(topic.clone())));
        self.patterns.values_mut().for_each(|is_listed| *is_listed = true);
    }

    pub(super) fn defer(&mut self, topics: Topics, deferred: Deferred, link: &mut Link) {
        if link.tuning.is_in_cluster && topics.single().is_none() {
            self.follow(topics.clone(), link);
        }
        let (deadline, needs) = (link.now.after(CATCH_UP_MS_MAX), self.needs_of(&topics));
        self.waiters.push_back(Waiter { deadline, topics, needs, deferred });
    }

    fn needs_of(&self, topics: &Topics) -> Option<Vec<(Name, BTreeMap<u32, u64>)>> {
        let streams: Vec<_> = match topics.single() {
            Some(topic) => self.behind.get(topic).into_iter().collect(),
            None if self.patterns.get(topics) == Some(&false)
                || self.found.iter().any(|it| topics.covers(it)) =>
            {
                return None;
            }
            None => self.behind.iter().filter(|stream| topics.covers(stream)).collect(),
        };
        Some(streams.into_iter().map(|it| (it.clone(), self.tails[it].expected.clone())).collect())
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Lets go the readers that have waited enough. Returns when there is more to do.
    pub(super) fn turn(&mut self, link: &mut Link) -> Millis {
        if self.review_at <= link.now {
            self.review_at = link.now.after(REVIEW_INTERVAL_MS);
            for (stream, tail) in &mut self.tails {
                if !tail.is_stale && tail.review(stream, link) {
                    self.behind.insert(stream.clone());
                }
            }
        }
        let mut held_up = HashSet::new();
        for _ in 0..self.waiters.len() {
            let mut waiter = self.waiters.pop_front().expect("they were just counted");
            waiter.needs = waiter.needs.or_else(|| self.needs_of(&waiter.topics));
            if let Some(needs) = &mut waiter.needs {
                needs.retain(|(stream, writes)| {
                    self.tails.get(stream).is_some_and(|tail| !tail.has_brought(writes))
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
        let review_at = (!self.tails.is_empty()).then_some(self.review_at);
        deadlines.chain(self.list_at).chain(review_at).min().unwrap_or(Millis(u64::MAX))
    }
}
