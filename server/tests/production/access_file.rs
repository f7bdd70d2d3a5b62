//! Brokers with an access file, in which each user's token is `<name>-token`.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::hmac;

pub(crate) use crate::support::*;

pub(crate) const JWT_SECRET: &str = "a secret of thirty-two bytes, or more";

/// A `[[user]]` table, with the further lines in `more`.
pub(crate) fn user(name: &str, more: &str) -> String {
    format!("[[user]]\nname = {name:?}\ntoken = \"{name}-token\"\n{more}\n")
}

pub(crate) fn rule(effect: &str, user: &str, topic: &str, actions: &str, more: &str) -> String {
    let actions: Vec<_> = actions.split(' ').collect();
    format!(
        "[[rule]]\nuser = {user:?}\ntopic = {topic:?}\nactions = {actions:?}\neffect = {effect:?}\n{more}\n"
    )
}

pub(crate) fn allow_all(user: &str) -> String {
    rule("allow", user, ">", "publish subscribe request", "")
}

pub(crate) fn with_jwt() -> String {
    format!("[jwt]\nsecret = {JWT_SECRET:?}\n")
}

pub(crate) fn with_access(launcher: Launcher, tables: &[String]) -> Launcher {
    std::fs::write(launcher.home().join("access.toml"), tables.concat()).unwrap();
    launcher.set("millrace.access.file=access.toml")
}

pub(crate) fn start_with_access(tables: &[String]) -> Broker {
    with_access(plain(), tables).start()
}

/// Sends SIGHUP, and waits until the log has `outcome` once more.
pub(crate) fn send_sighup(broker: &mut Broker, outcome: &str) {
    let before = broker.process.log().matches(outcome).count();
    broker.process.signal(Signal::HUP);
    eventually(outcome, || broker.process.log().matches(outcome).count() > before);
}

pub(crate) fn reload(broker: &mut Broker, tables: &[String]) {
    std::fs::write(broker.launcher.home().join("access.toml"), tables.concat()).unwrap();
    send_sighup(broker, "INFO reloaded");
}

pub(crate) fn login(broker: &Broker, user: &str) -> Client {
    broker.with_token(&format!("{user}-token"))
}

pub(crate) fn unix_seconds() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

pub(crate) fn base64url(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// The header and the claims of a JWT, without the signature.
pub(crate) fn unsigned(algorithm: &str, claims: &Value) -> String {
    [json!({"alg": algorithm, "typ": "JWT"}), claims.clone()]
        .map(|it| base64url(it.to_string()))
        .join(".")
}

pub(crate) fn signed_with(secret: &[u8], claims: &Value) -> String {
    let text = unsigned("HS256", claims);
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), text.as_bytes());
    format!("{text}.{}", base64url(tag))
}

pub(crate) fn jwt(claims: Value) -> String {
    signed_with(JWT_SECRET.as_bytes(), &claims)
}

pub(crate) fn try_publish(client: &Client, topic: &str, event: &Value) -> Reply {
    client.post(&format!("/events/publish?topic={}", encode(topic)), event)
}

pub(crate) fn try_subscribe(client: &Client, id: &str, topic: &str, mode: &str) -> Reply {
    client.post("/events/subscribe", json!({"clientId": id, "topic": topic, "mode": mode}))
}

pub(crate) fn snapshot(client: &Client, topic: &str) -> Vec<u64> {
    let document = client.get(&format!("/snapshot?topic={}", encode(topic))).expect(200).json();
    sorted(document["events"].as_array().unwrap())
}

/// Runs `openssl` in the broker's folder, and returns what it printed.
pub(crate) fn openssl(launcher: &Launcher, arguments: &str) -> Vec<u8> {
    let output =
        command("openssl").args(arguments.split(' ')).current_dir(launcher.home()).output();
    let output = output.expect("openssl is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
