//! Injects the faults that happen while the broker runs.

use millrace_wal::JobQueue;

use super::World;
use crate::coverage::Case;
use crate::plan::Fault;
use crate::random::RngExt;

/// The schedule of the faults that are in progress or still to come.
#[derive(Default)]
pub(super) struct FaultSchedule {
    pub(super) are_over: bool,
    next_at: u64,
    /// When the operator makes room on the disks.
    pub(super) free_at: Option<u64>,
    /// When the operator restarts a broker that has a failed sync or a flipped bit.
    pub(super) restart_at: Option<u64>,
    /// The process dies in the next turn that appends something.
    pub(super) crash_in_turn: bool,
    /// When the wall clock has caught up after its last step back.
    pub(super) clock_behind_until: u64,
}

impl World {
    /// This also runs during a clean stop, because the oracle expects the broker to store again
    /// from the scheduled time on.
    pub(super) fn free_disks_when_due(&mut self) {
        let now = self.now();
        if self.faults.free_at.take_if(|at| *at <= now).is_some() {
            self.disks.iter().for_each(|disk| disk.set_space(usize::MAX));
        }
    }

    pub(super) fn inject_faults(&mut self) {
        let now = self.now();
        if self.faults.restart_at.is_some_and(|at| at <= now) {
            return if self.rng.bool() { self.crash() } else { self.stop_cleanly() };
        }
        if !self.faults.are_over && self.faults.next_at <= now {
            if let Some(fault) = self.rng.choice(self.plan.faults.clone()) {
                self.inject(fault);
            }
            self.faults.next_at = self.now() + self.rng.u64(..2 * self.plan.fault_interval_ms);
        }
    }

    /// Stops injecting faults. Returns whether those in progress have ended.
    pub(super) fn end_faults(&mut self) -> bool {
        (self.faults.are_over, self.faults.crash_in_turn) = (true, false);
        self.process.crash_in_lane = None;
        self.faults.free_at.is_none() && self.faults.restart_at.is_none()
    }

    fn inject(&mut self, fault: Fault) {
        let now = self.now();
        let longest_ms = self.rng.pick(&[20, 200, 1200]);
        let until = now + self.rng.u64(..longest_ms);
        tracing::debug!("{now}: {fault:?}, until {until} if it lasts");
        let Self { rng, process, disks, faults, oracle, .. } = self;
        let shards = process.shard_threads.len();
        let stall = |stalled_until: &mut u64| *stalled_until = until.max(*stalled_until);
        let case = match fault {
            Fault::Crash => return self.crash(),
            Fault::CrashInTurn => return faults.crash_in_turn = true,
            Fault::CrashInJob => {
                let lanes = [
                    JobQueue::Sync,
                    JobQueue::Preallocate,
                    JobQueue::Maintenance,
                    JobQueue::Maintenance,
                ];
                return process.crash_in_lane = Some(rng.pick(&lanes));
            }
            Fault::CleanStop => return self.stop_cleanly(),
            Fault::FailSync => {
                rng.pick(disks).fail_next_sync();
                faults.restart_at.get_or_insert(until);
                oracle.active_faults.failed_sync = true;
                Case::FailedSync
            }
            Fault::FillDisk => {
                disks.iter().for_each(|disk| disk.set_space(disk.used() + rng.usize(..10_000)));
                faults.free_at = faults.free_at.max(Some(until));
                oracle.active_faults.full_disk = true;
                // The broker tries to reserve space again at its next maintenance tick.
                oracle.clock.allow_delay_until(until + 100);
                Case::FullDisk
            }
            Fault::StallShard => {
                stall(&mut process.shard_threads[rng.usize(..shards)].stalled_until);
                oracle.clock.allow_delay_until(until);
                Case::StalledShard
            }
            Fault::StallLane => {
                let disk_thread = rng.choice(&mut process.disk_threads).expect("a log has helpers");
                let queues =
                    [&mut disk_thread.jobs.stalled_until, &mut disk_thread.results.stalled_until];
                rng.choice(queues).into_iter().for_each(stall);
                oracle.clock.allow_delay_until(until);
                Case::StalledLane
            }
            Fault::StallLink => {
                let thread = &mut process.shard_threads[rng.usize(..shards)];
                stall(&mut thread.links[rng.usize(..shards)].stalled_until);
                Case::StalledLink
            }
            Fault::StallClient => {
                let connections = process.network.connections.values_mut().filter(|_| rng.bool());
                connections.for_each(|connection| stall(&mut connection.stalled_until));
                Case::StalledClient
            }
            Fault::LoseClient => {
                let connections = process.network.connections.values_mut().filter(|_| rng.bool());
                connections.for_each(|connection| connection.has_vanished = true);
                Case::VanishedClient
            }
            Fault::Pause => {
                oracle.clock.now.ms += rng.pick(&[1100, 6000, 20_000]);
                oracle.clock.allow_delay_until(oracle.now_ms());
                Case::Pause
            }
        };
        self.oracle.coverage.record(case);
    }
}
