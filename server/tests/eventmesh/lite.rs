//! Lite topics.

use std::thread;

use crate::helpers::*;

fn post(broker: &Broker, lite: &str, event: impl ToString) {
    broker.post(&lite_target("publish", "chat", lite), event).expect(202);
}

fn take(broker: &Broker, lite: &str) -> Vec<u64> {
    numbers(&poll_lite(broker, "poll", ("chat", lite), 100))
}

#[test]
fn each_lite_topic_is_a_log_that_a_poll_consumes_in_order() {
    for storage in ["wal", "memory"] {
        let broker = plain().set(format!("eventmesh.storage.type={storage}")).start();
        let mut everything = broker.feed(">");
        assert_eq!(
            broker.post(&lite_target("create", "chat", "a"), "").json(),
            json!({"status": "created"})
        );
        (1..=6).for_each(|number| post(&broker, ["a", "b*>_DLQ"][number % 2], event(number)));
        let two = broker.get(&format!("{}&max=2", lite_target("poll", "chat", "a"))).json();
        assert_eq!(two, json!([event(2), event(4)]));
        assert_eq!(
            [take(&broker, "a"), take(&broker, "a"), take(&broker, "b*>_DLQ")],
            [vec![6], vec![], vec![1, 3, 5]]
        );
        broker.publish("chat", &event(7));
        assert_eq!(everything.event().json(), event(7), "no pattern selects a lite topic");
    }
}

#[test]
fn a_poll_waits_and_one_whose_client_has_left_takes_nothing() {
    let broker = plain().start();
    let target = format!("{}&timeoutMs=60000", lite_target("poll", "chat", "a"));
    let mut leaver = broker.raw();
    leaver.send(format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    thread::sleep(SHORT_WAIT);
    drop(leaver);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| broker.get(&target).json());
        thread::sleep(SHORT_WAIT);
        post(&broker, "a", event(1));
        assert_eq!(waiter.join().unwrap(), json!([event(1)]));
    });
}

#[test]
fn events_and_frames_share_one_log_and_each_can_be_read_as_the_other() {
    let broker = plain().start();
    let attributes = [
        ("specversion", "1.0"),
        ("id", "1"),
        ("source", "/test"),
        ("type", "test"),
        ("time", "2026-09-01T10:15Z"),
    ];
    let (as_frame, chunk) =
        (frame(3, 0, 0, &attributes, b"[1.10]"), frame(2, 1, 3, &[("sid", "s1")], b"hi"));
    post_frame(&broker, "chat", "a", &as_frame).expect(202);
    post(&broker, "a", with_digits(2));
    let both = broker.get(&lite_target("poll", "chat", "a")).text;
    assert!(
        both.contains(r#""time":"2026-09-01T10:15:00Z","data":[1.10]"#) && both.contains(DIGITS),
        "{both}"
    );

    post_frame(&broker, "chat", "a", &chunk).expect(202);
    post(&broker, "a", with(event(3), json!({"count": 7, "data": {"a": 1}})));
    let frames = poll_frames(&broker, "chat", "a");
    assert_eq!(frames[0], chunk);
    let parts = parse_frame(&frames[1]);
    assert_eq!([&parts["id"], &parts["count"], &parts[""]], ["3", "7", r#"{"a":1}"#]);
}

#[test]
fn entries_survive_a_kill_and_positions_a_stop() {
    let mut broker = plain().start();
    (1..=2).for_each(|number| post(&broker, "a", event(number)));
    broker.kill();
    broker.restart();
    assert_eq!(take(&broker, "a"), [1, 2]);
    post(&broker, "a", event(3));
    broker.restart();
    assert_eq!(take(&broker, "a"), [3]);
}

#[test]
fn bad_input_is_refused_by_name() {
    let broker = plain().set("millrace.message.size.max=4KiB").start();
    let whole = frame(2, 0, 0, &[("sid", "s")], b"hi");
    for cut in 0..whole.len() {
        post_frame(&broker, "chat", "a", &whole[..cut]).refused(400, "invalid_frame", "frame");
    }
    post_frame(&broker, "chat", "a", &frame(3, 0, 0, &[("id", "1")], b"")).refused(
        400,
        "invalid_event",
        "",
    );
    post_frame(&broker, "chat", "a", &frame(2, 0, 0, &[], &[0; 5000])).refused(
        413,
        "too_large",
        "size.max",
    );
    broker.post("/events/lite/publish?topic=chat", event(1)).refused(
        400,
        "invalid_parameter",
        "lite",
    );
    broker.post(&lite_target("publish", "chat", "a"), "{}").refused(400, "invalid_event", "");
    broker.get(&format!("{}&max=x", lite_target("poll", "chat", "a"))).refused(
        400,
        "invalid_parameter",
        "max",
    );
    assert_eq!(take(&broker, "a"), [0; 0]);
}

#[test]
fn a_hundred_thousand_lite_topics_take_little_memory_and_no_descriptors() {
    let broker = plain().start();
    let held = || {
        let folder = format!("/proc/{}", broker.process.pid());
        let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        (
            kib.unwrap().parse::<usize>().unwrap() << 10,
            std::fs::read_dir(format!("{folder}/fd")).unwrap().count(),
        )
    };
    let (before, body, mut raw) = (held(), event(1).to_string(), broker.raw());
    for first in (0..100_000).step_by(500) {
        let request = |number| {
            format!(
                "POST /events/lite/publish?topic=chat&lite=l{number} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            )
        };
        raw.send(String::from_iter((first..first + 500).map(request)));
        (0..500).for_each(|_| _ = raw.reply().expect(202));
    }
    let after = held();
    assert!(
        after.0 - before.0 < 100_000 * 1024 && after.1 < before.1 + 10,
        "{before:?}, then {after:?}"
    );
    assert_eq!([take(&broker, "l0"), take(&broker, "l99999")], [[1], [1]]);
}
