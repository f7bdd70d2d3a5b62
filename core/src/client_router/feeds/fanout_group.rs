//! The feeds that have one interest in one log. Those that are live are all sent the same bytes.

use std::sync::Arc;

use millrace_wal::{Position, StoredEvent};

use super::rewrite::{Input, Rewrites, is_bare_patch};
use crate::feed::FeedPosition;
use crate::message::Interest;
use crate::tables::ChunkedIndexMap;
use crate::{ClientSink, ConnectionId, EventBatch, FeedId, LogId, SEND_WORK, Stats, Step};

/// The work of adding shared bytes to a connection's output. Copying them is charged on top.
const READER_WORK: usize = 30;
const BYTES_PER_WORK: usize = 8;
/// The work of setting a feed's timer, and of queueing a reader for pages.
const TIMED_WORK: usize = 100;
const BEHIND_WORK: usize = 400;

/// The most by which its sends lengthen one turn's fan-out.
const EXTENSION_WORK_MAX: usize = 8_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FanoutGroupId(pub(super) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneId(pub(super) u32);

pub(super) struct FanoutGroup<Tag> {
    pub(super) interest: Arc<Interest>,
    pub(super) lane: LaneId,
    /// How many feeds are in the group, live or not.
    pub(super) feeds: usize,
    live: ChunkedIndexMap<FeedId, LiveReader<Tag>>,
    /// While a batch is partly sent, the readers before this index have had it.
    served: usize,
}

pub(super) struct LiveReader<Tag> {
    pub(super) conn: ConnectionId,
    pub(super) tag: Tag,
    /// The position at which it went live, or of the last event that it was sent. Events up to there
    /// may still reach the group, and are skipped.
    pub(super) from: FeedPosition,
    /// True if the feed has an interval, or is ahead of the log. A new event then only wakes the
    /// reader, which fetches a page.
    pub(super) is_wake_only: bool,
    /// True if the feed's timers depend on when it was last sent events.
    pub(super) is_timed: bool,
}

/// What happened to readers during a fan-out, for their feeds to act on.
#[derive(Default)]
pub(super) struct FanoutOutcome {
    /// The readers that are no longer live, each with its position.
    pub(super) behind: Vec<(FeedId, LogId, FeedPosition)>,
    /// The timed feeds that were sent events.
    pub(super) sent_to: Vec<FeedId>,
}

/// What the groups of a lane borrow to send their parts of a batch.
pub(super) struct Sending<'a> {
    pub(super) log: LogId,
    pub(super) batch_ends: &'a [Position],
    pub(super) allowance: &'a Allowance,
    pub(super) outcome: &'a mut FanoutOutcome,
    pub(super) rewrites: &'a mut Rewrites,
    pub(super) stats: &'a Stats,
}

/// How long a fan-out may go on in one turn.
///
/// Each connection that it reaches costs a send at the end of the turn. Stopping early would not save
/// that send, and would cost the connection another for the rest. So each send that the turn must make
/// extends the allowance by its own cost, even if an earlier fan-out of the turn has caused it.
pub(super) struct Allowance {
    ends_at: u64,
    sends_before: usize,
}

impl Allowance {
    pub(super) fn new<Tag>(work: usize, stats: &Stats, out: &impl ClientSink<Tag>) -> Self {
        Self { ends_at: stats.work.get() + work as u64, sends_before: out.pending_sends() }
    }

    /// The cost of the sends that have become due since the allowance began.
    pub(super) fn send_work<Tag>(&self, out: &impl ClientSink<Tag>) -> usize {
        work_of_sends(out.pending_sends().saturating_sub(self.sends_before))
    }

    pub(super) fn is_over<Tag>(&self, stats: &Stats, out: &impl ClientSink<Tag>) -> bool {
        self.is_over_at(stats.work.get(), out)
    }

    fn is_over_at<Tag>(&self, work: u64, out: &impl ClientSink<Tag>) -> bool {
        work >= self.ends_at && work >= self.ends_at + work_of_sends(out.pending_sends()) as u64
    }

    /// Like [`Self::is_over`], but the sends count against the allowance.
    pub(super) fn is_over_with_sends<Tag>(
        &self,
        stats: &Stats,
        out: &impl ClientSink<Tag>,
    ) -> bool {
        stats.work.get() + self.send_work(out) as u64 >= self.ends_at
    }
}

fn work_of_sends(sends: usize) -> usize {
    (sends * SEND_WORK).min(EXTENSION_WORK_MAX)
}

impl<Tag: Copy> FanoutGroup<Tag> {
    pub(super) fn new(interest: Arc<Interest>, lane: LaneId) -> Self {
        Self { interest, lane, feeds: 0, live: ChunkedIndexMap::default(), served: 0 }
    }

    pub(super) fn has_live(&self) -> bool {
        self.live.len() > 0
    }

    pub(super) fn reader(&self, feed: FeedId) -> &LiveReader<Tag> {
        self.live.get(feed).expect("the reader is live")
    }

    pub(super) fn add_live(&mut self, feed: FeedId, reader: LiveReader<Tag>) {
        self.live.insert(feed, reader);
    }

    pub(super) fn remove_live(&mut self, feed: FeedId) {
        let Some(index) = self.live.index_of(feed) else { return };
        // The last reader moves up, and must not pass for served.
        if index < self.served {
            self.served -= 1;
        }
        self.live.remove_via(index, index.max(self.served));
    }

    /// Sends a batch to the live readers. After [`Step::More`], the next call must pass the same one.
    pub(super) fn send(
        &mut self,
        events: &[StoredEvent],
        sending: &mut Sending<'_>,
        out: &mut impl ClientSink<Tag>,
    ) -> Step {
        let Sending { log, batch_ends, allowance, ref mut outcome, ref mut rewrites, stats } =
            *sending;
        let (interest, batch) = (&*self.interest, self.interest.batch(events, None));
        let input = interest.options.rewrites().then_some(Input {
            interest,
            log,
            events,
            batch_ends,
            is_initial: false,
            awaits_live: false,
        });
        let lacks_states = interest.conflates && events.iter().any(is_bare_patch);
        let (first, end) =
            (events[0].mark().position, FeedPosition::after(&events[events.len() - 1]));
        let bytes: usize = events.iter().map(|event| event.json_len()).sum();
        let (mut sent, mut work, mut shared_work) = (0, stats.work.get(), 0);
        out.begin_events();
        while let Some((feed, reader)) = self.live.at_mut(self.served) {
            let skip = match reader.from.position() {
                from if from < first => 0,
                from => events.partition_point(|event| event.mark().position <= from),
            };
            match events.get(skip) {
                None => {
                    self.served += 1;
                    stats.charge(READER_WORK);
                }
                Some(next)
                    if reader.is_wake_only
                        || lacks_states
                        || !out.has_room(reader.conn)
                        || input.is_some_and(|input| rewrites.needs_pages(feed, input, skip)) =>
                {
                    outcome.behind.push((feed, log, FeedPosition::before(next)));
                    self.live.remove_via(self.served, self.served);
                    stats.charge(BEHIND_WORK);
                }
                Some(_) => {
                    let (batch, skip) = match input {
                        None => (batch, skip),
                        Some(input) => {
                            let (events, is_new) = rewrites.rewrite(feed, input, skip, stats);
                            is_new.then(|| out.begin_events());
                            (EventBatch { events, ..batch }, 0)
                        }
                    };
                    if !batch.events.is_empty() {
                        out.events(reader.conn, reader.tag, batch, skip);
                        outcome.sent_to.extend(reader.is_timed.then_some(feed));
                    }
                    let timed = if reader.is_timed { TIMED_WORK } else { 0 };
                    stats.charge(READER_WORK + bytes / BYTES_PER_WORK + timed);
                    reader.from = end;
                    sent += batch.events.len() - skip;
                    self.served += 1;
                }
            }
            // The costliest reader has paid for what the others share, such as deltas or compressed bytes. A later
            // step must do that again, so this one goes on for at least as long as it took.
            let before = std::mem::replace(&mut work, stats.work.get());
            shared_work = shared_work.max(work - before);
            if allowance.is_over_at(work.saturating_sub(2 * shared_work), out) {
                break;
            }
        }
        input.inspect(|_| rewrites.end_input());
        stats.feed_events.add(sent);
        if self.served < self.live.len() {
            return Step::More;
        }
        self.served = 0;
        Step::Done
    }

    /// Has the live readers go on by pages, from `position` or from what they have had beyond it.
    pub(super) fn drop_readers(
        &mut self,
        (log, position): (LogId, FeedPosition),
        is_over: impl Fn() -> bool,
        outcome: &mut FanoutOutcome,
        stats: &Stats,
    ) -> Step {
        self.served = 0;
        while let Some((feed, reader)) = self.live.pop() {
            outcome.behind.push((feed, log, reader.from.or_later(position)));
            stats.charge(BEHIND_WORK);
            if is_over() {
                return Step::More;
            }
        }
        Step::Done
    }
}
