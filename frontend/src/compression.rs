//! Compresses the messages of WebSockets, and the pages of snapshots.
//!
//! Each message or page is deflated by itself, and ends on a whole byte. So one compressor serves a whole
//! shard, and what it writes can follow any other blocks, for any reader.

use std::cell::RefCell;

use flate2::{Compress, Compression, Crc, FlushCompress};
use millrace_proto_ws::{write_compressed_text, write_text};

/// Anything longer is sent as it is, since compressing it would hold up the shard for milliseconds.
const COMPRESSED_BYTES_MAX: usize = 256 << 10;

/// The lowest level that fits its codes to the data, which is most of what a short message gains.
const LEVEL: Compression = Compression::new(2);

/// The work of one message or page, and of each of its bytes.
const ITEM_WORK: usize = 5000;
const BYTE_WORK: usize = 8;

/// How a flush ends. A message leaves it out.
const FLUSH_END: [u8; 4] = [0, 0, 0xff, 0xff];
const STORED_HEADER_BYTES: usize = 5;

const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const EMPTY_LAST_BLOCK: [u8; 2] = [3, 0];

struct Compressor {
    state: Compress,
    plain: Vec<u8>,
}

thread_local! {
    /// A shard that never compresses never makes it.
    static COMPRESSOR: RefCell<Compressor> =
        RefCell::new(Compressor { state: Compress::new(LEVEL, false), plain: Vec::new() });
}

/// Lends the compressor, and an empty buffer for its input.
fn with_compressor<T>(work: impl FnOnce(&mut Compress, &mut Vec<u8>) -> T) -> T {
    COMPRESSOR.with_borrow_mut(|Compressor { state, plain }| {
        let result = work(state, plain);
        plain.clear();
        plain.shrink_to(COMPRESSED_BYTES_MAX);
        result
    })
}

/// The work of compressing items of these lengths.
pub(crate) fn work(lengths: impl Iterator<Item = usize>) -> usize {
    lengths.map(|bytes| ITEM_WORK + BYTE_WORK * bytes.min(COMPRESSED_BYTES_MAX)).sum()
}

fn deflate(state: &mut Compress, plain: &[u8], out: &mut Vec<u8>) {
    state.reset();
    // No code is longer than nine bits for a byte, so one call has room for all.
    out.reserve(plain.len() + plain.len() / 7 + 64);
    state.compress_vec(plain, out, FlushCompress::Sync).expect("deflate takes any bytes");
    assert!(state.total_in() == plain.len() as u64 && out.ends_with(&FLUSH_END));
}

/// Appends blocks that hold `plain` as it is.
fn store(plain: &[u8], out: &mut Vec<u8>) {
    for block in plain.chunks(u16::MAX.into()) {
        let len = block.len() as u16;
        out.push(0);
        out.extend_from_slice([len.to_le_bytes(), (!len).to_le_bytes()].as_flattened());
        out.extend_from_slice(block);
    }
}

/// Appends a text message, which is compressed if that makes it shorter.
///
/// `fill` appends the text, and returns how many of its first bytes must stay as they are, so that
/// they can be changed for each reader. The result is how many bytes of the message follow those.
pub(crate) fn write_message(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> usize) -> usize {
    with_compressor(|state, plain| {
        let kept_len = fill(plain);
        let ((kept, rest), start) = (plain.split_at(kept_len), out.len());
        if plain.len() <= COMPRESSED_BYTES_MAX {
            let mut rest_len = 0;
            write_compressed_text(out, |out| {
                store(kept, out);
                let rest_start = out.len();
                deflate(state, rest, out);
                out.truncate(out.len() - FLUSH_END.len());
                rest_len = out.len() - rest_start;
            });
            if rest_len + STORED_HEADER_BYTES < rest.len() {
                return rest_len;
            }
            out.truncate(start);
        }
        write_text(out, |out| out.extend_from_slice(plain));
        rest.len()
    })
}

/// A body in gzip that is written a page at a time. It holds only a checksum.
#[derive(Default)]
pub(crate) struct Gzip {
    crc: Crc,
    has_begun: bool,
}

impl Gzip {
    /// Appends the page that `fill` writes, and returns the length of that.
    pub(crate) fn write(&mut self, out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) -> usize {
        if !std::mem::replace(&mut self.has_begun, true) {
            out.extend_from_slice(&GZIP_HEADER);
        }
        with_compressor(|state, plain| {
            fill(plain);
            self.crc.update(plain);
            match plain.len() {
                1..=COMPRESSED_BYTES_MAX => deflate(state, plain, out),
                _ => store(plain, out),
            }
            plain.len()
        })
    }

    pub(crate) fn write_end(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&EMPTY_LAST_BLOCK);
        out.extend_from_slice(
            [self.crc.sum(), self.crc.amount()].map(u32::to_le_bytes).as_flattened(),
        );
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn pages_of_any_size_and_content_make_one_gzip_member() {
        let mut rng = fastrand::Rng::with_seed(21);
        let (mut gzip, mut packed, mut plain) = (Gzip::default(), Vec::new(), Vec::new());
        for len in [0, 1, 2, 100, 70_000, COMPRESSED_BYTES_MAX, COMPRESSED_BYTES_MAX + 1, 0, 5] {
            for values in [0..=255, 144..=255, 0..=3] {
                let page = Vec::from_iter((0..len).map(|_| rng.u8(values.clone())));
                gzip.write(&mut packed, |out| out.extend_from_slice(&page));
                plain.extend(page);
            }
        }
        gzip.write_end(&mut packed);
        let mut unpacked = Vec::new();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut unpacked).unwrap();
        assert!(unpacked == plain);
    }
}
