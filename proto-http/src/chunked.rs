//! Writing a body whose length is not known at its start.

/// Ends a chunked body.
pub const LAST: &[u8] = b"0\r\n\r\n";

/// Sizes are padded with zeros to this width, so that data below 4 GiB never has to move.
const SIZE_DIGITS: usize = 8;

/// Appends one chunk holding what `fill` appends.
///
/// If that is nothing, no chunk is written, since an empty one would end the body.
pub fn write(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[b'0'; SIZE_DIGITS]);
    out.extend_from_slice(b"\r\n");
    let data_start = out.len();
    fill(out);
    match out.len() - data_start {
        0 => out.truncate(start),
        size => {
            out.splice(start..start + SIZE_DIGITS, padded_hex(size));
            out.extend_from_slice(b"\r\n");
        }
    }
}

fn padded_hex(size: usize) -> impl Iterator<Item = u8> {
    let size = size as u64;
    let digits = SIZE_DIGITS.max(size.ilog(16) as usize + 1);
    (0..digits).rev().map(move |place| b"0123456789abcdef"[(size >> (4 * place) & 0xf) as usize])
}
