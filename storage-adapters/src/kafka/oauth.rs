//! OAuth's client credentials grant. One thread keeps a token fresh, and all clients share it.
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
use super::settings::OAuthGrant;
use super::{Shared, ffi};
use crate::{BackendError, ErrorKind};

/// The lifetime assumed for a token that states none.
const LIFETIME_DEFAULT: Duration = Duration::from_secs(300);
const LIFETIME_MAX: Duration = Duration::from_secs(24 * 3600);
const RESPONSE_BYTES_MAX: u64 = 1 << 20;

struct Token {
    text: String,
    expires_at_ms: u64,
}

/// The newest token and its version, which counts the tokens so far.
#[derive(Default)]
pub(super) struct Tokens(Mutex<(Option<Token>, u64)>);

impl Tokens {
    fn state(&self) -> MutexGuard<'_, (Option<Token>, u64)> {
        self.0.lock().expect("no holder panics")
    }
}

/// Sets the newest token on a client, unless `applied_version` shows that the client has it
/// already.
pub(super) fn apply_token<C: ClientContext>(
    shared: &Shared,
    client: &Client<C>,
    applied_version: &mut u64,
) {
    let Some(OAuthGrant { client_id, extensions, .. }) = &shared.settings.grant else { return };
    if let (Some(Token { text, expires_at_ms }), version) = &*shared.tokens.state()
        && std::mem::replace(applied_version, *version) != *version
        && let Err(code) = ffi::set_oauth_token(client, text, *expires_at_ms, client_id, extensions)
    {
        shared.health.set_cause(denied(format!("the OAuth token cannot be used: {code}")));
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
            let delay = match fetch(agent, grant) {
                Ok((token, lifetime)) => {
                    let mut state = shared.tokens.state();
                    *state = (Some(token), state.1 + 1);
                    lifetime * 2 / 3
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot get a token for Kafka");
                    shared.health.set_cause(error);
                    shared.options.retry_interval
                }
            };
            due = Instant::now() + delay;
        }
        drop(shared);
        thread::sleep(TICK);
    }
}

fn fetch(agent: &Agent, grant: &OAuthGrant) -> Result<(Token, Duration), BackendError> {
    let failed = |error| unavailable(format!("the OAuth token server cannot be reached: {error}"));
    let login = STANDARD.encode(format!("{}:{}", grant.client_id, grant.secret));
    let scope = grant.scope.as_deref().map(|scope| ("scope", scope));
    let request = agent.post(&grant.url).header("Authorization", format!("Basic {login}"));
    let form = [("grant_type", "client_credentials")].into_iter().chain(scope);
    let mut response = request.send_form(form).map_err(failed)?;
    let body = response
        .body_mut()
        .with_config()
        .limit(RESPONSE_BYTES_MAX)
        .read_to_vec()
        .map_err(failed)?;
    let (status, json) = (response.status(), serde_json::from_slice(&body).unwrap_or(Value::Null));
    let Some(text) = json["access_token"].as_str().filter(|_| status.is_success()) else {
        let message = format!("the OAuth token server gives no token, but the status {status}");
        let is_denied = matches!(status.as_u16(), 400 | 401 | 403);
        return Err(if is_denied { denied(message) } else { unavailable(message) });
    };
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let stated = json["expires_in"].as_u64().map(Duration::from_secs);
    let lifetime = stated.or_else(|| expiry_of(text)?.checked_sub(now)).unwrap_or(LIFETIME_DEFAULT);
    let lifetime = lifetime.clamp(Duration::from_secs(1), LIFETIME_MAX);
    Ok((
        Token { text: text.to_owned(), expires_at_ms: (now + lifetime).as_millis() as u64 },
        lifetime,
    ))
}

/// Returns the `exp` claim, if the token is a JWT. Kafka verifies the token, so we do not.
fn expiry_of(token: &str) -> Option<Duration> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64().map(Duration::from_secs)
}

fn denied(message: String) -> BackendError {
    BackendError { kind: ErrorKind::Denied, message }
}
