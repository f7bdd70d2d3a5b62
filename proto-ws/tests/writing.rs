//! The exact bytes of frames and of the handshake's answer.

use millrace_proto_ws::{accept_key, client, write_close, write_ping, write_pong, write_text};

/// What `write` appends, having checked that earlier output is left alone.
fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = b"earlier".to_vec();
    write(&mut out);
    out.strip_prefix(b"earlier").unwrap().to_vec()
}

#[test]
fn a_key_must_be_base64_of_16_bytes() {
    assert_eq!(accept_key(b"dGhlIHNhbXBsZSBub25jZQ==").unwrap(), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    assert!(accept_key(b"AQIDBAUGBwgJCgsMDQ4PEC==").is_some());
    for key in [
        "",
        "dGhlIHNhbXBsZSBub25j",
        "dGhlIHNhbXBsZSBub25jZQ",
        "dGhlIHNhbXBsZSBub25jZSE=",
        "dGhlIHNhbXBsZSBub25jZSEhISEh",
        "dGhlIHNhbXBsZSBub25j!Q==",
    ] {
        assert_eq!(accept_key(key.as_bytes()), None, "{key}");
    }
}

#[test]
fn a_length_takes_its_shortest_form() {
    for (size, header) in [
        (0, &b"\x81\x00"[..]),
        (125, b"\x81\x7d"),
        (126, b"\x81\x7e\x00\x7e"),
        (65_535, b"\x81\x7e\xff\xff"),
        (65_536, b"\x81\x7f\0\0\0\0\0\x01\0\0"),
    ] {
        let payload: Vec<u8> = (b'a'..=b'z').cycle().take(size).collect();
        assert_eq!(
            written(|out| write_text(out, |out| out.extend(&payload))),
            [header, &payload].concat()
        );
    }
}

#[test]
fn a_client_masks_its_payload() {
    let frame = written(|out| client::write_text(out, [0x37, 0xfa, 0x21, 0x3d], b"Hello"));
    assert_eq!(frame, b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58");
}

#[test]
fn control_payloads_are_cut_to_fit() {
    assert_eq!(written(|out| write_ping(out, &[7; 200])), [&b"\x89\x7d"[..], &[7; 125]].concat());
    assert_eq!(written(|out| write_pong(out, &[7; 200])), [&b"\x8a\x7d"[..], &[7; 125]].concat());
    assert_eq!(written(|out| client::write_pong(out, [0; 4], &[7; 200])).len(), 6 + 125);
    assert_eq!(
        written(|out| write_close(out, 1000, &"é".repeat(100))),
        [b"\x88\x7c\x03\xe8", "é".repeat(61).as_bytes()].concat()
    );
}
