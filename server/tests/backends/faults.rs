//! The backend or the broker goes away.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use crate::servers::*;

on_every_backend! {
    killing_the_broker_under_load_loses_nothing,
    killing_the_backend_under_load_loses_nothing_and_forwarding_catches_up,
    a_hung_backend_gets_no_202_and_holds_up_no_feed,
    a_backend_that_comes_back_empty_is_used_again,
    no_feed_goes_live_and_no_snapshot_is_served_while_the_backend_is_down,
    a_snapshot_is_complete_after_a_restart_but_not_on_a_broker_that_came_too_late,
}

/// Publishers that each have a subject, and record which events got a 202.
#[derive(Default)]
pub(crate) struct Load {
    next: AtomicU64,
    accepted: Mutex<Vec<u64>>,
}

impl Load {
    /// Publishes on four connections for as long as `meanwhile` takes.
    pub(crate) fn run(&self, broker: &Client, meanwhile: impl FnOnce()) {
        /// Stops the publishers even if the test fails.
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let is_over = &AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop = Stop(is_over);
            for subject in ["a", "b", "c", "d"] {
                scope.spawn(move || {
                    while !is_over.load(Ordering::Relaxed) {
                        self.publish(broker, subject);
                    }
                });
            }
            meanwhile();
        });
    }

    fn publish(&self, broker: &Client, subject: &str) {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        let body = tick(number, subject).to_string();
        match broker.try_call("POST", "/events/publish?topic=orders", &[], body.as_bytes()) {
            Ok(reply) if reply.status == 202 => self.accepted.lock().unwrap().push(number),
            Ok(reply) => {
                reply.refused(503, "backend_unavailable", "");
                thread::sleep(SHORT_WAIT);
            }
            Err(_) => thread::sleep(SHORT_WAIT),
        }
    }

    pub(crate) fn await_more(&self) {
        let goal = self.accepted.lock().unwrap().len() + 200;
        eventually("publishes are accepted", || self.accepted.lock().unwrap().len() >= goal);
    }

    pub(crate) fn accepted(self) -> Vec<u64> {
        self.accepted.into_inner().unwrap()
    }
}

fn killing_the_broker_under_load_loses_nothing(backend: Backend) {
    let deployment = backend.shared();
    let (mut broker, load) = (deployment.store().start(), Load::default());
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    for _ in 0..3 {
        load.run(&broker.traffic.clone(), || {
            load.await_more();
            broker.kill();
        });
        broker.restart();
    }
    let deliveries = collect(&broker, "c", &load.accepted());
    // POP redelivers what a dead consumer held, and does so after later events.
    if backend != Backend::Pop {
        assert_in_order(&deliveries);
        assert!(
            sorted(&deliveries).windows(2).all(|pair| pair[0] != pair[1]),
            "an event came twice"
        );
    }
}

fn killing_the_backend_under_load_loses_nothing_and_forwarding_catches_up(backend: Backend) {
    let Some(deployment) = backend.exclusive() else { return };
    let (broker, load) = (deployment.store().start(), Load::default());
    let mut forwarder = deployment.forward("copied").start();
    let ticks = |first: u64| (first..first + 500).map(|it| tick(it, &format!("s{}", it % 7)));
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    load.run(&broker, || {
        load.await_more();
        forwarder.publish_batch("copied", ticks(0));
        deployment.server("kill");
        await_backend(&broker, "DOWN");
        forwarder.publish_batch("copied", ticks(500));
        forwarder.kill();
        forwarder.restart();
        eventually("the lag shows", || backend_health(&forwarder)["lag"].as_u64() >= Some(500));
        deployment.server("restart");
        load.await_more();
    });
    collect(&broker, "c", &load.accepted());

    forwarder.await_metric("millrace_forward_lag", 0);
    let observer = deployment.observer();
    observer.subscribe_broadcast("c", "copied", json!({"start": "earliest"}));
    assert_in_order(&collect(&observer, "c", &all(0..1000)));
}

fn a_hung_backend_gets_no_202_and_holds_up_no_feed(backend: Backend) {
    let Some(deployment) = backend.exclusive() else { return };
    let (broker, forwarder) = (deployment.store().start(), deployment.forward("fx").start());
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    broker.publish(TOPIC, &event(1));
    let mut feed = forwarder.socket("/feed?topic=fx");

    deployment.server("pause");
    forwarder.publish("fx", &event(1));
    let (seen, refused) = (feed.json(), broker.try_publish(TOPIC, &event(2)));
    deployment.server("resume");
    assert_eq!(seen, event(1));
    refused.refused(503, "backend_unavailable", "");

    eventually("it recovers", || broker.try_publish(TOPIC, &event(3)).status == 202);
    collect(&broker, "c", &[1, 3]);
    forwarder.await_metric("millrace_forward_lag", 0);
}

fn a_backend_that_comes_back_empty_is_used_again(backend: Backend) {
    let Some(deployment) = backend.exclusive() else { return };
    let broker = deployment.store().start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    broker.fill(TOPIC, 1..=20);
    broker.consume("c", 20);

    deployment.server("wipe");
    eventually("it recovers", || broker.try_publish(TOPIC, &event(21)).status == 202);
    collect(&broker, "c", &[21]);
}

fn no_feed_goes_live_and_no_snapshot_is_served_while_the_backend_is_down(backend: Backend) {
    let Some(deployment) = backend.exclusive() else { return };
    let broker = deployment.store().start();
    broker.publish("fx", &tick(1, "EUR"));
    let open = |fields: Value| {
        let mut socket = broker.socket("/ws");
        socket.send(with(json!({"op": "feed", "id": 1, "snapshot": true}), fields));
        socket
    };
    let mut early = [open(json!({"topic": "fx"})), open(json!({"topic": "f*"}))];
    early.iter_mut().for_each(|feed| assert_eq!(ops_until(feed, "live"), ["event"]));

    deployment.server("pause");
    early.iter_mut().for_each(|feed| assert_eq!(ops_until(feed, "stale"), [""; 0]));
    let refused =
        ["fx", "other", "o*"].map(|topic| broker.get(&format!("/snapshot?topic={topic}")));
    let mut late = open(json!({"topic": "fx"}));
    let before = ops_until(&mut late, "stale");
    deployment.server("resume");
    refused.iter().for_each(|reply| reply.refused(503, "backend_unavailable", "current"));
    assert_eq!(before, [""; 0]);

    assert_eq!(ops_until(&mut late, "live"), ["event"]);
    early.iter_mut().for_each(|feed| assert_eq!(ops_until(feed, "live"), [""; 0]));
    await_snapshot(&broker, "fx", &[1]);
}

fn a_snapshot_is_complete_after_a_restart_but_not_on_a_broker_that_came_too_late(backend: Backend) {
    let deployment = backend.shared();
    let mut first = deployment.store().start();
    first.publish("fx", &tick(1, "EUR"));
    await_snapshot(&first, "fx", &[1]);
    // A new mirror looks back at least 5 s.
    thread::sleep(std::time::Duration::from_secs(6));
    first.restart();
    await_snapshot(&first, "fx", &[1]);
    first.stop();

    let late = deployment.store().set("millrace.backend.lookback=0").start();
    eventually("it has caught up", || late.get("/snapshot?topic=fx&partial=true").status == 200);
    late.get("/snapshot?topic=fx").refused(409, "snapshot_incomplete", "partial=true");
}
