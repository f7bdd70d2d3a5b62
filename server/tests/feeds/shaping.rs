//! Batching and bandwidth caps. A busy machine only makes things later, so all bounds are "never sooner".

use std::thread;
use std::time::{Duration, Instant};

use crate::helpers::*;

const RATE: u64 = 400_000;

/// This many [`large_event`] events take about a second at [`RATE`].
const EVENTS: u64 = 50;

/// Asserts that `read` takes as long as `events` need at [`RATE`], less the burst of 100 ms.
#[track_caller]
fn assert_capped(events: u64, read: impl FnOnce()) {
    let start = Instant::now();
    read();
    let least = (events * (8 << 10)) as f64 / RATE as f64 - 0.1;
    assert!(start.elapsed().as_secs_f64() >= least, "{:?} is under {least} s", start.elapsed());
}

/// No batch ends by itself within a test, unless `settings` say so.
fn batching(settings: [&str; 2]) -> Broker {
    let launcher = plain().set("millrace.stream.keepalive.interval=1h");
    settings.into_iter().fold(launcher, Launcher::set).start()
}

on_every_transport!(a_batch_waits_for_its_time);
fn a_batch_waits_for_its_time(transport: Transport) {
    for (settings, time_ms) in [
        (["millrace.batch.time=400ms", "millrace.batch.size=0"], 400),
        (["MaxBatchingTime=400", "MaxBatchingSpace=100000"], 400),
        (["millrace.batch.time=0", "millrace.batch.size=100000"], 1000),
    ] {
        let broker = batching(settings);
        let mut reader = transport.live(&broker, FX, json!({}));
        let start = Instant::now();
        broker.publish_ticks(FX, 1, "a b");
        reader.expect("1 2");
        assert!(start.elapsed() >= Duration::from_millis(time_ms), "{settings:?}");
    }
}

#[test]
fn the_batch_time_runs_from_the_first_byte_however_many_follow() {
    let broker = batching(["millrace.batch.time=300ms", "millrace.batch.size=16MiB"]);
    let (mut reader, publisher) = (Transport::Bare.open(&broker, FX, json!({})), &broker.traffic);
    let first = thread::spawn(move || reader.next());
    eventually("a batch ends", || {
        publisher.publish(FX, &event(1));
        first.is_finished()
    });
    assert_eq!(first.join().unwrap()["event"], event(1));
}

#[test]
fn a_batch_is_sent_when_it_is_full_and_not_before() {
    for (settings, events) in [
        (["millrace.batch.time=1h", "millrace.batch.size=20KiB"], 3),
        (["MaxBatchingTime=3600000", "MaxBatchingSpace=20480"], 3),
        (["millrace.batch.time=1h", "millrace.batch.size=0"], 8),
    ] {
        let broker = batching(settings);
        let mut socket = broker.socket("/feed?topic=fx");
        broker.publish_large(FX, 1..=events - 1, 1);
        let stream = socket.inner.get_ref();
        stream.set_read_timeout(Some(SHORT_WAIT)).unwrap();
        assert!(stream.peek(&mut [0]).is_err(), "{settings:?} did not hold it");
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        broker.publish_large(FX, events..=events, 1);
        assert_eq!(numbers(&socket.values(events as usize)), all(1..=events));
    }
}

#[test]
fn answers_polls_snapshots_and_a_stop_do_not_wait_for_a_batch() {
    let mut broker = batching(["millrace.batch.time=1h", "millrace.batch.size=1MiB"]);
    broker.subscribe_broadcast("c", FX, json!({}));
    let mut socket = broker.socket("/ws");
    assert_eq!(socket.call(json!({"op": "feed", "id": 1, "topic": FX}))["op"], "ok");
    socket.send(json!({"op": "publish", "id": 2, "topic": FX, "event": tick(1, "a")}));
    let ops: Vec<_> = socket.values(3).iter().map(|message| message["op"].clone()).collect();
    assert_eq!(ops, ["live", "event", "ok"]);
    assert_eq!((numbers(&broker.take("c", 1)), broker.snapshot("topic=fx")), (vec![1], vec![1]));

    broker.publish_ticks(FX, 2, "a");
    broker.await_metric("millrace_feed_events_total", 3);
    broker.process.signal(Signal::TERM);
    assert_eq!((numbers(&socket.values(1)), socket.closed().0), (vec![2], 1001));
}

#[test]
fn a_subscriptions_stream_is_batched_too() {
    let broker = batching(["millrace.batch.time=400ms", "millrace.batch.size=0"]);
    broker.subscribe_broadcast("c", FX, json!({}));
    let mut socket = broker.socket("/events/stream?clientId=c");
    let start = Instant::now();
    broker.fill(FX, [1]);
    assert_eq!(numbers(&socket.values(1)), [1]);
    assert!(start.elapsed() >= Duration::from_millis(400));
}

on_every_transport!(a_connections_cap_slows_a_feed_and_loses_nothing);
fn a_connections_cap_slows_a_feed_and_loses_nothing(transport: Transport) {
    let broker = plain().set(format!("millrace.bandwidth.client.max={RATE}")).start();
    let mut reader = transport.live(&broker, FX, json!({}));
    // An idle connection must not accumulate credit.
    thread::sleep(2 * SHORT_WAIT);
    assert_capped(EVENTS, || {
        broker.publish_large(FX, 1..=EVENTS, 1);
        broker.publish(FX, &event("end"));
        assert_eq!(numbers(&reader.until("end").0), all(1..=EVENTS));
    });
}

#[test]
fn caps_cover_snapshots_polls_and_streams() {
    for key in ["millrace.bandwidth.client.max", "millrace.bandwidth.max"] {
        let broker = plain().set(format!("{key}={RATE}")).start();
        ["poller", "streamer"]
            .iter()
            .for_each(|client| broker.subscribe_broadcast(client, FX, json!({})));
        broker.publish_large(FX, 1..=20, 20);
        assert_capped(20, || assert_eq!(broker.snapshot("topic=fx"), all(1..=20)));
        assert_capped(20, || {
            let mut poll = broker.raw();
            let reply = poll.request("GET", "/events/poll?clientId=poller", "").reply();
            assert_eq!(numbers(reply.json().as_array().unwrap()), all(1..=20));
        });
        assert_capped(20, || _ = broker.sse("/events/stream?clientId=streamer").values(20));
    }
}

#[test]
fn the_brokers_cap_is_one_budget_for_the_readers_of_both_shards() {
    for key in ["millrace.bandwidth.max", "MaxBandwidthRate"] {
        let broker = plain().set(format!("{key}={RATE}")).start();
        // Connections are assigned to the shards round-robin.
        let readers = [(); 4].map(|()| Transport::Bare.open(&broker, FX, json!({})));
        assert_capped(4 * 15, || {
            broker.publish_large(FX, 1..=15, 1);
            readers
                .into_iter()
                .for_each(|mut reader| assert_eq!(reader.next_numbers(15), all(1..=15)));
        });
    }
}

/// The greedy reader's backlog would use all the bandwidth for longer than anything here waits.
#[test]
fn a_greedy_reader_holds_back_neither_a_modest_one_nor_a_publisher() {
    let broker = plain().set("millrace.bandwidth.max=20000").start();
    let _greedy = Transport::Bare.open(&broker, "bulk", json!({}));
    let mut modest = Transport::Bare.open(&broker, FX, json!({}));
    broker.publish_large("bulk", 1..=500, 1);
    broker.publish_ticks(FX, 1, "a");
    modest.expect("1");

    let broker = plain().set("millrace.bandwidth.max=1").start();
    let mut socket = broker.socket("/ws");
    let answer = socket.call(json!({"op": "publish", "id": 1, "topic": FX, "event": event(1)}));
    assert_eq!((offset(&answer), offset(&broker.publish(FX, &event(2)))), (1, 2));
}

#[test]
fn waiting_for_a_cap_is_not_a_stall() {
    let launcher = plain().set("millrace.stream.stall.timeout=1s");
    let broker = launcher.set("millrace.bandwidth.client.max=10000").start();
    let mut reader = Transport::Bare.open(&broker, FX, json!({}));
    broker.publish_large(FX, 1..=4, 1);
    reader.expect("1 2 3 4");
}
