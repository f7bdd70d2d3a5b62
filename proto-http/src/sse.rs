//! Writing server-sent events (`text/event-stream`).
//!
//! Every value stays on one line: a CR, LF or NUL in it becomes a space. That leaves the meaning
//! of JSON alone, where a raw line break can only be whitespace.

use crate::line;

/// Appends one event whose data is what `data` appends.
pub fn event(
    out: &mut Vec<u8>,
    name: Option<&str>,
    id: Option<&str>,
    data: impl FnOnce(&mut Vec<u8>),
) {
    for (field, value) in [("event", name), ("id", id)] {
        if let Some(value) = value {
            line::field(out, field, value);
            out.push(b'\n');
        }
    }
    out.extend_from_slice(b"data: ");
    line::fill(out, data);
    out.extend_from_slice(b"\n\n");
}

/// Appends a comment and a blank line. Clients ignore it, and proxies see a live connection.
pub fn comment(out: &mut Vec<u8>, text: &str) {
    line::field(out, "", text);
    out.extend_from_slice(b"\n\n");
}
