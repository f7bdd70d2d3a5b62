//! The binary mode of the CloudEvents HTTP binding: attributes in headers, data in the body.

use std::borrow::Cow;

use millrace_protocol::ApiError;
use percent_encoding::percent_decode_str;

use crate::member::is_data;
use crate::validate::{is_json, media_type};
use crate::{Data, EventBuf, Parser, Value, invalid};

impl EventBuf {
    /// Builds an event from a body and its `ce-*` headers, which are given without that prefix and
    /// still percent-encoded. The event passes the same checks as one in structured mode.
    pub fn from_binary<'a>(
        parser: &mut Parser,
        headers: impl Iterator<Item = (&'a str, &'a [u8])>,
        content_type: Option<&str>,
        body: &[u8],
    ) -> Result<Self, ApiError> {
        let (mut attributes, mut declared) = (Vec::with_capacity(8), None);
        let mut is_repaired = false;
        for (name, value) in headers {
            let name = match name.bytes().any(|byte| byte.is_ascii_uppercase()) {
                true => Cow::from(name.to_ascii_lowercase()),
                false => Cow::from(name),
            };
            let value = decode_header(value, &mut is_repaired).ok_or_else(|| {
                invalid(format!("the ce-{name} header is not UTF-8 once it is decoded"))
            })?;
            if is_data(&name) {
                return Err(invalid(format!(
                    "ce-{name} is no attribute: in binary mode the body is the data"
                )));
            }
            if name != "datacontenttype" {
                attributes.push((name, value));
            } else if declared.replace(value).is_some() {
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
        let attributes = (attributes.iter().map(|(name, value)| (&**name, &**value)))
            .chain(content_type.map(|it| ("datacontenttype", it)))
            .map(|(name, value)| (name, Value::Text(value)));
        let data = data_of(parser, content_type, body)?;
        let mut event = Self::from_attributes(parser, attributes, data, usize::MAX)?;
        event.summary.is_repaired |= is_repaired || declared.is_some();
        Ok(event)
    }
}

/// Returns `None` if the value is not UTF-8 once its escapes are decoded.
fn decode_header<'a>(value: &'a [u8], is_repaired: &mut bool) -> Option<Cow<'a, str>> {
    // Node, Python and Java write a header in Latin-1, and their SDKs may not encode it.
    let text = str::from_utf8(value).map(Cow::from).unwrap_or_else(|_| {
        *is_repaired = true;
        value.iter().copied().map(char::from).collect()
    });
    let text = unquote(&text).map_or(text, Cow::from);
    if !text.contains('%') {
        return Some(text);
    }
    Some(percent_decode_str(&text).decode_utf8().ok()?.into_owned().into())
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

/// Tells from its content type what a body is.
pub(crate) fn data_of<'a>(
    parser: &mut Parser,
    content_type: Option<&str>,
    body: &'a [u8],
) -> Result<Data<'a>, ApiError> {
    if body.is_empty() {
        return Ok(Data::NONE);
    }
    if content_type.is_none_or(is_json) {
        match parser.parse_data(body) {
            Ok(_) => return Ok(Data { bytes: body, ..Data::json("") }),
            Err(error) if content_type.is_some_and(is_utf8) => {
                let message = format!("Content-Type says JSON, but the body is {error}");
                return Err(ApiError::new(error.code, message));
            }
            Err(_) => return Ok(Data::bytes(body)),
        }
    }
    let text = str::from_utf8(body).ok().filter(|_| content_type.is_some_and(is_utf8_text));
    Ok(text.map_or(Data::bytes(body), Data::text))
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
