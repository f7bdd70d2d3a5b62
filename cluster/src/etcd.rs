//! etcd 3.4 and later, through the JSON gateway on its client port. Keys and values travel in base64,
//! 64-bit numbers as strings, and a field with its default value is left out.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{StatusCode, Uri};
use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::TlsConfig;

use super::meta::{Change, Entry, Lease, MetaStore, Revision};
use super::{Status, lock};

const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const PAGE_KEYS: usize = 2000;

/// How to reach etcd. Not `Debug`.
pub struct Etcd {
    endpoints: Vec<String>,
    /// Moves on whenever one fails.
    turn: AtomicUsize,
    agent: Agent,
    login: Option<Value>,
    token: Mutex<Option<String>>,
    /// No namespace has a colon, so none is the start of another's keys.
    root: String,
    status: Arc<Status>,
}

impl Etcd {
    /// Calls nobody yet.
    pub fn new(
        endpoints: &[Uri],
        login: Option<(&str, &str)>,
        tls: TlsConfig,
        namespace: &str,
        status: Arc<Status>,
    ) -> Self {
        let agent =
            Agent::config_builder().tls_config(tls).proxy(None).timeout_connect(Some(CALL_TIMEOUT));
        Self {
            endpoints: endpoints
                .iter()
                .map(|url| url.to_string().trim_end_matches('/').to_owned())
                .collect(),
            turn: AtomicUsize::new(0),
            agent: agent.http_status_as_error(false).max_redirects(0).build().into(),
            login: login.map(|(name, password)| json!({"name": name, "password": password})),
            token: Mutex::default(),
            root: format!("/millrace/{namespace}:"),
            status,
        }
    }

    fn post(
        &self,
        path: &str,
        body: &Value,
        token: Option<&str>,
        time: Duration,
    ) -> Result<(StatusCode, impl Read + use<>)> {
        let turn = self.turn.load(Relaxed);
        let endpoint = &self.endpoints[turn % self.endpoints.len()];
        let request = self
            .agent
            .post(format!("{endpoint}/v3/{path}"))
            .config()
            .timeout_global(Some(time))
            .build();
        // A member that is cut off from the others would otherwise keep a watch open, and silent.
        let request = request.header("Grpc-Metadata-hasleader", "true");
        let request = token
            .into_iter()
            .fold(request, |request, token| request.header("Authorization", token));
        self.status.stats.meta_requests.count_shared();
        let response = request.send(body.to_string());
        if !response.as_ref().is_ok_and(|response| !response.status().is_server_error()) {
            let _ = self.turn.compare_exchange(turn, turn + 1, Relaxed, Relaxed);
        }
        let response = response.with_context(|| format!("etcd at {endpoint} does not answer"))?;
        Ok((response.status(), response.into_body().into_reader()))
    }

    fn token(&self) -> Result<Option<String>> {
        let Some(login) = &self.login else { return Ok(None) };
        if let Some(token) = &*lock(&self.token) {
            return Ok(Some(token.clone()));
        }
        let answer = parse(self.post("auth/authenticate", login, None, CALL_TIMEOUT)?.1)?;
        let token = answer["token"].as_str().context("etcd gave no token")?;
        Ok(Some(lock(&self.token).insert(token.to_owned()).clone()))
    }

    fn call(&self, path: &str, body: &Value) -> Result<Value> {
        let attempt = || self.post(path, body, self.token()?.as_deref(), CALL_TIMEOUT);
        let outcome = attempt().and_then(|(status, answer)| {
            // A token runs out, and does not outlive a restart or a change of the users.
            if status.is_client_error() && lock(&self.token).take().is_some() {
                return parse(attempt()?.1);
            }
            parse(answer)
        });
        outcome.inspect_err(|_| self.status.stats.meta_faults.count_shared())
    }

    fn key(&self, key: &str) -> String {
        STANDARD.encode(format!("{}{key}", self.root))
    }

    /// No text has this byte.
    fn end_of(&self, prefix: &str) -> String {
        STANDARD.encode([self.root.as_bytes(), prefix.as_bytes(), &[0xff]].concat())
    }

    fn entry(&self, pair: &Value) -> Result<Entry> {
        let bytes = |field: &str| STANDARD.decode(pair[field].as_str().unwrap_or_default());
        let key = String::from_utf8_lossy(&bytes("key")?)
            .get(self.root.len()..)
            .unwrap_or_default()
            .to_owned();
        Ok(Entry {
            key,
            value: bytes("value")?,
            created: number(&pair["create_revision"]),
            modified: number(&pair["mod_revision"]),
        })
    }
}

impl MetaStore for Etcd {
    fn list(&self, prefix: &str) -> Result<(Vec<Entry>, Revision)> {
        let (mut entries, mut revision) = (Vec::<Entry>::new(), 0);
        loop {
            let from =
                entries.last().map_or_else(|| prefix.to_owned(), |last| format!("{}\0", last.key));
            let range = json!({"key": self.key(&from), "range_end": self.end_of(prefix), "limit": PAGE_KEYS, "revision": revision});
            let page = self.call("kv/range", &range)?;
            if revision == 0 {
                revision = number(&page["header"]["revision"]);
            }
            for pair in items(&page["kvs"]) {
                entries.push(self.entry(pair)?);
            }
            if page["more"] != true {
                return Ok((entries, revision));
            }
        }
    }

    fn commit(
        &self,
        fences: &[(String, Revision)],
        changes: &[Change],
    ) -> Result<Option<Revision>> {
        let compare = |(key, created): &(String, Revision)| json!({"key": self.key(key), "target": "CREATE", "result": "EQUAL", "create_revision": created.to_string()});
        let operation = |change: &Change| match change {
            Change::Put(key, value, lease) => {
                let lease = lease.map_or(0, |lease| lease.0).to_string();
                json!({"request_put": {"key": self.key(key), "value": STANDARD.encode(value), "lease": lease}})
            }
            Change::Delete(prefix) => {
                json!({"request_delete_range": {"key": self.key(prefix), "range_end": self.end_of(prefix)}})
            }
        };
        let transaction = json!({
            "compare": Value::from_iter(fences.iter().map(compare)),
            "success": Value::from_iter(changes.iter().map(operation)),
        });
        let answer = self.call("kv/txn", &transaction)?;
        Ok((answer["succeeded"] == true).then(|| number(&answer["header"]["revision"])))
    }

    fn watch(
        &self,
        prefix: &str,
        after: Revision,
        time: Duration,
        on: &mut dyn FnMut(Vec<Entry>),
    ) -> Result<()> {
        let request = json!({"create_request": {"key": self.key(prefix), "range_end": self.end_of(prefix), "start_revision": (after + 1).to_string()}});
        let (began, (_, stream)) =
            (Instant::now(), self.post("watch", &request, self.token()?.as_deref(), time)?);
        for line in BufReader::new(stream).lines() {
            let news = match line {
                Err(error) if error.kind() == ErrorKind::TimedOut || began.elapsed() >= time => {
                    return Ok(());
                }
                line => parse(line?.as_bytes())?,
            };
            let news = &news["result"];
            ensure!(
                news["canceled"] != true,
                "etcd ended the watch, as it does after compacting: {}",
                news["cancel_reason"]
            );
            ensure!(
                number(&news["header"]["revision"]) >= after,
                "etcd has gone back to an earlier revision"
            );
            on(items(&news["events"])
                .map(|event| self.entry(&event["kv"]))
                .collect::<Result<_>>()?);
        }
        bail!("etcd closed the watch")
    }

    fn grant(&self, time: Duration) -> Result<Lease> {
        let answer =
            self.call("lease/grant", &json!({"TTL": time.as_millis().div_ceil(1000) as u64}))?;
        Ok(Lease(number(&answer["ID"])))
    }

    fn renew(&self, lease: Lease) -> Result<bool> {
        Ok(number(
            &self.call("lease/keepalive", &json!({"ID": lease.0.to_string()}))?["result"]["TTL"],
        ) > 0)
    }

    fn revoke(&self, lease: Lease) -> Result<()> {
        self.call("lease/revoke", &json!({"ID": lease.0.to_string()})).map(drop)
    }
}

/// An error comes as `message`, or within a stream as `error`.
fn parse(answer: impl Read) -> Result<Value> {
    let answer: Value =
        serde_json::from_reader(BufReader::new(answer)).context("the answer is not etcd's")?;
    match answer["message"].as_str().or(answer["error"]["message"].as_str()) {
        Some(message) => bail!("etcd says {message:?}"),
        None => Ok(answer),
    }
}

fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
