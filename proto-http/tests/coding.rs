//! Compressed bodies: what they unpack to, and how much one step does.

use std::io::Read;

use fastrand::Rng;
use flate2::Compression;
use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};
use millrace_proto_http::{Coding, Decompressor, Error};

fn all(mut encoder: impl Read) -> Vec<u8> {
    let mut compressed = Vec::new();
    encoder.read_to_end(&mut compressed).unwrap();
    compressed
}

fn encodings(body: &[u8]) -> [(Coding, Vec<u8>); 3] {
    let level = Compression::fast();
    [
        (Coding::Gzip, all(GzEncoder::new(body, level))),
        (Coding::Deflate, all(ZlibEncoder::new(body, level))),
        (Coding::Deflate, all(DeflateEncoder::new(body, level))),
    ]
}

/// Also returns the number of steps.
fn decompress(
    coding: Coding,
    compressed: &[u8],
    bytes_max: usize,
) -> (Result<Vec<u8>, Error>, usize) {
    let mut unpacker = Decompressor::new(coding, compressed.to_vec(), bytes_max);
    (1..).find_map(|steps| Some((unpacker.step().transpose()?, steps))).unwrap()
}

#[test]
fn a_body_comes_back_wherever_a_step_ends_and_its_limit_is_exact() {
    let mut rng = Rng::with_seed(1);
    let random = (8150..8200).chain([1, 100_000]).map(|len| (len, 255));
    for (len, largest) in random.chain([(65_536, 0), (65_537, 1), (300_000, 3)]) {
        let body = Vec::from_iter((0..len).map(|_| rng.u8(..=largest)));
        for (coding, compressed) in encodings(&body) {
            assert!(decompress(coding, &compressed, len).0 == Ok(body.clone()), "{coding:?} {len}");
            let too_large = Err(Error::DecompressedTooLarge { bytes_max: len - 1 });
            assert!(decompress(coding, &compressed, len - 1).0 == too_large, "{coding:?} {len}");
        }
    }
}

#[test]
fn a_truncated_body_or_trailing_data_is_refused() {
    for (coding, compressed) in encodings(b"one event, one event") {
        for len in 1..compressed.len() {
            assert_eq!(
                decompress(coding, &compressed[..len], 99).0,
                Err(Error::Decompression),
                "cut at {len}"
            );
        }
        assert_eq!(
            decompress(coding, &[&compressed, &b"more"[..]].concat(), 99).0,
            Err(Error::Decompression)
        );
    }
}

#[test]
fn a_step_reads_and_writes_a_bounded_amount() {
    let [(_, zeros), ..] = encodings(&vec![0; 4 << 20]);
    let too_large = Err(Error::DecompressedTooLarge { bytes_max: 1 << 20 });
    assert_eq!(decompress(Coding::Gzip, &zeros, 1 << 20), (too_large, 17));

    let ([(_, empty), ..], [(_, last), ..]) = (encodings(b""), encodings(b"end"));
    let members = [empty.repeat(2000), last].concat();
    let steps = members.len().div_ceil(8 << 10);
    assert_eq!(decompress(Coding::Gzip, &members, 3), (Ok(b"end".into()), steps));
}
