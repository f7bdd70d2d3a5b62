//! Lite topics: small logs under a parent topic, each with one read position and no acks.
//!
//! A lite topic is an internal topic whose events are [`Entry`]s, so that one log can hold both
//! CloudEvents and binary frames. With a backend, all lite topics of a parent are stored in one
//! *carrier* topic, whose mirror routes each entry to its lite topic by subject.

pub mod task;

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_wal::{Offset, StoredEvent, Value};

use crate::{
    ApiError, Data, ErrorCode, EventBuf, EventRef, Frame, FrameKind, Name, Parser, Parts,
    into_bytes,
};

const ENVELOPE: [(&str, &str); 4] =
    [("specversion", "1.0"), ("id", "0"), ("source", "/lite"), ("type", "millrace.lite.entry")];

/// The envelope attribute with the topic that the entry's event was published to.
const TOPIC: &str = "emtopic";
/// The envelope attribute with the user who owns the entry.
const OWNER: &str = "emowner";
/// The attributes of an envelope that only the broker sets, and that a backend must keep.
pub const ENVELOPE_ATTRIBUTES: [&str; 2] = [TOPIC, OWNER];

/// The kinds of lite topic that agents and sessions use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionLiteKind {
    /// The prompts for one agent.
    Prompts,
    /// The agents' chunks for one client.
    Answers,
    /// The chunks of `/session/publish` for one id.
    Chunks,
}

impl SessionLiteKind {
    /// The parent topic of all lite topics of this kind.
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

/// The address of a lite topic. For access rules, the parent is the topic and the name is the
/// subject.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lite {
    pub(crate) parent: Name,
    pub(crate) name: Box<str>,
    /// True if a session route created the address. That route checks who owns the session.
    pub(crate) is_from_session: bool,
}

impl Lite {
    /// Validates a lite topic's parent and name.
    pub fn new(parent: Name, name: &str) -> Result<Self, ApiError> {
        if parent.is_dead_letters() || parent.as_str() == task::REPLIES {
            let message = format!("{parent:?} is the broker's own, and can have no lite topics");
            return Err(ApiError::parameter(message));
        }
        Ok(Self { parent, name: Name::new("lite", name)?.as_str().into(), is_from_session: false })
    }

    /// The lite topic of the agent, client or session with this id. Only the session routes may use
    /// it.
    pub fn of_session(session_kind: SessionLiteKind, id: &str) -> Result<Self, ApiError> {
        let name = [session_kind.prefix(), id].concat();
        let lite = Self::new(Name::from_key(session_kind.parent()), &name)?;
        Ok(Self { is_from_session: true, ..lite })
    }

    pub(crate) fn session_kind(&self) -> Option<SessionLiteKind> {
        [SessionLiteKind::Prompts, SessionLiteKind::Answers, SessionLiteKind::Chunks]
            .into_iter()
            .find(|it| self.parent.as_str() == it.parent() && self.name.starts_with(it.prefix()))
    }

    /// The lite topic that receives everything published below `a2a/v1/gateway`, where each task
    /// would otherwise create a topic.
    pub fn task_replies() -> Self {
        let parent = Name::from_key(task::REPLIES);
        Self { parent, name: "replies".into(), is_from_session: false }
    }

    /// The parent topic.
    pub fn parent(&self) -> &Name {
        &self.parent
    }

    /// The lite topic's name under its parent.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The internal topic that holds the entries.
    pub(crate) fn internal_topic(&self) -> Name {
        self.parent.carrier().lite(&self.name)
    }
}

/// An event or a frame, wrapped in an event whose subject is the lite topic's name.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(crate) envelope: EventBuf,
    /// The event that the publisher sent, or `None` for a prompt or a chunk.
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
        Frame::new(FrameKind::Event, Parts::of(event.view(), parser, &mut Vec::new())).check()?;
        let envelope = wrap(parser, &[("subject", lite)], event.json().as_bytes(), bytes_max)?;
        Ok(Self { envelope, event: Some(event), bytes_max })
    }

    /// Wraps a frame. A frame of the kind `Event` must hold a valid event, since it may be polled
    /// as one.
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

    /// Records the entry's owner on the envelope, where no publisher can set it.
    pub fn set_owner(&mut self, parser: &mut Parser, user: &str) -> Result<(), ApiError> {
        self.envelope.extend(parser, &[(OWNER, user)]);
        // A larger entry could not be read back from a backend.
        if self.envelope.json_len() > self.bytes_max {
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
        event: EventRef<'_>,
        bytes_max: usize,
    ) -> Result<EventBuf, ApiError> {
        let attributes = [("subject", &*Lite::task_replies().name), (TOPIC, topic.as_str())];
        wrap(parser, &attributes, event.json().as_bytes(), bytes_max)
    }

    /// The event that represents the entry in a carrier topic.
    pub fn into_envelope(self) -> EventBuf {
        self.envelope
    }

    /// Extracts the content from an envelope.
    pub fn unwrap(parser: &mut Parser, envelope: EventRef<'_>) -> Result<Content, ApiError> {
        let is_frame = envelope.attribute("datacontenttype").is_some();
        let mut buffer = Vec::new();
        let bytes = match envelope.data(parser, &mut buffer) {
            Data::NONE => return Err(ApiError::new(ErrorCode::InvalidEvent, "an entry is empty")),
            data => data.bytes.to_vec(),
        };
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

/// An entry in a log. Another producer can write any event to a carrier topic, and such an event is
/// its own content.
#[derive(Clone, Debug)]
pub struct StoredEntry(pub(crate) StoredEvent);

impl StoredEntry {
    /// The entry's offset in its lite topic.
    pub fn offset(&self) -> Offset {
        self.0.offset()
    }

    /// Whether no entry is missing between the one at `offset` and this. A lite topic's first entry may
    /// have any offset.
    pub fn follows(&self, offset: Offset) -> bool {
        self.offset() == offset.next() || self.0.view().bytes_through() == self.0.json_len() as u64
    }

    /// For a task's reply, the topic that it was published to.
    pub fn topic(&self) -> Option<Cow<'_, str>> {
        self.0.attribute(TOPIC).map(Value::to_text)
    }

    /// Whether the entry belongs to a user other than `user`. It does not if either has no user.
    pub fn is_foreign_to(&self, user: Option<&str>) -> bool {
        user.zip(self.0.attribute(OWNER)).is_some_and(|(user, owner)| owner != Value::Text(user))
    }

    fn content(&self, parser: &mut Parser) -> Content {
        let is_ours =
            ENVELOPE.iter().all(|&(name, it)| self.0.attribute(name) == Some(Value::Text(it)));
        let content = is_ours.then(|| Entry::unwrap(parser, self.0.view().content).ok()).flatten();
        content.unwrap_or_else(|| Content::Event(into_bytes(self.0.view().json()).into()))
    }

    /// The entry as the JSON of an event. A prompt or a chunk is returned in its envelope, as
    /// `data_base64`.
    pub fn to_event(&self, parser: &mut Parser) -> Vec<u8> {
        let bytes = match self.content(parser) {
            Content::Event(json) => return json,
            Content::Frame(bytes) => bytes,
        };
        let frame = Frame::decode(&mut &bytes[..]).ok().filter(|it| it.kind == FrameKind::Event);
        let event = frame.and_then(|frame| frame.parts.to_event(parser, usize::MAX).ok());
        into_bytes(event.as_ref().map_or(self.0.view().content, EventBuf::view).json()).into()
    }

    /// The entry as an encoded frame. This can fail only for another producer's event.
    pub fn to_frame(&self, parser: &mut Parser) -> Result<Vec<u8>, ApiError> {
        match self.content(parser) {
            Content::Frame(bytes) => Ok(bytes),
            Content::Event(json) => {
                Ok(Frame::new(FrameKind::Event, Parts::of_json(parser, &json)?).encode()?)
            }
        }
    }

    /// The entry as a frame in base64, or an empty string if it cannot be encoded.
    pub fn to_base64(&self, parser: &mut Parser) -> String {
        self.to_frame(parser).map(|frame| STANDARD.encode(frame)).unwrap_or_default()
    }
}

/// The parameters of a poll of a lite topic.
#[derive(Clone, Debug)]
pub struct LitePoll {
    /// The lite topic to read.
    pub lite: Lite,
    /// Where to read from.
    pub reading: ReadMode,
    /// The most entries to return.
    pub max: usize,
    /// After this time, the poll is answered with no entries.
    pub timeout_ms: u64,
}

/// Where a poll reads, and what that does to the lite topic's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// Reads from the position, and moves it past the entries that are returned.
    Take,
    /// Reads from the position, which stays until a
    /// [`Request::AdvanceLite`](crate::Request::AdvanceLite).
    Peek,
    /// Reads the entries after this offset, and ignores the position.
    After(Offset),
}
