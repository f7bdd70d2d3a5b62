//! HTTP/1.1 on the wire: pipelining, chunks, limits and timeouts.

use std::io::Write;
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use millrace_testkit::{Launcher, Raw, broker, event, json};

use crate::{SPLIT_TOPICS, assert_untouched, event_of_size, event_text, split_broker};

const POST: &str = "POST /events/publish?topic=t HTTP/1.1\r\nHost: localhost\r\n";

#[track_caller]
fn assert_refused_and_closed(raw: &mut Raw, status: u16, code: &str, naming: &str) {
    let reply = raw.reply();
    reply.refused(status, code, naming);
    assert_eq!(reply.header("connection"), Some("close"));
    assert_eq!(raw.rest(), b"");
}

fn send_chunks<'a>(raw: &mut Raw, chunks: impl IntoIterator<Item = &'a [u8]>) {
    for chunk in chunks {
        raw.send(format!("{:x}\r\n", chunk.len())).send(chunk).send("\r\n");
    }
    raw.send("0\r\n\r\n");
}

#[test]
fn expect_is_answered_at_once_and_a_chunk_may_end_inside_a_character() {
    let (broker, event) = (broker!(), event_text(r#""data":"€""#));
    let (mut feed, mut raw) = (broker.feed("t"), broker.raw());
    raw.send(format!("{POST}Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"))
        .reply()
        .expect(100);
    let (start, end) = event.as_bytes().split_at(event.find('€').unwrap() + 1);
    send_chunks(&mut raw, [start, end]);
    raw.reply().expect(202);
    assert_eq!(feed.event().data, event);
}

#[test]
fn the_size_limit_counts_decoded_bytes() {
    let broker = broker!("millrace.message.size.max=200");
    let mut raw = broker.raw();
    for (bytes, status) in [(200, 202), (201, 413)] {
        raw.send(format!("{POST}Transfer-Encoding: chunked\r\n\r\n"));
        send_chunks(&mut raw, event_of_size(bytes).as_bytes().chunks(1));
        raw.reply().expect(status);
    }
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let (broker, event) = (broker!(), event(1).to_string());
    let mut raw = broker.raw();
    for byte in format!("{POST}Content-Length: {}\r\n\r\n{event}", event.len()).bytes() {
        raw.send([byte]);
    }
    raw.reply().expect(202);
}

#[test]
fn pipelined_requests_for_different_shards_are_answered_in_order() {
    const ROUNDS: usize = 100;
    let broker = split_broker();
    // One topic starts ahead, so that no two answers in a row look alike.
    broker.publish_batch(SPLIT_TOPICS[1], vec![event(0); ROUNDS]);
    let mut raw = broker.raw();
    for round in 1..=ROUNDS {
        for topic in SPLIT_TOPICS {
            raw.request("POST", &format!("/events/publish?topic={topic}"), event(round));
        }
        // This request needs no sync, so its answer is ready long before the two above.
        raw.request("GET", "/nowhere", "");
    }
    for round in 1..=ROUNDS {
        assert_eq!(raw.reply().expect(202).json()["offset"], round);
        assert_eq!(raw.reply().expect(202).json()["offset"], ROUNDS + round);
        raw.reply().expect(404);
    }
}

#[test]
fn a_request_that_cannot_be_framed_is_refused_and_closed() {
    let broker = broker!();
    for (rest, status, code, naming) in [
        (
            "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            400,
            "bad_transfer_encoding",
            "both",
        ),
        (
            "Content-Length: 1\r\nContent-Length: 2\r\n\r\n{}",
            400,
            "bad_content_length",
            "Content-Length",
        ),
        ("Content-Length: -1\r\n\r\n", 400, "bad_content_length", "Content-Length"),
        ("Transfer-Encoding: chunked\r\n\r\nzz\r\n", 400, "bad_chunk", "chunk size"),
        (
            "Transfer-Encoding: gzip, chunked\r\n\r\n",
            501,
            "unsupported_transfer_encoding",
            "chunked",
        ),
        ("Expect: miracles\r\n\r\n", 417, "unsupported_expectation", "Expect"),
        ("no colon\r\n\r\n", 400, "bad_header", "header"),
    ] {
        let mut raw = broker.raw();
        raw.send(POST).send(rest).request("POST", "/events/publish?topic=t", event("smuggled"));
        assert_refused_and_closed(&mut raw, status, code, naming);
    }
    assert_untouched(&broker, "t");
}

#[test]
fn http_1_1_without_one_valid_host_is_refused_on_either_port() {
    let broker = broker!();
    for hosts in ["", "Host:\r\n", "Host: a b\r\n", "Host: a/b\r\n", "Host: a\r\nHost: a\r\n"] {
        for mut raw in [broker.raw(), broker.admin.raw()] {
            raw.send(format!("GET /openapi.json HTTP/1.1\r\n{hosts}\r\n"));
            assert_refused_and_closed(&mut raw, 400, "bad_header", "Host");
        }
    }
}

#[test]
fn a_head_that_never_ends_is_refused_and_closed() {
    let broker = broker!();
    let mut raw = broker.raw();
    raw.send(POST).send("X-Long: ").send("x".repeat(100_000));
    assert_refused_and_closed(&mut raw, 431, "head_too_large", "65536");
}

#[test]
fn a_head_or_body_that_trickles_times_out() {
    let broker = broker!("millrace.http.request.timeout=300ms");
    for start in ["X-Slow: ", "Content-Length: 100000\r\n\r\n"] {
        let mut raw = broker.raw();
        raw.send(POST).send(start);
        let mut writer = raw.stream.get_ref().try_clone().unwrap();
        let trickle = thread::spawn(move || {
            while writer.write_all(b"x").is_ok() {
                thread::sleep(Duration::from_millis(50));
            }
        });
        assert_refused_and_closed(
            &mut raw,
            408,
            "request_timeout",
            "millrace.http.request.timeout",
        );
        raw.stream.get_ref().shutdown(Shutdown::Write).unwrap();
        trickle.join().unwrap();
    }
}

#[test]
fn a_silent_connection_is_closed_but_a_parked_poll_is_not() {
    let broker = broker!("millrace.http.idle.timeout=2s");
    let mut poller = broker.raw();
    poller.request("GET", "/events/poll?clientId=c&timeoutMs=3500", "");
    assert_eq!(broker.raw().rest(), b"");
    assert_eq!(poller.reply().expect(200).json(), json!([]));
}

on_both_drivers!(a_client_still_sending_too_much_can_read_the_413);
fn a_client_still_sending_too_much_can_read_the_413(launcher: Launcher) {
    // This is more than the kernel's buffers hold, so the broker has to go on reading.
    const BYTES: usize = 16 << 20;
    let broker = launcher.start();
    let mut raw = broker.raw();
    raw.send(format!("{POST}Content-Length: {BYTES}\r\n\r\n")).send(vec![b' '; BYTES]);
    assert_refused_and_closed(&mut raw, 413, "too_large", "millrace.message.size.max");
}

#[test]
fn a_body_that_is_too_large_is_not_asked_for() {
    let broker = broker!();
    let mut raw = broker.raw();
    raw.send(format!("{POST}Expect: 100-continue\r\nContent-Length: 1048577\r\n\r\n"));
    assert_refused_and_closed(&mut raw, 413, "too_large", "1048576");
}

on_both_drivers!(a_client_that_closes_its_half_still_gets_its_answer);
fn a_client_that_closes_its_half_still_gets_its_answer(launcher: Launcher) {
    let broker = launcher.start();
    let mut raw = broker.raw();
    raw.request("POST", "/events/publish?topic=t", event(1));
    raw.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    raw.reply().expect(202);
    assert_eq!(raw.rest(), b"");
}

#[test]
fn http_1_0_closes_unless_it_asks_not_to() {
    let broker = broker!();
    let mut raw = broker.admin.raw();
    let kept = raw.send("GET /admin/health HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").reply();
    assert_eq!(kept.expect(200).header("connection"), Some("keep-alive"));
    raw.send("GET /admin/health HTTP/1.0\r\n\r\n").reply().expect(200);
    assert_eq!(raw.rest(), b"");
}

#[test]
fn an_upgrade_is_understood_as_firefox_writes_it() {
    let broker = broker!();
    let upgrade = |version: u8, key: &str| {
        let head = format!(
            "GET /ws HTTP/1.1\r\nHost: localhost\r\nConnection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\n\
             Sec-WebSocket-Version: {version}\r\nSec-WebSocket-Key: {key}\r\n\
             Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"
        );
        broker.raw().send(head).reply()
    };
    // The key and its answer are RFC 6455's example.
    let key = "dGhlIHNhbXBsZSBub25jZQ==";
    let accepted = upgrade(13, key).expect(101);
    assert_eq!(accepted.header("sec-websocket-accept"), Some("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="));
    assert_eq!(accepted.header("sec-websocket-extensions"), None);
    upgrade(8, key).refused(426, "upgrade_required", "Sec-WebSocket-Version");
    upgrade(13, "short").refused(400, "invalid_handshake", "Sec-WebSocket-Key");
    broker.get("/ws").refused(426, "upgrade_required", "WebSocket");
}

#[test]
fn a_wrong_route_or_method_says_what_is_right() {
    let broker = broker!();
    broker.get("/events/publishing").refused(404, "not_found", "route");
    broker.get("/metrics").refused(404, "not_found", "eventmesh.admin.port");
    broker.admin.get("/feed?topic=t").refused(404, "not_found", "eventmesh.http.port");
    for (method, path, allowed) in
        [("GET", "/events/publish", "POST"), ("POST", "/events/poll", "GET, HEAD")]
    {
        let reply = broker.call(method, path, &[], b"");
        reply.refused(405, "method_not_allowed", allowed);
        assert_eq!(reply.header("allow"), Some(allowed));
    }
}
