//! Kafka as its own clients see it, with `kcat` as the other party.

use std::os::unix::fs::FileExt;

use crate::kafka_tools::{Kcat, Topic};
use crate::servers::*;

const JAAS: &str = "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule";

fn secured(deployment: &Deployment, password: &str) -> Launcher {
    let files = variable("KAFKA_FILES");
    [
        format!("kafka.bootstrap.servers={}", variable("KAFKA_SASL_TLS")),
        "security.protocol=SASL_SSL".into(),
        "sasl.mechanism=SCRAM-SHA-256".into(),
        format!(r#"{JAAS} required username="alice" password="{password}";"#),
        format!("ssl.truststore.location={files}/trust.jks"),
        "ssl.truststore.password=storepass".into(),
        "millrace.log.level=debug".into(),
    ]
    .into_iter()
    .fold(deployment.store(), Launcher::set)
}

fn assert_interoperates(broker: &Broker, kcat: &Kcat) {
    let mut feed = broker.socket("/feed?topic=fx");
    broker.publish("fx", &tick(1, "EUR"));
    assert_eq!(feed.json(), tick(1, "EUR"));
    assert_eq!(kcat.consume("%k %s"), format!("EUR {}", tick(1, "EUR")));

    kcat.produce(&[], b"GBP|{\"px\":1.10}\n");
    assert_contains(&feed.text(), &[r#""subject":"GBP""#, r#""data":{"px":1.10}"#]);
    kcat.produce(&[], b"CHF|\xff\x00\n");
    assert_eq!(feed.json()["data_base64"], "/wA=");
    kcat.produce(&[], b"EUR|\n");
    assert_eq!(feed.json()["emdelete"], true);
    let snapshot = broker.get("/snapshot?topic=fx").expect(200).json();
    let subjects = snapshot["events"].as_array().unwrap().iter().map(|it| text(&it["subject"]));
    assert_eq!(subjects.collect::<Vec<_>>(), ["GBP", "CHF"]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn kcat_and_the_broker_read_each_others_records() {
    let deployment = Backend::Kafka.shared();
    assert_interoperates(&deployment.store().start(), &Kcat::plain(&deployment, "fx"));
}

#[test]
#[ignore = "needs a Kafka server"]
fn headers_arrive_whatever_their_names_and_a_value_byte_for_byte() {
    let deployment = Backend::Kafka.shared();
    let (broker, kcat) = (deployment.store().start(), Kcat::plain(&deployment, "fx"));
    let mut feed = broker.socket("/feed?topic=fx");
    broker.publish("fx", &event(1));
    let script = r#"echo ' 12 ' | kcat "$@" -P -H "$(printf '\377')=x" -H desk=fx -H bare"#;
    assert!(
        command("sh").args(["-c", script, "sh"]).args(&kcat.arguments).status().unwrap().success()
    );
    let record = feed.values(2).into_iter().find(|it| it["type"] == "millrace.record").unwrap();
    let found = ["data_base64", "emheaders", "headerdesk"].map(|name| text(&record[name]));
    assert_eq!(found, ["IDEyIA==", "%FF=x&desk=fx&bare", "fx"]);
}

#[test]
#[ignore = "needs a Kafka server"]
fn kcat_interoperates_over_scram_and_tls_with_javas_settings() {
    let deployment = Backend::Kafka.shared();
    let mut broker = secured(&deployment, "wonderland").start();
    assert_interoperates(&broker, &Kcat::plain(&deployment, "fx").secured());
    let log = broker.stop().log;
    assert!(!log.contains("wonderland") && !log.contains("storepass"), "{log}");
}

#[test]
#[ignore = "needs a Kafka server"]
fn kcat_interoperates_with_a_plain_password() {
    let deployment = Backend::Kafka.shared();
    let module = "org.apache.kafka.common.security.plain.PlainLoginModule";
    let with_password = |password| {
        (secured(&deployment, "").set("sasl.mechanism=PLAIN")).set(format!(
            r#"sasl.jaas.config={module} required username="alice" password="{password}";"#
        ))
    };
    assert_interoperates(&with_password("wonderland").start(), &Kcat::plain(&deployment, "fx"));
    let refused = with_password("rabbit-hole").start().try_publish("fx", &event(1));
    refused.refused(503, "backend_denied", "password");
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_wrong_password_is_named_and_never_shown() {
    let deployment = Backend::Kafka.shared();
    let mut broker = secured(&deployment, "rabbit-hole").start();
    broker.try_publish("fx", &event(1)).refused(503, "backend_denied", "password");
    let health = backend_health(&broker).to_string();
    assert_contains(&health, &["password"]);
    assert!(!(health + &broker.stop().log).contains("rabbit-hole"));
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_client_certificate_comes_from_either_kind_of_key_store() {
    let (deployment, files) = (Backend::Kafka.shared(), variable("KAFKA_FILES"));
    let anonymous = (deployment.store().set("security.protocol=SSL"))
        .set(format!("kafka.bootstrap.servers={}", variable("KAFKA_TLS")))
        .set(format!("ssl.truststore.location={files}/trust.p12"))
        .set("ssl.truststore.password=storepass");
    for (store, key_password) in [("key.jks", "keypass"), ("key.p12", "storepass")] {
        let launcher = (anonymous.clone().set(format!("ssl.keystore.location={files}/{store}")))
            .set("ssl.keystore.password=storepass")
            .set(format!("ssl.key.password={key_password}"));
        launcher.start().publish("fx", &event(1));
    }
    anonymous.start().try_publish("fx", &event(1)).expect(503);
}

#[test]
#[ignore = "needs a Kafka server"]
fn each_format_is_written_and_all_are_read() {
    let deployment = Backend::Kafka.shared();
    let sample = |number| {
        let more = json!({"datacontenttype": "application/json", "data": {"px": 5}});
        with(keyed(number, "desk"), more)
    };
    for (number, format) in (1..).zip(["structured", "binary", "eventmesh"]) {
        let launcher = deployment.store().set(format!("millrace.kafka.record.format={format}"));
        launcher.set("kafka.partitions=2").start().publish("fx", &sample(number));
    }
    let kcat = Kcat::plain(&deployment, "fx");
    let records = kcat.consume("%k %h %s\n");
    assert_contains(
        &records,
        &["desk content-type=application/cloudevents+json", "ce_id=2", r#" {"px":5}"#],
    );
    assert_contains(&String::from_utf8_lossy(&kcat.run(&["-L"], b"")), &["with 2 partitions"]);

    let observer = deployment.observer();
    observer.subscribe_broadcast("c", "fx", json!({"start": "earliest"}));
    let events: Vec<_> = observer.consume("c", 3).iter().map(|it| it["event"].clone()).collect();
    assert_eq!(events, [1, 2, 3].map(sample));
}

#[test]
#[ignore = "needs a Kafka server"]
fn every_codec_is_read_and_an_unreadable_record_is_counted_and_skipped() {
    let deployment = Backend::Kafka.shared();
    let broker = deployment.store().set("kafka.compression.type=zstd").start();
    broker.subscribe_broadcast("c", "fx", json!({}));
    broker.publish("fx", &with(sized(0, 2000), json!({"subject": "k"})));
    let kcat = Kcat::plain(&deployment, "fx");
    kcat.produce(&["-Hcontent-type=application/cloudevents+json"], b"k|not an event\n");
    for (number, codec) in (1..).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let line = format!("k|{}\n", sized(number, 2000));
        kcat.produce(&[&format!("-Xcompression.codec={codec}")], line.as_bytes());
    }
    assert_eq!(numbers(&broker.consume("c", 5)), all(0..=4));
    assert_eq!(broker.metric("millrace_backend_records_unreadable_total"), 1);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_batch_that_is_damaged_on_kafkas_disk_is_counted_and_skipped() {
    const BATCH_HEADER_BYTES: u64 = 61;
    let Some(deployment) = Backend::Kafka.exclusive() else { return };
    let topic =
        Topic::create(&deployment, "fx", "--replica-assignment 1 --config min.insync.replicas=1");
    let (kcat, segment) = (&topic.kcat, topic.segment());
    let produce = |codec: &str, number| {
        let line = format!("k|{}\n", sized(number, 2000));
        kcat.produce(&["-p0", &format!("-Xcompression.codec={codec}")], line.as_bytes());
    };
    produce("none", 0);
    for (number, codec) in (1..).zip(["gzip", "snappy", "lz4", "zstd", "none"]) {
        let batch = segment.metadata().unwrap().len();
        produce(codec, 100 + number);
        // Without a codec, the damage lies in a string, so that only the checksum shows it.
        let (damage, at) = if codec == "none" { (*b"damaged!", 1000) } else { ([0xFF; 8], 0) };
        segment.write_all_at(&damage, batch + BATCH_HEADER_BYTES + at).unwrap();
        produce(codec, number);
    }

    let broker = deployment.store().start();
    broker.subscribe_broadcast("c", "fx", json!({"start": "earliest"}));
    assert_eq!(numbers(&broker.consume("c", 6)), all(0..=5));
    assert_eq!(broker.metric("millrace_backend_records_unreadable_total"), 5);
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_subscription_can_start_before_what_the_log_mirrors() {
    let deployment = Backend::Kafka.shared();
    let launcher = deployment.store().set("kafka.partitions=1").set("millrace.cache.expiry=0");
    deployment.store().set("kafka.partitions=1").start().fill(TOPIC, 0..10);
    // A new mirror looks back at least 5 s.
    std::thread::sleep(std::time::Duration::from_secs(6));
    let mut broker = launcher.start();
    broker.subscribe_broadcast("default", TOPIC, json!({}));
    broker.subscribe_broadcast("earliest", TOPIC, json!({"start": "earliest"}));
    broker.subscribe_broadcast("offset", TOPIC, json!({"start": 7}));
    broker.restart();
    broker.fill(TOPIC, [10]);
    for (client, first) in [("default", 10), ("earliest", 0), ("offset", 7)] {
        assert_eq!(
            numbers(&broker.consume(client, 11 - first as usize)),
            all(first..=10),
            "{client}"
        );
    }
    assert!(broker.unsubscribe("earliest", TOPIC) && broker.unsubscribe("offset", TOPIC));
    broker.await_metric("millrace_backend_tails", 1);
}

#[test]
#[ignore = "needs a Kafka server"]
fn with_the_consistent_partitioner_a_key_goes_where_kcat_puts_it() {
    let deployment = Backend::Kafka.shared();
    let settings =
        ["kafka.partitions=7", "kafka.partitioner=consistent", "millrace.backend.lookback=100y"];
    let (broker, kcat) = (
        settings.into_iter().fold(deployment.store(), Launcher::set).start(),
        Kcat::plain(&deployment, "fx"),
    );
    for key in ["a", "b", "c"] {
        broker.publish("fx", &tick(1, key));
        kcat.run(&["-P", "-k", key], b"2\n");
    }
    let partitions = kcat.consume("%k %p\n");
    assert_eq!(
        std::collections::HashSet::<_>::from_iter(partitions.lines()).len(),
        3,
        "{partitions}"
    );
}

#[test]
#[ignore = "needs a Kafka server"]
fn the_first_batch_to_a_new_topic_is_stored_whole() {
    let deployment = Backend::Kafka.shared();
    // With small batches, several are in flight to each partition as soon as it exists.
    let broker = deployment.store().set("kafka.batch.size=2000").start();
    for topic in 0..20 {
        let ticks = (0..300).map(|number| tick(number, &format!("s{number}")));
        broker.publish_batch(&format!("t{topic}"), ticks);
    }
    broker.await_metric("millrace_backend_fetched_total", 20 * 300);
}
