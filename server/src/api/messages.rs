//! What clients send on the three kinds of WebSocket.

use millrace_core::{Draft, FeedRequest, Fields, Parser, Refusal, Request, Topics, missing};

use super::Shape;
use super::requests::{self, Parsed};

/// A message on `/ws`.
pub(crate) enum Op {
    Request(Request, Shape),
    Feed { id: i64, request: Box<FeedRequest> },
    Cancel { feed: i64 },
    Auth { token: String },
}

/// Returns the message's `id` even when it refuses the rest.
pub(crate) fn multiplexed_message(
    parser: &mut Parser,
    text: &str,
    event_bytes_max: usize,
) -> (Option<i64>, Result<Op, Refusal>) {
    let fields = parser.parse(text.as_bytes()).and_then(Fields::of_object);
    let id = |fields: &Fields<'_>| fields.json("id").map(|id| id.raw().parse()).transpose();
    match fields.map(|fields| (id(&fields), fields)) {
        Ok((Ok(id), fields)) => (id, op(&fields, id, event_bytes_max)),
        Ok((Err(_), _)) => (None, Err(Refusal::parameter("id must be a 64-bit integer"))),
        Err(refusal) => (None, Err(refusal)),
    }
}

fn op(fields: &Fields<'_>, id: Option<i64>, event_bytes_max: usize) -> Result<Op, Refusal> {
    let event = || requests::event(fields, event_bytes_max);
    let (request, shape) = match &*fields.required("op")? {
        "publish" => requests::publish(fields.topic()?, event()?)?,
        "subscribe" => requests::subscribe(fields)?,
        "unsubscribe" => requests::unsubscribe(fields)?,
        "ack" => requests::ack(fields)?,
        "nack" => requests::nack(fields)?,
        "request" => {
            id.ok_or_else(|| missing("id")).and_then(|_| requests::ask(fields, event()?))?
        }
        "reply" => requests::reply(fields, event_bytes_max)?,
        "feed" => {
            return Ok(Op::Feed {
                id: id.ok_or_else(|| missing("id"))?,
                request: Box::new(super::feed::feed(fields, None)?),
            });
        }
        "cancel" => {
            return Ok(Op::Cancel {
                feed: fields.number("feed", i64::MIN..=i64::MAX)?.ok_or_else(|| missing("feed"))?,
            });
        }
        "auth" => return Ok(Op::Auth { token: fields.required("token")?.into_owned() }),
        _ => {
            let ops =
                "publish, feed, cancel, subscribe, unsubscribe, ack, nack, request, reply, auth";
            return Err(Refusal::parameter(format!("op must be one of {ops}")));
        }
    };
    Ok(Op::Request(request, shape))
}

/// A message on `/feed` is an event for its topic.
pub(crate) fn feed_message(
    parser: &mut Parser,
    text: &str,
    topics: &Topics,
    event_bytes_max: usize,
) -> Parsed {
    let topic = topics
        .single()
        .ok_or_else(|| Refusal::parameter("a feed on a pattern has no topic to publish to"))?;
    requests::publish(topic.clone(), Draft::new(parser.parse(text.as_bytes())?, event_bytes_max)?)
}

/// A message on `/events/stream` is an ack or a nack. EventMesh ignores anything else.
pub(crate) fn stream_message(parser: &mut Parser, text: &str) -> Option<(Request, Shape)> {
    let fields = Fields::of_body(parser, text.as_bytes()).ok()?;
    match &*fields.required("type").ok()? {
        "ack" => requests::ack(&fields).ok(),
        "nack" => requests::nack(&fields).ok(),
        _ => None,
    }
}
