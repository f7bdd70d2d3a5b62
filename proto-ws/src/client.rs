//! The frames a client sends. RFC 6455 asks for a fresh, unpredictable `mask` for each.

use crate::header::{CONTROL_BYTES_MAX, HEADER_BYTES_MAX, Header, Opcode};

/// Appends one text message. `payload` must be UTF-8.
pub fn write_text(out: &mut Vec<u8>, mask: [u8; 4], payload: &[u8]) {
    write(out, Opcode::Text, mask, payload);
}

/// Appends a pong. A payload of more than 125 bytes is cut to fit.
pub fn write_pong(out: &mut Vec<u8>, mask: [u8; 4], payload: &[u8]) {
    write(out, Opcode::Pong, mask, payload.get(..CONTROL_BYTES_MAX).unwrap_or(payload));
}

/// Appends a close without a reason.
pub fn write_close(out: &mut Vec<u8>, mask: [u8; 4], code: u16) {
    write(out, Opcode::Close, mask, &code.to_be_bytes());
}

fn write(out: &mut Vec<u8>, opcode: Opcode, mask: [u8; 4], payload: &[u8]) {
    let header = Header::single_frame(opcode, Some(mask), payload.len());
    out.extend_from_slice(header.encode(&mut [0; HEADER_BYTES_MAX]));
    let start = out.len();
    out.extend_from_slice(payload);
    header.apply_mask(0, &mut out[start..]);
}
