use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_core::{ApiError, BackendOffset, ErrorCode, EventBuf, Parser};
use serde_json::{Value, json};

use super::*;
use crate::{ErrorKind, OutgoingEvent};

const FORMATS: [Format; 3] = [Format::Structured, Format::Binary, Format::EventMesh];
const HEAD: &str = r#"{"specversion":"1.0","id":"1","source":"/s","type":"t""#;

fn event(members: &str) -> OutgoingEvent {
    let json = format!("{HEAD}{members}}}");
    let parsed = EventBuf::new(Parser::default().parse(json.as_bytes()).unwrap(), usize::MAX);
    OutgoingEvent::Published(parsed.unwrap())
}

fn read(record: &Record<'_>) -> Result<String, ApiError> {
    let backend_offset = BackendOffset { partition: 2, offset: 7 };
    let metadata = RecordMetadata {
        topic: "a%b",
        backend_offset,
        time_ms: Some(1_700_000_000_042),
        is_compacted: false,
    };
    Reader::new("kafka", 1000).read(record, metadata).map(|event| event.json().into_owned())
}

fn plain<'a>(key: &'a [u8], value: Option<&'a [u8]>) -> Record<'a> {
    Record { key: Some(key.into()), value: value.map(Cow::from), headers: Vec::new() }
}

#[test]
fn events_round_trip_in_every_format() {
    let zeros = format!(r#","datacontenttype":"text/plain","data_base64":"{}""#, "A".repeat(800));
    let cases = [
        "",
        r#","subject":"50%25 \"é\"","data":{"big":123456789012345678901234567890,"e":1.10e999}"#,
        r#","data":"text""#,
        r#","data":null"#,
        r#","emdelete":"true""#,
        r#","datacontenttype":"text/plain","data":"two\nlines""#,
        r#","datacontenttype":"application/vnd.a+json; v=1","data":"quoted""#,
        r#","datacontenttype":"application/json","data_base64":"/wA=""#,
        r#","data_base64":"/wA=""#,
        &zeros,
    ];
    for (format, members) in FORMATS.into_iter().flat_map(|it| cases.map(|case| (it, case))) {
        let event = event(members);
        let back = read(&Writer::new(format).write(&event).unwrap());
        assert_eq!(back.unwrap(), event.view().json(), "{format:?}");
    }
}

#[test]
fn an_event_whose_data_is_an_event_stays_the_outer_one() {
    let event = event(&format!(r#","datacontenttype":"{STRUCTURED_TYPE}","data":{HEAD}}}"#));
    for format in FORMATS {
        assert_eq!(read(&Writer::new(format).write(&event).unwrap()).unwrap(), event.view().json());
    }
}

#[test]
fn the_key_is_the_partition_key_or_else_the_subject() {
    let cases =
        [(r#","subject":"s","partitionkey":7"#, Some("7")), (r#","subject":"s""#, Some("s"))];
    for (members, key) in cases.into_iter().chain([("", None)]) {
        let (event, mut writer) = (event(members), Writer::new(Format::Structured));
        assert_eq!(writer.write(&event).unwrap().key.as_deref(), key.map(str::as_bytes));
    }
}

#[test]
fn only_a_deletion_is_written_as_a_tombstone() {
    let mut writer = Writer::new(Format::Binary);
    assert_eq!(writer.write(&event("")).unwrap().value.as_deref(), Some(&[][..]));
    assert_eq!(writer.write(&event(r#","emdelete":true"#)).unwrap().value, None);

    let event = event("");
    let without_value = Record { value: None, ..writer.write(&event).unwrap() };
    assert_eq!(read(&without_value).unwrap(), event.view().json());
}

#[test]
fn what_no_frame_can_hold_is_refused() {
    let long = event(&format!(r#","note":"{}""#, "x".repeat(4097)));
    assert_eq!(Writer::new(Format::EventMesh).write(&long).unwrap_err().kind, ErrorKind::TooLarge);
}

#[test]
fn plain_records_are_wrapped() {
    let wrapped = |subject: &str, rest: &str| {
        let head = r#"{"specversion":"1.0","id":"a%25b-2-7","source":"/kafka/a%25b""#;
        let time = r#""time":"2023-11-14T22:13:20.042Z""#;
        format!(r#"{head},"type":"millrace.record",{subject}{time},{rest}}}"#)
    };
    let json = |data: &str| format!(r#""datacontenttype":"application/json","data":{data}"#);
    let (named, coded) = (r#""subject":"k","#, r#""subject":"AAE=","emkeybase64":true,"#);
    let cases = [
        (plain(b"k", Some(b" [1.0, 1e999]\n")), wrapped(named, &json("[1.0,1e999]"))),
        (plain(b"k", Some(br#"{"specversion":2}"#)), wrapped(named, &json(r#"{"specversion":2}"#))),
        (plain(b"k", None), wrapped(named, r#""emdelete":true"#)),
        (plain(b"", Some(b"hi")), wrapped("", r#""data_base64":"aGk=""#)),
        (plain(b"\0\x01", Some(b"")), wrapped(coded, r#""data_base64":"""#)),
        (plain(b"k", Some(b"\xEF\x01\x03")), wrapped(named, r#""data_base64":"7wED""#)),
    ];
    for (record, expected) in cases {
        assert_eq!(read(&record).unwrap(), expected);
    }
}

#[test]
fn a_cloudevent_needs_no_header() {
    let event = event(r#","data":1"#);
    assert_eq!(
        read(&plain(b"k", Some(event.view().json().as_bytes()))).unwrap(),
        event.view().json()
    );
}

#[test]
fn a_debezium_record_is_repaired_with_or_without_its_header() {
    let sent = format!(r#"{HEAD},"iodebeziumtxId":"565","iodebeziumtxid":null,"data":1}}"#);
    let expected = format!(r#"{HEAD},"iodebeziumtxid":"565","data":1}}"#);
    let mut record = plain(b"k", Some(sent.as_bytes()));
    assert_eq!(read(&record).unwrap(), expected);
    record.headers.push((CONTENT_TYPE.into(), STRUCTURED_TYPE.as_bytes().into()));
    assert_eq!(read(&record).unwrap(), expected);

    let headers = [("specversion", "1.0"), ("id", "1"), ("source", "/s"), ("type", "t")];
    let headers = headers.into_iter().chain([("iodebezium_txId", "565")]);
    let headers = headers.map(|(name, it)| (format!("ce_{name}").into(), it.as_bytes().into()));
    let record = Record { headers: headers.collect(), ..plain(b"k", Some(b"1")) };
    assert_eq!(read(&record).unwrap(), expected);
}

#[test]
fn invalid_cloudevents_and_large_records_are_unreadable() {
    for (name, value) in [("Content-Type", STRUCTURED_TYPE), ("ce_specversion", "1.0")] {
        let headers = vec![(name.into(), value.as_bytes().into())];
        let record = Record { headers, ..plain(b"k", Some(b"{}")) };
        assert_eq!(read(&record).unwrap_err().code, ErrorCode::InvalidEvent);
    }
    assert_eq!(read(&plain(b"k", Some(&[0; 1000]))).unwrap_err().code, ErrorCode::TooLarge);
}

const BINARY: [RawHeader<'_>; 4] = [
    (b"ce_specversion", Some(b"1.0")),
    (b"ce_id", Some(b"1")),
    (b"ce_source", Some(b"/s")),
    (b"ce_type", Some(b"t")),
];
const METADATA: RecordMetadata<'_> = RecordMetadata {
    topic: "t",
    backend_offset: BackendOffset { partition: 0, offset: 0 },
    time_ms: None,
    is_compacted: false,
};
const STRUCTURED: RawHeader<'_> = (b"content-type", Some(STRUCTURED_TYPE.as_bytes()));

fn text<'a>(name: &'a str, value: &'a str) -> RawHeader<'a> {
    (name.as_bytes(), Some(value.as_bytes()))
}

fn read_from(system: &'static str, value: &[u8], headers: &[&[RawHeader<'_>]]) -> Value {
    let (mut reader, headers) = (Reader::new(system, 1 << 20), headers.concat());
    let event = reader.read_raw(Some(b"k"), Some(value), headers.iter().copied(), METADATA);
    serde_json::from_str(&event.unwrap().view().json()).unwrap()
}

fn read_with(value: &[u8], headers: &[&[RawHeader<'_>]]) -> Value {
    read_from("kafka", value, headers)
}

fn expected(members: &str) -> Value {
    serde_json::from_str(&event(members).view().json()).unwrap()
}

#[test]
fn a_value_that_is_no_object_or_array_arrives_byte_for_byte() {
    for value in [" 12 ", "12", "1.0\n", "null", "true", r#""a""#, "{", " [1"] {
        let event = read_with(value.as_bytes(), &[]);
        assert_eq!(
            (&event["data_base64"], event.get("data")),
            (&json!(STANDARD.encode(value)), None)
        );
    }
    assert_eq!(read_with(b" 12 ", &[&BINARY]), expected(r#","data_base64":"IDEyIA==""#));
    assert_eq!(read_with(b" [ 12 ]", &[&BINARY]), expected(r#","data":[12]"#));
}

#[test]
fn every_header_arrives_in_every_format() {
    let headers = [
        text("Trace-Id", "a"),
        text("trace_id", "b c&d=é"),
        (b"\xFF", Some(b"\0\xFE")),
        (b"none", None),
        text("empty", ""),
        text("lines", "a\nb"),
    ];
    let whole = event("");
    let mut framer = Writer::new(Format::EventMesh);
    let frame = framer.write(&whole).unwrap().value.unwrap();
    let json = whole.view().json();
    let json = json.as_bytes();
    let cases =
        [(&b"x"[..], &[][..]), (b"", &BINARY), (json, &[STRUCTURED]), (json, &[]), (&frame, &[])];
    for (value, own) in cases {
        let mut wanted = read_with(value, &[own]);
        wanted["emheaders"] =
            json!("Trace-Id=a&trace_id=b%20c%26d%3D%C3%A9&%FF=%00%FE&none&empty=&lines=a%0Ab");
        (wanted["headertraceid"], wanted["headerempty"]) = (json!("b c&d=é"), json!(""));
        assert_eq!(read_with(value, &[own, &headers]), wanted);
    }
}

#[test]
fn a_header_replaces_no_attribute() {
    let names = ["id", "subject", "emdelete", "ce_emdelete", "data", "emheaders", "content-type"];
    let event = read_with(b"{}", &[&names.map(|name| text(name, "true"))]);
    let mut event = event.as_object().unwrap().clone();
    assert_eq!(event.remove("emheaders").unwrap(), names.map(|it| format!("{it}=true")).join("&"));
    event.retain(|name, _| !name.starts_with("header"));
    assert_eq!(Value::from(event), read_with(b"{}", &[]));

    let own = [text("ce_headera", "own"), text("ce_emheaders", "x=1"), text("CE_ID", "2")];
    let event = read_with(b"", &[&BINARY, &own, &[text("a", "other")]]);
    let found = ["id", "headera", "emheaders", "emheaders2"].map(|name| &event[name]);
    assert_eq!(found, ["2", "own", "x=1", "&ce_id=1&a=other"]);
}

#[test]
fn very_many_headers_and_long_ones_arrive_too() {
    let (names, long) = (Vec::from_iter((0..1000).map(|it| format!("n{it}"))), "x".repeat(70_000));
    let many = Vec::from_iter(names.iter().map(|name| text(name, "v")));
    let event = read_with(b"", &[&many, &[text("long", &long)]]);
    let list = ["emheaders", "emheaders2"].map(|name| event[name].as_str().unwrap()).concat();
    assert_eq!(list, format!("{}=v&long={long}", names.join("=v&")));
    assert_eq!((&event["headern63"], event.get("headern64")), (&json!("v"), None));
}

#[test]
fn rocketmqs_own_properties_are_left_out() {
    let properties = [text("UNIQ_KEY", "7F"), text("TAGS", "fx"), text("Desk", "4")];
    assert_eq!(read_from("rocketmq", b"", &[&properties])["emheaders"], "TAGS=fx&Desk=4");
}

#[test]
fn bare_data_with_the_cloudevents_content_type_is_read() {
    let inner = r#"{"specversion":"1.0","id":"inner","source":"/s","type":"t"}"#;
    let nested = format!(r#""data":{inner}"#);
    for (value, data) in
        [(r#"{"a":1}"#, r#""data":{"a":1}"#), ("hi", r#""data_base64":"aGk=""#), (inner, &nested)]
    {
        let wanted = expected(&format!(r#","datacontenttype":"{STRUCTURED_TYPE}",{data}"#));
        assert_eq!(read_with(value.as_bytes(), &[&BINARY, &[STRUCTURED]]), wanted);
    }
    // The binding allows these headers beside a whole event.
    let whole = event(r#","data":1"#);
    assert_eq!(
        read_with(whole.view().json().as_bytes(), &[&BINARY, &[STRUCTURED]]),
        expected(r#","data":1"#)
    );
}

#[test]
fn a_login_that_eventmesh_stored_is_removed() {
    let stored = event(r#","username":"al","passwd":"pw","token":"jwt""#);
    for format in FORMATS {
        assert_eq!(
            read(&Writer::new(format).write(&stored).unwrap()).unwrap(),
            event("").view().json()
        );
    }
    let login = [text("ce_passwd", "old"), text("ce_passwd", "pw"), text("Username", "al")];
    assert_eq!(read_with(b"", &[&BINARY, &login]), expected(""));
    assert_eq!(read_with(b"x", &[&login]), read_with(b"x", &[]));

    let ordinary = [text("ce_username", "al"), text("ce_token", "BTC")];
    assert_eq!(
        read_with(b"", &[&BINARY, &ordinary]),
        expected(r#","username":"al","token":"BTC""#)
    );
}

#[test]
fn an_unreadable_record_has_a_placeholder_with_its_subject() {
    let large = format!(r#"{HEAD},"subject":"own","data":"{}"}}"#, "x".repeat(1000));
    let long_key = "k".repeat(70_000);
    let cases = [
        ("k", &[0; 1000][..], &[][..], Some(("k", "too_large"))),
        ("k", large.as_bytes(), &[STRUCTURED], Some(("own", "too_large"))),
        ("k", b"x", &[BINARY[0], text("ce_subject", "own")], Some(("own", "invalid"))),
        (&long_key, b"x", &[], None),
    ];
    for (key, value, headers, expected) in cases {
        let (key, value, headers) = (Some(key.as_bytes()), Some(value), headers.iter().copied());
        let mut reader = Reader::new("kafka", 1000);
        let error = reader.read_raw(key, value, headers.clone(), METADATA).unwrap_err();
        let event = reader.placeholder(key, value, headers, METADATA, &error);
        let found =
            event.as_ref().map(|it| (it.subject(), it.text_attribute("emunreadable").unwrap()));
        assert_eq!(found, expected);
    }
}

fn read_compacted(record: &Record<'_>) -> Value {
    let metadata = RecordMetadata { is_compacted: true, ..METADATA };
    serde_json::from_str(&Reader::new("kafka", 1000).read(record, metadata).unwrap().view().json())
        .unwrap()
}

#[test]
fn on_a_compacted_topic_a_cloudevent_without_a_subject_gets_its_key() {
    for format in FORMATS {
        for (members, key, added) in [
            ("", &b"EUR"[..], r#","subject":"EUR""#),
            ("", b"\0\x01", r#","subject":"AAE=","emkeybase64":true"#),
            ("", b"", ""),
            (r#","subject":"JPY""#, b"isin", ""),
            (r#","partitionkey":"fx""#, b"fx", ""),
        ] {
            let (event, mut writer) = (event(members), Writer::new(format));
            let record = Record { key: Some(key.into()), ..writer.write(&event).unwrap() };
            assert_eq!(read_compacted(&record), expected(&format!("{members}{added}")));
        }
    }
}

#[test]
fn on_a_compacted_topic_a_cloudevent_without_a_value_is_a_deletion() {
    for members in ["", r#","subject":"k""#, r#","emdelete":false"#] {
        let (event, mut writer) = (event(members), Writer::new(Format::Binary));
        let record = Record { headers: writer.write(&event).unwrap().headers, ..plain(b"k", None) };
        assert_eq!(read_compacted(&record), expected(r#","subject":"k","emdelete":true"#));
    }
}
