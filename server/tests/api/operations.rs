//! What an operator sees: start, settings, health, metrics and stop.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};

use millrace_testkit::{Launcher, Signal, Value, broker, event, eventually, json, launcher};

use crate::{assert_numbered, numbered};

#[test]
fn the_log_names_the_driver_and_each_listener_before_ready() {
    let broker = broker!(
        "millrace.io.driver=epoll",
        "millrace.log.format=json",
        "eventmesh.ws.port=0",
        "eventmesh.connector.name=c"
    );
    let lines: Vec<Value> =
        broker.process.log().lines().map(|line| line.parse().unwrap()).collect();
    let ready = lines.iter().position(|line| line["message"] == "ready").unwrap();
    let listeners: Vec<_> =
        lines[..ready].iter().filter_map(|line| line["listener"].as_str()).collect();
    assert_eq!(listeners, ["traffic", "admin", "websocket"]);
    assert_eq!(lines[ready]["shards"], 2);
    assert_eq!(lines[0]["level"], "WARN");
    assert!(lines[0]["message"].to_string().contains("eventmesh.connector.name"), "{}", lines[0]);
    assert!(broker.process.log().contains("using epoll"));
}

#[test]
fn a_busy_port_stops_the_start_and_names_its_setting() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let exit =
        launcher!(format!("eventmesh.admin.port={}", taken.local_addr().unwrap().port())).fail();
    assert!(exit.code == Some(1) && exit.log.contains("eventmesh.admin.port"), "{exit:?}");
}

#[test]
fn a_json_log_ends_with_the_cause_of_a_failure_in_json() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = format!("eventmesh.admin.port={}", taken.local_addr().unwrap().port());
    let exit = launcher!(port, "millrace.log.format=json").fail();
    let last: Value = exit.log.lines().last().unwrap().parse().unwrap();
    assert_eq!((exit.code, &last["level"]), (Some(1), &json!("ERROR")));
    assert!(last["message"].to_string().contains("eventmesh.admin.port"), "{last}");
}

#[test]
fn a_bad_setting_stops_the_start_before_anything_is_written() {
    let launcher = launcher!("millrace.wal.sync=sometimes");
    let exit = launcher.fail();
    assert!(exit.code == Some(2) && exit.log.contains("millrace.wal.sync"), "{exit:?}");
    assert!(!launcher.data_dir().exists());
}

#[test]
fn health_and_metrics_count_what_happened() {
    let broker = broker!();
    let health = || broker.admin.get("/admin/health").expect(200).json();
    assert_eq!(health(), json!({"status": "UP", "pendingDeliveries": 0}));
    broker.subscribe("c", "t", "BROADCAST");
    broker.publish_batch("t", numbered(1..=3));
    broker.post("/events/publish?topic=t", "{}").expect(400);
    broker.ack(&broker.take("c", 3)[..1]);
    for (name, value) in [
        ("eventmesh_publish_count", 3),
        ("eventmesh_dispatched_count", 3),
        ("eventmesh_ack_count", 1),
        ("eventmesh_pending_deliveries", 2),
        ("eventmesh_publish_failed_count", 0),
        ("millrace_requests_refused_total", 1),
        ("millrace_subscriptions", 1),
        ("millrace_topics", 1),
    ] {
        broker.await_metric(name, value);
    }
    assert_eq!(health(), json!({"status": "UP", "pendingDeliveries": 2}));
}

#[test]
fn metrics_are_in_the_prometheus_text_format() {
    let page = broker!().admin.get("/metrics").expect(200);
    assert_eq!(page.header("content-type"), Some("text/plain; version=0.0.4; charset=utf-8"));
    assert!(page.text.ends_with('\n'));
    let mut declared = Vec::new();
    for line in page.text.lines().filter(|line| !line.starts_with("# HELP ")) {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            let (name, kind) = declaration.split_once(' ').unwrap();
            assert!(["counter", "gauge", "histogram", "summary"].contains(&kind), "{line}");
            assert!(!declared.contains(&name), "{name} is declared twice");
            declared.push(name);
        } else {
            let (sample, value) = line.rsplit_once(' ').unwrap();
            assert!(
                sample.starts_with(declared.last().unwrap()) && value.parse::<f64>().is_ok(),
                "{line}"
            );
        }
    }
}

#[test]
fn beyond_topics_max_only_known_topics_are_served() {
    let mut broker = broker!("millrace.topics.max=2");
    broker.publish("a", &event(1));
    broker.subscribe("c", "b", "BROADCAST");
    broker.restart();
    let subscribe = json!({"clientId": "c", "topic": "third", "mode": "BROADCAST"});
    for reply in [
        broker.post("/events/publish?topic=third", event(1)),
        broker.post("/events/subscribe", subscribe),
    ] {
        reply.refused(429, "topic_limit", "millrace.topics.max");
        assert_eq!(reply.header("retry-after"), Some("1"));
    }
    broker.publish("b", &event(1));
    broker.subscribe("c", "a", "BROADCAST");
}

#[test]
fn memory_storage_serves_the_same_and_keeps_nothing() {
    let mut broker = broker!("eventmesh.storage.type=memory");
    broker.publish_batch("t", numbered(1..=3));
    broker.subscribe("c", "t", "BROADCAST");
    assert_numbered(&broker.take("c", 3), 1..=3);
    broker.restart();
    assert_eq!(fs::read_dir(broker.launcher.home()).unwrap().count(), 0);
    assert_eq!(broker.publish("t", &event(4))["offset"], 1);
    assert!(!broker.unsubscribe("c", "t"));
}

#[test]
fn eventmesh_offset_path_gives_the_data_directory() {
    let broker = broker!("eventmesh.offset.path=offsets");
    assert!(broker.launcher.home().join("offsets").is_dir());
    assert!(!broker.launcher.data_dir().exists());
}

#[test]
fn by_default_each_publish_waits_for_a_sync() {
    let broker = broker!();
    for number in 1..=20 {
        broker.publish("t", &event(number));
        assert!(broker.metric("millrace_syncs_total") >= number);
    }
}

#[test]
fn with_a_sync_interval_no_publish_or_delivery_waits_for_one() {
    let mut broker = broker!("millrace.wal.sync=1h");
    broker.subscribe("c", "t", "BROADCAST");
    let syncs = broker.metric("millrace_syncs_total");
    for number in 1..=50 {
        broker.publish("t", &event(number));
        assert_numbered(&broker.take("c", 1), number..=number);
    }
    assert!(broker.metric("millrace_syncs_total") - syncs < 5);
    broker.restart();
    assert_eq!(broker.publish("t", &event(51))["offset"], 51);
}

#[test]
fn with_a_sync_interval_the_sync_happens_on_a_timer() {
    let broker = broker!("millrace.wal.sync=50ms");
    for number in 1..=10 {
        let syncs = broker.metric("millrace_syncs_total");
        broker.publish("t", &event(number));
        eventually("a sync follows", || broker.metric("millrace_syncs_total") > syncs);
    }
}

on_both_drivers!(sigterm_closes_every_client_cleanly_and_exits_with_0);
fn sigterm_closes_every_client_cleanly_and_exits_with_0(launcher: Launcher) {
    let mut broker = launcher.start();
    let streams = [broker.feed("t"), broker.sse("/events/stream?clientId=s")];
    let sockets =
        ["/feed?topic=t", "/events/stream?clientId=w", "/ws"].map(|target| broker.socket(target));
    let (mut idle, mut poller) = (broker.raw(), broker.raw());
    idle.request("GET", "/nothing", "").reply().expect(404);
    // The two requests arrive together, so the first one's answer shows that the poll has been
    // read.
    poller.send(
        "GET /nothing HTTP/1.1\r\nHost: localhost\r\n\r\n\
         GET /events/poll?clientId=p&timeoutMs=600000 HTTP/1.1\r\nHost: localhost\r\n\r\n",
    );
    poller.reply().expect(404);

    broker.process.signal(Signal::TERM);
    assert_eq!(poller.reply().expect(200).text, "[]");
    assert_eq!([idle, poller].map(|mut raw| raw.rest().len()), [0, 0]);
    assert_eq!(sockets.map(|mut socket| socket.closed().0), [1001; 3]);
    assert_eq!(streams.map(Iterator::count), [0, 0]);
    let exit = broker.process.wait();
    assert!(exit.code == Some(0) && !exit.log.contains("WARN"), "{exit:?}");
}

#[test]
fn sighup_leaves_it_running_and_sigint_stops_it_cleanly() {
    let mut broker = broker!();
    broker.process.signal(Signal::HUP);
    broker.await_log("SIGHUP");
    assert_eq!(broker.admin.get("/admin/health").status, 200);
    broker.process.signal(Signal::INT);
    assert_eq!(broker.process.wait().code, Some(0));
}

#[test]
fn a_pattern_counts_as_one_subscription_and_as_no_topic() {
    let broker = broker!("millrace.shards=2");
    broker.subscribe("c", "fx/*", "BROADCAST");
    broker.await_metric("millrace_subscriptions", 1);
    assert_eq!(broker.metric("millrace_topics"), 0);
}
