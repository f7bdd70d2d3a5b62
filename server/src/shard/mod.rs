//! One shard's loop. Each turn it:
//!
//! 1. takes its mail and reads its sockets, which starts requests in the core (`input`, and then
//!    `http` or `websocket`);
//! 2. lets the core run, which writes answers and events (`output`);
//! 3. passes on messages and disk jobs (`wiring`), and makes one send per connection.
//!
//! Nothing in a turn blocks, and each part has a budget.

mod adapter;
mod bridge;
mod census;
mod connection;
mod doorman;
mod http;
mod input;
mod output;
mod relay;
mod session;
mod sweep;
#[cfg(test)]
mod tests;
mod traces;
mod visits;
mod websocket;
mod wiring;
mod witness;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use millrace_core::{Millis, Now, Parser, Shard};
use millrace_io::{Event, Net, Next, Service};

pub(crate) use self::adapter::AdapterLoop;
pub(crate) use self::bridge::BridgeLines;
use self::connection::Connections;
pub(crate) use self::doorman::Doorman;
use self::input::Input;
use self::output::{Encodings, Output};
pub(crate) use self::relay::RelayLoop;
use self::sweep::Sweep;
pub(crate) use self::wiring::{Mail, Milestone, Wiring};
use crate::api::{Format, Site};

/// The most that one connection has read in one turn.
const READ_BYTES: usize = 64 << 10;

/// The most socket events in one turn. The rest keep their place for the next.
const EVENTS_MAX: usize = 1024;

/// How long a drained shard waits for its clients to read their last answers and hang up.
const FAREWELL_MS: u64 = 1000;

pub(crate) struct ShardLoop {
    core: Shard<Format>,
    wiring: Wiring,
    connections: Connections,
    encodings: Encodings,
    parser: Parser,
    read_buffer: Box<[u8]>,
    sweep: Sweep,
    started: Instant,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    Serving,
    Draining { since: Millis },
    Drained,
    Closing,
}

impl ShardLoop {
    pub(crate) fn new(
        core: Shard<Format>,
        wiring: Wiring,
        site: Arc<Site>,
        started: Instant,
    ) -> Self {
        Self {
            core,
            sweep: Sweep::new(&site.settings),
            connections: Connections::new(site, &wiring),
            wiring,
            encodings: Encodings::default(),
            parser: Parser::default(),
            read_buffer: vec![0; READ_BYTES].into(),
            started,
            phase: Phase::Starting,
        }
    }

    fn read_clocks(&mut self) -> Millis {
        let (now, instant) = read_clocks(self.started);
        self.core.set_time(now);
        self.connections.begin_turn(now, instant);
        now.steady
    }

    fn take_input(&mut self, net: &mut Net, now: Millis) {
        let Self { core, wiring, connections, parser, read_buffer, sweep, phase, .. } = self;
        let mut input = Input { core, net, connections, parser };
        for mail in wiring.mail() {
            match mail {
                Mail::Messages(messages) => input.core.receive(messages),
                Mail::Done(log, done) => input.core.complete(log, done),
                Mail::Connection(port, stream) => input.connections.adopt(input.net, port, stream),
                Mail::Verified(id, is_right) => input.on_verified(id, is_right),
                Mail::Census(census) => input.on_census(*census),
                Mail::FromBridge(mail) => input.on_utterance(mail.0, mail.1),
                Mail::ToBridge(_) => unreachable!("a shard is not the bridge"),
                Mail::Drain => {
                    *phase = Phase::Draining { since: now };
                    input.drain();
                }
                Mail::Close => {
                    *phase = Phase::Closing;
                    input.core.close();
                }
            }
        }
        for _ in 0..EVENTS_MAX {
            match input.net.next_event() {
                Some(Event::Readable(id)) => input.read(id, read_buffer),
                Some(Event::Broken(id)) => input.close(id),
                Some(Event::Drained(id)) => {
                    input.resume(id);
                    input.core.drained(connection::conn_of(id));
                    input.offer_room(id);
                }
                None => break,
            }
        }
        sweep.run(&mut input, now);
    }

    /// Returns whether the loop is over.
    fn advance_phase(&mut self, now: Millis, is_idle: bool) -> bool {
        match self.phase {
            // Every shard now knows where each client's subscriptions are, or has it in its mail.
            Phase::Starting if is_idle => {
                self.phase = Phase::Serving;
                self.wiring.reach(Milestone::Started);
            }
            Phase::Draining { since }
                if !self.connections.has_requests()
                    && (self.connections.is_empty() || now.0 >= since.0 + FAREWELL_MS) =>
            {
                self.phase = Phase::Drained;
                self.wiring.reach(Milestone::Drained);
            }
            _ => {}
        }
        self.phase == Phase::Closing && self.core.is_closed()
    }

    /// Returns when it next has work.
    fn run_core(&mut self, net: &mut Net) -> Millis {
        let mut output =
            Output { net, connections: &mut self.connections, encodings: &mut self.encodings };
        let refusal_due = output.send_due_refusals();
        self.core.turn(&mut output).min(refusal_due.unwrap_or(Millis(u64::MAX)))
    }

    /// Before a wide fan-out, takes in what follows closely. Returns whether anything did.
    fn gather(&mut self, net: &mut Net, now: Millis) -> bool {
        let Some(linger) = net.linger() else { return false };
        let mut has_more = false;
        while linger.await_input(|| net.look_again() || self.wiring.has_mail()) {
            self.take_input(net, now);
            has_more = true;
        }
        has_more
    }

    fn respond(&mut self, net: &mut Net, now: Millis) -> Next {
        let mut core_due = self.run_core(net);
        if self.gather(net, now) {
            core_due = self.run_core(net);
        }
        let mut input = Input {
            core: &mut self.core,
            net,
            connections: &mut self.connections,
            parser: &mut self.parser,
        };
        let followed_up = input.follow_up() | input.publish_traces();

        // Other threads start on their share while this one sends.
        let all_passed_on =
            self.wiring.pass_on(&mut self.core) & self.wiring.post(&mut self.connections.outgoing);
        net.flush();
        self.connections.end_turn(net.totals());

        let retry_due = (!all_passed_on).then_some(Millis(now.0 + 1));
        let due = retry_due.into_iter().fold(core_due.min(self.sweep.due()), Millis::min);
        let is_busy = followed_up || due <= now;
        if self.advance_phase(now, !is_busy && all_passed_on) {
            Next::Stop
        } else if is_busy {
            Next::Now
        } else {
            Next::At(self.started + Duration::from_millis(due.0))
        }
    }
}

impl Service for ShardLoop {
    fn turn(&mut self, net: &mut Net) -> Next {
        let now = self.read_clocks();
        self.take_input(net, now);
        self.respond(net, now)
    }
}

fn read_clocks(started: Instant) -> (Now, Instant) {
    let (instant, unix) = (
        Instant::now(),
        SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
    );
    (
        Now {
            steady: Millis((instant - started).as_millis() as u64),
            unix_ms: unix.as_millis() as u64,
        },
        instant,
    )
}
