use super::*;
use crate::tracker::FlowSpec;

const NOW: Duration = Duration::from_micros(1);

fn recorder() -> Recorder {
    let tracker = DeliveryTracker::new(1, [FlowSpec { thread: 0, deliveries_per_event: 1 }]);
    Recorder::new(0, Template::new(256, None).unwrap(), tracker.into())
}

fn on_publish(recorder: &mut Recorder) -> (Stamp, Vec<u8>) {
    let mut event = Vec::new();
    (recorder.on_publish(0, Duration::ZERO, NOW, &mut event), event)
}

fn publish(recorder: &mut Recorder) -> Vec<u8> {
    let (stamp, event) = on_publish(recorder);
    recorder.on_accepted(stamp, NOW);
    event
}

/// The faults of a server that accepts three events and sends a reader those at `deliveries`.
fn faults_of(deliveries: &[usize]) -> Faults {
    let (mut recorder, mut order) = (recorder(), OrderCheck::new(0..1));
    let events = [(); 3].map(|()| publish(&mut recorder));
    for &index in deliveries {
        recorder.on_reader_event(&events[index], &mut order, NOW);
    }
    recorder.faults()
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
fn an_event_that_was_never_published_is_corrupt() {
    let foreign = publish(&mut recorder());
    let mut recorder = recorder();
    recorder.on_reader_event(&foreign, &mut OrderCheck::new(0..1), NOW);
    assert_eq!(recorder.faults(), Faults { corrupt: 1, ..Faults::default() });
}

#[test]
fn a_refused_event_is_neither_a_gap_nor_missing() {
    let mut recorder = recorder();
    let (stamp, _) = on_publish(&mut recorder);
    recorder.on_refused(stamp, "429".into());
    let event = publish(&mut recorder);
    recorder.on_reader_event(&event, &mut OrderCheck::new(0..1), NOW);

    let error = Faults { refused: 1, first_refusal: Some("429".into()), ..Faults::default() };
    assert_eq!(recorder.faults(), error);
}

#[test]
fn work_may_come_in_any_order_but_only_once_and_is_open_until_acked() {
    let mut recorder = recorder();
    let (first, second) = (publish(&mut recorder), publish(&mut recorder));
    for event in [&second, &second, &first] {
        recorder.on_worker_event(event, NOW);
    }
    assert_eq!(recorder.faults(), Faults { repeats: 1, unanswered: 2, ..Faults::default() });

    recorder.on_acked(3);
    assert!(recorder.is_settled());
    assert_eq!(recorder.window.counts.acked, 2);
}

#[test]
fn latency_includes_the_time_that_an_event_waited_to_be_sent() {
    let mut recorder = recorder();
    let event = publish(&mut recorder);
    recorder.on_reader_event(&event, &mut OrderCheck::new(0..1), NOW + Duration::from_nanos(500));
    assert_eq!(recorder.window.timings.delivery.quantile_us(1.0), 1.5);
}

#[test]
fn a_follower_is_checked_without_the_tracker() {
    let (mut publisher, mut recorder, mut next) = (recorder(), recorder(), 0);
    let events = [(); 4].map(|()| publish(&mut publisher));
    for event in [&events[0], &events[3], &events[1], &b"{}".to_vec()] {
        recorder.on_follower_event(event, &mut next);
    }
    assert_eq!(recorder.faults(), Faults { gaps: 2, repeats: 1, corrupt: 1, ..Faults::default() });
    assert_eq!((next, recorder.window.counts.delivered), (4, 2));
}
