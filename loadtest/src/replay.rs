//! A reader that keeps the server busy with reads from its log.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::client::{FeedPosition, Follower};
use crate::clock::Clock;
use crate::connection::Connection;
use crate::plan::Plan;
use crate::recorder::Recorder;

/// A faster replay would show the generator's delays, and not the server's.
const REPLAY_BYTES_PER_STEP: usize = 16 << 10;
const REPLAY_STEP: Duration = Duration::from_millis(1);

/// Reads the backlog from its beginning at a steady rate, again and again.
pub(crate) struct Replay<'a> {
    plan: &'a Plan,
    clock: Clock,
    beginning: FeedPosition,
    connection: Connection<Follower>,
    buffer: Box<[u8]>,
    started: Duration,
    due: Duration,
    earlier_bytes: u64,
}

impl<'a> Replay<'a> {
    pub(crate) fn start(plan: &'a Plan, beginning: FeedPosition, clock: Clock) -> Result<Self> {
        Ok(Self {
            plan,
            clock,
            connection: Connection::follow(plan, beginning.clone())?,
            beginning,
            buffer: vec![0; REPLAY_BYTES_PER_STEP].into(),
            started: clock.now(),
            due: Duration::ZERO,
            earlier_bytes: 0,
        })
    }

    pub(crate) fn step(&mut self, recorder: &mut Recorder, now: Duration) -> Result<()> {
        if now < self.due {
            return Ok(());
        }
        self.due = now + REPLAY_STEP;
        // The replayed events are checked, but do not count as measured traffic.
        let counts = recorder.window.counts;
        self.connection.read(&mut self.buffer, recorder, self.clock).context("the replay")?;
        recorder.window.counts = counts;
        if self.connection.client.is_live {
            self.earlier_bytes += self.connection.client.bytes;
            self.connection = Connection::follow(self.plan, self.beginning.clone())?;
        }
        self.connection.flush()
    }

    pub(crate) fn bytes_per_second(&self) -> f64 {
        let bytes = self.earlier_bytes + self.connection.client.bytes;
        bytes as f64 / (self.clock.now() - self.started).as_secs_f64()
    }
}
