//! Whole connections, read as a server reads them and cut in every place.

use fastrand::Rng;
use millrace_proto_http::{Body, Error, Head, HeaderSlots, chunked};
use millrace_protocol::ApiError;

const BODY_BYTES_MAX: usize = 32;
const CHUNKED: &str = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";

/// The path and body of each request, then the error that closed the connection, if any.
type Outcome = Vec<Result<(String, Vec<u8>), Error>>;

#[derive(Default)]
struct Connection {
    unread: Vec<u8>,
    open: Option<(String, Body)>,
    outcome: Outcome,
}

impl Connection {
    fn receive(&mut self, piece: &[u8]) -> Result<(), Error> {
        let bytes = [&self.unread, piece].concat();
        let mut input = &bytes[..];
        loop {
            if let Some((path, body)) = &mut self.open {
                let Some(body) = body.decode(&mut input)? else {
                    assert!(input.is_empty() && body.buffered() <= BODY_BYTES_MAX);
                    break;
                };
                self.outcome.push(Ok((path.clone(), body.into_owned())));
                self.open = None;
            }
            let mut slots = HeaderSlots::new();
            let Some(head) = Head::parse(&mut input, &mut slots)? else { break };
            self.open = Some((head.path.to_owned(), Body::new(head.framing, BODY_BYTES_MAX)?));
        }
        self.unread = input.to_vec();
        Ok(())
    }
}

fn read<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Outcome {
    let mut connection = Connection::default();
    if let Err(error) = pieces.into_iter().try_for_each(|piece| connection.receive(piece)) {
        connection.outcome.push(Err(error));
    }
    connection.outcome
}

#[track_caller]
fn assert_reads(wire: impl AsRef<[u8]>, expected: &[Result<(String, Vec<u8>), Error>]) {
    let wire = wire.as_ref();
    let shown = wire.escape_ascii();
    for cut in 0..=wire.len() {
        assert_eq!(read([&wire[..cut], &wire[cut..]]), expected, "{shown} cut at {cut}");
    }
    assert_eq!(read(wire.chunks(1)), expected, "{shown} a byte at a time");
}

#[test]
fn pipelined_requests_come_out_in_order() {
    let wire = "\r\n\nGET /€ HTTP/1.1\r\nHost: a\r\n\r\n\
        POST /counted HTTP/1.0\r\nContent-Length: 5\r\n\r\nhello\r\n\
        POST /chunked HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n\
        3 ;a=\"b;\\\"\";c\r\n€\r\n0A\r\n0\r\n\r\n56789\r\n00;d\r\nSum: 1\r\nEmpty:\r\n\r\n\
        GET /typed HTTP/1.1\nHost: a\n\n";
    let expected =
        [("/€", ""), ("/counted", "hello"), ("/chunked", "€0\r\n\r\n56789"), ("/typed", "")];
    assert_reads(wire, &expected.map(|(path, body)| Ok((path.into(), body.into()))));
}

#[test]
fn bad_request_lines_are_refused() {
    for (line, error, status) in [
        (&b"GET /a b HTTP/1.1"[..], Error::RequestLine, 400),
        (b"GET  / HTTP/1.1", Error::RequestLine, 400),
        (b"GET /", Error::RequestLine, 400),
        (b"GET /\xff HTTP/1.1", Error::RequestLine, 400),
        (b"\x16\x03\x01", Error::RequestLine, 400),
        (b"GET a HTTP/1.1", Error::Target, 400),
        (b"GET * HTTP/1.1", Error::Target, 400),
        (b"GET /a#b HTTP/1.1", Error::Target, 400),
        (b"GET ftp://a/b HTTP/1.1", Error::Target, 400),
        (b"GET http:///b HTTP/1.1", Error::Target, 400),
        (b"PRI * HTTP/2.0", Error::Version, 505),
        (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked", Error::EncodingInHttp10, 400),
    ] {
        assert_reads([line, b"\r\n\r\n"].concat(), &[Err(error)]);
        assert_eq!(ApiError::from(error).status(), status);
    }
}

#[test]
fn bad_headers_are_refused() {
    for (headers, error, status) in [
        ("Content-Length : 1", Error::Header, 400),
        (" Content-Length: 1", Error::Header, 400),
        ("A: b\r\n folded", Error::Header, 400),
        ("A: b\rContent-Length: 1", Error::Header, 400),
        ("Transfer-Encoding: \x0cchunked", Error::Header, 400),
        ("Host: a\r\nHost: a", Error::RepeatedHost, 400),
        ("Expect: 100-continue, more", Error::Expectation, 417),
        ("Content-Length:", Error::ContentLength, 400),
        ("Content-Length: +1", Error::ContentLength, 400),
        ("Content-Length: -1", Error::ContentLength, 400),
        ("Content-Length: 0x1", Error::ContentLength, 400),
        ("Content-Length: 1, 1", Error::ContentLength, 400),
        ("Content-Length: 18446744073709551616", Error::ContentLength, 400),
        ("Content-Length: 1\r\nContent-Length: 2", Error::ConflictingLengths, 400),
        ("Content-Length: 0\r\nTransfer-Encoding: chunked", Error::LengthAndEncoding, 400),
        ("Transfer-Encoding:\r\nContent-Length: 1", Error::LengthAndEncoding, 400),
        ("Transfer-Encoding:", Error::ChunkedNotLast, 400),
        ("Transfer-Encoding: identity", Error::ChunkedNotLast, 400),
        ("Transfer-Encoding: chunked, gzip", Error::ChunkedNotLast, 400),
        ("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", Error::ChunkedNotLast, 400),
        ("Transfer-Encoding: gzip, chunked", Error::UnknownCoding, 501),
    ] {
        assert_reads(format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n"), &[Err(error)]);
        assert_eq!(ApiError::from(error).status(), status);
    }
}

#[test]
fn bad_chunks_are_refused() {
    let too_large = Error::BodyTooLarge { bytes_max: BODY_BYTES_MAX };
    for (body, error) in [
        ("\r\n", Error::ChunkSize),
        (";a\r\n", Error::ChunkSize),
        (" 1\r\n", Error::ChunkSize),
        ("1 \r\n", Error::ChunkSize),
        ("1 1\r\n", Error::ChunkSize),
        ("+1\r\n", Error::ChunkSize),
        ("0x1\r\n", Error::ChunkSize),
        ("10000000000000001\r\n", Error::ChunkSize),
        ("1\n", Error::ChunkTerminator),
        ("1\rx", Error::ChunkTerminator),
        ("1;a\n", Error::ChunkTerminator),
        ("1\r\nxy", Error::ChunkTerminator),
        ("1\r\nx\n", Error::ChunkTerminator),
        ("0\r\n\rx", Error::ChunkTerminator),
        ("1;\0", Error::ChunkExtension),
        ("1;a=\"\r\n", Error::ChunkExtension),
        ("1;a=\"\\\"\r\n", Error::ChunkExtension),
        ("0\r\n\n", Error::Trailer),
        ("0\r\na: b\n", Error::Trailer),
        ("0\r\nGET / HTTP/1.1\r\n", Error::Trailer),
        ("1\r\nx\r\n20\r\n", too_large),
        ("1\r\nx\r\nffffffffffffffff\r\n", too_large),
    ] {
        assert_reads([CHUNKED, body].concat(), &[Err(error)]);
    }
}

/// Appends a valid request and returns its body.
fn write_request(wire: &mut Vec<u8>, rng: &mut Rng) -> Vec<u8> {
    let mut body = vec![0; rng.usize(..=BODY_BYTES_MAX)];
    rng.fill(&mut body);
    if rng.bool() {
        wire.extend(format!("POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len()).bytes());
        wire.extend(&body);
    } else {
        wire.extend(CHUNKED.bytes());
        for data in body.chunks(rng.usize(1..=BODY_BYTES_MAX)) {
            chunked::write(wire, |wire| wire.extend(data));
        }
        wire.extend(chunked::LAST);
    }
    body
}

#[test]
fn cuts_never_matter_even_in_damaged_requests() {
    for seed in 0..5000 {
        let mut rng = Rng::with_seed(seed);
        let mut wire = Vec::new();
        let sent: Outcome =
            (0..3).map(|_| Ok(("/".into(), write_request(&mut wire, &mut rng)))).collect();
        assert_eq!(read(wire.chunks(rng.usize(1..100))), sent, "seed {seed}");

        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..wire.len());
            wire[at] =
                if rng.bool() { rng.u8(..) } else { *rng.choice(b"\r\n\t ;:,\"0f").unwrap() };
        }
        assert_eq!(read(wire.chunks(rng.usize(1..20))), read([&wire[..]]), "seed {seed}");
    }
}
