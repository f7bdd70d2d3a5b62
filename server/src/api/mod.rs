//! What requests mean and how answers look. Nothing here touches a socket or keeps state: a request
//! becomes an [`Action`], and an answer becomes bytes.

mod admin;
mod answers;
mod descriptions;
mod failure;
mod feed;
mod gate;
mod known;
mod lite;
mod messages;
mod pages;
mod publish;
mod push;
mod requests;
mod routes;
mod traffic;
mod upgrade;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub(crate) use answers::{Shape, http_answer, ws_answer};
pub(crate) use descriptions::prepare_descriptions;
pub(crate) use failure::Failure;
pub(crate) use gate::{allowed_origin, check_gateway_token, credential, operator};
pub(crate) use messages::{Op, feed_message, multiplexed_message, stream_message};
use millrace_bridges::eventmesh::Inquiry;
use millrace_core::lite::LitePoll;
use millrace_core::{Broker, FeedRequest, Name, Request};
use millrace_telemetry::Outbox;
pub(crate) use push::{Format, write_expiring};
pub(crate) use routes::{Target, route};
pub(crate) use upgrade::Transport;

use crate::access::Passwords;
use crate::audit::Audit;
use crate::figures::Figures;
use crate::guards::InForce;
use crate::settings::Settings;

pub(crate) const JSON: &str = "application/json";

/// What is the same for every request.
pub(crate) struct Site {
    pub(crate) settings: Settings,
    pub(crate) broker: Arc<Broker>,
    pub(crate) figures: Figures,
    /// Open connections, on all shards.
    pub(crate) connections: AtomicUsize,
    pub(crate) guards: InForce,
    pub(crate) passwords: Passwords,
    pub(crate) audit: Audit,
    pub(crate) otlp: Option<Outbox>,
    pub(crate) cluster: Option<Arc<millrace_cluster::Status>>,
}

impl Site {
    pub(crate) fn is_tracing(&self) -> bool {
        self.otlp.is_some() || self.settings.traces_topic.is_some()
    }
}

/// Which routes a listener serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Traffic,
    Admin,
    A2a,
}

/// What an HTTP request comes to.
pub(crate) enum Action {
    Respond(Reply),
    Refuse(Failure),
    Request(Request, Shape),
    Poll {
        client: Name,
        max: usize,
        timeout_ms: u64,
    },
    PollLite(Box<LitePoll>, Shape),
    /// The bridge answers it.
    Visit {
        inquiry: Box<Inquiry>,
        is_publish: bool,
        /// If that is with a stream, whether the client knows chunks.
        chunked: bool,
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
    /// Lists connections, from this place on.
    Census {
        from: u64,
        max: usize,
    },
}

/// An HTTP response with a body.
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: &'static [(&'static str, &'static str)],
    /// One more, whose value is the broker's own.
    pub(crate) header: Option<(&'static str, String)>,
    pub(crate) content_type: &'static str,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    fn json(status: u16, body: Vec<u8>) -> Self {
        Self { status, headers: &[], header: None, content_type: JSON, body }
    }

    pub(crate) fn of(body: &serde_json::Value) -> Self {
        Self::json(200, body.to_string().into())
    }

    /// Says with which `after` a listing goes on, if it may.
    pub(crate) fn continued_by(self, after: Option<impl ToString>) -> Self {
        Self { header: after.map(|after| ("Next-After", after.to_string())), ..self }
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
