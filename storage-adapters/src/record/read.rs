//! Makes an event of any record.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_core::{Code, Draft, Frame, FrameKind, Json, Origin, Parser, Refusal, Value};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use time::UtcDateTime;

use super::{ATTRIBUTE_PREFIX, CONTENT_TYPE, Record, is_structured};

/// The `type` of an event that wraps a plain record.
const PLAIN_TYPE: &str = "millrace.record";
const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');

/// Where a record was found.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    /// As the backend names it.
    pub topic: &'a str,
    /// Its partition and offset.
    pub origin: Origin,
    /// Its timestamp, in Unix milliseconds.
    pub time_ms: Option<i64>,
}

/// Makes events of one backend's records.
pub struct Reader {
    system: &'static str,
    event_bytes_max: usize,
    parser: Parser,
}

impl Reader {
    /// The `source` of a plain record is `/system/topic`.
    pub fn new(system: &'static str, event_bytes_max: usize) -> Self {
        Self { system, event_bytes_max, parser: Parser::default() }
    }

    /// Fails for a record that claims to be a CloudEvent and is none, and for an event that would be
    /// too large.
    pub fn read(&mut self, record: &Record<'_>, place: Place<'_>) -> Result<Draft, Refusal> {
        let value = record.value.as_deref();
        let header = |wanted: &str| {
            let found = record.headers.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| String::from_utf8_lossy(value))
        };
        let content_type = header(CONTENT_TYPE);
        if let Some(value) = value
            && content_type.as_ref().is_some_and(|it| is_structured(it.as_bytes()))
        {
            return self.structured(value);
        }
        if header("ce_specversion").is_some() {
            let attributes = record.headers.iter().filter_map(|(name, value)| {
                let (prefix, name) = name.split_at_checked(ATTRIBUTE_PREFIX.len())?;
                prefix.eq_ignore_ascii_case(ATTRIBUTE_PREFIX).then_some((name, &**value))
            });
            return self.binary(attributes, content_type.as_deref(), value.unwrap_or_default());
        }
        let mut rest = value.unwrap_or_default();
        if let Ok(Frame { kind: FrameKind::Event, parts, .. }) = Frame::decode(&mut rest)
            && rest.is_empty()
        {
            return parts.to_event(&mut self.parser, self.event_bytes_max);
        }
        self.plain(record, place)
    }

    fn structured(&mut self, json: &[u8]) -> Result<Draft, Refusal> {
        Draft::new(self.parser.parse(json)?, self.event_bytes_max)
    }

    fn binary<'a>(
        &mut self,
        attributes: impl Iterator<Item = (&'a str, &'a [u8])>,
        content_type: Option<&'a str>,
        data: &[u8],
    ) -> Result<Draft, Refusal> {
        let text = |(name, value): (&'a str, _)| match str::from_utf8(value) {
            Ok(text) => Ok((name, Value::Text(text))),
            Err(_) => Err(Refusal::new(Code::InvalidEvent, format!("ce_{name} is not UTF-8"))),
        };
        let mut attributes = attributes.map(text).collect::<Result<Vec<_>, _>>()?;
        attributes.extend(content_type.map(|it| ("datacontenttype", Value::Text(it))));
        Draft::from_parts(&mut self.parser, attributes, data, self.event_bytes_max)
    }

    fn plain(&mut self, record: &Record<'_>, place: Place<'_>) -> Result<Draft, Refusal> {
        let mut json = self.envelope(record.key.as_deref().unwrap_or_default(), place);
        match record.value.as_deref().map(|value| (value, self.parser.parse(value))) {
            None => json.push_str(r#","emdelete":true"#),
            Some((value, Err(_))) => push_bytes(&mut json, value),
            Some((_, Ok(data))) => {
                // Many producers write the structured mode without its header.
                if has_specversion(data) {
                    match Draft::new(data, self.event_bytes_max) {
                        Err(refusal) if refusal.code != Code::TooLarge => {}
                        outcome => return outcome,
                    }
                }
                json.push_str(r#","datacontenttype":"application/json","data":"#);
                json.push_str(data.raw());
            }
        }
        json.push('}');
        self.structured(json.as_bytes())
    }

    /// The attributes of a plain record, in an object that is still open.
    fn envelope(&self, key: &[u8], Place { topic, origin, time_ms }: Place<'_>) -> String {
        let (system, topic) = (self.system, utf8_percent_encode(topic, NOT_IN_A_PATH));
        let Origin { partition, offset } = origin;
        let mut json = String::with_capacity(512);
        _ = write!(json, r#"{{"specversion":"1.0","id":"{topic}-{partition}-{offset}""#);
        _ = write!(json, r#","source":"/{system}/{topic}","type":"{PLAIN_TYPE}""#);
        _ = match str::from_utf8(key).ok().filter(|key| !key.contains(char::is_control)) {
            Some("") => Ok(()),
            Some(key) => write!(json, r#","subject":{}"#, serde_json::Value::from(key)),
            None => write!(json, r#","subject":"{}","emkeybase64":true"#, STANDARD.encode(key)),
        };
        if let Some(time) = time_ms.and_then(to_time) {
            let (hour, minute, second, ms) = time.as_hms_milli();
            let date = time.date();
            _ = write!(json, r#","time":"{date}T{hour:02}:{minute:02}:{second:02}.{ms:03}Z""#);
        }
        json
    }
}

fn has_specversion(json: Json<'_>) -> bool {
    json.members().into_iter().flatten().any(|(name, _)| name.raw() == r#""specversion""#)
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
