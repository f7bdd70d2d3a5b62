//! `millrace pub`: wraps its input in CloudEvents and publishes them in order.

use std::collections::HashMap;
use std::io::{self, BufRead, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use millrace_client::{Incoming, PollingClient};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::connect::ConnectArgs;

/// Publish one event, or one for each line of standard input
#[derive(clap::Args)]
pub(crate) struct PubArgs {
    /// The topic to publish to
    topic: String,
    /// JSON or text to send as the event's data, or a whole CloudEvent to send as it is
    #[arg(allow_negative_numbers = true)]
    data: Option<String>,
    #[command(flatten)]
    attributes: Attributes,
    #[command(flatten)]
    connect: ConnectArgs,
}

#[derive(Debug, clap::Args, Serialize)]
struct Attributes {
    /// The event's type
    #[arg(long, default_value = "millrace.message")]
    r#type: String,
    /// The event's source
    #[arg(long, default_value = "/millrace/pub")]
    source: String,
    /// The event's subject: a key inside the topic
    #[arg(long)]
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<String>,
}

#[derive(Serialize)]
struct Event<'a> {
    specversion: &'a str,
    id: String,
    #[serde(flatten)]
    attributes: &'a Attributes,
    datacontenttype: &'a str,
    /// Kept as raw JSON, so that no number is rounded.
    data: Box<RawValue>,
}

/// Publishes each event and prints the broker's response. Stops at the first error.
pub(crate) fn publish(args: PubArgs) -> Result<()> {
    let mut client = args.connect.connect()?;
    let mut send = |input: &str| {
        let answer = publish_one(&mut client, &args.topic, &build_event(input, &args.attributes)?)?;
        writeln!(io::stdout(), "{answer}").context("cannot print the answer")
    };
    match &args.data {
        Some(data) => send(data),
        None => for_each_line(io::stdin().lock(), send),
    }
}

/// Returns the answer as the HTTP API gives it.
fn publish_one(client: &mut PollingClient, topic: &str, event: &str) -> Result<Value> {
    // The connection may have ended while the input was silent. The event then waits for the next.
    client.poll(|_, _| {});
    client.publish_json(topic, event)?;
    let mut outcome = None;
    let json = loop {
        client.wait(Duration::MAX);
        client.poll(|_, incoming| match incoming {
            Incoming::Answer(_, answer) => outcome = Some(answer.map(|it| it.json.to_owned())),
            Incoming::Disconnected(error) => _ = outcome.get_or_insert(Err(error)),
            _ => {}
        });
        if let Some(outcome) = outcome {
            break outcome?;
        }
    };
    let mut answer: Map<String, Value> = serde_json::from_str(&json)?;
    answer.retain(|name, _| !matches!(&**name, "op" | "id"));
    answer.insert("status".into(), "accepted".into());
    Ok(answer.into())
}

fn for_each_line(input: impl BufRead, mut send: impl FnMut(&str) -> Result<()>) -> Result<()> {
    for (number, line) in (1_u64..).zip(input.lines()) {
        let location = || format!("line {number} of standard input");
        let line = line.with_context(location)?;
        // Any line may start with a byte-order mark, since concatenated files keep theirs.
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim().is_empty() {
            send(line).with_context(location)?;
        }
    }
    Ok(())
}

fn build_event(input: &str, attributes: &Attributes) -> Result<String> {
    if is_cloud_event(input) {
        ensure!(
            attributes.subject.is_none(),
            "a whole CloudEvent is sent as it is, so it takes no --subject"
        );
        return Ok(input.to_owned());
    }
    let (datacontenttype, data) = match serde_json::from_str(input) {
        Ok(json) => ("application/json", json),
        Err(_) => ("text/plain", to_raw_value(input)?),
    };
    let id = Uuid::new_v4().to_string();
    Ok(serde_json::to_string(&Event { specversion: "1.0", id, attributes, datacontenttype, data })?)
}

fn is_cloud_event(input: &str) -> bool {
    serde_json::from_str::<HashMap<String, IgnoredAny>>(input)
        .is_ok_and(|members| members.contains_key("specversion"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn event(input: &str, subject: Option<&str>) -> String {
        let subject = subject.map(str::to_owned);
        build_event(input, &Attributes { r#type: "t".into(), source: "/s".into(), subject })
            .unwrap()
    }

    #[test]
    fn a_cloud_event_is_sent_as_it_is() {
        let whole = r#"{ "id": "1", "specversion": "1.0", "data": 1.10 }"#;
        assert_eq!(event(whole, None), whole);
        let attributes =
            Attributes { r#type: "t".into(), source: "/s".into(), subject: Some("s".into()) };
        assert!(build_event(whole, &attributes).unwrap_err().to_string().contains("--subject"));
    }

    #[test]
    fn other_json_becomes_data_with_its_digits() {
        for data in [
            r#"{"price":1.10,"id":123456789012345678901234567890}"#,
            r#"{"inner":{"specversion":"1.0"}}"#,
            r#"["specversion"]"#,
            r#""quoted""#,
            "-1E400",
        ] {
            let event = event(data, None);
            let tail =
                format!(r#""source":"/s","datacontenttype":"application/json","data":{data}}}"#);
            assert!(event.ends_with(&tail), "{event}");
        }
    }

    #[test]
    fn anything_else_becomes_text() {
        for text in ["say \"héllo\"\n", "007", "1 2", r#"{"specversion":"#, ""] {
            let event: Value = serde_json::from_str(&event(text, Some("EUR/USD"))).unwrap();
            let expected = json!({
                "specversion": "1.0", "id": event["id"], "type": "t", "source": "/s",
                "subject": "EUR/USD", "datacontenttype": "text/plain", "data": text,
            });
            assert_eq!(event, expected);
        }
    }

    #[test]
    fn each_event_has_its_own_id() {
        assert_ne!(event("1", None), event("1", None));
    }

    #[test]
    fn byte_order_marks_and_line_endings_are_stripped() {
        let mut sent = Vec::new();
        let collect = |line: &str| {
            sent.push(line.to_owned());
            Ok(())
        };
        for_each_line("\u{feff}{}\r\n\r\n \t\n indented\nlast".as_bytes(), collect).unwrap();
        assert_eq!(sent, ["{}", " indented", "last"]);
    }

    #[test]
    fn an_error_names_its_line() {
        let error = for_each_line(&b"fine\n\n\xff\n"[..], |_| Ok(())).unwrap_err();
        assert_eq!(error.to_string(), "line 3 of standard input");
    }
}
