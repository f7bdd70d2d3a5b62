//! What goes wrong, while the broker runs and between two of its runs.

use millrace_wal::{Lane, OpenError};

use crate::coverage::Seen;
use crate::dice::Dice;
use crate::process::Process;
use crate::world::World;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Crash,
    CrashInTurn,
    CrashInJob,
    CleanStop,
    FailSync,
    FillDisk,
    StallShard,
    StallLane,
    StallLink,
    StallClient,
    LoseClient,
    Pause,
}

impl Fault {
    /// Some come twice, since they have more to hit.
    pub(crate) const ALL: [Self; 15] = [
        Self::Crash,
        Self::CrashInTurn,
        Self::CrashInJob,
        Self::CrashInJob,
        Self::CleanStop,
        Self::FailSync,
        Self::FillDisk,
        Self::StallShard,
        Self::StallLane,
        Self::StallLane,
        Self::StallLink,
        Self::StallClient,
        Self::LoseClient,
        Self::LoseClient,
        Self::Pause,
    ];
}

/// The faults that are under way or yet to come.
#[derive(Default)]
pub(crate) struct Faults {
    pub(crate) are_over: bool,
    next_at: u64,
    /// When the operator makes room on the disks.
    free_at: Option<u64>,
    /// When the operator restarts a broker that has a failed sync or a flipped bit.
    restart_at: Option<u64>,
    /// The process dies in the next turn that appends something.
    pub(crate) crash_in_turn: bool,
}

/// How a run of the broker ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Clean,
    Kill,
    PowerCut,
}

impl World {
    pub(crate) fn inject_faults(&mut self) {
        let now = self.now();
        if self.faults.free_at.take_if(|at| *at <= now).is_some() {
            self.disks.iter().for_each(|disk| disk.set_space(usize::MAX));
        }
        if self.faults.restart_at.is_some_and(|at| at <= now) {
            return if self.rng.bool() { self.crash() } else { self.stop_cleanly() };
        }
        if !self.faults.are_over && self.faults.next_at <= now {
            if let Some(fault) = self.rng.choice(self.plan.faults.clone()) {
                self.strike(fault);
            }
            self.faults.next_at = self.now() + self.rng.u64(..2 * self.plan.fault_interval_ms);
        }
    }

    /// No new fault begins. Returns whether those under way have run their course.
    pub(crate) fn end_faults(&mut self) -> bool {
        (self.faults.are_over, self.faults.crash_in_turn) = (true, false);
        self.process.ambush = None;
        self.faults.free_at.is_none() && self.faults.restart_at.is_none()
    }

    fn strike(&mut self, fault: Fault) {
        let now = self.now();
        let longest_ms = self.rng.pick(&[20, 200, 1200]);
        let until = now + self.rng.u64(..longest_ms);
        tracing::debug!("{now}: {fault:?}, until {until} if it lasts");
        let Self { rng, process, disks, faults, oracle, .. } = self;
        let shards = process.nodes.len();
        let stall = |stalled_until: &mut u64| *stalled_until = until.max(*stalled_until);
        let seen = match fault {
            Fault::Crash => return self.crash(),
            Fault::CrashInTurn => return faults.crash_in_turn = true,
            Fault::CrashInJob => {
                let lanes = [Lane::Sync, Lane::Room, Lane::Chore, Lane::Chore];
                return process.ambush = Some(rng.pick(&lanes));
            }
            Fault::CleanStop => return self.stop_cleanly(),
            Fault::FailSync => {
                rng.pick(disks).fail_next_sync();
                faults.restart_at.get_or_insert(until);
                oracle.excuses.failed_sync = true;
                Seen::FailedSync
            }
            Fault::FillDisk => {
                disks.iter().for_each(|disk| disk.set_space(disk.used() + rng.usize(..10_000)));
                faults.free_at = faults.free_at.max(Some(until));
                oracle.excuses.full_disk = true;
                // The broker asks for room again at its next upkeep.
                oracle.trouble_until(until + 100);
                Seen::FullDisk
            }
            Fault::StallShard => {
                stall(&mut process.nodes[rng.usize(..shards)].stalled_until);
                oracle.trouble_until(until);
                Seen::StalledShard
            }
            Fault::StallLane => {
                let helper = rng.choice(&mut process.helpers).expect("a log has helpers");
                let lines = [&mut helper.jobs.stalled_until, &mut helper.results.stalled_until];
                rng.choice(lines).into_iter().for_each(stall);
                oracle.trouble_until(until);
                Seen::StalledLane
            }
            Fault::StallLink => {
                let node = &mut process.nodes[rng.usize(..shards)];
                stall(&mut node.links[rng.usize(..shards)].stalled_until);
                Seen::StalledLink
            }
            Fault::StallClient => {
                let connections = process.wire.connections.values_mut().filter(|_| rng.bool());
                connections.for_each(|connection| stall(&mut connection.stalled_until));
                Seen::StalledClient
            }
            Fault::LoseClient => {
                let connections = process.wire.connections.values_mut().filter(|_| rng.bool());
                connections.for_each(|connection| connection.has_vanished = true);
                Seen::VanishedClient
            }
            Fault::Pause => {
                oracle.now.ms += rng.pick(&[1100, 6000, 20_000]);
                oracle.trouble_until(oracle.now.ms);
                Seen::Pause
            }
        };
        self.oracle.coverage.note(seen);
    }

    /// Ends the run with a kill or a power cut, after a job was cut short in `file`.
    pub(crate) fn crash_in_job(&mut self, lane: Lane, file: &str) {
        tracing::debug!("{}: the machine stops in a {lane:?} job, in {file}", self.now());
        self.oracle.coverage.note(match lane {
            Lane::Sync => Seen::HaltInSync,
            Lane::Room => Seen::HaltInRoll,
            _ if file == "head" => Seen::HaltInHead,
            _ if file.contains('-') => Seen::HaltInRewrite,
            _ => Seen::HaltInChore,
        });
        self.crash();
    }

    /// Ends the run within the turn just taken, none of whose output is sent.
    pub(crate) fn crash_in_turn(&mut self) {
        self.oracle.coverage.note(Seen::KillInTurn);
        self.oracle.note_synced(&self.disks);
        self.disks.iter().for_each(|disk| disk.kill_in_last_append());
        self.crash();
    }

    fn crash(&mut self) {
        let stop = self.rng.pick(&[Stop::Kill, Stop::PowerCut, Stop::PowerCut]);
        self.restart(stop);
    }

    /// Stops the process and starts another, however many tries that takes.
    pub(crate) fn restart(&mut self, stop: Stop) {
        self.note_figures();
        self.oracle.on_stop(stop, &self.disks);
        self.end_process(stop);
        self.disks.iter().for_each(|disk| disk.restore());
        self.oracle.now.ms += self.rng.pick(&[1, 30, 600]);
        let Self { rng, oracle, faults, .. } = self;
        let (mut shards, is_stormy) = (self.process.nodes.len(), !faults.are_over);
        if rng.percent(30) {
            shards = 1 + (shards + rng.usize(..3)) % 4;
            oracle.coverage.note(Seen::ShardsChanged);
        }
        if is_stormy && rng.percent(10) {
            oracle.set_clock_back(rng.u64(..2000));
        }
        (faults.restart_at, faults.crash_in_turn) = (None, false);
        oracle.excuses.full_disk = faults.free_at.is_some();
        if is_stormy && rng.percent(self.plan.rot_percent) {
            self.rot();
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
        self.oracle.excuses.lost_cache |= stop != Stop::Kill;
        self.oracle.coverage.note(match stop {
            Stop::Clean => Seen::CleanStop,
            Stop::Kill => Seen::Kill,
            Stop::PowerCut => Seen::PowerCut,
        });
    }

    fn rot(&mut self) {
        let Some(file) = self.rng.pick(&self.disks).rot() else { return };
        tracing::debug!("{}: a bit flips in {file}", self.now());
        self.oracle.coverage.note(Seen::Rot);
        // An index or the head file has to be mended without anybody noticing.
        if file.ends_with(".seg") {
            self.oracle.excuses.rotten_file = Some(file);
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
                self.oracle.coverage.note(Seen::HaltInRecovery);
                let stop = self.rng.pick(&[Stop::Kill, Stop::PowerCut]);
                self.end_process(stop);
            }
            Ok(process) => return Some(process),
            Err(OpenError::Damaged(damage)) if self.oracle.excuses.rotten_file.is_some() => {
                let rotten = self.oracle.excuses.rotten_file.take();
                assert_eq!(Some(damage.file), rotten, "a refusal to start names the wrong file");
                self.oracle.coverage.note(Seen::RotRefused);
                self.disks.iter().for_each(|disk| disk.restore());
                self.faults.restart_at = None;
            }
            Err(error) => panic!("the broker does not start: {error}"),
        }
        None
    }
}
