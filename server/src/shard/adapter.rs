//! The loop of the adapter's thread, which is a shard without logs or connections.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use millrace_core::Millis;
use millrace_io::{Net, NextTurn, Service};
use millrace_storage_adapters::{Adapter, Report, Reporter};

use super::{Channels, Mail, Milestone, read_clocks};

/// The adapter takes a turn at least this often.
const IDLE_MS: u64 = 1000;

/// How long writes in flight get to be confirmed when the broker stops. A publisher's write holds
/// up its own shard for longer, and a forwarded one is sent again after the next start.
const DRAIN_TIMEOUT_MS: u64 = 2000;

pub(crate) struct AdapterLoop {
    adapter: Adapter,
    channels: Channels,
    reports: mpsc::Receiver<Report>,
    started: Instant,
    /// The next milestone, and when it is reached at the latest.
    next_milestone: Option<(Milestone, Millis)>,
    has_given_up: bool,
}

impl AdapterLoop {
    /// Creates the queue from a backend's threads into the loop. The adapter's own limits bound it.
    pub(crate) fn reporter(channels: &Channels) -> (Reporter, mpsc::Receiver<Report>) {
        let ((sender, reports), wake) = (mpsc::channel(), channels.waker_fn());
        let reporter = move |report| {
            // The send fails only once the loop has ended.
            let _ = sender.send(report);
            wake();
        };
        (Arc::new(reporter), reports)
    }

    pub(crate) fn new(
        adapter: Adapter,
        channels: Channels,
        reports: mpsc::Receiver<Report>,
        started: Instant,
    ) -> Self {
        let next_milestone = Some((Milestone::Started, Millis(0)));
        Self { adapter, channels, reports, started, next_milestone, has_given_up: false }
    }
}

impl Service for AdapterLoop {
    fn turn(&mut self, _: &mut Net) -> NextTurn {
        let Self { adapter, channels, reports, next_milestone, .. } = self;
        let (clocks, _) = read_clocks(self.started);
        let now = clocks.steady;
        adapter.set_time(clocks);
        for mail in channels.mail() {
            match mail {
                Mail::Messages(messages) => adapter.core().receive(messages),
                Mail::Drain => {
                    adapter.drain();
                    *next_milestone = Some((Milestone::Drained, now.after(DRAIN_TIMEOUT_MS)));
                }
                Mail::Close => return NextTurn::Stop,
                _ => unreachable!("the adapter has neither logs nor connections"),
            }
        }
        reports.try_iter().for_each(|report| adapter.report(report));
        let due = adapter.turn();
        let all_passed_on = channels.pass_on(adapter.core());

        if let Some((milestone, _)) =
            next_milestone.take_if(|(_, at)| *at <= now || (adapter.is_idle() && all_passed_on))
        {
            channels.reach(milestone);
        }
        if let Some(error) = adapter.has_given_up()
            && !std::mem::replace(&mut self.has_given_up, true)
        {
            channels.give_up(anyhow!(
                "the backend stayed away for millrace.adapter.retry.count attempts: {error}"
            ));
        }
        match due.min(now.after(if all_passed_on { IDLE_MS } else { 1 })) {
            due if due <= now => NextTurn::Now,
            due => NextTurn::At(self.started + Duration::from_millis(due.0)),
        }
    }
}
