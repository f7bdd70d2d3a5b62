//! The HTTP exchange with which a connection begins.

use std::io::Write;

use millrace_protocol::native::UPGRADE;
use serde::Deserialize;

use crate::Error;

/// A response that is longer than this is not from a broker.
const RESPONSE_BYTES_MAX: usize = 64 << 10;

pub(super) fn write_request(path: &str, headers: &str, out: &mut Vec<u8>) {
    write!(
        out,
        "GET {path} HTTP/1.1\r\n{headers}Upgrade: {UPGRADE}\r\nConnection: Upgrade\r\n\r\n"
    )
    .expect("writing to a vector cannot fail");
}

/// Takes a response that accepts the upgrade off `input`. Returns false until that is complete.
pub(super) fn read_response(input: &mut &[u8]) -> Result<bool, Error> {
    #[derive(Deserialize)]
    struct Body {
        code: String,
        error: String,
    }

    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    let not_http = || {
        Error::Connection("the answer is not HTTP; if the broker speaks TLS, use https://".into())
    };
    let httparse::Status::Complete(head_bytes) = response.parse(input).map_err(|_| not_http())?
    else {
        return if input.len() < RESPONSE_BYTES_MAX { Ok(false) } else { Err(not_http()) };
    };
    let (status, body) = (response.code.unwrap_or_default(), &input[head_bytes..]);
    if status == 101 {
        *input = body;
        return Ok(true);
    }
    let length = response.headers.iter().find(|it| it.name.eq_ignore_ascii_case("content-length"));
    let length = length.and_then(|it| str::from_utf8(it.value).ok()?.parse().ok()).unwrap_or(0);
    if body.len() < RESPONSE_BYTES_MAX.min(length) {
        return Ok(false);
    }
    Err(match serde_json::from_slice(body) {
        Ok(Body { code, error }) => Error::Refused { code, message: error },
        Err(_) => Error::Connection(format!(
            "the answer to the upgrade is {status} {}",
            response.reason.unwrap_or_default()
        )),
    })
}
