//! Follows a feed. It stalls, hangs up, and comes back with its cursor or begins anew.

use fastrand::Rng;
use millrace_core::{
    Answer, ApiError, Caller, ConnectionId, ErrorCode, FeedId, FeedNotice, FeedRequest,
    InitialState, StateOptions,
};

use super::{Client, Context, Phase};
use crate::coverage::Seen;
use crate::dice::Dice;
use crate::interest::Interest;
use crate::oracle::{Oracle, Reading, Wish};
use crate::wire::Heard;

pub(super) struct Feed {
    reading: Reading,
    habits: Habits,
    open: Option<Open>,
    /// When to open the feed, or once it is open, to think of stalling or leaving.
    next_at: u64,
}

struct Habits {
    stall_ms: u64,
    /// How long it stays away once it has left.
    away_ms: u64,
    /// How often it stalls or leaves just as it is sent events, so in the middle of things.
    choke_percent: u8,
    leave_percent: u8,
    /// How often it comes back without its cursor.
    forget_percent: u8,
}

struct Open {
    conn: ConnectionId,
    id: FeedId,
    /// It has asked for the snapshot alone, and follows on from that with another feed.
    is_preface_only: bool,
}

impl Feed {
    pub(super) fn draw(interest: Interest, rng: &mut Rng) -> Self {
        let wish = Wish {
            interest,
            conflate: rng.percent(25),
            interval_ms: if rng.percent(20) { rng.pick(&[20, 300]) } else { 0 },
            heartbeat_ms: rng.pick(&[0, 0, 100]),
            state: StateOptions { is_partial: rng.percent(40), hears_expiry: rng.percent(60) },
        };
        Self {
            reading: Reading::new(wish),
            habits: Habits {
                stall_ms: rng.pick(&[0, 100, 1500]),
                away_ms: rng.pick(&[5, 300, 1500]),
                choke_percent: rng.pick(&[0, 5, 40]),
                leave_percent: rng.pick(&[0, 10, 50]),
                forget_percent: rng.pick(&[0, 20, 70]),
            },
            open: None,
            next_at: rng.u64(..500),
        }
    }

    fn open(&mut self, cx: &mut Context<'_>) {
        let logs = cx.process.logs_of(self.reading.interest().topic());
        let has_forgotten = cx.rng.percent(self.habits.forget_percent);
        let resumed = (!has_forgotten).then(|| self.reading.resume(&logs, cx.oracle)).flatten();
        let request = resumed.unwrap_or_else(|| {
            let history = cx.rng.pick(&[0, 0, 0, 0, 1, 3, 1000]);
            let initial = InitialState { snapshot: cx.rng.percent(70), history };
            let initial_only = initial == InitialState::SNAPSHOT && cx.rng.percent(20);
            FeedRequest { initial_only, ..self.reading.begin(&logs, initial, cx.oracle) }
        });
        tracing::debug!("{}: {:?} opens {request:?}", cx.now, cx.id);
        let (conn, request_id) = (cx.connect(), cx.process.wire.request_id(cx.id));
        cx.process.wire.connection(conn).pages_max = logs.len();
        let is_preface_only = request.initial_only;
        let id =
            cx.process.shard_of(conn).open_feed(request_id, conn, (), &Caller::default(), request);
        self.open = Some(Open { conn, id, is_preface_only });
    }

    /// Leaves, or else stops reading for a while.
    fn misbehave(&mut self, cx: &mut Context<'_>) {
        let Some(Open { conn, .. }) = self.open.as_ref().filter(|_| cx.phase == Phase::Storm)
        else {
            return;
        };
        let until = cx.within(self.habits.stall_ms);
        let connection = cx.process.wire.connection(*conn);
        if cx.rng.percent(self.habits.leave_percent) {
            connection.has_vanished = true;
        } else if connection.stalled_until < cx.now {
            connection.stalled_until = until;
        }
    }

    fn on_notice(&mut self, notice: FeedNotice, cx: &mut Context<'_>) {
        match notice {
            FeedNotice::Live(cursor) => {
                self.reading.on_live(cursor, cx.oracle);
                if self.open.as_ref().is_some_and(|open| open.is_preface_only) {
                    cx.oracle.coverage.note(Seen::SnapshotAlone);
                    self.hang_up(cx);
                }
            }
            FeedNotice::Position(cursor) => self.reading.on_position(cursor, cx.oracle),
            FeedNotice::Heartbeat(cursor) => self.reading.on_heartbeat(cursor, cx.oracle),
            FeedNotice::Stale => panic!("a feed is stale, though there is no backend"),
            FeedNotice::Resync(reason) => self.reading.on_resync(reason, cx.oracle),
            FeedNotice::Ended(refusal) => {
                cx.oracle.check_refusal(&refusal);
                self.on_refusal(&refusal, cx);
            }
        }
    }

    fn on_refusal(&mut self, refusal: &ApiError, cx: &mut Context<'_>) {
        if refusal.code == ErrorCode::SnapshotIncomplete {
            self.reading.on_incomplete();
        }
        self.hang_up(cx);
    }

    /// Whether it will never see what is sent from now on.
    fn has_vanished(&self, cx: &mut Context<'_>) -> bool {
        let open = self.open.as_ref().expect("only an open feed is sent anything");
        cx.process.wire.connection(open.conn).has_vanished
    }
}

impl Client for Feed {
    fn act(&mut self, cx: &mut Context<'_>) {
        if cx.now < self.next_at {
            return;
        }
        self.next_at = cx.within(400);
        match self.open {
            None => self.open(cx),
            Some(_) if self.has_vanished(cx) => {
                self.hang_up(cx);
                self.next_at = cx.within(self.habits.away_ms);
            }
            Some(_) => self.misbehave(cx),
        }
    }

    fn hear(&mut self, heard: Heard, cx: &mut Context<'_>) {
        match heard {
            Heard::Answer(_, Ok(Answer::Opened)) => {}
            Heard::Answer(_, Err(refusal)) => self.on_refusal(&refusal, cx),
            Heard::Notice(_) | Heard::Events(..) if self.has_vanished(cx) => {}
            Heard::Notice(notice) => self.on_notice(notice, cx),
            Heard::Events(mut events, kind) => {
                if cx.rng.percent(self.habits.choke_percent) {
                    self.misbehave(cx);
                }
                if self.has_vanished(cx) {
                    events.truncate(cx.rng.usize(..=events.len()));
                }
                self.reading.on_events(&events, kind, cx.oracle);
            }
            other => panic!("a feed is sent {other:?}"),
        }
    }

    fn hang_up(&mut self, cx: &mut Context<'_>) {
        if let Some(Open { conn, id, .. }) = self.open.take() {
            cx.process.shard_of(conn).close_feed(id);
            cx.process.wire.close(conn);
        }
    }

    fn on_broker_gone(&mut self) {
        self.open = None;
    }

    fn unfinished(&self, oracle: &Oracle) -> Option<String> {
        match self.open {
            Some(Open { is_preface_only: false, .. }) => self.reading.unfinished(oracle),
            _ => Some("a feed does not open".into()),
        }
    }
}
