//! Every way to say no, with its status and its stable code. `docs/api.md` lists them.

use millrace_core::{Code, Refusal};

use super::{Reply, write_all, write_string};

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) status: u16,
    pub(crate) code: &'static str,
    pub(crate) message: String,
    headers: &'static [(&'static str, &'static str)],
    header: Option<(&'static str, String)>,
}

impl Failure {
    pub(crate) fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        let headers: &[_] = if matches!(status, 429 | 503) { &[("Retry-After", "1")] } else { &[] };
        Self { status, code, message: message.into(), headers, header: None }
    }

    /// `Basic` is not offered: a browser would prompt for it, and then send it for any page.
    pub(crate) fn unauthorized(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(401, code, message).with_headers(&[("WWW-Authenticate", "Bearer")])
    }

    pub(crate) fn overloaded(message: impl Into<String>) -> Self {
        Self::new(503, "overloaded", message)
    }

    pub(super) fn with_headers(self, headers: &'static [(&'static str, &'static str)]) -> Self {
        Self { headers, ..self }
    }

    pub(super) fn with_header(self, name: &'static str, value: String) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    /// The code with which a WebSocket that has no other way to report it is closed.
    pub(crate) fn close_code(&self) -> u16 {
        4000 + self.status
    }

    pub(crate) fn write_json(&self, out: &mut Vec<u8>) {
        out.push(b'{');
        self.write_members(out);
        out.push(b'}');
    }

    pub(super) fn write_members(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(br#""error":"#);
        write_string(out, &self.message);
        write_all(out, &[r#","code":""#, self.code, "\""]);
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let (status, code) = match refusal.code {
            Code::InvalidJson => (400, "invalid_json"),
            Code::InvalidEvent => (400, "invalid_event"),
            Code::InvalidParameter => (400, "invalid_parameter"),
            Code::Unsupported => (400, "unsupported"),
            Code::Forbidden => (403, "forbidden"),
            Code::UnknownDelivery => (404, "unknown_delivery"),
            Code::ReplyTimeout => (408, "reply_timeout"),
            Code::Conflict => (409, "conflict"),
            Code::TooLarge => (413, "too_large"),
            Code::TopicLimit => (429, "topic_limit"),
            Code::LimitReached => (429, "limit_reached"),
            Code::RateLimited => (429, "rate_limited"),
            Code::QuotaExceeded => (429, "quota_exceeded"),
            Code::BacklogFull => (429, "backlog_full"),
            Code::StorageFailed => (500, "storage_failed"),
            Code::StorageDamaged => (500, "storage_damaged"),
            Code::BackendUnavailable => (503, "backend_unavailable"),
            Code::BackendDenied => (503, "backend_denied"),
            Code::ClusterUnavailable => (503, "cluster_unavailable"),
            Code::Draining => (503, "draining"),
            Code::DiskFull => (507, "disk_full"),
            Code::RetentionFull => (507, "retention_full"),
        };
        Self::new(status, code, refusal.message)
    }
}

impl From<millrace_proto_http::Error> for Failure {
    fn from(error: millrace_proto_http::Error) -> Self {
        let code = if error.status() == 413 { "too_large" } else { error.code() };
        Self::new(error.status(), code, error.to_string())
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        let mut body = Vec::new();
        failure.write_json(&mut body);
        Self {
            headers: failure.headers,
            header: failure.header,
            ..Self::json(failure.status, body)
        }
    }
}
