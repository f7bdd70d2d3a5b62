//! A client for etcd 3.4 and later, through the JSON gateway on its client port. Keys and values
//! travel in base64, 64-bit numbers as strings, and a field with its default value is left out.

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

/// An etcd client. It is not `Debug`, because it holds a password.
pub struct Etcd {
    endpoints: Vec<String>,
    /// Selects the endpoint in use, and advances whenever that one fails.
    endpoint_index: AtomicUsize,
    agent: Agent,
    login: Option<Value>,
    token: Mutex<Option<String>>,
    /// The prefix of all our keys. It ends in a colon, which no namespace contains, so one
    /// namespace's prefix is never the start of another's.
    root: String,
    status: Arc<Status>,
}

impl Etcd {
    /// Creates a client without connecting.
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
            endpoint_index: AtomicUsize::new(0),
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
        timeout: Duration,
    ) -> Result<(StatusCode, impl Read + use<>)> {
        let endpoint_index = self.endpoint_index.load(Relaxed);
        let endpoint = &self.endpoints[endpoint_index % self.endpoints.len()];
        let request = self
            .agent
            .post(format!("{endpoint}/v3/{path}"))
            .config()
            .timeout_global(Some(timeout))
            .build();
        // Without this header, an etcd member that has lost its leader would keep a watch open and
        // silent.
        let request = request.header("Grpc-Metadata-hasleader", "true");
        let request = token
            .into_iter()
            .fold(request, |request, token| request.header("Authorization", token));
        self.status.stats.meta_requests.count_shared();
        let response = request.send(body.to_string());
        if !response.as_ref().is_ok_and(|response| !response.status().is_server_error()) {
            let _ = self.endpoint_index.compare_exchange(
                endpoint_index,
                endpoint_index + 1,
                Relaxed,
                Relaxed,
            );
        }
        let response = response.with_context(|| format!("etcd at {endpoint} does not answer"))?;
        Ok((response.status(), response.into_body().into_reader()))
    }

    fn token(&self) -> Result<Option<String>> {
        let Some(login) = &self.login else { return Ok(None) };
        if let Some(token) = &*lock(&self.token) {
            return Ok(Some(token.clone()));
        }
        let response = parse(self.post("auth/authenticate", login, None, CALL_TIMEOUT)?.1)?;
        let token = response["token"].as_str().context("etcd gave no token")?;
        Ok(Some(lock(&self.token).insert(token.to_owned()).clone()))
    }

    fn call(&self, path: &str, body: &Value) -> Result<Value> {
        let attempt = || self.post(path, body, self.token()?.as_deref(), CALL_TIMEOUT);
        let result = attempt().and_then(|(status, response)| {
            // A token expires, and is also invalid after a restart or a change of the users.
            if status.is_client_error() && lock(&self.token).take().is_some() {
                return parse(attempt()?.1);
            }
            parse(response)
        });
        result.inspect_err(|_| self.status.stats.meta_errors.count_shared())
    }

    fn encode_key(&self, key: &str) -> String {
        STANDARD.encode(format!("{}{key}", self.root))
    }

    /// Returns the end of the range of keys with this prefix. UTF-8 never contains the byte 0xff.
    fn range_end(&self, prefix: &str) -> String {
        STANDARD.encode([self.root.as_bytes(), prefix.as_bytes(), &[0xff]].concat())
    }

    fn decode_entry(&self, pair: &Value) -> Result<Entry> {
        let bytes = |field: &str| STANDARD.decode(pair[field].as_str().unwrap_or_default());
        let key = String::from_utf8_lossy(&bytes("key")?)
            .get(self.root.len()..)
            .unwrap_or_default()
            .to_owned();
        Ok(Entry {
            key,
            value: bytes("value")?,
            create_revision: number(&pair["create_revision"]),
            mod_revision: number(&pair["mod_revision"]),
        })
    }
}

impl MetaStore for Etcd {
    fn list(&self, prefix: &str) -> Result<(Vec<Entry>, Revision)> {
        let (mut entries, mut revision) = (Vec::<Entry>::new(), 0);
        loop {
            let from =
                entries.last().map_or_else(|| prefix.to_owned(), |last| format!("{}\0", last.key));
            let range = json!({"key": self.encode_key(&from), "range_end": self.range_end(prefix), "limit": PAGE_KEYS, "revision": revision});
            let page = self.call("kv/range", &range)?;
            if revision == 0 {
                revision = number(&page["header"]["revision"]);
            }
            for pair in items(&page["kvs"]) {
                entries.push(self.decode_entry(pair)?);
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
        let compare = |(key, create_revision): &(String, Revision)| json!({"key": self.encode_key(key), "target": "CREATE", "result": "EQUAL", "create_revision": create_revision.to_string()});
        let operation = |change: &Change| match change {
            Change::Put(key, value, lease) => {
                let lease = lease.map_or(0, |lease| lease.0).to_string();
                json!({"request_put": {"key": self.encode_key(key), "value": STANDARD.encode(value), "lease": lease}})
            }
            Change::Delete(prefix) => {
                json!({"request_delete_range": {"key": self.encode_key(prefix), "range_end": self.range_end(prefix)}})
            }
        };
        let transaction = json!({
            "compare": Value::from_iter(fences.iter().map(compare)),
            "success": Value::from_iter(changes.iter().map(operation)),
        });
        let response = self.call("kv/txn", &transaction)?;
        Ok((response["succeeded"] == true).then(|| number(&response["header"]["revision"])))
    }

    fn watch(
        &self,
        prefix: &str,
        after: Revision,
        timeout: Duration,
        on_changes: &mut dyn FnMut(Vec<Entry>),
    ) -> Result<()> {
        let request = json!({"create_request": {"key": self.encode_key(prefix), "range_end": self.range_end(prefix), "start_revision": (after + 1).to_string()}});
        let (started_at, (_, stream)) =
            (Instant::now(), self.post("watch", &request, self.token()?.as_deref(), timeout)?);
        for line in BufReader::new(stream).lines() {
            let message = match line {
                Err(error)
                    if error.kind() == ErrorKind::TimedOut || started_at.elapsed() >= timeout =>
                {
                    return Ok(());
                }
                line => parse(line?.as_bytes())?,
            };
            let message = &message["result"];
            ensure!(
                message["canceled"] != true,
                "etcd ended the watch, as it does after compacting: {}",
                message["cancel_reason"]
            );
            ensure!(
                number(&message["header"]["revision"]) >= after,
                "etcd has gone back to an earlier revision"
            );
            on_changes(
                items(&message["events"])
                    .map(|event| self.decode_entry(&event["kv"]))
                    .collect::<Result<_>>()?,
            );
        }
        bail!("etcd closed the watch")
    }

    fn grant(&self, ttl: Duration) -> Result<Lease> {
        let response =
            self.call("lease/grant", &json!({"TTL": ttl.as_millis().div_ceil(1000) as u64}))?;
        Ok(Lease(number(&response["ID"])))
    }

    fn keepalive(&self, lease: Lease) -> Result<bool> {
        Ok(number(
            &self.call("lease/keepalive", &json!({"ID": lease.0.to_string()}))?["result"]["TTL"],
        ) > 0)
    }

    fn revoke(&self, lease: Lease) -> Result<()> {
        self.call("lease/revoke", &json!({"ID": lease.0.to_string()})).map(drop)
    }
}

/// Parses a response. An error comes as `message`, or within a stream as `error`.
fn parse(response: impl Read) -> Result<Value> {
    let response: Value = serde_json::from_reader(BufReader::new(response))
        .context("the response is not from etcd")?;
    match response["message"].as_str().or(response["error"]["message"].as_str()) {
        Some(message) => bail!("etcd returned the error {message:?}"),
        None => Ok(response),
    }
}

fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
