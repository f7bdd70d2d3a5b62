//! Stops and restarts the broker, and injects the faults that happen between two runs.

use millrace_wal::{CLOCK_TOLERANCE_MS, JobQueue, OpenError};

use super::World;
use crate::coverage::Case;
use crate::process::{Process, Stop};
use crate::random::RngExt;

impl World {
    /// Ends the run with a kill or a power cut, after a job was cut short in `file`.
    pub(super) fn crash_in_job(&mut self, lane: JobQueue, file: &str) {
        tracing::debug!("{}: the machine stops in a {lane:?} job, in {file}", self.now());
        self.oracle.coverage.record(match lane {
            JobQueue::Sync => Case::CrashInSync,
            JobQueue::Preallocate => Case::CrashInRoll,
            _ if file == "head" => Case::CrashInHead,
            _ if file.contains('-') => Case::CrashInRewrite,
            _ => Case::CrashInChore,
        });
        self.crash();
    }

    /// Ends the run within the turn just taken, so that none of that turn's output is sent.
    pub(super) fn crash_in_turn(&mut self) {
        self.oracle.coverage.record(Case::KillInTurn);
        self.oracle.record_synced(&self.disks);
        self.disks.iter().for_each(|disk| disk.kill_in_last_append());
        self.oracle.active_faults.cut_append = true;
        self.crash();
    }

    pub(super) fn crash(&mut self) {
        let stop = self.rng.pick(&[Stop::Kill, Stop::PowerCut, Stop::PowerCut]);
        self.restart(stop);
    }

    /// Stops the process and starts another, however many tries that takes.
    pub(super) fn restart(&mut self, stop: Stop) {
        self.record_metrics();
        self.oracle.check_shares(&self.disks);
        self.oracle.on_stop(stop, &self.disks);
        self.end_process(stop);
        self.disks.iter().for_each(|disk| disk.restore());
        self.oracle.clock.now.ms += self.rng.pick(&[1, 30, 600]);
        let Self { rng, oracle, faults, .. } = self;
        let (mut shards, injects_faults) = (self.process.shard_threads.len(), !faults.are_over);
        if rng.percent(30) {
            shards = 1 + (shards + rng.usize(..3)) % 4;
            oracle.coverage.record(Case::ShardsChanged);
        }
        if injects_faults && rng.percent(10) {
            // The oracle knows only stored times, so the steps must never add up to enough for the
            // log to correct its clock.
            let step_ms = rng.u64(..CLOCK_TOLERANCE_MS);
            if faults.clock_behind_until <= oracle.now_ms() {
                faults.clock_behind_until = oracle.now_ms() + CLOCK_TOLERANCE_MS;
                oracle.clock.set_wall_clock_back(step_ms);
                oracle.coverage.record(Case::ClockSetBack);
            }
        }
        (faults.restart_at, faults.crash_in_turn) = (None, false);
        oracle.active_faults.full_disk = faults.free_at.is_some();
        if injects_faults && rng.percent(self.plan.bit_flip_percent) {
            self.flip_bit();
        }
        self.process = loop {
            if let Some(process) = self.try_to_start(shards) {
                break process;
            }
        };
        self.oracle.on_start(&self.disks);
        self.forget_connections();
    }

    fn end_process(&mut self, stop: Stop) {
        tracing::debug!("{}: {stop:?}", self.now());
        match stop {
            Stop::Kill => self.disks.iter().for_each(|disk| disk.kill()),
            // What a clean stop leaves must not depend on the page cache.
            Stop::Clean | Stop::PowerCut => self.disks.iter().for_each(|disk| disk.cut_power()),
        }
        self.oracle.active_faults.lost_cache |= stop != Stop::Kill;
        self.oracle.coverage.record(match stop {
            Stop::Clean => Case::CleanStop,
            Stop::Kill => Case::Kill,
            Stop::PowerCut => Case::PowerCut,
        });
    }

    fn flip_bit(&mut self) {
        let Some(file) = self.rng.pick(&self.disks).rot() else { return };
        tracing::debug!("{}: a bit flips in {file}", self.now());
        self.oracle.coverage.record(Case::BitFlip);
        // The broker has to repair an index or the head file without any error.
        if file.ends_with(".seg") {
            self.oracle.active_faults.damaged_file = Some(file);
            self.faults.restart_at = Some(self.now() + self.rng.u64(..1000));
        }
    }

    fn try_to_start(&mut self, shards: usize) -> Option<Process> {
        let (rng, now, disk) = (self.rng.fork(), self.now(), self.rng.pick(&self.disks));
        let start = || Process::start(&self.plan, &self.disks, shards, now, rng);
        let (started, halted_in) = match !self.faults.are_over && self.rng.percent(25) {
            true => disk.halt_after(self.rng.u64(..6), start),
            false => (start(), None),
        };
        match started {
            _ if halted_in.is_some() => {
                self.oracle.coverage.record(Case::CrashInRecovery);
                let stop = self.rng.pick(&[Stop::Kill, Stop::PowerCut]);
                self.end_process(stop);
            }
            Ok(process) => return Some(process),
            Err(OpenError::Corrupt(damage)) if self.oracle.active_faults.damaged_file.is_some() => {
                let damaged = self.oracle.active_faults.damaged_file.take();
                assert_eq!(Some(damage.file), damaged, "a refusal to start names the wrong file");
                self.oracle.coverage.record(Case::StartRefused);
                // The logs that were opened before it have already made their next segments.
                self.disks.iter().for_each(|disk| disk.kill());
                self.disks.iter().for_each(|disk| disk.restore());
                self.faults.restart_at = None;
            }
            Err(error) => panic!("the broker does not start: {error}"),
        }
        None
    }
}
