//! Server failures: no write is confirmed that the server lacks, and the backend recovers by
//! itself.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use millrace_storage_adapters::{BackendOptions, ErrorKind};

use crate::harness::Target;
use crate::support::{Driver, FROM_START, Received, TIMEOUT, events, options};

const PRODUCE_TIMEOUT: Duration = Duration::from_secs(3);
/// What a busy machine may add to a deadline.
const SLACK: Duration = Duration::from_secs(2);

fn short_timeout() -> BackendOptions {
    BackendOptions { produce_timeout: PRODUCE_TIMEOUT, ..options() }
}

#[track_caller]
fn assert_write_fails_in_time(driver: &mut Driver, topic: &str, ids: Range<usize>) {
    let started_at = Instant::now();
    for result in driver.try_write(topic, events(ids)) {
        assert_eq!(result.unwrap_err().kind, ErrorKind::Unavailable);
    }
    assert!(started_at.elapsed() < PRODUCE_TIMEOUT + SLACK);
}

/// A server that has just come up may need a moment more.
#[track_caller]
fn write_eventually(driver: &mut Driver, topic: &str, ids: Range<usize>) {
    let started_at = Instant::now();
    while let Some(Err(error)) =
        driver.try_write(topic, events(ids.clone())).into_iter().find(Result::is_err)
    {
        assert!(started_at.elapsed() < TIMEOUT, "{error}");
    }
}

/// Writes that failed may be there too, and any may be there twice.
fn includes(received: &Received, ids: impl IntoIterator<Item = usize>) -> bool {
    let received = BTreeSet::from_iter(received.ids());
    ids.into_iter().all(|id| received.contains(&id))
}

pub(crate) fn fault_down_at_start(target: &Target) {
    let (_guard, mut server) = target.lock_exclusive();
    let options = short_timeout();
    let mut earlier = target.connect(&options);
    write_eventually(&mut earlier, "t", 0..10);
    drop(earlier);
    server.command("kill");

    let mut driver = target.connect(&options);
    let tail = driver.tail("t", FROM_START);
    for _ in 0..2 {
        assert_eq!(driver.down().kind, ErrorKind::Unavailable);
    }
    assert_write_fails_in_time(&mut driver, "t", 100..110);
    assert!(driver.fetched_within(tail, Duration::ZERO).is_none(), "it cannot have caught up");

    server.command("restart");
    driver.up();
    write_eventually(&mut driver, "t", 10..20);
    let received = driver.read_until(tail, |received| includes(received, 0..20));
    assert!(received.ids().iter().all(|id| *id < 20), "a write that was never sent is stored");
}

pub(crate) fn fault_killed_while_writing(target: &Target) {
    const EVENTS_PER_WRITE: usize = 5;
    let (_guard, mut server) = target.lock_exclusive();
    let mut driver = target.connect(&short_timeout());
    driver.up();
    write_eventually(&mut driver, "t", 0..EVENTS_PER_WRITE);
    let tail = driver.tail("t", FROM_START);

    let mut writes = Vec::new();
    thread::scope(|scope| {
        let killer = scope.spawn(|| {
            thread::sleep(Duration::from_millis(300));
            server.command("kill");
        });
        while !killer.is_finished() {
            let first = (writes.len() + 1) * EVENTS_PER_WRITE;
            writes.push(driver.produce("t", events(first..first + EVENTS_PER_WRITE)));
            thread::sleep(Duration::from_millis(10));
        }
    });
    let results = writes.into_iter().flat_map(|write| driver.results(write));
    let confirmed = (EVENTS_PER_WRITE..).zip(results).filter(|(_, result)| result.is_ok());
    let confirmed: Vec<_> = (0..EVENTS_PER_WRITE).chain(confirmed.map(|(id, _)| id)).collect();
    assert_eq!(driver.down().kind, ErrorKind::Unavailable);

    server.command("restart");
    driver.up();
    let later = 1_000_000..1_000_000 + EVENTS_PER_WRITE;
    write_eventually(&mut driver, "t", later.clone());
    let received =
        driver.read_until(tail, |it| includes(it, confirmed.iter().copied().chain(later.clone())));
    assert_eq!(received.lost, 0);
}

pub(crate) fn fault_hanging(target: &Target) {
    let (_guard, mut server) = target.lock_exclusive();
    let [mut driver, mut dropped] = [(); 2].map(|()| target.connect(&short_timeout()));
    driver.up();
    write_eventually(&mut driver, "t", 0..10);
    write_eventually(&mut dropped, "t", 0..10);
    let tail = driver.tail("t", FROM_START);
    dropped.tail("t", FROM_START);
    driver.read_until(tail, |received| includes(received, 0..10));

    server.command("pause");
    dropped.produce("t", events(10..20));
    assert_write_fails_in_time(&mut driver, "t", 10..20);
    assert_eq!(driver.down().kind, ErrorKind::Unavailable);
    let started_at = Instant::now();
    drop(dropped);
    assert!(started_at.elapsed() < Duration::from_secs(1));

    server.command("resume");
    driver.up();
    write_eventually(&mut driver, "t", 20..30);
    assert_eq!(driver.read_until(tail, |received| includes(received, 20..30)).lost, 0);
}

pub(crate) fn fault_back_without_its_data(target: &Target) {
    let (_guard, mut server) = target.lock_exclusive();
    let mut driver = target.connect(&options());
    driver.up();
    driver.write("t", events(0..62));
    let tail = driver.tail("t", FROM_START);
    let before = driver.read(tail, 62);

    server.command("wipe");
    // Fewer than before in each partition, so that every position lies beyond the end.
    write_eventually(&mut driver, "t", 62..93);
    let after = driver.read_until(tail, |received| includes(received, 62..93));
    assert!(after.ids().iter().all(|id| *id >= 62));
    if !target.keeps_positions {
        let partitions = before.next.values().filter(|offset| **offset > 0).count() as u64;
        assert!(
            (1..=partitions).contains(&after.lost),
            "{} lost in {partitions} partitions",
            after.lost
        );
    }
}
