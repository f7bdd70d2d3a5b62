//! Acks, attempts and delivery ids, and what is redelivered when a client or the broker goes away.

use std::net::Shutdown;
use std::{fs, thread};

use crate::support::*;

#[test]
fn a_poller_that_disconnects_while_parked_uses_no_attempt() {
    let broker = plain().start();
    for client in ["gone", "other"] {
        broker.join(client, json!({"maxAttempts": 1}));
    }
    let before = broker.metric("millrace_requests_total");
    let (mut parked, mut metric_reads) = (broker.raw(), 0);
    parked.request("GET", "/events/poll?clientId=gone&timeoutMs=600000", "");
    // Each read of the counter is a request too.
    eventually("the poll is parked", || {
        metric_reads += 1;
        broker.metric("millrace_requests_total") > before + metric_reads
    });
    parked.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    parked.rest();
    broker.fill(TOPIC, 1..=4);
    let mut taken = attempts_of(&broker.consume("other", 4));
    taken.sort_unstable();
    assert_eq!(taken, [(1, 1), (2, 1), (3, 1), (4, 1)]);
}

/// The poll and the disconnect both arrive while the broker is paused. So the batch is ready, and
/// nobody is there to receive it.
#[test]
fn a_poller_that_disconnects_as_its_batch_is_ready_uses_no_attempt() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"maxAttempts": 1}));
    for number in 1..=4 {
        broker.fill(TOPIC, [number]);
        let mut poller = broker.raw();
        poller.request("GET", "/events/poll?clientId=nobody&timeoutMs=0", "").reply().expect(200);
        crate::process::pause(&mut broker);
        poller.request("GET", "/events/poll?clientId=a", "");
        drop(poller);
        broker.process.signal(Signal::CONT);
        assert_eq!(attempts_of(&broker.consume("a", 1)), [(number, 1)]);
    }
}

#[test]
fn the_ack_clock_starts_when_an_event_is_handed_over() {
    let broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"ackTimeoutMs": 50, "maxAttempts": 1}));
    broker.fill(TOPIC, [1]);
    thread::sleep(SHORT_WAIT);
    assert_eq!(attempts_of(&broker.take("a", 1)), [(1, 1)]);
}

#[test]
fn a_retry_prefers_another_member() {
    let broker = plain().start();
    for client in ["a", "b"] {
        broker.join(client, json!({}));
    }
    // After two, the rotation is back at the first member.
    broker.fill(TOPIC, 1..=2);
    broker.nack(&broker.take("a", 1)[0], json!({}));
    let mut taken = attempts_of(&broker.consume("b", 2));
    taken.sort_unstable();
    assert_eq!(taken, [(1, 2), (2, 1)]);
}

#[test]
fn an_ack_counts_once_and_also_after_its_timeout_or_a_restart() {
    let mut broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"ackTimeoutMs": 50, "maxAttempts": 0}));
    broker.fill(TOPIC, 1..=2);
    let taken = broker.take("a", 2);
    thread::sleep(SHORT_WAIT);
    assert_eq!((broker.ack(&taken[..1]), broker.ack(&taken[..1])), (1, 0));
    for route in ["/events/ack", "/events/nack"] {
        let again = json!({"deliveryId": taken[0]["deliveryId"]});
        broker.post(route, again).refused(404, "unknown_delivery", "deliveryId");
    }
    broker.restart();
    assert_eq!(broker.ack(&taken), 1);
    broker.assert_drained("a");
}

#[test]
fn acks_and_attempts_reach_the_disk_without_a_later_write() {
    // No answer shows when they are stored, so the test is repeated if the kill came too early.
    eventually("a kill repeats only what was not acked", || {
        let mut broker = plain().start();
        broker.subscribe_broadcast("a", TOPIC, json!({}));
        broker.fill(TOPIC, 1..=3);
        broker.ack(&broker.take("a", 3)[..2]);
        thread::sleep(2 * SHORT_WAIT);
        broker.kill();
        broker.restart();
        attempts_of(&broker.take("a", 1)) == [(3, 2)]
    });
}

#[test]
fn an_old_delivery_id_acks_nothing_in_a_wiped_directory() {
    let mut broker = plain().start();
    let deliver = |broker: &Broker| {
        broker.subscribe_broadcast("a", TOPIC, json!({}));
        broker.fill(TOPIC, [1]);
        broker.take("a", 1)
    };
    let old = deliver(&broker);
    broker.stop();
    fs::remove_dir_all(broker.launcher.data_dir()).unwrap();
    broker.restart();
    let new = deliver(&broker);
    assert_eq!((broker.ack(&old), broker.ack(&new)), (0, 1));
}

#[test]
fn lowering_the_attempt_limit_dead_letters_what_is_past_it() {
    let tried_thrice = || {
        let broker = plain().start();
        broker.subscribe_broadcast("a", TOPIC, json!({}));
        broker.fill(TOPIC, [1]);
        (0..3).for_each(|_| broker.nack(&broker.take("a", 1)[0], json!({})));
        broker
    };
    let by_option = tried_thrice();
    by_option.subscribe_broadcast("a", TOPIC, json!({"maxAttempts": 2}));
    let mut by_setting = tried_thrice();
    by_setting.stop();
    let by_setting = by_setting.launcher.set("millrace.delivery.attempts.max=2").start();
    for broker in [by_option, by_setting] {
        assert_eq!(broker.dead_letters(TOPIC, 1)[0]["emdlqattempts"], 3);
        broker.assert_drained("a");
    }
}

#[test]
fn zero_attempts_is_unlimited() {
    let broker = plain().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"maxAttempts": 0}));
    broker.fill(TOPIC, [1]);
    (0..20).for_each(|_| broker.nack(&broker.take("a", 1)[0], json!({})));
    assert_eq!(attempts_of(&broker.take("a", 1)), [(1, 21)]);
}

#[test]
fn tiny_polls_over_tiny_segments_leave_no_holes_while_publishing_goes_on() {
    const EVENTS: u64 = 400;
    let broker = tiny_segments().start();
    broker.subscribe_broadcast("a", TOPIC, json!({"maxInFlight": 3}));
    let publisher = broker.traffic.clone();
    let mut seen = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            let bytes = [0, 9000, 40, 700, 3900].into_iter().cycle();
            (1..=EVENTS)
                .zip(bytes)
                .for_each(|(number, bytes)| _ = publisher.publish(TOPIC, &sized(number, bytes)));
        });
        for max in [1, 3, 2, 2].into_iter().cycle().take(EVENTS as usize / 2) {
            let taken = broker.take("a", max);
            broker.ack(&taken);
            seen.extend(numbers(&taken));
        }
    });
    assert_eq!(seen, all(1..=EVENTS));
}
