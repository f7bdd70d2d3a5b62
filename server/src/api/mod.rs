//! What requests mean and how answers look. Nothing here touches a socket or keeps state: a request
//! becomes an [`Action`], and an answer becomes bytes.

mod admin;
mod answers;
mod examples;
mod failure;
mod feed;
mod fields;
mod gate;
mod messages;
mod push;
mod requests;
mod routes;
mod upgrade;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub(crate) use admin::{Figures, Traffic};
pub(crate) use answers::{Shape, http_answer, ws_answer};
pub(crate) use failure::Failure;
pub(crate) use gate::allowed_origin;
pub(crate) use messages::{Op, feed_message, multiplexed_message, stream_message};
use millrace_core::{Broker, FeedRequest, Name, Request};
pub(crate) use push::Format;
pub(crate) use routes::{body_bytes_max, route};
pub(crate) use upgrade::Transport;

use crate::settings::Settings;

pub(crate) const JSON: &str = "application/json";

/// What is the same for every request.
pub(crate) struct Site {
    pub(crate) settings: Settings,
    pub(crate) broker: Arc<Broker>,
    pub(crate) figures: Figures,
    /// Open connections, on all shards.
    pub(crate) connections: AtomicUsize,
}

/// Which routes a listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Traffic,
    Admin,
}

/// What an HTTP request comes to.
pub(crate) enum Action {
    Respond(Reply),
    Request(Request, Shape),
    Poll {
        client: Name,
        max: usize,
        timeout_ms: u64,
    },
    /// A refusal that is held back a moment: EventMesh's SDK polls again at once after any status.
    RefuseSlowly(Failure),
    Stream {
        client: Name,
        transport: Transport,
    },
    Feed {
        request: Box<FeedRequest>,
        transport: Transport,
    },
    Multiplex(Transport),
}

/// An HTTP response with a body.
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: &'static [(&'static str, &'static str)],
    /// The value of `Next-After`, with which a listing goes on.
    pub(crate) next_after: Option<u64>,
    pub(crate) content_type: &'static str,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    fn json(status: u16, body: Vec<u8>) -> Self {
        Self { status, headers: &[], next_after: None, content_type: JSON, body }
    }
}

/// Appends text as a JSON string.
fn write_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("writing to a vector cannot fail");
}

/// Appends pieces of JSON that need no escaping.
fn write_all(out: &mut Vec<u8>, pieces: &[&str]) {
    pieces.iter().for_each(|piece| out.extend_from_slice(piece.as_bytes()));
}
