//! Salvage keeps every valid frame, and the damaged log beside the new one.

use std::fs;

use millrace_wal::repair::salvage;

use crate::fixture::*;

/// Salvages a log that has lost these events, and checks that it has all the others.
#[track_caller]
fn assert_salvages(dir: &TestDir, lost: &[u64]) {
    let damaged: Vec<_> =
        dir.files("seg").into_iter().map(|file| (fs::read(&file).unwrap(), file)).collect();
    let intact: Vec<_> = (1..=EVENTS).filter(|offset| !lost.contains(offset)).collect();

    let salvaged = salvage(dir.path(), 9).unwrap();
    assert_eq!(salvaged.events, intact.len() as u64);
    for (bytes, file) in damaged {
        assert!(fs::read(salvaged.originals[0].join(file.file_name().unwrap())).unwrap() == bytes);
    }
    assert_eq!(dir.verify().corruption, [""; 0]);
    let mut run = dir.open().unwrap();
    assert_eq!(run.records, [STATE]);
    assert_eq!(run.read_all(), intact);
}

#[test]
fn only_the_damaged_events_are_lost() {
    let dir = TestDir::filled();
    dir.locate(OLD).flip(4);
    dir.locate(RECENT).flip(100);
    assert_salvages(&dir, &[OLD, RECENT]);
}

#[test]
fn only_the_events_of_a_missing_segment_are_lost() {
    let dir = TestDir::filled();
    let segment = dir.locate(OLD).file;
    let lost: Vec<_> = (1..=2 * OLD).filter(|at| dir.locate(*at).file == segment).collect();
    fs::remove_file(segment).unwrap();
    assert_salvages(&dir, &lost);
}

#[test]
fn marks_from_before_a_salvage_are_invalid() {
    let dir = TestDir::filled();
    let mark = dir.open().unwrap().read(query(TOPIC, 1)).unwrap()[0].mark();
    assert!(dir.open().unwrap().log.contains(mark));
    dir.locate(OLD).flip(100);
    salvage(dir.path(), 9).unwrap();
    assert!(!dir.open().unwrap().log.contains(mark));
}

#[test]
fn an_intact_log_is_left_alone() {
    let dir = TestDir::filled();
    let before = dir.contents();
    let salvaged = salvage(dir.path(), 9).unwrap();
    assert!(salvaged.corruption.is_empty() && salvaged.originals.is_empty());
    assert!(dir.contents() == before);
}

#[test]
fn a_salvage_killed_between_its_renames_is_finished_by_the_next() {
    let dir = TestDir::filled();
    dir.locate(OLD).flip(100);
    salvage(dir.path(), 9).unwrap();
    fs::rename(dir.file(""), dir.path().join("log-0000.salvaged")).unwrap();
    salvage(dir.path(), 9).unwrap();
    assert_eq!(dir.open().unwrap().read_all().len() as u64, EVENTS - 1);
}
