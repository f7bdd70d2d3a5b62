//! What holds on every backend while it is healthy.

use std::thread;

use crate::servers::*;

on_every_backend! {
    a_202_names_the_backends_offset_and_the_event_comes_out_as_it_went_in,
    feeds_and_snapshots_work_on_top_and_resume_after_a_restart,
    another_producers_events_are_delivered_and_fill_a_new_cache,
    a_queue_group_shares_the_events_and_keeps_its_position_across_a_kill,
    a_dead_letter_reaches_the_backend_and_can_be_replayed,
    a_request_gets_its_reply,
    lite_topics_keep_their_order_and_their_positions,
    any_name_survives_the_backend_and_patterns_follow_it,
    an_event_too_large_for_the_backend_gets_413,
    forwarding_copies_the_chosen_topics_in_order,
}

fn a_202_names_the_backends_offset_and_the_event_comes_out_as_it_went_in(backend: Backend) {
    let deployment = backend.shared();
    let broker = deployment.store().start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    let receipt = broker.publish(TOPIC, &with_digits(1));
    assert!(receipt["partition"].is_u64() && receipt.get("cursor").is_none(), "{receipt}");
    let poll = wait_for("a delivery", || {
        Some(broker.get("/events/poll?clientId=c").expect(200)).filter(|it| it.text != "[]")
    });
    assert_contains(&poll.text, &[&with_digits(1)]);
    let delivery = &poll.json()[0];
    assert_eq!(
        (&delivery["partition"], &delivery["offset"]),
        (&receipt["partition"], &receipt["offset"])
    );

    let batch = broker.publish_batch(TOPIC, (2..=4).map(event));
    assert_eq!(batch["count"], 3);
    let without_data: Vec<_> = broker.take("c", 3).iter().map(|it| it["event"].clone()).collect();
    assert_eq!(without_data, (2..=4).map(event).collect::<Vec<_>>());
    assert_eq!(backend_health(&broker)["type"], backend.name());
}

fn feeds_and_snapshots_work_on_top_and_resume_after_a_restart(backend: Backend) {
    let deployment = backend.shared();
    let mut broker = deployment.store().start();
    let mut feed = broker.socket("/feed?topic=fx");
    broker.publish_batch("fx", [tick(1, "EUR"), tick(2, "GBP"), tick(3, "EUR"), tick(4, "CHF")]);
    assert_eq!(sorted(&feed.values(4)), [1, 2, 3, 4]);
    broker.publish("fx", &with(tick(5, "CHF"), json!({"emdelete": true})));
    // A reader that comes after a 202 finds that event.
    let document = broker.get("/snapshot?topic=fx").expect(200).json();
    assert_eq!(sorted(document["events"].as_array().unwrap()), [2, 3]);

    broker.restart();
    broker.publish("fx", &tick(6, "EUR"));
    let mut resumed = broker.socket(&format!("/feed?topic=fx&after={}", text(&document["cursor"])));
    assert_eq!(resumed.json(), tick(6, "EUR"));
}

fn another_producers_events_are_delivered_and_fill_a_new_cache(backend: Backend) {
    let deployment = backend.shared();
    let other = deployment.observer();
    other.publish_batch("fx", [tick(1, "EUR"), tick(2, "GBP"), tick(3, "EUR")]);
    let broker = deployment.store().set("millrace.backend.topics=fx").start();
    broker.await_metric("millrace_subjects", 2);
    await_snapshot(&broker, "fx", &[2, 3]);

    broker.subscribe_broadcast("c", "fx", json!({"start": "latest"}));
    other.publish("fx", &tick(4, "JPY"));
    assert_eq!(numbers(&broker.consume("c", 1)), [4]);
}

fn a_queue_group_shares_the_events_and_keeps_its_position_across_a_kill(backend: Backend) {
    let deployment = backend.shared();
    let mut broker = deployment.store().start();
    ["a", "b"].iter().for_each(|client| broker.join(client, json!({})));
    broker.fill(TOPIC, 1..=10);
    let (acked, held) = (broker.take("a", 5), broker.take("b", 5));
    broker.ack(&acked);
    // The subscribe below is answered only after a sync, and the pause is longer than a maintenance
    // tick. So the acks are stored before the kill.
    thread::sleep(5 * SHORT_WAIT);
    broker.subscribe_broadcast("barrier", TOPIC, json!({}));
    broker.kill();

    broker.restart();
    assert_eq!(sorted(&broker.consume("a", 5)), sorted(&held));
}

fn a_dead_letter_reaches_the_backend_and_can_be_replayed(backend: Backend) {
    let deployment = backend.shared();
    let broker = deployment.store().start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    broker.publish(TOPIC, &event(1));
    broker.reject(&broker.take("c", 1));
    assert_eq!(broker.dead_letters(TOPIC, 1)[0]["emdlqreason"], "rejected");
    broker.await_metric("millrace_backend_produced_total", 2);
    assert_eq!(broker.replay("topic=orders"), (1, 0));
    assert_eq!(broker.consume("c", 1)[0]["event"], event(1));
    broker.try_publish("orders_DLQ", &event(2)).refused(400, "invalid_parameter", "_DLQ");
}

fn a_request_gets_its_reply(backend: Backend) {
    let deployment = backend.shared();
    let broker = deployment.store().start();
    broker.subscribe_broadcast("server", "rpc", json!({}));
    let requester = broker.traffic.clone();
    let pending_request =
        thread::spawn(move || requester.post("/events/request?topic=rpc", event(1)));
    let correlation = broker.take("server", 1)[0]["event"]["emcorrelationid"].clone();
    broker
        .post("/events/reply", json!({"correlationId": correlation, "event": event(2)}))
        .expect(200);
    assert_eq!(pending_request.join().unwrap().expect(200).json(), event(2));
}

fn any_name_survives_the_backend_and_patterns_follow_it(backend: Backend) {
    let deployment = backend.shared();
    let names = ["fx/EUR €", "fx/a_x2F", "fx/..", "fx/<b&%"];
    let other = deployment.observer();
    other.publish("rates", &event(9));
    let broker = deployment.store().set("millrace.backend.topics=fx/*").start();
    broker.subscribe_broadcast("c", "fx/*", json!({}));
    (0..).zip(names).for_each(|(number, name)| _ = other.publish(name, &event(number)));

    let mut deliveries = broker.consume("c", names.len());
    deliveries.sort_by_key(|delivery| text(&delivery["event"]["id"]).to_owned());
    assert_eq!(deliveries.iter().map(|it| text(&it["topic"])).collect::<Vec<_>>(), names);
    assert_eq!(broker.metric("millrace_backend_tails"), 4);
    broker.try_publish(&"%2F".repeat(200), &event(1)).refused(400, "invalid_parameter", "name");
}

fn an_event_too_large_for_the_backend_gets_413(backend: Backend) {
    let deployment = backend.shared();
    let broker = deployment.store().set("millrace.message.size.max=8MiB").start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(7 << 20).collect();
    broker.try_publish(TOPIC, &with(event(1), json!({"data": noise}))).expect(413);
    broker.publish(TOPIC, &event(2));
    assert_eq!(numbers(&broker.consume("c", 1)), [2]);
}

fn forwarding_copies_the_chosen_topics_in_order(backend: Backend) {
    let deployment = backend.shared();
    let broker = deployment.forward("fx/*").start();
    let ticks = |first: u64| (first..first + 100).map(|it| tick(it, &format!("s{}", it % 7)));
    for first in (0..2000).step_by(100) {
        assert!(broker.publish_batch("fx/spot", ticks(first))["cursor"].is_string());
    }
    broker.publish("private", &event(1));
    broker.await_metric("millrace_backend_produced_total", 2000);
    broker.await_metric("millrace_forward_lag", 0);

    let observer = deployment.observer();
    observer.subscribe_broadcast("c", "fx/spot", json!({"start": "earliest"}));
    observer.subscribe_broadcast("c", "private", json!({"start": "earliest"}));
    let copied = observer.consume("c", 2000);
    assert_eq!(sorted(&copied), all(0..2000));
    assert_in_order(&copied);
}

fn lite_topics_keep_their_order_and_their_positions(backend: Backend) {
    const CHUNK: &[u8] = b"\xef\x01\x02\x01\0\0\0\x03\0\x01\0\0\0\x02\0\x03sid\0\0\0\x02s1hi";
    let deployment = backend.shared();
    let mut broker = deployment.store().start();
    let target =
        |route: &str, lite: &str| format!("/events/lite/{route}?topic=chat&lite={}", encode(lite));
    let take = |broker: &Broker, route, lite, count| {
        let mut taken = Vec::new();
        eventually("the entries come", || {
            taken.extend(
                broker.get(&target(route, lite)).expect(200).json().as_array().unwrap().clone(),
            );
            taken.len() >= count
        });
        taken
    };
    for number in 0..20 {
        broker.post(&target("publish", ["a", "b:*é"][number % 2]), event(number)).expect(202);
    }
    broker.call("POST", &target("publish-bytes", "c"), &[], CHUNK).expect(202);
    assert_eq!(take(&broker, "poll", "a", 10), Vec::from_iter((0..20).step_by(2).map(event)));
    assert_eq!(take(&broker, "poll-bytes", "c", 1), ["7wECAQAAAAMAAQAAAAIAA3NpZAAAAAJzMWhp"]);

    broker.restart();
    broker.post(&target("publish", "a"), event(20)).expect(202);
    assert_eq!(numbers(&take(&broker, "poll", "a", 1)), [20]);
    assert_eq!(numbers(&take(&broker, "poll", "b:*é", 10)), all((1..20).step_by(2)));
}
