//! The admin port's routes.

use std::collections::BTreeSet;

use crate::access_file::*;

fn get(broker: &Broker, target: &str) -> Value {
    broker.admin.get(target).expect(200).json()
}

/// Every row of a listing, by pages of seven.
fn pages(broker: &Broker, target: &str) -> Vec<Value> {
    let (mut rows, mut after) = (Vec::new(), Some(String::new()));
    while let Some(parameter) = after {
        let reply = broker.admin.get(&format!("{target}&max=7{parameter}")).expect(200);
        let page = reply.json().as_array().cloned().unwrap();
        assert!(page.len() <= 7);
        rows.extend(page);
        after = reply.header("next-after").map(|after| format!("&after={after}"));
    }
    rows
}

fn delete(broker: &Broker, topic: &str) -> Reply {
    broker.admin.call("DELETE", &format!("/admin/topics?topic={topic}"), &[], b"")
}

#[test]
fn eventmeshs_admin_routes_keep_their_response_shapes() {
    let broker = plain().start();
    let id = &broker.subscribe("billing", TOPIC, "BROADCAST")["subscriptionId"];
    broker.subscribe("billing", "other/*", "BROADCAST");
    broker.fill(TOPIC, 1..=5);
    broker.ack(&broker.take("billing", 3)[..2]);

    let row = &get(&broker, "/admin/subscriptions?topic=orders")[0];
    let expected = json!({
        "subscriptionId": id, "clientId": "billing", "topic": TOPIC, "mode": "BROADCAST", "pattern": null, "group": "", "filter": null,
        "user": null, "live": true, "offset": 2, "lag": 3, "backlogBytes": 3 * event(1).to_string().len(), "pending": 2, "inFlight": 1,
    });
    assert_eq!(row, &expected);
    assert_eq!(get(&broker, "/admin/offsets?topic=orders"), json!({"billing#-1": 2}));
    assert_eq!(
        get(&broker, "/admin/clients?topic=orders"),
        json!([{"clientId": "billing", "pending": 2}])
    );
    let counts = json!({
        "publishCount": 5, "publishFailed": 0, "rateLimited": 0, "eventsDispatched": 5, "ackCount": 2, "redeliveries": 0, "dlqCount": 0, "pendingDeliveries": 3,
    });
    assert_eq!(get(&broker, "/admin/metrics"), counts);
    broker.admin.get("/admin/offsets").refused(400, "invalid_parameter", "topic");
    assert_eq!(
        broker.admin.get("/admin/client/reject?clientId=billing").expect(405).header("allow"),
        Some("POST")
    );
    let rejected =
        broker.admin.post("/admin/client/reject?clientId=billing", "").expect(200).json();
    assert_eq!(rejected, json!({"clientId": "billing", "removed": 2}));
    assert_eq!(get(&broker, "/admin/subscriptions"), json!([]));
}

#[test]
fn pages_hold_each_topic_and_subscription_once() {
    let broker = plain().set("millrace.wal.sync=1s").start();
    broker.subscribe("wide", "fx/*", "BROADCAST");
    let mut socket = broker.socket("/ws");
    let names = Vec::from_iter(
        (0..1500)
            .map(|number| format!("{}/{number}", if number % 50 == 0 { "fx" } else { "noise" })),
    );
    names
        .iter()
        .for_each(|topic| socket.send(json!({"op": "publish", "topic": topic, "event": event(1)})));
    broker.await_metric("eventmesh_publish_count", 1500);

    let wanted =
        BTreeSet::from_iter(names.iter().map(String::as_str).filter(|name| name.starts_with("fx")));
    for target in ["/admin/topics?topic=fx/*", "/admin/subscriptions?"] {
        let rows = pages(&broker, target);
        assert_eq!(
            (BTreeSet::from_iter(rows.iter().map(|row| text(&row["topic"]))), rows.len()),
            (wanted.clone(), 30)
        );
    }
    assert_eq!(get(&broker, "/admin/topics").as_array().unwrap().len(), 100);
    let detail = get(&broker, "/admin/topic?topic=fx/50");
    assert_eq!(
        (&detail["head"], &detail["subscriptions"], &detail["rateLimit"]),
        (&json!(1), &json!(1), &Value::Null)
    );
    broker.admin.get("/admin/topic?topic=none").refused(404, "unknown_topic", "topic");
    for after in ["x", "9-0"] {
        broker.admin.get(&format!("/admin/topics?after={after}")).refused(
            400,
            "invalid_parameter",
            "after",
        );
    }
}

#[test]
fn a_seek_moves_the_whole_group_keeps_its_dead_letters_and_survives_a_kill() {
    let mut broker = plain().start();
    ["a", "b"]
        .iter()
        .for_each(|client| broker.join(client, json!({"exclusive": true, "filter": "id <> '4'"})));
    broker.fill(TOPIC, 1..=3);
    std::thread::sleep(SHORT_WAIT);
    let between = humantime::format_rfc3339_millis(std::time::SystemTime::now());
    std::thread::sleep(SHORT_WAIT);
    broker.fill(TOPIC, 4..=6);
    let taken = broker.take("a", 5);
    broker.reject(&taken[..1]);
    broker.dead_letters(TOPIC, 1);
    let seek = |broker: &Broker, start: Value| {
        broker.admin.post(
            "/admin/subscriptions/seek",
            json!({"clientId": "b", "topic": TOPIC, "start": start}),
        )
    };

    seek(&broker, json!("latest")).expect(200);
    assert_eq!((broker.ack(&taken), broker.replay("topic=orders")), (0, (1, 0)));
    assert_eq!(numbers(&broker.consume("a", 1)), [1]);
    let mut stream = broker.sse("/events/stream?clientId=a");
    seek(&broker, json!(between.to_string())).expect(200);
    assert_eq!(numbers(&stream.values(2)), [5, 6]);
    drop(stream);
    broker.await_metric("millrace_transport_connections{transport=\"sse\"}", 0);
    seek(&broker, json!(3)).expect(200);
    broker.kill();
    broker.restart();
    assert_eq!(numbers(&broker.consume("b", 3)), [3, 5, 6]);
    broker.admin.post("/admin/subscriptions/seek?clientId=c&topic=orders&start=1", "").refused(
        404,
        "unknown_subscription",
        "clientId",
    );
}

#[test]
fn a_seek_under_a_pattern_moves_every_topic() {
    let broker = plain().set("millrace.topic.pins=fx/a=0,fx/b=1").start();
    broker.subscribe("c", "fx/*", "BROADCAST");
    broker.fill("fx/a", [1]);
    broker.fill("fx/b", [2]);
    broker.consume("c", 2);
    broker
        .admin
        .post("/admin/subscriptions/seek?clientId=c&topic=fx/*&start=earliest", "")
        .expect(200);
    assert_eq!(sorted(&broker.consume("c", 2)), [1, 2]);
}

#[test]
fn a_deleted_topic_has_nothing_left_but_its_offsets() {
    let mut broker = tiny_segments().set("millrace.wal.logs=1").start();
    broker.subscribe_broadcast("direct", "fx", json!({}));
    broker.subscribe_broadcast("wide", "f*", json!({}));
    let before =
        ["fx", "f*"].map(|topic| broker.sse(&format!("/feed?topic={topic}")).event().id.unwrap());
    broker.publish_batch("fx", [tick(1, "EUR"), tick(2, "GBP")]);
    broker.reject(&broker.take("direct", 2));
    broker.dead_letters("fx", 2);
    delete(&broker, "fx").expect(200);
    delete(&broker, "fx_DLQ").expect(200);

    for round in 0..3 {
        delete(&broker, "fx").expect(404);
        broker.admin.get("/admin/topic?topic=fx").expect(404);
        assert_eq!(
            (snapshot(&broker, "fx"), snapshot(&broker, "f*"), broker.dead_letters("fx", 0)),
            (vec![], vec![], vec![])
        );
        let first =
            |topic, after| broker.sse(&format!("/feed?topic={topic}&after={after}")).event().name;
        assert_eq!(
            [first("fx", &before[0]), first("f*", &before[1])],
            [Some("resync".into()), Some("resync".into())]
        );
        ["direct", "wide"].iter().for_each(|client| broker.assert_drained(client));
        // The first restart replays the deletion, and the second finds it in a checkpoint.
        broker.fill_bulky("other", 0..round * 500);
        broker.kill();
        broker.restart();
    }
    assert_eq!(offset(&broker.publish("fx", &tick(3, "EUR"))), 3);
    broker.subscribe_broadcast("late", "fx", json!({"start": "earliest"}));
    for client in ["late", "wide"] {
        assert_eq!(numbers(&broker.consume(client, 1)), [3]);
    }
    assert_eq!(
        (snapshot(&broker, "fx"), broker.metric("millrace_events_gone_total")),
        (vec![3], 0)
    );
}

#[test]
fn connections_and_shards_are_listed_from_every_shard() {
    let broker = start_with_access(&[user("al", "tenant = 'acme'"), allow_all("*")]);
    let al = login(&broker, "al");
    let _open = (Vec::from_iter((0..16).map(|_| al.socket("/feed?topic=fx"))), al.feed("fx"));
    let rows = pages(&broker, "/admin/connections?");
    let ours = Vec::from_iter(rows.iter().filter(|row| row["port"] == "traffic"));
    assert!(
        ours.iter().all(|row| row["user"] == "al" && row["tenant"] == "acme" && row["feeds"] == 1),
        "{ours:?}"
    );
    assert_eq!(BTreeSet::from_iter(ours.iter().map(|row| text(&row["remote"]))).len(), 17);
    assert_eq!(ours.iter().filter(|row| row["transport"] == "sse").count(), 1);

    let shards = get(&broker, "/admin/shards");
    assert_eq!((&shards[0]["logs"], &shards[1]["logs"]), (&json!([0]), &json!([1])));
    assert_eq!((&shards[0]["feeds"], &shards[1]["feeds"]), (&json!(9), &json!(8)));
    assert!(shards[0]["busySeconds"].as_f64() > Some(0.0));
}

#[test]
fn an_operator_tails_and_publishes_within_a_tenant() {
    let broker = start_with_access(&[user("al", "tenant = 'acme'"), allow_all("*")]);
    let mut tail = broker.admin.sse("/admin/tail?topic=fx&tenant=acme");
    assert_eq!(tail.event().name.as_deref(), Some("live"));
    broker.admin.post("/admin/publish?topic=fx", event(1)).expect(202);
    broker.admin.post("/admin/publish?topic=fx&tenant=acme", event(2)).expect(202);
    assert_eq!((tail.event().json(), snapshot(&login(&broker, "al"), "fx")), (event(2), vec![2]));
    broker.admin.get("/admin/topics?tenant=a.b").refused(400, "invalid_parameter", "tenant");
}

#[cfg(feature = "kafka")]
#[test]
fn a_broker_without_its_store_is_alive_but_not_ready() {
    assert_eq!(get(&plain().start(), "/admin/ready"), json!({"status": "READY"}));
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let broker = broker!(
        "eventmesh.storage.type=kafka",
        format!("kafka.bootstrap.servers={}", silent.local_addr().unwrap())
    );
    assert_eq!(get(&broker, "/admin/health")["status"], "UP");
    broker.admin.get("/admin/ready").refused(503, "not_ready", "backend");
}

#[test]
fn a_context_path_is_served_and_named_in_urls() {
    let broker = broker!("contextPath=mesh/", "eventmesh.http.advertisedAddr=edge.example:443");
    let body = json!({"clientId": "c", "topic": "t", "mode": "BROADCAST"});
    assert_eq!(
        broker.post("/mesh/events/subscribe", body).expect(200).json()["instanceUrl"],
        "http://edge.example:443/mesh"
    );
    broker.get("/meshes/snapshot?topic=t").expect(404);
    assert_eq!(
        broker.admin.raw().request("GET", "/mesh", "").reply().header("location"),
        Some("/mesh/console/")
    );
    let page = broker.admin.get("/mesh/console/").expect(200);
    assert_contains(page.header("content-security-policy").unwrap(), &["default-src 'self'"]);
}

#[test]
fn the_sample_settings_pass_the_check() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../conf");
    let launcher = plain();
    openssl(
        &launcher,
        "req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem",
    );
    std::fs::write(launcher.home().join("admin-token"), "hush").unwrap();
    for name in ["access.toml", "policy.toml"] {
        std::fs::copy(format!("{folder}/{name}"), launcher.home().join(name)).unwrap();
    }
    for name in ["development", "trading-feed"]
        .into_iter()
        .chain(cfg!(feature = "kafka").then_some("kafka"))
    {
        let secrets = ["PRICER_TOKEN", "JWT_SECRET", "KAFKA_PASSWORD"].map(|name| (name, "hush"));
        let mut check = command(binary!());
        check
            .args(["config", "--config", &format!("{folder}/{name}.properties")])
            .envs(secrets)
            .env("ETC", launcher.home());
        let output = check.output().unwrap();
        assert_eq!(
            (output.status.code(), &*String::from_utf8_lossy(&output.stderr)),
            (Some(0), ""),
            "{name}"
        );
        assert!(!String::from_utf8_lossy(&output.stdout).contains("hush"), "{name}");
    }
}

#[test]
fn a_context_path_hides_no_route() {
    let broker = broker!("contextPath=events");
    for path in ["/events/publish?topic=t", "/events/events/publish?topic=t"] {
        broker.post(path, event(1)).expect(202);
    }
}

#[test]
fn a_tenant_in_the_body_changes_no_other_tenants_topic() {
    let broker = broker!();
    let reply = broker.admin.post("/admin/ratelimit?topic=fx", json!({"tenant": "acme"}));
    reply.refused(400, "invalid_parameter", "tenant");
    assert_eq!(get(&broker, "/admin/ratelimit"), json!([]));
}
