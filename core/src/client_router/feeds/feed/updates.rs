//! Changes the watch list or the interval of an open feed.
//!
//! Updates are applied in order, each while the feed is live. The feed stops where it is, and goes on from
//! there with its new interest, so the subjects that stay have no gap and no repeat. In between it reads the
//! initial state of the added ones. That is from a later moment, so their events up to then are left out.

use std::collections::VecDeque;
use std::sync::Arc;

use millrace_wal::{Position, StoredEvent};

use super::{Feed, Shared};
use crate::client_router::feeds::phase::Phase;
use crate::client_router::feeds::timing::FeedTiming;
use crate::feed::FeedPosition;
use crate::message::{Context, Interest, ReturnTo};
use crate::{
    Answer, ApiError, ClientSink, FeedUpdate, InitialState, LOOKUP_WORK, LogId, RequestId, Stats,
    SubjectList,
};

const UPDATE_WORK: usize = 5000;

/// A feed with so many additions within one interval does not wait for the end of that.
const COVERED_MAX: usize = 64;

#[derive(Default)]
pub(super) struct Updates {
    waiting: VecDeque<(RequestId, FeedUpdate)>,
    adding: Option<Adding>,
    covered: Vec<Covered>,
}

/// An update whose added entries' initial state is being read.
struct Adding {
    /// The interest in just those entries.
    interest: Arc<Interest>,
    /// The list before the update. What that matches is not new, even if an added pattern matches it too.
    before: SubjectList,
    /// Where the feed goes on afterwards.
    positions: Vec<(LogId, FeedPosition)>,
}

/// The subjects that are not in `before` have been sent as they were at a position that the feed has yet to pass.
struct Covered {
    before: SubjectList,
    log: LogId,
    through: Position,
}

impl Updates {
    /// For a feed that starts over, with a snapshot of its whole list.
    pub(super) fn cancel_adding(&mut self) {
        self.adding = None;
        self.covered.clear();
    }

    /// For a feed that goes on in other logs.
    pub(super) fn keep_logs(&mut self, logs: &[LogId]) {
        self.covered.retain(|covered| logs.contains(&covered.log));
    }
}

impl<Tag: Copy> Feed<Tag> {
    pub(in super::super) fn queue_update(&mut self, request_id: RequestId, update: FeedUpdate) {
        self.updates.get_or_insert_default().waiting.push_back((request_id, update));
    }

    pub(super) fn refuse_updates(&mut self, cx: &mut Context) {
        for (request_id, _) in self.updates.take().into_iter().flat_map(|updates| updates.waiting) {
            cx.answer(ReturnTo::ClientRouter(cx.shard, request_id), Err(ApiError::unknown_feed()));
        }
    }

    /// Applies the updates that the feed is ready for. The caller tries again after each page.
    pub(in super::super) fn apply_updates(
        &mut self,
        shared: &mut Shared<Tag>,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        while let Some(updates) = &mut self.updates
            && self.phase.is_live()
            && !shared.rewrites.is_holding_back(self.id)
            && let Some((request_id, update)) = updates.waiting.pop_front()
        {
            out.answer(request_id, Ok(Answer::Opened));
            self.apply(update, shared, cx, out);
        }
    }

    fn apply(
        &mut self,
        update: FeedUpdate,
        shared: &mut Shared<Tag>,
        cx: &mut Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let now = cx.now.steady;
        cx.stats.charge(UPDATE_WORK * self.readers.len());
        let positions =
            self.readers.positions(self.id, &shared.fan_out).expect("a live feed has positions");
        self.stop_readers(shared);
        self.generation = self.generation.wrapping_add(1);

        let (mut interest, mut added) = ((*self.interest).clone(), None);
        if let Some(interval_ms) = update.interval_ms {
            if interval_ms > 0 && !std::mem::replace(&mut interest.conflates, true) {
                shared.rewrites.on_conflation(self.id, &interest);
            }
            let timing =
                self.timing.get_or_insert_with(|| Box::new(FeedTiming::idle(positions.len(), now)));
            timing.set_interval(interval_ms.into());
        }
        if let Some((change, list)) = update.subjects.zip(interest.selection.subjects.as_mut()) {
            shared.rewrites.forget(self.id, &self.interest, &change, &cx.stats);
            let before = std::mem::replace(list, change.list.distinct());
            added = Some((before, change.added)).filter(|(_, added)| !added.is_empty());
        }
        self.interest = Arc::new(interest);
        self.readers.change_interest(&mut self.interest, &mut shared.fan_out, cx);
        shared.demand.report(self.id, &self.interest, true, cx);

        let Some((before, added)) = added.filter(|_| self.initial != InitialState::default())
        else {
            positions
                .into_iter()
                .for_each(|(log, position)| self.read_from(log, position, now, shared));
            return self.schedule(shared);
        };
        let mut interest = (*self.interest).clone();
        interest.selection.subjects = Some(added);
        self.updates.get_or_insert_default().adding =
            Some(Adding { interest: Arc::new(interest), before, positions });
        self.phase = Phase::InitialState { initial: self.initial, is_only: false };
        self.start_initial_state(now, shared, out);
    }

    /// Whether some subjects are ahead of the others.
    pub(super) fn is_adding(&self) -> bool {
        self.updates
            .as_ref()
            .is_some_and(|updates| updates.adding.is_some() || !updates.covered.is_empty())
    }

    /// While the initial state of added subjects is being read, the interest in just those.
    pub(super) fn added_interest(&self) -> Option<&Arc<Interest>> {
        Some(&self.updates.as_ref()?.adding.as_ref()?.interest)
    }

    /// Goes on from where the update stopped the feed, once every log has given its initial state.
    pub(super) fn finish_adding(
        &mut self,
        shared: &mut Shared<Tag>,
        cx: &Context,
        out: &mut impl ClientSink<Tag>,
    ) {
        let Updates { adding, covered, .. } = &mut **self.updates.get_or_insert_default();
        let Adding { before, positions, .. } = adding.take().expect("the caller checked");
        let cover = |&(log, _): &(LogId, _)| Covered {
            before: before.clone(),
            log,
            through: self.readers.phase_done_at(log).position(),
        };
        covered.extend(positions.iter().map(cover));
        // Recovering does not wait for the end of an interval.
        let recovers = covered.len() > COVERED_MAX * positions.len()
            || !self.has_interval()
            || self.interest.options.marks_batches;
        self.phase = if recovers { Phase::Recovering } else { Phase::Live };
        positions
            .into_iter()
            .for_each(|(log, position)| self.read_from(log, position, cx.now.steady, shared));
        if !recovers {
            self.notify_live_or_stale(cx.now.steady, shared, out);
        }
        self.schedule(shared);
    }

    /// Removes from a page, which goes up to `end`, what the reader has had or will have in another way.
    pub(super) fn drop_covered(
        &mut self,
        (log, end): (LogId, Position),
        events: &mut Vec<StoredEvent>,
        stats: &Stats,
    ) {
        let Some(Updates { adding, covered, .. }) = self.updates.as_deref_mut() else { return };
        if let Some(Adding { before, .. }) = adding {
            stats.charge(events.len() * LOOKUP_WORK);
            return events.retain(|event| !before.matches(event.subject()));
        }
        for Covered { before, through, .. } in covered.iter().filter(|covered| covered.log == log) {
            stats.charge(events.len() * LOOKUP_WORK);
            events.retain(|event| {
                event.mark().position > *through || before.matches(event.subject())
            });
        }
        covered.retain(|covered| covered.log != log || covered.through > end);
    }
}
