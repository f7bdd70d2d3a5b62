//! HTTP calls to a broker, with its refusals turned into errors.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::{Response, Uri};
use serde::Deserialize;
use ureq::tls::TlsConfig;
use ureq::{Agent, Body, RequestBuilder};

use crate::tls;

const DEFAULT_URL: &str = "http://127.0.0.1:10105";

/// Applies to each step up to the head of the answer. A feed's body has no end to wait for.
const STEP_TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));

/// How to reach a broker. Not `Debug`: it holds a token.
#[derive(clap::Args)]
pub(super) struct Reach {
    /// The broker's address
    #[arg(long, default_value = DEFAULT_URL)]
    url: String,
    /// A token from the access file, or a JWT
    #[arg(long, env = "MILLRACE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The authorities that vouch for the broker, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A client certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

pub(super) struct Broker {
    agent: Agent,
    url: String,
    token: Option<String>,
}

#[derive(Deserialize)]
struct Refusal {
    error: String,
}

impl Broker {
    pub(super) fn at(reach: &Reach) -> Result<Self> {
        let url = reach.url.trim_end_matches('/');
        let identity = reach.cert.as_deref().zip(reach.key.as_deref());
        let tls = match url.parse::<Uri>().ok().as_ref().and_then(Uri::scheme_str) {
            Some("https") => tls::for_calls(reach.ca.as_deref(), identity)?,
            Some("http") if reach.ca.is_none() && reach.cert.is_none() => TlsConfig::default(),
            Some("http") => bail!("--ca and --cert need an https:// address as --url"),
            _ => bail!("--url must be an http:// or https:// address such as {DEFAULT_URL}"),
        };
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(STEP_TIMEOUT)
            .timeout_send_body(STEP_TIMEOUT)
            .timeout_recv_response(STEP_TIMEOUT);
        let token = reach.token.clone().filter(|token| !token.trim().is_empty());
        Ok(Self { agent: config.build().into(), url: url.to_owned(), token })
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        let value = self.token.iter().map(|token| format!("Bearer {}", token.trim()));
        value.fold(request, |request, value| request.header("authorization", value))
    }

    /// Publishes one CloudEvent and returns the broker's answer.
    pub(super) fn publish(&self, topic: &str, event: &str) -> Result<String> {
        let request = self.authorized(self.agent.post(format!("{}/events/publish", self.url)));
        let request = request.query("topic", topic).content_type("application/cloudevents+json");
        self.accepted(request.send(event))?.read_to_string().context("cannot read the answer")
    }

    /// Opens a feed of server-sent events.
    pub(super) fn feed(&self, topic: &str) -> Result<impl BufRead + use<>> {
        let request = self.authorized(self.agent.get(format!("{}/feed", self.url)));
        let request = request.query("topic", topic).header("accept", "text/event-stream");
        let body = self.accepted(request.call())?;
        ensure!(body.mime_type() == Some("text/event-stream"), "{} sent no feed", self.url);
        Ok(BufReader::new(body.into_reader()))
    }

    fn accepted(&self, outcome: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let response = outcome.map_err(|error| {
            let hint = match &error {
                ureq::Error::Protocol(_) => " (if it speaks TLS, use https://)",
                other if other.to_string().contains("certificate") => {
                    " (--ca names the authority to trust)"
                }
                _ => "",
            };
            anyhow::Error::new(error).context(format!("no answer from {}{hint}", self.url))
        })?;
        let (status, mut body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(body);
        }
        match serde_json::from_slice(&body.read_to_vec().unwrap_or_default()) {
            Ok(Refusal { error }) => bail!("the broker refused: {error} ({status})"),
            Err(_) => bail!("{} answered {status}", self.url),
        }
    }
}
