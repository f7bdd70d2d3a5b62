//! A blocking HTTP client for a broker. A response that is not a success becomes an error.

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

/// Limits each step up to the response's head. The body has no limit, since a feed never ends.
const STEP_TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));

/// The options that say how to connect to a broker. Not `Debug`, since it holds a token.
#[derive(clap::Args)]
pub(super) struct ConnectArgs {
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
struct ErrorBody {
    error: String,
}

impl Broker {
    pub(super) fn new(connect: &ConnectArgs) -> Result<Self> {
        let url = connect.url.trim_end_matches('/');
        let identity = connect.cert.as_deref().zip(connect.key.as_deref());
        let tls = match url.parse::<Uri>().ok().as_ref().and_then(Uri::scheme_str) {
            Some("https") => tls::client_config(connect.ca.as_deref(), identity)?,
            Some("http") if connect.ca.is_none() && connect.cert.is_none() => TlsConfig::default(),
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
        let token = connect.token.clone().filter(|token| !token.trim().is_empty());
        Ok(Self { agent: config.build().into(), url: url.to_owned(), token })
    }

    fn with_token<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {}", token.trim())),
            None => request,
        }
    }

    /// Publishes one CloudEvent and returns the body of the response.
    pub(super) fn publish(&self, topic: &str, event: &str) -> Result<String> {
        let request = self.with_token(self.agent.post(format!("{}/events/publish", self.url)));
        let request = request.query("topic", topic).content_type("application/cloudevents+json");
        self.check_response(request.send(event))?.read_to_string().context("cannot read the answer")
    }

    /// Opens a feed of server-sent events.
    pub(super) fn feed(&self, topic: &str) -> Result<impl BufRead + use<>> {
        let request = self.with_token(self.agent.get(format!("{}/feed", self.url)));
        let request = request.query("topic", topic).header("accept", "text/event-stream");
        let body = self.check_response(request.call())?;
        ensure!(body.mime_type() == Some("text/event-stream"), "{} sent no feed", self.url);
        Ok(BufReader::new(body.into_reader()))
    }

    fn check_response(&self, result: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let response = result.map_err(|error| {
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
            Ok(ErrorBody { error }) => bail!("the broker refused: {error} ({status})"),
            Err(_) => bail!("{} answered {status}", self.url),
        }
    }
}
