//! Rewrites the few valid attribute values that make Java's `URI` and `OffsetDateTime` throw. In
//! the 1.x SDK, one such event would end the stream.

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// Returns the attribute's value in a form that Java can parse. Nearly all values are unchanged.
pub(super) fn make_parsable<'a>(name: &str, value: &'a str) -> Cow<'a, str> {
    match name {
        "source" | "dataschema" => uri(value),
        "time" => time(value).map_or(value.into(), Cow::from),
        _ => value.into(),
    }
}

fn uri(text: &str) -> Cow<'_, str> {
    let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let main = text.split('#').next().unwrap_or_default();
    let rest = main.split_once(':').filter(|(scheme, _)| !scheme.contains(['/', '?']));
    let rest = rest.map(|(_, rest)| rest);
    // Java requires something after a scheme and after `//`, and allows only IPv6 in brackets.
    if rest == Some("")
        || rest.unwrap_or(main) == "//"
        || ["[v", "[V"].iter().any(|start| text.contains(start))
    {
        return encoded(text).into();
    }
    if !text.contains(char::is_whitespace) {
        return text.into();
    }
    let escape = |it: char| if it.is_whitespace() { encoded(&it.to_string()) } else { it.into() };
    text.chars().map(escape).collect()
}

/// Returns a replacement for a time that Java cannot parse: one with a leap second, with digits
/// below a nanosecond, or with a zone offset of more than 18 hours.
fn time(text: &str) -> Option<String> {
    let (minute, second, rest) = (text.get(..17)?, text.get(17..19)?, text.get(19..)?);
    let (fraction, zone) = rest.split_at(rest.find(['Z', 'z', '+', '-'])?);
    if zone.get(1..)? > "18:00" {
        let time = UNIX_EPOCH + Duration::from_millis(millrace_core::parse_time(text)?);
        return Some(prost_types::Timestamp::from(time).to_string());
    }
    let nanos = fraction.get(..10).unwrap_or(fraction);
    (second == "60" || nanos != fraction)
        .then(|| format!("{minute}{}{nanos}{zone}", second.min("59")))
}
