//! Reads a feed on `/ws` at its own pace, and keeps the cursor from which to resume it.
//!
//! The delivery tracker does not wait for followers, so a scenario checks each one's position
//! itself.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::Client;
use crate::codec::multiplex::{self, Incoming, Op, Request};
use crate::codec::websocket::WebSocket;
use crate::plan::Plan;
use crate::recorder::Recorder;

const FEED_ID: usize = 1;
const SIDE_FEED_ID: usize = 2;

/// What a follower reads, and how far it has got.
#[derive(Clone, Default)]
pub(crate) struct FeedPosition {
    /// A topic with a single flow.
    pub topic: String,
    /// A second topic for the same connection, whose events are not checked.
    pub side_topic: Option<String>,
    pub wants_snapshot: bool,
    pub cursor: Option<String>,
    /// The sequence number expected next.
    pub next: u64,
}

pub(crate) struct Follower {
    pub position: FeedPosition,
    pub is_live: bool,
    /// How many bytes the socket has received.
    pub bytes: u64,
    pub snapshot_events: u64,
    socket: WebSocket,
    unconfirmed: usize,
}

impl Follower {
    pub(crate) fn new(plan: &Plan, position: FeedPosition, output: &mut Vec<u8>) -> Self {
        Self {
            socket: WebSocket::open(&plan.feeds.headers, multiplex::PATH, output),
            unconfirmed: 1 + usize::from(position.side_topic.is_some()),
            position,
            is_live: false,
            bytes: 0,
            snapshot_events: 0,
        }
    }

    fn open_feeds(&self, output: &mut Vec<u8>) {
        let FeedPosition { topic, side_topic, wants_snapshot: snapshot, cursor, .. } =
            &self.position;
        let feed = Request::Feed {
            id: FEED_ID,
            topic,
            subject: None,
            snapshot: *snapshot,
            after: cursor.as_deref(),
        };
        self.socket.send(&feed.to_json(), output);
        if let Some(topic) = side_topic {
            let feed = Request::Feed {
                id: SIDE_FEED_ID,
                topic,
                subject: None,
                snapshot: false,
                after: None,
            };
            self.socket.send(&feed.to_json(), output);
        }
    }
}

impl Client for Follower {
    fn receive(
        &mut self,
        input: &mut [u8],
        output: &mut Vec<u8>,
        recorder: &mut Recorder,
        _now: Duration,
    ) -> Result<()> {
        self.bytes += input.len() as u64;
        let was_open = self.socket.is_open();
        self.socket.receive(input, output, |bytes| {
            let (message, text) = Incoming::parse(bytes)?;
            match message.op {
                Op::Ok => self.unconfirmed = self.unconfirmed.saturating_sub(1),
                Op::Error | Op::Resync => bail!("the server broke off a feed: {text}"),
                _ if message.feed != Some(FEED_ID) => return Ok(()),
                Op::Event if message.kind == Some("snapshot") => self.snapshot_events += 1,
                Op::Event => {
                    let event = message.event.with_context(|| format!("no event in {text}"))?;
                    recorder.on_follower_event(event.get().as_bytes(), &mut self.position.next);
                }
                Op::Live => self.is_live = true,
                Op::Delivery | Op::Other => {}
            }
            if let Some(cursor) = message.cursor {
                cursor.clone_into(self.position.cursor.get_or_insert_default());
            }
            Ok(())
        })?;
        if !was_open && self.socket.is_open() {
            self.open_feeds(output);
        }
        Ok(())
    }

    fn is_waiting(&self) -> bool {
        self.unconfirmed > 0
    }

    /// Sends no close frame, to imitate a broken link.
    fn close(&self, _output: &mut Vec<u8>) {}
}
