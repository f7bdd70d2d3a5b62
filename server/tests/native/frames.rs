//! The broker's side of the protocol, frame by frame.

use std::io::{Read, Write};
use std::net::TcpStream;

use millrace_client::Data;
use millrace_protocol::native::Frame;
use millrace_testkit::{Broker, TIMEOUT, broker, event, json, with};

use crate::*;

/// The frames with this name among the test vectors of the protocol's description.
fn vector(name: &str) -> Vec<u8> {
    let start = format!("| `{name}` | `");
    let rows = include_str!("../../../docs/protocol.md")
        .lines()
        .filter_map(|line| line.strip_prefix(&start));
    rows.flat_map(|row| const_hex::decode(row.split('`').next().unwrap().replace(' ', "")).unwrap())
        .collect()
}

/// Publishes two events to `fx`, always as the same publisher.
pub(crate) fn publish_vectors(broker: &Broker) {
    let mut link = Link::open(broker);
    link.socket.write_all(&opening()).unwrap();
    assert_eq!(link.find("Accepted"), "Accepted { end: 2 }");
}

fn opening() -> Vec<u8> {
    ["HELLO", "DEFINE_TEXT", "DEFINE_ATTRIBUTES", "PUBLISH"].map(vector).concat()
}

struct Link {
    socket: TcpStream,
    input: Vec<u8>,
}

impl Link {
    fn open(broker: &Broker) -> Self {
        let (mut socket, mut head) = (TcpStream::connect(broker.address).unwrap(), Vec::new());
        socket.set_read_timeout(Some(TIMEOUT)).and(socket.set_nodelay(true)).unwrap();
        write!(socket, "GET /native HTTP/1.1\r\nHost: localhost\r\nUpgrade: millrace\r\nConnection: Upgrade\r\n\r\n").unwrap();
        while !head.ends_with(b"\r\n\r\n") {
            let mut byte = [0];
            socket.read_exact(&mut byte).unwrap();
            head.extend(byte);
        }
        assert!(head.starts_with(b"HTTP/1.1 101 "));
        Self { socket, input: Vec::new() }
    }

    fn send(&mut self, frames: &[Frame<'_>]) {
        let mut bytes = Vec::new();
        frames.iter().for_each(|frame| frame.write(&mut bytes));
        self.socket.write_all(&bytes).unwrap();
    }

    /// The next frame, as `Debug` shows it. It is empty once the broker has closed the connection.
    fn next(&mut self) -> String {
        loop {
            let mut rest = &self.input[..];
            if let Some(frame) = Frame::read(&mut rest, usize::MAX).unwrap() {
                let shown = format!("{frame:?}");
                self.input = rest.to_vec();
                return shown;
            }
            let mut buffer = [0; 65_536];
            match self.socket.read(&mut buffer).unwrap() {
                0 => return String::new(),
                bytes => self.input.extend(&buffer[..bytes]),
            }
        }
    }

    /// Skips to the first frame that starts like this.
    #[track_caller]
    fn find(&mut self, start: &str) -> String {
        loop {
            let frame = self.next();
            assert!(!frame.is_empty(), "the connection ended before {start}");
            if frame.starts_with(start) {
                return frame;
            }
        }
    }
}

#[test]
fn the_test_vectors_publish_two_events_wherever_they_are_cut() {
    let (broker, opening) = (broker!("millrace.wal.sync=1s"), opening());
    let mut sse = broker.feed("fx");
    for cut in 0..opening.len() {
        let mut link = Link::open(&broker);
        link.socket.write_all(&opening[..cut]).unwrap();
        // The broker has read the first part by the time that it has answered a later request.
        broker.admin.get("/admin/health");
        link.socket.write_all(&opening[cut..]).unwrap();
        assert!(link.next().starts_with("Welcome"));
        assert_eq!(link.next(), "Accepted { end: 2 }");
    }
    let common = json!({"source": "/fx", "type": "quote", "subject": "EUR/USD"});
    let expected =
        [("q-1", "00.250", "3q0="), ("q-2", "00.500", "vu8=")].map(|(id, seconds, data)| {
            with(
                with(event(id), common.clone()),
                json!({"time": format!("2026-01-31T09:30:{seconds}Z"), "data_base64": data}),
            )
        });
    assert_eq!(sse.values(2), expected);
    assert_eq!(broker.publish("fx", &event(3))["offset"], 3, "the same numbers are stored once");
}

#[test]
fn a_bad_frame_gets_a_named_error_and_costs_only_its_connection() {
    let broker = broker!();
    let mut bystander = connect(&broker);
    let after_hello = |bytes: &[u8]| [&vector("HELLO"), bytes].concat();
    let many = [&[0x83, 0x20, 10, 0, 0, 0x88, 6, 1, 2, 0][..], &[8, 0].repeat(2045), &[8]].concat();
    let cases = [
        (vector("PING"), "invalid_frame", "must be HELLO"),
        ([&[19, 1, 0][..], &[0; 17]].concat(), "unsupported", "versions 1 to 1"),
        (after_hello(&vector("HELLO")), "invalid_frame", "may not send"),
        (after_hello(&vector("ACCEPTED")), "invalid_frame", "may not send"),
        (after_hello(&[1, 99]), "invalid_frame", "no known kind"),
        (after_hello(&[0x81, 0x80, 0x80, 1]), "too_large", "2097152 bytes"),
        (after_hello(&vector("PUBLISH")), "invalid_frame", "holds no text"),
        (after_hello(&vector("DEFINE_TEXT").repeat(2)), "invalid_frame", "defined twice"),
        (after_hello(&[3, 10, 0, 1]), "invalid_frame", "more events are unanswered"),
        ([&opening()[..], &many].concat(), "invalid_frame", "512 events"),
    ];
    for (bytes, code, naming) in cases {
        let mut link = Link::open(&broker);
        link.socket.write_all(&bytes).unwrap();
        let error = link.find("Error");
        assert!(error.contains(code) && error.contains(naming), "{error}");
        assert_eq!(link.next(), "");
    }
    bystander.publish("fx", template().event(Data::NONE)).unwrap();
    assert_stored(&mut bystander);
    let refusal = broker.get("/native");
    refusal.refused(426, "upgrade_required", "Upgrade: millrace");
    assert_eq!(refusal.header("upgrade"), Some("millrace"));
}

#[test]
fn a_batch_that_overlaps_a_stored_one_is_refused() {
    let broker = broker!();
    let mut opening = opening();
    for (skip, answer) in [(0, "Accepted { end: 2 }"), (1, "conflict")] {
        let (mut link, at) = (Link::open(&broker), opening.len() - vector("PUBLISH").len() + 2);
        opening[at] = skip;
        link.socket.write_all(&opening).unwrap();
        link.find("Welcome");
        assert!(link.next().contains(answer));
    }
}

#[test]
fn a_reader_gets_no_events_beyond_its_credit_but_still_gets_answers() {
    let broker = broker!();
    let mut link = Link::open(&broker);
    let feed = Frame::Message { json: r#"{"op":"feed","id":1,"topic":"fx"}"#, event: None };
    link.send(&[
        Frame::Hello { version: 9, publisher: [1; 16], credit: 1 },
        feed,
        Frame::Optional { kind: 200 },
    ]);
    assert!(link.next().contains("version: 1,"));
    while !link.next().contains("live") {}
    broker.publish("fx", &event(1));
    link.find("Events");
    broker.publish("fx", &event(2));
    link.send(&[Frame::Ping]);
    assert_eq!(link.next(), "Pong");
    link.send(&[Frame::Credit { bytes: 1000 }]);
    assert!(link.next().starts_with("Events"));
}

#[test]
fn a_browser_gets_the_same_frames_on_a_websocket() {
    let broker = broker!();
    let mut socket =
        broker.try_socket("/ws", &[("sec-websocket-protocol", "millrace.v1")]).unwrap();
    assert_eq!(socket.headers["sec-websocket-protocol"], "millrace.v1");
    let mut bytes = opening();
    Frame::Message { json: r#"{"op":"feed","id":1,"topic":"fx","history":5}"#, event: None }
        .write(&mut bytes);
    bytes.chunks(7).for_each(|chunk| socket.inner.send(chunk.to_vec().into()).unwrap());
    let large = with(event(3), json!({"data": "x".repeat(100_000)}));
    let (mut frames, mut events) = (Vec::new(), 0);
    while events < 2 || !frames.contains(&"Accepted { end: 2 }".into()) {
        let message = socket.message().into_data();
        let mut rest = &message[..];
        while !rest.is_empty() {
            let frame =
                Frame::read(&mut rest, usize::MAX).unwrap().expect("a message has whole frames");
            match frame {
                Frame::Message { json, .. } if json.contains("live") => {
                    drop(broker.publish("fx", &large))
                }
                Frame::Events { events: bytes, .. } => {
                    events = if bytes.len() > 100_000 { 2 } else { 1 }
                }
                _ => frames.push(format!("{frame:?}")),
            }
        }
    }
    assert!(
        frames[0].starts_with("Welcome") && frames.contains(&"Accepted { end: 2 }".into()),
        "{frames:?}"
    );
    socket.send("text");
    assert_eq!(socket.closed().0, 1003);
}
