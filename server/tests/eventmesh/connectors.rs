//! Connectors, with mock workers that only record which connectors they run.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::helpers::*;

struct Worker {
    id: &'static str,
    receiver: Receiver,
    running: Arc<Mutex<BTreeSet<String>>>,
}

impl Worker {
    /// Starts a worker that fails its first `failures` start requests.
    fn new(id: &'static str, failures: usize) -> Self {
        let (running, starts) = (Arc::<Mutex<BTreeSet<String>>>::default(), AtomicUsize::new(0));
        let shared = Arc::clone(&running);
        let receiver = Receiver::new(move |request| {
            let mut running = shared.lock().unwrap();
            match &*request.target {
                "/control/start" if starts.fetch_add(1, Ordering::Relaxed) < failures => {
                    return ("500".into(), String::new());
                }
                "/control/start" => _ = running.insert(text(&request.json()["id"]).into()),
                "/control/stop" => _ = running.remove(text(&request.json()["id"])),
                _ => {}
            }
            (
                "200".into(),
                Value::from_iter(running.iter().map(|id| json!({"id": id, "running": true})))
                    .to_string(),
            )
        });
        Self { id, receiver, running }
    }

    fn call(&self, client: &Client, route: &str) -> Reply {
        let body = json!({"id": self.id, "address": self.receiver.address});
        client.post(&format!("/admin/connector-workers/{route}"), body)
    }

    /// Sends heartbeats until the worker runs exactly these connectors.
    fn await_running(&self, broker: &Broker, wanted: &[&str]) {
        eventually(&format!("{} runs {wanted:?}", self.id), || {
            self.call(&broker.admin, "heartbeat").expect(200);
            self.running.lock().unwrap().iter().eq(wanted)
        });
    }
}

fn define(broker: &Broker, definition: Value) {
    assert_eq!(
        broker.admin.post("/admin/connectors", definition).json(),
        json!({"status": "created"})
    );
}

fn delete(broker: &Broker, id: &str) -> Value {
    broker.admin.call("DELETE", &format!("/admin/connectors?id={id}"), &[], b"").expect(200).json()
}

#[test]
fn a_connector_is_started_restarted_when_it_changes_and_stopped() {
    let (broker, workers) =
        (plain().set(LOOPBACK).start(), ["w1", "w2"].map(|id| Worker::new(id, 0)));
    workers.iter().for_each(|worker| _ = worker.call(&broker.admin, "register").expect(200));
    assert_eq!(
        ids(broker.admin.get("/admin/connector-workers").json().as_array().unwrap()),
        ["w1", "w2"]
    );
    let sent = json!({"id": "c1", "className": "a.B", "mode": null, "topic": "t", "clientId": null, "sinkClass": null});
    let next =
        || Some(workers[0].receiver.next()).map(|it| (it.target.clone(), it.json())).unwrap();
    for (round, config) in [json!({"k": "1"}), json!({"k": "2"})].into_iter().enumerate() {
        let definition = with(sent.clone(), json!({"config": config}));
        define(&broker, definition.clone());
        if round > 0 {
            assert_eq!(next(), ("/control/stop".into(), json!({"id": "c1"})));
        }
        assert_eq!(next(), ("/control/start".into(), definition));
    }
    assert_eq!(
        broker.admin.get("/admin/connectors").json(),
        json!([with(sent, json!({"owner": "w1"}))])
    );
    assert_eq!(
        [delete(&broker, "c1"), delete(&broker, "c1")],
        [json!({"status": "deleted"}), json!({"error": "not found"})]
    );
    assert_eq!(next().0, "/control/stop");
    assert!(workers[1].receiver.try_next().is_none());
}

#[test]
fn connectors_are_spread_over_the_workers_that_live() {
    let broker = plain().set(LOOPBACK).set("millrace.connector.worker.liveness=2s").start();
    let [first, second] = ["w1", "w2"].map(|id| Worker::new(id, 1));
    let all = ["c1", "c2", "c3", "c4"];
    all.iter().for_each(|id| define(&broker, json!({"id": id})));
    first.await_running(&broker, &all);
    // A worker that restarts between two heartbeats is sent its connectors again.
    first.running.lock().unwrap().clear();
    first.await_running(&broker, &all);
    eventually("both have their share", || {
        [&first, &second].iter().for_each(|it| _ = it.call(&broker.admin, "heartbeat").expect(200));
        [&first, &second].map(|it| it.running.lock().unwrap().len()) == [2, 2]
    });
    second.await_running(&broker, &all);
    // A worker that was presumed dead stops the connectors that have moved elsewhere.
    eventually("none runs twice", || {
        [&first, &second].iter().for_each(|it| _ = it.call(&broker.admin, "heartbeat").expect(200));
        let (first, second) = (first.running.lock().unwrap(), second.running.lock().unwrap());
        first.len() == 2 && first.is_disjoint(&second)
    });
    second.call(&broker.admin, "leave").expect(200);
    first.await_running(&broker, &all);
}

#[test]
fn definitions_offsets_and_a_sinks_subscription_survive_a_kill() {
    let mut broker = plain().set(LOOPBACK).start();
    let offset = |broker: &Broker| broker.admin.get("/connector/offset?connectorId=sink").json();
    assert_eq!(offset(&broker), json!({"connectorId": "sink", "offset": ""}));
    define(
        &broker,
        json!({"id": "sink", "mode": "SINK", "topic": TOPIC, "config": {"key": "secret"}}),
    );
    broker
        .admin
        .post("/connector/offset", json!({"connectorId": "sink", "offset": "42"}))
        .expect(200);
    broker.kill();
    broker.restart();
    assert_eq!(offset(&broker)["offset"], "42");
    let worker = Worker::new("w1", 0);
    worker.await_running(&broker, &["sink"]);
    assert_eq!(worker.receiver.next().json()["config"], json!({"key": "secret"}));
    broker.publish(TOPIC, &event(1));
    assert_eq!(numbers(&broker.take("sink", 1)), [1]);
    delete(&broker, "sink");
    assert_eq!(broker.metric("millrace_subscriptions"), 0);
}

#[test]
fn a_worker_needs_a_listed_address_and_the_traffic_port_a_setting() {
    let (worker, broker) = (Worker::new("w1", 0), plain().start());
    worker.call(&broker.admin, "register").refused(403, "address_not_allowed", "webhook.allow");
    worker.call(&broker, "heartbeat").refused(404, "not_found", "traffic.routes");
    for (body, naming) in [
        (json!({}), "id"),
        (json!({"id": "c", "colour": 1}), "colour"),
        (json!({"id": "c", "mode": "x"}), "mode"),
    ] {
        broker.admin.post("/admin/connectors", body).refused(400, "invalid_parameter", naming);
    }
    let broker = plain().set(LOOPBACK).set("millrace.connector.traffic.routes=true").start();
    worker.call(&broker, "heartbeat").expect(200);
    broker.get("/connector/offset?connectorId=c").expect(200);
}

#[test]
fn a_worker_that_was_silent_is_sent_what_changed_meanwhile() {
    let broker = plain().set(LOOPBACK).set("millrace.connector.worker.liveness=1s").start();
    let worker = Worker::new("w1", 0);
    ["changed", "deleted"].iter().for_each(|id| define(&broker, json!({"id": id})));
    worker.await_running(&broker, &["changed", "deleted"]);
    eventually("it is taken for dead", || {
        broker.admin.get("/admin/connectors").json()[0]["owner"].is_null()
    });
    // Any change triggers a round of scheduling.
    define(&broker, json!({"id": "deleted"}));
    while worker.receiver.try_next().is_some() {}
    delete(&broker, "deleted");
    define(&broker, json!({"id": "changed", "topic": "new"}));
    worker.await_running(&broker, &["changed"]);
    let first = worker.receiver.next();
    assert_eq!((&*first.target, first.json()), ("/control/stop", json!({"id": "changed"})));
}

#[test]
fn a_subscription_goes_only_with_the_last_sink_that_it_was_made_for() {
    let broker = plain().start();
    broker.subscribe_broadcast("own", TOPIC, json!({"filter": "id = '2'"}));
    for (id, client) in [("a", "own"), ("b", "shared"), ("c", "shared")] {
        define(&broker, json!({"id": id, "mode": "sink", "topic": TOPIC, "clientId": client}));
    }
    ["a", "b"].iter().for_each(|id| _ = delete(&broker, id));
    broker.fill(TOPIC, 1..=2);
    assert_eq!(
        (numbers(&broker.take("own", 1)), numbers(&broker.take("shared", 2))),
        (vec![2], vec![1, 2])
    );
}
