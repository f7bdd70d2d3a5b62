use super::*;

#[test]
fn kafka_properties_reach_the_client_from_every_source_and_stay_secret() {
    let file =
        "kafka.linger.ms=1\nsecurity.protocol=SASL_SSL\nsasl.jaas.config=a password=hunter2;";
    let defines = ["eventmesh.storage.type=Kafka", "millrace.kafka.linger.ms=3"];
    let loaded =
        load_all(&defines, &[("MILLRACE_KAFKA_SSL_KEY_PASSWORD", "hunter2")], file).unwrap();
    let shown = loaded.render();
    let lines =
        shown.lines().skip_while(|line| !line.starts_with("millrace.work.instancesTopic")).skip(1);
    let assignments: Vec<_> = lines.filter_map(|line| line.split(' ').next()).collect();
    let expected = [
        "security.protocol=SASL_SSL",
        "sasl.jaas.config=********",
        "ssl.key.password=********",
        "linger.ms=3",
    ];
    assert_eq!(assignments, expected.map(|it| format!("millrace.kafka.{it}")));
    assert!(loaded.warnings.is_empty() && !format!("{loaded:?}").contains("hunter2"), "{loaded:?}");
}

#[test]
fn a_server_of_another_backend_warns() {
    let loaded = define("eventMesh.server.rocketmq.namesrvAddr=a:1;b:2").unwrap();
    assert_eq!(loaded.settings.rocketmq_servers, ["a:1", "b:2"]);
    let warning =
        "eventMesh.server.rocketmq.namesrvAddr (from -D) does not apply to this storage type";
    assert_eq!(loaded.warnings, [warning]);
}

#[test]
fn keys_that_contradict_each_other_are_named() {
    for (file, named) in [
        ("millrace.forward.topics=fx/>", "millrace.forward.to"),
        ("millrace.forward.to=kafka", "millrace.forward.topics"),
        ("millrace.backend.topics=fx", "eventmesh.storage.type"),
        ("eventmesh.storage.type=kafka\nmillrace.dedup.window=1m", "millrace.dedup.window"),
        ("millrace.rocketmq.access.key=a", "millrace.rocketmq.secret.key"),
        ("namespace=../a", "no leading /"),
    ] {
        let message = load_all(&[], &[], file).unwrap_err().to_string();
        assert!(message.contains(named), "{message}");
    }
}
