//! One case on a fresh broker: the setup, a quiet period, the heavy client, and a restart.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;

use super::Options;
use super::broker::{Broker, LongTurns, ThreadTimes, stolen_ms};
use super::bystander::{self, Bystander, Period};
use super::cases::Script;
use super::client::Client;
use crate::Arguments;
use crate::servers::Program;

const SETUP_TIME_MAX: Duration = Duration::from_secs(60);
const WARM_UP: Duration = Duration::from_millis(200);
const QUIET_TIME: Duration = Duration::from_secs(1);

/// The period beside the heavy client has at least this many events, so that it has a 99th
/// percentile. It is otherwise no longer than the work, since quiet time would dilute a stall.
const EVENTS_MIN: u32 = 1000;
const HEAVY_TIME_MAX: Duration = Duration::from_secs(15);

/// The bystander goes on for this long, since retention refuses publishes only after its next pass.
const AFTERMATH: Duration = Duration::from_millis(500);
const RESTART_TIME_MAX: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub(super) struct Trial {
    pub quiet: Period,
    pub beside: Period,
    /// What the bystander lost or was refused.
    pub harm: Vec<String>,
    /// How many of the heavy client's answers had each status and code, with those of the setup.
    pub outcomes: BTreeMap<String, u64>,
    pub setup_turns: LongTurns,
    pub heavy: Heavy,
    /// How much more memory than a fresh broker's it had after `kill -9` and a start.
    pub restarted_mib: f64,
}

/// What the heavy client cost the broker.
#[derive(Serialize)]
pub(super) struct Heavy {
    /// How long the broker was at work, unless it still was after [`HEAVY_TIME_MAX`].
    pub seconds: Option<f64>,
    pub turns: LongTurns,
    /// The time that the hypervisor took from the shard's core.
    pub stolen_ms: u64,
    /// The most memory that the broker had beyond a fresh broker's.
    pub grown_mib: f64,
}

pub(super) fn run(
    script: &Script,
    program: &Program,
    arguments: &Arguments,
    options: &Options,
) -> Result<Trial> {
    let folder = tempfile::tempdir_in(&arguments.out)?;
    let start = || Broker::start(script, &options.settings, program, arguments, folder.path());
    let broker = start()?;
    let (mut bystander, mut client) =
        (Bystander::connect(broker.port)?, Client::connect(broker.port)?);
    let (fresh_mib, fresh_turns) = (broker.memory_mib()?, broker.turns()?);

    let deadline = Instant::now() + SETUP_TIME_MAX;
    ensure!(client.run(&script.setup, deadline)?, "the setup is not answered in time");
    broker.await_rest(0.0, deadline, || true)?.context("the setup's work does not end")?;
    let setup_turns = broker.turns()?.since(&fresh_turns);

    let stop = AtomicBool::new(false);
    let (quiet, beside, mut heavy) = thread::scope(|scope| {
        let publishing = scope.spawn(|| bystander.run(&broker, &stop));
        let measured = measure(script, &broker, &mut client, arguments, options);
        stop.store(true, Ordering::Relaxed);
        publishing.join().expect("the bystander does not panic").and(measured)
    })?;
    heavy.grown_mib -= fresh_mib;
    let harm = bystander.harm(broker.port)?;

    drop(broker);
    let broker = start().context("after a restart")?;
    broker.await_rest(0.0, Instant::now() + RESTART_TIME_MAX, || true)?;
    Ok(Trial {
        quiet: bystander.period(quiet),
        beside: bystander.period(beside),
        harm,
        outcomes: client.outcomes,
        setup_turns,
        heavy,
        restarted_mib: broker.memory_mib()? - fresh_mib,
    })
}

/// Returns the quiet period, the period beside the heavy client, and what that cost.
fn measure(
    script: &Script,
    broker: &Broker,
    client: &mut Client,
    arguments: &Arguments,
    options: &Options,
) -> Result<(Range<Instant>, Range<Instant>, Heavy)> {
    let shard = ThreadTimes::open(&broker.shard)?;
    thread::sleep(WARM_UP);
    let (quiet_from, busy) = (Instant::now(), shard.read()?.busy());
    thread::sleep(QUIET_TIME);
    let quiet = quiet_from..Instant::now();
    let quiet_load = (shard.read()?.busy() - busy).div_duration_f64(quiet.end - quiet.start);

    let _profile = options.perf.as_deref().map(|file| Profile::start(broker, file)).transpose()?;
    let (turns, stolen) = (broker.turns()?, stolen_ms(arguments.server_core)?);
    let (deadline, mut peak_mib) = (Instant::now() + HEAVY_TIME_MAX, 0.0);
    let (began, ended) = thread::scope(|scope| {
        let sending = scope.spawn(|| {
            lower_priority()?;
            let began = Instant::now();
            client.run(&script.heavy, deadline).map(|_| began)
        });
        let ended = broker.await_rest(quiet_load, deadline, || {
            peak_mib = broker.memory_mib().unwrap_or_default().max(peak_mib);
            sending.is_finished()
        });
        anyhow::Ok((sending.join().expect("the heavy client does not panic")?, ended?))
    })?;
    let beside = began..ended.unwrap_or(deadline).max(began + bystander::INTERVAL * EVENTS_MIN);
    thread::sleep((beside.end + AFTERMATH).saturating_duration_since(Instant::now()));
    let heavy = Heavy {
        seconds: ended.map(|ended| (ended - began).as_secs_f64()),
        turns: broker.turns()?.since(&turns),
        stolen_ms: stolen_ms(arguments.server_core)? - stolen,
        grown_mib: peak_mib,
    };
    Ok((quiet, beside, heavy))
}

/// From now on the calling thread runs only while the bystander has nothing to do.
fn lower_priority() -> Result<()> {
    let thread = rustix::thread::gettid().as_raw_nonzero().to_string();
    let status = Command::new("chrt").args(["--idle", "--pid", "0", &thread]).status();
    ensure!(status.context("cannot run chrt")?.success(), "chrt failed");
    Ok(())
}

/// A run of `perf record`, which ends when this is dropped.
struct Profile(Child);

impl Profile {
    fn start(broker: &Broker, file: &Path) -> Result<Self> {
        let mut command = Command::new("perf");
        command.args(["record", "-qg", "-p", &broker.running.child.id().to_string(), "-o"]);
        let profile = Self(command.arg(file).spawn().context("cannot run perf")?);
        thread::sleep(Duration::from_millis(500));
        Ok(profile)
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        // These fail only if it has exited already.
        let _ = kill_process(Pid::from_child(&self.0), Signal::INT);
        let _ = self.0.wait();
    }
}
