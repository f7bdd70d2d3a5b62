//! A complete HTTP response, and how an [`ApiError`] becomes one.

use millrace_core::{ApiError, ErrorCode};
use millrace_proto_http::Coding;
use serde_json::{Value, json};

use crate::json::write_error_members;

/// The content type of nearly all responses.
pub const JSON: &str = "application/json";

/// Renders an error in the way that a route's clients expect. The default is [`Response::of_error`].
pub type ErrorFormat = fn(ApiError) -> Response;

/// An HTTP response with its whole body.
pub struct Response {
    /// The status code.
    pub status: u16,
    /// The headers whose values are constant.
    pub headers: &'static [(&'static str, &'static str)],
    /// One more header, whose value is computed.
    pub header: Option<(&'static str, String)>,
    /// The type of the body.
    pub content_type: &'static str,
    /// The body.
    pub body: Vec<u8>,
    /// The error that the response reports, which is then counted and audited.
    pub error: Option<ApiError>,
}

impl Response {
    /// Creates a response from encoded JSON.
    pub fn json(status: u16, body: Vec<u8>) -> Self {
        Self { status, headers: &[], header: None, content_type: JSON, body, error: None }
    }

    /// Creates a response from a value that prints as JSON.
    pub fn new(status: u16, body: impl ToString) -> Self {
        Self::json(status, body.to_string().into())
    }

    /// Creates a 200.
    pub fn ok(body: Value) -> Self {
        Self::new(200, body)
    }

    /// Creates a 200 whose body is `{"status": word}`.
    pub fn ok_status(word: &str) -> Self {
        Self::ok(json!({"status": word}))
    }

    /// Creates a 204.
    pub fn empty() -> Self {
        Self::json(204, Vec::new())
    }

    /// Renders an error in the broker's own format, `{"error": message, "code": name}`.
    pub fn of_error(error: ApiError) -> Self {
        let mut body = vec![b'{'];
        write_error_members(&mut body, &error);
        body.push(b'}');
        Self::json(error.status(), body).with_error(error)
    }

    /// Marks the response as reporting `error`, and adds the headers that go with its code.
    pub fn with_error(self, error: ApiError) -> Self {
        let headers: &[_] = match (error.status(), error.code) {
            // `Basic` is not offered: a browser would prompt for it, and then send it for any page.
            (401, _) => &[("WWW-Authenticate", "Bearer")],
            (429 | 503, _) => &[("Retry-After", "1")],
            (_, ErrorCode::UnsupportedContentEncoding) => &[("Accept-Encoding", Coding::ACCEPTED)],
            (_, ErrorCode::UpgradeRequired) => {
                &[("Upgrade", "websocket"), ("Sec-WebSocket-Version", "13")]
            }
            _ => &[],
        };
        Self { headers, error: Some(error), ..self }
    }

    /// Adds the `after` with which the client asks for a listing's next page, if there is one.
    pub(crate) fn with_next_page(self, after: Option<impl ToString>) -> Self {
        Self { header: after.map(|after| ("Next-After", after.to_string())), ..self }
    }
}
