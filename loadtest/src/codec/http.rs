//! As much HTTP/1.1 as it takes to publish and to upgrade.

use std::fmt;

use anyhow::{Context, Result, ensure};

const HEADERS_MAX: usize = 32;
const RESPONSE_BYTES_MAX: usize = 64 * 1024;

/// All of a publish request but its body, the event.
pub(crate) fn publish_head(headers: &str, topic: &str, event_bytes: usize) -> String {
    head(headers, &format!("publish?topic={topic}"), "cloudevents+json", event_bytes)
}

/// All of a batch request but its body, the array of events.
pub(crate) fn batch_head(headers: &str, topic: &str, body_bytes: usize) -> String {
    head(headers, &format!("publish-batch?topic={topic}"), "cloudevents-batch+json", body_bytes)
}

fn head(headers: &str, route: &str, subtype: &str, body_bytes: usize) -> String {
    format!(
        "POST /events/{route} HTTP/1.1\r\n\
         {headers}\
         Content-Type: application/{subtype}\r\n\
         Content-Length: {body_bytes}\r\n\r\n"
    )
}

pub(crate) struct Response<'a> {
    pub status: u16,
    pub websocket_accept: Option<&'a [u8]>,
    pub body: &'a [u8],
    /// The length of the head and the body together.
    pub length: usize,
}

impl<'a> Response<'a> {
    /// The response at the start of `input`, once all of it is there.
    pub(crate) fn parse(input: &'a [u8]) -> Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut head = httparse::Response::new(&mut headers);
        let parsed = head.parse(input).context("the server's answer is not HTTP")?;
        let httparse::Status::Complete(head_bytes) = parsed else {
            ensure!(input.len() <= RESPONSE_BYTES_MAX, "the server's headers do not end");
            return Ok(None);
        };
        let status = head.code.expect("a complete head has a status");
        let header = |name: &str| {
            let found = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            found.map(|header| header.value)
        };

        ensure!(header("transfer-encoding").is_none(), "cannot read a chunked {status} response");
        let body_bytes = String::from_utf8_lossy(header("content-length").unwrap_or(b"0"))
            .parse::<usize>()
            .context("the server sent a bad Content-Length")?;
        ensure!(body_bytes <= RESPONSE_BYTES_MAX, "a {status} response has {body_bytes} bytes");

        let length = head_bytes + body_bytes;
        let websocket_accept = header("sec-websocket-accept");
        Ok(input.get(head_bytes..length).map(|body| Self {
            status,
            websocket_accept,
            body,
            length,
        }))
    }
}

impl fmt::Display for Response<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "HTTP {} {}", self.status, String::from_utf8_lossy(self.body).trim())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_is_complete_with_its_last_byte() {
        let wire = b"HTTP/1.1 429 Too Many Requests\r\ncontent-LENGTH: 4\r\n\r\nslow";
        for cut in 0..wire.len() {
            assert!(Response::parse(&wire[..cut]).unwrap().is_none(), "cut at {cut}");
        }
        let response = Response::parse(wire).unwrap().unwrap();
        assert_eq!(response.to_string(), "HTTP 429 slow");
        assert_eq!(response.length, wire.len());
    }
}
