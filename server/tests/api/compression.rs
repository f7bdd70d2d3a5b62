//! Bodies with a `Content-Encoding`.

use std::io::Write;
use std::net::Shutdown;
use std::process::{Command, Stdio};
use std::thread;

use millrace_testkit::{Client, Launcher, Raw, Reply, broker, event, json};

use crate::{
    ATTRIBUTE_HEADERS, assert_numbered, assert_untouched, event_of_size, event_text, numbered,
};

const PUBLISH: &str = "/events/publish?topic=t";
const GZIP: (&str, &str) = ("content-encoding", "gzip");

fn gzip(body: impl ToString) -> Vec<u8> {
    let gzip = Command::new("gzip").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let (mut gzip, body) = (gzip.unwrap(), body.to_string());
    let mut input = gzip.stdin.take().unwrap();
    thread::spawn(move || input.write_all(body.as_bytes()));
    gzip.wait_with_output().unwrap().stdout
}

fn post(client: &Client, target: &str, body: impl ToString) -> Reply {
    client.call("POST", target, &[GZIP], &gzip(body))
}

fn head(more: &str) -> String {
    format!("POST {PUBLISH} HTTP/1.1\r\nHost: localhost\r\n{more}\r\n\r\n")
}

fn send(raw: &mut Raw, packed: &[u8]) {
    let head = head(&format!("Content-Encoding: gzip\r\nContent-Length: {}", packed.len()));
    raw.send([head.as_bytes(), packed].concat());
}

#[test]
fn every_kind_of_route_decompresses_its_body() {
    let broker = broker!();
    let subscription = json!({"clientId": "c", "topic": "t", "mode": "BROADCAST"});
    post(&broker, "/events/subscribe", subscription).expect(200);
    post(&broker, PUBLISH, event(1)).expect(202);
    post(&broker.admin, "/admin/publish?topic=t", event(2)).expect(202);
    let message = json!({"topic": "t", "bizSeqNo": "3", "content": "hi"});
    post(&broker, "/eventmesh/publish", message).expect(200);
    let events = Vec::from_iter(broker.take("c", 3).into_iter().map(|it| it["event"].clone()));
    assert_numbered(&events, 1..=3);

    let mut feed = broker.feed("t");
    let headers = [&ATTRIBUTE_HEADERS[..], &[GZIP, ("content-type", "text/plain")]].concat();
    broker.call("POST", PUBLISH, &headers, &gzip("hi")).expect(202);
    assert_eq!(feed.event().data, event_text(r#""datacontenttype":"text/plain","data":"hi""#));

    let batch = json!(Vec::from_iter(numbered(1..=5000)));
    post(&broker, "/events/publish-batch?topic=t", batch).expect(202);
    assert_numbered(&feed.values(5000), 1..=5000);
}

#[test]
fn the_size_limit_counts_decompressed_bytes_and_an_error_leaves_the_connection_open() {
    let broker = broker!("millrace.message.size.max=100000");
    let (mut raw, whole) = (broker.raw(), gzip(event_of_size(100_000)));
    for bytes in [100_001, 50_000_000] {
        send(&mut raw, &gzip(event_of_size(bytes)));
        raw.reply().refused(413, "too_large", "millrace.message.size.max");
    }
    for broken in [&whole[..whole.len() - 1], event(1).to_string().as_bytes()] {
        send(&mut raw, broken);
        raw.reply().refused(400, "bad_content_encoding", "Content-Encoding");
    }
    send(&mut raw, &whole);
    assert_eq!(raw.reply().expect(202).json()["offset"], 1);
}

#[test]
fn another_coding_gets_415_before_its_body_is_asked_for() {
    let broker = broker!();
    let mut raw = broker.raw();
    let more = "Content-Encoding: br\r\nExpect: 100-continue\r\nContent-Length: 9";
    let reply = raw.send(head(more)).reply();
    reply.refused(415, "unsupported_content_encoding", "gzip");
    assert_eq!(reply.header("accept-encoding"), Some("gzip, deflate"));
    assert_untouched(&broker, "t");
}

on_both_drivers!(compressed_and_plain_requests_keep_their_order_though_the_client_closes_its_half);
fn compressed_and_plain_requests_keep_their_order_though_the_client_closes_its_half(
    launcher: Launcher,
) {
    let broker = launcher.start();
    let (mut raw, large, small) = (broker.raw(), gzip(event_of_size(900_000)), gzip(event(1)));
    raw.send(head("Content-Encoding: gzip\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked"));
    raw.reply().expect(100);
    raw.send(format!("{:x}\r\n", small.len())).send(&small).send("\r\n0\r\n\r\n");
    for _ in 0..5 {
        send(&mut raw, &large);
        raw.request("POST", PUBLISH, event(1));
        send(&mut raw, &small);
    }
    send(&mut raw, &large);
    raw.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    (1..=17).for_each(|offset| assert_eq!(raw.reply().expect(202).json()["offset"], offset));
    assert_eq!(raw.rest(), b"");
}
