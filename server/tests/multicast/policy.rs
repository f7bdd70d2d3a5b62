//! The tables, as an operator writes, checks and reloads them.

use millrace_testkit::{binary, command};

use super::*;

#[test]
fn a_reload_adds_changes_and_removes_a_line() {
    let (line, asker) = (Listener::new(), Listener::new());
    let mut broker = with_policy("").start();
    let reload = |broker: &mut Broker, policy: &str, outcome: &str| {
        let before = broker.process.log().matches(outcome).count();
        write_policy(&broker.launcher, policy);
        broker.process.signal(Signal::HUP);
        eventually(outcome, || broker.process.log().matches(outcome).count() > before);
    };
    reload(&mut broker, &table(line.address(), ""), "reloaded");
    let on_disk = line.next().session;
    let in_memory = "[[topic]]\nmatch = 't'\nstorage = 'memory'\n";
    reload(&mut broker, &(table(line.address(), "") + in_memory), "reloaded");
    publish(&broker, 1..3);
    let session = line.expect(1..3)[0].session;
    assert_ne!(session, on_disk);

    reload(&mut broker, &(table(line.address(), "packet_size = 64") + in_memory), "reloaded");
    reload(
        &mut broker,
        &(table(line.address(), "interface = '192.0.2.5'") + in_memory),
        "cannot reload",
    );
    publish(&broker, 3..8);
    assert_eq!(Vec::from_iter(line.expect(3..8).iter().map(|it| it.session)), [session; 2]);
    asker.request(&broker, session, 1, 2);
    asker.expect(1..3);

    reload(&mut broker, in_memory, "reloaded");
    broker.publish("t", &with(event("large"), json!({"data": "x".repeat(5000)})));
    assert_eq!(broker.metric("millrace_multicast_lines"), 0);
    assert_eq!(broker.metric("millrace_multicast_events_total"), 7);
}

#[test]
fn a_line_has_the_topic_of_one_tenant() {
    let line = Listener::new();
    let launcher = with_policy(&table(line.address(), "tenant = 'desk'"))
        .set("millrace.access.file=access.toml");
    let access = r#"
        user = [{ name = "a", tenant = "desk", token = "a-secret" }, { name = "b", token = "b-secret" }]
        rule = [{ user = "*", topic = "t", actions = ["publish"], effect = "allow" },
                { user = "*", tenant = "desk", topic = "t", actions = ["publish"], effect = "allow" }]"#;
    fs::write(launcher.home().join("access.toml"), access).unwrap();
    let broker = launcher.start();
    broker
        .with_token("b-secret")
        .publish("t", &with(event("b"), json!({"data": "x".repeat(5000)})));
    broker.with_token("a-secret").publish("t", &numbered(1));
    line.expect(1..2);
}

#[test]
fn a_mistake_stops_the_start_and_is_named_with_its_line() {
    let to = |more| table("127.0.0.1:9", more);
    let twice = to("").replace("port = 0", "port = 9");
    for (policy, message) in [
        ("[[multicast]]\ntopic = 't'".into(), "toml:1: this table needs an address"),
        (to("").replace("'t'", "'t/>'"), "toml:2: topic cannot be a pattern"),
        (to("").replace("'t'", "'t_DLQ'"), "toml:2: topic must not end in _DLQ"),
        (table("127.0.0.1", ""), "toml:3: address = \"127.0.0.1\" is not allowed"),
        (to("adress = ['x']"), "toml:5: \"adress\" is unknown; the nearest key is address"),
        (to("request_allow = []"), "toml:5: request_allow must not be empty"),
        (to("packet_size = '64KiB'"), "from 64 to 65507"),
        (to("interface = 'eth0'"), "expected the IPv4 address that this machine has"),
        (to("interface = ['127.0.0.1', '127.0.0.2']"), "one for each address"),
        (to("interface = '192.0.2.5'"), "toml:1: cannot send to 127.0.0.1:9 from the interface"),
        (to("").repeat(2), "toml:6: the table at policy.toml:1 sends to 127.0.0.1:9 too"),
        (twice.clone() + &twice.replace(":9", ":10"), "has request_port 9 too"),
    ] {
        let log = with_policy(&policy).fail().log;
        assert!(log.contains(message), "{log}");
    }
}

#[test]
fn the_doctor_and_the_config_command_show_lines_and_shared_memory() {
    let launcher = with_policy(&table("127.0.0.1:9", "rate = '1MB'"));
    let run = |name, socket| {
        let settings =
            ["-Dmillrace.policy.file=policy.toml", "-Deventmesh.storage.type=memory", socket];
        let output = command(binary!())
            .arg(name)
            .args(settings)
            .current_dir(launcher.home())
            .output()
            .unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    let (passes, report) = run("doctor", "-Dmillrace.local.socket=broker.sock");
    assert!(passes && report.contains("advice  shared memory  at broker.sock"), "{report}");
    assert!(
        report.contains(r#"ok      multicast      "t" to 127.0.0.1:9, from 127.0.0.1"#),
        "{report}"
    );
    let (passes, report) = run("doctor", "-Dmillrace.local.socket=absent/broker.sock");
    assert!(
        !passes && report.contains("FAULT   shared memory  cannot make a socket in absent"),
        "{report}"
    );
    let config = run("config", "-Dmillrace.io.spin=0").1;
    for line in
        ["[[multicast]]", r#"address = ["127.0.0.1:9"]"#, "rate = 1000000", "packet_size = 1400"]
    {
        assert!(config.contains(line), "{config}");
    }
}
