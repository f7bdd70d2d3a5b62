//! What a body costs in memory, and its limits.

use std::borrow::Cow;

use millrace_proto_http::{Body, Error, Framing};
use millrace_protocol::{ApiError, ErrorCode};

#[test]
fn a_body_in_one_run_is_borrowed() {
    for (framing, wire, expected) in [
        (Framing::Length(0), "next", ""),
        (Framing::Length(2), "hinext", "hi"),
        (Framing::Chunked, "2\r\nhi\r\n0\r\n\r\nnext", "hi"),
    ] {
        let mut input = wire.as_bytes();
        let body = Body::new(framing, 2).unwrap().decode(&mut input).unwrap();
        assert!(matches!(body, Some(Cow::Borrowed(body)) if body == expected.as_bytes()));
        assert_eq!(input, b"next");
    }
}

#[test]
fn a_declared_length_reserves_nothing() {
    let mut body = Body::new(Framing::Length(usize::MAX as u64), usize::MAX).unwrap();
    assert_eq!(body.decode(&mut &b"abc"[..]), Ok(None));
    assert_eq!(body.buffered(), 3);
}

#[test]
fn a_length_over_the_limit_is_refused_at_once() {
    let error = Body::new(Framing::Length(11), 10).unwrap_err();
    assert_eq!(ApiError::from(error).code, ErrorCode::TooLarge);
    assert_eq!(error.to_string(), "the body is larger than 10 bytes");
}

#[test]
fn extensions_and_trailers_are_limited_per_body() {
    let length = |wire: String| {
        let body = Body::new(Framing::Chunked, 100)?.decode(&mut wire.as_bytes())?;
        Ok(body.map(|body| body.len()))
    };
    let chunks = format!("1;{}\r\nx\r\n", "e".repeat(1024)).repeat(16);
    assert_eq!(length(format!("{chunks}0\r\n\r\n")), Ok(Some(16)));
    assert_eq!(length(format!("{chunks}0;e\r\n\r\n")), Err(Error::ExtensionsTooLarge));
    assert_eq!(length(format!("1{}", " ".repeat(17_000))), Err(Error::ExtensionsTooLarge));

    let trailers = format!("t:{}\r\n", "v".repeat(1022)).repeat(16);
    assert_eq!(length(format!("0\r\n{trailers}\r\n")), Ok(Some(0)));
    assert_eq!(length(format!("0\r\n{trailers}t")), Err(Error::TrailersTooLarge));
}
