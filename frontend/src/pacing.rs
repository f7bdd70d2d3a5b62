//! Shares each turn among the connections that have input.
//!
//! A connection that has used its part of a turn *yields*, and is resumed in the next, after the
//! connections that have new input. So one that pipelines costly requests delays the others by its part
//! of one turn, and no more.

use std::collections::VecDeque;
use std::sync::Arc;

use millrace_core::{ConnectionId, SEND_WORK, SLICE_WORK, Slice, Stats};

/// One connection's part of a turn. It is enough for about a hundred small publishes, whose answers
/// then share a send.
const CONNECTION_WORK: usize = 3 * SLICE_WORK / 2;

/// With this much work done on input, a turn reads no more sockets. The connections that yielded may
/// take as much again, so that new input cannot starve them.
const INPUT_WORK_MAX: usize = 500_000;

/// The work of encoding one event or answer, without its bytes.
const ITEM_WORK: usize = 80;
/// How many bytes are encoded for a unit of work.
const BYTES_PER_WORK: usize = 4;

pub(crate) struct Pacing {
    stats: Arc<Stats>,
    turn: u32,
    /// The work that this turn has done on input.
    input_work: usize,
    /// The cost of the sends that this turn's events have caused, or the last turn's until that is known.
    send_work: usize,
    /// How much the connections may take together beyond their own parts, and how much of that is left.
    extension: usize,
    extension_left: usize,
    /// What the connection that is being served may do.
    slice: Slice,
    yielded: VecDeque<ConnectionId>,
}

/// The work that one connection has caused in a turn.
#[derive(Default)]
pub(crate) struct TurnUsage {
    turn: u32,
    work: u32,
    has_yielded: bool,
}

impl TurnUsage {
    pub(crate) fn has_yielded(&self) -> bool {
        self.has_yielded
    }

    pub(crate) fn on_resumed(&mut self) {
        self.has_yielded = false;
    }
}

impl Pacing {
    pub(crate) fn new(stats: Arc<Stats>) -> Self {
        let (turn, input_work, send_work, extension, extension_left, yielded) = Default::default();
        let slice = Slice::new(&stats);
        Self { stats, turn, input_work, send_work, extension, extension_left, slice, yielded }
    }

    /// Charges for encoding so many events or answers, of so many bytes together.
    pub(crate) fn charge_encoding(&self, items: usize, bytes: usize) {
        self.charge(items * ITEM_WORK + bytes / BYTES_PER_WORK);
    }

    /// Adds to `write`, which encodes so many items, the charge for that.
    pub(crate) fn charged(
        &self,
        items: usize,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> impl FnOnce(&mut Vec<u8>) {
        move |out| {
            let before = out.len();
            write(out);
            self.charge_encoding(items, out.len() - before);
        }
    }

    pub(crate) fn charge(&self, work: usize) {
        self.stats.charge(work);
    }

    pub(crate) fn begin_turn(&mut self) {
        self.turn = self.turn.wrapping_add(1);
        (self.input_work, self.extension, self.extension_left) = (0, 0, 0);
    }

    /// Lets the turn take more input, in proportion to the sends that it must make anyway. The events in
    /// that input share those sends. Returns false if they are too few to matter.
    pub(crate) fn extend(&mut self, sends: usize) -> bool {
        self.send_work = sends * SEND_WORK;
        if self.send_work >= SLICE_WORK {
            (self.extension, self.extension_left) = (self.send_work, self.send_work);
        }
        self.extension > 0
    }

    /// A slice for a walk over the connections, which is longer while turns are.
    pub(crate) fn background_slice(&self) -> Slice {
        Slice::of(SLICE_WORK + self.send_work / 4, &self.stats)
    }

    pub(crate) fn takes_new_input(&self) -> bool {
        self.input_work < INPUT_WORK_MAX + self.extension
    }

    fn work_left(&self) -> usize {
        (2 * INPUT_WORK_MAX + self.extension).saturating_sub(self.input_work)
    }

    /// Begins to serve a connection. Returns the value to pass to [`Self::end`].
    pub(crate) fn begin(&mut self, usage: &mut TurnUsage) -> u64 {
        if usage.turn != self.turn {
            (usage.turn, usage.work) = (self.turn, 0);
        }
        let own = CONNECTION_WORK.saturating_sub(usage.work as usize);
        self.slice = Slice::of((own + self.extension_left).min(self.work_left()), &self.stats);
        self.stats.work.get()
    }

    pub(crate) fn end(&mut self, usage: &mut TurnUsage, began: u64) {
        let work = (self.stats.work.get() - began) as usize;
        let own = CONNECTION_WORK.saturating_sub(usage.work as usize);
        self.extension_left = self.extension_left.saturating_sub(work.saturating_sub(own));
        usage.work = usage.work.saturating_add(work.try_into().unwrap_or(u32::MAX));
        self.input_work += work;
    }

    /// Counts work on input that is no open connection's, such as opening or closing one.
    pub(crate) fn charge_input(&mut self, work: usize) {
        self.charge(work);
        self.input_work += work;
    }

    /// Whether the connection that is being served may go on. If not, it has yielded.
    pub(crate) fn may_continue(&mut self, conn: ConnectionId, usage: &mut TurnUsage) -> bool {
        let is_over = self.slice.is_over(&self.stats);
        if is_over && !std::mem::replace(&mut usage.has_yielded, true) {
            self.yielded.push_back(conn);
        }
        !is_over
    }

    pub(crate) fn yielded(&self) -> usize {
        self.yielded.len()
    }

    /// Takes the connection that yielded first, if the turn has time for it.
    pub(crate) fn next_yielded(&mut self) -> Option<ConnectionId> {
        (self.work_left() > 0).then(|| self.yielded.pop_front())?
    }
}
