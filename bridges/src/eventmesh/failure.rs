//! Responses, and how each protocol says no.

use millrace_core::ApiError;
use serde_json::{Value, json};

use super::payload::unix_ms;

/// A refusal, before it is put in any protocol's words.
#[derive(Clone, Debug)]
pub struct Failure {
    /// As HTTP would have it.
    pub status: u16,
    /// Stable, for programs.
    pub code: &'static str,
    /// For people.
    pub message: String,
}

impl Failure {
    pub(super) fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    pub(super) fn parameter(message: impl Into<String>) -> Self {
        ApiError::parameter(message).into()
    }

    pub(super) fn forbidden(message: impl Into<String>) -> Self {
        Self::new(403, "forbidden", message)
    }

    pub(super) fn is_denial(&self) -> bool {
        matches!(self.status, 401 | 403)
    }
}

impl From<ApiError> for Failure {
    fn from(refusal: ApiError) -> Self {
        let (status, code) = refusal.code.status_and_name();
        Self::new(status, code, refusal.message)
    }
}

/// A whole HTTP response, whose body is JSON.
pub struct Response {
    /// Its status.
    pub status: u16,
    /// Its body.
    pub body: Vec<u8>,
    /// What it stands for, if that is a refusal.
    pub failure: Option<Failure>,
}

impl Response {
    pub(super) fn new(status: u16, body: impl ToString) -> Self {
        Self { status, body: body.to_string().into(), failure: None }
    }

    pub(super) fn ok(body: Value) -> Self {
        Self::new(200, body)
    }

    pub(super) fn status(word: &str) -> Self {
        Self::ok(json!({"status": word}))
    }

    /// Also what a handler returns once it has answered with a stream.
    pub(super) fn empty() -> Self {
        Self::new(204, "")
    }
}

/// The `retCode` of the old HTTP protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "docs/eventmesh.md lists them")]
pub enum RetCode {
    Success = 0,
    Overloaded = 1,
    BadCode = 2,
    RequestFailed = 3,
    NoReply = 4,
    BadBody = 7,
    TooLarge = 8,
    PublishFailed = 15,
    Internal = 18,
    SubscribeFailed = 19,
    UnsubscribeFailed = 20,
    HeartbeatFailed = 21,
    Denied = 22,
    RateLimited = 23,
}

impl RetCode {
    /// What every answer in those protocols has.
    pub(super) fn with_message(self, message: &str) -> Value {
        json!({"retCode": self as u8, "retMsg": message, "resTime": unix_ms()})
    }

    fn or_more_exact(self, failure: &Failure) -> Self {
        match (failure.status, failure.code) {
            _ if self == Self::BadCode => self,
            (400, _) => Self::BadBody,
            (401 | 403, _) => Self::Denied,
            (413, _) => Self::TooLarge,
            (429, _) => Self::RateLimited,
            (_, "reply_timeout") => Self::NoReply,
            (_, "overloaded") => Self::Overloaded,
            _ => self,
        }
    }
}

/// The shape of a protocol's errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// The broker's own.
    Plain,
    /// `/eventmesh/*`, with the code for a failure that has none more exact.
    Legacy(RetCode),
    /// The 1.x form protocol, likewise.
    Form(RetCode),
    /// The A2A gateway's REST routes.
    Gateway,
    /// The public A2A protocol, before a request's id is known.
    JsonRpc,
}

pub(super) const INVALID_REQUEST: i32 = -32600;
pub(super) const INTERNAL_ERROR: i32 = -32603;

/// `id` is JSON.
pub(super) fn rpc_error(id: &str, code: i32, message: &str) -> String {
    let error = json!({"code": code, "message": message});
    format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#)
}

impl Dialect {
    /// Says no.
    pub fn refuse(self, failure: Failure) -> Response {
        let Failure { status, code, ref message } = failure;
        let response = match self {
            Self::Plain => Response::new(status, json!({"error": message, "code": code})),
            Self::Legacy(ret) => {
                let mut body = ret.or_more_exact(&failure).with_message(message);
                (body["error"], body["code"]) = (json!(message), json!(code));
                Response::new(status, body)
            }
            Self::Form(ret) => {
                // The 1.x SDK reads the body only of a success.
                let status = if failure.is_denial() { status } else { 200 };
                Response::new(status, ret.or_more_exact(&failure).with_message(message))
            }
            Self::Gateway => {
                let word = match status {
                    400 => "bad_request",
                    401 => "unauthorized",
                    403 => "forbidden",
                    404 => "not_found",
                    _ => code,
                };
                Response::new(status, json!({"error": word, "message": message, "code": code}))
            }
            Self::JsonRpc => {
                let code = if status < 500 { INVALID_REQUEST } else { INTERNAL_ERROR };
                Response::new(status, rpc_error("null", code, message))
            }
        };
        Response { failure: Some(failure), ..response }
    }
}
