//! Arrival times when the wall clock is wrong, and then set right.

use millrace_wal::{CLOCK_TOLERANCE_MS, Offset, ReadRequest, RetainSet, repair};

use crate::fixture::*;

const NOW: u64 = 1_800_000_000_000;
const YEAR: u64 = 365 * 86_400_000;

impl OpenLog {
    /// Appends an event as a broker does whose clock says `now_ms`.
    fn append_at(&mut self, offset: u64, now_ms: u64) {
        self.log.set_clock(now_ms);
        let time_ms = now_ms.max(self.log.time_ms());
        self.append_timed(TOPIC, offset..=offset, |_| time_ms);
    }

    fn arrivals(&mut self) -> Vec<u64> {
        let (mut arrivals, mut from) = (Vec::new(), 1);
        loop {
            let events = self.read(query(TOPIC, from)).unwrap();
            let Some(last) = events.last() else { return arrivals };
            from = last.offset().0 + 1;
            arrivals.extend(events.iter().map(|event| event.arrival_ms()));
        }
    }

    fn first_since(&mut self, not_before_ms: u64) -> Option<u64> {
        let events = self.read(ReadRequest { not_before_ms, ..query(TOPIC, 1) }).unwrap();
        events.first().map(|event| event.offset().0)
    }
}

#[test]
fn a_small_step_back_changes_no_time() {
    let dir = TestDir::new();
    let mut run = dir.open().unwrap();
    for (offset, now_ms) in (1..).zip([NOW, NOW - CLOCK_TOLERANCE_MS, NOW + 1]) {
        run.append_at(offset, now_ms);
    }
    assert_eq!(run.arrivals(), [NOW, NOW, NOW + 1]);
}

#[test]
fn events_from_the_future_count_as_having_arrived_when_the_clock_was_set_right() {
    let dir = TestDir::new();
    let mut run = dir.open().unwrap();
    for (offset, now_ms) in (1..).zip([NOW, NOW + YEAR, NOW + 50, NOW + 90]) {
        run.append_at(offset, now_ms);
    }
    for _ in 0..2 {
        assert_eq!(run.arrivals(), [NOW, NOW + 50, NOW + 50, NOW + 90]);
        let firsts = [NOW, NOW + 1, NOW + 51, NOW + 91].map(|time_ms| run.first_since(time_ms));
        assert_eq!(firsts, [Some(1), Some(2), Some(4), None]);
        assert_eq!(run.log.time_ms(), NOW + 90);
        drop(run);
        run = dir.open().unwrap();
    }
}

#[test]
fn segments_from_the_future_age_from_the_correction_and_a_checkpoint_keeps_it() {
    let dir = TestDir::new();
    let mut run = dir.open().unwrap();
    (1..=BEFORE_CHECKPOINT).for_each(|offset| run.append_at(offset, NOW + YEAR));
    run.close();

    let mut run = dir.open().unwrap();
    run.append_at(BEFORE_CHECKPOINT + 1, NOW);
    run.checkpoint();
    run.close();

    let mut run = dir.open().unwrap();
    run.log.run_jobs();
    assert_eq!((run.replayed.len(), run.log.plan_compaction(NOW + 999)), (0, None));
    let mut retained = RetainSet::default();
    retained.add_range(&TOPIC.into(), Offset(3)..=Offset(3));
    retained.add_dead_letters(&TOPIC.into(), Offset(4)..=Offset(9));
    run.compact(retained, NOW + 1000);
    assert_eq!(run.read_all(), [3, BEFORE_CHECKPOINT + 1]);
    assert_eq!(run.arrivals(), [NOW, NOW]);
}

#[test]
fn a_run_with_the_clock_far_behind_ages_nothing() {
    for restarts in [false, true] {
        let dir = TestDir::new();
        let mut run = dir.open().unwrap();
        (1..=BEFORE_CHECKPOINT).for_each(|offset| run.append_at(offset, NOW));
        run.append_at(BEFORE_CHECKPOINT + 1, 5000);
        run.checkpoint();
        if restarts {
            run.close();
            run = dir.open().unwrap();
        }
        run.append_at(BEFORE_CHECKPOINT + 2, NOW + 10);
        run.log.run_jobs();
        assert_eq!(run.log.plan_compaction(NOW + 10), None);
        run.close();
        let expected = [vec![NOW; BEFORE_CHECKPOINT as usize + 1], vec![NOW + 10]].concat();
        assert_eq!(dir.open().unwrap().arrivals(), expected);
    }
}

#[test]
fn salvage_keeps_the_corrected_times() {
    let dir = TestDir::new();
    let mut run = dir.open().unwrap();
    for (offset, now_ms) in (1..).zip([NOW + YEAR, NOW + YEAR, NOW, NOW + 5]) {
        run.append_at(offset, now_ms);
    }
    run.close();
    dir.locate(2).flip(100);
    repair::salvage(dir.path(), 1).unwrap();
    assert_eq!(dir.open().unwrap().arrivals(), [NOW, NOW, NOW + 5]);
}

#[test]
fn whatever_the_clock_does_arrivals_never_go_down_and_can_be_searched() {
    for seed in 0..20 {
        let (dir, mut rng) = (TestDir::new(), fastrand::Rng::with_seed(seed));
        let (mut run, mut true_ms, mut error_ms) = (dir.open().unwrap(), NOW, 0);
        for offset in 1..=60 {
            true_ms += rng.u64(..3000);
            if rng.u8(..4) == 0 {
                let errors = [0, 0, 700, 5000, 3_600_000, YEAR.cast_signed()];
                error_ms = rng.choice(errors).unwrap() * rng.choice([1, -1]).unwrap();
            }
            let now_ms = true_ms.saturating_add_signed(error_ms);
            if rng.u8(..8) == 0 {
                // The kill takes a correction that no event has followed.
                run.log.set_clock(now_ms);
                drop(run);
                run = dir.open().unwrap();
            }
            run.append_at(offset, now_ms);
            let arrivals = run.arrivals();
            assert!(arrivals.is_sorted(), "seed {seed}: {arrivals:?}");
            let newest_ms = arrivals[arrivals.len() - 1];
            assert!((now_ms..=now_ms + CLOCK_TOLERANCE_MS).contains(&newest_ms), "seed {seed}");
            let wanted_ms = rng.choice(&arrivals).unwrap();
            let early = arrivals.partition_point(|time_ms| time_ms < wanted_ms) as u64;
            assert_eq!(run.first_since(*wanted_ms), Some(early + 1), "seed {seed}");
        }
    }
}
