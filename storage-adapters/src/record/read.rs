//! Converts any record to an event.

use std::fmt::Write;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_core::lite::ENVELOPE_ATTRIBUTES;
use millrace_core::{
    ApiError, BackendOffset, ErrorCode, EventBuf, Frame, FrameKind, Json, Parser, Value, is_login,
};
use percent_encoding::utf8_percent_encode;
use time::UtcDateTime;

use super::{
    ATTRIBUTE_PREFIX, CONTENT_TYPE, NOT_IN_A_PATH, RawHeader, Record, headers, is_structured,
};

/// The `type` of an event that wraps a plain record.
const PLAIN_TYPE: &str = "millrace.record";
/// The `type` of an event that stands for an unreadable record.
const PLACEHOLDER_TYPE: &str = "millrace.unreadable";
/// How many unreadable records are logged in each [`WARNING_PERIOD`].
const WARNINGS_MAX: u32 = 20;
const WARNING_PERIOD: Duration = Duration::from_secs(10);
/// The most attributes that an event may have.
const ATTRIBUTES_MAX: usize = 256;

/// An event, and the headers that did not become its attributes.
type Decoded<'a> = (EventBuf, Vec<RawHeader<'a>>);

/// Where and when a record was stored.
#[derive(Clone, Copy, Debug)]
pub struct RecordMetadata<'a> {
    /// The backend's name for the topic.
    pub topic: &'a str,
    /// The record's partition and offset.
    pub backend_offset: BackendOffset,
    /// The record's timestamp, in Unix milliseconds.
    pub time_ms: Option<i64>,
    /// The topic is compacted, so each record is its key's value, or deletes its key.
    pub is_compacted: bool,
}

/// Converts one backend's records to events.
pub struct Reader {
    system: &'static str,
    event_bytes_max: usize,
    parser: Parser,
    /// When the current period of warnings began, and how many it has had.
    warnings: (Instant, u32),
}

impl Reader {
    /// Creates a reader. The `source` of an event that wraps a plain record is `/system/topic`.
    pub fn new(system: &'static str, event_bytes_max: usize) -> Self {
        Self { system, event_bytes_max, parser: Parser::default(), warnings: (Instant::now(), 0) }
    }

    /// Converts a record. Fails if it claims to be a CloudEvent and is not, or if the event would
    /// be too large.
    pub fn read(
        &mut self,
        record: &Record<'_>,
        metadata: RecordMetadata<'_>,
    ) -> Result<EventBuf, ApiError> {
        let headers = record.headers.iter().map(|(name, value)| (name.as_bytes(), Some(&**value)));
        self.read_raw(record.key.as_deref(), record.value.as_deref(), headers, metadata)
    }

    /// Like [`Self::read`], for a record whose headers a [`Record`] cannot hold.
    pub fn read_raw<'a>(
        &mut self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = RawHeader<'a>> + Clone,
        metadata: RecordMetadata<'_>,
    ) -> Result<EventBuf, ApiError> {
        let (mut event, mut others) = self.decode(key, value, headers, metadata)?;
        if metadata.is_compacted {
            event = self.apply_key(event, key.unwrap_or_default(), value.is_none())?;
        }
        others.retain(|(name, _)| !self.is_system_property(name));
        let is_named = |(name, _): &RawHeader<'_>, test: fn(&str) -> bool| {
            str::from_utf8(attribute_in(name).unwrap_or(name)).is_ok_and(test)
        };
        if event.may_have_login()
            || others.iter().any(|it| is_named(it, |name| name.eq_ignore_ascii_case("passwd")))
        {
            event.remove_login(&mut self.parser);
            others.retain(|it| !is_named(it, is_login));
        }
        if others.is_empty() {
            return Ok(event);
        }
        headers::attach(&event, &others, &mut self.parser, self.event_bytes_max)
    }

    /// Logs an unreadable record, and returns an event that takes its place in the snapshot, where
    /// its subject's previous value would otherwise pass for current. There is none for a key that
    /// is too long to be a subject.
    pub fn placeholder<'a>(
        &mut self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = RawHeader<'a>>,
        metadata: RecordMetadata<'_>,
        error: &ApiError,
    ) -> Option<EventBuf> {
        self.warn_unreadable(metadata, error);
        let in_header = headers.filter(|(name, _)| name.eq_ignore_ascii_case(b"ce_subject")).last();
        let in_value = value.and_then(|value| self.subject_in(value));
        let subject = in_header.and_then(|(_, subject)| subject);
        let subject = subject.or(in_value.as_deref().map(str::as_bytes)).or(key);
        let mut json = self.envelope(PLACEHOLDER_TYPE, subject.unwrap_or_default(), metadata);
        let reason = if error.code == ErrorCode::TooLarge { "too_large" } else { "invalid" };
        _ = write!(json, r#","emunreadable":"{reason}"}}"#);
        EventBuf::new(self.parser.parse(json.as_bytes()).ok()?, usize::MAX).ok()
    }

    /// Logs where an unreadable record is, unless many have just been logged.
    fn warn_unreadable(&mut self, metadata: RecordMetadata<'_>, error: &ApiError) {
        if self.warnings.0.elapsed() >= WARNING_PERIOD {
            self.warnings = (Instant::now(), 0);
        }
        if self.warnings.1 < WARNINGS_MAX {
            self.warnings.1 += 1;
            let BackendOffset { partition, offset } = metadata.backend_offset;
            tracing::warn!(topic = metadata.topic, partition, offset, %error, "a record is unreadable");
        }
    }

    /// The subject of a value that looks like a CloudEvent in JSON, whether or not it is valid.
    fn subject_in(&mut self, value: &[u8]) -> Option<String> {
        let json = self.parser.parse(value).ok().filter(|json| has_specversion(*json))?;
        let (_, subject) = json.members()?.find(|(name, _)| name.raw() == r#""subject""#)?;
        Some(subject.as_str()?.into_owned())
    }

    fn decode<'a>(
        &mut self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = RawHeader<'a>> + Clone,
        metadata: RecordMetadata<'_>,
    ) -> Result<Decoded<'a>, ApiError> {
        let header = |wanted: &str| {
            let is_wanted =
                |(name, _): &RawHeader<'_>| name.eq_ignore_ascii_case(wanted.as_bytes());
            headers.clone().filter(is_wanted).filter_map(|(_, value)| value).last()
        };
        let is_binary = header("ce_specversion").is_some();
        if let Some(value) = value
            && header(CONTENT_TYPE).is_some_and(is_structured)
        {
            // EventMesh 1.x gives this type to bare data, and the binding lets the structured mode
            // repeat its attributes as headers. Only then does the value have the headers' id.
            let has_header_id = |event: &EventBuf| {
                header("ce_id").is_none_or(|id| repeats(event, (b"ce_id", Some(id))))
            };
            match self.decode_structured(value) {
                Ok(event) if !is_binary || has_header_id(&event) => {
                    let is_type = |(name, value): RawHeader<'_>| {
                        name.eq_ignore_ascii_case(CONTENT_TYPE.as_bytes())
                            && value.is_some_and(is_structured)
                    };
                    let others = headers.filter(|it| !is_type(*it) && !repeats(&event, *it));
                    let others = others.collect();
                    return Ok((event, others));
                }
                Err(error) if !is_binary => return Err(error),
                _ => {}
            }
        }
        if is_binary {
            return self.decode_binary(headers.collect(), value.unwrap_or_default());
        }
        let mut rest = value.unwrap_or_default();
        let event = match Frame::decode(&mut rest) {
            Ok(Frame { kind: FrameKind::Event, parts, .. }) if rest.is_empty() => {
                let attributes = parts.attributes.iter();
                let attributes = attributes.map(|(name, value)| (&**name, Value::Text(value)));
                self.assemble(attributes, parts.bytes())?
            }
            _ => self.wrap_plain(key.unwrap_or_default(), value, metadata)?,
        };
        Ok((event, headers.collect()))
    }

    /// Gives a CloudEvent the effect on the snapshot that its record has on a compacted topic.
    /// Elsewhere a key only chooses the partition, and a record without a value only has no data.
    fn apply_key(
        &mut self,
        mut event: EventBuf,
        key: &[u8],
        is_tombstone: bool,
    ) -> Result<EventBuf, ApiError> {
        let mut members = String::new();
        // The key of an event that we wrote is its `partitionkey`, and that event stays as it is.
        let is_partition_key = |it: Value<'_>| it.to_text().as_bytes() == key;
        if event.subject().is_empty()
            && !event.attribute("partitionkey").is_some_and(is_partition_key)
        {
            push_subject(&mut members, key);
        }
        if is_tombstone && event.attribute("emdelete").and_then(Value::to_bool) != Some(true) {
            event.remove(&mut self.parser, &["emdelete"]);
            members.push_str(r#","emdelete":true"#);
        }
        if members.is_empty() {
            return Ok(event);
        }
        let json = event.json();
        let head = json.strip_suffix('}').unwrap_or_default();
        self.decode_structured([head, &members, "}"].concat().as_bytes())
    }

    /// RocketMQ's system properties have upper-case names, and differ from one delivery to the
    /// next. The properties that we add to a lite topic's entry go onto its envelope instead.
    fn is_system_property(&self, name: &[u8]) -> bool {
        self.system == "rocketmq"
            && ((name != b"TAGS" && !name.iter().any(u8::is_ascii_lowercase))
                || ENVELOPE_ATTRIBUTES.iter().any(|note| note.as_bytes() == name))
    }

    fn decode_structured(&mut self, json: &[u8]) -> Result<EventBuf, ApiError> {
        EventBuf::new(self.parser.parse(json)?, self.event_bytes_max)
    }

    /// Reads the binary mode. If several headers name one attribute the last wins, and
    /// `content-type` wins over `ce_datacontenttype`.
    fn decode_binary<'a>(
        &mut self,
        mut headers: Vec<RawHeader<'a>>,
        data: &[u8],
    ) -> Result<Decoded<'a>, ApiError> {
        let invalid = |problem: String| ApiError::new(ErrorCode::InvalidEvent, problem);
        let content_type = headers.iter().rposition(|(name, value)| {
            name.eq_ignore_ascii_case(CONTENT_TYPE.as_bytes()) && value.is_some()
        });
        let content_type = content_type.and_then(|index| headers.remove(index).1);
        let content_type = content_type.map(String::from_utf8_lossy);
        let declared = content_type.as_deref().map(|it| ("datacontenttype", Value::Text(it)));
        let (mut attributes, mut others) = (Vec::from_iter(declared), Vec::new());
        for header @ (name, value) in headers.into_iter().rev() {
            let name = attribute_in(name).and_then(|name| str::from_utf8(name).ok());
            let is_new =
                |name: &&str| !attributes.iter().any(|(seen, _)| seen.eq_ignore_ascii_case(name));
            let Some((name, value)) = name.filter(is_new).zip(value) else {
                others.push(header);
                continue;
            };
            if attributes.len() == ATTRIBUTES_MAX {
                return Err(invalid(format!("an event may have {ATTRIBUTES_MAX} members")));
            }
            let text =
                str::from_utf8(value).map_err(|_| invalid(format!("ce_{name} is not UTF-8")));
            attributes.push((name, Value::Text(text?)));
        }
        others.reverse();
        Ok((self.assemble(attributes.into_iter().rev(), data)?, others))
    }

    fn assemble<'a>(
        &mut self,
        attributes: impl Iterator<Item = (&'a str, Value<'a>)> + Clone,
        data: &[u8],
    ) -> Result<EventBuf, ApiError> {
        // Data without a type is taken for JSON if it parses, which would turn ` 12 ` into `12`.
        let is_altered = data.trim_ascii().len() != data.len()
            && !is_container(data)
            && !attributes.clone().any(|(name, _)| name.eq_ignore_ascii_case("datacontenttype"));
        if !is_altered {
            return EventBuf::from_parts(&mut self.parser, attributes, data, self.event_bytes_max);
        }
        let head = EventBuf::from_parts(&mut self.parser, attributes, &[], self.event_bytes_max)?;
        let mut json = head.json().strip_suffix('}').unwrap_or_default().to_owned();
        push_bytes(&mut json, data);
        json.push('}');
        self.decode_structured(json.as_bytes())
    }

    fn wrap_plain(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        metadata: RecordMetadata<'_>,
    ) -> Result<EventBuf, ApiError> {
        let mut json = self.envelope(PLAIN_TYPE, key, metadata);
        let data = value.filter(|it| is_container(it)).and_then(|it| self.parser.parse(it).ok());
        match (value, data) {
            (None, _) => json.push_str(r#","emdelete":true"#),
            (Some(value), None) => push_bytes(&mut json, value),
            (_, Some(data)) => {
                // Many producers write the structured mode without its header.
                if has_specversion(data) {
                    match EventBuf::new(data, self.event_bytes_max) {
                        Err(error) if error.code != ErrorCode::TooLarge => {}
                        result => return result,
                    }
                }
                json.push_str(r#","datacontenttype":"application/json","data":"#);
                json.push_str(data.raw());
            }
        }
        json.push('}');
        self.decode_structured(json.as_bytes())
    }

    /// Returns the attributes for a record that has none, as a JSON object without its closing brace.
    fn envelope(
        &self,
        kind: &str,
        key: &[u8],
        RecordMetadata { topic, backend_offset, time_ms, .. }: RecordMetadata<'_>,
    ) -> String {
        let (system, topic) = (self.system, utf8_percent_encode(topic, NOT_IN_A_PATH));
        let BackendOffset { partition, offset } = backend_offset;
        let mut json = String::with_capacity(512);
        _ = write!(json, r#"{{"specversion":"1.0","id":"{topic}-{partition}-{offset}""#);
        _ = write!(json, r#","source":"/{system}/{topic}","type":"{kind}""#);
        push_subject(&mut json, key);
        if let Some(time) = time_ms.and_then(to_time) {
            let (hour, minute, second, ms) = time.as_hms_milli();
            let date = time.date();
            _ = write!(json, r#","time":"{date}T{hour:02}:{minute:02}:{second:02}.{ms:03}Z""#);
        }
        json
    }
}

/// The attribute that a header of the binary mode stands for.
fn attribute_in(header: &[u8]) -> Option<&[u8]> {
    let (prefix, name) = header.split_at_checked(ATTRIBUTE_PREFIX.len())?;
    prefix.eq_ignore_ascii_case(ATTRIBUTE_PREFIX.as_bytes()).then_some(name)
}

/// Whether a header only repeats an attribute of the event.
fn repeats(event: &EventBuf, (name, value): RawHeader<'_>) -> bool {
    let attribute = attribute_in(name).and_then(|it| event.attribute(str::from_utf8(it).ok()?));
    attribute.is_some_and(|it| Some(it.to_text().as_bytes()) == value)
}

/// Whether `data` begins like a JSON object or array.
fn is_container(data: &[u8]) -> bool {
    matches!(data.trim_ascii_start(), [b'{' | b'[', ..])
}

fn has_specversion(json: Json<'_>) -> bool {
    json.members().into_iter().flatten().any(|(name, _)| name.raw() == r#""specversion""#)
}

fn push_subject(json: &mut String, key: &[u8]) {
    _ = match str::from_utf8(key).ok().filter(|key| !key.contains(char::is_control)) {
        Some("") => Ok(()),
        Some(key) => write!(json, r#","subject":{}"#, serde_json::Value::from(key)),
        None => write!(json, r#","subject":"{}","emkeybase64":true"#, STANDARD.encode(key)),
    };
}

fn push_bytes(json: &mut String, data: &[u8]) {
    json.push_str(r#","data_base64":""#);
    STANDARD.encode_string(data, json);
    json.push('"');
}

/// `None` outside the years 1970 to 9999.
fn to_time(ms: i64) -> Option<UtcDateTime> {
    let time = UtcDateTime::from_unix_timestamp_nanos(i128::from(ms) * 1_000_000).ok();
    time.filter(|_| ms >= 0)
}
