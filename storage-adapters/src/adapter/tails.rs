//! Events on their way from the backend into the logs, and the readers that wait for them.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use millrace_core::{
    BackendOffset, Coverage, Deferred, Millis, MirrorStep, Name, Request, RequestId, TailFrom,
    Topics,
};

use super::awaited_writes::{self, AwaitedWrites};
use super::lag_tracker::LagTracker;
use super::mirror::Mirror;
use super::patterns::Patterns;
use super::subject_times::SubjectTimes;
use super::{Context, NO_REQUEST_ID};
use crate::{Fetched, TailId};

/// The longest that a new reader waits for its mirror to catch up. After that, a feed gets a notice
/// that it is stale.
const CATCH_UP_MS_MAX: u64 = 10_000;

/// How often all mirrors are checked for staleness.
const STALENESS_CHECK_INTERVAL_MS: u64 = 250;

/// How often the topics of partial mirrors are checked for having become compacted. With more than
/// a thousand of them, the interval grows by [`POLICY_CHECK_MS_PER_TOPIC`] for each.
const POLICY_CHECK_INTERVAL_MS: u64 = 10_000;
const POLICY_CHECK_MS_PER_TOPIC: u64 = 10;

#[derive(Default)]
pub(super) struct Tails {
    tails: HashMap<Name, Tail>,
    by_id: HashMap<TailId, Name>,
    last_id: u64,
    /// The shared tails that have not yet fetched everything that the backend is known to hold.
    behind: BTreeSet<Name>,
    staleness_check_at: Millis,
    policy_check_at: Millis,
    /// In order of arrival. A waiter never overtakes an earlier one of its kind for the same topics.
    waiters: VecDeque<Waiter>,
    patterns: Patterns,
    subject_times: SubjectTimes,
    is_draining: bool,
}

struct Tail {
    /// The id of the backend's tail, which changes at a restart.
    id: TailId,
    mirror: Mirror,
    /// The last report is on its way into the log, so a reader that started now could miss it.
    is_storing: bool,
    awaited: AwaitedWrites,
    /// When the log got the last of what the backend held at the tail's start.
    caught_up_at: Option<Millis>,
    lag: u64,
    lag_tracker: LagTracker,
    is_unreachable: bool,
    /// When the store was notified that the mirror is stale. `None` while it is current.
    stale_since: Option<Millis>,
}

/// A reader's request that is deferred until its mirrors have caught up.
struct Waiter {
    deadline: Millis,
    topics: Topics,
    /// Each tail to wait for, with the writes that it must fetch first. `None` until the set of
    /// tails is known.
    pending: Option<Vec<(Name, Vec<BackendOffset>)>>,
    deferred: Deferred,
}

impl Tail {
    fn is_stale(&self) -> bool {
        self.stale_since.is_some()
    }

    fn has_stored(&self, writes: &[BackendOffset]) -> bool {
        self.mirror.is_caught_up()
            && !self.is_storing
            && !self.is_stale()
            && (self.awaited.is_empty()
                || writes.iter().all(|write| self.mirror.has_passed(*write)))
    }

    fn has_overdue_write(&self, now: Millis) -> bool {
        self.caught_up_at.is_some_and(|since| self.awaited.is_overdue(since, now))
    }

    /// Whether the mirror is stale, and a short wait is unlikely to change that. One that is working
    /// through a backlog is worth waiting for, unless it has been at it for long.
    fn is_stuck(&self, now: Millis) -> bool {
        self.stale_since.is_some_and(|since| {
            self.is_unreachable
                || self.has_overdue_write(now)
                || since.after(CATCH_UP_MS_MAX) <= now
        })
    }

    /// Gives up on the writes that have been awaited for too long, and returns whether there were any.
    fn expire_writes(&mut self, internal_topic: &Name, now: Millis) -> bool {
        let wait_ms_max = if self.mirror.has_positions() {
            awaited_writes::WAIT_MS_MAX
        } else {
            awaited_writes::WAIT_MS_MAX_WITHOUT_POSITION
        };
        let has_expired = self.awaited.expire(wait_ms_max, now);
        if has_expired {
            tracing::warn!(topic = ?internal_topic, "a write that the backend confirmed has not been read back");
        }
        has_expired
    }

    /// Notifies the store if the mirror has become stale or current, and returns whether it is
    /// stale.
    fn update_staleness(&mut self, internal_topic: &Name, cx: &mut Context) -> bool {
        let is_late = self.lag_tracker.is_late(cx.now) || self.has_overdue_write(cx.now);
        let is_stale = !internal_topic.is_private() && (self.is_unreachable || is_late);
        if self.is_stale() != is_stale {
            self.stale_since = is_stale.then_some(cx.now);
            cx.core.set_stale(Some(internal_topic), is_stale);
            let count = &cx.status.stats.stale_topics;
            if is_stale { count.add(1) } else { count.subtract(1) }
        }
        is_stale
    }
}

impl Tails {
    pub(super) fn start(
        &mut self,
        internal_topic: Name,
        from: TailFrom,
        coverage: Option<Coverage>,
        cx: &mut Context,
    ) {
        self.end(&internal_topic, cx);
        self.behind.extend((!internal_topic.is_private()).then(|| internal_topic.clone()));
        let mut tail = Tail {
            id: self.open(&internal_topic, from.clone(), cx),
            mirror: Mirror::new(internal_topic.clone(), from, coverage),
            is_storing: false,
            awaited: AwaitedWrites::default(),
            caught_up_at: None,
            lag: 0,
            lag_tracker: LagTracker::new(cx.now),
            is_unreachable: false,
            stale_since: None,
        };
        if self.patterns.on_tail_started(&internal_topic) {
            tail.lag_tracker.set_late();
            tail.update_staleness(&internal_topic, cx);
        }
        self.tails.insert(internal_topic, tail);
        cx.status.stats.tails.add(1);
    }

    fn open(&mut self, internal_topic: &Name, from: TailFrom, cx: &mut Context) -> TailId {
        self.last_id += 1;
        let id = TailId(self.last_id);
        cx.backend.tail(id, &internal_topic.to_shared(), from, !internal_topic.is_private());
        self.by_id.insert(id, internal_topic.clone());
        id
    }

    /// Restarts the backend's tail if the mirror needs that, and returns whether it did.
    fn restart(&mut self, internal_topic: &Name, cx: &mut Context) -> bool {
        let tail = self.tails.get_mut(internal_topic).expect("the caller found it");
        let Some(from) = tail.mirror.take_restart() else { return false };
        cx.backend.untail(tail.id);
        self.by_id.remove(&tail.id);
        let id = self.open(internal_topic, from, cx);
        self.tails.get_mut(internal_topic).expect("it was just found").id = id;
        true
    }

    pub(super) fn end(&mut self, internal_topic: &Name, cx: &mut Context) {
        let Some(tail) = self.tails.remove(internal_topic) else { return };
        self.by_id.remove(&tail.id);
        self.behind.remove(internal_topic);
        cx.backend.untail(tail.id);
        cx.status.stats.tails.subtract(1);
        cx.status.stats.stale_topics.subtract(tail.is_stale().into());
        cx.status.stats.lag.subtract(tail.lag as usize);
    }

    /// Makes each mirror catch up again after an outage, since other producers may have kept
    /// writing.
    pub(super) fn on_backend_up(&mut self, cx: &mut Context) {
        self.patterns.on_backend_up(cx);
        for internal_topic in Vec::from_iter(self.tails.keys().cloned()) {
            let tail = self.tails.get_mut(&internal_topic).expect("it was just listed");
            if tail.mirror.request_restart() {
                tail.lag_tracker.set_late();
                // Feeds wait for the new tail, whatever held up the old one.
                (tail.caught_up_at, tail.is_unreachable) = (None, false);
                if let Some(since) = &mut tail.stale_since {
                    *since = cx.now;
                }
                tail.update_staleness(&internal_topic, cx);
                if !tail.is_storing {
                    self.restart(&internal_topic, cx);
                }
                self.behind.insert(internal_topic);
            } else if !tail.mirror.is_caught_up() && !internal_topic.is_private() {
                tail.lag_tracker.set_late();
                tail.update_staleness(&internal_topic, cx);
            }
        }
    }

    /// Records a write that the backend has confirmed, and that the topic's tail has yet to fetch.
    pub(super) fn expect(&mut self, topic: &Name, backend_offset: BackendOffset, now: Millis) {
        let Some(tail) = self.tails.get_mut(topic) else { return };
        let is_fetched = tail.mirror.has_passed(backend_offset);
        if !is_fetched {
            tail.awaited.add(backend_offset, now);
        }
        if (!is_fetched || tail.is_storing) && !self.behind.contains(topic) {
            self.behind.insert(topic.clone());
        }
    }

    pub(super) fn on_fetched(&mut self, id: TailId, fetched: Fetched, cx: &mut Context) {
        let Some(internal_topic) = self.by_id.get(&id).filter(|_| !self.is_draining) else {
            return;
        };
        let tail = self.tails.get_mut(internal_topic).expect("a listed tail exists");
        let Fetched { lag, unreadable, lost, is_unreachable, .. } = fetched;
        if unreadable + lost > 0 {
            tracing::warn!(topic = ?internal_topic, unreadable, lost, "skipping records of the backend");
        }
        let readable = fetched.events.iter().filter(|it| !it.is_placeholder).count();
        tail.lag_tracker.on_fetched(readable as u64 + unreadable, cx.now);
        let update = tail.mirror.apply_report(
            fetched,
            cx.unix_ms,
            cx.config.is_in_cluster,
            &mut self.subject_times,
        );
        let stats = &cx.status.stats;
        stats.fetched.add(update.events.len());
        stats.unreadable.add(unreadable as usize);
        stats.lost.add(lost as usize);
        stats.lag.add(lag.wrapping_sub(std::mem::replace(&mut tail.lag, lag)) as usize);

        if let MirrorStep::BeginRebuild { since_ms } = update.step {
            tracing::info!(topic = ?internal_topic, since_ms, "rebuilding the snapshots from the backend");
            tail.lag_tracker.set_late();
        }
        // A write that the backend has lost will never be fetched.
        tail.awaited.remove_fetched(|write| lost > 0 || tail.mirror.has_passed(write));
        (tail.is_storing, tail.is_unreachable) = (true, is_unreachable);
        // A stale mirror becomes current only once these events are in the log.
        if !tail.is_stale() && tail.update_staleness(internal_topic, cx) {
            self.behind.insert(internal_topic.clone());
        }
        cx.request(RequestId(id.0 as usize), Request::Mirror(Box::new(update)));
    }

    pub(super) fn on_stored(&mut self, request_id: RequestId, cx: &mut Context) {
        let id = TailId(request_id.0 as u64);
        let Some(internal_topic) = self.by_id.get(&id).cloned() else { return };
        let tail = self.tails.get_mut(&internal_topic).expect("a listed tail exists");
        tail.is_storing = false;
        if tail.mirror.is_caught_up() {
            tail.lag_tracker.on_stored(tail.lag, cx.now);
            tail.caught_up_at.get_or_insert(cx.now);
        } else {
            tail.caught_up_at = None;
        }
        if !tail.update_staleness(&internal_topic, cx)
            && tail.mirror.is_caught_up()
            && tail.awaited.is_empty()
        {
            self.behind.remove(&internal_topic);
        }
        if !self.restart(&internal_topic, cx) {
            cx.backend.advance(id);
        }
    }

    pub(super) fn follow(&mut self, topics: Topics, cx: &mut Context) {
        match topics.single() {
            Some(topic) => cx.request(NO_REQUEST_ID, Request::Follow(topic.clone())),
            None => self.patterns.follow(topics, cx.now),
        }
    }

    pub(super) fn on_topics(&mut self, listed: &[Name], cx: &mut Context) {
        self.patterns.on_topics(listed, |topic| self.tails.contains_key(topic), cx);
    }

    pub(super) fn defer(&mut self, topics: Topics, deferred: Deferred, cx: &mut Context) {
        if cx.config.is_in_cluster && topics.single().is_none() {
            self.follow(topics.clone(), cx);
        }
        let (deadline, pending) = (cx.now.after(CATCH_UP_MS_MAX), self.pending_tails(&topics));
        self.waiters.push_back(Waiter { deadline, topics, pending, deferred });
    }

    fn pending_tails(&self, topics: &Topics) -> Option<Vec<(Name, Vec<BackendOffset>)>> {
        let internal_topics: Vec<_> = match topics.single() {
            Some(topic) => self.behind.get(topic).into_iter().collect(),
            None if !self.patterns.is_resolved(topics) => return None,
            None => {
                self.behind.iter().filter(|internal_topic| topics.covers(internal_topic)).collect()
            }
        };
        let with_writes = |internal_topic: &Name| {
            (internal_topic.clone(), self.tails[internal_topic].awaited.last_offsets())
        };
        Some(internal_topics.into_iter().map(with_writes).collect())
    }

    /// A feed need not wait for a mirror that is stuck, since it is notified of that. A subscription
    /// is not, and would take the mirror's backlog for new events.
    fn is_ready(&self, waiter: &Waiter, now: Millis) -> bool {
        let is_for_feed = waiter.deferred.is_for_feed();
        let Some(pending) = &waiter.pending else {
            return is_for_feed && self.patterns.is_stuck(&waiter.topics, CATCH_UP_MS_MAX, now);
        };
        let is_stuck = |(internal_topic, _): &(Name, _)| self.tails[internal_topic].is_stuck(now);
        pending.is_empty() || (is_for_feed && pending.iter().any(is_stuck))
    }

    fn refresh_policies(&mut self, cx: &mut Context) {
        let mut interval_ms = 0;
        for tail in self.tails.values().filter(|tail| tail.mirror.is_partial()) {
            cx.backend.refresh_policy(tail.id);
            interval_ms += POLICY_CHECK_MS_PER_TOPIC;
        }
        self.policy_check_at = cx.now.after(interval_ms.max(POLICY_CHECK_INTERVAL_MS));
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Resumes the readers whose wait is over. Returns when to call this again.
    pub(super) fn turn(&mut self, cx: &mut Context) -> Millis {
        std::mem::take(&mut cx.config.followed).into_iter().for_each(|it| self.follow(it, cx));
        let patterns_due = self.patterns.turn(cx);
        if self.staleness_check_at <= cx.now {
            self.staleness_check_at = cx.now.after(STALENESS_CHECK_INTERVAL_MS);
            for (internal_topic, tail) in &mut self.tails {
                let has_given_up = tail.expire_writes(internal_topic, cx.now) && !tail.is_storing;
                if (has_given_up || !tail.is_stale()) && tail.update_staleness(internal_topic, cx) {
                    self.behind.insert(internal_topic.clone());
                }
            }
        }
        if self.policy_check_at <= cx.now {
            self.refresh_policies(cx);
        }
        let mut blocked = HashSet::new();
        for _ in 0..self.waiters.len() {
            let mut waiter = self.waiters.pop_front().expect("they were just counted");
            waiter.pending = waiter.pending.or_else(|| self.pending_tails(&waiter.topics));
            if let Some(pending) = &mut waiter.pending {
                pending.retain(|(internal_topic, writes)| {
                    self.tails.get(internal_topic).is_some_and(|tail| !tail.has_stored(writes))
                });
            }
            let kind = (waiter.topics.clone(), waiter.deferred.is_for_feed());
            let is_ready = self.is_ready(&waiter, cx.now) && !blocked.contains(&kind);
            if is_ready || waiter.deadline <= cx.now || cx.outage.is_some() || self.is_draining {
                cx.core.resume(waiter.deferred);
            } else {
                blocked.insert(kind);
                self.waiters.push_back(waiter);
            }
        }
        let deadlines = self.waiters.front().map(|waiter| waiter.deadline).into_iter();
        let staleness_check_at = (!self.tails.is_empty()).then_some(self.staleness_check_at);
        deadlines.chain(patterns_due).chain(staleness_check_at).min().unwrap_or(Millis(u64::MAX))
    }
}
