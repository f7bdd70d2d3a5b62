use super::*;
use crate::ledger::Terms;

const NOW: Duration = Duration::from_micros(1);

fn tally() -> Tally {
    let ledger = Ledger::new(1, [Terms { thread: 0, audience: 1 }]);
    Tally::new(0, Template::new(256, None).unwrap(), ledger.into())
}

fn issue(tally: &mut Tally) -> (Stamp, Vec<u8>) {
    let mut event = Vec::new();
    (tally.issue(0, Duration::ZERO, NOW, &mut event), event)
}

fn publish(tally: &mut Tally) -> Vec<u8> {
    let (stamp, event) = issue(tally);
    tally.accepted(stamp, NOW);
    event
}

/// The faults of a server that takes three events and hands a reader these.
fn faults_of(deliveries: &[usize]) -> Faults {
    let (mut tally, mut order) = (tally(), OrderCheck::new(0..1));
    let events = [(); 3].map(|()| publish(&mut tally));
    for &index in deliveries {
        tally.reader_got(&events[index], &mut order, NOW);
    }
    tally.faults()
}

#[test]
fn each_way_of_failing_a_reader_has_its_own_fault() {
    assert!(!faults_of(&[0, 1, 2]).any());
    assert_eq!(faults_of(&[2]), Faults { gaps: 2, ..Faults::default() });
    assert_eq!(faults_of(&[0]), Faults { missing: 2, ..Faults::default() });
    assert_eq!(faults_of(&[0, 1, 1, 2]), Faults { repeats: 1, ..Faults::default() });
    assert_eq!(faults_of(&[0, 2, 1]), Faults { gaps: 1, repeats: 1, ..Faults::default() });
}

#[test]
fn an_event_that_we_never_published_is_corrupt() {
    let foreign = publish(&mut tally());
    let mut tally = tally();
    tally.reader_got(&foreign, &mut OrderCheck::new(0..1), NOW);
    assert_eq!(tally.faults(), Faults { corrupt: 1, ..Faults::default() });
}

#[test]
fn a_refused_event_is_neither_a_gap_nor_missing() {
    let mut tally = tally();
    let (stamp, _) = issue(&mut tally);
    tally.refused(stamp, "429".into());
    let event = publish(&mut tally);
    tally.reader_got(&event, &mut OrderCheck::new(0..1), NOW);

    let refusal = Faults { refused: 1, first_refusal: Some("429".into()), ..Faults::default() };
    assert_eq!(tally.faults(), refusal);
}

#[test]
fn work_may_come_in_any_order_but_only_once_and_is_open_until_acked() {
    let mut tally = tally();
    let (first, second) = (publish(&mut tally), publish(&mut tally));
    for event in [&second, &second, &first] {
        tally.worker_got(event, NOW);
    }
    assert_eq!(tally.faults(), Faults { repeats: 1, unanswered: 2, ..Faults::default() });

    tally.acked(3);
    assert!(tally.is_settled());
    assert_eq!(tally.window.counts.acked, 2);
}

#[test]
fn latency_includes_the_time_that_an_event_waited_to_be_sent() {
    let mut tally = tally();
    let event = publish(&mut tally);
    tally.reader_got(&event, &mut OrderCheck::new(0..1), NOW + Duration::from_nanos(500));
    assert_eq!(tally.window.timings.delivery.quantile_us(1.0), 1.5);
}

#[test]
fn a_follower_is_checked_without_the_ledger() {
    let (mut publisher, mut tally, mut next) = (tally(), tally(), 0);
    let events = [(); 4].map(|()| publish(&mut publisher));
    for event in [&events[0], &events[3], &events[1], &b"{}".to_vec()] {
        tally.follower_got(event, &mut next);
    }
    assert_eq!(tally.faults(), Faults { gaps: 2, repeats: 1, corrupt: 1, ..Faults::default() });
    assert_eq!((next, tally.window.counts.delivered), (4, 2));
}
