//! The messages of `org.apache.eventmesh.cloudevents.v1`, and their conversion to and from events.
//! The tags are those of the CloudEvents protobuf format.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_core::{
    ApiError, ErrorCode, EventBuf, EventRef, Name, Parser, Parts, Value, is_login, missing,
};
use millrace_gateway::payload::{CONTENT_TYPE, event_of, random_id, texts};
use prost::{Message, Oneof};
use prost_types::{Any, Timestamp};

use super::java;
use crate::common::ATTRIBUTES_MAX;

pub(super) const DELIVERY_ID: &str = "emdeliveryid";
pub(super) const SUB_MESSAGE_TYPE: &str = "submessagetype";
/// The topic of a pushed event, which may differ from the event's subject.
const TOPIC: &str = "emtopic";
/// The attributes that have their own fields. Java's CloudEvents SDK throws if `specversion` is in
/// the map.
const REQUIRED_ATTRIBUTES: [&str; 4] = ["id", "source", "specversion", "type"];
/// The legacy SDKs treat a message that has neither of these as a response from the broker.
const SEQUENCE_ATTRIBUTES: [&str; 2] = ["seqnum", "uniqueid"];

#[derive(Clone, PartialEq, Message)]
pub(super) struct CloudEvent {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    source: String,
    #[prost(string, tag = "3")]
    spec_version: String,
    #[prost(string, tag = "4")]
    r#type: String,
    #[prost(btree_map = "string, message", tag = "5")]
    attributes: BTreeMap<String, Attribute>,
    #[prost(oneof = "Data", tags = "6, 7, 8")]
    data: Option<Data>,
    /// The clients' definition lacks this field, so they skip it.
    #[prost(bytes, tag = "1000")]
    pub(super) padding: Vec<u8>,
}

#[derive(Clone, PartialEq, Oneof)]
enum Data {
    #[prost(bytes, tag = "6")]
    Binary(Vec<u8>),
    #[prost(string, tag = "7")]
    Text(String),
    #[prost(message, tag = "8")]
    Proto(Any),
}

#[derive(Clone, PartialEq, Message)]
struct Attribute {
    #[prost(oneof = "AttributeValue", tags = "1, 2, 3, 4, 5, 6, 7")]
    value: Option<AttributeValue>,
}

#[derive(Clone, PartialEq, Oneof)]
enum AttributeValue {
    #[prost(bool, tag = "1")]
    Boolean(bool),
    #[prost(int32, tag = "2")]
    Integer(i32),
    #[prost(string, tag = "3")]
    Text(String),
    #[prost(bytes, tag = "4")]
    Bytes(Vec<u8>),
    #[prost(string, tag = "5")]
    Uri(String),
    #[prost(string, tag = "6")]
    UriRef(String),
    #[prost(message, tag = "7")]
    Time(Timestamp),
}

/// A batch of events. Each is decoded only when it is needed, since a great many empty events would
/// take far more memory decoded than encoded.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Batch {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub(super) events: Vec<bytes::Bytes>,
}

/// The `statuscode` of an envelope, which is a `CloudEvent` that reports the result of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StatusCode {
    Success = 0,
    BadBody = 7,
    BatchFailed = 10,
    PublishFailed = 14,
    Failed = 16,
    SubscribeFailed = 17,
    UnsubscribeFailed = 18,
    HeartbeatFailed = 19,
    Denied = 20,
    RequestFailed = 22,
    UnknownClient = 30,
}

impl StatusCode {
    pub(super) fn for_error(self, error: &ApiError) -> Self {
        match (self, error.status()) {
            _ if error.is_denial() && error.code != ErrorCode::AddressNotAllowed => Self::Denied,
            (Self::BatchFailed | Self::PublishFailed | Self::RequestFailed, 400) => Self::BadBody,
            (Self::BatchFailed | Self::PublishFailed | Self::RequestFailed, 403) => Self::Denied,
            (Self::HeartbeatFailed, 404) => Self::UnknownClient,
            _ => self,
        }
    }
}

impl AttributeValue {
    fn to_text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) | Self::Uri(text) | Self::UriRef(text) => text.into(),
            Self::Boolean(flag) => flag.to_string().into(),
            Self::Integer(number) => number.to_string().into(),
            Self::Bytes(bytes) => STANDARD.encode(bytes).into(),
            Self::Time(time) => time.to_string().into(),
        }
    }
}

impl CloudEvent {
    /// Returns an attribute of any type as text, or `None` if it is absent or empty.
    pub(super) fn text(&self, name: &str) -> Option<Cow<'_, str>> {
        Some(self.attributes.get(name)?.value.as_ref()?.to_text()).filter(|text| !text.is_empty())
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match &self.data {
            Some(Data::Binary(bytes) | Data::Proto(Any { value: bytes, .. })) => bytes,
            Some(Data::Text(text)) => text.as_bytes(),
            None => &[],
        }
    }

    /// Returns the topic, which the `subject` attribute names.
    pub(super) fn topic(&self) -> Result<Name, ApiError> {
        Name::topic(&self.text("subject").ok_or_else(|| missing("subject"))?)
    }

    pub(super) fn to_event(&self, bytes_max: usize) -> Result<EventBuf, ApiError> {
        if self.attributes.len() > ATTRIBUTES_MAX {
            return Err(ApiError::parameter("the message has more attributes than an event may"));
        }
        let is_kept =
            |name: &str| !is_login(name) && ![DELIVERY_ID, SUB_MESSAGE_TYPE, TOPIC].contains(&name);
        let typed = self.attributes.iter().filter(|(name, _)| is_kept(name));
        let typed = typed.filter_map(|(name, it)| Some((&**name, it.value.as_ref()?)));
        let typed = Vec::from_iter(typed.map(|(name, typed)| (name, typed, typed.to_text())));
        // Protobuf clients send an empty string for an attribute that has no value.
        let attributes = typed.iter().filter(|(.., text)| !text.is_empty()).map(
            |(name, typed, text)| match typed {
                AttributeValue::Boolean(flag) => (*name, Value::Boolean(*flag)),
                AttributeValue::Integer(number) => (*name, Value::Integer(*number)),
                _ => (*name, Value::Text(text)),
            },
        );
        let type_url =
            if let Some(Data::Proto(any)) = &self.data { Some(&*any.type_url) } else { None };
        let id = random_id();
        let defaults = [
            ("id", Some(&*id)),
            ("source", Some("/")),
            ("type", Some("org.apache.eventmesh")),
            (CONTENT_TYPE, type_url.map(|_| "application/protobuf")),
            ("emprototype", type_url),
        ];
        let fields = [
            ("specversion", &self.spec_version),
            ("id", &self.id),
            ("source", &self.source),
            ("type", &self.r#type),
        ];
        let fields =
            fields.map(|(name, text)| (name, Some(&**text).filter(|text| !text.is_empty())));
        event_of(texts(defaults).chain(attributes).chain(texts(fields)), self.bytes(), bytes_max)
    }

    /// Converts a stored event. All attributes become strings, since the legacy SDKs read them so.
    pub(super) fn from_event(topic: &Name, event: EventRef<'_>) -> Self {
        let mut buffer = Vec::new();
        let parts = Parts::of(event, &mut Parser::default(), &mut buffer);
        let text =
            |name| java::make_parsable(name, parts.get(name).unwrap_or_default()).into_owned();
        let data = parts.data.as_deref().map(|bytes| match str::from_utf8(bytes) {
            Ok(text) => Data::Text(text.into()),
            Err(_) => Data::Binary(bytes.into()),
        });
        let [id, source, spec_version, r#type] = REQUIRED_ATTRIBUTES.map(text);
        let mut message = Self { id, source, spec_version, r#type, data, ..Self::default() };
        message.set("subject", topic.as_str());
        for (name, value) in
            parts.attributes.iter().filter(|it| !REQUIRED_ATTRIBUTES.contains(&&*it.0))
        {
            message.set(name, java::make_parsable(name, value));
        }
        for name in
            SEQUENCE_ATTRIBUTES.into_iter().filter(|name| parts.get(name).is_none_or(str::is_empty))
        {
            message.set(name, text("id"));
        }
        message.set(TOPIC, topic.as_str());
        message
    }

    pub(super) fn set(&mut self, name: &str, text: impl Into<String>) {
        self.attributes
            .insert(name.into(), Attribute { value: Some(AttributeValue::Text(text.into())) });
    }

    pub(super) fn envelope(code: StatusCode, message: &str) -> Self {
        let now = Attribute { value: Some(AttributeValue::Time(SystemTime::now().into())) };
        // The id is no secret, and so need not cost a system call.
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes()).into_uuid();
        let mut envelope = Self {
            id: format!("resp-{id}"),
            source: "/".into(),
            spec_version: "1.0".into(),
            r#type: "org.apache.eventmesh".into(),
            attributes: [("time".into(), now)].into(),
            ..Self::default()
        };
        envelope.set("statuscode", (code as u8).to_string());
        envelope.set("responsemessage", message);
        envelope
    }

    pub(super) fn success() -> Self {
        Self::envelope(StatusCode::Success, "success")
    }

    /// Sets an envelope's data. On a stream, the 1.x SDK reads it as the subscription items that
    /// the envelope refers to.
    pub(super) fn with_items(mut self, items: &[u8]) -> Self {
        let items = str::from_utf8(items)
            .ok()
            .filter(|_| serde_json::from_slice::<Vec<serde::de::IgnoredAny>>(items).is_ok());
        self.data = Some(Data::Text(items.unwrap_or("[]").into()));
        self.set(CONTENT_TYPE, "application/json");
        self
    }
}
