//! A corrupt index or head file is rebuilt. Other corruption is reported, and left in place.

use std::fs;
use std::path::Path;

use millrace_wal::{Directory, DirectoryError, FORMAT_VERSION, OpenError, repair};

use crate::fixture::*;

/// A byte in each part of an event's frame.
const PARTS: [(&str, usize); 14] = [
    ("checksum", 0),
    ("length", 4),
    ("length, beyond the file", 7),
    ("position", 8),
    ("stamp", 16),
    ("epoch", 24),
    ("version", 28),
    ("kind", 29),
    ("flags", 30),
    ("reserved byte", 31),
    ("topic", 32),
    ("JSON", 100),
    ("attribute table", 328),
    ("root of the archive", 380),
];

type Corrupt = fn(&Path);

const CORRUPTIONS: [(&str, Corrupt); 5] = [
    ("removed", |file| fs::remove_file(file).unwrap()),
    ("emptied", |file| edit(file, Vec::clear)),
    // Half of a segment may be room that was never used.
    ("cut", |file| edit(file, |bytes| bytes.truncate((bytes.len() / 2).min(200)))),
    ("zeroed", |file| edit(file, |bytes| bytes.fill(0))),
    ("flipped", |file| edit(file, |bytes| bytes[14] ^= 1)),
];

#[test]
fn a_flipped_bit_in_an_old_event_stops_a_read_there() {
    let filled = TestDir::filled();
    for (part, byte) in PARTS {
        let dir = filled.copy();
        let location = dir.locate(OLD);
        location.flip(byte);
        let damaged = fs::read(&location.file).unwrap();

        let mut run = dir.open().unwrap();
        let (before, corruption) = run.read_from(TOPIC, 1);
        let corruption = corruption.expect(part);
        assert_eq!(
            (before, &Location::of(&corruption)),
            (offsets(1..=OLD - 1), &location),
            "{part}"
        );
        assert_eq!(run.read_from(TOPIC, OLD + 1), (offsets(OLD + 1..=EVENTS), None), "{part}");
        run.close();
        assert_eq!(dir.verify().corruption, [corruption.to_string()], "{part}");
        assert!(fs::read(&location.file).unwrap() == damaged, "{part}");
    }
}

#[test]
fn a_flipped_bit_after_the_checkpoint_stops_the_start() {
    let filled = TestDir::filled();
    for (offset, (part, byte)) in
        [RECENT, EVENTS].into_iter().flat_map(|at| PARTS.map(|part| (at, part)))
    {
        let dir = filled.copy();
        let location = dir.locate(offset);
        location.flip(byte);
        assert_eq!(Location::of(&dir.open_error()), location, "{part} of event {offset}");
    }
}

#[test]
fn a_damaged_checkpoint_stops_the_start() {
    let filled = TestDir::filled();
    // The log's own record comes just before the user's.
    for (back, byte) in [(0, 33), (32, 0)] {
        let dir = filled.copy();
        let state = dir.locate_state();
        Location { file: state.file.clone(), at: state.at - back }.flip(byte);
        let found = Location::of(&dir.open_error());
        assert!(found.file == state.file && (state.at - 64..=state.at).contains(&found.at));
    }
}

#[test]
fn a_cut_or_missing_segment_is_named() {
    let filled = TestDir::filled();
    for offset in [1, OLD, BEFORE_CHECKPOINT, RECENT, EVENTS] {
        for (name, corrupt) in CORRUPTIONS {
            let dir = filled.copy();
            let segment = dir.locate(offset).file;
            corrupt(&segment);
            let case = format!("the segment of event {offset}, {name}");
            // A start has no reason to read the first segment; the first reader does.
            let corruption = match (offset, name) {
                (1, "zeroed" | "flipped") => dir.verify().corruption.remove(0),
                _ => dir.open_error().to_string(),
            };
            assert!(corruption.starts_with(segment.to_str().unwrap()), "{case}: {corruption}");
        }
    }
}

#[test]
fn a_segment_under_the_wrong_name_is_damage() {
    let dir = TestDir::filled();
    let segments = dir.files("seg");
    fs::copy(&segments[1], &segments[2]).unwrap();
    assert_eq!(Location::of(&dir.open_error()), Location { file: segments[2].clone(), at: 0 });
}

#[test]
fn an_index_is_rebuilt() {
    let filled = TestDir::filled();
    let index_only: [(_, Corrupt); 2] = [
        ("flipped in its table", |file| edit(file, |bytes| bytes[40] ^= 1)),
        ("another's", |file| _ = fs::copy(file.with_file_name("0000000001.idx"), file).unwrap()),
    ];
    for (name, corrupt) in CORRUPTIONS.into_iter().chain(index_only) {
        let dir = filled.copy();
        let index = &dir.files("idx")[2];
        let intact = fs::read(index).unwrap();
        corrupt(index);
        assert_eq!(dir.verify().corruption, [""; 0], "{name}");
        assert_eq!(dir.open().unwrap().read_all(), offsets(1..=EVENTS), "{name}");
        assert_eq!(fs::read(index).unwrap(), intact, "{name}");
    }
}

#[test]
fn rebuilding_an_index_does_not_hide_a_damaged_event() {
    let dir = TestDir::filled();
    let location = dir.locate(OLD);
    location.flip(100);
    fs::remove_file(location.file.with_extension("idx")).unwrap();
    let (before, corruption) = dir.open().unwrap().read_from(TOPIC, 1);
    assert_eq!(before, offsets(1..=before.len() as u64));
    assert_eq!(corruption.as_ref().map(Location::of), Some(location));
}

#[test]
fn without_the_head_file_a_start_reads_the_whole_log() {
    let filled = TestDir::filled();
    for (name, corrupt) in CORRUPTIONS {
        let dir = filled.copy();
        corrupt(&dir.file("head"));
        let mut run = dir.open().unwrap();
        assert_eq!(run.replayed, offsets(1..=EVENTS), "{name}");
        assert_eq!(run.read_all(), offsets(1..=EVENTS), "{name}");
    }
}

#[test]
fn a_damaged_manifest_is_refused_and_salvage_writes_it_again() {
    let filled = TestDir::filled();
    for (name, corrupt) in CORRUPTIONS {
        let dir = filled.copy();
        let manifest = dir.path().join("manifest");
        corrupt(&manifest);
        let before = dir.contents();
        let error = Directory::open(dir.path(), 4).unwrap_err();
        assert!(matches!(&error, DirectoryError::Corrupt { path, .. } if *path == manifest));
        assert_eq!(dir.verify().corruption.len(), 1, "{name}");
        assert!(dir.contents() == before, "{name}");

        repair::salvage(dir.path(), 9).unwrap();
        assert!(dir.contents() == filled.contents(), "{name}");
    }
}

#[test]
fn a_missing_log_is_refused() {
    let dir = TestDir::filled();
    fs::remove_dir_all(dir.file("")).unwrap();
    let error = Directory::open(dir.path(), 1).unwrap_err().to_string();
    assert!(error.contains("log-0000 is missing"), "{error}");
}

#[test]
fn a_newer_format_is_refused_by_name_even_by_the_tools() {
    // The manifest has one version more than the frames.
    const NEWER: u8 = FORMAT_VERSION + 2;
    let in_manifest = |dir: &TestDir| {
        fs::write(dir.path().join("manifest"), format!("format={NEWER}\nshape=new\n")).unwrap();
        Directory::open(dir.path(), 1).unwrap_err().to_string()
    };
    let in_frame = |dir: &TestDir| {
        let Location { file, at } = dir.locate(EVENTS);
        edit(&file, |bytes| {
            let frame = &mut bytes[at..];
            let end = 32 + u32::from_le_bytes(frame[4..8].try_into().unwrap()) as usize;
            frame[28] = NEWER;
            let checksum = crc32c::crc32c(&frame[4..end]);
            frame[..4].copy_from_slice(&checksum.to_le_bytes());
        });
        let Err(error @ OpenError::NewerFormat { .. }) = dir.open() else { panic!("opened") };
        error.to_string()
    };
    for upgrade in [in_manifest, in_frame] {
        let dir = TestDir::filled();
        let error = upgrade(&dir);
        assert!(error.contains(&format!("format version {NEWER}")), "{error}");
        let before = dir.contents();
        assert_eq!(repair::verify(dir.path()).unwrap_err().to_string(), error);
        assert_eq!(repair::salvage(dir.path(), 9).unwrap_err().to_string(), error);
        assert!(dir.contents() == before);
    }
}
