//! `after`, `Last-Event-ID`, and each cause of a `resync`.

use std::fs;

use crate::helpers::*;

on_every_transport!(after_gives_all_that_followed_and_overrides_the_initial_state);
fn after_gives_all_that_followed_and_overrides_the_initial_state(transport: Transport) {
    let broker = plain().start();
    let start = broker.publish_ticks(FX, 1, "a b");
    let head = broker.publish_ticks(FX, 3, "a a c");
    let options = json!({"after": start, "snapshot": true, "history": 9});
    let mut readers = [
        (transport.open(&broker, FX, options.clone()), "3 4 5 live"),
        (transport.open(&broker, FX, with(options, json!({"subject": "a"}))), "3 4 live"),
        (transport.open(&broker, FX, json!({"after": head})), "live"),
    ];
    readers.iter_mut().for_each(|(reader, labels)| _ = reader.expect(labels));
    broker.publish_ticks(FX, 6, "a");
    readers.iter_mut().for_each(|(reader, _)| _ = reader.expect("6"));
}

#[test]
fn last_event_id_beats_the_url_that_a_browser_repeats() {
    let broker = plain().start();
    let [first, second, _] = [1, 2, 3].map(|number| broker.publish_ticks(FX, number, "a"));
    let target = format!("/feed?topic=fx&snapshot=true&after={first}");
    for (id, labels) in [(&*second, "3 live"), ("", "2 3 live")] {
        let headers = [("Last-Event-ID", id)];
        Reader::Sse(broker.sse_with(&target, &headers)).expect(labels);
        Reader::Bare(broker.try_socket(&target, &headers).unwrap()).expect(labels);
    }
}

on_transports_with_notices!(the_cursors_of_live_and_of_history_can_be_resumed_from);
fn the_cursors_of_live_and_of_history_can_be_resumed_from(transport: Transport) {
    let broker = plain().start();
    let before_first = cursor(&transport.open(&broker, FX, json!({})).next());
    broker.publish_ticks(FX, 1, "a b");
    let history = transport.open(&broker, FX, json!({"history": 1})).expect("1 2 live");
    broker.publish_ticks(FX, 3, "a");
    for (after, labels) in [
        (before_first, "1 2 3 live"),
        (cursor(&history[0]), "2 3 live"),
        (cursor(&history[2]), "3 live"),
    ] {
        transport.open(&broker, FX, json!({"after": after})).expect(labels);
    }
}

#[test]
fn two_feeds_on_one_socket_each_resume_with_what_they_missed() {
    let broker = split().start();
    let topics = ["fx/a", "fx/b"];
    let cursors = topics.map(|topic| broker.publish_ticks(topic, 1, "x"));
    topics.iter().for_each(|topic| broker.fill(topic, 2..=300));
    let mut socket = broker.socket("/ws");
    for id in 0..2 {
        socket.send(json!({"op": "feed", "id": id, "topic": topics[id], "after": cursors[id]}));
    }
    let messages = socket.values(2 * (1 + 299 + 1));
    for id in 0..2 {
        let own: Vec<_> = messages.iter().filter(|it| it["feed"] == id).cloned().collect();
        assert_eq!((numbers(&own[..299]), text(&own[299]["op"])), (all(2..=300), "live"));
    }
}

#[test]
fn a_subject_resumes_from_the_log_when_its_history_is_too_short() {
    let broker = plain().set("millrace.cache.messages.max=2").start();
    let start = broker.publish_ticks(FX, 1, "a");
    broker.publish_ticks(FX, 2, "a b a a b a");
    Transport::Sse
        .open(&broker, FX, json!({"after": start, "subject": "a"}))
        .expect("2 4 5 7 live");
}

on_every_transport!(a_cursor_that_retention_has_passed_gets_resync);
fn a_cursor_that_retention_has_passed_gets_resync(transport: Transport) {
    let broker = small_retention().start();
    let start = broker.publish_ticks(FX, 1, "a");
    let head = broker.publish_ticks(FX, 2, "b b c");
    // Among so many topics, a fair share is too small for these events.
    (0..200).for_each(|number| _ = broker.publish(&format!("t{number}"), &unretained(1, "a")));
    broker.advance_retention();
    for (options, then) in [
        (json!({"history": 9}), "1 3 4 live"),
        (json!({"subject": "b"}), "3 live"),
        (json!({"conflate": true}), "1 3 4 live"),
    ] {
        let mut reader = transport.open(&broker, FX, with(options, json!({"after": start})));
        reader.expect_resync("retention", then);
    }
    // A reader that has missed nothing loses nothing, however old its cursor.
    let mut reader = transport.live(&broker, FX, json!({"after": head}));
    broker.publish_ticks(FX, 5, "a");
    reader.expect("5");
}

on_every_transport!(a_cursor_of_another_topic_or_directory_gets_resync);
fn a_cursor_of_another_topic_or_directory_gets_resync(transport: Transport) {
    let broker = plain().start();
    broker.publish_ticks(FX, 1, "a a");
    let foreign =
        [broker.publish_ticks("other", 1, "a"), plain().start().publish_ticks(FX, 1, "a")];
    for after in foreign {
        transport
            .open(&broker, FX, json!({"after": after}))
            .expect_resync("other_history", "2 live");
    }
    assert_eq!(broker.metric("millrace_feed_resyncs_total"), 2);
    broker.await_metric("millrace_feeds", 0);
}

on_every_transport!(a_cursor_from_the_middle_of_a_snapshot_gets_resync);
fn a_cursor_from_the_middle_of_a_snapshot_gets_resync(transport: Transport) {
    let broker = plain().start();
    broker.publish_ticks(FX, 1, "a b");
    for options in [json!({"snapshot": true}), json!({"snapshot": true, "history": 1})] {
        let after = cursor(&Transport::Sse.open(&broker, FX, options).next());
        transport
            .open(&broker, FX, json!({"after": after}))
            .expect_resync("mid_snapshot", "1 2 live");
    }
}

// A power cut is simulated by restoring a copy of the directory from earlier in the same run.
on_every_transport!(a_lost_tail_invalidates_the_cursors_into_it_and_no_others);
fn a_lost_tail_invalidates_the_cursors_into_it_and_no_others(transport: Transport) {
    let mut broker = plain().start();
    let (data, image) = (broker.launcher.data_dir(), broker.launcher.home().join("image"));
    let kept = broker.publish_ticks(FX, 1, "a");
    broker.process.signal(Signal::STOP);
    copy_folder(&data, &image);
    broker.process.signal(Signal::CONT);
    let lost = broker.publish_ticks(FX, 2, "b");
    let lost_under_pattern = cursor(&Transport::Sse.open(&broker, "f*", json!({})).next());
    broker.kill();
    fs::remove_dir_all(&data).unwrap();
    fs::rename(&image, &data).unwrap();

    broker.restart();
    transport.open(&broker, FX, json!({"after": lost})).expect_resync("other_history", "1 live");
    let reused = broker.publish(FX, &tick(3, "c"));
    assert!(offset(&reused) == 2 && cursor(&reused) != lost);
    for (topic, after) in [(FX, lost), ("f*", lost_under_pattern)] {
        let mut reader = transport.open(&broker, topic, json!({"after": after}));
        reader.expect_resync("other_history", "1 3 live");
    }
    transport.open(&broker, FX, json!({"after": kept})).expect("3 live");
}

#[test]
fn cursors_outlive_runs_in_which_nothing_was_published() {
    let mut broker = split().start();
    broker.publish_ticks("fx/a", 1, "x");
    let mut cursors = Vec::new();
    for is_killed in [false, true, false] {
        for topic in ["fx/a", "fx/b", "fx/*"] {
            cursors.push((topic, cursor(&Transport::Sse.open(&broker, topic, json!({})).next())));
        }
        is_killed.then(|| broker.kill());
        broker.restart();
    }
    broker.publish_ticks("fx/a", 2, "x");
    for (topic, after) in cursors {
        let labels = if topic == "fx/b" { "live" } else { "2 live" };
        Transport::Sse.open(&broker, topic, json!({"after": after})).expect(labels);
    }
}

/// Each round publishes some events, and reads only a part of them before it disconnects.
#[test]
fn a_reader_that_keeps_disconnecting_sees_each_event_once_across_kills() {
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut broker = tiny_segments().set("millrace.cache.messages.max=20").start();
        let subject = ["a", "*"][seed as usize % 2];
        let (mut after, mut wanted, mut published) =
            (broker.publish_ticks(FX, 0, "a"), Vec::new(), 0);
        for _ in 0..25 {
            let transport = [Transport::Sse, Transport::Multiplexed][rng.usize(..2)];
            let mut reader =
                transport.open(&broker, FX, json!({"after": after, "subject": subject}));
            for _ in 0..rng.u64(..30) {
                let name = ["a", "b"][rng.usize(..2)];
                published += 1;
                broker.publish_ticks(FX, published, name);
                wanted.extend((subject == "*" || name == "a").then_some(published));
            }
            for number in wanted.drain(..rng.usize(..=wanted.len())) {
                let first = reader.next();
                let message = if first["op"] == "live" { reader.next() } else { first };
                assert_eq!(message["event"]["id"], number.to_string(), "seed {seed}: {message}");
                after = cursor(&message);
            }
            if rng.u8(..6) == 0 {
                broker.kill();
                broker.restart();
            }
        }
    }
}
