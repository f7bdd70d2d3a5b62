//! One feed's reader in each log that it follows.
//!
//! A reader is only a position. It is in the [`FanOut`] exactly while it is live, and in the
//! [`CatchUpQueue`], or awaiting a page from it, exactly while it is behind.

use std::sync::Arc;

use super::catch_up::CatchUpQueue;
use super::fan_out::FanOut;
use super::fanout_group::{FanoutGroupId, LiveReader};
use super::lane::LaneKey;
use crate::backend::TopicOffsets;
use crate::feed::FeedPosition;
use crate::message::{Context, Interest, PageCursor, Watcher};
use crate::{ConnectionId, FeedId, LogId, Stats};

/// The reader of a topic's one log, or for a pattern the readers of all logs that may match, in order.
pub(super) struct Readers(Box<[Reader]>);

struct Reader {
    log: LogId,
    group: FanoutGroupId,
    state: State,
}

enum State {
    /// The reader has no position yet, or has given it up.
    Stopped,
    /// The reader has finished its feed's phase, and waits for the other readers.
    PhaseDone(Box<FeedPosition>),
    /// The reader waits for its turn to request a page, or for that page.
    Behind(Box<PageCursor>),
    /// The reader waits for its interval to end.
    Throttled(Box<FeedPosition>),
    Live,
}

impl Readers {
    /// Creates stopped readers, each in the fan-out group for `interest` in its log.
    pub(super) fn new<Tag: Copy>(
        logs: &[LogId],
        interest: &mut Arc<Interest>,
        lane: LaneKey,
        fan_out: &mut FanOut<Tag>,
        stats: &Stats,
    ) -> Self {
        let reader = |&log| Reader {
            log,
            group: fan_out.add_feed(interest, log, lane, stats),
            state: State::Stopped,
        };
        Self(logs.iter().map(reader).collect())
    }

    /// Takes stopped readers out of their fan-out groups.
    pub(super) fn close<Tag: Copy>(self, fan_out: &mut FanOut<Tag>, cx: &mut Context) {
        self.0.iter().for_each(|reader| fan_out.remove_feed(reader.group, cx));
    }

    /// Moves stopped readers to the fan-out groups for another interest in the same topics.
    pub(super) fn regroup<Tag: Copy>(
        &mut self,
        interest: &mut Arc<Interest>,
        lane: LaneKey,
        fan_out: &mut FanOut<Tag>,
        cx: &mut Context,
    ) {
        for reader in &mut self.0 {
            // Adding before removing keeps the channel from becoming empty, which would unwatch it.
            let group = fan_out.add_feed(interest, reader.log, lane, &cx.stats);
            fan_out.remove_feed(std::mem::replace(&mut reader.group, group), cx);
        }
    }

    /// Gives stopped readers another interest in the same topics. With a watch list, they keep their groups.
    pub(super) fn change_interest<Tag: Copy>(
        &mut self,
        interest: &mut Arc<Interest>,
        fan_out: &mut FanOut<Tag>,
        cx: &mut Context,
    ) {
        match interest.selection.subjects {
            Some(_) => {
                self.0.iter().for_each(|reader| fan_out.replace_interest(reader.group, interest))
            }
            None => self.regroup(interest, fan_out.lane_key_of(self.0[0].group), fan_out, cx),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn log(&self, index: usize) -> LogId {
        self.0[index].log
    }

    pub(super) fn are_in(&self, logs: &[LogId]) -> bool {
        self.0.iter().map(|reader| &reader.log).eq(logs)
    }

    pub(super) fn index_of(&self, log: LogId) -> usize {
        self.0.partition_point(|reader| reader.log < log)
    }

    /// Replaces stopped readers with readers in other logs.
    pub(super) fn relocate<Tag: Copy>(
        &mut self,
        logs: &[LogId],
        interest: &mut Arc<Interest>,
        fan_out: &mut FanOut<Tag>,
        cx: &mut Context,
    ) {
        let lane = fan_out.lane_key_of(self.0[0].group);
        let new = Self::new(logs, interest, lane, fan_out, &cx.stats);
        std::mem::replace(self, new).close(fan_out, cx);
    }

    fn get(&self, log: LogId) -> &Reader {
        &self.0[self.index_of(log)]
    }

    fn set_state(&mut self, log: LogId, state: State) {
        self.0[self.index_of(log)].state = state;
    }

    pub(super) fn watcher<Tag: Copy>(
        &self,
        log: LogId,
        fan_out: &FanOut<Tag>,
        cx: &Context,
    ) -> Watcher {
        fan_out.watcher(self.get(log).group, cx)
    }

    pub(super) fn go_live<Tag: Copy>(
        &mut self,
        (feed, log): (FeedId, LogId),
        reader: LiveReader<Tag>,
        fan_out: &mut FanOut<Tag>,
    ) {
        fan_out.add_live(self.get(log).group, feed, reader);
        self.set_state(log, State::Live);
    }

    /// Queues a reader for its next page.
    pub(super) fn queue_read(
        &mut self,
        (feed, log): (FeedId, LogId),
        conn: ConnectionId,
        page_cursor: PageCursor,
        catch_up: &mut CatchUpQueue,
    ) {
        self.set_state(log, State::Behind(Box::new(page_cursor)));
        catch_up.add(conn, (feed, log));
    }

    pub(super) fn throttle(&mut self, log: LogId, position: FeedPosition) {
        self.set_state(log, State::Throttled(Box::new(position)));
    }

    /// Records that a reader has finished the phase. Returns whether all have.
    pub(super) fn finish_phase(&mut self, log: LogId, position: FeedPosition) -> bool {
        self.set_state(log, State::PhaseDone(Box::new(position)));
        self.0.iter().all(|reader| matches!(reader.state, State::PhaseDone(_)))
    }

    /// Stops all readers. They stay in their fan-out groups.
    pub(super) fn stop<Tag: Copy>(
        &mut self,
        feed: FeedId,
        conn: ConnectionId,
        fan_out: &mut FanOut<Tag>,
        catch_up: &mut CatchUpQueue,
    ) {
        for reader in &mut self.0 {
            match std::mem::replace(&mut reader.state, State::Stopped) {
                State::Live => fan_out.remove_live(reader.group, feed),
                State::Behind(_) => catch_up.remove(conn, (feed, reader.log)),
                State::Stopped | State::PhaseDone(_) | State::Throttled(_) => {}
            }
        }
    }

    /// Whether the readers of a feed that has opened are stopped. They stop and start together.
    pub(super) fn are_stopped(&self) -> bool {
        matches!(self.0[0].state, State::Stopped)
    }

    pub(super) fn are_at_head<Tag: Copy>(&self, fan_out: &FanOut<Tag>) -> bool {
        self.0.iter().all(|reader| match reader.state {
            State::Live => fan_out.has_sent_all(reader.group),
            State::Throttled(_) => true,
            State::Stopped | State::PhaseDone(_) | State::Behind(_) => false,
        })
    }

    /// The indexes of the throttled readers.
    pub(super) fn throttled(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|index| matches!(self.0[*index].state, State::Throttled(_)))
    }

    /// The position of a reader, if it is throttled.
    pub(super) fn throttled_at(&self, log: LogId) -> Option<FeedPosition> {
        let State::Throttled(position) = &self.get(log).state else { return None };
        Some(**position)
    }

    pub(super) fn phase_done_at(&self, log: LogId) -> FeedPosition {
        let State::PhaseDone(position) = &self.get(log).state else {
            unreachable!("a phase ends only when all readers have finished it");
        };
        **position
    }

    pub(super) fn page_cursor(&self, log: LogId) -> PageCursor {
        let State::Behind(page_cursor) = &self.get(log).state else {
            unreachable!("only a reader that is behind requests pages");
        };
        **page_cursor
    }

    /// Each reader's log and position, or `None` if any is stopped or inside the initial state.
    pub(super) fn positions<Tag: Copy>(
        &self,
        feed: FeedId,
        fan_out: &FanOut<Tag>,
    ) -> Option<Vec<(LogId, FeedPosition)>> {
        let position = |reader: &Reader| match &reader.state {
            State::PhaseDone(position) | State::Throttled(position) => Some(**position),
            State::Behind(page_cursor) => page_cursor.initial.is_none().then_some(page_cursor.at),
            State::Live => Some(fan_out.position_of(reader.group, feed)),
            State::Stopped => None,
        };
        self.0.iter().map(|reader| Some((reader.log, position(reader)?))).collect()
    }

    /// In a cluster, the backend offsets that the live readers have been sent.
    pub(super) fn live_offsets<'a, Tag: Copy>(
        &'a self,
        fan_out: &'a FanOut<Tag>,
    ) -> impl Iterator<Item = &'a TopicOffsets> {
        let live = self.0.iter().filter(|reader| matches!(reader.state, State::Live));
        live.filter_map(|reader| fan_out.offsets_of(reader.group))
    }
}
