//! The messages of Millrace's multiplexed WebSocket.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub(crate) const PATH: &str = "/ws";

/// A publish request as far as its `event`, which is spliced in rather than serialised.
pub(crate) fn publish_head(topic: &str) -> String {
    format!(r#"{{"op":"publish","topic":"{topic}","event":"#)
}

/// Ends what [`publish_head`] began.
pub(crate) fn write_publish_tail(id: usize, request: &mut Vec<u8>) {
    request.extend_from_slice(br#","id":"#);
    request.extend_from_slice(itoa::Buffer::new().format(id).as_bytes());
    request.push(b'}');
}

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub(crate) enum Request<'a> {
    Subscribe {
        id: usize,
        client_id: &'a str,
        topic: &'a str,
        mode: &'a str,
        group: &'a str,
    },
    Unsubscribe {
        id: usize,
        client_id: &'a str,
        topic: &'a str,
    },
    Ack {
        id: usize,
        delivery_ids: &'a [String],
    },
    Feed {
        id: usize,
        topic: &'a str,
        subject: Option<&'a str>,
        snapshot: bool,
        after: Option<&'a str>,
    },
}

impl Request<'_> {
    pub(crate) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a request holds only strings and scalars")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Op {
    Ok,
    Error,
    Delivery,
    Event,
    Live,
    Resync,
    #[serde(other)]
    Other,
}

/// Any message from the server. This is not a tagged enum, because serde cannot borrow a `RawValue`
/// in one.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Incoming<'a> {
    pub op: Op,
    pub id: Option<usize>,
    pub count: Option<u64>,
    pub delivery_id: Option<String>,
    pub feed: Option<usize>,
    pub kind: Option<&'a str>,
    pub cursor: Option<&'a str>,
    #[serde(borrow)]
    pub event: Option<&'a RawValue>,
}

impl<'a> Incoming<'a> {
    /// Also returns the message's text, for use in errors.
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<(Self, &'a str)> {
        let text = str::from_utf8(bytes).context("the server sent a binary message")?;
        let unreadable = || format!("cannot read the message {text}");
        Ok((serde_json::from_str(text).with_context(unreadable)?, text))
    }
}
