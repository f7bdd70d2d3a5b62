//! Follows one topic as a feed, and checks what it is sent: from `live` on, each event of the log,
//! once and in order.

use std::collections::HashMap;

use fastrand::Rng;
use millrace_core::{
    Answer, Conn, Cursor, FeedId, FeedNotice, FeedRequest, Name, Offset, StoredEvent,
};

use super::{Client, Context, Phase};
use crate::coverage::Seen;
use crate::dice::Dice;
use crate::oracle::Oracle;
use crate::plan::Plan;
use crate::wire::Heard;

#[derive(Debug)]
pub(crate) enum FeedOutput {
    Events(Vec<StoredEvent>),
    Notice(FeedNotice),
}

pub(super) struct Feed {
    topic: Name,
    open: Option<Open>,
    /// When to open the feed, or once it is open, to stop reading for a while.
    next_at: u64,
    stall_ms: u64,
    /// The serial of the event that each cursor has named, in any run.
    cursors: HashMap<Cursor, u64>,
}

struct Open {
    conn: Conn,
    id: FeedId,
    /// The topic's newest event when the feed was asked for.
    head: Offset,
    /// Known once the feed is live.
    next: Option<Offset>,
}

impl Feed {
    pub(super) fn draw(plan: &Plan, rng: &mut Rng) -> Self {
        let topic = rng.pick(&plan.topics);
        Self {
            topic: if rng.percent(15) { topic.dead_letters() } else { topic },
            open: None,
            next_at: rng.u64(..500),
            stall_ms: rng.pick(&[0, 100, 1500]),
            cursors: HashMap::new(),
        }
    }

    fn on_event(&mut self, event: &StoredEvent, cx: &mut Context<'_>) {
        let next = self.open.as_mut().and_then(|open| open.next.as_mut());
        let next = next.expect("a feed is sent an event before `live`");
        assert_eq!(event.offset(), *next, "a feed of {:?} skips or repeats", self.topic);
        *next = next.next();
        let entry = cx.oracle.ledger.entry(&self.topic, event.offset());
        assert_eq!(event.json(), entry.json, "a feed is sent another event than was stored");
        let named = *self.cursors.entry(Cursor::after(event)).or_insert(entry.serial);
        assert_eq!(named, entry.serial, "one cursor names two events");
        cx.oracle.coverage.note(Seen::FeedEvent);
    }

    fn on_notice(&mut self, notice: FeedNotice, cx: &mut Context<'_>) {
        let open = self.open.as_mut().expect("only an open feed is sent anything");
        match notice {
            FeedNotice::Live(cursor) => {
                let offset = cursor.offset().expect("a feed is live at a place in its topic");
                let heads = open.head..=cx.oracle.ledger.head(&self.topic);
                assert!(heads.contains(&offset), "a feed is live at {offset}, not in {heads:?}");
                assert!(open.next.replace(offset.next()).is_none(), "a feed goes live twice");
            }
            FeedNotice::Resync(reason) => {
                assert!(
                    cx.plan.trims(),
                    "a feed must resync, for {reason:?}, where nothing is dropped"
                );
                cx.oracle.coverage.note(Seen::FeedResync);
                self.hang_up(cx);
            }
            FeedNotice::Ended(refusal) => {
                cx.oracle.check_refusal(&refusal);
                self.hang_up(cx);
            }
            other => panic!("a plain feed is sent {other:?}"),
        }
    }
}

impl Client for Feed {
    fn act(&mut self, cx: &mut Context<'_>) {
        if cx.now < self.next_at {
            return;
        }
        self.next_at = cx.within(400);
        let Some(Open { conn, .. }) = self.open else {
            let (conn, ticket) = (cx.connect(), cx.process.wire.ticket(cx.id));
            let id = cx.process.shard_of(conn).open_feed(
                ticket,
                conn,
                (),
                FeedRequest::new(self.topic.clone().into()),
            );
            let head = cx.oracle.ledger.head(&self.topic);
            return self.open = Some(Open { conn, id, head, next: None });
        };
        let until = cx.within(self.stall_ms);
        let connection = cx.process.wire.connection(conn);
        if connection.has_vanished {
            self.hang_up(cx);
        } else if cx.phase == Phase::Storm && connection.stalled_until + 50 < cx.now {
            connection.stalled_until = until;
        }
    }

    fn hear(&mut self, heard: Heard, cx: &mut Context<'_>) {
        match heard {
            Heard::Answer(_, Ok(Answer::Opened)) => {}
            Heard::Feed(FeedOutput::Notice(notice)) => self.on_notice(notice, cx),
            Heard::Feed(FeedOutput::Events(events)) => {
                events.iter().for_each(|event| self.on_event(event, cx));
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
        let (next, head) =
            (self.open.as_ref().and_then(|it| it.next), oracle.ledger.head(&self.topic));
        (next != Some(head.next()))
            .then(|| format!("a feed is at {next:?}, and its topic at {head}"))
    }
}
