//! Starts the broker of one trial, and reads what it and the kernel say about its shard.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use serde::Serialize;

use super::cases::Script;
use crate::Arguments;
use crate::http::{Connection, request};
use crate::servers::{Program, Running, Setup};

// Each user's name is also its token.
pub(super) const BYSTANDER: &str = "bystander";
pub(super) const HEAVY: &str = "heavy";
/// A user who may not publish.
pub(super) const READER: &str = "reader";
pub(super) const ADMIN: &str = "admin";

/// The longest that a turn should take.
pub(super) const TURN_MS_MAX: f64 = 5.0;

const START_TIME_MAX: Duration = Duration::from_secs(30);

/// The shard is at rest once it has used little CPU for this long.
const REST_TIME: Duration = Duration::from_millis(100);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Broker {
    pub port: u16,
    pub running: Running,
    /// The shard's folder in `/proc`.
    pub shard: PathBuf,
}

impl Broker {
    /// Returns once the broker is ready.
    pub(super) fn start(
        script: &Script,
        settings: &[String],
        program: &Program,
        arguments: &Arguments,
        folder: &Path,
    ) -> Result<Self> {
        fs::write(folder.join("access.toml"), access_rules())?;
        let mut all = vec![
            format!("eventmesh.admin.port={}", arguments.port + 1),
            format!("eventmesh.admin.token={ADMIN}"),
            "millrace.access.file=access.toml".into(),
            "millrace.shards=1".into(),
            "millrace.wal.logs=1".into(),
            "millrace.wal.sync=50ms".into(),
        ];
        if let Some(policy) = script.policy {
            fs::write(folder.join("policy.toml"), policy)?;
            all.push("millrace.policy.file=policy.toml".into());
        }
        let options = all.iter().chain(&script.settings).chain(settings);
        let options = options.map(|setting| format!("-D{setting}")).collect_vec();
        let running = program.start_with(Setup::default(), &options, arguments, folder)?;

        let deadline = Instant::now() + START_TIME_MAX;
        while !fs::read_to_string(folder.join("log"))?.contains(" INFO ready ") {
            ensure!(Instant::now() < deadline, "the broker does not get ready");
            thread::sleep(SAMPLE_INTERVAL);
        }
        let shard = fs::read_dir(format!("/proc/{}/task", running.child.id()))?
            .filter_map(|thread| Some(thread.ok()?.path()))
            .find(|it| fs::read(it.join("comm")).is_ok_and(|name| name == b"shard-0\n"));
        Ok(Self { port: arguments.port, shard: shard.context("there is no shard")?, running })
    }

    /// The resident memory that no file backs, in MiB.
    pub(super) fn memory_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(self.shard.join("status")).context("the broker is gone")?;
        let field = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        let kib = field.context("the broker is gone")?.trim_end_matches("kB").trim();
        Ok(kib.parse::<f64>()? / 1024.0)
    }

    /// The turns since the start. Asking is work for the shard, so it is done between two periods.
    pub(super) fn turns(&self) -> Result<Turns> {
        let page = Connection::open(self.port + 1)?.call(&request(ADMIN, "GET", "/metrics", ""))?;
        let page = page.map_err(|outcome| anyhow!("/metrics: {outcome}"))?;
        let bucket = |line: &str| {
            let line = line.strip_prefix("millrace_turn_duration_seconds_bucket{le=\"")?;
            let (bound, count) = line.split_once("\"} ")?;
            Some((bound.parse::<f64>().ok()? * 1e3, count.parse().ok()?))
        };
        let buckets = page.lines().filter_map(bucket).collect_vec();
        ensure!(!buckets.is_empty(), "/metrics has no histogram of turns");
        Ok(Turns(buckets))
    }

    /// Waits until `is_done` holds and the shard uses little more than `usual_load` of its core.
    /// Returns when that began, unless the deadline came first. Calls `is_done` for each sample.
    pub(super) fn await_rest(
        &self,
        usual_load: f64,
        deadline: Instant,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<Option<Instant>> {
        let load_max = usual_load + (1.0 - usual_load) / 4.0;
        let times = ThreadTimes::open(&self.shard)?;
        let mut last = (Instant::now(), times.read()?.busy());
        let mut rests_since = last.0;
        while last.0 < deadline {
            let was_done = is_done();
            thread::sleep(SAMPLE_INTERVAL);
            let now = (Instant::now(), times.read()?.busy());
            if !was_done || (now.1 - last.1).div_duration_f64(now.0 - last.0) > load_max {
                rests_since = now.0;
            } else if now.0 - rests_since >= REST_TIME {
                return Ok(Some(rests_since));
            }
            last = now;
        }
        Ok(None)
    }
}

fn access_rules() -> String {
    let user = |(name, actions)| {
        let rule = |topic| {
            format!(
                "[[rule]]\nuser = '{name}'\ntopic = '{topic}'\nactions = [{actions}]\neffect = 'allow'\n"
            )
        };
        format!("[[user]]\nname = '{name}'\ntoken = '{name}'\n{}{}", rule(">"), rule(">_DLQ"))
    };
    let all = "'publish', 'subscribe'";
    [(BYSTANDER, all), (HEAVY, all), (READER, "'subscribe'")].map(user).concat()
}

/// For each bound in milliseconds, how many turns took no longer.
pub(super) struct Turns(Vec<(f64, u64)>);

#[derive(Clone, Copy, Serialize)]
pub(super) struct LongTurns {
    /// The bound of the bucket that has the longest turn.
    pub longest_ms: f64,
    /// How many took longer than [`TURN_MS_MAX`].
    pub too_long: u64,
}

impl Turns {
    pub(super) fn since(&self, before: &Self) -> LongTurns {
        let buckets = || self.0.iter().zip(&before.0).map(|(now, then)| (now.0, now.1 - then.1));
        let all = buckets().next_back().map_or(0, |(_, count)| count);
        let short = buckets().rfind(|(bound, _)| *bound <= TURN_MS_MAX).map_or(0, |it| it.1);
        let longest_ms = buckets().find(|(_, count)| *count == all).map_or(0.0, |it| it.0);
        LongTurns { longest_ms, too_long: all - short }
    }
}

/// The scheduler's account of one thread.
pub(super) struct ThreadTimes(File);

#[derive(Clone, Copy)]
pub(super) struct Times {
    pub running: Duration,
    /// The time for which the thread could have run, while another had its core.
    pub waiting: Duration,
}

impl ThreadTimes {
    pub(super) fn open(thread: &Path) -> Result<Self> {
        Ok(Self(File::open(thread.join("schedstat")).context("cannot read a thread's times")?))
    }

    pub(super) fn read(&self) -> Result<Times> {
        let mut text = [0; 64];
        let length = self.0.read_at(&mut text, 0).context("the broker is gone")?;
        let fields = str::from_utf8(&text[..length])?.split(' ').flat_map(str::parse);
        let (running, waiting) =
            fields.map(Duration::from_nanos).next_tuple().context("a strange schedstat")?;
        Ok(Times { running, waiting })
    }
}

impl Times {
    pub(super) fn busy(self) -> Duration {
        self.running + self.waiting
    }
}

/// The time that the hypervisor has taken from a core, which the kernel counts in steps of 10 ms.
pub(super) fn stolen_ms(core: usize) -> Result<u64> {
    let (text, name) = (fs::read_to_string("/proc/stat")?, format!("cpu{core} "));
    let ticks = text.lines().find_map(|line| line.strip_prefix(&name)?.split(' ').nth(7));
    Ok(ticks.context("/proc/stat lacks the core")?.parse::<u64>()? * 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_turns_of_the_period_count() {
        let turns =
            |counts: [u64; 4]| Turns([1.0, 5.0, 10.0, 25.0].into_iter().zip(counts).collect());
        let short = turns([9, 12, 12, 13]).since(&turns([2, 2, 2, 3]));
        assert_eq!((short.longest_ms, short.too_long), (5.0, 0));
        let long = turns([9, 12, 14, 15]).since(&turns([2, 2, 2, 3]));
        assert_eq!((long.longest_ms, long.too_long), (10.0, 2));
    }
}
