//! Logins at Kafka that need another server: OAuth and Kerberos.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use millrace_testkit::Receiver;

use crate::servers::*;

fn with_sasl(deployment: &Deployment, jaas: &str) -> Launcher {
    (deployment.store().set("security.protocol=SASL_PLAINTEXT"))
        .set(format!("kafka.bootstrap.servers={}", variable("KAFKA_SASL")))
        .set(format!("sasl.jaas.config={jaas}"))
}

fn assert_writes_and_reads(broker: &Broker, topic: &str) {
    broker.publish(topic, &tick(1, "EUR"));
    await_snapshot(broker, topic, &[1]);
}

/// Issues tokens for alice that last three seconds. The test server's validator needs no signature.
fn token_server() -> Receiver {
    Receiver::new(|request| {
        if request.headers["authorization"]
            != format!("Basic {}", STANDARD.encode("alice:wonderland"))
        {
            return ("401".into(), json!({"error": "invalid_client"}).to_string());
        }
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let parts =
            [json!({"alg": "none"}), json!({"sub": "alice", "iat": now - 1, "exp": now + 3})];
        let token = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string()) + ".").concat();
        ("200\r\nContent-Type: application/json".into(), json!({"access_token": token}).to_string())
    })
}

#[test]
#[ignore = "needs a Kafka server"]
fn oauth_takes_javas_settings_renews_its_token_and_names_a_wrong_secret() {
    let (deployment, tokens) = (Backend::Kafka.shared(), token_server());
    let package = "org.apache.kafka.common.security.oauthbearer";
    let with_secret = |secret: &str| {
        let options = format!(
            r#"clientId="alice" clientSecret="{secret}" scope="trade" extension_desk="fx""#
        );
        with_sasl(&deployment, &format!("{package}.OAuthBearerLoginModule required {options};"))
            .set(format!(
                "sasl.login.callback.handler.class={package}.OAuthBearerLoginCallbackHandler"
            ))
            .set(format!("sasl.oauthbearer.token.endpoint.url=http://{}/token", tokens.address))
            .set("millrace.log.level=debug")
    };
    let mut broker = with_secret("wonderland").start();
    let form = tokens.next().form();
    assert_eq!((&*form["grant_type"], &*form["scope"]), ("client_credentials", "trade"));
    // The first tokens have expired by the time the broker connects to the leaders of this topic.
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_writes_and_reads(&broker, "fx");
    assert!(!broker.stop().log.contains("wonderland"));

    let mut refused = with_secret("rabbit-hole").start();
    refused.try_publish("fx", &event(1)).refused(503, "backend_denied", "token");
    assert!(!refused.stop().log.contains("rabbit-hole"));
}

#[cfg(feature = "kerberos")]
#[test]
#[ignore = "needs a Kafka server and a KDC"]
fn kerberos_takes_javas_settings() {
    let (deployment, files) = (Backend::Kafka.shared(), variable("KERBEROS"));
    let module =
        "com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true";
    let jaas =
        format!(r#"{module} keyTab="{files}/alice.keytab" principal="alice@MILLRACE.TEST";"#);
    let config = format!("KRB5_CONFIG={files}/krb5.conf");
    let tickets = format!("KRB5CCNAME=FILE:{files}/{}.tickets", deployment.namespace);
    let launcher = with_sasl(&deployment, &jaas).under(&["env", &config, &tickets]);
    assert_writes_and_reads(&launcher.start(), "fx");
}
