//! Tests that need no server, because the backend is a socket that never answers.

use std::fs;
use std::net::TcpListener;

use crate::servers::*;

const BACKENDS: [Backend; 3] = [Backend::Kafka, Backend::Pull, Backend::Pop];

fn silent(backend: Backend) -> (Launcher, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let launcher = backend.at(&listener.local_addr().unwrap().to_string());
    (launcher.set(format!("eventmesh.storage.type={}", backend.name())), listener)
}

fn for_each_backend(test: impl Fn(Backend) + Sync) {
    std::thread::scope(|scope| BACKENDS.iter().for_each(|it| _ = scope.spawn(|| test(*it))));
}

#[test]
fn the_broker_is_ready_and_healthy_but_accepts_nothing_and_stops_cleanly() {
    for_each_backend(|backend| {
        let (launcher, _listener) = silent(backend);
        let mut broker = launcher.start();
        let refused = broker.try_publish(TOPIC, &event(1));
        refused.refused(503, "backend_unavailable", "");
        assert_eq!(refused.header("retry-after"), Some("1"));
        eventually("health names the fault", || backend_health(&broker)["error"].is_string());
        assert_eq!(backend_health(&broker)["status"], "DOWN");
        assert_eq!(broker.metric("millrace_backend_up"), 0);
        broker.stop();
    });
}

#[test]
fn a_publish_that_is_under_way_at_a_stop_gets_a_503() {
    for_each_backend(|backend| {
        let (launcher, _listener) = silent(backend);
        let mut broker = launcher.start();
        let mut raw = broker.raw();
        raw.request("POST", "/events/publish?topic=orders", event(1));
        broker.await_metric("millrace_topics", 1);
        broker.process.signal(Signal::TERM);
        raw.reply().expect(503);
        assert_eq!(broker.process.wait().code, Some(0));
    });
}

#[test]
fn parametrized_retry_gives_up_with_exit_1() {
    for_each_backend(|backend| {
        let (launcher, _listener) = silent(backend);
        let launcher =
            launcher.set("reconnection_strategy=parametrized_retry").set("retry_count=1");
        let exit = launcher.spawn().wait();
        assert_eq!(exit.code, Some(1));
        assert_contains(&exit.log, &["millrace.adapter.retry.count"]);
    });
}

#[test]
fn a_used_directory_refuses_another_storage_type_or_namespace() {
    let (launcher, _listener) = silent(Backend::Kafka);
    launcher.start().subscribe_broadcast("c", TOPIC, json!({}));
    for other in ["eventmesh.storage.type=wal", "millrace.namespace=other"] {
        assert_contains(&launcher.clone().set(other).fail().log, &["kafka"]);
    }
    let mut own = plain().start();
    own.publish(TOPIC, &event(1));
    own.stop();
    assert_contains(&own.launcher.set("eventmesh.storage.type=kafka").fail().log, &["kafka"]);
}

#[test]
fn a_full_forwarding_backlog_refuses_publishes_by_name() {
    let (launcher, _listener) = silent(Backend::Kafka);
    let launcher = launcher.set("eventmesh.storage.type=wal").set("millrace.forward.to=kafka");
    let broker =
        launcher.set("millrace.forward.topics=fx").set("millrace.wal.retention.size=1MiB").start();
    let mut replies = (0..1000).map(|number| broker.try_publish("fx", &sized(number, 8 << 10)));
    replies.find(|it| it.status != 202).unwrap().refused(429, "backlog_full", "forwarding");
    broker.publish("other", &event(1));
}

#[test]
fn every_thread_of_the_adapter_and_its_library_is_on_the_adapters_core() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return eprintln!("SKIPPED: this test needs two cores");
    }
    for (backend, library) in [(Backend::Kafka, "rdk:"), (Backend::Pull, "rocketmq")] {
        let (launcher, _listener) = silent(backend);
        let broker = launcher.set("millrace.cores=0").set("millrace.adapter.cores=1").start();
        broker.subscribe_broadcast("c", TOPIC, json!({}));
        let mut checked = Vec::new();
        for task in fs::read_dir(format!("/proc/{}/task", broker.process.pid())).unwrap() {
            let Ok(status) = fs::read_to_string(task.unwrap().path().join("status")) else {
                continue;
            };
            let field = |name| status.lines().find_map(|it| it.strip_prefix(name)).unwrap().trim();
            let (name, cores) = (field("Name:"), field("Cpus_allowed_list:"));
            if ["adapter", "kafka", library].iter().any(|start| name.starts_with(start)) {
                assert_eq!(cores, "1", "{name}");
                checked.push(name.to_owned());
            } else if name.starts_with("shard") {
                assert_eq!(cores, "0", "{name}");
            }
        }
        assert_contains(&checked.join(" "), &["adapter", library]);
    }
}
