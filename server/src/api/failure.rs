//! Every way to say no, with its status and its stable code. `docs/api.md` lists them.

use millrace_bridges::eventmesh::{self, Dialect};
use millrace_core::ApiError;
use millrace_proto_http::Coding;

use super::{Reply, write_all, write_string};

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) status: u16,
    pub(crate) code: &'static str,
    pub(crate) message: String,
    headers: &'static [(&'static str, &'static str)],
    header: Option<(&'static str, String)>,
    /// In whose words an HTTP response puts it.
    dialect: Dialect,
}

impl Failure {
    pub(crate) fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        let headers: &[_] = match status {
            // `Basic` is not offered: a browser would prompt for it, and then send it for any page.
            401 => &[("WWW-Authenticate", "Bearer")],
            429 | 503 => &[("Retry-After", "1")],
            _ => &[],
        };
        Self {
            status,
            code,
            message: message.into(),
            headers,
            header: None,
            dialect: Dialect::Plain,
        }
    }

    pub(crate) fn unauthorized(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(401, code, message)
    }

    pub(crate) fn in_dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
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

impl From<ApiError> for Failure {
    fn from(refusal: ApiError) -> Self {
        let (status, code) = refusal.code.status_and_name();
        Self::new(status, code, refusal.message)
    }
}

impl From<millrace_proto_http::Error> for Failure {
    fn from(error: millrace_proto_http::Error) -> Self {
        let code = if error.status() == 413 { "too_large" } else { error.code() };
        let failure = Self::new(error.status(), code, error.to_string());
        match error.status() {
            415 => failure.with_headers(&[("Accept-Encoding", Coding::ACCEPTED)]),
            _ => failure,
        }
    }
}

impl From<eventmesh::Failure> for Failure {
    fn from(eventmesh::Failure { status, code, message }: eventmesh::Failure) -> Self {
        Self::new(status, code, message)
    }
}

impl From<Failure> for eventmesh::Failure {
    fn from(Failure { status, code, message, .. }: Failure) -> Self {
        Self { status, code, message }
    }
}

impl From<Failure> for Reply {
    fn from(mut failure: Failure) -> Self {
        let (headers, header, mut body) = (failure.headers, failure.header.take(), Vec::new());
        let reply = match failure.dialect {
            Dialect::Plain => {
                failure.write_json(&mut body);
                Self::json(failure.status, body)
            }
            dialect => dialect.refuse(failure.into()).into(),
        };
        Self { headers, header, ..reply }
    }
}

impl From<eventmesh::Response> for Reply {
    fn from(eventmesh::Response { status, body, failure }: eventmesh::Response) -> Self {
        let headers = failure.map_or(&[][..], |failure| Failure::from(failure).headers);
        Self { headers, ..Self::json(status, body) }
    }
}
