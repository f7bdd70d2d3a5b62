//! What the targets for byte streams share: the fuzzer chooses both the bytes and the cuts.

use std::fmt::Debug;
use std::iter;

/// Checks that `read` makes the same of a stream whole and in pieces. The first four bytes of
/// `input` give the lengths of the pieces, in rotation; the rest is the stream.
pub fn assert_cuts_do_not_matter<T: PartialEq + Debug>(input: &[u8], read: impl Fn(&[&[u8]]) -> T) {
    let Some((lengths, wire)) = input.split_first_chunk::<4>() else { return };
    let mut lengths = lengths.iter().map(|length| usize::from(*length) + 1).cycle();
    let mut rest = wire;
    let next_piece = || {
        let length = lengths.next()?.min(rest.len());
        rest.split_off(..length).filter(|piece| !piece.is_empty())
    };
    let pieces: Vec<_> = iter::from_fn(next_piece).collect();
    assert_eq!(read(&pieces), read(&[wire]));
}
