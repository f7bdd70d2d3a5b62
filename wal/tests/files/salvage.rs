//! Salvage keeps every whole frame, and the damaged log beside the new one.

use std::fs;

use millrace_wal::repair::salvage;

use crate::fixture::*;

/// Salvages a log that has lost these events, and checks that it has all the others.
#[track_caller]
fn assert_salvages(folder: &Folder, lost: &[u64]) {
    let damaged: Vec<_> =
        folder.files("seg").into_iter().map(|file| (fs::read(&file).unwrap(), file)).collect();
    let whole: Vec<_> = (1..=EVENTS).filter(|offset| !lost.contains(offset)).collect();

    let salvaged = salvage(folder.path(), 9).unwrap();
    assert_eq!(salvaged.events, whole.len() as u64);
    for (bytes, file) in damaged {
        assert!(fs::read(salvaged.originals[0].join(file.file_name().unwrap())).unwrap() == bytes);
    }
    assert_eq!(folder.verify().damage, [""; 0]);
    let mut run = folder.open().unwrap();
    assert_eq!(run.records, [STATE]);
    assert_eq!(run.read_all(), whole);
}

#[test]
fn only_the_damaged_events_are_lost() {
    let folder = Folder::filled();
    folder.place_of(OLD).flip(4);
    folder.place_of(RECENT).flip(100);
    assert_salvages(&folder, &[OLD, RECENT]);
}

#[test]
fn only_the_events_of_a_missing_segment_are_lost() {
    let folder = Folder::filled();
    let segment = folder.place_of(OLD).file;
    let lost: Vec<_> = (1..=2 * OLD).filter(|at| folder.place_of(*at).file == segment).collect();
    fs::remove_file(segment).unwrap();
    assert_salvages(&folder, &lost);
}

#[test]
fn marks_from_before_the_damage_are_not_honoured() {
    let folder = Folder::filled();
    let mark = folder.open().unwrap().read(query(TOPIC, 1)).unwrap()[0].mark();
    assert!(folder.open().unwrap().log.contains(mark));
    folder.place_of(OLD).flip(100);
    salvage(folder.path(), 9).unwrap();
    assert!(!folder.open().unwrap().log.contains(mark));
}

#[test]
fn a_whole_log_is_left_alone() {
    let folder = Folder::filled();
    let before = folder.contents();
    let salvaged = salvage(folder.path(), 9).unwrap();
    assert!(salvaged.damage.is_empty() && salvaged.originals.is_empty());
    assert!(folder.contents() == before);
}

#[test]
fn a_salvage_killed_between_its_renames_is_finished_by_the_next() {
    let folder = Folder::filled();
    folder.place_of(OLD).flip(100);
    salvage(folder.path(), 9).unwrap();
    fs::rename(folder.file(""), folder.path().join("log-0000.salvaged")).unwrap();
    salvage(folder.path(), 9).unwrap();
    assert_eq!(folder.open().unwrap().read_all().len() as u64, EVENTS - 1);
}
