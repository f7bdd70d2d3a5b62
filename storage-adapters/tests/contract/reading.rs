//! Tails.

use std::ops::Range;
use std::thread;
use std::time::{Duration, SystemTime};

use millrace_core::{BackendOffset, TailFrom};
use millrace_storage_adapters::Outgoing;

use crate::harness::Subject;
use crate::support::{FROM_START, Seen, common, event_of_size, events, id_of};

/// How long a report that must not come is waited for.
const SILENCE: Duration = Duration::from_secs(1);
/// The same, where a server delivers again what is not acked in time.
const LONG_SILENCE: Duration = Duration::from_secs(22);

fn now() -> TailFrom {
    TailFrom::Time(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64)
}

pub(crate) fn a_tail_awaits_its_topic_and_does_not_create_it(subject: &Subject) {
    let (_turn, common) = (subject.share(), common());
    let mut driver = subject.connect(&common);
    let tail = driver.tail("t", now());
    driver.catch_up(tail).assert_has(0..0);
    assert_eq!(driver.topics(), [""; 0]);

    subject.connect(&common).write("t", events(0..40));
    let seen = driver.read(tail, 40);
    seen.assert_has(0..40);
    assert_eq!(seen.times_caught_up, 0);
}

pub(crate) fn a_tail_starts_at_a_time(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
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

pub(crate) fn a_tail_starts_at_records(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    let all = driver.fill("t", events(0..100));
    let (_, start) = *all.events.last().unwrap();

    let tail = driver.private_tail("t", TailFrom::Records(vec![start], Vec::new()));
    let mut first = Seen::default();
    first.add(driver.fetched(tail));
    assert!(first.next.keys().eq(all.next.keys()), "the first report has every partition");

    let tail = driver.private_tail("t", TailFrom::Records(vec![start], Vec::new()));
    let seen = driver.catch_up(tail);
    let skipped = all.events.iter().filter(|(_, it)| it.partition == start.partition).count() - 1;
    assert!(skipped > 0);
    assert_eq!((seen.events.len(), seen.gone), (100 - skipped, 0));
    assert!(seen.events.iter().all(|(_, it)| it.partition != start.partition || *it == start));
    assert_eq!(seen.next, all.next);
}

pub(crate) fn a_position_beyond_the_end_starts_over(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    let (_, origin) = driver.fill("t", events(0..20)).events[0];
    let tail = driver.private_tail(
        "t",
        TailFrom::Records(vec![BackendOffset { offset: 900, ..origin }], Vec::new()),
    );
    let seen = driver.catch_up(tail);
    seen.assert_has(0..20);
    assert_eq!(seen.gone, 1);
}

pub(crate) fn a_backlog_comes_in_bounded_reports(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    driver.fill("t", (0..30).map(|id| event_of_size(id, 100 << 10)).collect());
    let tail = driver.tail("t", FROM_START);
    let (mut seen, mut lags) = (Seen::default(), Vec::new());
    while seen.times_caught_up == 0 {
        let fetched = driver.fetched(tail);
        let bytes: usize = fetched.events.iter().map(|(event, _)| event.json().len()).sum();
        assert!(bytes < 3 << 19, "a report of {bytes} bytes");
        lags.push(fetched.lag);
        seen.add(fetched);
        driver.backend.advance(tail);
    }
    seen.assert_has(0..30);
    assert!(lags[0] > 0 && lags.ends_with(&[0]), "{lags:?}");
    assert_eq!(seen.next.is_empty(), subject.keeps_positions);
}

pub(crate) fn an_unreadable_record_is_counted_and_passed(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    let too_large = common().event_bytes_max;
    let sizes = [10, too_large, 10, too_large].into_iter().enumerate();
    driver.fill("t", sizes.map(|(id, size)| event_of_size(id, size)).collect());
    let tail = driver.tail("t", FROM_START);
    let seen = driver.catch_up(tail);
    assert_eq!((seen.ids(), seen.unreadable), (vec![0, 2], 2));

    driver.write("t", vec![event_of_size(4, 10)]);
    driver.read(tail, 1).assert_has(4..5);
}

/// These all go to one partition.
fn keyless(ids: Range<usize>) -> Vec<Outgoing> {
    ids.map(|id| event_of_size(id, 1)).collect()
}

pub(crate) fn a_held_report_stops_its_own_tail_only(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    driver.write("held", keyless(0..1));
    let (held, other) = (driver.tail("held", FROM_START), driver.tail("other", FROM_START));
    assert_eq!(driver.hold(held).events.len(), 1);
    driver.write("held", keyless(1..5));
    driver.write("other", keyless(0..5));
    driver.read(other, 5).assert_has(0..5);

    let silence = if subject.keeps_positions { LONG_SILENCE } else { SILENCE };
    assert!(driver.fetched_within(held, silence).is_none());
    driver.backend.advance(held);
    driver.read(held, 4).assert_has(1..5);
    // Nothing comes twice: neither what was held for so long, nor what was stored long ago.
    for tail in [held, other] {
        let again = driver.fetched_within(tail, SILENCE).map(|it| it.events).unwrap_or_default();
        let again: Vec<_> = again.iter().map(|(event, _)| id_of(event)).collect();
        assert!(again.is_empty(), "{again:?} came again to {tail:?}");
    }
}

pub(crate) fn a_later_run_gets_what_was_not_stored(subject: &Subject) {
    let (_turn, common) = (subject.share(), common());
    let mut driver = subject.connect(&common);
    driver.fill("t", keyless(0..10));
    let tail = driver.tail("t", FROM_START);
    let stored = driver.catch_up(tail);
    stored.assert_has(0..10);
    assert!(driver.fetched_within(tail, SILENCE).is_none());
    driver.write("t", keyless(10..20));
    driver.hold(tail);
    drop(driver);

    let mut driver = subject.connect(&common);
    driver.write("t", keyless(20..30));
    // A position that the server keeps counts for more than the caller's.
    let tail = driver.tail("t", if subject.keeps_positions { now() } else { stored.position() });
    driver.read(tail, 20).assert_has(10..30);
}

pub(crate) fn an_ended_tail_falls_silent(subject: &Subject) {
    let (mut driver, _turn) = subject.start();
    driver.fill("t", events(0..1));
    let tail = driver.tail("t", FROM_START);
    driver.catch_up(tail);
    driver.backend.untail(tail);
    driver.backend.advance(tail);
    driver.write("t", events(1..40));
    assert!(driver.fetched_within(tail, SILENCE).is_none_or(|it| it.events.is_empty()));
}

pub(crate) fn many_tails_share_few_threads(subject: &Subject) {
    let _alone = subject.seize();
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    let mut driver = subject.connect(&common());
    let tails: Vec<_> = (0..300).map(|n| driver.tail(&format!("t{n}"), FROM_START)).collect();
    tails.iter().for_each(|tail| driver.catch_up(*tail).assert_has(0..0));
    for n in [0, 150, 299] {
        driver.write(&format!("t{n}"), events(n..n + 1));
        driver.read(tails[n], 1).assert_has(n..n + 1);
    }
    assert!(threads() < before + 50, "{before} threads became {}", threads());
}
