//! Reads server-sent events by the rules that a browser follows, but refuses fields that it would ignore.

use std::io::{BufRead, BufReader, Lines};

use ureq::http::{HeaderMap, Response};
use ureq::{Body, BodyReader};

use crate::{Client, Value, encode, parse};

/// An open stream. Dropping it closes the connection.
pub struct Sse {
    /// The response's headers.
    pub headers: HeaderMap,
    lines: Lines<BufReader<BodyReader<'static>>>,
}

/// One event or notice.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SseEvent {
    /// The `event:` field.
    pub name: Option<String>,
    /// The `id:` field.
    pub id: Option<String>,
    /// The `data:` lines, joined.
    pub data: String,
}

impl SseEvent {
    /// The data, which must be JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        parse(&self.data)
    }
}

impl Client {
    /// Opens a stream.
    #[track_caller]
    pub fn sse(&self, target: &str) -> Sse {
        self.sse_with(target, &[])
    }

    /// Opens a stream with these request headers.
    #[track_caller]
    pub fn sse_with(&self, target: &str, headers: &[(&str, &str)]) -> Sse {
        Sse::of(self.open("GET", target, headers, b"").unwrap())
    }

    /// Posts something that is answered with a stream.
    #[track_caller]
    pub fn post_for_sse(&self, target: &str, body: impl ToString) -> Sse {
        Sse::of(self.open("POST", target, &[], body.to_string().as_bytes()).unwrap())
    }

    /// Opens a topic's feed, and reads the `live` notice that must come first.
    #[track_caller]
    pub fn feed(&self, topic: &str) -> Sse {
        let mut feed = self.sse(&format!("/feed?topic={}", encode(topic)));
        assert_eq!(feed.event().name.as_deref(), Some("live"));
        feed
    }
}

impl Sse {
    #[track_caller]
    fn of(response: Response<Body>) -> Self {
        let (head, mut body) = response.into_parts();
        assert_eq!(head.status, 200, "{:?}", body.read_to_string());
        Self { headers: head.headers, lines: BufReader::new(body.into_reader()).lines() }
    }

    /// The next line, or `None` if the stream has ended properly.
    #[track_caller]
    pub fn line(&mut self) -> Option<String> {
        let line = self.lines.next()?.expect("the stream broke or fell silent");
        assert!(!line.contains('\r'), "a browser would split {line:?}");
        Some(line)
    }

    /// The next event or notice.
    #[track_caller]
    pub fn event(&mut self) -> SseEvent {
        self.next().expect("the stream has ended")
    }

    /// The data of the next `count` events.
    #[track_caller]
    pub fn values(&mut self, count: usize) -> Vec<Value> {
        (0..count).map(|_| self.event().json()).collect()
    }
}

impl Iterator for Sse {
    type Item = SseEvent;

    fn next(&mut self) -> Option<SseEvent> {
        let (mut event, mut data) = (SseEvent::default(), Vec::new());
        loop {
            let line = self.line()?;
            if line.is_empty() && !data.is_empty() {
                return Some(SseEvent { data: data.join("\n"), ..event });
            }
            let (field, value) = line.split_once(':').unwrap_or((&line, ""));
            let value = value.strip_prefix(' ').unwrap_or(value).to_owned();
            match field {
                "" => {}
                "event" => event.name = Some(value),
                "id" => event.id = Some(value),
                "data" => data.push(value),
                _ => panic!("a stray field: {line}"),
            }
        }
    }
}
