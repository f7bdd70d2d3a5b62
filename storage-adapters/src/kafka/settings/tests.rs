use std::time::Duration;

use super::*;
use crate::Tls;

fn translated(properties: &[(&str, &str)]) -> Result<Properties, String> {
    let properties = properties.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let config = Config { servers: "127.0.0.1:1".into(), properties, ..Config::default() };
    let options = BackendOptions {
        namespace: Some("eu".into()),
        group_suffix: "-blue".into(),
        event_bytes_max: 1 << 20,
        produce_timeout: Duration::from_secs(8),
        retry_interval: Duration::from_secs(5),
        tls: Tls::default(),
    };
    super::super::check(&config, &options).map_err(|error| error.to_string())?;
    let Settings { mut properties, group_id, .. } = Settings::new(&config, &options).unwrap();
    properties.insert("group.id".into(), group_id);
    Ok(properties)
}

#[test]
fn the_users_properties_override_the_defaults_under_any_of_their_names() {
    let properties = translated(&[("queue.buffering.max.ms", "7"), ("acks", "-1")]).unwrap();
    assert_eq!((&*properties["linger.ms"], &*properties["acks"]), ("7", "-1"));
    assert_eq!(properties["group.id"], "eu.millrace-blue");
}

#[test]
fn the_partitioner_is_javas_unless_another_is_chosen() {
    assert_eq!(translated(&[]).unwrap()["partitioner"], "murmur2");
    assert_eq!(translated(&[("partitioner", "Consistent")]).unwrap()["partitioner"], "consistent");
}

#[test]
fn jaas_entries_parse_with_any_quotes_and_white_space() {
    for entry in [
        r#"org.apache.kafka.common.security.plain.PlainLoginModule required username="al" password="a\"; b";"#,
        "PlainLoginModule required\n\tpassword = 'a\"; b'\r\n\tusername=al",
    ] {
        let properties = translated(&[("sasl.jaas.config", entry)]).unwrap();
        let found =
            ["mechanism", "username", "password"].map(|it| &properties[&format!("sasl.{it}")]);
        assert_eq!(found, ["PLAIN", "al", "a\"; b"]);
    }
}

#[test]
fn an_unsupported_property_is_refused_by_name_and_without_its_value() {
    for (key, value) in [
        ("acks", "1"),
        ("enable.idempotence", "false"),
        ("transactional.id", "hush"),
        ("no.such.property", "hush"),
        ("sasl.jaas.config", r#"IAMLoginModule required awsProfileName="hush";"#),
        ("sasl.jaas.config", r#"ScramLoginModule required username="hush";"#),
        ("sasl.jaas.config", r#"ScramLoginModule required username="al" password="hush"#),
        ("ssl.truststore.type", "BKS"),
        ("ssl.truststore.location", "/no/such/file"),
        ("ssl.keystore.key", "hush"),
        ("ssl.enabled.protocols", "TLSv1.1"),
    ] {
        let problem = translated(&[(key, value)]).unwrap_err();
        assert!(problem.contains(key) && !problem.contains("hush"), "{key}: {problem}");
    }
    let mechanism =
        |name| translated(&[("security.protocol", "SASL_SSL"), ("sasl.mechanism", name)]);
    assert!(mechanism("NTLM").unwrap_err().contains("sasl.mechanism"));
    assert!(mechanism("OAUTHBEARER").unwrap_err().contains("token.endpoint.url"));
    let kerberos = mechanism("GSSAPI").map_err(|problem| problem.contains("feature kerberos"));
    assert_eq!(kerberos.err(), (!cfg!(feature = "kerberos")).then_some(true));
}
