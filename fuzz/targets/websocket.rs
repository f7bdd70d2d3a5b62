//! Frames in either direction: the same messages and error, wherever the input is cut.

#![no_main]

use libfuzzer_sys::fuzz_target;
use millrace_fuzz::assert_cuts_do_not_matter;
use millrace_proto_ws::{Decoder, Error, Message, Role};

const MESSAGE_BYTES_MAX: usize = 512;

/// A control frame may arrive in the middle of the largest message.
const BUFFERED_BYTES_MAX: usize = MESSAGE_BYTES_MAX + 14 + 125;

fn describe(message: Message<'_>) -> String {
    match &message {
        Message::Text(text) => assert!(text.len() <= MESSAGE_BYTES_MAX),
        Message::Binary(bytes) | Message::Compressed { payload: bytes, .. } => {
            assert!(bytes.len() <= MESSAGE_BYTES_MAX)
        }
        Message::Ping(bytes) | Message::Pong(bytes) => assert!(bytes.len() <= 125),
        Message::Close { reason, .. } => assert!(reason.len() <= 123),
    }
    format!("{message:?}")
}

fn read(role: Role, pieces: &[&[u8]]) -> (Vec<String>, Option<Error>) {
    let mut decoder = Decoder::new(role, MESSAGE_BYTES_MAX).with_compression(true);
    let mut messages = Vec::new();
    let result = pieces.iter().try_for_each(|piece| {
        let mut copy = piece.to_vec();
        let mut input = &mut copy[..];
        while let Some(message) = decoder.decode(&mut input)? {
            messages.push(describe(message));
        }
        assert!(input.is_empty() && decoder.buffered() <= BUFFERED_BYTES_MAX);
        Ok(())
    });
    (messages, result.err())
}

fuzz_target!(|input: &[u8]| {
    for role in [Role::Server, Role::Client] {
        assert_cuts_do_not_matter(input, |pieces| read(role, pieces));
    }
});
