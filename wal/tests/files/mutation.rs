//! Seeded properties of the frame parser. `fuzz/` searches the same ground without a seed.

use std::fs;

use fastrand::Rng;
use millrace_wal::{OpenError, fuzz_frame};

use crate::fixture::*;

/// The kind and archive of each frame of a log, which is how `fuzz_frame` takes them.
fn archives(dir: &TestDir) -> Vec<Vec<u8>> {
    let mut archives = Vec::new();
    for file in dir.files("seg") {
        let bytes = fs::read(file).unwrap();
        let mut rest = &bytes[..];
        while let Some(header) = rest.first_chunk::<32>().filter(|header| header[29] != 0) {
            let len = u32::from_le_bytes(header[4..8].try_into().unwrap()) as usize;
            archives.push([&[header[29]], &rest[32..][..len]].concat());
            rest = &rest[32 + len.next_multiple_of(8)..];
        }
    }
    archives
}

/// A checksum shows only that the disk kept the bytes, so an archive is still validated.
#[test]
fn a_mutated_archive_with_a_valid_checksum_is_read_or_refused() {
    let archives = archives(&TestDir::filled());
    assert!(archives.iter().all(|archive| fuzz_frame(archive)));
    let mut refused = 0;
    for seed in 0..20_000 {
        let mut rng = Rng::with_seed(seed);
        let mut archive = rng.choice(&archives).unwrap().clone();
        // The pointers and lengths are at the end, and the kind is at the start.
        let at = archive.len().saturating_sub(rng.usize(1..=64));
        match rng.u8(..4) {
            0 => archive[0] = rng.u8(..32),
            1 => archive.truncate(at),
            _ => archive[at] = rng.u8(..),
        }
        refused += usize::from(!fuzz_frame(&archive));
    }
    assert!((5000..19_000).contains(&refused), "{refused} were refused");
}

#[test]
fn any_flipped_bit_in_any_file_is_harmless_or_reported() {
    let filled = TestDir::filled();
    let files = filled
        .contents()
        .into_iter()
        .filter(|(name, bytes)| name != "manifest" && !bytes.is_empty());
    let names: Vec<_> = files.map(|(name, _)| name).collect();
    let mut reported = 0;
    for seed in 0..100 {
        let (mut rng, dir) = (Rng::with_seed(seed), filled.copy());
        edit(&dir.path().join(rng.choice(&names).unwrap()), |bytes| {
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1 << rng.u8(..8);
        });
        let report = dir.verify();
        let corruption = match dir.open().map(|mut run| run.read_from(TOPIC, 1)) {
            Ok((read, None)) => {
                assert_eq!(read, offsets(1..=EVENTS), "seed {seed}");
                continue;
            }
            Ok((read, Some(corruption))) => {
                assert_eq!(read, offsets(1..=read.len() as u64), "seed {seed}");
                corruption
            }
            Err(OpenError::Corrupt(corruption)) => corruption,
            Err(error) => panic!("seed {seed}: {error}"),
        };
        assert!(report.corruption.contains(&corruption.to_string()), "seed {seed}: {report:?}");
        reported += 1;
    }
    assert!(reported > 20, "only {reported} flips were reported");
}
