//! Apache's RocketMQ as an operator runs it, with Apache's Java client as the other party.
//! A test with `pop` or `lite` in its name needs release 5.

use std::fs::{self, File};
use std::path::Path;

use crate::servers::*;

/// Runs `scripts/servers/RocketMqPeer.java` on a topic, and returns the two fields of each line.
fn java(deployment: &Deployment, topic: &str, arguments: &[&str]) -> Vec<(String, String)> {
    let logs = format!("-Duser.home={}/rocketmq/tmp", variable("STATE"));
    let topic = format!("{}%{topic}", deployment.namespace);
    let output = command("java")
        .args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", &logs])
        .args(["-cp", &variable("ROCKETMQ_CLASSPATH"), "RocketMqPeer"])
        .args([&variable("ROCKETMQ"), &topic])
        .args(arguments)
        .env("LC_ALL", "C.UTF-8")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    let fields = printed.lines().filter_map(|line| line.split_once('\t'));
    fields.map(|(label, body)| (label.to_owned(), body.to_owned())).collect()
}

fn lite_target(route: &str, lite: &str) -> String {
    format!("/events/lite/{route}?topic=chat&lite={}", encode(lite))
}

fn await_lite(broker: &Broker, lite: &str) -> Value {
    wait_for("an entry", || {
        broker.get(&lite_target("poll", lite)).expect(200).json().get(0).cloned()
    })
}

fn javas_messages_arrive(backend: Backend) {
    let deployment = backend.shared();
    let broker = deployment.store().start();
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    broker.publish(TOPIC, &event(0));
    broker.consume("c", 1);

    // The client compresses a body of this size.
    let large = json!({"n": 2, "text": "x".repeat(20_000)});
    let messages = [
        "send",
        "rollback\t{\"n\":0}",
        "plain\t{\"n\":1}\tKEYS=EUR\tTAGS=spot\tdesk=fx",
        &format!("plain\t{large}"),
        "batch\t{\"n\":3} {\"n\":4}",
        "commit\t{\"n\":5}",
        &format!("plain\t{}", with(event(6), json!({"data": {"n": 6}}))),
    ];
    java(&deployment, TOPIC, &messages);

    let mut events = Vec::from_iter(broker.consume("c", 6).iter().map(|it| it["event"].clone()));
    events.sort_by_key(|event| event["data"]["n"].as_u64());
    assert_eq!(Vec::from_iter(events.iter().map(|it| &it["data"]["n"])), [1, 2, 3, 4, 5, 6]);
    assert_eq!([&events[0]["subject"], &events[0]["headertags"]], ["EUR", "spot"]);
    assert_eq!(events[0]["headerdesk"], "fx");
    assert_eq!(events[1]["data"], large);
    assert_eq!(events[5], with(event(6), json!({"data": {"n": 6}})));
}

#[test]
#[ignore = "needs a RocketMQ server"]
fn javas_messages_arrive_by_pull() {
    javas_messages_arrive(Backend::Pull);
}

#[test]
#[ignore = "needs a RocketMQ server"]
fn javas_messages_arrive_by_pop() {
    javas_messages_arrive(Backend::Pop);
}

#[test]
#[ignore = "needs a RocketMQ server"]
fn java_reads_each_event_with_its_key() {
    let deployment = Backend::Pull.shared();
    let broker = deployment.store().start();
    let ticks = Vec::from_iter((0..40).map(|it| tick(it, &format!("s{}", it % 13))));
    broker.publish_batch(TOPIC, ticks[1..].to_vec());
    broker.publish(TOPIC, &ticks[0]);

    let mut read = Vec::new();
    for (key, body) in java(&deployment, TOPIC, &["read", "40"]) {
        read.push(body.parse::<Value>().unwrap());
        assert_eq!(read.last().unwrap()["subject"], key);
    }
    read.sort_by_key(|event| text(&event["id"]).parse::<u64>().unwrap());
    assert_eq!(read, ticks);
}

#[test]
#[ignore = "needs a RocketMQ server"]
fn lite_topics_are_rocketmqs_own_in_both_directions() {
    let deployment = Backend::Pop.shared();
    let broker = deployment.store().start();
    let names = Vec::from_iter((0..20).map(|it| format!("room-{it}")).chain(["é𝄞".into()]));
    for (number, name) in names.iter().enumerate() {
        broker.post(&lite_target("publish", name), event(number)).expect(202);
    }
    await_lite(&broker, "é𝄞");

    let arguments = Vec::from_iter(["read-lite"].into_iter().chain(names.iter().map(|it| &**it)));
    let read = java(&deployment, "chat", &arguments);
    assert_eq!(read.len(), names.len(), "{read:?}");
    for (name, body) in read {
        let number = names.iter().position(|it| *it == name).unwrap();
        assert_eq!(body.parse::<Value>().unwrap(), event(number));
    }

    java(&deployment, "chat", &["send", &format!("plain\t{}\t__LITE_TOPIC=theirs", event(99))]);
    assert_eq!(await_lite(&broker, "theirs"), event(99));
}

#[test]
#[ignore = "needs a RocketMQ server"]
fn a_lite_entry_keeps_its_owner() {
    let deployment = Backend::Pop.shared();
    let launcher = deployment.store().set("millrace.access.file=access.toml");
    let users =
        ["al", "bo"].map(|name| format!("[[user]]\nname = '{name}'\ntoken = '{name}-token'\n"));
    let rule =
        "[[rule]]\nuser = '*'\ntopic = '>'\nactions = ['publish', 'subscribe']\neffect = 'allow'";
    fs::write(launcher.home().join("access.toml"), users.concat() + rule).unwrap();
    let broker = launcher.start();
    let [al, bo] = ["al-token", "bo-token"].map(|token| broker.with_token(token));
    for route in ["/agent/register", "/agent/ready"] {
        al.post(route, json!({"agentId": "a"})).expect(200);
    }
    let opened = al.post("/session/open", json!({"clientId": "c"})).expect(200).json();
    let session = encode(text(&opened["sessionId"]));
    al.post(&format!("/session/publish/{session}"), json!({"chunk": "secret", "done": true}))
        .expect(201);
    al.post(&format!("/session/close/{session}"), "").expect(200);

    let target = format!("/session/subscribe/{session}");
    assert_eq!(bo.sse(&target).event().json()["error"], "sessionId belongs to another user");
    assert_eq!(al.sse(&target).event().json()["chunk"], "secret");
}

#[test]
#[ignore = "needs a RocketMQ server"]
fn a_lite_entry_keeps_the_topic_of_a_tasks_reply() {
    let deployment = Backend::Pop.shared();
    let broker =
        deployment.store().set("eventmesh.a2a.enabled=true").set("eventmesh.a2a.port=0").start();
    let gateway = broker.gateway.as_ref().unwrap();
    broker.subscribe("echo", "a2a/v1/agent/request/echo", "LOAD_BALANCE");
    let task = gateway.post("/a2a/tasks", json!({"targetAgent": "echo", "message": "ping"}));
    let id = text(&task.expect(202).json()["taskId"]).to_owned();
    let reply = with(event(1), json!({"data": "pong"}));
    broker.publish(&format!("a2a/v1/gateway/response/gateway-1/{id}"), &reply);
    assert_eq!(gateway.get(&format!("/a2a/tasks/{id}/wait")).expect(200).json()["output"], "pong");
}

/// The variables that name the servers with ACL 1.0 and 2.0. Their cluster is not `DefaultCluster`.
const ACL_SERVERS: [&str; 2] = ["ROCKETMQ_ACL1", "ROCKETMQ_ACL"];

fn signed(backend: Backend, server: &str, access: &str, secret: &str) -> Launcher {
    (backend.at(&variable(server)).set(format!("eventmesh.storage.type={}", backend.name())))
        .set(format!("millrace.rocketmq.access.key={access}"))
        .set(format!("millrace.rocketmq.secret.key={secret}"))
}

/// A broker in a new namespace, whose account may publish and subscribe but not create anything.
fn trader(backend: Backend, server: &str) -> Broker {
    let launcher = signed(backend, server, "trader-key", "trader-secret");
    launcher.set(format!("millrace.namespace=t{}", fastrand::u32(..))).start()
}

fn a_non_admin_account_works(backend: Backend) {
    for server in ACL_SERVERS {
        let mut broker = trader(backend, server);
        await_backend(&broker, "UP");
        broker.publish_batch(TOPIC, (0..40).map(|it| tick(it, &format!("s{it}"))));
        broker.subscribe_broadcast("c", TOPIC, json!({"start": "earliest"}));
        assert_eq!(sorted(&broker.consume("c", 40)), all(0..40), "{server}");
        await_snapshot(&broker, TOPIC, &all(0..40));
        broker.restart();
        broker.publish(TOPIC, &event(40));
        collect(&broker, "c", &[40]);
    }
}

#[test]
#[ignore = "needs RocketMQ servers with ACL"]
fn a_non_admin_account_creates_topics_and_pulls() {
    a_non_admin_account_works(Backend::Pull);
}

#[test]
#[ignore = "needs RocketMQ servers with ACL"]
fn a_non_admin_account_pops() {
    a_non_admin_account_works(Backend::Pop);
}

/// The broker with ACL 1.0 is older than Lite Topics, and the other has them switched off.
#[test]
#[ignore = "needs RocketMQ servers with ACL"]
fn lite_topics_work_on_any_release_5_and_for_any_account() {
    for server in ACL_SERVERS {
        let admin = signed(Backend::Pop, server, "admin-key", "admin-secret");
        let admin = admin.set(format!("millrace.namespace=t{}", fastrand::u32(..))).start();
        for broker in [admin, trader(Backend::Pop, server)] {
            broker.post(&lite_target("publish", "a"), event(1)).expect(202);
            assert_eq!(await_lite(&broker, "a"), event(1), "{server}");
        }
    }
}

#[test]
#[ignore = "needs RocketMQ servers with ACL"]
fn wrong_keys_and_a_closed_topic_are_denied() {
    for server in ACL_SERVERS {
        let broker = signed(Backend::Pull, server, "trader-key", "hunter2").start();
        await_backend(&broker, "DOWN");
        broker.try_publish(TOPIC, &event(1)).refused(503, "backend_denied", "secret key");

        let broker = signed(Backend::Pull, server, "trader-key", "trader-secret").start();
        broker.try_publish("closed", &event(1)).refused(503, "backend_denied", "right");
        await_backend(&broker, "UP");
    }
}

#[test]
#[ignore = "needs RocketMQ servers with ACL"]
fn a_cluster_that_is_named_must_be_there() {
    let named = |name: &str| {
        let launcher = signed(Backend::Pull, ACL_SERVERS[0], "admin-key", "admin-secret");
        launcher.set(format!("eventMesh.server.rocketmq.cluster={name}")).start()
    };
    named("desk").publish(TOPIC, &event(1));
    let broker = named("dusk");
    broker.try_publish("new", &event(1)).refused(503, "backend_unavailable", "its clusters: desk");
}

/// Zeroes the commit log from the message with this text on, as a power cut does before a flush.
fn cut_commit_log(marker: &str) {
    let data = Path::new(&variable("STATE")).join("rocketmq/data");
    let logs = ["broker-a", "broker-b"].map(|broker| data.join(broker).join("commitlog"));
    let found = command("grep").args(["-rabozF", marker]).args(logs).output().unwrap().stdout;
    let found = String::from_utf8(found).unwrap();
    let [_, at, path] = found.rsplitn(3, ':').collect::<Vec<_>>()[..] else { panic!("{found}") };
    let file = File::options().write(true).open(path).unwrap();
    let len = file.metadata().unwrap().len();
    file.set_len(at.parse().unwrap()).and_then(|()| file.set_len(len)).unwrap();
}

#[test]
#[ignore = "needs a RocketMQ server"]
fn after_a_lost_tail_nothing_is_skipped_and_nothing_comes_again() {
    let Some(deployment) = Backend::Pull.exclusive() else { return };
    let [running, mut stopped] = [(); 2].map(|()| deployment.store().start());
    [&running, &stopped]
        .iter()
        .for_each(|broker| broker.subscribe_broadcast("c", TOPIC, json!({})));
    let marker = format!("lost-{}", deployment.namespace);
    running.fill(TOPIC, 1..=10);
    running.publish(TOPIC, &with(event(11), json!({"data": marker})));
    running.fill(TOPIC, 12..=15);
    [&running, &stopped].iter().for_each(|broker| _ = broker.consume("c", 15));

    stopped.stop();
    deployment.server("kill");
    cut_commit_log(&marker);
    deployment.server("restart");
    // The running broker finds the queue shorter than it was, and the stopped one finds it longer.
    running.await_metric("millrace_backend_records_gone_total", 1);
    await_backend(&running, "UP");
    running.fill(TOPIC, 21..=30);
    stopped.restart();
    for broker in [&stopped, &running] {
        assert_eq!(numbers(&broker.consume("c", 10)), all(21..=30));
        assert_eq!(broker.metric("millrace_backend_records_gone_total"), 1);
    }
}
