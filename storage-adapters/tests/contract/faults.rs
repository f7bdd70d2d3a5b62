//! A server that goes away: no write is confirmed that it lacks, and all recovers by itself.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use millrace_storage_adapters::{Common, FaultKind};

use crate::harness::Subject;
use crate::support::{Driver, FROM_START, PATIENCE, Seen, common, events};

const PRODUCE_TIMEOUT: Duration = Duration::from_secs(3);
/// What a busy machine may add to a deadline.
const SLACK: Duration = Duration::from_secs(2);

fn impatient() -> Common {
    Common { produce_timeout: PRODUCE_TIMEOUT, ..common() }
}

#[track_caller]
fn assert_write_fails_in_time(driver: &mut Driver, topic: &str, ids: Range<usize>) {
    let began = Instant::now();
    for outcome in driver.try_write(topic, events(ids)) {
        assert_eq!(outcome.unwrap_err().kind, FaultKind::Unavailable);
    }
    assert!(began.elapsed() < PRODUCE_TIMEOUT + SLACK);
}

/// A server that has just come up may need a moment more.
#[track_caller]
fn write_eventually(driver: &mut Driver, topic: &str, ids: Range<usize>) {
    let began = Instant::now();
    while let Some(Err(fault)) =
        driver.try_write(topic, events(ids.clone())).into_iter().find(Result::is_err)
    {
        assert!(began.elapsed() < PATIENCE, "{fault}");
    }
}

/// Writes that failed may be there too, and any may be there twice.
fn includes(seen: &Seen, ids: impl IntoIterator<Item = usize>) -> bool {
    let seen = BTreeSet::from_iter(seen.ids());
    ids.into_iter().all(|id| seen.contains(&id))
}

pub(crate) fn fault_down_at_start(subject: &Subject) {
    let (_turn, mut server) = subject.seize();
    let common = impatient();
    let mut earlier = subject.connect(&common);
    write_eventually(&mut earlier, "t", 0..10);
    drop(earlier);
    server.command("kill");

    let mut driver = subject.connect(&common);
    let tail = driver.tail("t", FROM_START);
    for _ in 0..2 {
        assert_eq!(driver.down().kind, FaultKind::Unavailable);
    }
    assert_write_fails_in_time(&mut driver, "t", 100..110);
    assert!(driver.fetched_within(tail, Duration::ZERO).is_none(), "it cannot have caught up");

    server.command("restart");
    driver.up();
    write_eventually(&mut driver, "t", 10..20);
    let seen = driver.read_until(tail, |seen| includes(seen, 0..20));
    assert!(seen.ids().iter().all(|id| *id < 20), "a write that was never sent is stored");
}

pub(crate) fn fault_killed_while_writing(subject: &Subject) {
    const EACH: usize = 5;
    let (_turn, mut server) = subject.seize();
    let mut driver = subject.connect(&impatient());
    driver.up();
    write_eventually(&mut driver, "t", 0..EACH);
    let tail = driver.tail("t", FROM_START);

    let mut writes = Vec::new();
    thread::scope(|scope| {
        let killer = scope.spawn(|| {
            thread::sleep(Duration::from_millis(300));
            server.command("kill");
        });
        while !killer.is_finished() {
            let first = (writes.len() + 1) * EACH;
            writes.push(driver.produce("t", events(first..first + EACH)));
            thread::sleep(Duration::from_millis(10));
        }
    });
    let outcomes = writes.into_iter().flat_map(|write| driver.outcomes(write));
    let confirmed = (EACH..).zip(outcomes).filter(|(_, outcome)| outcome.is_ok());
    let confirmed: Vec<_> = (0..EACH).chain(confirmed.map(|(id, _)| id)).collect();
    assert_eq!(driver.down().kind, FaultKind::Unavailable);

    server.command("restart");
    driver.up();
    let later = 1_000_000..1_000_000 + EACH;
    write_eventually(&mut driver, "t", later.clone());
    let seen =
        driver.read_until(tail, |it| includes(it, confirmed.iter().copied().chain(later.clone())));
    assert_eq!(seen.gone, 0);
}

pub(crate) fn fault_hanging(subject: &Subject) {
    let (_turn, mut server) = subject.seize();
    let [mut driver, mut leaver] = [(); 2].map(|()| subject.connect(&impatient()));
    driver.up();
    write_eventually(&mut driver, "t", 0..10);
    write_eventually(&mut leaver, "t", 0..10);
    let tail = driver.tail("t", FROM_START);
    leaver.tail("t", FROM_START);
    driver.read_until(tail, |seen| includes(seen, 0..10));

    server.command("pause");
    leaver.produce("t", events(10..20));
    assert_write_fails_in_time(&mut driver, "t", 10..20);
    assert_eq!(driver.down().kind, FaultKind::Unavailable);
    let began = Instant::now();
    drop(leaver);
    assert!(began.elapsed() < Duration::from_secs(1));

    server.command("resume");
    driver.up();
    write_eventually(&mut driver, "t", 20..30);
    assert_eq!(driver.read_until(tail, |seen| includes(seen, 20..30)).gone, 0);
}

pub(crate) fn fault_back_without_its_data(subject: &Subject) {
    let (_turn, mut server) = subject.seize();
    let mut driver = subject.connect(&common());
    driver.up();
    driver.write("t", events(0..62));
    let tail = driver.tail("t", FROM_START);
    let before = driver.read(tail, 62);

    server.command("wipe");
    // Fewer than before in each partition, so that every position lies beyond the end.
    write_eventually(&mut driver, "t", 62..93);
    let after = driver.read_until(tail, |seen| includes(seen, 62..93));
    assert!(after.ids().iter().all(|id| *id >= 62));
    if !subject.keeps_positions {
        let lost = before.next.values().filter(|offset| **offset > 0).count() as u64;
        assert!((1..=lost).contains(&after.gone), "{} gone of {lost} partitions", after.gone);
    }
}
