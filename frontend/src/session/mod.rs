//! One state machine for each protocol.
//!
//! A [`Session`] owns its parser and remembers how to answer its pending requests. Everything else
//! it borrows from a [`Context`]. It gets the core only in calls that are made while the core is not
//! running; from the others it can ask to be resumed.

mod any;
mod context;
mod event_stream;
mod http;
mod http_reader;
mod http_responses;
mod long_response;
mod multiplexed;
mod native;
mod table;
mod websocket;

use std::time::Duration;

use millrace_core::{
    Answer, ApiError, Caller, ConnectionId, ConsumerId, Delivery, EventBatch, FeedId, FeedNotice,
    InitialKind, LitePollId, Shard,
};

pub(crate) use self::any::AnySession;
pub(crate) use self::context::{Context, ShardState};
pub(crate) use self::table::{Entry, SessionTable};
use crate::api::{Format, NamedBlock};
use crate::forward::{ResponsePart, Signal};
use crate::transport::Transport;

pub(crate) type Core = Shard<Format>;

pub(crate) trait Session {
    /// Parses input and starts its requests. Returns how many bytes it used, and why it stopped. The
    /// unused bytes come again in the next call. A resumed session may be called with no input.
    ///
    /// It must return [`Flow::Blocked`] when the connection has no credit. If its messages carry no
    /// credential, it must first call [`review_login`], or it would act on rights that have ended.
    fn on_bytes(
        &mut self,
        input: &mut [u8],
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> (usize, Flow);

    /// Writes the core's answer to the request that the session started with `tag`.
    fn on_answer(
        &mut self,
        _tag: u64,
        _answer: Result<Answer, ApiError>,
        _cx: &mut Context<'_, impl Transport>,
    ) {
    }

    /// Handles anything else that arrives for the connection.
    fn on_push(&mut self, push: Push<'_>, cx: &mut Context<'_, impl Transport>);

    /// Reports an error that ends the connection, in whatever way the protocol has.
    fn on_error(&mut self, error: ApiError, cx: &mut Context<'_, impl Transport>);

    /// Checks timeouts and sends keep-alives, about once a second. `waited` is the time since
    /// `Connection::waiting_since`.
    fn on_tick(&mut self, waited: Duration, cx: &mut Context<'_, impl Transport>);

    /// Ends the connection unless it has work left. The client or the broker is leaving, and no
    /// request is pending. It is called again whenever the connection makes progress.
    fn on_wind_down(&mut self, cx: &mut Context<'_, impl Transport>);

    /// Handles a login that has expired, or that the reloaded rules refuse.
    fn on_login_lost(
        &mut self,
        error: ApiError,
        cx: &mut Context<'_, impl Transport>,
        _core: &mut Core,
    ) {
        cx.observe_error(&error, false);
        self.on_error(error, cx);
    }

    /// What the session has open in the core or the gateway.
    fn attachments(&self) -> Vec<Attachment>;

    /// How much incomplete input the parser holds.
    fn buffered_bytes(&self) -> usize {
        0
    }

    /// Whether a client may close its half of the connection and still wait for its answers.
    fn allows_half_close(&self) -> bool {
        false
    }

    /// Whether the session only waits for events. If so, it is closed when the client closes its half.
    fn is_waiting(&self) -> bool;
}

/// Why a session stopped taking input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// It has used all that it can, and needs more.
    NeedsInput,
    /// It must wait for an answer, or for the client to read.
    Blocked,
    /// It has handed the connection to another session, or has finished it.
    SessionEnded,
}

/// What arrives for a connection, other than input and the core's answers.
///
/// Deliveries and the events of most feeds are not here. Their [`Format`] says how to encode them,
/// so they are written without the session.
pub(crate) enum Push<'a> {
    /// A notice on the feed that has this format.
    Notice(Format, FeedNotice),
    /// The events of a document, of which so many are to be skipped.
    Events(EventBatch<'a>, usize),
    /// Events in the native encoding. The session writes into `prefix` what has to be sent before the
    /// block's body, or nothing if it does not want the block.
    Block { of: BlockOf<'a>, block: NamedBlock<'a>, prefix: &'a mut Vec<u8> },
    /// A stream of deliveries has ended with an error.
    StreamFailed(&'a ApiError),
    /// Another thread's response to the request with this tag, or the head of that response.
    Response(u64, ResponsePart),
    /// A later part of a stream from the gateway.
    Forwarded(ResponsePart),
    /// The connection has room for output again.
    Drained,
    /// The connection has wills, and is to be pinged.
    Heartbeat,
    /// The login is valid until this Unix millisecond. It comes each time the login is reviewed.
    LoginExpires(u64),
}

/// Where the events of a block belong.
#[derive(Clone, Copy)]
pub(crate) enum BlockOf<'a> {
    /// To the feed with this id.
    Feed(i64, Option<InitialKind>),
    /// To the stream that the subscribe with this id has opened. They are the first of these deliveries.
    Stream(i64, &'a [Delivery]),
}

/// Something that a session has open, and that ends with it.
#[derive(Clone, Copy)]
pub(crate) enum Attachment {
    Consumer(ConsumerId),
    Feed(FeedId),
    LitePoll(LitePollId),
    /// A request that the gateway has. One that `only_waits` changes nothing, like a poll.
    Forwarded {
        only_waits: bool,
    },
}

impl Attachment {
    fn only_waits(self) -> bool {
        !matches!(self, Self::Forwarded { only_waits: false })
    }

    pub(crate) fn close(self, conn: ConnectionId, core: &mut Core, shard: &mut ShardState) {
        match self {
            Self::Consumer(consumer) => core.hang_up(consumer),
            Self::Feed(feed) => core.close_feed(feed),
            Self::LitePoll(poll) => core.cancel_lite_poll(poll),
            Self::Forwarded { .. } => shard.signal_gateway(conn, Signal::Closed),
        }
    }

    fn set_rights(
        self,
        conn: ConnectionId,
        caller: &Caller,
        core: &mut Core,
        shard: &mut ShardState,
    ) {
        match self {
            Self::Consumer(consumer) => core.reauthorize_consumer(consumer, caller),
            Self::Feed(feed) => core.reauthorize_feed(feed, caller),
            Self::LitePoll(poll) => core.reauthorize_lite_poll(poll, caller),
            Self::Forwarded { .. } => {
                shard.signal_gateway(conn, Signal::RightsChanged(caller.clone()))
            }
        }
    }
}

/// Logs a connection in again if the rules have changed or its token has expired.
pub(crate) fn review_login(
    session: &mut impl Session,
    cx: &mut Context<'_, impl Transport>,
    core: &mut Core,
) {
    let Some(login) = cx.conn.login.current() else { return };
    if cx.shard.authenticator.is_current(login, cx.shard.now.unix_ms) {
        if let Some(at) = login.principal().expires_at() {
            session.on_push(Push::LoginExpires(at), cx);
        }
        return;
    }
    let credential = login.credential().clone();
    match cx.renew_login(credential.map(|bytes| bytes)) {
        Ok(true) => cx.apply_rights(session.attachments(), core),
        Ok(false) => {}
        Err(error) => {
            cx.conn.login.log_out();
            session.on_login_lost(error.into_error(), cx, core);
        }
    }
}
