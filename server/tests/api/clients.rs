//! Publishing with `curl` and with the CloudEvents SDK. The other tests use `ureq` and
//! `tungstenite`.

use std::fs;

use cloudevents::binding::http::{Builder, Serializer};
use cloudevents::message::{self, StructuredDeserializer};
use cloudevents::{Event, EventBuilder, EventBuilderV10};
use http::{HeaderValue, Request};
use millrace_testkit::{Broker, broker, command, event, json, with};

use crate::{ATTRIBUTE_HEADERS, event_of_size};

/// Publishes with these arguments, and returns the status.
fn curl(broker: &Broker, arguments: &[&str]) -> String {
    let mut curl = command("curl");
    curl.args(["-q", "-sS", "-m", "60", "-o", "/dev/null", "-w", "%{http_code}"]);
    curl.current_dir(broker.launcher.home())
        .args(arguments)
        .arg(broker.url("/events/publish?topic=t"));
    let output = curl.output().expect("these tests need curl");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn curl_publishes_in_both_modes() {
    let broker = broker!();
    let mut feed = broker.feed("t");
    // With `-d`, curl claims to send a form.
    assert_eq!(curl(&broker, &["-d", &event("a1").to_string()]), "202");
    assert_eq!(feed.event().json(), event("a1"));

    let headers =
        ATTRIBUTE_HEADERS.map(|(name, value)| format!("-H{}: {value}", name.to_uppercase()));
    let mut arguments: Vec<_> = headers.iter().map(String::as_str).collect();
    arguments.extend(["-HContent-Type: text/plain", "-d", "hello"]);
    assert_eq!(curl(&broker, &arguments), "202");
    assert_eq!(
        feed.event().json(),
        with(event("a1"), json!({"datacontenttype": "text/plain", "data": "hello"}))
    );
}

#[test]
fn curl_uploads_up_to_the_limit_and_reads_the_error_beyond_it() {
    let broker = broker!();
    for (bytes, status) in [(1 << 20, "202"), (4 << 20, "413")] {
        fs::write(broker.launcher.home().join("event"), event_of_size(bytes)).unwrap();
        for header in ["Expect: 100-continue", "Expect:", "Transfer-Encoding: chunked"] {
            assert_eq!(
                curl(&broker, &["--data-binary", "@event", "-H", header]),
                status,
                "{header}"
            );
        }
    }
}

type SdkRequest = Request<Option<Vec<u8>>>;

/// The builder that the SDK writes a structured request into. For binary mode the SDK has its own.
#[derive(Default)]
struct Structured(SdkRequest);

impl Builder<SdkRequest> for Structured {
    fn header(&mut self, key: &str, value: HeaderValue) {
        self.0.headers_mut().insert(http::HeaderName::try_from(key).unwrap(), value);
    }

    fn body(&mut self, bytes: Vec<u8>) -> message::Result<SdkRequest> {
        *self.0.body_mut() = Some(bytes);
        self.finish()
    }

    fn finish(&mut self) -> message::Result<SdkRequest> {
        Ok(std::mem::take(&mut self.0))
    }
}

/// Sends events with each kind of data, and expects the SDK to read each back as the same event.
fn assert_round_trips(encode: fn(Event) -> SdkRequest) {
    let broker = broker!();
    let mut feed = broker.feed("t");
    let plain = || {
        let builder =
            EventBuilderV10::new().id("a1").source("https://shop.example/till/4").ty("sale.done");
        builder.subject("EUR/USD").time("2026-01-31T09:30:00.123Z").extension("region", "north")
    };
    for builder in [
        plain(),
        plain().data_with_schema(
            "application/json",
            "https://shop.example/sale",
            json!({"cents": 250, "note": "€"}),
        ),
        plain().data("text/plain", "two\nlines".to_owned()),
        plain().data("application/octet-stream", vec![0_u8, 255, 10]),
    ] {
        let sent = builder.build().unwrap();
        let (head, body) = encode(sent.clone()).into_parts();
        let headers: Vec<_> = head
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.to_str().unwrap()))
            .collect();
        broker
            .call("POST", "/events/publish?topic=t", &headers, &body.unwrap_or_default())
            .expect(202);
        assert_eq!(serde_json::from_str::<Event>(&feed.event().data).unwrap(), sent);
    }
}

#[test]
fn the_cloudevents_sdk_round_trips_in_structured_mode() {
    assert_round_trips(|event| {
        event.deserialize_structured(Serializer::new(Structured::default())).unwrap()
    });
}

#[test]
fn the_cloudevents_sdk_round_trips_in_binary_mode() {
    assert_round_trips(|event| event.try_into().unwrap());
}
