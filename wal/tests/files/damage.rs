//! An index or head file is made again. Anything else is reported by file and position, and stays.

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

type Harm = fn(&Path);

const HARMS: [(&str, Harm); 5] = [
    ("removed", |file| fs::remove_file(file).unwrap()),
    ("emptied", |file| edit(file, Vec::clear)),
    // Half of a segment may be room that was never used.
    ("cut", |file| edit(file, |bytes| bytes.truncate((bytes.len() / 2).min(200)))),
    ("zeroed", |file| edit(file, |bytes| bytes.fill(0))),
    ("flipped", |file| edit(file, |bytes| bytes[14] ^= 1)),
];

#[test]
fn a_flipped_bit_in_an_old_event_stops_a_read_there() {
    let filled = Folder::filled();
    for (part, byte) in PARTS {
        let folder = filled.copy();
        let place = folder.place_of(OLD);
        place.flip(byte);
        let damaged = fs::read(&place.file).unwrap();

        let mut run = folder.open().unwrap();
        let (before, damage) = run.read_from(TOPIC, 1);
        let damage = damage.expect(part);
        assert_eq!((before, &Place::of(&damage)), (offsets(1..=OLD - 1), &place), "{part}");
        assert_eq!(run.read_from(TOPIC, OLD + 1), (offsets(OLD + 1..=EVENTS), None), "{part}");
        run.close();
        assert_eq!(folder.verify().damage, [damage.to_string()], "{part}");
        assert!(fs::read(&place.file).unwrap() == damaged, "{part}");
    }
}

#[test]
fn a_flipped_bit_after_the_checkpoint_stops_the_start() {
    let filled = Folder::filled();
    for (offset, (part, byte)) in
        [RECENT, EVENTS].into_iter().flat_map(|at| PARTS.map(|part| (at, part)))
    {
        let folder = filled.copy();
        let place = folder.place_of(offset);
        place.flip(byte);
        assert_eq!(Place::of(&folder.refusal()), place, "{part} of event {offset}");
    }
}

#[test]
fn a_damaged_checkpoint_stops_the_start() {
    let filled = Folder::filled();
    // The log's own record comes just before the user's.
    for (back, byte) in [(0, 33), (32, 0)] {
        let folder = filled.copy();
        let state = folder.place_of_state();
        Place { file: state.file.clone(), at: state.at - back }.flip(byte);
        let found = Place::of(&folder.refusal());
        assert!(found.file == state.file && (state.at - 64..=state.at).contains(&found.at));
    }
}

#[test]
fn a_cut_or_missing_segment_is_named() {
    let filled = Folder::filled();
    for offset in [1, OLD, BEFORE_CHECKPOINT, RECENT, EVENTS] {
        for (name, harm) in HARMS {
            let folder = filled.copy();
            let segment = folder.place_of(offset).file;
            harm(&segment);
            let case = format!("the segment of event {offset}, {name}");
            // A start has no reason to read the first segment; the first reader does.
            let damage = match (offset, name) {
                (1, "zeroed" | "flipped") => folder.verify().damage.remove(0),
                _ => folder.refusal().to_string(),
            };
            assert!(damage.starts_with(segment.to_str().unwrap()), "{case}: {damage}");
        }
    }
}

#[test]
fn a_segment_under_the_wrong_name_is_damage() {
    let folder = Folder::filled();
    let segments = folder.files("seg");
    fs::copy(&segments[1], &segments[2]).unwrap();
    assert_eq!(Place::of(&folder.refusal()), Place { file: segments[2].clone(), at: 0 });
}

#[test]
fn an_index_is_rebuilt() {
    let filled = Folder::filled();
    let further: [(_, Harm); 2] = [
        ("flipped in its table", |file| edit(file, |bytes| bytes[40] ^= 1)),
        ("another's", |file| _ = fs::copy(file.with_file_name("0000000001.idx"), file).unwrap()),
    ];
    for (name, harm) in HARMS.into_iter().chain(further) {
        let folder = filled.copy();
        let index = &folder.files("idx")[2];
        let whole = fs::read(index).unwrap();
        harm(index);
        assert_eq!(folder.verify().damage, [""; 0], "{name}");
        assert_eq!(folder.open().unwrap().read_all(), offsets(1..=EVENTS), "{name}");
        assert_eq!(fs::read(index).unwrap(), whole, "{name}");
    }
}

#[test]
fn rebuilding_an_index_does_not_hide_a_damaged_event() {
    let folder = Folder::filled();
    let place = folder.place_of(OLD);
    place.flip(100);
    fs::remove_file(place.file.with_extension("idx")).unwrap();
    let (before, damage) = folder.open().unwrap().read_from(TOPIC, 1);
    assert_eq!(before, offsets(1..=before.len() as u64));
    assert_eq!(damage.as_ref().map(Place::of), Some(place));
}

#[test]
fn without_the_head_file_a_start_reads_the_whole_log() {
    let filled = Folder::filled();
    for (name, harm) in HARMS {
        let folder = filled.copy();
        harm(&folder.file("head"));
        let mut run = folder.open().unwrap();
        assert_eq!(run.replayed, offsets(1..=EVENTS), "{name}");
        assert_eq!(run.read_all(), offsets(1..=EVENTS), "{name}");
    }
}

#[test]
fn a_damaged_manifest_is_refused_and_salvage_writes_it_again() {
    let filled = Folder::filled();
    for (name, harm) in HARMS {
        let folder = filled.copy();
        let manifest = folder.path().join("manifest");
        harm(&manifest);
        let before = folder.contents();
        let refusal = Directory::open(folder.path(), 4).unwrap_err();
        assert!(matches!(&refusal, DirectoryError::Damaged { path, .. } if *path == manifest));
        assert_eq!(folder.verify().damage.len(), 1, "{name}");
        assert!(folder.contents() == before, "{name}");

        repair::salvage(folder.path(), 9).unwrap();
        assert!(folder.contents() == filled.contents(), "{name}");
    }
}

#[test]
fn a_missing_log_is_refused() {
    let folder = Folder::filled();
    fs::remove_dir_all(folder.file("")).unwrap();
    let refusal = Directory::open(folder.path(), 1).unwrap_err().to_string();
    assert!(refusal.contains("log-0000 is missing"), "{refusal}");
}

#[test]
fn a_newer_format_is_refused_by_name_even_by_the_tools() {
    const NEWER: u8 = FORMAT_VERSION + 1;
    let in_manifest = |folder: &Folder| {
        fs::write(folder.path().join("manifest"), format!("format={NEWER}\nshape=new\n")).unwrap();
        Directory::open(folder.path(), 1).unwrap_err().to_string()
    };
    let in_frame = |folder: &Folder| {
        let Place { file, at } = folder.place_of(EVENTS);
        edit(&file, |bytes| {
            let frame = &mut bytes[at..];
            let end = 32 + u32::from_le_bytes(frame[4..8].try_into().unwrap()) as usize;
            frame[28] = NEWER;
            let checksum = crc32c::crc32c(&frame[4..end]);
            frame[..4].copy_from_slice(&checksum.to_le_bytes());
        });
        let Err(refusal @ OpenError::NewerFormat { .. }) = folder.open() else { panic!("opened") };
        refusal.to_string()
    };
    for upgrade in [in_manifest, in_frame] {
        let folder = Folder::filled();
        let refusal = upgrade(&folder);
        assert!(refusal.contains(&format!("format version {NEWER}")), "{refusal}");
        let before = folder.contents();
        assert_eq!(repair::verify(folder.path()).unwrap_err().to_string(), refusal);
        assert_eq!(repair::salvage(folder.path(), 9).unwrap_err().to_string(), refusal);
        assert!(folder.contents() == before);
    }
}
