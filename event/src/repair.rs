//! Rewrites an invalid event, where its producer's intent is unambiguous.
//!
//! The result depends only on the event, so a retry keeps its `source` and `id` for deduplication.
//! The result is validated again, so whatever cannot be repaired here is left as it is.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use fluent_uri::{Iri, IriRef};
use millrace_protocol::ApiError;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::member::{Member, is_data};
use crate::validate::{MEMBERS_MAX, has_control, is_legal_name, media_type};
use crate::{Attribute, Json, invalid, timestamp};

/// The extension that receives a relative `dataschema`, which cannot be made valid.
const RELATIVE_SCHEMA: &str = "emdataschema";
/// With transaction metadata, Debezium's PostgreSQL events have both the database's id for a
/// transaction and Debezium's own, under names that differ only in case.
const DEBEZIUM_SOURCE_TX: &str = "iodebeziumtxId";
const DEBEZIUM_TX: &str = "iodebeziumtxid";
/// The attributes that `emsignature` covers.
const SIGNED: [&str; 3] = ["id", "source", "type"];

const NOT_IN_A_URI: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');
const NOT_OUTSIDE_A_HOST: &AsciiSet = &NOT_IN_A_URI.add(b'[').add(b']');
const NOT_IN_A_FIRST_SEGMENT: &AsciiSet = &NOT_OUTSIDE_A_HOST.add(b':').add(b'@');

/// The repair of one member's value.
enum Change {
    Remove,
    Replace(String),
    /// The value is kept under this name.
    Move(&'static str),
}

/// The JSON of the repaired event, or `None` if there is nothing to repair.
pub(crate) fn repair(event: Json<'_>) -> Result<Option<String>, ApiError> {
    let members = event.members().into_iter().flatten().take(MEMBERS_MAX + 1);
    let sent = Vec::from_iter(members.map(|(key, value)| Member::new(key, value)));
    if sent.len() > MEMBERS_MAX || sent.iter().any(|it| it.name.len() > Attribute::NAME_BYTES_MAX) {
        return Ok(None);
    }
    let mut names = Vec::from_iter(sent.iter().map(|member| legal_name(&member.name)));
    let value_of = |name| sent.iter().position(|it| it.name == name && !it.json.is_null());
    if let Some((source, own)) = value_of(DEBEZIUM_SOURCE_TX).zip(value_of(DEBEZIUM_TX))
        && sent[source].json.raw() != sent[own].json.raw()
    {
        names[source] = "iodebeziumsourcetxid".into();
    }
    let given = |key: &str| {
        let mut members = names.iter().zip(&sent);
        members.find(|(name, it)| *name == key && !it.json.is_null()).map(|(_, it)| it)
    };

    let (mut kept, mut is_changed) = (Vec::<(&str, Cow<'_, str>, &str)>::new(), false);
    for (index, (name, member)) in names.iter().zip(&sent).enumerate() {
        if sent[..index].iter().any(|earlier| earlier.name == member.name) {
            return Err(invalid(format!("{} is given twice", member.name)));
        }
        let change = match &**name {
            "data" => change_data(member.json, given("datacontenttype"), given("data_base64")),
            _ if member.json.is_null() => Some(Change::Remove),
            name => change_attribute(name, member),
        };
        is_changed |= change.is_some() || *name != member.name;
        let (name, value) = match change {
            Some(Change::Remove) => continue,
            Some(Change::Replace(_))
                if SIGNED.contains(&&**name) && given("emsignature").is_some() =>
            {
                let problem = "is not valid, and cannot be repaired since emsignature covers it";
                return Err(invalid(format!("{name} {problem}")));
            }
            Some(Change::Replace(text)) => (&**name, quoted(text).into()),
            Some(Change::Move(name)) => (name, member.json.raw().into()),
            None => (&**name, Cow::from(member.json.raw())),
        };
        match kept.iter().find(|(earlier, ..)| *earlier == name) {
            None => kept.push((name, value, &member.name)),
            Some((_, earlier, _)) if *earlier == value => {}
            Some((.., earlier)) => {
                return Err(invalid(format!(
                    "{earlier} and {} would both be named {name}, and their values differ",
                    member.name
                )));
            }
        }
    }
    Ok(is_changed.then(|| {
        let mut json = String::with_capacity(event.raw().len() + 64);
        for (name, value, _) in &kept {
            let separator = if json.is_empty() { "{" } else { "," };
            json.extend([separator, &quoted((*name).into()), ":", value]);
        }
        json + if kept.is_empty() { "{}" } else { "}" }
    }))
}

fn quoted(text: String) -> String {
    serde_json::Value::from(text).to_string()
}

/// Converts a name such as `iodebeziumtxId` or `tenant_id` to lower case without separators.
fn legal_name(name: &str) -> Cow<'_, str> {
    if is_legal_name(name) {
        return name.into();
    }
    let lower = name.to_ascii_lowercase();
    if is_data(&lower) {
        return lower.into();
    }
    let joined = lower.replace(['_', '-', '.'], "");
    // An attribute must not turn into the data, nor the data into an attribute.
    match is_legal_name(&joined) && !matches!(&*joined, "data" | "database64") {
        true => joined.into(),
        false => name.into(),
    }
}

fn change_data(
    data: Json<'_>,
    content_type: Option<&Member<'_>>,
    base64: Option<&Member<'_>>,
) -> Option<Change> {
    if data.is_null() {
        return base64.map(|_| Change::Remove);
    }
    let (kind, subtype) = media_type(content_type?.text.as_deref()?)?;
    let is_plain_text = kind.eq_ignore_ascii_case("text") && subtype.eq_ignore_ascii_case("plain");
    (is_plain_text && !data.raw().starts_with('"')).then(|| {
        let mut text = String::new();
        data.write_compact(&mut text);
        Change::Replace(text)
    })
}

fn change_attribute(name: &str, member: &Member<'_>) -> Option<Change> {
    let Some(text) = member.json.as_str() else { return change_number(name, member) };
    let replacement = match (name, &*text) {
        ("data_base64", text) => standard_base64(text),
        (_, text) if text.len() > Attribute::VALUE_BYTES_MAX || has_control(text) => None,
        ("time" | "datacontenttype", "") | ("dataschema", "" | "#") => {
            return Some(Change::Remove);
        }
        ("specversion", "1" | "1.0.1" | "1.0.2") => Some("1.0".into()),
        ("time", text) => timestamp::to_rfc3339(text),
        ("source", text) if IriRef::parse(text).is_err() => {
            encodings(text).find(|uri| IriRef::parse(&**uri).is_ok())
        }
        ("dataschema", text) if Iri::parse(text).is_err() => {
            let absolute = encodings(text).find(|uri| Iri::parse(&**uri).is_ok());
            return Some(absolute.map_or(Change::Move(RELATIVE_SCHEMA), Change::Replace));
        }
        _ => None,
    };
    replacement.filter(|new| *new != text).map(Change::Replace)
}

/// A number that an attribute cannot hold becomes a string of the same digits.
fn change_number(name: &str, member: &Member<'_>) -> Option<Change> {
    let digits = member.json.raw();
    let text = match name {
        _ if !digits.starts_with(|first: char| first == '-' || first.is_ascii_digit()) => None,
        "specversion" => Some(if digits == "1" { "1.0" } else { digits }),
        "id" | "subject" => Some(digits),
        "source" | "type" | "time" | "datacontenttype" | "dataschema" | "data_base64" => None,
        _ => member.value().is_none().then_some(digits),
    };
    text.map(|text| Change::Replace(text.into()))
}

/// The ways to percent-encode text as a URI, from the one that changes least.
fn encodings(text: &str) -> impl Iterator<Item = String> {
    let mut pieces = text.split('%');
    let mut escaped = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_escape = piece.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
        escaped.extend([if is_escape { "%" } else { "%25" }, piece]);
    }
    if let Some((start, fragment)) = escaped.split_once('#') {
        escaped = format!("{start}#{}", fragment.replace('#', "%23"));
    }
    let sets = [NOT_IN_A_URI, NOT_OUTSIDE_A_HOST, NOT_IN_A_FIRST_SEGMENT];
    sets.into_iter().map(move |set| utf8_percent_encode(&escaped, set).to_string())
}

/// Converts base64 with MIME's line breaks, the URL-safe alphabet or no padding to the standard
/// form.
fn standard_base64(text: &str) -> Option<String> {
    let text = text.replace(['\r', '\n'], "").replace('-', "+").replace('_', "/");
    STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok().map(|bytes| STANDARD.encode(bytes))
}
