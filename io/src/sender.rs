//! The sending half of one connection.
//!
//! Output goes straight to the socket, unless it has to wait: for the socket to take more, for a
//! bandwidth cap, or for a batch to fill. Only then does the connection own a buffer.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::bandwidth::{Allowance, BandwidthCaps, Caps};
use crate::stream::Stream;
use crate::{Event, SocketId};

/// How many waiting senders one turn tells that the caps have changed.
const TURN_OUTDATED_MAX: usize = 8;

/// The batching and bandwidth limits that [`Net::shape`](crate::Net::shape) applies.
#[derive(Clone, Debug, Default)]
pub struct Shaping {
    /// Output is held until there are so many bytes, or the first has waited so long.
    pub batch: Option<(usize, Duration)>,
    /// The caps on each connection, and on all together.
    pub caps: Arc<BandwidthCaps>,
}

/// The limits and timers that the senders of one thread share.
pub(crate) struct SendScheduler {
    shaping: Shaping,
    /// This thread's copy of the caps.
    caps: Caps,
    /// When each waiting sender should retry. A stale entry is harmless.
    timers: BinaryHeap<Reverse<(Instant, SocketId)>>,
    /// The timers that were set under earlier caps. Their senders retry now, since a slot under a
    /// low cap may lie minutes ahead.
    outdated: Vec<Reverse<(Instant, SocketId)>>,
}

impl SendScheduler {
    pub(crate) fn new(shaping: Shaping) -> Self {
        Self { shaping, caps: Caps::default(), timers: BinaryHeap::new(), outdated: Vec::new() }
    }

    /// Takes over any change of the caps, and makes the next few outdated timers due.
    pub(crate) fn begin_turn(&mut self) {
        if self.shaping.caps.refresh(&mut self.caps) {
            self.outdated.append(&mut std::mem::take(&mut self.timers).into_vec());
        }
        let next = self.outdated.len().saturating_sub(TURN_OUTDATED_MAX);
        for Reverse((_, id)) in self.outdated.drain(next..) {
            self.timers.push(Reverse((Instant::now(), id)));
        }
    }

    pub(crate) fn has_outdated_timers(&self) -> bool {
        !self.outdated.is_empty()
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse((at, _))| *at)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<SocketId> {
        self.next_due().filter(|at| *at <= now)?;
        self.timers.pop().map(|Reverse((_, id))| id)
    }
}

pub(crate) struct Sender {
    id: SocketId,
    pub(crate) stream: Stream,
    state: State,
    /// Whether the caps apply to this connection.
    is_shaped: bool,
    /// It exists only while there is a cap or a batch to keep track of.
    shaper: Option<Box<Shaper>>,
}

enum State {
    Idle,
    Waiting(Box<Backlog>),
    Closed,
}

struct Backlog {
    bytes: VecDeque<u8>,
    wait: Wait,
    /// Whether the socket is shut down once these bytes are sent.
    is_last: bool,
}

enum Wait {
    Socket { since: Instant },
    Bandwidth(Instant),
    Batch(Instant),
}

#[derive(Default)]
struct Shaper {
    allowance: Allowance,
    is_batched: bool,
    /// The next output ends the batch.
    is_urgent: bool,
}

impl Sender {
    pub(crate) fn new(id: SocketId, stream: Stream) -> Self {
        Self { id, stream, state: State::Idle, is_shaped: false, shaper: None }
    }

    pub(crate) fn shape(&mut self, is_batched: bool, scheduler: &SendScheduler) {
        self.is_shaped = true;
        let is_batched = is_batched && scheduler.shaping.batch.is_some();
        if is_batched || scheduler.caps.are_on() {
            self.shaper.get_or_insert_default().is_batched = is_batched;
        }
    }

    pub(crate) fn end_batch(&mut self) {
        self.shaper.iter_mut().for_each(|shaper| shaper.is_urgent = true);
    }

    pub(crate) fn has_room(&self) -> bool {
        match &self.state {
            State::Idle => true,
            State::Waiting(backlog) => matches!(backlog.wait, Wait::Batch(_)),
            State::Closed => false,
        }
    }

    pub(crate) fn unsent(&self) -> usize {
        if let State::Waiting(backlog) = &self.state { backlog.bytes.len() } else { 0 }
    }

    /// Waiting for a cap is not the client's fault, and counts as progress.
    pub(crate) fn stalled_since(&self) -> Option<Instant> {
        let State::Waiting(backlog) = &self.state else { return None };
        match backlog.wait {
            Wait::Socket { since } => Some(since),
            Wait::Bandwidth(_) => Some(Instant::now()),
            Wait::Batch(_) => None,
        }
    }

    /// Sends a turn's output, and buffers what has to wait.
    pub(crate) fn send(&mut self, bytes: &[u8], scheduler: &mut SendScheduler) -> Option<Event> {
        let is_batched = self
            .shaper
            .as_mut()
            .is_some_and(|it| !std::mem::take(&mut it.is_urgent) && it.is_batched);
        let batch = scheduler
            .shaping
            .batch
            .filter(|(size, _)| is_batched && self.unsent() + bytes.len() < *size);
        let (sent, wait) = match (&mut self.state, batch) {
            (State::Closed, _) => return None,
            (State::Waiting(backlog), _) => {
                backlog.bytes.extend(if backlog.is_last { &[] } else { bytes });
                let is_due = batch.is_none() && matches!(backlog.wait, Wait::Batch(_));
                return if is_due { self.send_backlog(scheduler) } else { None };
            }
            (State::Idle, Some((_, time))) => {
                (0, Some(self.set_timer(Wait::Batch, Instant::now() + time, scheduler)))
            }
            (State::Idle, None) => match self.try_send(bytes, scheduler) {
                Some(result) => result,
                None => return self.fail(),
            },
        };
        if let Some(wait) = wait {
            self.buffer(&bytes[sent..], wait);
        }
        None
    }

    /// Whether output may go to the socket without passing through [`Self::send`].
    pub(crate) fn can_bypass(&self, scheduler: &SendScheduler) -> bool {
        matches!(self.state, State::Idle)
            && self.shaper.is_none()
            && !self.is_capped(scheduler)
            && !self.stream.has_rings()
    }

    fn is_capped(&self, scheduler: &SendScheduler) -> bool {
        self.is_shaped && scheduler.caps.are_on()
    }

    /// Handles the result of a send that bypassed [`Self::send`].
    pub(crate) fn on_sent(&mut self, bytes: &[u8], result: Result<usize, Errno>) -> Option<Event> {
        let Some(sent) = bytes_sent(result) else { return self.fail() };
        if sent < bytes.len() {
            self.buffer(&bytes[sent..], Wait::Socket { since: Instant::now() });
        }
        None
    }

    fn buffer(&mut self, bytes: &[u8], wait: Wait) {
        let bytes = bytes.to_vec().into();
        self.state = State::Waiting(Box::new(Backlog { bytes, wait, is_last: false }));
    }

    /// Shuts the socket down for writing, once the backlog is sent.
    pub(crate) fn finish(&mut self, scheduler: &mut SendScheduler) -> Option<Event> {
        self.end_batch();
        let event = self.send(&[], scheduler);
        match &mut self.state {
            State::Waiting(backlog) => backlog.is_last = true,
            State::Idle | State::Closed => self.shut_down(),
        }
        event
    }

    /// Resumes sending, if the backlog was waiting for the socket.
    pub(crate) fn on_writable(&mut self, scheduler: &mut SendScheduler) -> Option<Event> {
        let State::Waiting(backlog) = &self.state else { return None };
        matches!(backlog.wait, Wait::Socket { .. }).then(|| self.send_backlog(scheduler))?
    }

    /// Resumes sending, if the backlog was waiting for a deadline that has passed, or for caps that
    /// have changed.
    pub(crate) fn on_timer(&mut self, scheduler: &mut SendScheduler) -> Option<Event> {
        let State::Waiting(backlog) = &self.state else { return None };
        let (Wait::Bandwidth(at) | Wait::Batch(at)) = backlog.wait else { return None };
        let is_outdated =
            self.shaper.as_ref().is_some_and(|it| it.allowance.is_outdated(&scheduler.caps));
        (is_outdated || at <= Instant::now()).then(|| self.send_backlog(scheduler))?
    }

    fn send_backlog(&mut self, scheduler: &mut SendScheduler) -> Option<Event> {
        let had_room = self.has_room();
        let State::Waiting(mut backlog) = std::mem::replace(&mut self.state, State::Idle) else {
            unreachable!("the caller found a backlog");
        };
        let Some((sent, wait)) = self.try_send(backlog.bytes.make_contiguous(), scheduler) else {
            return self.fail();
        };
        let Some(mut wait) = wait else {
            if backlog.is_last {
                self.shut_down();
            }
            return (!had_room).then_some(Event::Drained(self.id));
        };
        if let (Wait::Socket { since }, Wait::Socket { since: before }, 0) =
            (&mut wait, &backlog.wait, sent)
        {
            *since = *before;
        }
        backlog.bytes.drain(..sent);
        backlog.wait = wait;
        self.state = State::Waiting(backlog);
        None
    }

    /// Sends what the caps allow and the socket takes. Returns how much that was, and what the rest
    /// waits for; `None` if the connection is dead.
    fn try_send(
        &mut self,
        bytes: &[u8],
        scheduler: &mut SendScheduler,
    ) -> Option<(usize, Option<Wait>)> {
        if self.is_capped(scheduler) {
            self.shaper.get_or_insert_default();
        } else {
            self.shaper.take_if(|shaper| !shaper.is_batched);
        }
        let (allowed, more_at) = match &mut self.shaper {
            Some(it) => it.allowance.request(bytes.len(), &scheduler.caps, Instant::now()),
            None => (bytes.len(), None),
        };
        let sent = match allowed {
            0 => 0,
            _ => bytes_sent(self.stream.send(&bytes[..allowed]))?,
        };
        self.shaper.iter_mut().for_each(|shaper| shaper.allowance.consume(sent));
        let wait = if sent < allowed {
            Some(Wait::Socket { since: Instant::now() })
        } else {
            more_at.map(|at| self.set_timer(Wait::Bandwidth, at, scheduler))
        };
        Some((sent, wait))
    }

    fn set_timer(
        &self,
        wait: fn(Instant) -> Wait,
        at: Instant,
        scheduler: &mut SendScheduler,
    ) -> Wait {
        scheduler.timers.push(Reverse((at, self.id)));
        wait(at)
    }

    pub(crate) fn fail(&mut self) -> Option<Event> {
        self.state = State::Closed;
        Some(Event::Broken(self.id))
    }

    fn shut_down(&mut self) {
        self.stream.shut_down();
        self.state = State::Closed;
    }
}

/// How much a socket took. `None` if the connection is dead.
fn bytes_sent(result: Result<usize, Errno>) -> Option<usize> {
    match result {
        Ok(sent) => Some(sent),
        Err(Errno::AGAIN | Errno::INTR) => Some(0),
        Err(_) => None,
    }
}
