//! The binary mode of the CloudEvents HTTP binding: attributes in headers, data in the body.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_protocol::ApiError;
use percent_encoding::percent_decode_str;

use crate::member::is_data;
use crate::validate::{is_json, media_type};
use crate::{EventBuf, Parser, invalid};

impl EventBuf {
    /// Builds an event from a body and its `ce-*` headers, which are given without that prefix and
    /// still percent-encoded. The event passes the same checks as one in structured mode.
    pub fn from_binary<'a>(
        parser: &mut Parser,
        headers: impl Iterator<Item = (&'a str, &'a [u8])>,
        content_type: Option<&str>,
        body: &[u8],
    ) -> Result<Self, ApiError> {
        let (mut json, mut declared) = (String::with_capacity(body.len() + 256), None);
        let mut is_repaired = false;
        for (name, value) in headers {
            let name = name.to_ascii_lowercase();
            // Node, Python and Java write a header in Latin-1, and their SDKs may not encode it.
            let value = str::from_utf8(value).map(Cow::from).unwrap_or_else(|_| {
                is_repaired = true;
                value.iter().copied().map(char::from).collect()
            });
            let value = unquote(&value).map_or(value, Cow::from);
            let value = percent_decode_str(&value).decode_utf8().map_err(|_| {
                invalid(format!("the ce-{name} header is not UTF-8 once it is decoded"))
            })?;
            if is_data(&name) {
                return Err(invalid(format!(
                    "ce-{name} is no attribute: in binary mode the body is the data"
                )));
            }
            if name != "datacontenttype" {
                push_text(&mut json, &name, &value);
            } else if declared.replace(value.into_owned()).is_some() {
                return Err(invalid("datacontenttype is given twice"));
            }
        }
        // The binding forbids `ce-datacontenttype`, but producers send it. Where the two disagree,
        // `Content-Type` is only the default of their HTTP client.
        let declared = declared.as_deref().filter(|declared| {
            content_type.is_none_or(|sent| {
                media_type(declared).is_some_and(|it| Some(it) != media_type(sent))
            })
        });
        let content_type = declared.or(content_type);
        if let Some(content_type) = content_type {
            push_text(&mut json, "datacontenttype", content_type);
        }
        if !body.is_empty() {
            push_data(&mut json, parser, content_type, body)?;
        }
        json.push_str(if json.is_empty() { "{}" } else { "}" });
        let mut event = Self::new(parser.parse(json.as_bytes())?, usize::MAX)?;
        event.is_repaired |= is_repaired || declared.is_some();
        Ok(event)
    }
}

/// The content of a value that is one quoted string (RFC 9110, section 5.6.4). Quotes anywhere else
/// are part of the value, since several SDKs send them unencoded.
fn unquote(value: &str) -> Option<String> {
    let (mut rest, mut content) = (value.strip_prefix('"')?.chars(), String::new());
    loop {
        match rest.next()? {
            '"' => return rest.as_str().is_empty().then_some(content),
            '\\' => content.push(rest.next()?),
            character => content.push(character),
        }
    }
}

pub(crate) fn push_data(
    json: &mut String,
    parser: &mut Parser,
    content_type: Option<&str>,
    body: &[u8],
) -> Result<(), ApiError> {
    if content_type.is_none_or(is_json) {
        match parser.parse(body) {
            Ok(data) => {
                push_name(json, "data");
                json.push_str(data.raw());
                return Ok(());
            }
            Err(error) if content_type.is_some_and(is_utf8) => {
                return Err(ApiError::new(
                    error.code,
                    format!("Content-Type says JSON, but the body is {error}"),
                ));
            }
            Err(_) => {}
        }
    }
    match std::str::from_utf8(body).ok().filter(|_| content_type.is_some_and(is_utf8_text)) {
        Some(text) => push_text(json, "data", text),
        None => push_bytes(json, body),
    }
    Ok(())
}

/// Whether the type is text in UTF-8. Only then does a JSON string stand for the same bytes as the
/// body.
fn is_utf8_text(content_type: &str) -> bool {
    let content_type = content_type.to_ascii_lowercase();
    media_type(&content_type)
        .is_some_and(|(kind, subtype)| kind == "text" || subtype.rsplit('+').next() == Some("xml"))
        && is_utf8(&content_type)
}

fn is_utf8(content_type: &str) -> bool {
    let mut parameters = content_type.split(';').filter_map(|it| it.trim().split_once('='));
    parameters.find(|(name, _)| name.eq_ignore_ascii_case("charset")).is_none_or(|(_, charset)| {
        let charset = charset.trim_matches('"');
        ["utf-8", "utf8", "us-ascii"].iter().any(|it| it.eq_ignore_ascii_case(charset))
    })
}

pub(crate) fn push_name(json: &mut String, name: &str) {
    json.push(if json.is_empty() { '{' } else { ',' });
    json.push_str(&serde_json::Value::from(name).to_string());
    json.push(':');
}

pub(crate) fn push_text(json: &mut String, name: &str, text: &str) {
    push_name(json, name);
    json.push_str(&serde_json::Value::from(text).to_string());
}

pub(crate) fn push_bytes(json: &mut String, data: &[u8]) {
    push_name(json, "data_base64");
    json.push('"');
    STANDARD.encode_string(data, json);
    json.push('"');
}
