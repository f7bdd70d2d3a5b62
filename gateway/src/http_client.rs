//! Calls to servers that a client has named.
//!
//! Every connection goes to an address that the allowlist has just passed, so a name that later
//! resolves elsewhere gains nothing. No redirect is followed, and no proxy is used.

use std::cell::OnceCell;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{HttpConnector, dns};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use ipnet::IpNet;
use millrace_core::{ApiError, ErrorCode};
use tokio::time::{Instant, timeout, timeout_at};

use crate::stats::Stats;

const URL_BYTES_MAX: usize = 2048;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// This is below the five seconds after which many servers close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// A longer response body is treated as empty.
const ANSWER_BYTES_MAX: usize = 1 << 20;

/// The hosts and networks that the broker may call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowlist {
    hosts: Vec<String>,
    blocks: Vec<IpNet>,
}

impl Allowlist {
    /// Parses a list in which each item is a CIDR block, an address or a host name.
    pub fn parse<'a>(items: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut list = Self::default();
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        for item in items {
            match item.parse().ok().or(literal(item).map(IpNet::from)) {
                Some(block) => list.blocks.push(block),
                None => list.hosts.push(item.bytes().all(is_legal).then(|| normalize(item))?),
            }
        }
        Some(list)
    }

    /// Whether nothing may be called.
    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.blocks.is_empty()
    }

    fn has(&self, address: IpAddr) -> bool {
        self.blocks.iter().any(|block| block.contains(&address.to_canonical()))
    }

    /// Returns the addresses of `host` that may be called, and fails if there are none.
    async fn resolve(&self, host: &str) -> anyhow::Result<Vec<SocketAddr>> {
        let is_named = self.hosts.contains(&normalize(host));
        ensure!(is_named || !self.blocks.is_empty(), not_allowed(host));
        let found: Vec<_> = match literal(host) {
            Some(address) => vec![SocketAddr::new(address, 0)],
            None => {
                let lookup = timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host, 0))).await;
                lookup.ok().and_then(Result::ok).into_iter().flatten().collect()
            }
        };
        ensure!(!is_named || !found.is_empty(), "cannot resolve {host:?}");
        let allowed = Vec::from_iter(found.into_iter().filter(|it| is_named || self.has(it.ip())));
        ensure!(!allowed.is_empty(), not_allowed(host));
        Ok(allowed)
    }
}

fn literal(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn normalize(host: &str) -> String {
    host.trim_end_matches('.').to_ascii_lowercase()
}

fn not_allowed(host: &str) -> String {
    format!("millrace.webhook.allow lists neither {host:?} nor an address of it")
}

#[derive(Clone)]
struct Resolver(Arc<Allowlist>);

impl tower::Service<dns::Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = anyhow::Error;
    type Future = Pin<Box<dyn Future<Output = anyhow::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut TaskContext<'_>) -> Poll<anyhow::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, host: dns::Name) -> Self::Future {
        let allowed = Arc::clone(&self.0);
        Box::pin(async move { allowed.resolve(host.as_str()).await.map(Vec::into_iter) })
    }
}

type Pool = Client<HttpsConnector<HttpConnector<Resolver>>, Full<Bytes>>;

/// Calls webhooks and workers, within the allowlist.
pub struct HttpClient {
    allowed: Arc<Allowlist>,
    stats: Arc<Stats>,
    /// It is created at the first call, because that reads the system's certificate authorities.
    pool: OnceCell<Pool>,
}

impl HttpClient {
    pub(crate) fn new(allowed: Allowlist, stats: Arc<Stats>) -> Self {
        Self { allowed: Arc::new(allowed), stats, pool: OnceCell::new() }
    }

    /// Refuses a URL that could not be called. `field` names it in the error.
    pub async fn check(&self, field: &str, url: &str) -> Result<(), ApiError> {
        let is_valid = |uri: &Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.authority().is_some_and(|it| {
                    let rest = it.as_str().strip_prefix(it.host());
                    !it.host().is_empty()
                        && rest.is_some_and(|r| r.is_empty() || it.port().is_some())
                })
        };
        let uri = url.parse().ok().filter(|uri| is_valid(uri) && url.len() <= URL_BYTES_MAX);
        let uri = uri.ok_or_else(|| {
            ApiError::parameter(format!(
                "{field} must make an http or https URL without a login, of at most {URL_BYTES_MAX} bytes"
            ))
        })?;
        let host = uri.host().unwrap_or_default();
        // A listed name need not resolve yet.
        if self.allowed.hosts.contains(&normalize(host)) || self.allowed.resolve(host).await.is_ok()
        {
            return Ok(());
        }
        self.stats.calls_refused.add(1);
        Err(ApiError::new(ErrorCode::AddressNotAllowed, not_allowed(host)))
    }

    /// Makes a call. It fails only if no response comes; any status is a success.
    pub async fn call(
        &self,
        request: Request<Vec<u8>>,
        time_limit: Duration,
    ) -> anyhow::Result<Response<Bytes>> {
        let request = request.map(Full::from);
        // The connector asks the resolver only about names.
        let host = request.uri().host().unwrap_or_default();
        if literal(host).is_some_and(|address| !self.allowed.has(address)) {
            self.stats.calls_refused.add(1);
            return Err(anyhow!(not_allowed(host)));
        }
        let deadline = Instant::now() + time_limit;
        let answer = timeout_at(deadline, self.pool().request(request)).await;
        let (head, body) = answer.context("no answer came in time")??.into_parts();
        let body = timeout_at(deadline, Limited::new(body, ANSWER_BYTES_MAX).collect());
        let body = body.await.ok().and_then(Result::ok).unwrap_or_default();
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    fn pool(&self) -> &Pool {
        self.pool.get_or_init(|| {
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            #[allow(
                deprecated,
                reason = "ring has no post-quantum key exchange, but builds without cmake"
            )]
            let provider = Arc::new(rustls::crypto::ring::default_provider());
            let tls = rustls::ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .expect("ring has suites for the default versions");
            let tls = tls.with_root_certificates(roots).with_no_client_auth();
            let mut tcp = HttpConnector::new_with_resolver(Resolver(Arc::clone(&self.allowed)));
            tcp.enforce_http(false);
            tcp.set_nodelay(true);
            let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .build(connector.enable_http1().wrap_connector(tcp))
        })
    }
}
