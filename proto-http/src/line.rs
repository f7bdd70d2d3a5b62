//! Keeping a value on its own line, so that it cannot forge a header or an event.

/// Appends what `fill` writes, with a space for each CR, LF and NUL (RFC 9110, section 5.5).
pub(crate) fn fill(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    fill(out);
    for byte in &mut out[start..] {
        // Storing every byte, changed or not, lets the loop vectorise.
        *byte = if matches!(*byte, b'\r' | b'\n' | 0) { b' ' } else { *byte };
    }
}

/// Appends `name: value`, without a line end.
pub(crate) fn field(out: &mut Vec<u8>, name: &str, value: &str) {
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    fill(out, |out| out.extend_from_slice(value.as_bytes()));
}
