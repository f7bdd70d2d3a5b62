//! The rules of a work queue, each over poll, SSE, WebSocket and `/ws`.
//!
//! A stream cannot show that nothing comes, so these tests show what comes next instead.

use std::time::Instant;

use crate::support::*;
use crate::worker::Transport;

macro_rules! over_each_transport {
    ($($test:ident,)*) => {$(
        mod $test {
            use super::Transport;

            #[test]
            fn poll() { super::$test(Transport::Poll) }
            #[test]
            fn sse() { super::$test(Transport::Sse) }
            #[test]
            fn websocket() { super::$test(Transport::WebSocket) }
            #[test]
            fn multiplexed() { super::$test(Transport::Multiplexed) }
        }
    )*};
}

over_each_transport! {
    two_members_get_five_each_of_ten,
    a_key_stays_with_one_member_and_in_order,
    the_next_member_takes_over_an_exclusive_queue_in_order,
    a_worker_that_goes_leaves_what_it_had_not_acked_to_the_other,
    an_unacked_event_comes_again_until_it_is_a_dead_letter,
    no_more_than_max_in_flight_are_unacked,
    a_nack_holds_its_event_back_for_the_delay_while_others_pass,
    a_rejected_event_keeps_its_digits_as_a_dead_letter_and_when_replayed,
    an_event_past_its_ttl_is_skipped_and_counted,
    attempts_ids_and_acks_with_holes_outlive_restarts,
}

fn two_members_get_five_each_of_ten(transport: Transport) {
    let broker = plain().start();
    let mut workers = ["a", "b"].map(|name| transport.join(&broker, name, json!({})));
    broker.fill(TOPIC, 1..=10);
    for (first, worker) in (1..).zip(&mut workers) {
        let taken = worker.take(5);
        assert_eq!(numbers(&taken), all((first..=10).step_by(2)));
        assert_eq!((text(&taken[0]["topic"]), offset(&taken[0])), (TOPIC, first));
        worker.ack(&taken);
    }
    broker.await_metric("eventmesh_pending_deliveries", 0);
}

fn a_key_stays_with_one_member_and_in_order(transport: Transport) {
    let broker = plain().start();
    let mut workers = ["a", "b"].map(|name| transport.join(&broker, name, json!({})));
    broker.publish_batch(TOPIC, (0..60).map(|number| keyed(number, format!("k{}", number % 12))));
    // Events without a key go in rotation, so one of these ends each member's share.
    broker.fill(TOPIC, [100, 101]);
    let shares = workers.each_mut().map(|worker| {
        let next = || numbers(&worker.take(1)).pop().filter(|number| *number < 100);
        all(std::iter::from_fn(next))
    });
    assert_eq!(shares[0].len() + shares[1].len(), 60);
    for share in shares {
        let has_key = |number: &u64| share.contains(&(number % 12));
        assert!(!share.is_empty());
        assert_eq!(share, all((0..60).filter(has_key)));
    }
}

fn the_next_member_takes_over_an_exclusive_queue_in_order(transport: Transport) {
    let broker = plain().start();
    let [mut first, mut second, _third] =
        ["a", "b", "c"].map(|name| transport.join(&broker, name, json!({"exclusive": true})));
    broker.fill(TOPIC, 1..=4);
    let taken = first.take(4);
    assert_eq!(numbers(&taken), [1, 2, 3, 4]);
    first.ack(&taken[..2]);
    first.quit();
    assert_eq!(attempts_of(&second.work(2)), [(3, 2), (4, 2)]);
    broker.fill(TOPIC, 5..=6);
    assert_eq!(attempts_of(&second.take(2)), [(5, 1), (6, 1)]);
}

fn a_worker_that_goes_leaves_what_it_had_not_acked_to_the_other(transport: Transport) {
    let broker = plain().start();
    let [mut going, mut staying] = ["a", "b"].map(|name| transport.join(&broker, name, json!({})));
    broker.fill(TOPIC, 1..=20);
    let taken = going.take(4);
    going.ack(&taken[1..3]);
    going.quit();
    let rest = staying.work(18);
    let mut settled = numbers(&[&taken[1..3], &rest].concat());
    settled.sort_unstable();
    assert_eq!(settled, all(1..=20));
}

fn an_unacked_event_comes_again_until_it_is_a_dead_letter(transport: Transport) {
    let broker = plain().start();
    let mut worker = transport.join(&broker, "a", json!({"ackTimeoutMs": 200, "maxAttempts": 3}));
    let published = Instant::now();
    broker.fill(TOPIC, [1]);
    let taken = worker.take(3);
    assert!(published.elapsed() >= 2 * SHORT_WAIT);
    assert_eq!(attempts_of(&taken), [(1, 1), (1, 2), (1, 3)]);
    assert!(taken.iter().all(|delivery| delivery["deliveryId"] == taken[0]["deliveryId"]));
    let added = json!({"emdlqtopic": TOPIC, "emdlqclient": "a", "emdlqreason": "max_attempts", "emdlqattempts": 3});
    assert_eq!(broker.dead_letters(TOPIC, 1), [with(event(1), added)]);
}

fn no_more_than_max_in_flight_are_unacked(transport: Transport) {
    let broker = plain().start();
    let mut worker = transport.join(&broker, "a", json!({"maxInFlight": 3}));
    broker.fill(TOPIC, 1..=10);
    let taken = worker.take(3);
    broker.assert_drained("a");
    worker.nack(&taken[2], json!({}));
    assert_eq!(attempts_of(&worker.take(1)), [(3, 2)]);
    worker.ack(&taken[..2]);
    assert_eq!(numbers(&worker.take(2)), [4, 5]);
    assert_eq!(broker.metric("eventmesh_pending_deliveries"), 3);
}

fn a_nack_holds_its_event_back_for_the_delay_while_others_pass(transport: Transport) {
    let broker = plain().start();
    let mut worker = transport.join(&broker, "a", json!({"maxInFlight": 1}));
    broker.fill(TOPIC, 1..=2);
    let first = worker.take(1);
    worker.nack(&first[0], json!({"delayMs": 3_600_000}));
    let (second, nacked) = (worker.take(1), Instant::now());
    worker.nack(&second[0], json!({"delayMs": 200}));
    assert_eq!(attempts_of(&worker.take(1)), [(2, 2)]);
    assert!(nacked.elapsed() >= SHORT_WAIT);
}

fn a_rejected_event_keeps_its_digits_as_a_dead_letter_and_when_replayed(transport: Transport) {
    let broker = plain().start();
    let mut worker = transport.join(&broker, "a", json!({}));
    let sent = with_digits(1);
    broker.publish(TOPIC, &sent);
    let first = worker.text();
    worker.nack(&first.parse().unwrap(), json!({"requeue": false}));
    assert_eq!(broker.dead_letters(TOPIC, 1)[0]["emdlqreason"], "rejected");
    assert_contains(&broker.admin.get("/admin/dlq/browse?topic=orders&full=true").text, &[DIGITS]);
    assert_eq!(broker.replay("topic=orders"), (1, 0));
    [first, worker.text()].iter().for_each(|delivery| assert_contains(delivery, &[&sent]));
}

fn an_event_past_its_ttl_is_skipped_and_counted(transport: Transport) {
    let broker = plain().start();
    let mut worker = transport.join(&broker, "a", json!({}));
    let stale = with(event(1), json!({"time": "2020-01-01T00:00:00Z", "emttl": 60_000}));
    broker.publish_batch(TOPIC, [stale, with(event(2), json!({"emttl": "3600000"}))]);
    assert_eq!(numbers(&worker.take(1)), [2]);
    assert_eq!(broker.metric("millrace_events_expired_total"), 1);
}

fn attempts_ids_and_acks_with_holes_outlive_restarts(transport: Transport) {
    let mut broker = plain().start();
    broker.fill(TOPIC, 1..=5);
    let mut worker = transport.join(&broker, "a", json!({}));
    let first = worker.take(5);
    worker.ack(&[first[1].clone(), first[3].clone()]);
    drop(worker);
    for attempt in 2..=3 {
        broker.restart();
        let again = transport.join(&broker, "a", json!({})).take(3);
        assert_eq!(attempts_of(&again), [1, 3, 5].map(|number| (number, attempt)));
        assert_eq!(again[1]["deliveryId"], first[2]["deliveryId"]);
    }
}
