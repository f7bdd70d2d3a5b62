//! Parses what clients send on the three kinds of WebSocket.

use std::sync::LazyLock;

use millrace_core::{
    ApiError, EventBuf, Events, FeedRequest, Fields, Name, Parser, Request, Topics, missing,
};
use millrace_protocol::native::WholeEvent;

use super::descriptions::ASYNC_API;
use super::known_fields::{KnownFields, Strictness};
use super::requests::{self, Parsed};
use super::{AnswerKind, ListEdit, feed};

const OPS: [&str; 15] = [
    "publish",
    "feed",
    "cancel",
    "subscribe",
    "unsubscribe",
    "ack",
    "nack",
    "extend",
    "request",
    "reply",
    "auth",
    "update",
    "demand",
    "will",
    "withdraw",
];

/// The fields of each of [`OPS`].
pub(super) static KNOWN_FIELDS: LazyLock<[KnownFields; OPS.len()]> =
    LazyLock::new(|| OPS.map(|op| known(op, Strictness::Strict)));

fn known(op: &str, strictness: Strictness) -> KnownFields {
    KnownFields::of_message(
        &ASYNC_API,
        &ASYNC_API["channels"]["ws"]["messages"][op]["payload"],
        strictness,
    )
}

/// A message on `/ws`.
pub(crate) enum Op {
    Request(Request, AnswerKind),
    /// The request still lacks its `subjects`.
    Feed {
        id: i64,
        request: Box<FeedRequest>,
        subjects: Option<Box<ListEdit>>,
    },
    Update {
        feed: i64,
        subjects: Option<Box<ListEdit>>,
        interval_ms: Option<u32>,
    },
    Demand {
        id: i64,
        topic: Name,
    },
    Cancel {
        feed: i64,
    },
    Will(Box<WillOp>),
    Withdraw {
        topic: Name,
    },
    Auth {
        token: String,
    },
}

pub(crate) struct WillOp {
    pub(crate) topic: Name,
    pub(crate) event: EventBuf,
    pub(crate) marks_stale: bool,
    pub(crate) heartbeat_ms: Option<u32>,
}

/// Parses a message on `/ws`. Its `id` is returned even if the rest is refused. In the native protocol,
/// an `attached` event stands for its member `event`.
pub(crate) fn multiplexed_message(
    parser: &mut Parser,
    text: &str,
    attached: Option<WholeEvent<'_>>,
    event_bytes_max: usize,
) -> (Option<i64>, Result<Op, ApiError>) {
    let attached = attached.map(|it| {
        EventBuf::from_attributes(parser, it.attributes.iter(), it.data, event_bytes_max)
    });
    let fields = parser.parse(text.as_bytes()).and_then(Fields::of_object);
    let id = |fields: &Fields<'_>| fields.json("id").map(|id| id.raw().parse()).transpose();
    match fields.map(|fields| (id(&fields), fields)) {
        Ok((Ok(id), fields)) => (id, op(&fields, id, attached, event_bytes_max)),
        Ok((Err(_), _)) => (None, Err(ApiError::parameter("id must be a 64-bit integer"))),
        Err(error) => (None, Err(error)),
    }
}

fn op(
    fields: &Fields<'_>,
    id: Option<i64>,
    attached: Option<Result<EventBuf, ApiError>>,
    event_bytes_max: usize,
) -> Result<Op, ApiError> {
    let is_attached = attached.is_some();
    let event = || attached.unwrap_or_else(|| requests::event(fields, event_bytes_max));
    let op = fields.required("op")?;
    let Some(number) = OPS.iter().position(|known| *known == op) else {
        return Err(ApiError::parameter(format!("op must be one of {}", OPS.join(", "))));
    };
    KNOWN_FIELDS[number].check_body(fields)?;
    let (request, kind) = match OPS[number] {
        "publish" if let Some(batch) = fields.json("events") => {
            if is_attached || fields.has("event") {
                return Err(ApiError::parameter("event and events cannot be given together"));
            }
            let (topic, events) = (fields.topic()?, Events::of_array(batch, event_bytes_max)?);
            let kind = AnswerKind::Batch { count: events.len() };
            if events.is_empty() {
                return Err(ApiError::parameter("events must not be empty"));
            }
            (Request::Publish { topic, events }, kind)
        }
        "publish" if is_attached => requests::publish(fields.topic()?, event()?.into())?,
        "publish" => {
            let (topic, event) =
                (fields.topic()?, fields.json("event").ok_or_else(|| missing("event"))?);
            requests::publish(topic, Events::of_event(event, event_bytes_max)?)?
        }
        "subscribe" => requests::subscribe(fields)?,
        "unsubscribe" => requests::unsubscribe(fields)?,
        "ack" => requests::ack(fields)?,
        "nack" => requests::nack(fields)?,
        "extend" => requests::extend(fields)?,
        "request" => id
            .ok_or_else(|| missing("id"))
            .and_then(|_| requests::request_reply(fields, event()?))?,
        "reply" => requests::reply(fields, event)?,
        "feed" => {
            return Ok(Op::Feed {
                id: id.ok_or_else(|| missing("id"))?,
                request: Box::new(feed::feed(fields, None)?),
                subjects: ListEdit::of_feed(fields)?,
            });
        }
        "update" => {
            let (subjects, interval_ms) = (ListEdit::of_update(fields)?, feed::interval(fields)?);
            if subjects.is_none() && interval_ms.is_none() {
                return Err(missing("add, remove or interval"));
            }
            return Ok(Op::Update { feed: feed_id(fields)?, subjects, interval_ms });
        }
        "demand" => {
            return Ok(Op::Demand { id: id.ok_or_else(|| missing("id"))?, topic: fields.topic()? });
        }
        "cancel" => return Ok(Op::Cancel { feed: feed_id(fields)? }),
        "will" => {
            let (marks_stale, heartbeat_ms) =
                (fields.flag("stale")?.unwrap_or(false), feed::heartbeat(fields)?);
            return Ok(Op::Will(Box::new(WillOp {
                topic: fields.topic()?,
                event: event()?,
                marks_stale,
                heartbeat_ms,
            })));
        }
        "withdraw" => return Ok(Op::Withdraw { topic: fields.topic()? }),
        "auth" => return Ok(Op::Auth { token: fields.required("token")?.into_owned() }),
        other => unreachable!("{other} is in OPS"),
    };
    Ok(Op::Request(request, kind))
}

fn feed_id(fields: &Fields<'_>) -> Result<i64, ApiError> {
    fields.number("feed", i64::MIN..=i64::MAX)?.ok_or_else(|| missing("feed"))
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
        .ok_or_else(|| ApiError::parameter("a feed on a pattern has no topic to publish to"))?;
    requests::publish(
        topic.clone(),
        Events::of_event(parser.parse(text.as_bytes())?, event_bytes_max)?,
    )
}

/// A message on `/events/stream` is an ack, a nack or an extend. EventMesh ignores anything else, and
/// its clients send extra fields, so only a misspelt one is refused.
pub(crate) fn stream_message(parser: &mut Parser, text: &str) -> Result<Option<Request>, ApiError> {
    type Parse = fn(&Fields<'_>) -> Parsed;
    static TYPES: LazyLock<[(&str, Parse, KnownFields); 3]> = LazyLock::new(|| {
        [("ack", requests::ack as Parse), ("nack", requests::nack), ("extend", requests::extend)]
            .map(|(name, parse)| (name, parse, known(name, Strictness::Lenient)))
    });
    let Ok(fields) = Fields::of_body(parser, text.as_bytes()) else { return Ok(None) };
    let name = fields.required("type").unwrap_or_default();
    let Some((_, parse, known)) = TYPES.iter().find(|(known, ..)| *known == name) else {
        return Ok(None);
    };
    known.check_body(&fields)?;
    Ok(parse(&fields).ok().map(|(request, _)| request))
}
