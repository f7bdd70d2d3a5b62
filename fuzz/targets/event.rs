//! Events in structured, batch and binary mode, against `serde_json`: the same texts are JSON, and
//! what is accepted comes out on one line with every token as it went in, or is repaired to a
//! valid event.

#![no_main]

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use libfuzzer_sys::fuzz_target;
use millrace_event::{BatchReader, EventBuf, Events, Parser};
use serde_json::Value;
use serde_json::value::RawValue;

const EVENT_BYTES_MAX: usize = 2048;
const REQUIRED: [(&str, &[u8]); 4] =
    [("specversion", b"1.0"), ("id", b"1"), ("source", b"/s"), ("type", b"t")];

fn without_mark(input: &[u8]) -> &[u8] {
    input.strip_prefix("\u{feff}".as_bytes()).unwrap_or(input)
}

/// Valid JSON less the white space between its tokens.
fn compact(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let keep = |&character: &char| {
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        in_string || !character.is_ascii_whitespace()
    };
    json.chars().filter(keep).collect()
}

/// Values stay text, so that every digit is compared.
fn members(event: &str) -> serde_json::Result<BTreeMap<String, String>> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(event)?;
    Ok(members.into_iter().map(|(name, value)| (name, compact(value.get()))).collect())
}

/// Checks what holds for every accepted event, and returns its members.
fn check_event(event: &EventBuf) -> BTreeMap<String, String> {
    let json = &*event.json();
    assert_eq!(json.len(), event.json_len());
    assert!(!json.contains(['\n', '\r']));
    assert_eq!(json, compact(json));
    let members = members(json).expect("the output is a JSON object");
    assert!(REQUIRED.iter().all(|(name, _)| members.contains_key(*name)));
    for (name, value) in
        members.iter().filter(|(name, _)| !matches!(&name[..], "data" | "data_base64"))
    {
        assert_eq!(
            event.text_attribute(name),
            serde_json::from_str::<String>(value).ok().as_deref()
        );
    }
    let again = EventBuf::new(Parser::default().parse(json.as_bytes()).unwrap(), usize::MAX);
    let again = again.expect("the output is accepted in its turn");
    assert_eq!((&*again.json(), again.is_repaired()), (json, false));
    members
}

fn check_structured(sent: &RawValue, event: &EventBuf) {
    assert!(event.json_len() <= EVENT_BYTES_MAX);
    let kept = check_event(event);
    // A name that is half of a surrogate pair is no Rust string.
    if let Ok(mut sent) = members(sent.get()) {
        sent.retain(|name, value| name == "data" || value != "null");
        if !event.is_repaired() {
            return assert_eq!(kept, sent);
        }
        // A repair changes data only by quoting it, or by leaving out a null beside `data_base64`.
        if let Some((sent, kept)) = sent.get("data").zip(kept.get("data")) {
            let quoted = Value::from(&**sent).to_string();
            assert!(kept == sent || *kept == quoted);
        } else {
            assert!(sent.get("data").is_none_or(|data| data == "null"));
        }
    }
}

/// `Value` refuses some valid JSON (huge numbers, deep nesting) and `RawValue` accepts some that we
/// refuse (half surrogates, any depth), so our result must lie between the two.
fn structured(parser: &mut Parser, input: &[u8]) {
    let text = without_mark(input);
    compare_batch_readers(parser, input);
    let Ok(json) = parser.parse(input) else {
        assert!(serde_json::from_slice::<Value>(text).is_err(), "valid JSON was refused");
        return;
    };
    let sent: &RawValue = serde_json::from_slice(text).expect("broken JSON was accepted");
    assert_eq!(json.raw(), sent.get());
    if let Ok(event) = EventBuf::new(json, EVENT_BYTES_MAX) {
        check_structured(sent, &event);
    }
    if let Ok(events) = Events::of_array(json, EVENT_BYTES_MAX) {
        let sent: Vec<&RawValue> = serde_json::from_slice(text).expect("a batch is an array");
        assert_eq!(events.len(), sent.len());
        sent.iter()
            .zip(events.to_owned_events())
            .for_each(|(sent, it)| check_structured(sent, &it));
    }
}

/// Reading a batch one event at a time must give what reading it at once gives. Only the limit on
/// nesting differs, by the array's own level.
fn compare_batch_readers(parser: &mut Parser, input: &[u8]) {
    let texts = |events: Events| Vec::from_iter(events.iter().map(|it| it.json().into_owned()));
    let whole = parser.parse(input).and_then(|json| Events::of_array(json, EVENT_BYTES_MAX));
    let stepwise = BatchReader::new(input, EVENT_BYTES_MAX).and_then(|mut reader| {
        let mut events = Events::with_capacity(0);
        while reader.read(input, parser, &mut events).ok()? {}
        Some(events)
    });
    if !whole.as_ref().is_err_and(|error| error.message.contains("nested deeper")) {
        assert_eq!(stepwise.map(texts), whole.ok().map(texts));
    }
}

/// Reads the input as three lines: a content type, one `name:value` header, and the body.
fn binary(parser: &mut Parser, input: &[u8]) -> Option<()> {
    let mut lines = input.splitn(3, |byte| *byte == b'\n');
    let content_type = Some(str::from_utf8(lines.next()?).ok()?).filter(|text| !text.is_empty());
    let extra = str::from_utf8(lines.next()?).ok()?.split_once(':');
    let body = lines.next()?;
    let headers = REQUIRED.into_iter().chain(extra.map(|(name, value)| (name, value.as_bytes())));
    let kept = check_event(&EventBuf::from_binary(parser, headers, content_type, body).ok()?);

    let text = |json: &String| serde_json::from_str::<String>(json).ok();
    match (kept.get("data"), kept.get("data_base64")) {
        (None, None) => assert!(body.is_empty()),
        (None, Some(encoded)) => assert_eq!(text(encoded), Some(STANDARD.encode(body))),
        (Some(data), None) => {
            let is_the_text = text(data).is_some_and(|text| text.as_bytes() == body);
            assert!(is_the_text || *data == compact(str::from_utf8(without_mark(body)).unwrap()));
        }
        (Some(_), Some(_)) => panic!("the event has its data twice"),
    }
    Some(())
}

fuzz_target!(|input: &[u8]| {
    // One parser, so that whatever it keeps from one input meets the next.
    let parser = &mut Parser::default();
    structured(parser, input);
    binary(parser, input);
    let head = br#"{"specversion":"1.0","id":"1","source":"/s","type":"t","data":"#;
    structured(parser, &[head, input, b"}"].concat());
    for name in ["source", "time", "dataschema", "data_base64"] {
        let source = if name == "source" { "" } else { r#""source":"/s","# };
        let head = format!(r#"{{"specversion":"1.0","id":"1",{source}"type":"t","{name}":""#);
        structured(parser, &[head.as_bytes(), input, br#""}"#].concat());
    }
});
