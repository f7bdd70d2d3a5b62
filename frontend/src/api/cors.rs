//! Which web pages may send requests, and the headers that tell a browser so.

use millrace_core::{ApiError, ErrorCode};
use millrace_proto_http::Head;

use crate::config::{Config, Port};
use crate::response::Response;

/// Refuses a request from a page that this server did not serve, unless its origin is listed.
pub(super) fn check_origin(config: &Config, port: Port, head: &Head<'_>) -> Result<(), ApiError> {
    if !is_foreign(head) || allowed_origin(config, port, head).is_some() {
        return Ok(());
    }
    let origin = text(head, "origin").unwrap_or("unknown");
    let message = format!("the page's origin, {origin:?}, is not in millrace.cors.origins");
    Err(ApiError::new(ErrorCode::OriginNotAllowed, message))
}

/// The origin to name in `Access-Control-Allow-Origin`, if the request has one that is listed.
pub(crate) fn allowed_origin<'a>(config: &Config, port: Port, head: &Head<'a>) -> Option<&'a str> {
    let origin = text(head, "origin").filter(|_| port != Port::Admin)?;
    config
        .cors_origins
        .iter()
        .any(|listed| listed == "*" || listed.eq_ignore_ascii_case(origin))
        .then_some(origin)
}

pub(super) fn preflight() -> Response {
    let headers = &[
        ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
        ("Access-Control-Allow-Headers", "*, Authorization"),
        ("Access-Control-Max-Age", "600"),
    ];
    Response { headers, ..Response::json(200, b"{}".into()) }
}

fn text<'a>(head: &Head<'a>, name: &str) -> Option<&'a str> {
    head.header(name).map(|value| std::str::from_utf8(value).unwrap_or_default())
}

/// Whether a browser sent the request for a page that this server did not serve.
fn is_foreign(head: &Head<'_>) -> bool {
    // A webhook sender such as Azure Event Grid puts its own name in `Origin`, but without the
    // scheme that a page's origin has.
    let is_of_page = |origin: &&str| origin.contains("://") || matches!(*origin, "" | "null");
    match text(head, "origin").filter(is_of_page) {
        Some(origin) => {
            let authority = origin.split_once("://").map(|(_, authority)| authority);
            !authority
                .zip(text(head, "host"))
                .is_some_and(|(authority, host)| authority.eq_ignore_ascii_case(host))
        }
        // An image or script tag sends no origin, and a poll made by one would still consume
        // deliveries.
        None => {
            text(head, "sec-fetch-site") == Some("cross-site")
                && text(head, "sec-fetch-dest") != Some("document")
        }
    }
}
