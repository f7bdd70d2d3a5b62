//! The sending half of one connection.
//!
//! Output goes straight to the socket, unless it has to wait: for the socket to take more, for a
//! bandwidth cap, or for a batch to fill. Only then does the connection own a buffer.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};

use crate::bandwidth::{Allowance, Bandwidth};
use crate::{Event, SocketId};

/// The limits that connections can be put under.
#[derive(Clone, Debug, Default)]
pub struct Shaping {
    /// Output is held until there are so many bytes, or the first has waited so long.
    pub batch: Option<(usize, Duration)>,
    /// In bytes a second, for each connection.
    pub connection_rate: Option<u64>,
    /// For all connections together.
    pub shared: Option<Arc<Bandwidth>>,
}

/// What the senders of one thread have in common.
pub(crate) struct Schedule {
    pub(crate) shaping: Shaping,
    /// An entry may outlive its wait.
    timers: BinaryHeap<Reverse<(Instant, SocketId)>>,
}

impl Schedule {
    pub(crate) fn new(shaping: Shaping) -> Self {
        Self { shaping, timers: BinaryHeap::new() }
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
    pub(crate) stream: TcpStream,
    state: State,
    shaper: Option<Box<Shaper>>,
}

enum State {
    Free,
    Waiting(Box<Backlog>),
    Over,
}

struct Backlog {
    bytes: VecDeque<u8>,
    wait: Wait,
    /// Nothing is sent after it.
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
    pub(crate) fn new(id: SocketId, stream: TcpStream) -> Self {
        Self { id, stream, state: State::Free, shaper: None }
    }

    pub(crate) fn shape(&mut self, is_batched: bool, shaping: &Shaping) {
        let is_batched = is_batched && shaping.batch.is_some();
        if is_batched || shaping.connection_rate.is_some() || shaping.shared.is_some() {
            let shaper = self.shaper.get_or_insert_default();
            shaper.is_batched = is_batched;
            if shaper.allowance.own.is_none() {
                shaper.allowance.own = shaping.connection_rate.map(Bandwidth::new);
            }
        }
    }

    pub(crate) fn hurry(&mut self) {
        self.shaper.iter_mut().for_each(|shaper| shaper.is_urgent = true);
    }

    pub(crate) fn has_room(&self) -> bool {
        match &self.state {
            State::Free => true,
            State::Waiting(backlog) => matches!(backlog.wait, Wait::Batch(_)),
            State::Over => false,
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

    /// Takes a turn's output.
    pub(crate) fn send(&mut self, bytes: &[u8], schedule: &mut Schedule) -> Option<Event> {
        let is_batched = self
            .shaper
            .as_mut()
            .is_some_and(|it| !std::mem::take(&mut it.is_urgent) && it.is_batched);
        let batch = schedule
            .shaping
            .batch
            .filter(|(size, _)| is_batched && self.unsent() + bytes.len() < *size);
        let (sent, wait) = match (&mut self.state, batch) {
            (State::Over, _) => return None,
            (State::Waiting(backlog), _) => {
                backlog.bytes.extend(if backlog.is_last { &[] } else { bytes });
                let is_due = batch.is_none() && matches!(backlog.wait, Wait::Batch(_));
                return if is_due { self.send_backlog(schedule) } else { None };
            }
            (State::Free, Some((_, time))) => {
                (0, Some(self.await_time(Wait::Batch, Instant::now() + time, schedule)))
            }
            (State::Free, None) => match self.offer(bytes, schedule) {
                Some(outcome) => outcome,
                None => return self.break_off(),
            },
        };
        wait.into_iter().for_each(|wait| self.keep(&bytes[sent..], wait));
        None
    }

    /// Whether output may go to the socket without passing through [`Self::send`].
    pub(crate) fn is_unhindered(&self) -> bool {
        matches!(self.state, State::Free) && self.shaper.is_none()
    }

    /// Takes the outcome of a send that was made that way.
    pub(crate) fn on_sent(&mut self, bytes: &[u8], outcome: Result<usize, Errno>) -> Option<Event> {
        let Some(sent) = taken(outcome) else { return self.break_off() };
        if sent < bytes.len() {
            self.keep(&bytes[sent..], Wait::Socket { since: Instant::now() });
        }
        None
    }

    fn keep(&mut self, bytes: &[u8], wait: Wait) {
        let bytes = bytes.to_vec().into();
        self.state = State::Waiting(Box::new(Backlog { bytes, wait, is_last: false }));
    }

    /// Has what is waiting sent, and then tells the peer that nothing more will come.
    pub(crate) fn finish(&mut self, schedule: &mut Schedule) -> Option<Event> {
        self.hurry();
        let event = self.send(&[], schedule);
        match &mut self.state {
            State::Waiting(backlog) => backlog.is_last = true,
            State::Free | State::Over => self.shut_down(),
        }
        event
    }

    /// Goes on, if it was waiting for room in the socket.
    pub(crate) fn on_room(&mut self, schedule: &mut Schedule) -> Option<Event> {
        let State::Waiting(backlog) = &self.state else { return None };
        matches!(backlog.wait, Wait::Socket { .. }).then(|| self.send_backlog(schedule))?
    }

    /// Goes on, if it was waiting for a time that has come.
    pub(crate) fn on_time(&mut self, schedule: &mut Schedule) -> Option<Event> {
        let State::Waiting(backlog) = &self.state else { return None };
        let (Wait::Bandwidth(at) | Wait::Batch(at)) = backlog.wait else { return None };
        (at <= Instant::now()).then(|| self.send_backlog(schedule))?
    }

    fn send_backlog(&mut self, schedule: &mut Schedule) -> Option<Event> {
        let had_room = self.has_room();
        let State::Waiting(mut backlog) = std::mem::replace(&mut self.state, State::Free) else {
            unreachable!("the caller found a backlog");
        };
        let Some((sent, wait)) = self.offer(backlog.bytes.make_contiguous(), schedule) else {
            return self.break_off();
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
    fn offer(&mut self, bytes: &[u8], schedule: &mut Schedule) -> Option<(usize, Option<Wait>)> {
        let (allowed, more_at) = match &mut self.shaper {
            Some(it) => {
                it.allowance.ask(bytes.len(), schedule.shaping.shared.as_deref(), Instant::now())
            }
            None => (bytes.len(), None),
        };
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = match allowed {
            0 => 0,
            _ => taken(rustix::net::send(&self.stream, &bytes[..allowed], flags))?,
        };
        self.shaper.iter_mut().for_each(|shaper| shaper.allowance.spend(sent));
        let wait = match sent < allowed {
            true => Some(Wait::Socket { since: Instant::now() }),
            false => more_at.map(|at| self.await_time(Wait::Bandwidth, at, schedule)),
        };
        Some((sent, wait))
    }

    fn await_time(&self, wait: fn(Instant) -> Wait, at: Instant, schedule: &mut Schedule) -> Wait {
        schedule.timers.push(Reverse((at, self.id)));
        wait(at)
    }

    pub(crate) fn break_off(&mut self) -> Option<Event> {
        self.state = State::Over;
        Some(Event::Broken(self.id))
    }

    fn shut_down(&mut self) {
        // If it fails, the peer has gone and needs no telling.
        let _ = rustix::net::shutdown(&self.stream, Shutdown::Write);
        self.state = State::Over;
    }
}

/// How much a socket took. `None` if the connection is dead.
fn taken(outcome: Result<usize, Errno>) -> Option<usize> {
    match outcome {
        Ok(sent) => Some(sent),
        Err(Errno::AGAIN | Errno::INTR) => Some(0),
        Err(_) => None,
    }
}
