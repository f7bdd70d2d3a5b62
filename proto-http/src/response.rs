//! Writing a response straight into a connection's output.

use crate::line;

/// A response whose head is still open.
#[derive(Debug)]
#[must_use = "end the response with `body`, `head_only` or `finish`"]
pub struct Response<'a> {
    out: &'a mut Vec<u8>,
}

impl<'a> Response<'a> {
    /// Appends the status line to `out`.
    pub fn new(out: &'a mut Vec<u8>, status: u16) -> Self {
        out.extend_from_slice(b"HTTP/1.1 ");
        out.extend_from_slice(itoa::Buffer::new().format(status).as_bytes());
        out.push(b' ');
        out.extend_from_slice(reason(status).as_bytes());
        out.extend_from_slice(b"\r\n");
        Self { out }
    }

    /// Adds a header. Any CR, LF or NUL in `value` becomes a space.
    pub fn header(self, name: &'static str, value: &str) -> Self {
        line::field(self.out, name, value);
        self.out.extend_from_slice(b"\r\n");
        self
    }

    /// Ends the response with a body.
    pub fn body(self, content_type: &'static str, body: &[u8]) {
        let Self { out } = self;
        Response { out }.head_only(content_type, body.len());
        out.extend_from_slice(body);
    }

    /// Describes a body without sending it: the answer to `HEAD`.
    pub fn head_only(self, content_type: &'static str, length: usize) {
        self.header("Content-Type", content_type)
            .header("Content-Length", itoa::Buffer::new().format(length))
            .finish();
    }

    /// Ends the head and says nothing about a body: for 100, 101, 204 and the start of a stream.
    pub fn finish(self) {
        self.out.extend_from_slice(b"\r\n");
    }
}

fn reason(status: u16) -> &'static str {
    match status {
        100 => "Continue",
        101 => "Switching Protocols",
        200 => "OK",
        201 => "Created",
        202 => "Accepted",
        204 => "No Content",
        302 => "Found",
        303 => "See Other",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        408 => "Request Timeout",
        409 => "Conflict",
        410 => "Gone",
        413 => "Content Too Large",
        415 => "Unsupported Media Type",
        417 => "Expectation Failed",
        426 => "Upgrade Required",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        500 => "Internal Server Error",
        501 => "Not Implemented",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        505 => "HTTP Version Not Supported",
        507 => "Insufficient Storage",
        // The phrase is optional (RFC 9112, section 4).
        _ => "",
    }
}
