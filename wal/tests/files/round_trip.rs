//! What goes in comes out, across rolls, restarts, checkpoints, retention and torn tails.

use millrace_wal::{
    Directory, DirectoryError, JobOutcome, Offset, ReadRequest, RetainSet, ScanRequest, Value,
};

use crate::fixture::*;

#[test]
fn topics_that_share_a_log_read_back_across_rolls_and_restarts() {
    let dir = TestDir::new();
    let mut heads = [("a", 0), ("b", 0), ("c", 0)];
    let mut rng = fastrand::Rng::with_seed(1);
    for restart in 0..4 {
        let mut run = dir.open().unwrap();
        assert_eq!(run.replayed.len() as u64, heads.iter().map(|(_, head)| head).sum::<u64>());
        for _ in 0..20 {
            let ((topic, head), count) = (&mut heads[rng.usize(..3)], rng.u64(1..5));
            run.append(topic, *head + 1..=*head + count);
            *head += count;
        }
        for (topic, head) in heads {
            let from = rng.u64(1..=head);
            assert_eq!(run.read_from(topic, from), (offsets(from..=head), None));
        }
        if restart % 2 == 0 {
            run.close();
        }
    }
    let report = dir.verify();
    assert!(report.segments > 10 && report.corruption.is_empty(), "{report:?}");
}

#[test]
fn a_query_is_bounded_by_time_count_and_bytes() {
    let dir = TestDir::filled();
    let mut run = dir.open().unwrap();
    for (query, expected) in [
        (ReadRequest { not_before_ms: 42, ..query(TOPIC, 1) }, offsets(42..=48)),
        (ReadRequest { events_max: 30, ..query(TOPIC, 5) }, offsets(5..=34)),
        (ReadRequest { bytes_max: 1, ..query(TOPIC, 9) }, vec![9]),
        (query(TOPIC, EVENTS + 1), vec![]),
        (query("order", 1), vec![]),
    ] {
        let events = run.read(query.clone()).unwrap();
        let found: Vec<_> = events.iter().map(|event| event.offset().0).collect();
        assert_eq!(found, expected, "{query:?}");
    }
    assert_eq!(run.read(query(TOPIC, 9)).unwrap()[0].attribute("id"), Some(Value::Text("0009")));
}

#[test]
fn a_start_replays_only_the_checkpoint_and_what_follows() {
    let dir = TestDir::filled();
    let mut run = dir.open().unwrap();
    assert_eq!(run.records, [STATE]);
    assert_eq!(run.replayed, offsets(BEFORE_CHECKPOINT + 1..=EVENTS));
    assert_eq!(run.read_all(), offsets(1..=EVENTS));
}

#[test]
fn retention_keeps_only_what_is_needed_of_old_segments() {
    let dir = TestDir::filled();
    let mut run = dir.open().unwrap();
    let mut retained = RetainSet::default();
    for needed in [3, 40, 41] {
        retained.add_range(&TOPIC.into(), Offset(needed)..=Offset(needed));
    }
    run.compact(retained, 1_000_000);
    let kept = run.read_all();
    run.close();

    // What follows the checkpoint stays, and with it the rest of the checkpoint's segment.
    assert!((90..=BEFORE_CHECKPOINT + 1).contains(&kept[3]), "{kept:?}");
    assert_eq!(kept, [vec![3, 40, 41], offsets(kept[3]..=EVENTS)].concat());
    assert_eq!(dir.open().unwrap().read_all(), kept);
    assert_eq!(dir.verify().events, kept.len() as u64);
    assert!(!dir.file("0000000001.seg").exists());
}

#[test]
fn the_retention_floor_is_the_end_of_the_last_expired_event() {
    let dir = TestDir::new();
    let mut run = dir.open().unwrap();
    let last = run.append(TOPIC, 1..=3);
    // Each run has a segment, and these have no events.
    for _ in 0..3 {
        run.close();
        run = dir.open().unwrap();
        while run.log.append_records(&vec![STATE; 1000]).is_err() {
            run.log.run_jobs();
        }
        run.log.run_jobs();
        run.checkpoint();
        let mut retained = RetainSet::default();
        retained.add_range(&TOPIC.into(), Offset(1)..=Offset(1));
        run.compact(retained, 1_000_000);
        assert_eq!(run.log.retention_floor(), last.position);
    }
    run.append_each(4..=5);
    run.close();

    let mut run = dir.open().unwrap();
    assert_eq!(run.log.retention_floor(), last.position);
    assert!(run.log.scan(ScanRequest::After(last), usize::MAX, 0).is_none());
    let events = run.log.run_jobs().into_iter().find_map(|outcome| match outcome {
        JobOutcome::Scanned { found, .. } => Some(found.unwrap().events),
        _ => None,
    });
    assert_eq!(events.unwrap().iter().map(|event| event.offset().0).collect::<Vec<_>>(), [4, 5]);
}

#[test]
fn a_torn_batch_is_dropped_entirely_and_its_marks_become_invalid() {
    type Tear = fn(&Location);
    let tears: [Tear; 3] = [
        |location| location.flip(100),
        |location| edit(&location.file, |bytes| bytes.truncate(location.at + 40)),
        |location| edit(&location.file, |bytes| bytes[location.at..][..64].fill(0)),
    ];
    for (tear, torn) in tears.into_iter().flat_map(|tear| (3..=5).map(move |torn| (tear, torn))) {
        let dir = TestDir::new();
        let mut run = dir.open().unwrap();
        run.append_each(1..=2);
        let (synced, lost) = (run.log.tail(), run.append(TOPIC, 3..=5));
        drop(run);
        tear(&dir.locate(torn));
        let report = dir.verify();
        assert_eq!((report.notes.len(), report.corruption.len()), (1, 0), "{report:?}");

        let mut run = dir.open().unwrap();
        assert_eq!(run.replayed, [1, 2]);
        run.append_each(3..=20);
        assert!(run.log.contains(synced) && !run.log.contains(lost));
        run.close();
        assert_eq!(dir.open().unwrap().read_all(), offsets(1..=20));
    }
}

#[test]
fn the_directory_is_locked_and_keeps_its_number_of_logs() {
    let dir = TestDir::new();
    let first = Directory::open(dir.path(), 3).unwrap();
    let Err(DirectoryError::Locked { holder, .. }) = Directory::open(dir.path(), 3) else {
        panic!("the directory was opened twice");
    };
    assert_eq!(holder, std::process::id().to_string());
    drop(first);
    assert_eq!(Directory::open(dir.path(), 5).unwrap().logs(), 3);
}

#[test]
fn a_kill_during_creation_leaves_a_directory_that_opens() {
    let dir = TestDir::new();
    std::fs::create_dir(dir.file("")).unwrap();
    std::fs::write(dir.path().join("manifest.new"), "form").unwrap();
    drop(dir.open().unwrap());
    // The first segment, made and not yet grown.
    std::fs::write(dir.file("0000000001.seg"), "").unwrap();
    let mut run = dir.open().unwrap();
    run.append_each(1..=3);
    assert_eq!(run.read_all(), [1, 2, 3]);
}
