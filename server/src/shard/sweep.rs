//! Timeouts, keep-alives and changed rights. None needs to be exact, so instead of a timer for each connection, the
//! shard walks over all of them about once a second, a slice at a time.

use std::time::Duration;

use millrace_core::Millis;
use millrace_io::SocketId;

use super::connection::Protocol;
use super::input::Input;
use crate::api::Failure;
use crate::settings::Settings;

const STEP_MS: u64 = 100;
const ROUND_MS_MAX: u64 = 1000;

/// A body that arrives at least this fast is never late, however large it is.
const SLOWEST_BYTES_PER_MS: usize = 64;

/// How long a client gets to read its last answer and hang up.
const LINGER: Duration = Duration::from_secs(10);

pub(super) struct Sweep {
    due: Millis,
    next_slot: usize,
    steps_per_round: usize,
}

impl Sweep {
    pub(super) fn new(settings: &Settings) -> Self {
        let Settings {
            http_request_timeout,
            http_idle_timeout,
            keepalive_interval,
            stall_timeout,
            ..
        } = *settings;
        let shortest =
            http_request_timeout.min(http_idle_timeout).min(keepalive_interval).min(stall_timeout);
        let round_ms = (shortest.as_millis() as u64 / 4).clamp(STEP_MS, ROUND_MS_MAX);
        Self { due: Millis(0), next_slot: 0, steps_per_round: (round_ms / STEP_MS) as usize }
    }

    pub(super) fn due(&self) -> Millis {
        self.due
    }

    pub(super) fn run(&mut self, input: &mut Input<'_>, now: Millis) {
        if now < self.due {
            return;
        }
        self.due = Millis(now.0 + STEP_MS);
        let slots = input.connections.slots();
        for _ in 0..slots.div_ceil(self.steps_per_round) {
            self.next_slot = (self.next_slot + 1) % slots;
            if let Some(id) = input.connections.id_in(self.next_slot) {
                input.review(id);
                check(input, id, now);
            }
        }
    }
}

fn check(input: &mut Input<'_>, id: SocketId, now: Millis) {
    let Settings {
        http_request_timeout, http_idle_timeout, keepalive_interval, stall_timeout, ..
    } = input.connections.site.settings;
    let connection = input.connections.get(id).expect("the caller found it");
    if let Some(since) = input.net.stalled_since(id) {
        // Its other waits begin when it has read what it was sent.
        connection.since = now;
        if since.elapsed() >= stall_timeout {
            input.connections.figures.traffic.closed_stalled.add(1);
            input.close(id);
        }
        return;
    }
    let waited = Duration::from_millis(now.0 - connection.since.0);
    match &connection.protocol {
        Protocol::Http(http) if http.is_mid_request => {
            if waited
                >= http_request_timeout
                    + Duration::from_millis((http.buffered() / SLOWEST_BYTES_PER_MS) as u64)
            {
                input.connections.figures.traffic.closed_timeout.add(1);
                let message = "the request did not arrive within millrace.http.request.timeout";
                input.fail(id, Failure::new(408, "request_timeout", message));
            }
        }
        Protocol::Http(http) if !http.owes_answers() && waited >= http_idle_timeout => {
            input.connections.figures.traffic.closed_timeout.add(1);
            input.close(id);
        }
        Protocol::Closing if waited >= LINGER => input.close(id),
        _ => {
            if let Some(format) = connection.format().filter(|_| waited >= keepalive_interval) {
                connection.since = now;
                input.net.write(id, |out| format.write_keep_alive(out));
            }
        }
    }
}
