//! Why a request was refused, and what to answer.

use millrace_protocol::{ApiError, ErrorCode};

use crate::limits::{EXTENSION_BYTES_MAX, HEAD_BYTES_MAX, HEADERS_MAX, TRAILER_BYTES_MAX};

/// Why a request cannot be read. Unless the error is about the body's compression, the start of the
/// next request is unknown, so the caller must answer and then close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant is described by its message")]
pub enum Error {
    #[error("the request line must be a method, a target and a version, separated by one space")]
    RequestLine,
    #[error("the request target must be a path or an http(s) URL, without a fragment")]
    Target,
    #[error("only HTTP/1.1 and HTTP/1.0 are supported")]
    Version,
    #[error("a header must be one line of the form `name: value`, without control characters")]
    Header,
    #[error("the request head is larger than {HEAD_BYTES_MAX} bytes")]
    HeadTooLarge,
    #[error("the request has more than {HEADERS_MAX} headers")]
    TooManyHeaders,
    #[error("Host is given more than once")]
    RepeatedHost,
    #[error("an HTTP/1.1 request needs a Host header")]
    MissingHost,
    #[error("Host must be a name or an address, with an optional port")]
    Host,
    #[error("the only supported value of Expect is 100-continue")]
    Expectation,
    #[error("Content-Length must be one decimal number that fits in 64 bits")]
    ContentLength,
    #[error("Content-Length is given more than once, with different values")]
    ConflictingLengths,
    #[error("send either Content-Length or Transfer-Encoding, not both")]
    LengthAndEncoding,
    #[error("Transfer-Encoding needs HTTP/1.1")]
    EncodingInHttp10,
    #[error("Transfer-Encoding must name chunked once, and last")]
    ChunkedNotLast,
    #[error("the only supported Transfer-Encoding is chunked")]
    UnknownCoding,
    #[error("a chunk size must be 1 to 16 hexadecimal digits")]
    ChunkSize,
    #[error("a chunk extension holds a control character or an unclosed quote")]
    ChunkExtension,
    #[error("a chunk, and each line around it, must end with CRLF")]
    ChunkTerminator,
    #[error("the chunk extensions add up to more than {EXTENSION_BYTES_MAX} bytes")]
    ExtensionsTooLarge,
    #[error("a trailer must be one line of the form `name: value`, without control characters")]
    Trailer,
    #[error("the trailers add up to more than {TRAILER_BYTES_MAX} bytes")]
    TrailersTooLarge,
    #[error("the body is larger than {bytes_max} bytes")]
    BodyTooLarge { bytes_max: usize },
    #[error("Content-Encoding must be one of gzip, deflate and identity")]
    ContentCoding,
    #[error("the body is damaged, cut short, or not compressed as Content-Encoding says")]
    Decompression,
    #[error("the body unpacks to more than {bytes_max} bytes")]
    DecompressedTooLarge { bytes_max: usize },
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        use Error::*;
        let code = match error {
            RequestLine | Target => ErrorCode::BadRequestLine,
            Header | RepeatedHost | MissingHost | Host => ErrorCode::BadHeader,
            ContentLength | ConflictingLengths => ErrorCode::BadContentLength,
            LengthAndEncoding | EncodingInHttp10 | ChunkedNotLast => ErrorCode::BadTransferEncoding,
            ChunkSize | ChunkExtension | ChunkTerminator | ExtensionsTooLarge => {
                ErrorCode::BadChunk
            }
            Trailer => ErrorCode::BadTrailer,
            Decompression => ErrorCode::BadContentEncoding,
            BodyTooLarge { .. } | DecompressedTooLarge { .. } => ErrorCode::TooLarge,
            ContentCoding => ErrorCode::UnsupportedContentEncoding,
            Expectation => ErrorCode::UnsupportedExpectation,
            HeadTooLarge => ErrorCode::HeadTooLarge,
            TooManyHeaders => ErrorCode::TooManyHeaders,
            TrailersTooLarge => ErrorCode::TrailersTooLarge,
            UnknownCoding => ErrorCode::UnsupportedTransferEncoding,
            Version => ErrorCode::UnsupportedHttpVersion,
        };
        Self::new(code, error.to_string())
    }
}
