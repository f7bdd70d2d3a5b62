//! Kafka's brokers come and go, and its topics are changed under a mirror.

use std::io::Write;
use std::process::Stdio;

use crate::faults::Load;
use crate::kafka_tools::Topic;
use crate::servers::*;

fn start_subscribed(deployment: &Deployment) -> Broker {
    let broker = deployment.store().start();
    broker.subscribe_broadcast("c", TOPIC, json!({"start": "earliest"}));
    broker
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_topic_that_is_created_again_is_read_from_its_start() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, TOPIC, "--partitions 1");
    topic.fill(1..=20);
    let mut broker = start_subscribed(&deployment);
    broker.consume("c", 20);
    for (numbers, is_running) in [(101..=130, false), (201..=240, true)] {
        if !is_running {
            broker.stop();
        }
        topic.change("--delete");
        topic.change("--create --partitions 1");
        topic.fill(numbers.clone());
        if !is_running {
            broker.restart();
        }
        assert_eq!(sorted(&collect(&broker, "c", &all(numbers.clone()))), all(numbers.clone()));
        await_snapshot(&broker, TOPIC, &all(numbers));
    }
    topic.change("--delete");
    await_snapshot(&broker, TOPIC, &[]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_partition_that_lost_its_tail_is_read_on_from_the_cut() {
    let Some(deployment) = Backend::Kafka.exclusive() else { return };
    let topic =
        Topic::create(&deployment, TOPIC, "--replica-assignment 1 --config min.insync.replicas=1");
    topic.fill(1..=10);
    let (segment, mut broker) = (topic.segment(), start_subscribed(&deployment));
    let cut_at = segment.metadata().unwrap().len();
    topic.fill(11..=20);
    broker.consume("c", 20);
    // In the first round the partition grows beyond its old end while the broker is stopped. In the
    // second it stays shorter than that while the mirror runs.
    for (numbers, is_running) in [(101..=130, false), (201..=205, true)] {
        if !is_running {
            broker.stop();
        }
        control_server("kill", "kafka kafka1");
        segment.set_len(cut_at).unwrap();
        control_server("restart", "kafka kafka1");
        topic.fill(numbers.clone());
        if !is_running {
            broker.restart();
        }
        assert_eq!(sorted(&collect(&broker, "c", &all(numbers.clone()))), all(numbers.clone()));
        await_snapshot(&broker, TOPIC, &Vec::from_iter((1..=10).chain(numbers)));
    }
}

#[test]
#[ignore = "needs a Kafka server"]
fn every_202_arrives_in_order_through_a_killed_leader_a_roll_and_more_partitions() {
    let Some(deployment) = Backend::Kafka.exclusive() else { return };
    let topic = Topic::create(&deployment, TOPIC, "--partitions 3");
    let (broker, load) = (start_subscribed(&deployment), Load::default());
    load.run(&broker, || {
        let roll = (1..=3).map(|id| ("shutdown", format!("kafka{id}")));
        for (action, process) in [("kill", topic.leader())].into_iter().chain(roll) {
            load.await_more();
            control_server(action, &format!("kafka {process}"));
            load.await_more();
            control_server("restart", &format!("kafka {process}"));
        }
        topic.change("--alter --partitions 8");
        let uses_new_one = |subject| {
            broker.publish(TOPIC, &tick(u64::MAX, subject))["partition"].as_u64() > Some(2)
        };
        eventually("the new partitions are used", || {
            ["w", "x", "y", "z"].into_iter().any(uses_new_one)
        });
        load.await_more();
    });
    let accepted = load.accepted();
    let mut deliveries = collect(&broker, "c", &accepted);
    // A publish that got 503 may be stored later than the next one.
    let accepted = std::collections::HashSet::<u64>::from_iter(accepted);
    deliveries.retain(|it| accepted.contains(&numbers(std::slice::from_ref(it))[0]));
    assert_in_order(&deliveries);
    assert_eq!(deliveries.len(), accepted.len(), "an event came twice");
    assert_eq!(broker.metric("millrace_backend_records_gone_total"), 0);
}

#[test]
#[ignore = "needs a Kafka server"]
fn records_of_an_aborted_transaction_never_arrive() {
    let deployment = Backend::Kafka.shared();
    let topic = Topic::create(&deployment, TOPIC, "--partitions 1");
    let broker = start_subscribed(&deployment);
    let transactional = format!("-Xtransactional.id={}", deployment.namespace);
    let mut kcat = command("kcat");
    kcat.args(&topic.kcat.arguments).args(["-P", &transactional]).stdin(Stdio::piped());
    let mut open = kcat.spawn().unwrap();
    // kcat reads its input in blocks, and this is enough for it to send some.
    let lines = String::from_iter((100..200).map(|number| format!("{}\n", sized(number, 1000))));
    open.stdin.as_mut().unwrap().write_all(lines.as_bytes()).unwrap();
    let uncommitted = ["-C", "-e", "-q", "-Xisolation.level=read_uncommitted"];
    eventually("Kafka has records", || !topic.kcat.run(&uncommitted, b"").is_empty());
    open.kill().unwrap();
    open.wait().unwrap();

    // A new producer with that id aborts what the last one left open.
    topic.kcat.produce(&[&transactional], format!("a|{}\n", tick(1, "a")).as_bytes());
    assert_eq!(numbers(&collect(&broker, "c", &[1])), [1]);
    await_snapshot(&broker, TOPIC, &[1]);
    broker.await_metric("millrace_backend_lag", 0);
}
