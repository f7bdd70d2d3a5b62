//! Tenants: their own names, and their quotas.

use crate::access_file::*;

fn tenants(quota: &str) -> Vec<String> {
    let users =
        [user("plain", ""), user("acme", "tenant = 'acme'"), user("zenith", "tenant = 'zenith'")];
    [&users[..], &[allow_all("*"), format!("[tenant.acme]\n{quota}\n")]].concat()
}

#[test]
fn each_tenant_has_its_own_names_whatever_an_event_claims() {
    let mut broker = start_with_access(&tenants(""));
    let names = ["plain", "acme", "zenith"];
    let mut feeds = names.map(|name| login(&broker, name).socket("/feed?topic=%3E"));
    for name in names {
        login(&broker, name).subscribe("c", "fx", "BROADCAST");
        login(&broker, name).subscribe("wide", ">", "BROADCAST");
    }
    for ((number, name), feed) in (0..).zip(names).zip(&mut feeds) {
        let event = with(tick(number, "EUR"), json!({"emtenantid": "acme"}));
        assert_eq!(offset(&login(&broker, name).publish("fx", &event)), 1);
        assert_eq!(feed.json(), event);
    }
    let foreign = login(&broker, "acme").take("c", 1);
    assert_eq!(login(&broker, "zenith").ack(&foreign) + login(&broker, "plain").ack(&foreign), 0);
    try_publish(&login(&broker, "plain"), "acme\u{1f}fx", &event(9)).expect(400);

    drop(feeds);
    broker.restart();
    for (number, name) in (0..).zip(names) {
        let client = login(&broker, name);
        assert_eq!((snapshot(&client, "fx"), snapshot(&client, ">")), (vec![number], vec![number]));
        for id in ["c", "wide"] {
            let delivery = client.take(id, 1);
            assert_eq!((numbers(&delivery), &delivery[0]["topic"]), (vec![number], &json!("fx")));
            client.assert_drained(id);
        }
    }
    let rows = broker.admin.get("/admin/subscriptions?topic=fx&tenant=acme").expect(200).json();
    assert_eq!(
        Vec::from_iter(rows.as_array().unwrap().iter().map(|row| &row["user"])),
        ["acme", "acme"]
    );
    assert_eq!(broker.admin.get("/admin/topics?tenant=nobody").json(), json!([]));
}

#[test]
fn connections_are_counted_over_all_shards_and_given_back() {
    let broker = start_with_access(&tenants("connections = 3"));
    let acme = login(&broker, "acme");
    let mut sockets = Vec::from([(); 3].map(|()| acme.socket("/ws")));
    login(&broker, "acme").get("/snapshot?topic=fx").refused(429, "quota_exceeded", "connections");
    login(&broker, "zenith").socket("/ws");
    sockets.pop();
    eventually("one is free", || acme.try_socket("/ws", &[]).is_ok());
}

#[test]
fn a_pattern_is_one_subscription_and_the_count_survives_a_restart() {
    let mut broker = start_with_access(&tenants("subscriptions = 2"));
    login(&broker, "acme").subscribe("c", "fx/*", "BROADCAST");
    (0..4).for_each(|number| {
        _ = login(&broker, "acme").publish(&format!("fx/{number}"), &event(number))
    });
    login(&broker, "acme").subscribe("c", "rates", "BROADCAST");
    broker.restart();
    let acme = login(&broker, "acme");
    for topic in ["other", "other/*"] {
        try_subscribe(&acme, "c", topic, "BROADCAST").refused(
            429,
            "quota_exceeded",
            "subscriptions",
        );
    }
    acme.subscribe("c", "rates", "BROADCAST");
    assert!(acme.unsubscribe("c", "fx/*"));
    acme.subscribe("c", "other", "BROADCAST");
}

#[test]
fn the_rate_of_events_is_the_tenants_own_and_a_reload_lifts_it() {
    let mut broker = start_with_access(&tenants("events_per_second = 1"));
    let acme = login(&broker, "acme");
    acme.publish_batch("fx", (0..1000).map(event));
    let refused = try_publish(&acme, "rates", &event(1));
    refused.refused(429, "quota_exceeded", "events_per_second");
    assert_eq!(refused.header("retry-after"), Some("1"));
    login(&broker, "zenith").publish("fx", &event(1));
    reload(&mut broker, &tenants("")[..4]);
    acme.publish("fx", &event(1));
}

#[test]
fn a_tenants_total_backlog_holds_up_only_its_own_publishers() {
    let broker = start_with_access(&tenants("backlog_bytes = '4KiB'"));
    let acme = login(&broker, "acme");
    for topic in ["a", "b"] {
        acme.subscribe("c", topic, "BROADCAST");
        acme.publish(topic, &sized(1, 2500));
    }
    let is_refused = || try_publish(&acme, "other", &event(2)).json()["code"] == "quota_exceeded";
    eventually("it is over its quota", is_refused);
    login(&broker, "zenith").publish("a", &event(1));
    acme.ack(&acme.take("c", 1));
    eventually("it is under its quota", || !is_refused());
}

#[cfg(feature = "kafka")]
#[test]
fn with_a_backend_nobody_reaches_a_tenants_topic_by_its_name_there() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let launcher =
        with_access(plain(), &[tenants("").concat(), with_jwt()]).set("millrace.forward.to=kafka");
    let launcher =
        launcher.set(format!("kafka.bootstrap.servers={}", silent.local_addr().unwrap()));
    let broker = launcher.set("millrace.forward.topics=>").start();
    for topic in ["acme.fx", "zenith.fx/spot"] {
        try_publish(&login(&broker, "plain"), topic, &event(1)).expect(403);
        login(&broker, "acme").publish(topic, &event(1));
    }
    login(&broker, "plain").publish("other.fx", &event(1));
    broker
        .with_token(&jwt(json!({"sub": "al", "tenant": "other"})))
        .get("/snapshot?topic=fx")
        .expect(401);
    broker.await_metric("millrace_forward_lag", 3);
}
