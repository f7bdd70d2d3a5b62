//! The binary mode of the CloudEvents HTTP binding: attributes in headers, data in the body.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode;

use super::rules::{is_json, media_type};
use super::{Draft, Parser, invalid, is_data};
use crate::Refusal;

impl Draft {
    /// Builds an event from `ce-*` headers, given without that prefix and still percent-encoded. It
    /// then passes the same checks as one in structured mode.
    pub fn from_binary<'a>(
        parser: &mut Parser,
        headers: impl Iterator<Item = (&'a str, &'a [u8])>,
        content_type: Option<&str>,
        body: &[u8],
    ) -> Result<Self, Refusal> {
        let mut content_type = content_type.map(str::to_owned);
        let mut json = String::with_capacity(body.len() + 256);
        for (name, value) in headers {
            let name = name.to_ascii_lowercase();
            let value = percent_decode(value).decode_utf8();
            let value = value.map_err(|_| {
                invalid(format!("the ce-{name} header is not UTF-8 once it is decoded"))
            })?;
            if is_data(&name) {
                return Err(invalid(format!(
                    "ce-{name} is no attribute: in binary mode the body is the data"
                )));
            }
            // The binding forbids this header, but SDKs send it beside Content-Type.
            if name == "datacontenttype" {
                content_type.get_or_insert_with(|| value.into_owned());
            } else {
                push_text(&mut json, &name, &value);
            }
        }
        if let Some(content_type) = &content_type {
            push_text(&mut json, "datacontenttype", content_type);
        }
        if !body.is_empty() {
            push_data(&mut json, parser, content_type.as_deref(), body)?;
        }
        json.push_str(if json.is_empty() { "{}" } else { "}" });
        Self::new(parser.parse(json.as_bytes())?, usize::MAX)
    }
}

pub(super) fn push_data(
    json: &mut String,
    parser: &mut Parser,
    content_type: Option<&str>,
    body: &[u8],
) -> Result<(), Refusal> {
    if content_type.is_none_or(is_json) {
        match parser.parse(body) {
            Ok(data) => {
                push_name(json, "data");
                json.push_str(data.raw());
                return Ok(());
            }
            Err(refusal) if content_type.is_some() => {
                return Err(Refusal::new(
                    refusal.code,
                    format!("Content-Type says JSON, but the body is {refusal}"),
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

/// Only then does a JSON string stand for the same bytes as the body.
fn is_utf8_text(content_type: &str) -> bool {
    let content_type = content_type.to_ascii_lowercase();
    let charset =
        content_type.split(';').find_map(|parameter| parameter.trim().strip_prefix("charset="));
    media_type(&content_type)
        .is_some_and(|(kind, subtype)| kind == "text" || subtype.rsplit('+').next() == Some("xml"))
        && charset.is_none_or(|charset| matches!(charset.trim_matches('"'), "utf-8" | "us-ascii"))
}

pub(super) fn push_name(json: &mut String, name: &str) {
    json.push(if json.is_empty() { '{' } else { ',' });
    json.push_str(&serde_json::Value::from(name).to_string());
    json.push(':');
}

pub(super) fn push_text(json: &mut String, name: &str, text: &str) {
    push_name(json, name);
    json.push_str(&serde_json::Value::from(text).to_string());
}

pub(super) fn push_bytes(json: &mut String, data: &[u8]) {
    push_name(json, "data_base64");
    json.push('"');
    STANDARD.encode_string(data, json);
    json.push('"');
}
