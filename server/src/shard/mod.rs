//! One shard's loop. In each turn it:
//!
//! 1. takes its mail and reads its sockets, from which the front end starts requests in the core;
//! 2. runs the core, whose answers and events the front end encodes;
//! 3. passes on messages and disk jobs, and makes one send for each connection.
//!
//! Nothing in a turn blocks, and each step has a budget. The adapter, the relay, the multicast
//! thread and the gateway are shards without logs, and their loops use the same [`Channels`].

mod adapter;
mod channels;
mod gateway;
mod multicast;
mod relay;
mod sockets;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use millrace_core::{Millis, Now, Shard};
use millrace_frontend::{Format, Frontend, Port, RouteTable, ShardMetrics};
use millrace_io::{Accepted, Event, Net, NextTurn, Received, Service, SharedId};

pub(crate) use self::adapter::AdapterLoop;
pub(crate) use self::channels::{Channels, Mail, Milestone};
pub(crate) use self::gateway::GatewayMailboxes;
pub(crate) use self::multicast::{LineChange, MulticastLoop};
pub(crate) use self::relay::RelayLoop;
use self::sockets::{Sockets, connection_id};
use crate::security::Security;
use crate::state::ServerState;

/// The most that is read from one connection in one turn.
const READ_BYTES: usize = 64 << 10;

/// The most socket events in one turn. The rest keep their place for the next.
const EVENTS_MAX: usize = 1024;

/// How long a draining shard waits for its clients to read their last answers and close.
const DRAIN_TIMEOUT_MS: u64 = 1000;

pub(crate) struct ShardLoop {
    frontend: Frontend<SharedId>,
    channels: Channels,
    state: Arc<ServerState>,
    /// A copy that supplies the certificates of new connections.
    security: Security,
    metrics: Arc<ShardMetrics>,
    read_buffer: Box<[u8]>,
    started: Instant,
    turn_began: Instant,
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
        channels: Channels,
        state: Arc<ServerState>,
        routes: Arc<RouteTable>,
        started: Instant,
    ) -> Self {
        let metrics = Arc::clone(&state.metrics.shards[usize::from(channels.shard().0)]);
        let frontend = Frontend::new(
            channels.shard(),
            core,
            Arc::clone(&state.frontend_config),
            routes,
            state.authenticator(),
            state.shard_observer(Arc::clone(&metrics)),
            channels.notifier(),
        );
        Self {
            frontend,
            channels,
            security: state.security.get(),
            state,
            metrics,
            read_buffer: vec![0; READ_BYTES].into(),
            started,
            turn_began: started,
            phase: Phase::Starting,
        }
    }

    fn begin_turn(&mut self) -> Millis {
        let (now, instant) = read_clocks(self.started);
        self.turn_began = instant;
        self.frontend.begin_turn(now, instant);
        self.state.security.refresh(&mut self.security);
        now.steady
    }

    fn take_input(&mut self, net: &mut Net, now: Millis) {
        let Self { frontend, channels, state, security, read_buffer, phase, .. } = self;
        let sockets = &mut Sockets { net, open_connections: &state.connections };
        let mut jobs_done = 0;
        for mail in channels.mail() {
            match mail {
                Mail::Messages(messages) => frontend.core().receive(messages),
                Mail::Done(log, done) => {
                    jobs_done += 1;
                    frontend.core().complete(log, done);
                }
                Mail::Change(step, reports) => frontend.core().change(*step, reports),
                Mail::Connection(port, stream) => {
                    if let Err(error) = open(frontend, sockets.net, security, port, stream) {
                        state.connections.fetch_sub(1, Ordering::Relaxed);
                        tracing::debug!(%error, "a new connection is gone already");
                    }
                }
                Mail::Frontend(message) => frontend.on_message(*message, sockets),
                Mail::Gateway(_) | Mail::Lines(_) => {
                    unreachable!("this is for a thread without logs")
                }
                Mail::Drain => {
                    *phase = Phase::Draining { since: now };
                    frontend.drain(sockets);
                }
                Mail::Close => {
                    *phase = Phase::Closing;
                    frontend.core().close();
                }
            }
        }
        channels.on_jobs_done(jobs_done);
        for _ in 0..EVENTS_MAX {
            match frontend.takes_input().then(|| sockets.net.next_event()).flatten() {
                Some(Event::Readable(id)) => match sockets.net.receive(id, read_buffer) {
                    Received::Bytes(len) => {
                        frontend.on_bytes(connection_id(id), &mut read_buffer[..len], sockets)
                    }
                    Received::End => frontend.on_input_end(connection_id(id), sockets),
                    _ => frontend.close(connection_id(id), sockets),
                },
                Some(Event::Broken(id)) => frontend.close(connection_id(id), sockets),
                Some(Event::Drained(id)) => frontend.on_drained(connection_id(id), sockets),
                Some(Event::Backlog(id)) => frontend.on_backlog(connection_id(id), sockets),
                None => break,
            }
        }
        frontend.resume_yielded(sockets);
    }

    fn check_timeouts(&mut self, net: &mut Net) {
        self.frontend
            .check_timeouts(&mut Sockets { net, open_connections: &self.state.connections });
    }

    /// Returns when the core next has work.
    fn run_core(&mut self, net: &mut Net) -> Millis {
        self.frontend.run_core(&mut Sockets { net, open_connections: &self.state.connections })
    }

    /// Before a wide fan-out, waits a moment for input that follows closely, so that its events share
    /// the same sends. Returns whether any came.
    fn linger(&mut self, net: &mut Net, now: Millis) -> bool {
        let Some(linger) = net.linger() else { return false };
        let mut has_more = false;
        while self.frontend.takes_input()
            && linger.await_input(|| net.poll_within_turn() || self.channels.has_mail())
        {
            self.take_input(net, now);
            has_more = true;
        }
        has_more
    }

    fn respond(&mut self, net: &mut Net, now: Millis) -> NextTurn {
        self.check_timeouts(net);
        let mut due = self.run_core(net);
        let sockets = &mut Sockets { net, open_connections: &self.state.connections };
        if self.frontend.extend_turn(sockets) | self.linger(net, now) {
            due = self.run_core(net);
        }
        let has_more =
            self.frontend.end_turn(&mut Sockets { net, open_connections: &self.state.connections });

        // The other threads start on their share while this one sends.
        let all_passed_on = self.channels.pass_on(self.frontend.core())
            & self.channels.send(self.frontend.outgoing());
        net.flush();
        net.park_quiet_rings(self.turn_began);
        self.count_turn(net);

        if !all_passed_on {
            due = due.min(now.after(1));
        }
        let is_busy = has_more || due <= now;
        if self.advance_phase(now, !is_busy && all_passed_on) {
            NextTurn::Stop
        } else if is_busy {
            NextTurn::Now
        } else {
            NextTurn::At(self.started + Duration::from_millis(due.0))
        }
    }

    fn count_turn(&self, net: &Net) {
        let (traffic, totals) = (&self.metrics.traffic, net.totals());
        traffic.received_bytes.set(totals.received);
        traffic.sent_bytes.set(totals.sent);
        traffic.sends.set(totals.sends);
        traffic.closed_tls.set(totals.tls_failures);
        traffic.closed_rings.set(totals.ring_failures);
        self.metrics.turns.observe(self.turn_began.elapsed());
    }

    /// Returns whether the loop is over.
    fn advance_phase(&mut self, now: Millis, is_idle: bool) -> bool {
        match self.phase {
            // Every shard now knows where each client's subscriptions are, or has that in its mail.
            Phase::Starting if is_idle => {
                self.phase = Phase::Serving;
                self.channels.reach(Milestone::Started);
            }
            Phase::Draining { since }
                if !self.frontend.has_requests()
                    && (!self.frontend.has_connections()
                        || now >= since.after(DRAIN_TIMEOUT_MS)) =>
            {
                self.phase = Phase::Drained;
                self.channels.reach(Milestone::Drained);
            }
            _ => {}
        }
        self.phase == Phase::Closing && self.frontend.core().is_closed()
    }
}

impl Service for ShardLoop {
    fn turn(&mut self, net: &mut Net) -> NextTurn {
        let now = self.begin_turn();
        self.take_input(net, now);
        self.respond(net, now)
    }

    fn awaits_thread_on_same_core(&self) -> bool {
        self.channels.has_work_for_helpers_on(self.metrics.cpu, self.state.metrics.shards.len())
    }
}

/// Takes over an accepted socket.
fn open(
    frontend: &mut Frontend<SharedId>,
    net: &mut Net,
    security: &Security,
    port: Port,
    stream: Accepted,
) -> io::Result<()> {
    // A client of the Unix socket counts as one on loopback. No network lies between, so it has no TLS.
    let (peer, tls) = match stream.peer_addr()?.as_socket() {
        Some(peer) => (peer, security.tls.clone()),
        None => (SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), None),
    };
    let id = net.register(stream, tls)?;
    frontend.on_open(connection_id(id), port, peer);
    Ok(())
}

fn read_clocks(started: Instant) -> (Now, Instant) {
    let instant = Instant::now();
    let steady = Millis((instant - started).as_millis() as u64);
    let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    (Now { steady, unix_ms }, instant)
}
