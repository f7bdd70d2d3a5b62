//! How a worker receives deliveries: by polls or by a stream, with one open at a time.

use fastrand::Rng;
use millrace_core::{Answer, Caller, ConnectionId, ConsumerId, DeliveryId};

use crate::clients::{Context, Phase};
use crate::coverage::Case;
use crate::network::Output;
use crate::oracle::{MemberId, Moment};
use crate::random::RngExt;

pub(super) struct Consumer {
    streams: bool,
    /// The worker reconnects while its previous consumer may still hold deliveries. Those then
    /// arrive after newer ones, so their order is not checked.
    pub(super) reconnects_early: bool,
    /// The longest pause between two polls.
    pause_ms: u64,
    open: Option<Open>,
    /// A poll was disconnected and has not been answered yet.
    is_closing: bool,
    open_at: u64,
    disconnected_at: Option<u64>,
}

struct Open {
    member: MemberId,
    conn: ConnectionId,
    consumer: ConsumerId,
    max: usize,
    /// The broker fetches the next deliveries after this moment.
    requested: Moment,
}

impl Consumer {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        Self {
            streams: rng.bool(),
            reconnects_early: rng.percent(25),
            pause_ms: rng.pick(&[0, 20, 300]),
            open: None,
            is_closing: false,
            open_at: 0,
            disconnected_at: None,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.open.is_none() && !self.is_closing
    }

    pub(super) fn tick(&mut self, member: MemberId, cx: &mut Context<'_>) {
        if let Some(Open { conn, .. }) = self.open {
            // The server takes a moment to notice that the client is gone.
            if cx.process.network.connection(conn).has_vanished && cx.rng.percent(5) {
                self.disconnect(cx);
            }
            return;
        }
        let is_clear =
            self.reconnects_early || self.disconnected_at.is_none_or(|at| at < cx.quiet_at);
        if self.is_closing || cx.now < self.open_at || !is_clear {
            return;
        }
        let (conn, client) = (cx.connect(), cx.oracle.group_model.name_of(member).clone());
        let max = if self.streams { usize::MAX } else { cx.rng.pick(&[1, 3, 100, 100]) };
        let consumer = if self.streams {
            cx.process.shard_of(conn).open_stream(conn, (), &Caller::default(), client)
        } else {
            let (request_id, timeout_ms) =
                (cx.process.network.request_id(cx.id), cx.rng.pick(&[0, 50, 2000]));
            cx.process.shard_of(conn).poll(
                request_id,
                conn,
                &Caller::default(),
                client,
                max,
                timeout_ms,
            )
        };
        tracing::debug!("{}: {:?} opens {consumer:?} for {member:?}", cx.now, cx.id);
        self.open = Some(Open { member, conn, consumer, max, requested: cx.oracle.clock.moment() });
    }

    pub(super) fn disconnect(&mut self, cx: &mut Context<'_>) {
        if let Some(Open { member, conn, consumer, .. }) = self.open.take() {
            tracing::debug!("{}: {:?} disconnects", cx.now, cx.id);
            cx.process.shard_of(conn).hang_up(consumer);
            cx.process.network.close(conn);
            cx.oracle.group_model.on_disconnect(member);
            (self.is_closing, self.disconnected_at) = (!self.streams, Some(cx.now));
        }
    }

    /// Returns the id and attempt number of each delivery that reaches the worker.
    pub(super) fn receive(
        &mut self,
        output: Output,
        cx: &mut Context<'_>,
    ) -> Vec<(DeliveryId, u32)> {
        let (found, case) = match output {
            Output::Deliveries(found) => (found, Case::Streamed),
            Output::Answer(_, Ok(Answer::Deliveries(found))) => (Ok(found), Case::Polled),
            Output::Answer(_, Err(error)) => (Err(error), Case::Polled),
            other => panic!("a worker is sent {other:?}"),
        };
        let deliveries = found.as_deref().unwrap_or_default();
        let Some(open) = &mut self.open else {
            assert!(deliveries.is_empty(), "a poll that was disconnected is sent deliveries");
            self.is_closing = false;
            return Vec::new();
        };
        assert!(deliveries.len() <= open.max, "a poll is sent more than its `max`");
        cx.oracle.coverage.add(case, deliveries.len() as u64);
        deliveries
            .iter()
            .for_each(|it| cx.oracle.deliveries().on_delivery(open.member, it, open.requested));
        open.requested = cx.oracle.clock.moment();

        let has_vanished = cx.process.network.connection(open.conn).has_vanished;
        if !self.streams || found.is_err() {
            // The shard has ended this poll or stream itself, so it needs no call to close it.
            if has_vanished || self.streams {
                cx.oracle.group_model.on_disconnect(open.member);
                self.disconnected_at = Some(cx.now);
            }
            cx.process.network.close(open.conn);
            self.open = None;
            let pause_ms = if cx.phase == Phase::Faults { self.pause_ms } else { 0 };
            self.open_at = cx.within(if found.is_err() { 250 } else { pause_ms });
        }
        deliveries.iter().filter(|_| !has_vanished).map(|it| (it.id, it.attempt)).collect()
    }

    pub(super) fn on_broker_gone(&mut self) {
        (self.open, self.is_closing, self.disconnected_at) = (None, false, None);
    }
}
