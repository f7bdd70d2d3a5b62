//! What requests mean and how answers look. Nothing here knows a connection: a request becomes an
//! [`Action`], and an answer becomes bytes.

mod admin;
mod admin_rows;
mod answers;
mod blocks;
mod call;
mod cors;
mod descriptions;
mod feed;
mod format;
mod framing;
mod known_fields;
mod list_edit;
mod lite;
mod messages;
mod publish;
mod requests;
mod router;
mod routes;
mod traffic;
mod upgrade;

use millrace_core::lite::LitePoll;
use millrace_core::{ApiError, FeedRequest, Name, Request};

pub(crate) use self::admin_rows::RowFormat;
pub(crate) use self::answers::{AnswerKind, http_answer, ws_answer};
pub(crate) use self::blocks::{Blocks, NamedBlock};
pub(crate) use self::cors::allowed_origin;
pub use self::format::Format;
pub(crate) use self::format::{write_body, write_expiring};
pub use self::framing::Framing;
pub(crate) use self::list_edit::{ListEdit, STEP_WORK as LIST_STEP_WORK};
pub(crate) use self::messages::{Op, WillOp, feed_message, multiplexed_message, stream_message};
pub(crate) use self::publish::LargeBatch;
pub(crate) use self::requests::{extension_by, nack_with};
pub(crate) use self::router::RouteMatch;
pub use self::router::{Route, RouteKind, RouteTable};
pub(crate) use self::upgrade::Upgrade;
use crate::forward::HttpRequest;
use crate::response::Response;

/// What a route's handler asks the session to do.
pub(crate) enum Action {
    Respond(Response),
    /// Responds with an error after a pause, because EventMesh's SDK polls again at once after any status.
    RefuseLater(ApiError),
    /// Starts a request in the core.
    Request(Request, AnswerKind),
    /// Has the body read as a batch, over several turns.
    ReadBatch(Box<LargeBatch>),
    /// Publishes that batch, each of whose events has passed the front end's checks.
    PublishChecked(Request, AnswerKind),
    Poll {
        client: Name,
        max: usize,
        timeout_ms: u64,
    },
    PollLite(Box<LitePoll>, AnswerKind),
    /// Has the gateway respond.
    Forward {
        request: Box<HttpRequest>,
        is_publish: bool,
        only_waits: bool,
        /// Whether the client takes a stream in chunks.
        chunked: bool,
    },
    /// Streams a client's deliveries.
    Stream {
        client: Name,
        upgrade: Upgrade,
    },
    /// Streams the events of a feed or a snapshot, once the core has opened it.
    Feed {
        request: Box<FeedRequest>,
        upgrade: Upgrade,
    },
    /// Switches to the protocol of `/ws`, or to the native one.
    Multiplex(Upgrade),
    /// Lists up to `max` connections, starting at the page token `from`.
    ListConnections {
        from: u64,
        max: usize,
    },
}

impl Action {
    /// Whether it may wait long or answer at length, and so must not run beside other requests.
    pub(crate) fn is_exclusive(&self) -> bool {
        match self {
            Self::Respond(_) | Self::PublishChecked(..) => false,
            Self::Request(request, _) => {
                matches!(
                    request,
                    Request::RequestReply { .. }
                        | Request::BrowseDeadLetters { .. }
                        | Request::List(_)
                )
            }
            _ => true,
        }
    }
}
