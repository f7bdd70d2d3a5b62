//! Valid and invalid frames, cut in every place.

mod common;

use std::borrow::Cow;

use common::read;
use fastrand::Rng;
use millrace_proto_ws::{Decoder, Error, Message, Role};

const BYTES_MAX: usize = 130;

fn server() -> Decoder {
    Decoder::new(Role::Server, BYTES_MAX)
}

/// A client's frame with a short payload. `first` holds the fin bit and the opcode.
fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let mask = [0x37, 0xfa, 0x21, 0x3d];
    let masked = payload.iter().zip(mask.iter().cycle()).map(|(byte, key)| byte ^ key);
    [first, 0x80 | payload.len() as u8].into_iter().chain(mask).chain(masked).collect()
}

fn text(text: &str) -> Result<Message<'_>, Error> {
    Ok(Message::Text(text.into()))
}

#[track_caller]
fn assert_reads(role: Role, wire: &[u8], expected: &[Result<Message<'_>, Error>]) {
    let decoder = || Decoder::new(role, BYTES_MAX);
    for cut in 0..=wire.len() {
        let (mut front, mut back) = (wire[..cut].to_vec(), wire[cut..].to_vec());
        let outcome = read(&mut decoder(), [&mut front[..], &mut back[..]]);
        assert_eq!(outcome, expected, "{wire:02x?} cut at {cut}");
    }
    assert_eq!(read(&mut decoder(), wire.to_vec().chunks_mut(1)), expected, "{wire:02x?} by bytes");
}

#[test]
fn the_examples_of_the_rfc_say_hello() {
    assert_reads(Role::Client, b"\x81\x05Hello", &[text("Hello")]);
    assert_reads(Role::Client, b"\x01\x03Hel\x80\x02lo", &[text("Hello")]);
    assert_reads(Role::Client, b"\x89\x05Hello", &[Ok(Message::Ping(b"Hello".into()))]);
    assert_reads(Role::Server, b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58", &[text("Hello")]);
}

/// Fragments that split a character, with control frames between them, then one of each kind.
fn conversation() -> Vec<u8> {
    let frames: [(u8, &[u8]); 11] = [
        (0x01, b""),
        (0x00, b"a\xf0\x9f"),
        (0x89, b"\xff"),
        (0x00, b"\x8c"),
        (0x8a, b""),
        (0x00, b"\x8a on the millrace"),
        (0x80, b""),
        (0x81, b""),
        (0x02, b"\xff"),
        (0x80, b"\xfe"),
        (0x88, b"\x03\xe8bye"),
    ];
    frames.into_iter().flat_map(|(first, payload)| frame(first, payload)).collect()
}

#[test]
fn control_frames_pass_between_fragments() {
    let expected = [
        Ok(Message::Ping(b"\xff".into())),
        Ok(Message::Pong(b"".into())),
        text("a🌊 on the millrace"),
        text(""),
        Ok(Message::Binary(b"\xff\xfe".into())),
        Ok(Message::Close { code: Some(1000), reason: "bye".into() }),
    ];
    assert_reads(Role::Server, &conversation(), &expected);
}

#[test]
fn bad_frames_are_refused() {
    let too_large = Error::MessageTooLarge { bytes_max: BYTES_MAX };
    for (wire, error, close_code) in [
        (&b"\xc1\x00"[..], Error::ReservedBits, 1002),
        (b"\xa1\x00", Error::ReservedBits, 1002),
        (b"\x91\x00", Error::ReservedBits, 1002),
        (b"\x83\x00", Error::ReservedOpcode(0x3), 1002),
        (b"\x8b\x00", Error::ReservedOpcode(0xb), 1002),
        (b"\x81\x80mask", Error::Masked, 1002),
        (b"\x81\x7e\x00\x7d", Error::Length, 1002),
        (b"\x81\x7f\0\0\0\0\0\0\xff\xff", Error::Length, 1002),
        (b"\x81\x7f\x80\0\0\0\0\0\0\0", Error::Length, 1002),
        (b"\x09\x00", Error::ControlFragmented, 1002),
        (b"\x89\x7e\x00\x7e", Error::ControlTooLarge, 1002),
        (b"\x80\x00", Error::StrayContinuation, 1002),
        (b"\x01\x00\x82\x00", Error::UnfinishedMessage, 1002),
        (b"\x88\x01\x03", Error::CloseTruncated, 1002),
        (b"\x88\x03\x03\xe8\xff", Error::Utf8, 1007),
        (b"\x81\x02\xc0\xa0", Error::Utf8, 1007),
        (b"\x81\x03\xed\xa0\x80", Error::Utf8, 1007),
        (b"\x01\x01\xe2\x80\x01\x82", Error::Utf8, 1007),
        // These are refused before their message ends.
        (b"\x01\x01\xf4\x00\x01\x90", Error::Utf8, 1007),
        (b"\x81\x09a\xff", Error::Utf8, 1007),
        (b"\x81\x7e\x00\x83", too_large, 1009),
        (b"\x02\x01a\x80\x7e\x00\x82", too_large, 1009),
        (b"\x02\x01a\x80\x7f\x7f\xff\xff\xff\xff\xff\xff\xff", too_large, 1009),
    ] {
        assert_reads(Role::Client, wire, &[Err(error)]);
        assert_eq!(error.close_code(), close_code);
        assert!(error.to_string().len() <= 123);
    }
    assert_reads(Role::Server, b"\x81\x00", &[Err(Error::Unmasked)]);
}

#[test]
fn a_message_may_reach_the_limit_and_control_frames_do_not_count() {
    let wire = [frame(0x01, &[b'a'; 125]), frame(0x89, &[0; 125]), frame(0x80, b"aaaaa")].concat();
    let ping = Ok(Message::Ping(vec![0; 125].into()));
    assert_reads(Role::Server, &wire, &[ping, text(&"a".repeat(BYTES_MAX))]);
}

#[test]
fn only_assigned_close_codes_are_accepted() {
    let close = |code| Ok(Message::Close { code, reason: "".into() });
    assert_reads(Role::Server, &frame(0x88, b""), &[close(None)]);
    for code in [1000u16, 1003, 1007, 1011, 1014, 3000, 4999] {
        assert_reads(Role::Server, &frame(0x88, &code.to_be_bytes()), &[close(Some(code))]);
    }
    for code in [0u16, 999, 1004, 1005, 1006, 1015, 2999, 5000, 65535] {
        assert_reads(
            Role::Server,
            &frame(0x88, &code.to_be_bytes()),
            &[Err(Error::CloseCode(code))],
        );
    }
}

#[test]
fn whole_frames_are_borrowed() {
    let mut wire = [frame(0x81, b"a"), frame(0x01, b"b"), frame(0x89, b"c")].concat();
    let (front, back) = wire.split_at_mut(14);
    let outcome = read(&mut server(), [front, back]);
    assert!(matches!(
        outcome[..],
        [Ok(Message::Text(Cow::Borrowed("a"))), Ok(Message::Ping(Cow::Borrowed(b"c")))]
    ));
}

#[test]
fn a_declared_length_reserves_nothing() {
    let mut decoder = Decoder::new(Role::Client, usize::MAX);
    let mut wire = *b"\x82\x7f\x7f\xff\xff\xff\xff\xff\xff\xffabc";
    assert_eq!(read(&mut decoder, [&mut wire[..]]), []);
    assert_eq!(decoder.buffered(), 3);
}

#[test]
fn cuts_never_matter_even_in_damaged_frames() {
    for seed in 0..20_000 {
        let mut rng = Rng::with_seed(seed);
        let mut wire = conversation();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..wire.len());
            wire[at] ^= 1 << rng.u8(..8);
        }
        assert_eq!(
            read(&mut server(), wire.clone().chunks_mut(rng.usize(1..30))),
            read(&mut server(), [&mut wire[..]]),
            "seed {seed}"
        );
    }
}
