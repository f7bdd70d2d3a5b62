//! HTTP calls to a broker, with its refusals turned into errors.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::{Response, Uri};
use serde::Deserialize;
use ureq::{Agent, Body};

pub(super) const DEFAULT_URL: &str = "http://127.0.0.1:10105";

/// Applies to each step up to the head of the answer. A feed's body has no end to wait for.
const STEP_TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));

pub(super) struct Broker {
    agent: Agent,
    url: String,
}

#[derive(Deserialize)]
struct Refusal {
    error: String,
}

impl Broker {
    pub(super) fn at(url: &str) -> Result<Self> {
        let is_http = url.parse().is_ok_and(|url: Uri| url.scheme_str() == Some("http"));
        ensure!(is_http, "--url must be an http:// address such as {DEFAULT_URL}");
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(STEP_TIMEOUT)
            .timeout_send_body(STEP_TIMEOUT)
            .timeout_recv_response(STEP_TIMEOUT);
        Ok(Self { agent: config.build().into(), url: url.trim_end_matches('/').to_owned() })
    }

    /// Publishes one CloudEvent and returns the broker's answer.
    pub(super) fn publish(&self, topic: &str, event: &str) -> Result<String> {
        let request = self.agent.post(format!("{}/events/publish", self.url));
        let request = request.query("topic", topic).content_type("application/cloudevents+json");
        self.accepted(request.send(event))?.read_to_string().context("cannot read the answer")
    }

    /// Opens a feed of server-sent events.
    pub(super) fn feed(&self, topic: &str) -> Result<impl BufRead + use<>> {
        let request = self.agent.get(format!("{}/feed", self.url));
        let request = request.query("topic", topic).header("accept", "text/event-stream");
        let body = self.accepted(request.call())?;
        ensure!(body.mime_type() == Some("text/event-stream"), "{} sent no feed", self.url);
        Ok(BufReader::new(body.into_reader()))
    }

    fn accepted(&self, outcome: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let response = outcome.with_context(|| format!("no answer from {}", self.url))?;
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
