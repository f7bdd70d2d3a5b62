//! Topics are counted for each user, and a topic's place comes back when nothing needs it.

use std::net::TcpListener;
use std::time::Duration;

use millrace_testkit::*;

pub(crate) fn publish_many(client: &Client, topic: &str, events: impl Iterator<Item = Value>) {
    for batch in Vec::from_iter(events).chunks(200) {
        client.publish_batch(topic, batch.iter().cloned());
    }
}

/// Reads a feed until it is live. Returns its events, the reasons of its resyncs, and its cursor.
pub(crate) fn until_live(client: &Client, query: &str) -> (Vec<u64>, Vec<String>, String) {
    let (mut feed, mut events, mut resyncs) =
        (client.sse(&format!("/feed?{query}")), vec![], vec![]);
    loop {
        let next = feed.event();
        match next.name.as_deref() {
            None => events.push(next.json()),
            Some("resync") => resyncs.push(text(&next.json()["reason"]).to_owned()),
            Some("live") => {
                return (numbers(&events), resyncs, text(&next.json()["cursor"]).into());
            }
            Some(other) => panic!("the feed is sent {other}: {}", next.json()),
        }
    }
}

fn one_log() -> Launcher {
    launcher!().set("millrace.shards=1").set("millrace.wal.logs=1").set("millrace.wal.sync=50ms")
}

fn try_publish(client: &Client, topic: &str) -> Reply {
    client.post(&format!("/events/publish?topic={topic}"), event(0))
}

fn delete(broker: &Broker, topic: &str) {
    broker.admin.call("DELETE", &format!("/admin/topics?topic={topic}"), &[], b"").expect(200);
}

#[test]
fn the_heaviest_user_is_refused_new_topics_before_and_after_a_restart() {
    let launcher = one_log().set("millrace.topics.max=50").set("millrace.wal.segment.size=64KiB");
    let user = |name| format!("[[user]]\nname = '{name}'\ntoken = '{name}-token'\n");
    let rule =
        "[[rule]]\nuser = '*'\ntopic = '>'\neffect = 'allow'\nactions = ['publish', 'subscribe']\n";
    std::fs::write(launcher.home().join("access.toml"), user("heavy") + &user("light") + rule)
        .unwrap();
    let mut broker = launcher.set("millrace.access.file=access.toml").start();
    for number in 0..45 {
        let (heavy, topic) = (broker.with_token("heavy-token"), format!("heavy{number}"));
        match number % 2 {
            0 => heavy.publish(&topic, &event(0)),
            _ => heavy.subscribe("c", &topic, "BROADCAST"),
        };
    }
    for round in 0..3 {
        let (heavy, light) = (broker.with_token("heavy-token"), broker.with_token("light-token"));
        try_publish(&heavy, "more").refused(429, "topic_limit", "\"heavy\" holds 45");
        light.publish(&format!("light{round}"), &event(0));
        // The second start finds the owners in a checkpoint.
        publish_many(&heavy, "heavy0", (0..round * 4000).map(event));
        broker.kill();
        broker.restart();
    }
}

#[test]
fn names_that_were_subscribed_to_and_left_give_their_places_back() {
    let mut broker = one_log().set("millrace.topics.max=10").start();
    for number in 0..30 {
        let topic = if number % 2 == 0 { format!("t{number}") } else { format!("t{number}/>") };
        broker.subscribe("c", &topic, "BROADCAST");
        assert!(broker.unsubscribe("c", &topic));
    }
    broker.subscribe("c", "kept", "BROADCAST");
    for _ in 0..2 {
        broker.await_metric("millrace_topics", 1);
        broker.kill();
        broker.restart();
    }
    assert_eq!(broker.publish("t0", &event(1))["offset"], 1);
    broker.publish("kept", &event(2));
    assert_eq!(numbers(&broker.take("c", 1)), [2]);
}

#[test]
fn feeds_on_a_backend_give_their_places_back() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let servers = format!("kafka.bootstrap.servers={}", silent.local_addr().unwrap());
    let broker = one_log().set("eventmesh.storage.type=kafka").set(servers).start();
    let mut feeds = Vec::from_iter(
        ["a", "a", "b", "c"].map(|topic| broker.sse(&format!("/feed?topic={topic}"))),
    );
    broker.await_metric("millrace_topics", 3);
    feeds.truncate(1);
    broker.await_metric("millrace_topics", 1);
    drop(feeds);
    broker.await_metric("millrace_topics", 0);
}

#[test]
fn deleted_topics_give_their_places_back_and_their_offsets_go_on() {
    let launcher = one_log().set("millrace.topics.max=5").set("millrace.wal.segment.size=64KiB");
    let mut broker = launcher.set("millrace.dedup.window=1h").start();
    for round in 0..4 {
        for number in 0..20 {
            let topic = format!("t{number}");
            assert_eq!(
                broker.publish(&topic, &tick(round, &format!("s{round}")))["offset"],
                2 * round + 1
            );
            broker.publish(&topic, &tick(100, "same"));
            assert_eq!(
                until_live(&broker, &format!("topic={topic}&snapshot=true&history=9")).0,
                [round, 100]
            );
            delete(&broker, &topic);
        }
        // Every other start finds the removed topics in a checkpoint.
        publish_many(&broker, "noise", (round * 4000..round * 4000 + round % 2 * 4000).map(event));
        broker.kill();
        broker.restart();
    }
    assert_eq!(broker.metric("millrace_topics"), 1);
}

#[test]
fn no_reader_gets_a_removed_topics_events_or_misses_its_deletion() {
    let mut broker = one_log().start();
    broker.subscribe("early", "t/>", "BROADCAST");
    let before = until_live(&broker, "topic=t/%3E").2;
    broker.publish_batch("t/a", [tick(1, "x"), tick(2, "y")]);
    let (cursor, old) = (until_live(&broker, "topic=t/a").2, broker.take("early", 2));
    delete(&broker, "t/a");
    broker.await_metric("millrace_topics", 0);
    let after = until_live(&broker, "topic=t/a").2;
    // This topic takes the id of the removed one.
    broker.publish("other", &tick(9, "x"));
    broker.publish("t/a", &tick(3, "z"));
    assert_eq!((broker.ack(&old), numbers(&broker.take("early", 1))), (0, vec![3]));
    for client in ["late0", "late1"] {
        for query in [format!("topic=t/a&after={cursor}"), format!("topic=t/%3E&after={before}")] {
            let (events, resyncs, _) = until_live(&broker, &query);
            assert_eq!((events, resyncs), (vec![3], vec!["topic_deleted".to_owned()]));
        }
        let (events, resyncs, _) = until_live(&broker, &format!("topic=t/a&after={after}"));
        assert_eq!((events, resyncs.len()), (vec![3], 0));
        assert_eq!(until_live(&broker, "topic=other&snapshot=true&history=9").0, [9]);
        broker.subscribe_with(client, "t/>", "BROADCAST", json!({"start": "earliest"}));
        assert_eq!(numbers(&broker.take(client, 1)), [3]);
        broker.restart();
    }
    assert_eq!(numbers(&broker.take("early", 1)), [3]);
    broker.assert_drained("early");
}

#[test]
fn a_lite_topic_gives_its_place_back_once_it_is_read_and_idle() {
    let mut broker = one_log().set("millrace.subscription.idle.expiry=100ms").start();
    let publish = |broker: &Broker, lite, number| {
        broker
            .post(&format!("/events/lite/publish?topic=chat&lite={lite}"), event(number))
            .expect(202);
    };
    let poll = |broker: &Broker, lite| {
        let target = format!("/events/lite/poll?topic=chat&lite={lite}&timeoutMs=0");
        numbers(broker.get(&target).expect(200).json().as_array().unwrap())
    };
    publish(&broker, "unread", 0);
    for number in 1..=3 {
        publish(&broker, "room", number);
        assert_eq!(poll(&broker, "room"), [number]);
        broker.await_metric("millrace_topics", 1);
        if number == 2 {
            broker.restart();
        }
    }
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(
        (poll(&broker, "unread"), broker.metric("millrace_lite_skipped_total")),
        (vec![0], 0)
    );
}

#[test]
fn a_checkpoint_does_not_grow_with_the_topics_that_have_come_and_gone() {
    let mut broker = one_log().set("millrace.wal.segment.size=64KiB").start();
    let mut socket = broker.socket("/ws");
    for number in 0..1000 {
        for op in ["subscribe", "unsubscribe"] {
            let mut call =
                json!({"op": op, "id": 1, "clientId": "c", "topic": format!("t{number}")});
            if op == "subscribe" {
                call["mode"] = json!("BROADCAST");
            }
            assert_eq!(socket.call(call)["op"], "ok");
        }
    }
    publish_many(&broker, "noise", (0..6000).map(event));
    broker.stop();
    let (binary, folder) = (binary_or(env!("CARGO_BIN_EXE_millrace")), broker.launcher.data_dir());
    let output = command(binary).args(["wal", "inspect"]).arg(folder).output().unwrap();
    let frames = String::from_utf8(output.stdout).unwrap();
    let since_noise = frames.split_once("noise").unwrap().1;
    assert!(since_noise.contains("Topic") && !since_noise.contains("t999"), "{}", &frames[..1000]);
}
