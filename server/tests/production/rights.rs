//! Authorization: what an authenticated user may do.

use std::thread;

use crate::access_file::*;

/// `all` may do anything. `eur` reads some subjects of `fx/spot`, and none of `fx/secret`.
fn access_tables() -> Vec<String> {
    vec![
        user("all", ""),
        user("eur", ""),
        user("eur2", ""),
        allow_all("all"),
        rule("allow", "*", "fx/*", "subscribe publish", "subject = 'EUR/>'"),
        rule("deny", "*", "fx/*", "subscribe publish", "subject = 'EUR/RUB'\npriority = 1"),
        rule("deny", "eur", "fx/secret", "subscribe publish", ""),
        rule("deny", "eur2", "fx/secret", "subscribe publish", ""),
        rule("allow", "all", "fx/*", "subscribe publish", "priority = 2"),
    ]
}

fn publish_ticks(all: &Client, first: u64) {
    let subjects = ["EUR/USD", "GBP/USD", "EUR/RUB", "EUR/CHF"];
    all.publish("fx/secret", &tick(first + 5, "EUR/USD"));
    all.publish_batch(
        "fx/spot",
        [event(first + 4)].into_iter().chain((first..).zip(subjects).map(|(n, it)| tick(n, it))),
    );
}

#[test]
fn a_publish_is_checked_by_topic_and_subject_and_a_batch_as_a_whole() {
    let broker = start_with_access(&access_tables());
    let eur = login(&broker, "eur");
    eur.publish("fx/spot", &tick(1, "EUR/USD"));
    for (topic, event) in [
        ("fx/spot", tick(2, "EUR/RUB")),
        ("fx/spot", event(2)),
        ("fx/secret", tick(2, "EUR/USD")),
        ("rates", tick(2, "EUR/USD")),
        ("fx/spot_DLQ", tick(2, "EUR/USD")),
    ] {
        try_publish(&eur, topic, &event).refused(403, "forbidden", topic);
        assert_eq!(
            eur.socket("/ws").call(json!({"op": "publish", "topic": topic, "event": event}))["code"],
            "forbidden"
        );
    }
    let batch = json!([tick(3, "EUR/USD"), tick(4, "GBP/USD")]);
    eur.post("/events/publish-batch?topic=fx/spot", batch).refused(403, "forbidden", "GBP/USD");
    eur.post("/events/request?topic=fx/spot", tick(5, "EUR/USD")).refused(
        403,
        "forbidden",
        "request",
    );
    let mut bare = eur.socket("/feed?topic=fx/spot");
    bare.send(event(6));
    assert_eq!(bare.closed().0, 4403);
    assert_eq!(broker.metric("eventmesh_publish_count"), 1);
}

#[test]
fn a_feed_yields_only_what_may_be_read_live_from_the_cache_and_from_the_log() {
    let broker = start_with_access(&access_tables());
    let (all, eur) = (login(&broker, "all"), login(&broker, "eur"));
    for topic in ["fx/spot", "fx/*", ">"] {
        let first = broker.metric("eventmesh_publish_count") * 10 + 1;
        let target = format!("/feed?topic={}", encode(topic));
        let (mut live, cursor) = (eur.socket(&target), eur.sse(&target).event().id.unwrap());
        publish_ticks(&all, first);
        let wanted = [first, first + 3];
        assert_eq!(numbers(&live.values(2)), wanted);
        assert_eq!(snapshot(&eur, topic), wanted);
        for start in [format!("after={cursor}"), "history=1".into()] {
            let before_live =
                eur.sse(&format!("{target}&{start}")).take_while(|it| it.name.is_none());
            assert_eq!(
                numbers(&Vec::from_iter(before_live.map(|it| it.json()))),
                wanted,
                "{topic} {start}"
            );
        }
    }
    for query in
        ["topic=fx/secret", "topic=rates/*", "topic=fx/spot&subject=GBP/*", "topic=fx/*_DLQ"]
    {
        eur.get(&format!("/snapshot?{query}")).refused(403, "forbidden", "subscribe");
        eur.get(&format!("/feed?{query}")).expect(403);
        assert_eq!(eur.try_socket(&format!("/feed?{query}"), &[]).err(), Some(403));
    }
    let mut socket = eur.socket("/ws");
    assert_eq!(
        socket.call(json!({"op": "feed", "id": 1, "topic": "fx/secret"}))["code"],
        "forbidden"
    );
    assert_eq!(socket.call(json!({"op": "feed", "id": 1, "topic": "fx/spot"}))["op"], "ok");
}

#[test]
fn a_subscription_gathers_only_what_may_be_read_also_across_a_restart() {
    // A backlog may have a quarter of this.
    let launcher = plain().set("millrace.wal.retention.size=256KiB");
    let mut broker = with_access(launcher, &access_tables()).start();
    try_subscribe(&login(&broker, "eur"), "c", "fx/secret", "BROADCAST").expect(403);
    login(&broker, "eur").subscribe("c", "fx/*", "BROADCAST");
    broker.kill();
    broker.restart();
    let (all, eur) = (login(&broker, "all"), login(&broker, "eur"));
    // Events that the subscriber may not read do not count as its backlog, so it cannot hold up
    // publishers.
    for number in 0..10 {
        eventually("it is taken", || {
            try_publish(&all, "fx/secret", &sized(number, 10_000)).status == 202
        });
    }
    publish_ticks(&all, 1);
    assert_eq!(numbers(&eur.take("c", 2)), [1, 4]);
    eur.assert_drained("c");
}

#[test]
fn a_groups_members_must_have_equal_rights() {
    let broker = start_with_access(&access_tables());
    for topic in ["fx/spot", "fx/*"] {
        try_subscribe(&login(&broker, "eur"), "a", topic, "LOAD_BALANCE").expect(200);
        try_subscribe(&login(&broker, "eur2"), "b", topic, "LOAD_BALANCE").expect(200);
        try_subscribe(&login(&broker, "all"), "c", topic, "LOAD_BALANCE").refused(
            403,
            "forbidden",
            "group",
        );
    }
}

#[test]
fn an_empty_groups_backlog_is_not_passed_over_for_a_newcomer_with_fewer_rights() {
    let broker = start_with_access(&access_tables());
    let (all, eur) = (login(&broker, "all"), login(&broker, "eur"));
    all.subscribe("a", "fx/spot", "LOAD_BALANCE");
    all.publish("fx/spot", &with(event(1), json!({"subject": "GBP/USD"})));
    assert!(all.unsubscribe("a", "fx/spot"));
    try_subscribe(&eur, "b", "fx/spot", "LOAD_BALANCE").refused(403, "forbidden", "group");
    all.subscribe("a", "fx/spot", "LOAD_BALANCE");
    assert_eq!(numbers(&all.take("a", 1)), [1]);
}

#[test]
fn a_client_id_belongs_to_one_user_on_every_transport_and_after_a_restart() {
    let launcher = with_access(plain(), &[user("al", ""), user("bo", ""), allow_all("*")]);
    let mut broker = launcher.set("millrace.topic.pins=orders=0,other=1").start();
    let mut early_stream = login(&broker, "bo").sse("/events/stream?clientId=c");
    login(&broker, "al").subscribe("c", TOPIC, "BROADCAST");
    assert_eq!(early_stream.event().json()["code"], "forbidden");
    login(&broker, "al").publish(TOPIC, &event(1));
    for _ in 0..2 {
        let (al, bo) = (login(&broker, "al"), login(&broker, "bo"));
        let delivery = &al.take("c", 1)[0];
        for topic in [TOPIC, "other", ">"] {
            try_subscribe(&bo, "c", topic, "BROADCAST").refused(403, "forbidden", "clientId");
        }
        bo.post("/events/unsubscribe", json!({"clientId": "c"})).expect(403);
        bo.get("/events/poll?clientId=c").expect(403);
        bo.get("/events/stream?clientId=c").expect(403);
        assert_eq!(bo.try_socket("/events/stream?clientId=c", &[]).err(), Some(403));
        let (mut socket, id) = (bo.socket("/ws"), &delivery["deliveryId"]);
        let subscribe =
            json!({"op": "subscribe", "clientId": "c", "topic": TOPIC, "mode": "BROADCAST"});
        assert_eq!(socket.call(subscribe)["code"], "forbidden");
        for op in ["ack", "nack"] {
            bo.post(&format!("/events/{op}"), json!({"deliveryId": id})).expect(404);
            assert_eq!(
                socket.call(json!({"op": op, "deliveryId": id}))["code"],
                "unknown_delivery"
            );
        }
        drop(socket);
        broker.restart();
    }
    let al = login(&broker, "al");
    assert_eq!(al.ack(&al.take("c", 1)), 1);
    assert!(al.unsubscribe("c", TOPIC));
    eventually("the id is free", || {
        try_subscribe(&login(&broker, "bo"), "c", "other", "BROADCAST").status == 200
    });
}

#[test]
fn only_one_who_may_read_a_request_can_reply_to_it() {
    let tables =
        [user("al", ""), user("server", ""), user("bo", ""), allow_all("al"), allow_all("server")];
    let broker = start_with_access(&tables);
    let (al, server) = (login(&broker, "al"), login(&broker, "server"));
    server.subscribe("s", "rpc", "BROADCAST");
    let pending_request = thread::spawn(move || al.post("/events/request?topic=rpc", event(1)));
    let correlation = server.take("s", 1)[0]["event"]["emcorrelationid"].clone();
    let reply = |number: u64| json!({"correlationId": correlation, "event": event(number)});
    login(&broker, "bo").post("/events/reply", reply(2)).expect(404);
    server.post("/events/reply", reply(3)).expect(200);
    assert_eq!(pending_request.join().unwrap().json(), event(3));
}

#[test]
fn only_listed_addresses_may_publish() {
    launcher!("PublishAllowFromAddressList=10.0.0.0/8, 127.0.0.1, ::1")
        .start()
        .publish("fx", &event(1));
    let broker = broker!("millrace.publish.allow.from=10.0.0.0/8,fd00::/8");
    for path in ["publish", "request"] {
        broker.post(&format!("/events/{path}?topic=fx"), event(1)).refused(
            403,
            "address_not_allowed",
            "127.0.0.1",
        );
    }
    let answer =
        broker.socket("/ws").call(json!({"op": "publish", "topic": "fx", "event": event(1)}));
    assert_eq!(answer["code"], "address_not_allowed");
    broker.feed("fx");
    assert_eq!(broker.metric("millrace_publishes_refused_total"), 2);
}

#[test]
fn a_rule_or_a_quota_for_nobody_warns_also_in_a_quiet_log() {
    let tables = [user("desk-a", "tenant = 'acme'"), allow_all("desk_a"), "[tenant.Acme]\n".into()];
    let launcher = with_access(plain().set("logLevel=SEVERE"), &tables);
    let mut process = launcher.spawn();
    for stray in [r#"the user "desk_a""#, r#"the tenant "Acme""#] {
        eventually(stray, || process.log().contains(stray));
    }
    assert!(process.is_running());
}
