//! The messages that a front end exchanges with other threads.

use std::sync::Arc;

use millrace_core::{ApiError, ConnectionId, ShardId};

use crate::connection_list::ConnectionList;
use crate::forward::{GatewayMessage, ReplyAddress, ResponsePart};

/// A message for a shard's front end.
pub enum FrontendMessage {
    /// The check that a connection's login waited for has ended.
    LoginChecked(ConnectionId, Result<(), ApiError>),
    /// A page of the connection list, which this shard adds to or has asked for.
    ConnectionList(ConnectionList),
    /// The gateway's response to a forwarded request.
    Response(ReplyAddress, ResponsePart),
}

/// A message from a front end, with its destination.
pub enum Outgoing {
    /// For the front end of a shard, which may be the sender's.
    Shard(ShardId, FrontendMessage),
    /// For the gateway.
    Gateway(GatewayMessage),
}

/// Sends a message to one front end. It may block, so only helper threads call it.
pub type Notifier = Arc<dyn Fn(FrontendMessage) + Send + Sync>;
