//! Shows that each check can fail, with faults that are put into a turn from outside.

use std::hint::black_box;

scenarios! {
    #[cfg_attr(not(counts_blocks), ignore = "blocks are counted only by sim/count-blocks")]
    #[should_panic(expected = "a turn costs")]
    fn a_walk_that_charges_and_allocates_nothing(run, size) {
        let table = Vec::from_iter(0..size);
        run.turn(|_| (0..16).for_each(|_| _ = table.iter().position(|it| black_box(*it) == size)));
    }

    #[should_panic(expected = "a turn costs")]
    fn dropping_many_things_at_once(run, size) {
        let table = black_box(Vec::from_iter((0..2 * size).map(Box::new)));
        run.turn(|_| drop(table));
    }

    #[should_panic(expected = "a turn costs")]
    fn growing_a_large_table_at_once(run, size) {
        let mut table = vec![[0_u8; 200]; size];
        run.turn(|_| black_box(&mut table).push([0; 200]));
    }

    #[should_panic(expected = "are charged")]
    fn memory_that_is_on_no_account(run, size) {
        let _table = black_box(vec![[0_u8; 1000]; size]);
        run.rest();
    }

    #[should_panic(expected = "under a limit of")]
    fn memory_beyond_the_limit_for_one_turn(run, size, client_memory_bytes = 1 << 20) {
        let _table = black_box(vec![[0_u8; 1000]; size]);
        run.turn(|_| ());
    }

    fn a_bystander_alone_passes(run, _size) {
        run.rest();
    }
}
