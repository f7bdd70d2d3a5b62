//! `/ws`: any number of requests, feeds and subscriptions on one WebSocket. The native protocol has
//! the same commands.

mod feeds;
mod wills;

use foldhash::{HashMap, HashSet};
use millrace_core::{Answer, ApiError, ConsumerId, ErrorCode, Name, Request};
use millrace_protocol::native::{Head, WholeEvent};
use slab::Slab;

use self::feeds::{Editing, OpenFeed};
use super::websocket::{BINARY_ERROR, Subprotocol};
use super::{Attachment, Context, Core, Flow};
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
    /// The open feeds and demands, by the id that the client gave each.
    feeds: HashMap<i64, OpenFeed>,
    /// A command whose watch list takes several turns to read. No other is read meanwhile.
    editing: Option<Box<Editing>>,
    /// One stream of deliveries for each `clientId` that has subscribed on this socket, with the id of
    /// the subscribe that opened it.
    streams: HashMap<Name, (ConsumerId, i64)>,
    /// The `clientId`s whose first subscribe is pending.
    subscribing: HashSet<Name>,
    /// The changes that answers have called for. They wait until the core is not running.
    stream_changes: Vec<StreamChange>,
    /// How many messages with the op `request` or `update` are unanswered. They take no credit while they wait.
    waiting_count: usize,
    /// The expiry that the client was last warned of.
    warned_of: Option<u64>,
}

struct Pending {
    /// The message's `id`. A message without one is answered only if it fails.
    id: Option<i64>,
    kind: AnswerKind,
    sequel: Sequel,
}

/// What there is to do when a request is answered.
enum Sequel {
    Nothing,
    /// If it has succeeded.
    Stream(StreamChange),
    /// If it has failed, the feed with this id is not open.
    Feed(i64),
    /// The update has taken so much memory while it waited.
    Update(usize),
    /// If it has succeeded, the topic has none of the connection's first so many wills.
    Withdrawal(Name, u64),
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

    fn read_kept(&mut self, cx: &mut Context<'_, impl Transport>, core: &mut Core) -> Flow {
        if self.editing.is_some() { self.continue_editing(cx, core) } else { Flow::NeedsInput }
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
        let Pending { id, kind, sequel } = self.pending.remove(tag as usize);
        match (sequel, answer.is_ok()) {
            (Sequel::Stream(change), true) => {
                self.stream_changes.push(change);
                cx.shard.schedule(cx.conn);
            }
            (Sequel::Stream(StreamChange::Open(client, _)), false) => {
                _ = self.subscribing.remove(&client)
            }
            (Sequel::Feed(feed), false) => _ = self.remove_feed(feed, cx),
            (Sequel::Update(bytes), _) => {
                self.waiting_count -= 1;
                cx.release_memory(bytes);
            }
            (Sequel::Withdrawal(topic, will_count), true) => {
                wills::on_withdrawn(&topic, will_count, cx)
            }
            _ => {}
        }
        self.waiting_count -= usize::from(matches!(kind, AnswerKind::RequestReply));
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
        let (pending, feeds, streams, subscribing, stream_changes, waiting_count, warned_of) =
            Default::default();
        Self {
            framing,
            pending,
            feeds,
            editing: None,
            streams,
            subscribing,
            stream_changes,
            waiting_count,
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
                let sequel = self.admit(id, &request)?.map_or(Sequel::Nothing, Sequel::Stream);
                let tag = self.pending.insert(Pending { id, kind, sequel });
                cx.submit(tag as u64, bytes, request, core);
            }
            Op::Feed { id: feed, request, subjects } => {
                self.start_feed(feed, request, subjects, bytes, cx, core)?
            }
            Op::Update { feed, subjects, interval_ms } => {
                self.start_update(id, feed, (subjects, interval_ms), cx, core)?
            }
            Op::Demand { id: feed, topic } => self.open_demand(feed, topic, cx, core)?,
            Op::Will(will) => self.leave_will(id, *will, bytes, cx, core)?,
            Op::Withdraw { topic } => self.withdraw_wills(id, topic, bytes, cx, core),
            Op::Cancel { feed } if let Some(stream) = self.remove_stream(feed) => {
                core.hang_up(stream);
                self.answer_now(id, Ok(Answer::Count(1)), cx);
            }
            Op::Cancel { feed } => {
                core.close_feed(self.remove_feed(feed, cx).ok_or_else(ApiError::unknown_feed)?);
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

    fn check_waiting(&self) -> Result<(), ApiError> {
        check_limit(
            self.waiting_count,
            REQUESTS_WAITING_MAX,
            "requests waiting for a reply, or updates waiting for their feeds",
        )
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
                self.check_waiting()?;
                self.waiting_count += 1;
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
