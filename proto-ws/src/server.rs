//! The frames a server sends. They are not masked, so one copy can serve many connections.

use crate::header::{CONTROL_BYTES_MAX, HEADER_BYTES_MAX, Header, Opcode};

/// The header of a payload of 126 to 65,535 bytes, which is what most events are.
const USUAL_HEADER_BYTES: usize = 4;

const CLOSE_REASON_BYTES_MAX: usize = CONTROL_BYTES_MAX - size_of::<u16>();

/// Appends one text message holding what `fill` appends, which must be UTF-8.
pub fn write_text(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    write(out, Opcode::Text, fill);
}

/// Appends one compressed text message. `fill` appends the payload of a [`Message::Compressed`](crate::Message).
pub fn write_compressed_text(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    write_part(
        out,
        Header { is_compressed: true, ..Header::single_frame(Opcode::Text, None, 0) },
        fill,
    );
}

/// Appends the start of a binary message. `fill` appends the first part of it, and the caller then
/// sends `later_bytes` more.
pub fn write_binary(out: &mut Vec<u8>, later_bytes: usize, fill: impl FnOnce(&mut Vec<u8>)) {
    write_part(out, Header::single_frame(Opcode::Binary, None, later_bytes), fill);
}

/// Appends a ping. A payload of more than 125 bytes is cut to fit.
pub fn write_ping(out: &mut Vec<u8>, payload: &[u8]) {
    write(out, Opcode::Ping, |out| out.extend(payload.iter().take(CONTROL_BYTES_MAX)));
}

/// Appends a pong. A payload of more than 125 bytes is cut to fit.
pub fn write_pong(out: &mut Vec<u8>, payload: &[u8]) {
    write(out, Opcode::Pong, |out| out.extend(payload.iter().take(CONTROL_BYTES_MAX)));
}

/// Appends a close. A reason of more than 123 bytes is cut to fit, between two characters.
pub fn write_close(out: &mut Vec<u8>, code: u16, reason: &str) {
    let reason = &reason[..reason.floor_char_boundary(CLOSE_REASON_BYTES_MAX)];
    write(out, Opcode::Close, |out| {
        out.extend_from_slice(&code.to_be_bytes());
        out.extend_from_slice(reason.as_bytes());
    });
}

fn write(out: &mut Vec<u8>, opcode: Opcode, fill: impl FnOnce(&mut Vec<u8>)) {
    write_part(out, Header::single_frame(opcode, None, 0), fill);
}

/// Leaves room for the usual header, so the payload moves only if it turns out to need another.
/// What `fill` appends is added to the length in `header`.
#[inline]
fn write_part(out: &mut Vec<u8>, mut header: Header, fill: impl FnOnce(&mut Vec<u8>)) {
    let room = out.len()..out.len() + USUAL_HEADER_BYTES;
    out.extend_from_slice(&[0; USUAL_HEADER_BYTES]);
    fill(out);
    header.payload_bytes += out.len() - room.end;
    match header.encode(&mut [0; HEADER_BYTES_MAX]) {
        usual if usual.len() == USUAL_HEADER_BYTES => out[room].copy_from_slice(usual),
        other => drop(out.splice(room, other.iter().copied())),
    }
}
