//! A worker's polls or its stream, one at a time.

use fastrand::Rng;
use millrace_core::{Answer, Caller, ConnectionId, ConsumerId, DeliveryId};

use crate::clients::{Context, Phase};
use crate::coverage::Seen;
use crate::dice::Dice;
use crate::oracle::{MemberId, Moment};
use crate::wire::Heard;

pub(super) struct Intake {
    streams: bool,
    /// It connects again while the consumer that it hung up may still hold deliveries. Those then
    /// come after newer ones, so it cannot expect order.
    pub(super) is_hasty: bool,
    /// How long it may stay away between two polls.
    pause_ms: u64,
    open: Option<Open>,
    /// A poll that was hung up has yet to be answered.
    is_closing: bool,
    open_at: u64,
    hung_up_at: Option<u64>,
}

struct Open {
    member: MemberId,
    conn: ConnectionId,
    consumer: ConsumerId,
    max: usize,
    /// The next deliveries are fetched after this.
    asked: Moment,
}

impl Intake {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        Self {
            streams: rng.bool(),
            is_hasty: rng.percent(25),
            pause_ms: rng.pick(&[0, 20, 300]),
            open: None,
            is_closing: false,
            open_at: 0,
            hung_up_at: None,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.open.is_none() && !self.is_closing
    }

    pub(super) fn act(&mut self, member: MemberId, cx: &mut Context<'_>) {
        if let Some(Open { conn, .. }) = self.open {
            // It takes the server a moment to notice.
            if cx.process.wire.connection(conn).has_vanished && cx.rng.percent(5) {
                self.hang_up(cx);
            }
            return;
        }
        let is_clear = self.is_hasty || self.hung_up_at.is_none_or(|at| at < cx.quiet_at);
        if self.is_closing || cx.now < self.open_at || !is_clear {
            return;
        }
        let (conn, client) = (cx.connect(), cx.oracle.name_of(member).clone());
        let max = if self.streams { usize::MAX } else { cx.rng.pick(&[1, 3, 100, 100]) };
        let consumer = if self.streams {
            cx.process.shard_of(conn).open_stream(conn, (), &Caller::default(), client)
        } else {
            let (request_id, timeout_ms) =
                (cx.process.wire.request_id(cx.id), cx.rng.pick(&[0, 50, 2000]));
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
        self.open = Some(Open { member, conn, consumer, max, asked: cx.oracle.moment() });
    }

    pub(super) fn hang_up(&mut self, cx: &mut Context<'_>) {
        if let Some(Open { member, conn, consumer, .. }) = self.open.take() {
            tracing::debug!("{}: {:?} hangs up", cx.now, cx.id);
            cx.process.shard_of(conn).hang_up(consumer);
            cx.process.wire.close(conn);
            cx.oracle.on_hang_up(member);
            (self.is_closing, self.hung_up_at) = (!self.streams, Some(cx.now));
        }
    }

    /// Returns the deliveries that reach the worker, with their attempts.
    pub(super) fn hear(&mut self, heard: Heard, cx: &mut Context<'_>) -> Vec<(DeliveryId, u32)> {
        let (found, seen) = match heard {
            Heard::Deliveries(found) => (found, Seen::Streamed),
            Heard::Answer(_, Ok(Answer::Deliveries(found))) => (Ok(found), Seen::Polled),
            Heard::Answer(_, Err(refusal)) => (Err(refusal), Seen::Polled),
            other => panic!("a worker is sent {other:?}"),
        };
        let deliveries = found.as_deref().unwrap_or_default();
        let Some(open) = &mut self.open else {
            assert!(deliveries.is_empty(), "a poll that was hung up is sent deliveries");
            self.is_closing = false;
            return Vec::new();
        };
        assert!(deliveries.len() <= open.max, "a poll is sent more than its `max`");
        cx.oracle.coverage.add(seen, deliveries.len() as u64);
        deliveries.iter().for_each(|it| cx.oracle.on_delivery(open.member, it, open.asked));
        open.asked = cx.oracle.moment();

        let has_vanished = cx.process.wire.connection(open.conn).has_vanished;
        if !self.streams || found.is_err() {
            // Either ends with a hang-up that the shard has seen for itself.
            if has_vanished || self.streams {
                cx.oracle.on_hang_up(open.member);
                self.hung_up_at = Some(cx.now);
            }
            cx.process.wire.close(open.conn);
            self.open = None;
            let pause_ms = if cx.phase == Phase::Storm { self.pause_ms } else { 0 };
            self.open_at = cx.within(if found.is_err() { 250 } else { pause_ms });
        }
        deliveries.iter().filter(|_| !has_vanished).map(|it| (it.id, it.attempt)).collect()
    }

    pub(super) fn on_broker_gone(&mut self) {
        (self.open, self.is_closing, self.hung_up_at) = (None, false, None);
    }
}
