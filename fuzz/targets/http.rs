//! Pipelined requests: the same heads, bodies and error, wherever the input is cut.

#![no_main]

use libfuzzer_sys::fuzz_target;
use millrace_fuzz::assert_cuts_do_not_matter;
use millrace_proto_http::{Body, Coding, Decompressor, Error, Head, HeaderSlots};

const BODY_BYTES_MAX: usize = 512;

#[derive(Debug, PartialEq)]
enum Part {
    Head { line: String, flags: [bool; 3], headers: Vec<(String, Vec<u8>)> },
    Body(Vec<u8>),
    Refused(Error),
}

fn describe(head: &Head<'_>) -> Part {
    assert!(head.path.starts_with('/') || head.path == "*");
    Part::Head {
        line: format!("{} {}?{} {:?}", head.method, head.path, head.query, head.framing),
        flags: [head.http10, head.keep_alive, head.expects_continue],
        headers: head.headers().map(|(name, value)| (name.into(), value.into())).collect(),
    }
}

/// Takes all that it can from `input`. `open` is the body that is under way.
fn consume(input: &mut &[u8], open: &mut Option<Body>, parts: &mut Vec<Part>) -> Result<(), Error> {
    loop {
        *open = match open.take() {
            None => {
                let mut slots = HeaderSlots::new();
                let Some(head) = Head::parse(input, &mut slots)? else { return Ok(()) };
                parts.push(describe(&head));
                Some(Body::new(head.framing, BODY_BYTES_MAX)?)
            }
            Some(mut body) => {
                let Some(bytes) = body.decode(input)? else {
                    assert!(input.is_empty() && body.buffered() <= BODY_BYTES_MAX);
                    *open = Some(body);
                    return Ok(());
                };
                assert!(bytes.len() <= BODY_BYTES_MAX);
                parts.push(Part::Body(bytes.into_owned()));
                None
            }
        };
    }
}

fn read(pieces: &[&[u8]]) -> Vec<Part> {
    let (mut unread, mut open, mut parts) = (Vec::new(), None, Vec::new());
    for piece in pieces {
        unread.extend_from_slice(piece);
        let mut input = &unread[..];
        if let Err(error) = consume(&mut input, &mut open, &mut parts) {
            parts.push(Part::Refused(error));
            break;
        }
        unread.drain(..unread.len() - input.len());
    }
    parts
}

/// Any bytes unpack within the limit or are refused, in a number of steps that their length bounds.
fn unpack(input: &[u8]) {
    let bodies = [Coding::Gzip, Coding::Deflate]
        .map(|coding| Decompressor::new(coding, input.to_vec(), BODY_BYTES_MAX));
    for mut unpacker in
        bodies.into_iter().chain([Decompressor::of_message(input.to_vec(), BODY_BYTES_MAX)])
    {
        let outcome = (0..input.len() + 2).find_map(|_| unpacker.step().transpose());
        assert!(outcome.expect("it ends").unwrap_or_default().len() <= BODY_BYTES_MAX);
    }
}

fuzz_target!(|input: &[u8]| {
    assert_cuts_do_not_matter(input, read);
    unpack(input);
});
