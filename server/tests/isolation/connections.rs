//! What one client's connections and feeds may take of a turn, and of the memory.

use std::io::Write;

use millrace_testkit::{
    Broker, Client, Launcher, Socket, Value, encode, event, eventually, ids, json, launcher, text,
    with,
};

const MEMORY_USED: &str = r#"millrace_resource_used{resource="memory"}"#;

/// What a topic with a name of one letter takes.
const TOPIC_BYTES: u64 = 513;

fn one_shard() -> Launcher {
    launcher!().set("millrace.shards=1").set("millrace.wal.logs=1").set("millrace.wal.sync=50ms")
}

/// A broker with about 9 MiB for clients, and the users `heavy` and `light`.
fn small_broker() -> (Broker, Client, Client) {
    let launcher = one_shard().set("millrace.memory.max=16MiB");
    let user = |name| format!("[[user]]\nname = '{name}'\ntoken = '{name}-token'\n");
    let rule = "[[rule]]\nuser = '*'\ntopic = '>'\neffect = 'allow'\n\
        actions = ['publish', 'subscribe', 'request']\n";
    let access = user("heavy") + &user("light") + rule;
    std::fs::write(launcher.home().join("access.toml"), access).unwrap();
    let broker = launcher.set("millrace.access.file=access.toml").start();
    let (heavy, light) = (broker.with_token("heavy-token"), broker.with_token("light-token"));
    (broker, heavy, light)
}

fn open_feed(socket: &mut Socket, id: usize, filter: &str) -> Result<(), Value> {
    let answer = socket.call(json!({"op": "feed", "id": id, "topic": "t", "filter": filter}));
    if answer["op"] != "ok" {
        return Err(answer);
    }
    assert_eq!(socket.json()["op"], "live");
    Ok(())
}

/// What is left is the memory of a topic, which is less than that of one feed.
fn await_memory_back(broker: &Broker) {
    eventually("the memory is given back", || broker.metric(MEMORY_USED) < 1000);
}

fn padded(id: usize, bytes: usize) -> Value {
    with(event(id), json!({"data": "x".repeat(bytes)}))
}

#[test]
fn a_feed_does_not_wait_for_costly_feeds_on_its_topic() {
    const FEEDS: usize = 500;
    let broker = one_shard().start();
    let mut socket = broker.socket("/ws");
    for id in 0..FEEDS {
        open_feed(&mut socket, id, &format!("subject LIKE '%a_b{id}%' OR id = 'long'")).unwrap();
    }
    open_feed(&mut socket, FEEDS, "type <> ''").unwrap();
    let long = with(event("long"), json!({"subject": "a".repeat(1000)}));
    socket.send(json!({"op": "publish", "topic": "t", "event": long}));
    // One socket shows the order in which the feeds were served.
    let mut feeds = Vec::from_iter(socket.values(FEEDS + 1).iter().map(|it| it["feed"].as_u64()));
    assert_eq!(feeds[0], Some(FEEDS as u64));
    feeds.sort_unstable();
    assert!(feeds.into_iter().eq((0..=FEEDS as u64).map(Some)));
}

#[test]
fn a_large_batch_is_stored_whole_and_in_its_place_or_not_at_all() {
    let broker = one_shard().start();
    let mut feed = broker.feed("t");
    let batch = Vec::from_iter((1..=2000).map(event));
    let mut spoilt = batch.clone();
    spoilt[1990] = json!({"id": "no type"});
    let mut raw = broker.raw();
    raw.request("POST", "/events/publish?topic=t", event(0))
        .request("POST", "/events/publish-batch?topic=t", json!(spoilt))
        .request("POST", "/events/publish-batch?topic=t", json!(batch).to_string() + "]")
        .request("POST", "/events/publish-batch?topic=t", json!(batch))
        .request("POST", "/events/publish?topic=t", event(2001));
    raw.reply().expect(202);
    raw.reply().refused(400, "invalid_event", "index 1990");
    raw.reply().refused(400, "invalid_json", "follows the array");
    assert_eq!(raw.reply().expect(202).json()["count"], 2000);
    assert_eq!(raw.reply().expect(202).json()["offset"], 2002);
    let expected = Vec::from_iter((0..=2001).map(|id| id.to_string()));
    assert_eq!(ids(&feed.values(2002)), expected);
}

#[test]
fn a_large_batch_finds_its_repeats_and_survives_a_kill() {
    let mut broker = one_shard().set("millrace.dedup.window=1m").start();
    broker.publish("t", &event(700));
    let batch = || (0..1500).chain([3, 1499, 0]).map(event);
    let first = broker.publish_batch("t", batch());
    assert_eq!((&first["duplicates"], &first["offset"]), (&json!(4), &json!(2)));
    broker.kill();
    broker.restart();
    assert_eq!(broker.publish_batch("t", batch())["duplicates"], 1503);
    assert_eq!(broker.publish("t", &event("next"))["offset"], 1501);
}

#[test]
fn a_long_answer_arrives_whole_and_before_the_next() {
    const EVENTS: usize = 3000;
    let broker = one_shard().start();
    broker.subscribe_with("c", "t", "BROADCAST", json!({"maxInFlight": EVENTS}));
    broker.publish_batch("t", (0..EVENTS).map(|id| padded(id, 2000)));
    let (mut raw, mut deliveries, mut longest) = (broker.raw(), Vec::new(), 0);
    while deliveries.len() < EVENTS {
        raw.request("GET", "/events/poll?clientId=c&max=10000", "").request("GET", "/nowhere", "");
        let Value::Array(found) = raw.reply().expect(200).json() else { panic!("no array") };
        raw.reply().expect(404);
        longest = longest.max(found.len());
        deliveries.extend(found);
    }
    assert!(longest > 200, "no answer was long: {longest}");
    let numbers = deliveries.iter().map(|it| text(&it["event"]["id"]).parse::<usize>().unwrap());
    assert!(numbers.eq(0..EVENTS));
    assert_eq!(broker.ack(&deliveries), EVENTS);
}

#[test]
fn the_user_with_the_most_feeds_is_refused_and_gets_the_memory_back_by_closing() {
    let (broker, heavy, light) = small_broker();
    let filter = |id| {
        let subjects = Vec::from_iter((0..200).map(|n| format!("'{id}-{n}'")));
        format!("subject IN ({})", subjects.join(","))
    };
    heavy.publish("u", &event(0));
    let mut socket = heavy.socket("/ws");
    let error = (0..1000).find_map(|id| open_feed(&mut socket, id, &filter(id)).err()).unwrap();
    assert_eq!(error["code"], "memory_limit", "{error}");
    let target = format!("/snapshot?topic=t&filter={}", encode(&filter(1000)));
    heavy.get(&target).refused(429, "memory_limit", "\"heavy\"");
    let mut other = light.socket("/ws");
    open_feed(&mut other, 0, &filter(0)).unwrap();
    heavy.publish("u", &event(1));

    drop((socket, other));
    broker.await_metric("millrace_feeds", 0);
    broker.await_metric(MEMORY_USED, TOPIC_BYTES);
    open_feed(&mut heavy.socket("/ws"), 0, &filter(0)).unwrap();
}

#[test]
fn incomplete_input_counts_against_its_user_alone() {
    let (broker, heavy, light) = small_broker();
    let mut connections = Vec::new();
    let refusals = || broker.metric("millrace_connections_closed_overloaded_total");
    let mut last = loop {
        assert!(connections.len() < 100, "nothing was refused");
        let (mut raw, before) = (heavy.raw(), broker.metric(MEMORY_USED));
        raw.send("POST /events/publish?topic=t HTTP/1.1\r\nHost: h\r\nContent-Length: 900000\r\n");
        raw.send("Authorization: Bearer heavy-token\r\n\r\n").send(vec![b' '; 512 << 10]);
        eventually("the body is read", || {
            refusals() > 0 || broker.metric(MEMORY_USED) == before + (512 << 10)
        });
        if refusals() > 0 {
            break raw;
        }
        connections.push(raw);
    };
    last.reply().refused(429, "memory_limit", "\"heavy\"");
    assert!(connections.len() >= 8, "{}", connections.len());
    light.publish("t", &padded(1, 300_000));
    drop(connections);
    broker.await_metric(MEMORY_USED, TOPIC_BYTES);
}

#[test]
fn requests_that_wait_count_against_their_user_even_after_the_connection_closes() {
    let (broker, heavy, light) = small_broker();
    let request = |id: usize| {
        let event = with(event(id), json!({"subject": "s".repeat(12_000)}));
        json!({"op": "request", "id": id, "topic": "t", "timeoutMs": 600_000, "event": event})
    };
    let mut socket = heavy.socket("/ws");
    (0..800).for_each(|id| socket.send(request(id)));
    assert_eq!(socket.json()["code"], "memory_limit");
    drop(socket);
    light.post("/events/request?topic=t&timeoutMs=1", event(1)).refused(408, "reply_timeout", "");
    assert!(broker.metric(MEMORY_USED) > 5 << 20);
}

#[test]
fn readers_that_take_nothing_are_closed_when_their_user_has_no_memory_left() {
    let (broker, heavy, light) = small_broker();
    let stalled = Vec::from_iter((0..40).map(|_| {
        let mut raw = heavy.raw();
        let head = "GET /feed?topic=t HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer heavy-token";
        write!(raw.stream.get_mut(), "{head}\r\n\r\n").unwrap();
        raw
    }));
    broker.await_metric("millrace_feeds", 40);
    let mut reader = light.feed("t");
    for id in 0..40 {
        light.publish("t", &padded(id, 500_000));
        assert_eq!(ids(&reader.values(1)), [id.to_string()]);
    }
    assert!(broker.metric("millrace_connections_closed_overloaded_total") > 0);
    assert!(broker.metric("millrace_feeds") > 1, "more readers were closed than had to be");
    drop((stalled, reader));
    await_memory_back(&broker);
}
