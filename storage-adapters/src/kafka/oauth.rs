//! OAuth's client credentials grant. One thread keeps a token fresh, and every client takes it from there.
//!
//! librdkafka could do this only with the system's libcurl, and would ask for a token for each client.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{io, thread};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use rdkafka::ClientContext;
use rdkafka::client::Client;
use serde_json::Value;
use ureq::Agent;

use super::client::{self, TICK, unavailable};
use super::settings::Grant;
use super::{Shared, ffi};
use crate::{Fault, FaultKind};

/// For a token that does not say when it ends.
const LIFE_UNKNOWN: Duration = Duration::from_secs(300);
const LIFE_MAX: Duration = Duration::from_secs(24 * 3600);
const ANSWER_BYTES_MAX: u64 = 1 << 20;

struct Token {
    text: String,
    ends_at_ms: u64,
}

/// The newest token, and how many there have been.
#[derive(Default)]
pub(super) struct Tokens(Mutex<(Option<Token>, u64)>);

impl Tokens {
    fn state(&self) -> MutexGuard<'_, (Option<Token>, u64)> {
        self.0.lock().expect("no holder panics")
    }
}

/// Gives a client the newest token, unless `given` says that it has that.
pub(super) fn supply<C: ClientContext>(shared: &Shared, client: &Client<C>, given: &mut u64) {
    let Some(Grant { client_id, extensions, .. }) = &shared.settings.grant else { return };
    if let (Some(Token { text, ends_at_ms }), count) = &*shared.tokens.state()
        && std::mem::replace(given, *count) != *count
        && let Err(problem) = ffi::set_oauth_token(client, text, *ends_at_ms, client_id, extensions)
    {
        shared.health.blame(denied(format!("the OAuth token cannot be used: {problem}")));
    }
}

/// The thread ends when nobody else holds `shared`.
pub(super) fn start(shared: &Arc<Shared>) -> io::Result<()> {
    if shared.settings.grant.is_none() {
        return Ok(());
    }
    let (agent, shared) = (shared.config.web.clone(), Arc::downgrade(shared));
    client::spawn("kafka-oauth", move || {
        renew(&agent.unwrap_or_else(Agent::new_with_defaults), &shared)
    })
}

fn renew(agent: &Agent, shared: &Weak<Shared>) {
    let mut due = Instant::now();
    while let Some(shared) = shared.upgrade() {
        if let Some(grant) = shared.settings.grant.as_ref().filter(|_| due <= Instant::now()) {
            let pause = match fetch(agent, grant) {
                Ok((token, life)) => {
                    let mut state = shared.tokens.state();
                    *state = (Some(token), state.1 + 1);
                    life * 2 / 3
                }
                Err(fault) => {
                    tracing::warn!(%fault, "cannot get a token for Kafka");
                    shared.health.blame(fault);
                    shared.common.retry_interval
                }
            };
            due = Instant::now() + pause;
        }
        drop(shared);
        thread::sleep(TICK);
    }
}

fn fetch(agent: &Agent, grant: &Grant) -> Result<(Token, Duration), Fault> {
    let failed = |error| unavailable(format!("the OAuth token server cannot be reached: {error}"));
    let login = STANDARD.encode(format!("{}:{}", grant.client_id, grant.secret));
    let scope = grant.scope.as_deref().map(|scope| ("scope", scope));
    let request = agent.post(&grant.url).header("Authorization", format!("Basic {login}"));
    let form = [("grant_type", "client_credentials")].into_iter().chain(scope);
    let mut reply = request.send_form(form).map_err(failed)?;
    let body =
        reply.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_vec().map_err(failed)?;
    let (status, answer) = (reply.status(), serde_json::from_slice(&body).unwrap_or(Value::Null));
    let Some(text) = answer["access_token"].as_str().filter(|_| status.is_success()) else {
        let message = format!("the OAuth token server gives no token, but the status {status}");
        let is_refusal = matches!(status.as_u16(), 400 | 401 | 403);
        return Err(if is_refusal { denied(message) } else { unavailable(message) });
    };
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let stated = answer["expires_in"].as_u64().map(Duration::from_secs);
    let life = stated.or_else(|| expiry_of(text)?.checked_sub(now)).unwrap_or(LIFE_UNKNOWN);
    let life = life.clamp(Duration::from_secs(1), LIFE_MAX);
    Ok((Token { text: text.to_owned(), ends_at_ms: (now + life).as_millis() as u64 }, life))
}

/// The `exp` of a token that is a JWT. Kafka is the one to verify it.
fn expiry_of(token: &str) -> Option<Duration> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64().map(Duration::from_secs)
}

fn denied(message: String) -> Fault {
    Fault { kind: FaultKind::Denied, message }
}
