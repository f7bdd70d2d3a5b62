//! The patterns whose topics are all mirrored, and the search for those topics.
//!
//! A pattern is *unresolved* until the backend has listed its topics and each one that matches has a
//! tail. Meanwhile the mirrors that it covers may be current and still not be all, so a reader of an
//! overlapping pattern waits, and after a while or an outage is notified that it is stale.

use std::collections::{HashMap, HashSet};

use millrace_core::{Millis, Name, Request, Topics};

use super::lag_tracker::GRACE_MS;
use super::{Context, NO_REQUEST_ID};

/// How often the backend's topics are listed, while any pattern is followed.
const LIST_INTERVAL_MS: u64 = 2000;

/// In a cluster, a reader's pattern is followed until the broker stops. Beyond this many patterns,
/// all of the tenant's topics are followed instead.
const PATTERNS_MAX: usize = 1000;

#[derive(Default)]
pub(super) struct Patterns {
    followed: HashSet<Topics>,
    unresolved: HashMap<Topics, Unresolved>,
    /// The topics that a listing has found, and whose stores have not yet started their mirrors.
    found: HashSet<Name>,
    list_at: Option<Millis>,
}

struct Unresolved {
    is_listed: bool,
    since: Millis,
    is_stale: bool,
}

impl Unresolved {
    fn new(is_listed: bool, now: Millis) -> Self {
        Self { is_listed, since: now, is_stale: false }
    }

    fn set_stale(&mut self, pattern: &Topics, cx: &mut Context) {
        if !std::mem::replace(&mut self.is_stale, true) {
            cx.core.set_stale(Some(pattern.name()), true);
        }
    }
}

impl Patterns {
    pub(super) fn follow(&mut self, pattern: Topics, now: Millis) {
        // Dead letters are never mirrored.
        if pattern.name().is_dead_letters() || self.followed.contains(&pattern) {
            return;
        }
        let pattern = if self.followed.len() < PATTERNS_MAX { pattern } else { pattern.widened() };
        if self.followed.insert(pattern.clone()) {
            self.unresolved.insert(pattern, Unresolved::new(false, now));
            self.list_at = Some(now);
        }
    }

    /// Makes every pattern stale, since topics may have been created during the outage.
    pub(super) fn on_backend_up(&mut self, cx: &mut Context) {
        for pattern in &self.followed {
            let unresolved =
                self.unresolved.entry(pattern.clone()).or_insert(Unresolved::new(false, cx.now));
            (unresolved.is_listed, unresolved.since) = (false, cx.now);
            unresolved.set_stale(pattern, cx);
            self.list_at = Some(cx.now);
        }
    }

    /// Has the stores mirror each listed topic that matches a pattern and has no tail.
    pub(super) fn on_topics(
        &mut self,
        listed: &[Name],
        has_tail: impl Fn(&Name) -> bool,
        cx: &mut Context,
    ) {
        self.found.clear();
        self.unresolved.values_mut().for_each(|it| it.is_listed = true);
        for pattern in &self.followed {
            let matching = listed.iter().filter_map(|name| pattern.find_listed(name));
            for topic in matching.filter(|topic| !has_tail(topic)) {
                self.unresolved.entry(pattern.clone()).or_insert(Unresolved::new(true, cx.now));
                if self.found.insert(topic.clone()) {
                    cx.request(NO_REQUEST_ID, Request::Follow(topic));
                }
            }
        }
    }

    /// Records that a topic has a tail. Returns whether a stale pattern covers it, in which case the
    /// mirror must be stale in its turn until it has caught up.
    pub(super) fn on_tail_started(&mut self, topic: &Name) -> bool {
        self.found.remove(topic);
        self.unresolved.iter().any(|(pattern, it)| it.is_stale && pattern.covers(topic))
    }

    /// Whether every followed topic that a reader's pattern may cover has a tail.
    pub(super) fn is_resolved(&self, pattern: &Topics) -> bool {
        !self.unresolved.keys().any(|unresolved| unresolved.intersects(pattern))
    }

    /// Whether a reader's pattern has been stale for so long that it is not worth waiting for.
    pub(super) fn is_stuck(&self, pattern: &Topics, wait_ms_max: u64, now: Millis) -> bool {
        let is_old = |it: &Unresolved| it.since.after(wait_ms_max) <= now;
        self.unresolved.iter().any(|(other, it)| is_old(it) && other.intersects(pattern))
    }

    /// Updates which patterns are stale, and lists the topics if that is due. Returns when to call
    /// this again.
    pub(super) fn turn(&mut self, cx: &mut Context) -> Option<Millis> {
        self.unresolved.retain(|pattern, it| {
            let is_resolved = it.is_listed && !self.found.iter().any(|topic| pattern.covers(topic));
            if is_resolved && it.is_stale {
                cx.core.set_stale(Some(pattern.name()), false);
            } else if !is_resolved && it.since.after(GRACE_MS) <= cx.now {
                it.set_stale(pattern, cx);
            }
            !is_resolved
        });
        if self.list_at.is_some_and(|at| at <= cx.now) {
            cx.backend.list_topics();
            self.list_at = Some(cx.now.after(LIST_INTERVAL_MS));
        }
        let not_yet_stale = self.unresolved.values().filter(|it| !it.is_stale);
        not_yet_stale.map(|it| it.since.after(GRACE_MS)).chain(self.list_at).min()
    }
}
