//! Lite topics: small logs under a parent, each with one read position and no acks.
//!
//! A lite topic is an internal topic whose events are [`Entry`]s, so that one log can hold both
//! CloudEvents and binary frames. With a backend, all lite topics of a parent travel in one
//! *carrier*, whose mirror deals the entries out by their subjects.

pub mod task;

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_wal::{Offset, StoredEvent, Value};

use crate::event::invalid;
use crate::{ApiError, ErrorCode, EventBuf, Frame, FrameKind, Name, Parser, Parts};

const ENVELOPE: [(&str, &str); 4] =
    [("specversion", "1.0"), ("id", "0"), ("source", "/lite"), ("type", "millrace.lite.entry")];

/// On an entry, the topic that its event was published to.
const TOPIC: &str = "emtopic";
/// On an entry, the user whose it is.
const OWNER: &str = "emowner";
/// The attributes of an envelope that only the broker sets, and that a backend must keep.
pub const NOTES: [&str; 2] = [TOPIC, OWNER];

/// What a lite topic of agents and sessions carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// The prompts for one agent.
    Prompts,
    /// The agents' chunks for one client.
    Answers,
    /// The chunks of `/session/publish` for one id.
    Chunks,
}

impl Traffic {
    /// The parent of its lite topics.
    pub fn parent(self) -> &'static str {
        match self {
            Self::Prompts => "agents",
            Self::Answers => "replies",
            Self::Chunks => "sessions",
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Prompts => "agent.",
            Self::Answers => "client.",
            Self::Chunks => "session.",
        }
    }
}

/// The address of a lite topic. To access rules its parent is the topic, and its name the subject.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lite {
    pub(crate) parent: Name,
    pub(crate) name: Box<str>,
    /// A session route has made the address, and checks whose the session is.
    pub(crate) is_from_session: bool,
}

impl Lite {
    /// Checks a lite topic's name.
    pub fn new(parent: Name, name: &str) -> Result<Self, ApiError> {
        if parent.is_dead_letters() || parent.as_str() == task::REPLIES {
            let message = format!("{parent:?} is the broker's own, and can have no lite topics");
            return Err(ApiError::parameter(message));
        }
        Ok(Self { parent, name: Name::new("lite", name)?.as_str().into(), is_from_session: false })
    }

    /// The lite topic of the agent, client or session with this id, for the session routes alone.
    pub fn of_session(traffic: Traffic, id: &str) -> Result<Self, ApiError> {
        let lite = Self::new(Name::from_key(traffic.parent()), &[traffic.prefix(), id].concat())?;
        Ok(Self { is_from_session: true, ..lite })
    }

    pub(crate) fn traffic(&self) -> Option<Traffic> {
        [Traffic::Prompts, Traffic::Answers, Traffic::Chunks]
            .into_iter()
            .find(|it| self.parent.as_str() == it.parent() && self.name.starts_with(it.prefix()))
    }

    /// Takes all that is published below `a2a/v1/gateway`, which would otherwise make topics without end.
    pub fn task_replies() -> Self {
        Self {
            parent: Name::from_key(task::REPLIES),
            name: "replies".into(),
            is_from_session: false,
        }
    }

    /// The topic that it is under.
    pub fn parent(&self) -> &Name {
        &self.parent
    }

    /// Its name under that.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The internal topic that holds its entries.
    pub(crate) fn stream(&self) -> Name {
        self.parent.carrier().lite(&self.name)
    }
}

/// An event or a frame, wrapped in an event whose subject is the lite topic's name.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(crate) envelope: EventBuf,
    /// What a publisher sent, if that was an event.
    pub(crate) event: Option<EventBuf>,
    bytes_max: usize,
}

impl Entry {
    /// Wraps an event, which must fit a frame since it may be polled as one.
    pub fn of_event(
        parser: &mut Parser,
        lite: &str,
        event: EventBuf,
        bytes_max: usize,
    ) -> Result<Self, ApiError> {
        Frame::new(FrameKind::Event, Parts::of(parser, event.json().as_bytes())?).check()?;
        let envelope = wrap(parser, &[("subject", lite)], event.json().as_bytes(), bytes_max)?;
        Ok(Self { envelope, event: Some(event), bytes_max })
    }

    /// Wraps a frame. One that says it is an event must be one, since it may be polled as that.
    pub fn of_frame(
        parser: &mut Parser,
        lite: &str,
        bytes: &[u8],
        bytes_max: usize,
    ) -> Result<Self, ApiError> {
        let frame = Frame::decode(&mut { bytes })?;
        let is_event = frame.kind == FrameKind::Event;
        let event = is_event.then(|| frame.parts.to_event(parser, usize::MAX)).transpose()?;
        let attributes = [("subject", lite), ("datacontenttype", "application/octet-stream")];
        Ok(Self { envelope: wrap(parser, &attributes, bytes, bytes_max)?, event, bytes_max })
    }

    /// Notes on the envelope, where no publisher can, which user's it is.
    pub fn set_owner(&mut self, parser: &mut Parser, user: &str) -> Result<(), ApiError> {
        self.envelope.extend(parser, &[(OWNER, user)]);
        // A larger one could not be read back from a backend.
        if self.envelope.json().len() > self.bytes_max {
            let max = self.bytes_max;
            let message =
                format!("the entry is larger than millrace.message.size.max, {max} bytes");
            return Err(ApiError::new(ErrorCode::TooLarge, message));
        }
        Ok(())
    }

    pub(crate) fn of_task_reply(
        parser: &mut Parser,
        topic: &Name,
        event: &EventBuf,
        bytes_max: usize,
    ) -> Result<EventBuf, ApiError> {
        let attributes = [("subject", &*Lite::task_replies().name), (TOPIC, topic.as_str())];
        wrap(parser, &attributes, event.json().as_bytes(), bytes_max)
    }

    /// The event that stands for it in a carrier.
    pub fn into_envelope(self) -> EventBuf {
        self.envelope
    }

    /// What the envelope with this JSON holds.
    pub fn unwrap(parser: &mut Parser, envelope: &str) -> Result<Content, ApiError> {
        let parts = Parts::of(parser, envelope.as_bytes())?;
        let is_frame = parts.get("datacontenttype").is_some();
        let bytes = parts.data.map(Cow::into_owned).ok_or_else(|| invalid("an entry is empty"))?;
        Ok(if is_frame { Content::Frame(bytes) } else { Content::Event(bytes) })
    }
}

fn wrap(
    parser: &mut Parser,
    attributes: &[(&str, &str)],
    data: &[u8],
    bytes_max: usize,
) -> Result<EventBuf, ApiError> {
    let attributes = ENVELOPE.iter().chain(attributes).map(|&(name, it)| (name, Value::Text(it)));
    EventBuf::from_parts(parser, attributes, data, bytes_max)
}

/// What was published to a lite topic.
#[derive(Debug)]
pub enum Content {
    /// The JSON of a CloudEvent.
    Event(Vec<u8>),
    /// The bytes of a frame.
    Frame(Vec<u8>),
}

/// An entry in a log. Another producer can put any event into a carrier; such a one stands for itself.
#[derive(Clone, Debug)]
pub struct StoredEntry(pub(crate) StoredEvent);

impl StoredEntry {
    /// Its number in its lite topic.
    pub fn offset(&self) -> Offset {
        self.0.offset()
    }

    /// For a task's reply, the topic that it was published to.
    pub fn topic(&self) -> Option<Cow<'_, str>> {
        self.0.attribute(TOPIC).map(Value::to_text)
    }

    /// Whether it is another user's than `user`'s. Without a user on either side, it is not.
    pub fn is_foreign_to(&self, user: Option<&str>) -> bool {
        user.zip(self.0.attribute(OWNER)).is_some_and(|(user, owner)| owner != Value::Text(user))
    }

    fn content(&self, parser: &mut Parser) -> Content {
        let is_ours =
            ENVELOPE.iter().all(|&(name, it)| self.0.attribute(name) == Some(Value::Text(it)));
        let content = is_ours.then(|| Entry::unwrap(parser, self.0.json()).ok()).flatten();
        content.unwrap_or_else(|| Content::Event(self.0.json().into()))
    }

    /// The JSON of its event. A prompt or a chunk comes in its envelope, as `data_base64`.
    pub fn to_event(&self, parser: &mut Parser) -> Vec<u8> {
        let bytes = match self.content(parser) {
            Content::Event(json) => return json,
            Content::Frame(bytes) => bytes,
        };
        let frame = Frame::decode(&mut &bytes[..]).ok().filter(|it| it.kind == FrameKind::Event);
        let event = frame.and_then(|frame| frame.parts.to_event(parser, usize::MAX).ok());
        event.as_ref().map_or(self.0.json(), EventBuf::json).into()
    }

    /// The bytes of its frame. Only another producer's event can fail to make one.
    pub fn to_frame(&self, parser: &mut Parser) -> Result<Vec<u8>, ApiError> {
        match self.content(parser) {
            Content::Frame(bytes) => Ok(bytes),
            Content::Event(json) => {
                Frame::new(FrameKind::Event, Parts::of(parser, &json)?).encode()
            }
        }
    }

    /// Its frame in base64, or an empty string where it makes none.
    pub fn to_base64(&self, parser: &mut Parser) -> String {
        self.to_frame(parser).map(|frame| STANDARD.encode(frame)).unwrap_or_default()
    }
}

/// A wait for entries.
#[derive(Clone, Debug)]
pub struct LitePoll {
    /// Whose.
    pub lite: Lite,
    /// From where.
    pub reading: Reading,
    /// The most that are wanted.
    pub max: usize,
    /// After this it is answered with none.
    pub timeout_ms: u64,
}

/// Where a poll reads, and what that does to the lite topic's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// From the position, which moves past what is handed out.
    Take,
    /// From the position, which stays until a [`Request::PassLite`](crate::Request::PassLite).
    Peek,
    /// From beyond this entry, wherever the position is.
    After(Offset),
}
