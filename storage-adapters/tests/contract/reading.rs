//! How tails must behave.

use std::ops::Range;
use std::thread;
use std::time::{Duration, SystemTime};

use millrace_core::{BackendOffset, TailFrom};
use millrace_storage_adapters::OutgoingEvent;

use crate::harness::Target;
use crate::support::{FROM_START, Received, event_of_size, events, id_of, options};

/// How long to wait for a report that must not come.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// The same wait, for a server that redelivers what is not acked in time.
const LONG_QUIET_PERIOD: Duration = Duration::from_secs(22);

fn now() -> TailFrom {
    TailFrom::Time(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64)
}

pub(crate) fn a_tail_awaits_its_topic_and_does_not_create_it(target: &Target) {
    let (_guard, options) = (target.lock_shared(), options());
    let mut driver = target.connect(&options);
    let tail = driver.tail("t", now());
    driver.catch_up(tail).assert_has(0..0);
    assert_eq!(driver.topics(), [""; 0]);

    target.connect(&options).write("t", events(0..40));
    let received = driver.read(tail, 40);
    received.assert_has(0..40);
    assert_eq!(received.times_caught_up, 0);
}

pub(crate) fn a_tail_starts_at_a_time(target: &Target) {
    let (mut driver, _guard) = target.start();
    driver.fill("t", events(0..40));
    thread::sleep(Duration::from_millis(50));
    let between = now();
    thread::sleep(Duration::from_millis(50));
    // These leave some partitions with nothing after that time.
    driver.write("t", events(40..42));

    for tail in [driver.private_tail("t", between.clone()), driver.tail("t", between)] {
        driver
            .read_until(tail, |it| it.times_caught_up > 0 && it.events.len() > 1)
            .assert_has(40..42);
    }
}

pub(crate) fn a_tail_starts_at_records(target: &Target) {
    let (mut driver, _guard) = target.start();
    let all = driver.fill("t", events(0..100));
    let (_, start) = *all.events.last().unwrap();

    let tail = driver.private_tail("t", TailFrom::Records(vec![start], Vec::new()));
    let mut first = Received::default();
    first.add(driver.fetched(tail));
    assert!(first.next.keys().eq(all.next.keys()), "the first report has every partition");

    let tail = driver.private_tail("t", TailFrom::Records(vec![start], Vec::new()));
    let received = driver.catch_up(tail);
    let skipped = all.events.iter().filter(|(_, it)| it.partition == start.partition).count() - 1;
    assert!(skipped > 0);
    assert_eq!((received.events.len(), received.lost), (100 - skipped, 0));
    assert!(received.events.iter().all(|(_, it)| it.partition != start.partition || *it == start));
    assert_eq!(received.next, all.next);
}

pub(crate) fn a_position_beyond_the_end_starts_over(target: &Target) {
    let (mut driver, _guard) = target.start();
    let (_, backend_offset) = driver.fill("t", events(0..20)).events[0];
    let tail = driver.private_tail(
        "t",
        TailFrom::Records(vec![BackendOffset { offset: 900, ..backend_offset }], Vec::new()),
    );
    let received = driver.catch_up(tail);
    received.assert_has(0..20);
    assert_eq!(received.lost, 1);
}

pub(crate) fn a_backlog_comes_in_bounded_reports(target: &Target) {
    let (mut driver, _guard) = target.start();
    driver.fill("t", (0..30).map(|id| event_of_size(id, 100 << 10)).collect());
    let tail = driver.tail("t", FROM_START);
    let (mut received, mut lags) = (Received::default(), Vec::new());
    while received.times_caught_up == 0 {
        let fetched = driver.fetched(tail);
        let bytes: usize = fetched.events.iter().map(|it| it.event.json_len()).sum();
        assert!(bytes < 3 << 19, "a report of {bytes} bytes");
        lags.push(fetched.lag);
        received.add(fetched);
        driver.backend.advance(tail);
    }
    received.assert_has(0..30);
    assert!(lags[0] > 0 && lags.ends_with(&[0]), "{lags:?}");
    assert_eq!(received.next.is_empty(), target.keeps_positions);
}

pub(crate) fn an_unreadable_record_is_counted_and_skipped(target: &Target) {
    let (mut driver, _guard) = target.start();
    let too_large = options().event_bytes_max;
    let sizes = [10, too_large, 10, too_large].into_iter().enumerate();
    driver.fill("t", sizes.map(|(id, size)| event_of_size(id, size)).collect());
    let tail = driver.tail("t", FROM_START);
    let received = driver.catch_up(tail);
    assert_eq!((received.ids(), received.unreadable), (vec![0, 2], 2));

    driver.write("t", vec![event_of_size(4, 10)]);
    driver.read(tail, 1).assert_has(4..5);
}

/// Returns events without a key, which all go to one partition.
fn keyless(ids: Range<usize>) -> Vec<OutgoingEvent> {
    ids.map(|id| event_of_size(id, 1)).collect()
}

pub(crate) fn a_tail_that_is_not_advanced_stops_no_other(target: &Target) {
    let (mut driver, _guard) = target.start();
    driver.write("held", keyless(0..1));
    let (held, other) = (driver.tail("held", FROM_START), driver.tail("other", FROM_START));
    assert_eq!(driver.hold(held).events.len(), 1);
    driver.write("held", keyless(1..5));
    driver.write("other", keyless(0..5));
    driver.read(other, 5).assert_has(0..5);

    let quiet_period = if target.keeps_positions { LONG_QUIET_PERIOD } else { QUIET_PERIOD };
    assert!(driver.fetched_within(held, quiet_period).is_none());
    driver.backend.advance(held);
    driver.read(held, 4).assert_has(1..5);
    // Nothing comes twice: neither what was held for so long, nor what was stored long ago.
    for tail in [held, other] {
        let again =
            driver.fetched_within(tail, QUIET_PERIOD).map(|it| it.events).unwrap_or_default();
        let again: Vec<_> = again.iter().map(|it| id_of(&it.event)).collect();
        assert!(again.is_empty(), "{again:?} came again to {tail:?}");
    }
}

pub(crate) fn a_later_run_gets_what_was_not_stored(target: &Target) {
    let (_guard, options) = (target.lock_shared(), options());
    let mut driver = target.connect(&options);
    driver.fill("t", keyless(0..10));
    let tail = driver.tail("t", FROM_START);
    let stored = driver.catch_up(tail);
    stored.assert_has(0..10);
    assert!(driver.fetched_within(tail, QUIET_PERIOD).is_none());
    driver.write("t", keyless(10..20));
    driver.hold(tail);
    drop(driver);

    let mut driver = target.connect(&options);
    driver.write("t", keyless(20..30));
    // A position that the server keeps overrides the caller's.
    let tail = driver.tail("t", if target.keeps_positions { now() } else { stored.position() });
    driver.read(tail, 20).assert_has(10..30);
}

pub(crate) fn an_ended_tail_reports_no_more_events(target: &Target) {
    let (mut driver, _guard) = target.start();
    driver.fill("t", events(0..1));
    let tail = driver.tail("t", FROM_START);
    driver.catch_up(tail);
    driver.backend.untail(tail);
    driver.backend.advance(tail);
    driver.write("t", events(1..40));
    assert!(driver.fetched_within(tail, QUIET_PERIOD).is_none_or(|it| it.events.is_empty()));
}

pub(crate) fn many_tails_share_few_threads(target: &Target) {
    let _guard = target.lock_exclusive();
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    let mut driver = target.connect(&options());
    let tails: Vec<_> = (0..300).map(|n| driver.tail(&format!("t{n}"), FROM_START)).collect();
    tails.iter().for_each(|tail| driver.catch_up(*tail).assert_has(0..0));
    for n in [0, 150, 299] {
        driver.write(&format!("t{n}"), events(n..n + 1));
        driver.read(tails[n], 1).assert_has(n..n + 1);
    }
    assert!(threads() < before + 50, "{before} threads became {}", threads());
}
