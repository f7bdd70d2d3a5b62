//! What bounds a backlog: its cap, the events' time to live, and idle expiry.

use std::thread;

use crate::support::*;

/// Options that cap the backlog at this many events with two-digit numbers.
fn cap(events: usize) -> Value {
    json!({"maxBacklogBytes": events * event(10).to_string().len()})
}

#[test]
fn a_full_backlog_refuses_publishes_until_it_is_acked() {
    let broker = plain().start();
    broker.subscribe_broadcast("laggard", TOPIC, cap(3));
    broker.fill(TOPIC, 11..=12);
    let batch = Value::from_iter([event(98), event(99)]);
    broker.post("/events/publish-batch?topic=orders", batch).refused(
        429,
        "backlog_full",
        "laggard",
    );
    broker.fill(TOPIC, [13]);
    let error = broker.try_publish(TOPIC, &event(99));
    error.refused(429, "backlog_full", "laggard");
    assert!(error.header("retry-after").is_some());
    broker.fill("other", [1]);

    broker.ack(&broker.take("laggard", 1));
    assert_eq!(offset(&broker.publish(TOPIC, &event(14))), 4);
    assert_eq!(numbers(&broker.consume("laggard", 3)), [12, 13, 14]);
}

#[test]
fn a_full_backlog_is_still_full_after_a_restart() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("laggard", TOPIC, cap(3));
    broker.fill(TOPIC, 11..=13);
    broker.take("laggard", 1);
    broker.restart();
    broker.try_publish(TOPIC, &event(99)).refused(429, "backlog_full", "laggard");
}

#[test]
fn a_group_without_members_keeps_its_cap() {
    let broker = plain().start();
    broker.join("a", with(cap(2), json!({"group": "billing"})));
    broker.unsubscribe("a", TOPIC);
    broker.fill(TOPIC, 11..=12);
    broker.try_publish(TOPIC, &event(99)).refused(429, "backlog_full", "billing");
}

#[test]
fn drop_oldest_skips_and_counts_for_that_subscription_alone() {
    for is_away in [false, true] {
        let mut broker = plain().start();
        broker.subscribe_broadcast(
            "lossy",
            TOPIC,
            with(cap(3), json!({"overflow": "drop-oldest"})),
        );
        broker.subscribe_broadcast("whole", TOPIC, json!({}));
        if is_away {
            broker.restart();
        }
        (11..=30).for_each(|number| broker.fill(TOPIC, [number]));
        broker.await_metric("millrace_events_dropped_oldest_total", 17);
        assert_eq!(numbers(&broker.consume("lossy", 3)), [28, 29, 30]);
        assert_eq!(numbers(&broker.consume("whole", 20)), all(11..=30));
    }
}

#[test]
fn a_ttl_runs_from_arrival_and_a_subscription_may_ignore_it() {
    let broker = plain().start();
    broker.subscribe_broadcast("strict", TOPIC, json!({}));
    broker.subscribe_broadcast("lax", TOPIC, json!({"respectTtl": false}));
    broker.publish_batch(TOPIC, [with(event(1), json!({"emttl": 50})), event(2)]);
    thread::sleep(SHORT_WAIT);
    assert_eq!(numbers(&broker.consume("strict", 1)), [2]);
    assert_eq!(numbers(&broker.consume("lax", 2)), [1, 2]);
    assert_eq!(broker.metric("millrace_events_expired_total"), 1);
    broker.dead_letters(TOPIC, 0);
}

#[test]
fn an_idle_subscription_expires_for_good_and_a_connected_one_does_not() {
    let mut broker = plain().set("millrace.subscription.idle.expiry=2s").start();
    let mut stream = broker.sse("/events/stream?clientId=connected");
    broker.subscribe_broadcast("connected", "other", json!({}));
    broker.subscribe_broadcast("idle", TOPIC, cap(1));
    broker.join("member", cap(1));
    broker.fill(TOPIC, [11]);

    broker.await_metric("millrace_subscriptions_expired_total", 2);
    broker.await_log("millrace.subscription.idle.expiry");
    broker.fill(TOPIC, 12..=20);
    broker.fill("other", [1]);
    assert_eq!(numbers(&stream.values(1)), [1]);

    broker.stop();
    let broker = broker.launcher.set("millrace.subscription.idle.expiry=1h").start();
    assert!(!broker.unsubscribe("idle", TOPIC) && !broker.unsubscribe("member", TOPIC));
    assert!(broker.unsubscribe("connected", "other"));
}
