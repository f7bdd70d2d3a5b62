//! TLS, with `curl` and `openssl` as the clients, and the change of user.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Output, Stdio};

use crate::access_file::*;

const KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

fn issue(launcher: &Launcher, name: &str, subject: &str, authority: &str) {
    let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    openssl(
        launcher,
        &format!(
            "req -x509 {KEY} -subj {subject} {extensions} -CA {authority}.pem -CAkey {authority}.key -keyout {name}.key -out {name}.pem"
        ),
    );
}

/// A launcher whose folder has the authority `ca`, the certificates `server`, `desk` and `nobody`
/// that it issued, and `forged` from another authority.
fn with_certificates() -> Launcher {
    let launcher = plain();
    for name in ["ca", "other"] {
        openssl(
            &launcher,
            &format!("req -x509 {KEY} -subj /CN={name} -keyout {name}.key -out {name}.pem"),
        );
    }
    for (name, subject, authority) in [
        ("server", "/CN=broker", "ca"),
        ("desk", "/O=Acme/CN=desk-a", "ca"),
        ("nobody", "/O=CN\\=desk-a/CN=desk-ab", "ca"),
        ("forged", "/O=Acme/CN=desk-a", "other"),
    ] {
        issue(&launcher, name, subject, authority);
    }
    launcher
}

fn secured() -> Launcher {
    with_certificates().set("millrace.tls.cert=server.pem").set("millrace.tls.key=server.key")
}

fn run(broker: &Broker, program: &str, arguments: &str) -> Output {
    command(program)
        .args(arguments.split_whitespace())
        .current_dir(broker.launcher.home())
        .output()
        .unwrap()
}

/// The status and the body. Without an answer the status is 0.
fn curl(broker: &Broker, port: &Client, target: &str, more: &str) -> (u16, String) {
    let output = run(
        broker,
        "curl",
        &format!("-s --cacert ca.pem -w %{{http_code}} {more} https://{}{target}", port.address),
    );
    let text = String::from_utf8(output.stdout).unwrap();
    let (body, status) = text.split_at(text.len() - 3);
    (status.parse().unwrap(), body.into())
}

fn status_as(broker: &Broker, name: Option<&str>) -> u16 {
    let own = name.map(|name| format!("--cert {name}.pem --key {name}.key")).unwrap_or_default();
    curl(broker, broker, "/snapshot?topic=fx", &own).0
}

/// What `openssl s_client` prints about the handshake, or `None` if that failed.
fn handshake(broker: &Broker, more: &str) -> Option<String> {
    let output = run(
        broker,
        "openssl",
        &format!(
            "s_client -brief -CAfile ca.pem -verify_return_error -connect {} {more}",
            broker.address
        ),
    );
    output.status.success().then(|| String::from_utf8(output.stderr).unwrap())
}

#[test]
fn every_listener_speaks_tls_and_large_bodies_pass_both_ways() {
    let broker = secured().set("eventmesh.ws.port=0").start();
    let batch = Value::from_iter(
        (0..40).map(|number| with(sized(number, 100_000), json!({"subject": number.to_string()}))),
    );
    std::fs::write(broker.launcher.home().join("batch"), batch.to_string()).unwrap();
    assert_eq!(
        curl(&broker, &broker, "/events/publish-batch?topic=fx", "--data-binary @batch").0,
        202
    );
    for (port, more) in [
        (&broker.traffic, "--limit-rate 8M"),
        (broker.websocket.as_ref().unwrap(), "--http1.0 --tls-max 1.2"),
    ] {
        assert_eq!(
            curl(&broker, port, "/snapshot?topic=fx", more).1.parse::<Value>().unwrap()["events"],
            batch
        );
    }
    assert!(broker.try_call("GET", "/snapshot?topic=fx", &[], b"").is_err());
    eventually("it is counted", || {
        curl(&broker, &broker.admin, "/metrics", "")
            .1
            .contains("millrace_connections_closed_tls_total 1\n")
    });
}

#[test]
fn a_client_certificate_is_required_and_names_its_user() {
    let tables = [
        "[[user]]\nname = 'desk'\ncertificate = 'cn=desk-a, O=Acme'\n".into(),
        user("al", ""),
        allow_all("*"),
    ];
    let broker = with_access(secured(), &tables).set("millrace.tls.client.ca=ca.pem").start();
    assert_eq!(
        [Some("desk"), Some("nobody"), Some("forged"), None].map(|name| status_as(&broker, name)),
        [200, 401, 0, 0]
    );
    assert_eq!(
        curl(
            &broker,
            &broker,
            "/snapshot?topic=fx&access_token=al-token",
            "--cert nobody.pem --key nobody.key"
        )
        .0,
        200
    );
    assert_contains(
        &handshake(&broker, "-cert desk.pem -key desk.key").unwrap(),
        &["TLSv1.3", "Verification: OK"],
    );

    let reach =
        format!("--url https://{} --ca ca.pem --cert nobody.pem --key nobody.key", broker.address);
    assert!(
        run(&broker, &binary!(), &format!("pub fx 1 {reach} --token al-token")).status.success()
    );
    assert_contains(
        &String::from_utf8_lossy(&run(&broker, &binary!(), &format!("sub fx {reach}")).stderr),
        &["unauthorized"],
    );
}

#[test]
fn websockets_over_tls_lose_nothing_under_the_load_generator() {
    use millrace_load::{Credentials, Options, Scenario};

    let broker = with_access(secured(), &[user("al", ""), allow_all("*")])
        .set("millrace.batch.time=2ms")
        .start();
    let (token, ca) = (Some("al-token".into()), Some(broker.launcher.home().join("ca.pem")));
    let credentials = Credentials { token, ca, ..Credentials::default() };
    for (scenario, readers) in [(Scenario::Burst, 50), (Scenario::Queue, 4)] {
        let (url, credentials) = (format!("https://{}", broker.address), credentials.clone());
        let (readers, events) = (Some(readers), Some(500));
        let options = Options {
            url,
            credentials,
            readers,
            events,
            size: Some(3000),
            timeout: TIMEOUT,
            quiet: true,
            ..Options::new(scenario)
        };
        let report = millrace_load::run(&options).unwrap();
        assert!(!report.faults.any() && report.counts.delivered >= 500, "{report}");
    }
}

#[test]
fn eventmeshs_key_and_trust_stores_work() {
    let launcher = with_certificates();
    openssl(
        &launcher,
        "pkcs12 -export -in server.pem -inkey server.key -certfile ca.pem -out key.p12 -passout pass:hush",
    );
    openssl(&launcher, "pkcs12 -export -nokeys -in ca.pem -out trust.p12 -passout pass:hush");
    let settings = [
        "keystore=key.p12",
        "keystore.password=hush",
        "truststore=trust.p12",
        "truststore.password=hush",
    ];
    let launcher =
        settings.iter().fold(launcher, |it, setting| it.set(format!("eventmesh.tls.{setting}")));
    for (is_needed, expected) in [(false, [200, 0, 200]), (true, [200, 0, 0])] {
        let broker =
            launcher.clone().set(format!("eventmesh.tls.needClientAuth={is_needed}")).start();
        assert_eq!(
            [Some("desk"), Some("forged"), None].map(|name| status_as(&broker, name)),
            expected
        );
    }
    let log = launcher.set("eventmesh.tls.keystore.password=whisper").fail().log;
    assert!(log.contains("password is wrong") && !log.contains("whisper"), "{log}");
}

#[test]
fn protocols_and_ciphers_are_chosen_by_javas_names() {
    let launcher = secured();
    let broker = launcher
        .clone()
        .set("SslProtocols=TLSv1.1, TLSv1.2")
        .set("CipherListExcluded=TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,SSL_RSA_WITH_RC4_128_MD5")
        .start();
    assert_contains(
        &broker.process.log(),
        &["\"TLSv1.1\" is not supported", "RC4_128_MD5\" is not supported"],
    );
    assert_contains(&handshake(&broker, "").unwrap(), &["TLSv1.2"]);
    assert_eq!(
        [
            handshake(&broker, "-tls1_3"),
            handshake(&broker, "-cipher ECDHE-ECDSA-AES256-GCM-SHA384")
        ],
        [None, None]
    );
    drop(broker);
    let broker = launcher.clone().set("CipherListEnabled=TLS_CHACHA20_POLY1305_SHA256").start();
    assert_contains(&handshake(&broker, "").unwrap(), &["TLS_CHACHA20_POLY1305_SHA256"]);
    for (setting, cause) in [
        ("SslProtocols=TLSv1", "leave no cipher"),
        ("millrace.tls.key=desk.key", "does not go with"),
        ("millrace.tls.key=", "set both"),
        ("millrace.tls.cert=ca.key", "no certificate"),
    ] {
        let exit = launcher.clone().set(setting).fail();
        assert!(exit.code == Some(2) && exit.log.contains(cause), "{setting}: {exit:?}");
    }
}

#[test]
fn a_reload_changes_the_certificate_and_drops_no_connection() {
    let mut broker = secured().start();
    let mut client = command("openssl");
    client.args(["s_client", "-quiet", "-connect", &broker.address.to_string()]);
    let mut client =
        client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    client.stdin.as_mut().unwrap().write_all(b"GET /feed?topic=fx HTTP/1.0\r\n\r\n").unwrap();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line == "event: live"));

    std::fs::write(broker.launcher.home().join("server.key"), "half written").unwrap();
    send_sighup(&mut broker, "cannot reload");
    assert_contains(&handshake(&broker, "").unwrap(), &["broker"]);
    issue(&broker.launcher, "server", "/CN=renewed", "ca");
    send_sighup(&mut broker, "INFO reloaded");
    assert_contains(&handshake(&broker, "").unwrap(), &["renewed"]);

    assert_eq!(
        curl(&broker, &broker, "/events/publish?topic=fx", &format!("-d {}", event(1))).0,
        202
    );
    assert!(lines.any(|line| line == format!("data: {}", event(1))));
    broker.stop();
    // The client fails if the stream ends without a TLS `close_notify`.
    assert!(client.wait().unwrap().success());
}

#[test]
fn root_binds_the_ports_and_the_user_owns_the_data() {
    let launcher = plain().set("RunAsUser=nobody");
    if launcher.home().metadata().unwrap().uid() != 0 {
        assert_contains(&launcher.fail().log, &["millrace.run.as.user"]);
        return eprintln!("SKIPPED the change of user itself, which needs root");
    }
    std::fs::set_permissions(launcher.home(), PermissionsExt::from_mode(0o777)).unwrap();
    let broker = launcher.start();
    broker.publish("fx", &event(1));
    for task in std::fs::read_dir(format!("/proc/{}/task", broker.process.pid())).unwrap() {
        let status = std::fs::read_to_string(task.unwrap().path().join("status")).unwrap();
        let mut ids = status
            .lines()
            .filter(|it| ["Uid:", "Gid:", "Groups:"].iter().any(|key| it.starts_with(key)));
        assert!(ids.all(|line| line.split_whitespace().all(|id| id != "0")), "{status}");
    }
    assert!(files(&launcher.data_dir()).iter().all(|file| file.metadata().unwrap().uid() != 0));
    assert_contains(&plain().set("RunAsUser=no-such-user").fail().log, &["no-such-user"]);
}
