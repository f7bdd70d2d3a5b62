//! HTTP calls, through `ureq`.

use std::net::SocketAddr;

use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, Body};

use crate::{TIMEOUT, Value, parse, text};

/// Form-encodes a query value.
pub fn encode(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}

/// A client of one port.
#[derive(Clone)]
pub struct Client {
    /// The address that the client connects to.
    pub address: SocketAddr,
    pub(crate) authorization: Option<String>,
    agent: Agent,
}

impl Client {
    /// A client with connections of its own.
    pub fn new(address: SocketAddr) -> Self {
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(TIMEOUT)).build().new_agent();
        Self { address, authorization: None, agent }
    }

    /// Another client, whose calls and WebSockets all have this `Authorization`.
    pub fn with_authorization(&self, value: impl Into<String>) -> Self {
        Self { authorization: Some(value.into()), ..Self::new(self.address) }
    }

    /// Another client, which sends this bearer token.
    pub fn with_token(&self, token: &str) -> Self {
        self.with_authorization(format!("Bearer {token}"))
    }

    /// The URL of a path with its query.
    pub fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.address)
    }

    /// Sends a GET.
    #[track_caller]
    pub fn get(&self, target: &str) -> Reply {
        self.call("GET", target, &[], b"")
    }

    /// Posts some text or JSON.
    #[track_caller]
    pub fn post(&self, target: &str, body: impl ToString) -> Reply {
        self.call("POST", target, &[], body.to_string().as_bytes())
    }

    /// Sends any request.
    #[track_caller]
    pub fn call(&self, method: &str, target: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        match self.try_call(method, target, headers, body) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {target}: {error}"),
        }
    }

    /// Sends any request, and returns an error if the broker cannot be reached.
    pub fn try_call(
        &self,
        method: &str,
        target: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Reply, ureq::Error> {
        Reply::read(self.open(method, target, headers, body)?)
    }

    pub(crate) fn open(
        &self,
        method: &str,
        target: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Response<Body>, ureq::Error> {
        let request = Request::builder().method(method).uri(self.url(target));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request =
            self.authorization.iter().fold(request, |it, value| it.header("authorization", value));
        match method {
            "POST" | "PUT" => self.agent.run(request.body(body)?),
            _ => self.agent.run(request.body(())?),
        }
    }
}

/// A whole response.
#[derive(Debug)]
pub struct Reply {
    /// The status code.
    pub status: u16,
    /// The response headers.
    pub headers: HeaderMap,
    /// The body.
    pub text: String,
}

impl Reply {
    pub(crate) fn read(response: Response<Body>) -> Result<Self, ureq::Error> {
        let (head, body) = response.into_parts();
        let text = body.into_with_config().read_to_string()?;
        Ok(Self { status: head.status.as_u16(), headers: head.headers, text })
    }

    /// One header's value.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// The body, which must be JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        parse(&self.text)
    }

    /// Asserts the status.
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text);
        self
    }

    /// Asserts an error with this status and code, whose message contains `naming`.
    #[track_caller]
    pub fn refused(&self, status: u16, code: &str, naming: &str) {
        let body = self.json();
        assert_eq!((self.status, body["code"].as_str()), (status, Some(code)), "{body}");
        assert!(text(&body["error"]).contains(naming), "{body} does not name {naming}");
    }
}
