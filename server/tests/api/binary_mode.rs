//! The binary mode of the CloudEvents HTTP binding, and how the broker distinguishes it from the
//! structured mode.

use millrace_testkit::{Broker, Reply, Value, broker, event, json, with};

use crate::{ATTRIBUTE_HEADERS, assert_untouched};

fn publish(broker: &Broker, more_headers: &[(&str, &str)], body: &[u8]) -> Reply {
    broker.call(
        "POST",
        "/events/publish?topic=t",
        &[&ATTRIBUTE_HEADERS, more_headers].concat(),
        body,
    )
}

/// Publishes this request, and returns the event that a feed receives.
#[track_caller]
fn delivered(broker: &Broker, more_headers: &[(&str, &str)], body: &[u8]) -> Value {
    let mut feed = broker.feed("t");
    publish(broker, more_headers, body).expect(202);
    feed.event().json()
}

#[test]
fn the_content_type_decides_how_the_body_is_carried() {
    let broker = broker!();
    for (content_type, body, data) in [
        ("application/json", &b"{ \"a\": [1] }\n"[..], json!({"data": {"a": [1]}})),
        ("Application/VND.acme+JSON; v=2", b"7", json!({"data": 7})),
        ("application/json", b"\xef\xbb\xbf7", json!({"data": 7})),
        ("application/json", b"", json!({})),
        ("text/plain", "two\n\"lines\" €".as_bytes(), json!({"data": "two\n\"lines\" €"})),
        ("text/plain; charset=iso-8859-1", b"\xe9", json!({"data_base64": "6Q=="})),
        ("application/json; charset=iso-8859-1", b"\"\xe9\"", json!({"data_base64": "Iuki"})),
        ("text/plain", b"\xff", json!({"data_base64": "/w=="})),
        ("application/octet-stream", b"{}", json!({"data_base64": "e30="})),
    ] {
        let expected = with(with(event("a1"), data), json!({"datacontenttype": content_type}));
        assert_eq!(delivered(&broker, &[("content-type", content_type)], body), expected);
    }
}

#[test]
fn without_a_content_type_a_body_is_json_if_it_can_be() {
    let broker = broker!();
    assert_eq!(delivered(&broker, &[], b"[1]"), with(event("a1"), json!({"data": [1]})));
    assert_eq!(delivered(&broker, &[], b"[1"), with(event("a1"), json!({"data_base64": "WzE="})));
}

#[test]
fn header_values_are_percent_decoded_once() {
    let broker = broker!();
    for (sent, expected) in
        [("EUR%20%e2%82%ac", "EUR €"), ("%2541", "%41"), ("100%", "100%"), ("a+b%zz", "a+b%zz")]
    {
        assert_eq!(delivered(&broker, &[("ce-subject", sent)], b"")["subject"], expected);
    }
}

#[test]
fn a_bad_header_or_body_is_refused_by_name() {
    let broker = broker!();
    for (header, naming) in [
        (("ce-subject", "%C0%A0"), "ce-subject"),
        (("ce-id", "again"), "id is given twice"),
        (("ce-time", "noon"), "time"),
        (("ce-data", "1"), "ce-data"),
        (("ce-my+extension", "1"), "my+extension"),
    ] {
        publish(&broker, &[header], b"").refused(400, "invalid_event", naming);
    }
    for body in [&b"not json"[..], br#"1,"subject":"smuggled""#, b"\"\xff\""] {
        publish(&broker, &[("content-type", "application/json")], body).refused(
            400,
            "invalid_json",
            "Content-Type",
        );
    }
    let without_type = broker.call("POST", "/events/publish?topic=t", &ATTRIBUTE_HEADERS[..3], b"");
    without_type.refused(400, "invalid_event", "type is required");
    assert_untouched(&broker, "t");
}

#[test]
fn the_structured_media_type_wins_in_any_case_and_with_any_parameter() {
    let (broker, structured) = (broker!(), event("structured"));
    for content_type in [
        "application/cloudevents+json",
        "application/cloudevents+json; charset=utf-8",
        "Application/CloudEvents+JSON;CHARSET=UTF-8",
    ] {
        let headers = [("content-type", content_type)];
        assert_eq!(delivered(&broker, &headers, structured.to_string().as_bytes()), structured);
    }
}

#[test]
fn a_value_that_is_one_quoted_string_is_unquoted_before_it_is_decoded() {
    let broker = broker!();
    for (sent, expected) in [
        (r#""a \"b\" %41""#, r#"a "b" A"#),
        ("%22a%22", r#""a""#),
        (r#""a" or "b""#, r#""a" or "b""#),
        (r#"[null,"25"]"#, r#"[null,"25"]"#),
        (r#""open"#, r#""open"#),
    ] {
        assert_eq!(delivered(&broker, &[("ce-subject", sent)], b"")["subject"], expected);
    }
}

#[test]
fn a_header_may_be_in_utf_8_or_in_latin_1() {
    let broker = broker!();
    let (mut feed, mut raw) = (broker.feed("t"), broker.raw());
    for subject in ["Zürich".as_bytes(), b"Z\xfcrich"] {
        raw.send("POST /events/publish?topic=t HTTP/1.1\r\nHost: localhost\r\n");
        ATTRIBUTE_HEADERS.iter().for_each(|(name, it)| _ = raw.send(format!("{name}: {it}\r\n")));
        raw.send("ce-subject: ").send(subject).send("\r\n\r\n").reply().expect(202);
        assert_eq!(feed.event().json()["subject"], "Zürich");
    }
}

#[test]
fn ce_datacontenttype_wins_over_the_default_of_an_http_client() {
    let broker = broker!();
    for (content_type, expected) in [
        ("application/x-www-form-urlencoded", "text/plain"),
        ("application/json", "text/plain"),
        ("text/plain; charset=utf-8", "text/plain; charset=utf-8"),
    ] {
        let headers = [("content-type", content_type), ("ce-datacontenttype", "text/plain")];
        let data = json!({"datacontenttype": expected, "data": "hi"});
        assert_eq!(delivered(&broker, &headers, b"hi"), with(event("a1"), data));
    }
}
