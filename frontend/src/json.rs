//! Writes JSON straight into an output buffer, without allocating.

use millrace_core::ApiError;

/// Appends text as a JSON string.
pub(crate) fn write_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("writing to a vector cannot fail");
}

/// Appends pieces of JSON that need no escaping.
#[inline]
pub(crate) fn write_all(out: &mut Vec<u8>, pieces: &[&str]) {
    pieces.iter().for_each(|piece| out.extend_from_slice(piece.as_bytes()));
}

/// Appends the members `error` and `code`.
pub(crate) fn write_error_members(out: &mut Vec<u8>, error: &ApiError) {
    out.extend_from_slice(br#""error":"#);
    write_string(out, &error.message);
    write_all(out, &[r#","code":""#, error.code.name(), "\""]);
}
