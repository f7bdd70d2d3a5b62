//! A price plant from a seed: publishers of patches, readers with every option, wills and demand, on two shards
//! whose messages and disk jobs are late. The broker is killed, and loses its power.
//!
//! What always holds is in each module. When the faults stop, every reader must end on the model's state.

mod model;
mod process;
mod reader;
mod wills;

use std::collections::BTreeSet;

use fastrand::Rng;
use millrace_core::{ConnectionId, FeedNotice, SnapshotMode};

use self::model::{Model, TOPICS};
use self::process::{Machine, Output, Process};
use self::reader::Reader;
use self::wills::Wills;

const FAULTY_MS: u64 = 2500;
const END_MS: u64 = FAULTY_MS + 3000;

const READERS: usize = 8;
/// The readers' connections are numbered from 0, and these follow them.
const DEMAND_CONN: ConnectionId = ConnectionId(100);
const WILLS_CONN: ConnectionId = ConnectionId(101);

/// How often the rarer things have happened.
#[derive(Debug, Default)]
struct Coverage {
    deltas: usize,
    whole_batches: usize,
    added_snapshots: usize,
    resumed: usize,
    resyncs: usize,
    wills_after_a_crash: usize,
}

fn run(seed: u64, coverage: &mut Coverage) {
    let mut rng = Rng::with_seed(seed);
    let mode = if rng.u8(..4) == 0 { SnapshotMode::Last } else { SnapshotMode::Merge };
    let machine = Machine::draw(mode, &mut rng);
    let mut process = Process::start(&machine, 0, &mut rng);
    let (mut model, mut wills, mut wanted) = (Model::new(mode), Wills::default(), BTreeSet::new());
    let mut readers = Vec::from_iter((0..READERS).map(|index| Reader::draw(index, &mut rng)));
    process.open_demand(DEMAND_CONN, TOPICS[0]);
    for now in 1..END_MS {
        let has_faults = now < FAULTY_MS;
        if has_faults && rng.u16(..700) == 0 {
            drop(process);
            machine.crash(rng.bool());
            process = Process::start(&machine, now, &mut rng);
            model.on_restart(&mut process);
            wills.on_restart(&mut process, &mut rng);
            readers.iter_mut().for_each(Reader::on_disconnect);
            wanted.clear();
            process.open_demand(DEMAND_CONN, TOPICS[0]);
        }
        if has_faults {
            model.publish(&mut process, &mut rng);
            wills.tick(&mut process, &mut rng);
        }
        readers
            .iter_mut()
            .for_each(|reader| reader.tick(&mut process, has_faults, &mut rng, coverage));
        for (conn, output) in process.turn(now, &mut rng) {
            match (conn, output) {
                (DEMAND_CONN, Output::Notice(FeedNotice::Demand { subject, is_wanted, .. })) => {
                    let is_change = if is_wanted {
                        wanted.insert(subject.to_string())
                    } else {
                        wanted.remove(&*subject)
                    };
                    assert!(is_change, "{subject} is announced twice");
                }
                (WILLS_CONN, output) => wills.receive(output),
                (model::PUBLISHER_CONN, output) => model.receive(output),
                (ConnectionId(index), output) => {
                    readers[index as usize].receive(output, &model, coverage)
                }
            }
        }
    }
    readers.iter().for_each(|reader| reader.check_end(&model));
    assert_eq!(wanted, readers.iter().flat_map(|reader| reader.wanted_of(TOPICS[0])).collect());
    coverage.wills_after_a_crash += wills.check_end(&mut process);
}

#[test]
fn readers_hold_the_right_states_through_stalls_edits_and_crashes() {
    let seeds = std::env::var("MILLRACE_SIM_SEEDS").map_or(24, |count| count.parse().unwrap());
    let mut coverage = Coverage::default();
    // In the last seeds, a reader with fields becomes conflated and then loses them all; the cache drops a
    // deletion and the event after it, which is not retained; and an interval becomes zero just as it begins.
    for seed in (0..seeds).chain([635, 755, 1578]) {
        println!("seed {seed}");
        run(seed, &mut coverage);
    }
    let Coverage { deltas, whole_batches, added_snapshots, resumed, resyncs, wills_after_a_crash } =
        coverage;
    let counts = [deltas, whole_batches, added_snapshots, resumed, resyncs, wills_after_a_crash];
    assert!(counts.iter().all(|count| *count >= 5), "{coverage:?}");
}
