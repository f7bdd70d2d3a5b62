//! The seeds that every change has to pass.

use millrace_sim::{Coverage, Report};

fn run(seed: u64) -> Report {
    millrace_sim::run(seed).unwrap_or_else(|failure| panic!("{failure}"))
}

#[test]
fn the_first_seeds_pass_every_check_and_reach_every_fault_and_path() {
    let mut coverage = Coverage::default();
    (0..50).for_each(|seed| coverage.merge(&run(seed).coverage));
    assert!(coverage.missed().is_empty(), "no seed reaches {:?}", coverage.missed());
}

/// Every hash map has its own random keys, so this also fails if iteration order affects a run.
#[test]
fn a_seed_replays_exactly() {
    let reports = [1, 2, 3, 4].map(run);
    assert_eq!([1, 2, 3, 4].map(run), reports);
    assert_ne!(reports[0].digest, reports[1].digest);
}

/// Seeds that once failed. A change to the broker or the simulator can send a seed down another
/// path; to find a new seed for the case, undo the fix and run a range.
mod regressions {
    use super::run;

    #[test]
    fn a_full_retention_budget_does_not_block_the_dead_letters_that_would_free_it() {
        run(219);
    }

    #[test]
    fn a_checkpoint_does_not_trigger_the_next() {
        run(13);
    }

    #[test]
    fn a_repeat_within_a_batch_gets_its_first_copys_offset_however_small_the_dedup_size() {
        run(169);
    }

    #[test]
    fn an_interval_holds_for_a_reader_that_is_further_behind_than_the_cache_reaches() {
        run(47);
    }

    #[test]
    fn a_conflated_reader_is_not_left_stale_when_a_crash_loses_a_newer_event() {
        run(1018);
    }

    #[test]
    fn a_restored_snapshot_is_not_taken_for_history_after_the_head_file_is_damaged() {
        run(234);
    }

    #[test]
    fn a_checkpoint_that_waits_for_room_at_a_parked_group_does_not_spin() {
        run(108597);
    }

    #[test]
    fn a_subjects_snapshot_still_comes_if_it_is_replaced_while_its_history_is_sent() {
        run(80011054);
    }

    #[test]
    fn a_job_that_overran_is_tried_again_when_those_behind_it_fill_the_window() {
        run(144);
    }

    #[test]
    fn an_event_that_waited_for_a_delay_is_not_passed_by_a_later_one_of_its_key() {
        run(1308);
    }
}
