//! The result codes and the error formats of the legacy HTTP protocols.

use millrace_core::{ApiError, ErrorCode};
use millrace_frontend::Response;
use millrace_gateway::payload::unix_ms;
use serde_json::{Value, json};

/// The `retCode` of the legacy HTTP protocols. `docs/eventmesh.md` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RetCode {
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
    /// Returns the members that every response in these protocols has.
    pub(super) fn with_message(self, message: &str) -> Value {
        json!({"retCode": self as u8, "retMsg": message, "resTime": unix_ms()})
    }

    /// The error format of `/eventmesh/*`. The code is `self`, unless a more specific one applies.
    pub(super) fn json_error(self, error: ApiError) -> Response {
        let mut body = self.for_error(&error).with_message(&error.message);
        (body["error"], body["code"]) = (json!(error.message), json!(error.code.name()));
        Response::new(error.status(), body).with_error(error)
    }

    /// The error format of the 1.x form protocol, whose SDK reads the body only if the status is a
    /// success.
    pub(super) fn form_error(self, error: ApiError) -> Response {
        let status = if error.is_denial() { error.status() } else { 200 };
        Response::new(status, self.for_error(&error).with_message(&error.message)).with_error(error)
    }

    fn for_error(self, error: &ApiError) -> Self {
        match (error.status(), error.code) {
            _ if self == Self::BadCode => self,
            (400, _) => Self::BadBody,
            (401 | 403, _) => Self::Denied,
            (413, _) => Self::TooLarge,
            (429, _) => Self::RateLimited,
            (_, ErrorCode::ReplyTimeout) => Self::NoReply,
            (_, ErrorCode::Overloaded) => Self::Overloaded,
            _ => self,
        }
    }
}
