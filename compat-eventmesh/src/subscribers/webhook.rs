//! Builds the request that pushes one event to a webhook, and interprets the response.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::request::Builder;
use http::{Request, Response};
use millrace_core::{Delivery, Fields, Parser, Parts};
use millrace_gateway::payload::{self, content_type_of, unix_ms};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ring::hmac;

use super::{PushFormat, Webhook};
use crate::common::{MESSAGE_TYPE, json_of};

/// The ASCII characters that the CloudEvents HTTP binding escapes in a header. All non-ASCII
/// characters are escaped too.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');
const PROTOCOL_TYPE: &str = "protocoltype";
const CLOUD_EVENTS: &str = "cloudevents";
/// The other values of `protocoltype` that the 1.x SDK has.
const MESSAGE_PROTOCOLS: [&str; 2] = ["eventmeshmessage", "openmessage"];
const RETRY_AFTER_MAX: Duration = Duration::from_secs(60 * 60);

pub(super) enum PushResult {
    Delivered,
    /// The push is to be retried. This holds the delay that the receiver asked for, which may be
    /// zero.
    Retry(Duration),
    /// The receiver wants no more requests.
    Gone,
    /// The event becomes a dead letter at once.
    Rejected,
}

pub(super) fn build_request(
    webhook: &Webhook,
    secret: Option<&[u8]>,
    delivery: &Delivery,
    is_sync: bool,
) -> anyhow::Result<Request<Vec<u8>>> {
    let (json, mut parser, now) = (json_of(delivery), Parser::default(), unix_ms().to_string());
    let (mut replayed, mut buffer, topic) = (None, Vec::new(), delivery.topic.as_str());
    let parts = Parts::of(delivery.content(&mut replayed), &mut parser, &mut buffer);
    let head = Request::post(&webhook.url)
        .header("X-Em-Timestamp", &now)
        .header("X-Em-Delivery-Id", delivery.id.to_string())
        .header("X-Em-Topic", escaped(topic))
        .header("X-Em-Attempt", delivery.attempt);
    let (mut head, body) = match webhook.format {
        PushFormat::Binary => (binary_headers(head, &parts)?, parts.bytes().to_vec()),
        PushFormat::Form => {
            let (protocol, content) = content(&parts, &json);
            (form_headers(head, protocol, is_sync), form(topic, &parts, &content).into())
        }
    };
    if let Some(key) = secret.map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret)) {
        let sign = |signed: &[u8]| const_hex::encode(hmac::sign(&key, signed));
        // EventMesh's signature covers only the body, so it can be replayed. V2 also covers the
        // timestamp.
        head = head
            .header("X-Em-Signature", sign(&body))
            .header("X-Em-Signature-V2", sign(&[now.as_bytes(), b".", &body].concat()));
    }
    Ok(head.body(body)?)
}

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

fn binary_headers(mut head: Builder, parts: &Parts<'_>) -> anyhow::Result<Builder> {
    let headers = head.headers_mut().ok_or_else(|| anyhow::anyhow!("the URL cannot be used"))?;
    for (name, value) in parts.attributes.iter().filter(|(name, _)| name != payload::CONTENT_TYPE) {
        // Unlike the builder, this does not panic at an event with very many attributes.
        headers.try_insert(
            format!("ce-{name}").parse::<http::HeaderName>()?,
            escaped(value).parse()?,
        )?;
    }
    let guessed =
        || parts.data.as_ref().map(|data| content_type_of(Some("application/json"), data));
    let mut declared = parts.get(payload::CONTENT_TYPE);
    // As `Content-Type`, this would make the receiver treat the data as a whole structured event.
    let is_structured =
        |it: &mut &str| it.to_ascii_lowercase().starts_with("application/cloudevents");
    if let Some(content_type) = declared.take_if(is_structured) {
        headers.try_insert("ce-datacontenttype", escaped(content_type).parse()?)?;
    }
    if let Some(content_type) = declared.or_else(guessed) {
        headers.try_insert(CONTENT_TYPE, content_type.parse()?)?;
    }
    Ok(head)
}

/// Returns the `protocoltype` and the `content` of a form. The content is a message's text, or a
/// whole CloudEvent.
fn content<'a>(parts: &'a Parts<'_>, json: &'a [u8]) -> (&'static str, Cow<'a, [u8]>) {
    let declared = parts.get(PROTOCOL_TYPE);
    let is_declared = |kind: &&str| declared.is_some_and(|it| it.eq_ignore_ascii_case(kind));
    let is_message = declared.is_none() && parts.get("type") == Some(MESSAGE_TYPE);
    match MESSAGE_PROTOCOLS
        .into_iter()
        .find(is_declared)
        .or(is_message.then_some(MESSAGE_PROTOCOLS[0]))
    {
        Some(kind) => (kind, parts.bytes().into()),
        None if declared.is_some() => (CLOUD_EVENTS, json.into()),
        // Receivers look for this attribute in the content to distinguish a CloudEvent from a
        // message.
        None => {
            let mark = format!(r#","{PROTOCOL_TYPE}":"{CLOUD_EVENTS}"}}"#);
            let open = json.strip_suffix(b"}").unwrap_or(json);
            (CLOUD_EVENTS, [open, mark.as_bytes()].concat().into())
        }
    }
}

fn form_headers(head: Builder, protocol: &str, is_sync: bool) -> Builder {
    let headers = [
        ("content-type", "application/x-www-form-urlencoded; charset=UTF-8"),
        ("code", if is_sync { "106" } else { "105" }),
        (PROTOCOL_TYPE, protocol),
        ("protocoldesc", "http"),
        ("protocolversion", "1.0"),
        ("contenttype", "application/cloudevents+json"),
        ("language", "RUST"),
        ("version", "1.0"),
        ("eventmeshcluster", "millrace"),
        ("eventmeship", "0.0.0.0"),
        ("eventmeshenv", "millrace"),
        ("eventmeshidc", "millrace"),
    ];
    headers.into_iter().fold(head, |head, (name, value)| head.header(name, value))
}

fn form(topic: &str, parts: &Parts<'_>, content: &[u8]) -> String {
    let or_id = |name| parts.get(name).or(parts.get("id")).unwrap_or_default().as_bytes();
    let attributes = BTreeMap::from_iter(parts.attributes.iter().cloned());
    let attributes = serde_json::to_vec(&attributes).expect("text is JSON");
    let random = fastrand::u32(..).to_string();
    let fields = [
        ("content", content),
        ("bizseqno", parts.get("bizseqno").map_or(or_id("seqnum"), str::as_bytes)),
        ("uniqueId", or_id("uniqueid")),
        ("randomNo", random.as_bytes()),
        ("topic", topic.as_bytes()),
        ("extFields", &attributes),
    ];
    let encoded = |value| String::from_iter(form_urlencoded::byte_serialize(value));
    fields.map(|(name, value)| format!("{name}={}", encoded(value))).join("&")
}

pub(super) fn parse_response(format: PushFormat, response: &Response<Bytes>) -> PushResult {
    let ret_code = || {
        let mut parser = Parser::default();
        Fields::of_body(&mut parser, response.body()).ok()?.number("retCode", 0..=u8::MAX).ok()?
    };
    let retry_after = || {
        let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
        let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        Some(text.parse().ok().map(Duration::from_secs).or_else(until)?.min(RETRY_AFTER_MAX))
    };
    match (format, response.status().as_u16()) {
        (PushFormat::Binary, 200..=299) => PushResult::Delivered,
        (PushFormat::Form, 200..=299) => match ret_code() {
            Some(0 | 1) => PushResult::Delivered,
            Some(2 | 5) => PushResult::Retry(Duration::ZERO),
            _ => PushResult::Rejected,
        },
        (PushFormat::Form, 410 | 415) => PushResult::Rejected,
        (PushFormat::Binary, 410) => PushResult::Gone,
        (_, 429 | 503) => PushResult::Retry(retry_after().unwrap_or_default()),
        _ => PushResult::Retry(Duration::ZERO),
    }
}
