//! The keys of JWTs: several in PEM, and a key set in a file or on a server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use ring::signature::{Ed25519KeyPair, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::access_file::*;

const EC_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

/// The key whose id is this letter.
fn pair(id: char) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[id as u8; 32]).unwrap()
}

fn jwk(id: char) -> Value {
    json!({"kty": "OKP", "crv": "Ed25519", "kid": id, "x": base64url(pair(id).public_key())})
}

fn set_of(ids: &str) -> String {
    json!({"keys": Value::from_iter(ids.chars().map(jwk))}).to_string()
}

fn token(header: Value, claims: Value, sign: impl FnOnce(&str) -> Vec<u8>) -> String {
    let text = [header, claims].map(|it| base64url(it.to_string())).join(".");
    format!("{text}.{}", base64url(sign(&text)))
}

fn signed(by: char, kid: Option<char>, claims: Value) -> String {
    let sign = |text: &str| pair(by).sign(text.as_bytes()).as_ref().to_vec();
    token(json!({"alg": "EdDSA", "kid": kid}), claims, sign)
}

fn client_with_key(broker: &Broker, id: char) -> Client {
    broker.with_token(&signed(id, Some(id), json!({"sub": "al"})))
}

fn signed_by_openssl(launcher: &Launcher, header: Value, options: &str) -> String {
    token(header, json!({"sub": "al"}), |text| {
        fs::write(launcher.home().join("signed"), text).unwrap();
        openssl(launcher, &format!("dgst {options} signed"))
    })
}

fn status(client: &Client) -> u16 {
    client.get("/snapshot?topic=fx").status
}

fn tables(jwt: &str) -> [String; 3] {
    [format!("[jwt]\n{jwt}\n"), user("bo", ""), allow_all("*")]
}

/// An https server on loopback, whose authority is `ca.pem` in the broker's folder.
struct Provider {
    url: String,
    answer: Arc<Mutex<(u16, String)>>,
    calls: Arc<AtomicUsize>,
}

impl Provider {
    fn start(launcher: &Launcher, ids: &str) -> Self {
        openssl(launcher, &format!("req -x509 {EC_KEY} -subj /CN=ca -keyout ca.key -out ca.pem"));
        let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        let files = "-CA ca.pem -CAkey ca.key -keyout idp.key -out idp.pem";
        openssl(launcher, &format!("req -x509 {EC_KEY} -subj /CN=idp {extensions} {files}"));
        let chain = vec![CertificateDer::from_pem_file(launcher.home().join("idp.pem")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(launcher.home().join("idp.key")).unwrap();
        #[allow(deprecated, reason = "the broker uses the same")]
        let builder =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(builder.with_single_cert(chain, key).unwrap());

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}/keys", listener.local_addr().unwrap());
        let this = Self { url, answer: Arc::new((200, set_of(ids)).into()), calls: Arc::default() };
        let (answer, calls) = (Arc::clone(&this.answer), Arc::clone(&this.calls));
        thread::spawn(move || {
            let mut unanswered = Vec::new();
            for socket in listener.incoming().map_while(Result::ok) {
                let tls = ServerConnection::new(Arc::clone(&config)).unwrap();
                let mut stream = StreamOwned::new(tls, socket);
                BufReader::new(&mut stream).lines().map_while(Result::ok).find(String::is_empty);
                let (status, body) = answer.lock().unwrap().clone();
                calls.fetch_add(1, Ordering::Relaxed);
                match status {
                    0 => unanswered.push(stream),
                    _ => drop(write!(
                        stream,
                        "HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n{body}",
                        body.len()
                    )),
                }
            }
        });
        this
    }

    /// Sets the answer. With the status 0, the server does not answer at all.
    fn answer(&self, status: u16, body: impl Into<String>) {
        *self.answer.lock().unwrap() = (status, body.into());
    }

    fn calls(&self) -> usize {
        self.calls.load(Ordering::Relaxed)
    }
}

fn with_provider(ids: &str, more: &str) -> (Launcher, Provider) {
    let launcher = plain().under(&["env", "SSL_CERT_FILE=ca.pem"]);
    let provider = Provider::start(&launcher, ids);
    (with_access(launcher, &tables(&format!("jwks = {:?}\n{more}", provider.url))), provider)
}

#[test]
fn every_key_of_a_pem_file_verifies_until_it_is_removed() {
    let launcher = with_access(plain(), &tables("public_key = 'keys.pem'"));
    let [old, new, _] = ["old", "new", "other"].map(|name| {
        openssl(&launcher, &format!("genpkey -algorithm RSA -out {name}.key"));
        openssl(&launcher, &format!("pkey -in {name}.key -pubout"))
    });
    let prefix = const_hex::decode("302a300506032b6570032100").unwrap();
    let der = [&prefix, pair('a').public_key().as_ref()].concat();
    let edwards = pem::encode(&pem::Pem::new("PUBLIC KEY", der)).into_bytes();
    let path = launcher.home().join("keys.pem");
    fs::write(&path, [&old, &b"# Since March\n"[..], &new, &edwards].concat()).unwrap();
    let mut broker = launcher.start();
    let [by_old, by_new, by_other] = ["old", "new", "other"].map(|name| {
        let header = json!({"alg": "RS256", "kid": name});
        broker.with_token(&signed_by_openssl(
            &launcher,
            header,
            &format!("-sha256 -sign {name}.key"),
        ))
    });
    assert_eq!(
        [&by_old, &by_new, &by_other, &client_with_key(&broker, 'a')].map(status),
        [200, 200, 401, 200]
    );

    let (mut ending, mut staying) = (by_old.socket("/feed?topic=fx"), by_new.feed("fx"));
    fs::write(&path, &new).unwrap();
    send_sighup(&mut broker, "INFO reloaded");
    assert_eq!(ending.closed().0, 4401);
    by_new.publish("fx", &event(1));
    assert_eq!(staying.event().json(), event(1));

    fs::write(&path, [&new, &old[..99]].concat()).unwrap();
    send_sighup(&mut broker, "not whole");
}

#[test]
fn the_authority_in_a_certificates_chain_signs_no_tokens() {
    let launcher = with_access(plain(), &tables("public_key = 'chain.pem'"));
    let request = "req -x509 -newkey rsa:2048 -nodes";
    openssl(&launcher, &format!("{request} -subj /CN=ca -keyout ca.key -out ca.pem"));
    let own = openssl(
        &launcher,
        &format!("{request} -subj /CN=idp -keyout idp.key -CA ca.pem -CAkey ca.key"),
    );
    let chain = [own, fs::read(launcher.home().join("ca.pem")).unwrap()].concat();
    fs::write(launcher.home().join("chain.pem"), chain).unwrap();
    let broker = launcher.start();
    let statuses = ["idp", "ca"].map(|name| {
        let options = format!("-sha256 -sign {name}.key");
        status(&broker.with_token(&signed_by_openssl(&launcher, json!({"alg": "RS256"}), &options)))
    });
    assert_eq!(statuses, [200, 401]);
}

#[test]
fn a_key_of_a_set_serves_only_its_own_id_use_and_algorithm() {
    let launcher = with_access(plain(), &tables("jwks = 'keys.json'"));
    openssl(&launcher, "genpkey -algorithm RSA -out rsa.key");
    let modulus = String::from_utf8(openssl(&launcher, "rsa -in rsa.key -noout -modulus")).unwrap();
    let modulus = const_hex::decode(modulus.trim().trim_start_matches("Modulus=")).unwrap();
    let keys = [
        json!({"kty": "RSA", "kid": "r", "alg": "RS256", "use": "sig", "n": base64url(&modulus), "e": "AQAB"}),
        json!({"kty": "oct", "k": base64url(JWT_SECRET)}),
        json!({"kty": "AKP", "alg": "ML-DSA-44", "pub": "AA"}),
        jwk('a'),
        jwk('b'),
        with(jwk('c'), json!({"use": "enc"})),
        with(jwk('d'), json!({"x": "AAAA"})),
    ];
    fs::write(launcher.home().join("keys.json"), json!({"keys": keys}).to_string()).unwrap();
    let broker = launcher.start();
    let by_rsa = |alg, digest| {
        let header = json!({"alg": alg, "kid": "r"});
        signed_by_openssl(&launcher, header, &format!("-{digest} -sign rsa.key"))
    };
    let al = || json!({"sub": "al"});
    let cases = [
        (by_rsa("RS256", "sha256"), 200),
        (by_rsa("RS512", "sha512"), 401),
        (signed_with(&modulus, &al()), 401),
        (jwt(al()), 401),
        (signed('b', Some('b'), al()), 200),
        (signed('b', None, al()), 200),
        (signed('b', Some('a'), al()), 401),
        (signed('c', Some('c'), al()), 401),
        (signed('d', Some('d'), al()), 401),
    ];
    for (number, (token, expected)) in cases.iter().enumerate() {
        assert_eq!(status(&broker.with_token(token)), *expected, "case {number}");
    }
    let for_another_application = signed('a', Some('a'), json!({"sub": "al", "aud": "wiki"}));
    broker.with_token(&for_another_application).get("/ws").refused(401, "unauthorized", "audience");
}

#[test]
fn a_new_key_works_on_its_first_use_and_unknown_ones_cost_few_calls() {
    let (launcher, provider) = with_provider("a", "");
    let broker = launcher.start();
    assert_eq!((status(&client_with_key(&broker, 'a')), provider.calls()), (200, 1));
    provider.answer(200, set_of("ab"));
    client_with_key(&broker, 'b').publish("fx", &event(1));
    assert_eq!(provider.calls(), 2);

    let began = std::time::Instant::now();
    for id in 'c'..='z' {
        client_with_key(&broker, id).get("/snapshot?topic=fx").refused(401, "unauthorized", "kid");
    }
    assert!(provider.calls() as u64 <= 3 + began.elapsed().as_secs() / 5);
}

#[test]
fn a_key_that_its_server_drops_ends_its_connections_and_no_others() {
    let (launcher, provider) = with_provider("ab", "jwks_refresh = '1s'");
    let broker = launcher.start();
    let (old, new) = (client_with_key(&broker, 'a'), client_with_key(&broker, 'b'));
    let (mut socket, mut stream, mut staying) = (old.socket("/ws"), old.feed("fx"), new.feed("fx"));
    provider.answer(200, set_of("b"));
    assert_eq!(socket.closed().0, 4401);
    assert_eq!(stream.event().json()["code"], "unauthorized");
    new.publish("fx", &event(1));
    assert_eq!((staying.event().json(), status(&old)), (event(1), 401));
}

#[test]
fn the_last_good_set_stays_whatever_its_server_answers() {
    let (launcher, provider) = with_provider("a", "");
    let mut broker = launcher.start();
    for (answer, body, cause) in [
        (500, set_of("b"), "answers 500"),
        (200, "<html>".into(), "not JSON"),
        (200, r#"{"jwks_uri":""}"#.into(), "OpenID"),
        (200, set_of("b") + &" ".repeat(1 << 20), "limit"),
        (0, String::new(), "timeout"),
    ] {
        provider.answer(answer, body);
        send_sighup(&mut broker, cause);
        assert_eq!(status(&client_with_key(&broker, 'a')), 200, "{cause}");
    }
    assert_eq!(broker.metric("millrace_reloads_failed_total"), 5);
}

#[test]
fn the_broker_starts_while_the_keys_server_is_away() {
    let (launcher, provider) = with_provider("a", "jwks_refresh = '1s'");
    provider.answer(502, "");
    let broker = launcher.start();
    login(&broker, "bo").publish("fx", &event(1));
    client_with_key(&broker, 'a').get("/snapshot?topic=fx").refused(
        503,
        "keys_unavailable",
        "jwks",
    );
    provider.answer(200, set_of("a"));
    eventually("the keys are read", || status(&client_with_key(&broker, 'a')) == 200);
}

#[test]
fn keys_come_only_from_a_server_that_is_trusted_or_a_file_that_has_some() {
    let (launcher, provider) = with_provider("a", "");
    let mut broker = launcher.under(&[]).start();
    assert_eq!(status(&client_with_key(&broker, 'a')), 503);
    assert_contains(&broker.stop().log, &["certificate"]);
    fs::write(broker.launcher.home().join("empty.json"), set_of("")).unwrap();
    for (location, cause) in [
        (&*provider.url.replace("https", "http"), "https URL"),
        ("missing.json", "missing.json"),
        ("empty.json", "has no RSA"),
    ] {
        let exit =
            with_access(broker.launcher.clone(), &tables(&format!("jwks = {location:?}"))).fail();
        assert_contains(&exit.log, &[cause]);
    }
}
