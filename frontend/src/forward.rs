//! The messages between a shard and the gateway.
//!
//! A shard reads and authenticates every HTTP request, and forwards those of the gateway's routes.
//! The gateway answers each with exactly one [`ResponsePart::Whole`] or [`ResponsePart::StreamHead`],
//! also when the client has gone. A connection has at most one forwarded request at a time.

use millrace_core::{Caller, ConnectionId, RequestId, ShardId};

use crate::auth::Principal;
use crate::response::{ErrorFormat, Response};

/// A message from a shard to the gateway.
pub enum GatewayMessage {
    /// An authenticated request.
    Request(ReplyAddress, Box<(Principal, HttpRequest)>),
    /// Something has happened to the connection of a forwarded request.
    Signal(ShardId, ConnectionId, Signal),
}

/// An HTTP request that owns its parts. It may hold a credential, so it is not `Debug`.
pub struct HttpRequest {
    /// The number that the gateway gave the route's handler.
    pub handler: usize,
    /// How the route renders an error.
    pub error_format: ErrorFormat,
    /// The variable segments of the path, decoded.
    pub params: Vec<String>,
    /// The query, still percent-encoded.
    pub query: String,
    /// The headers whose values are text.
    pub headers: Vec<(String, String)>,
    /// The body, decompressed.
    pub body: Vec<u8>,
    /// Whether it arrived on the admin port.
    pub is_from_operator: bool,
}

/// Where the response to a forwarded request goes.
#[derive(Clone, Copy, Debug)]
pub struct ReplyAddress {
    /// The shard that read the request.
    pub shard: ShardId,
    /// The connection on that shard.
    pub conn: ConnectionId,
    /// The request that the first part of the response answers.
    pub request_id: RequestId,
}

/// A response to a forwarded request, or a part of one.
pub enum ResponsePart {
    /// The whole response.
    Whole(Box<Response>),
    /// The head of a stream of server-sent events.
    StreamHead,
    /// Encoded events of that stream. The shard asks for more with [`Signal::HasRoom`].
    Events(Vec<u8>),
    /// The end of the stream.
    StreamEnd,
}

/// What has happened to the connection of a forwarded request.
pub enum Signal {
    /// The client has read enough of its stream to be sent more.
    HasRoom,
    /// The client's rights have changed to these.
    RightsChanged(Caller),
    /// The client has gone.
    Closed,
}
