//! `/ws`: any number of requests, feeds and subscriptions on one WebSocket. The native protocol has
//! the same commands.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};
use millrace_core::{Answer, ApiError, ConsumerId, ErrorCode, FeedId, Name, Request};
use millrace_protocol::native::{Head, WholeEvent};
use slab::Slab;

use super::websocket::{BINARY_ERROR, Subprotocol};
use super::{Attachment, Context, Core};
use crate::api::{self, AnswerKind, Format, Framing, Op};
use crate::auth::Credential;
use crate::transport::Transport;

const CLIENT_IDS_MAX: usize = 1024;
const REQUESTS_WAITING_MAX: usize = 1024;

/// A client is warned this long before its token expires.
const EXPIRY_WARNING_MS: u64 = 60_000;

pub(crate) struct Multiplexed {
    framing: Framing,
    /// The unanswered requests. The key is the request's tag.
    pending: Slab<Pending>,
    /// The open feeds, by the id that the client gave each.
    feeds: HashMap<i64, OpenFeed>,
    /// One stream of deliveries for each `clientId` that has subscribed on this socket, with the id of
    /// the subscribe that opened it.
    streams: HashMap<Name, (ConsumerId, i64)>,
    /// The `clientId`s whose first subscribe is pending.
    subscribing: HashSet<Name>,
    /// The changes that answers have called for. They wait until the core is not running.
    stream_changes: Vec<StreamChange>,
    /// How many messages with the op `request` wait for their reply.
    awaiting_reply: usize,
    /// The expiry that the client was last warned of.
    warned_of: Option<u64>,
}

struct OpenFeed {
    id: FeedId,
    memory_bytes: usize,
    /// In the native protocol, the head of the last event that it was sent.
    head: Option<Box<Head>>,
}

struct Pending {
    /// The message's `id`. A message without one is answered only if it fails.
    id: Option<i64>,
    kind: AnswerKind,
    on_success: Option<StreamChange>,
}

enum StreamChange {
    /// It has the id of the subscribe.
    Open(Name, i64),
    Close(Name),
}

impl Subprotocol for Multiplexed {
    fn on_text(&mut self, text: &str, cx: &mut Context<'_, impl Transport>, core: &mut Core) {
        self.on_command(text, None, cx, core);
    }

    fn on_binary(&mut self, _: &[u8], cx: &mut Context<'_, impl Transport>) {
        let error = ApiError::parameter(BINARY_ERROR);
        cx.observe_error(&error, false);
        self.answer_now(None, Err(error), cx);
    }

    fn on_resume(&mut self, cx: &mut Context<'_, impl Transport>, core: &mut Core) {
        for change in self.stream_changes.drain(..) {
            match change {
                StreamChange::Open(client, feed) => {
                    let (conn, format) =
                        (cx.conn.id, Format::Multiplexed { feed, framing: self.framing });
                    self.subscribing.remove(&client);
                    let open = |client: &Name| {
                        (core.open_stream(conn, format, cx.caller(), client.clone()), feed)
                    };
                    self.streams.entry(client).or_insert_with_key(open);
                    cx.transport.shape(conn, true);
                }
                StreamChange::Close(client) => {
                    if let Some((stream, _)) = self.streams.remove(&client) {
                        core.hang_up(stream);
                    }
                }
            }
        }
    }

    fn on_answer(
        &mut self,
        tag: u64,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        let Pending { id, kind, on_success } = self.pending.remove(tag as usize);
        match on_success {
            Some(change) if answer.is_ok() => {
                self.stream_changes.push(change);
                cx.shard.schedule(cx.conn);
            }
            Some(StreamChange::Open(client, _)) => _ = self.subscribing.remove(&client),
            Some(StreamChange::Close(_)) | None => {}
        }
        match (&kind, id) {
            (AnswerKind::Plain, Some(feed)) if answer.is_err() => _ = self.remove_feed(feed, cx),
            (AnswerKind::RequestReply, _) => self.awaiting_reply -= 1,
            _ => {}
        }
        let (config, is_awaited) = (cx.config, id.is_some() || answer.is_err());
        cx.write(|out| api::ws_answer(out, self.framing, config, id, &kind, answer));
        if is_awaited {
            cx.transport.end_batch(cx.conn.id);
        }
    }

    fn on_feed_end(&mut self, format: Format, cx: &mut Context<'_, impl Transport>) {
        if let Format::Multiplexed { feed, .. } = format {
            self.remove_feed(feed, cx);
        }
    }

    fn on_login_expires(&mut self, unix_ms: u64, cx: &mut Context<'_, impl Transport>) {
        let left_ms = unix_ms - cx.shard.now.unix_ms;
        if left_ms > EXPIRY_WARNING_MS {
            self.warned_of = None;
        } else if self.warned_of.replace(unix_ms) != Some(unix_ms) {
            cx.write_now(|out| api::write_expiring(out, self.framing, left_ms));
        }
    }

    fn attachments(&self) -> Vec<Attachment> {
        let feeds = self.feeds.values().map(|feed| Attachment::Feed(feed.id));
        feeds
            .chain(self.streams.values().map(|(stream, _)| Attachment::Consumer(*stream)))
            .collect()
    }

    fn is_waiting(&self) -> bool {
        false
    }
}

impl Multiplexed {
    pub(super) fn new(framing: Framing) -> Self {
        let (pending, feeds, streams, subscribing, stream_changes, awaiting_reply, warned_of) =
            Default::default();
        Self {
            framing,
            pending,
            feeds,
            streams,
            subscribing,
            stream_changes,
            awaiting_reply,
            warned_of,
        }
    }

    pub(super) fn on_command(
        &mut self,
        json: &str,
        attached: Option<WholeEvent<'_>>,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) {
        let bytes =
            json.len() + attached.map_or(0, |it| it.attributes.bytes() + it.data.bytes.len());
        let (id, op) = api::multiplexed_message(
            &mut cx.shard.parser,
            json,
            attached,
            cx.config.event_bytes_max(),
        );
        self.execute(id, op, bytes, cx, core);
    }

    /// Starts a command of so many `bytes`, or refuses it.
    pub(super) fn execute(
        &mut self,
        id: Option<i64>,
        op: Result<Op, ApiError>,
        bytes: usize,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) {
        let is_bad_event =
            matches!(op, Err(ApiError { code: ErrorCode::InvalidEvent | ErrorCode::TooLarge, .. }));
        if let Err(error) = op.and_then(|op| self.start(id, op, bytes, cx, core)) {
            cx.observe_error(&error, is_bad_event);
            cx.charge_refusal(bytes);
            self.answer_now(id, Err(error), cx);
        }
    }

    /// Where the head of a feed's last event is kept, if the feed is open.
    pub(super) fn head_of(&mut self, feed: i64) -> Option<&mut Option<Box<Head>>> {
        self.feeds.get_mut(&feed).map(|feed| &mut feed.head)
    }

    fn start(
        &mut self,
        id: Option<i64>,
        op: Op,
        bytes: usize,
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        match op {
            Op::Request(request, kind) => {
                let on_success = self.admit(id, &request)?;
                let tag = self.pending.insert(Pending { id, kind, on_success });
                cx.submit(tag as u64, bytes, request, core);
            }
            Op::Feed { id: feed, request } => {
                let what = "feeds (millrace.connection.feeds.max)";
                let max = cx.config.connection_feeds_max.load(Relaxed);
                check_limit(self.feeds.len(), max, what)?;
                if self.feeds.contains_key(&feed) {
                    let message = "id names a feed that is open; cancel that first";
                    return Err(ApiError::new(ErrorCode::Conflict, message));
                }
                let memory_bytes = cx.admit_feed(&request, core)?;
                let tag =
                    self.pending.insert(Pending { id, kind: AnswerKind::Plain, on_success: None });
                let format = Format::Multiplexed { feed, framing: self.framing };
                let opened = cx.open_feed(tag as u64, bytes, format, *request, core);
                self.feeds.insert(feed, OpenFeed { id: opened, memory_bytes, head: None });
                // The socket counts as a reader only from its first feed or subscription on.
                cx.transport.shape(cx.conn.id, true);
            }
            Op::Cancel { feed } if let Some(stream) = self.remove_stream(feed) => {
                core.hang_up(stream);
                self.answer_now(id, Ok(Answer::Count(1)), cx);
            }
            Op::Cancel { feed } => {
                let unknown =
                    || ApiError::new(ErrorCode::UnknownFeed, "feed names none that is open");
                core.close_feed(self.remove_feed(feed, cx).ok_or_else(unknown)?);
                self.answer_now(id, Ok(Answer::Count(1)), cx);
            }
            Op::Auth { token } => {
                if cx.shard.authenticator.has_policy() {
                    let header = format!("Bearer {token}");
                    let renewed = cx.renew_login(Credential::Header(header.as_bytes()));
                    // Messages cannot wait for a key to be fetched, but the next attempt will find it.
                    if renewed.map_err(|error| error.check_in_background())? {
                        cx.apply_rights(self.attachments(), core);
                    }
                }
                self.answer_now(id, Ok(Answer::Count(1)), cx);
            }
        }
        Ok(())
    }

    fn remove_feed(&mut self, id: i64, cx: &mut Context<'_, impl Transport>) -> Option<FeedId> {
        let feed = self.feeds.remove(&id)?;
        cx.release_memory(feed.memory_bytes);
        Some(feed.id)
    }

    /// In the native protocol, a stream of deliveries can be cancelled like a feed.
    fn remove_stream(&mut self, id: i64) -> Option<ConsumerId> {
        (!self.framing.is_text() && !self.feeds.contains_key(&id)).then_some(())?;
        self.streams
            .extract_if(|_, (_, opened_by)| *opened_by == id)
            .next()
            .map(|(_, (stream, _))| stream)
    }

    fn answer_now(
        &self,
        id: Option<i64>,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        let config = cx.config;
        cx.write_now(|out| {
            api::ws_answer(out, self.framing, config, id, &AnswerKind::Plain, answer)
        });
    }

    /// Counts a request against the socket's limits. Returns the change that its success calls for.
    fn admit(
        &mut self,
        id: Option<i64>,
        request: &Request,
    ) -> Result<Option<StreamChange>, ApiError> {
        Ok(match request {
            Request::Subscribe(subscription) => {
                let client = &subscription.client;
                if !self.streams.contains_key(client) && !self.subscribing.contains(client) {
                    let count = self.streams.len() + self.subscribing.len();
                    check_limit(count, CLIENT_IDS_MAX, "clientIds")?;
                    self.subscribing.insert(client.clone());
                }
                // Even a stream that is open may be about to be closed by a pending unsubscribe.
                Some(StreamChange::Open(client.clone(), id.unwrap_or(0)))
            }
            Request::Unsubscribe { client, topics: None } => {
                Some(StreamChange::Close(client.clone()))
            }
            Request::RequestReply { .. } => {
                let what = "requests waiting for a reply";
                check_limit(self.awaiting_reply, REQUESTS_WAITING_MAX, what)?;
                self.awaiting_reply += 1;
                None
            }
            _ => None,
        })
    }
}

fn check_limit(count: usize, max: usize, what: &str) -> Result<(), ApiError> {
    if count < max {
        Ok(())
    } else {
        Err(ApiError::new(ErrorCode::LimitReached, format!("a connection may have {max} {what}")))
    }
}
