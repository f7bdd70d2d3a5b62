//! A client that reads a feed. It stalls, disconnects, and reconnects with or without its cursor.

use fastrand::Rng;
use millrace_core::{
    Answer, ApiError, Caller, ConnectionId, ErrorCode, FeedId, FeedNotice, FeedRequest,
    InitialState, StateOptions,
};

use super::{Client, Context, Phase};
use crate::coverage::Case;
use crate::interest::Interest;
use crate::network::Output;
use crate::oracle::{Oracle, ReaderModel, ReaderOptions};
use crate::random::RngExt;

pub(super) struct Feed {
    model: ReaderModel,
    behaviour: Behaviour,
    open: Option<Open>,
    /// When to open the feed or, once it is open, to decide whether to stall or disconnect.
    next_at: u64,
}

struct Behaviour {
    stall_ms: u64,
    /// The longest time between a disconnect and the next connect.
    away_ms: u64,
    /// How often the reader stalls or disconnects while it is being sent a batch of events.
    interrupt_percent: u8,
    leave_percent: u8,
    /// How often the reader reconnects without its cursor.
    forget_percent: u8,
}

struct Open {
    conn: ConnectionId,
    id: FeedId,
    /// The reader asked for the snapshot alone, and continues from its cursor with another feed.
    is_initial_only: bool,
}

impl Feed {
    pub(super) fn draw(interest: Interest, rng: &mut Rng) -> Self {
        let options = ReaderOptions {
            interest,
            conflate: rng.percent(25),
            interval_ms: if rng.percent(20) { rng.pick(&[20, 300]) } else { 0 },
            heartbeat_ms: rng.pick(&[0, 0, 100]),
            state: StateOptions { is_partial: rng.percent(40), resyncs_on_expiry: rng.percent(60) },
        };
        Self {
            model: ReaderModel::new(options),
            behaviour: Behaviour {
                stall_ms: rng.pick(&[0, 100, 1500]),
                away_ms: rng.pick(&[5, 300, 1500]),
                interrupt_percent: rng.pick(&[0, 5, 40]),
                leave_percent: rng.pick(&[0, 10, 50]),
                forget_percent: rng.pick(&[0, 20, 70]),
            },
            open: None,
            next_at: rng.u64(..500),
        }
    }

    fn open(&mut self, cx: &mut Context<'_>) {
        let logs = cx.process.logs_of(&self.model.interest().topics());
        let has_forgotten = cx.rng.percent(self.behaviour.forget_percent);
        let resumed = (!has_forgotten).then(|| self.model.resume(&logs, cx.oracle)).flatten();
        let request = resumed.unwrap_or_else(|| {
            let history = cx.rng.pick(&[0, 0, 0, 0, 1, 3, 1000]);
            let initial = InitialState { snapshot: cx.rng.percent(70), history };
            let initial_only = initial == InitialState::SNAPSHOT && cx.rng.percent(20);
            FeedRequest { initial_only, ..self.model.begin(&logs, initial, cx.oracle) }
        });
        tracing::debug!("{}: {:?} opens {request:?}", cx.now, cx.id);
        let (conn, request_id) = (cx.connect(), cx.process.network.request_id(cx.id));
        cx.process.network.connection(conn).pages_max = logs.len();
        let is_initial_only = request.initial_only;
        let id =
            cx.process.shard_of(conn).open_feed(request_id, conn, (), &Caller::default(), request);
        self.open = Some(Open { conn, id, is_initial_only });
    }

    /// Disconnects, or stops reading for a while.
    fn misbehave(&mut self, cx: &mut Context<'_>) {
        let Some(Open { conn, .. }) = self.open.as_ref().filter(|_| cx.phase == Phase::Faults)
        else {
            return;
        };
        let until = cx.within(self.behaviour.stall_ms);
        let connection = cx.process.network.connection(*conn);
        if cx.rng.percent(self.behaviour.leave_percent) {
            connection.has_vanished = true;
        } else if connection.stalled_until < cx.now {
            connection.stalled_until = until;
        }
    }

    fn on_notice(&mut self, notice: FeedNotice, cx: &mut Context<'_>) {
        match notice {
            FeedNotice::Live(cursor) => {
                self.model.on_live(cursor, cx.oracle);
                if self.open.as_ref().is_some_and(|open| open.is_initial_only) {
                    cx.oracle.coverage.record(Case::SnapshotAlone);
                    self.disconnect(cx);
                }
            }
            FeedNotice::Position(cursor) => self.model.on_position(cursor, cx.oracle),
            FeedNotice::Heartbeat(cursor) => self.model.on_heartbeat(cursor, cx.oracle),
            FeedNotice::Stale => panic!("a feed is stale, though there is no backend"),
            FeedNotice::Demand { .. } => panic!("a feed is told of demand"),
            FeedNotice::Resync(reason) => self.model.on_resync(reason, cx.oracle),
            FeedNotice::Ended(error) => {
                cx.oracle.check_error(&error);
                self.on_error(&error, cx);
            }
        }
    }

    fn on_error(&mut self, error: &ApiError, cx: &mut Context<'_>) {
        if error.code == ErrorCode::SnapshotIncomplete {
            self.model.on_incomplete();
        }
        self.disconnect(cx);
    }

    /// Whether the client is gone, so that it will not see what the shard sends from now on.
    fn has_vanished(&self, cx: &mut Context<'_>) -> bool {
        let open = self.open.as_ref().expect("only an open feed is sent anything");
        cx.process.network.connection(open.conn).has_vanished
    }
}

impl Client for Feed {
    fn tick(&mut self, cx: &mut Context<'_>) {
        if cx.now < self.next_at {
            return;
        }
        self.next_at = cx.within(400);
        match self.open {
            None => self.open(cx),
            Some(_) if self.has_vanished(cx) => {
                self.disconnect(cx);
                self.next_at = cx.within(self.behaviour.away_ms);
            }
            Some(_) => self.misbehave(cx),
        }
    }

    fn receive(&mut self, output: Output, cx: &mut Context<'_>) {
        match output {
            Output::Answer(_, Ok(Answer::Opened)) => {}
            Output::Answer(_, Err(error)) => self.on_error(&error, cx),
            Output::Notice(_) | Output::Events(..) if self.has_vanished(cx) => {}
            Output::Notice(notice) => self.on_notice(notice, cx),
            Output::Events(mut events, kind) => {
                if cx.rng.percent(self.behaviour.interrupt_percent) {
                    self.misbehave(cx);
                }
                if self.has_vanished(cx) {
                    events.truncate(cx.rng.usize(..=events.len()));
                }
                self.model.on_events(&events, kind, cx.oracle);
            }
            other => panic!("a feed is sent {other:?}"),
        }
    }

    fn disconnect(&mut self, cx: &mut Context<'_>) {
        if let Some(Open { conn, id, .. }) = self.open.take() {
            cx.process.shard_of(conn).close_feed(id);
            cx.process.network.close(conn);
        }
    }

    fn on_broker_gone(&mut self) {
        self.open = None;
    }

    fn unfinished(&self, oracle: &Oracle) -> Option<String> {
        match self.open {
            Some(Open { is_initial_only: false, .. }) => self.model.unfinished(oracle),
            _ => Some("a feed does not open".into()),
        }
    }
}
