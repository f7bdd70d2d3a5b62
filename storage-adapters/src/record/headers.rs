//! Adds to an event the headers of its record that are not CloudEvents attributes.
//!
//! `emheaders` lists them all without loss, and `header<name>` repeats each for filters. No other
//! attribute is added and none is replaced, so a header cannot change what an event means.

use millrace_core::{ApiError, Attribute, EventBuf, Parser};
use percent_encoding::percent_encode;

use super::{NOT_IN_A_PATH, RawHeader};

const LIST: &str = "emheaders";
const PREFIX: &str = "header";
/// How many headers get an attribute of their own.
const COPIES_MAX: usize = 64;

type Extension = (String, String);

/// Returns the event with the headers added. The copies for filters are left out if they do not
/// fit, and this fails if the list does not fit either.
pub(super) fn attach(
    event: &EventBuf,
    headers: &[RawHeader<'_>],
    parser: &mut Parser,
    bytes_max: usize,
) -> Result<EventBuf, ApiError> {
    let mut with = |extensions: &[Extension]| {
        let mut json = event.json().strip_suffix('}').unwrap_or_default().to_owned();
        for (name, value) in extensions {
            json += &format!(r#","{name}":{}"#, serde_json::Value::from(&**value));
        }
        json.push('}');
        EventBuf::new(parser.parse(json.as_bytes())?, bytes_max)
    };
    let mut extensions = list(event, headers);
    let list_len = extensions.len();
    extensions.extend(copies(event, headers));
    with(&extensions).or_else(|_| with(&extensions[..list_len]))
}

/// Encodes the headers as a query string, split over `emheaders`, `emheaders2` and so on, since an
/// attribute's length is limited. An event that came from another record already has such a list,
/// which is continued.
fn list(event: &EventBuf, headers: &[RawHeader<'_>]) -> Vec<Extension> {
    let mut text = String::new();
    for (index, (name, value)) in headers.iter().enumerate() {
        if index > 0 || event.attribute(LIST).is_some() {
            text.push('&');
        }
        text.extend(percent_encode(name, NOT_IN_A_PATH));
        if let Some(value) = value {
            text.push('=');
            text.extend(percent_encode(value, NOT_IN_A_PATH));
        }
    }
    let names = [LIST.to_owned()].into_iter().chain((2..).map(|it: u32| format!("{LIST}{it}")));
    let starts = (0..text.len().max(1)).step_by(Attribute::VALUE_BYTES_MAX);
    let pieces = starts.map(|at| text[at..text.len().min(at + Attribute::VALUE_BYTES_MAX)].into());
    names.filter(|name| event.attribute(name).is_none()).zip(pieces).collect()
}

/// Returns a `header<name>` attribute for each header that fits one. If several map to the same
/// name, the last wins.
fn copies(event: &EventBuf, headers: &[RawHeader<'_>]) -> Vec<Extension> {
    let mut copies = Vec::<Extension>::new();
    let is_new = |(name, _): &Extension| event.attribute(name).is_none();
    for copy in headers.iter().filter_map(copy_of).filter(is_new) {
        match copies.iter().position(|(name, _)| *name == copy.0) {
            Some(index) => copies[index] = copy,
            None if copies.len() < COPIES_MAX => copies.push(copy),
            None => {}
        }
    }
    copies
}

fn copy_of(&(name, value): &RawHeader<'_>) -> Option<Extension> {
    let letters = name.iter().filter(|it| it.is_ascii_alphanumeric());
    let letters = String::from_iter(letters.map(|it| char::from(it.to_ascii_lowercase())));
    let value = str::from_utf8(value?).ok()?;
    let fits = (1..=Attribute::NAME_BYTES_MAX - PREFIX.len()).contains(&letters.len())
        && value.len() <= Attribute::VALUE_BYTES_MAX
        && !value.contains(char::is_control);
    fits.then(|| (format!("{PREFIX}{letters}"), value.into()))
}
