//! What a seed decides before its run begins.
//!
//! Each seed leaves out some faults altogether. With all of them always on, the broker would seldom
//! run long enough to reach its rarer states.

use fastrand::Rng;
use millrace_core::{
    Config, Mode, Name, Offset, Options, Policy, Scope, SetId, Sets, SnapshotMode, Start,
};

use crate::interest::{Interest, OptionalFilter};
use crate::random::RngExt;

/// The wall clock when a run begins.
pub(crate) const UNIX_MS_AT_START: u64 = 1_800_000_000_000;

const FOREVER_MS: u64 = 7 * 24 * 3600 * 1000;
const AMPLE_BYTES: u64 = 10 << 30;

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) config: Config,
    /// The tables of the policy file. They have the sets of logs from 1 on.
    pub(crate) tables: Vec<Policy>,
    pub(crate) sets: Sets,
    /// The topics that clients read. Publishers also write to others.
    pub(crate) topics: Vec<Name>,
    /// The queue groups that workers share.
    pub(crate) queue_groups: Vec<GroupSpec>,
    pub(crate) publishers: usize,
    pub(crate) workers: usize,
    /// What each reader selects. Some select the same, and so share a fan-out group.
    pub(crate) feeds: Vec<Interest>,
    /// The longest that a job or a message takes when nothing is stalled.
    pub(crate) latency_ms: u64,
    /// How long faults are injected.
    pub(crate) fault_phase_ms: u64,
    pub(crate) faults: Vec<Fault>,
    /// The mean time from one fault to the next.
    pub(crate) fault_interval_ms: u64,
    /// The percentage of starts that find a flipped bit.
    pub(crate) bit_flip_percent: u8,
}

/// The parameters of a subscription, apart from its client id.
#[derive(Clone, Debug)]
pub(crate) struct GroupSpec {
    pub(crate) topic: Name,
    /// The topic is one of those that a pattern selects.
    pub(crate) is_under_pattern: bool,
    pub(crate) filter: OptionalFilter,
    pub(crate) mode: Mode,
    pub(crate) group: String,
    pub(crate) start: Option<Start>,
    pub(crate) options: Options,
}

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
    /// Faults with more possible targets are listed twice, so that they are drawn more often.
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

impl Plan {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let topics: Vec<_> = (0..rng.usize(1..=4)).map(|n| topic(&format!("t{n}"))).collect();
        let queue_groups = (0..rng.usize(..=3)).map(|n| {
            let spec = GroupSpec::draw(rng.pick(&topics), 0, rng);
            let options = Options { exclusive: rng.percent(30), ..spec.options };
            GroupSpec { mode: Mode::LoadBalance, group: format!("pool{n}"), options, ..spec }
        });
        let queue_groups = queue_groups.collect();
        let interests = [(); 4].map(|()| Interest::draw(&topics, rng));
        let config = draw_config(rng.usize(1..=3), rng);
        // Tables take nothing from the seed's other draws.
        let tables = draw_tables(&config, &mut Rng::with_seed(!rng.get_seed()));
        let scopes = tables.iter().map(|table| table.scope.clone());
        Self {
            queue_groups,
            topics,
            config,
            sets: Sets { tables: scopes.zip((1..).map(SetId)).collect(), retired: Vec::new() },
            tables,
            publishers: rng.usize(1..=3),
            workers: rng.usize(1..=5),
            feeds: (0..rng.usize(..=5)).map(|_| rng.pick(&interests)).collect(),
            latency_ms: rng.pick(&[0, 1, 3, 8]),
            fault_phase_ms: rng.pick(&[1500, 3000, 6000]),
            faults: Fault::ALL.into_iter().filter(|_| rng.percent(60)).collect(),
            fault_interval_ms: rng.pick(&[60, 250, 700]),
            bit_flip_percent: rng.pick(&[0, 0, 20, 60]),
        }
    }

    /// The settings of each set of logs, in order.
    pub(crate) fn configs(&self) -> impl Iterator<Item = &Config> {
        [&self.config].into_iter().chain(self.tables.iter().map(|table| &table.config))
    }

    /// The settings of each log, in order.
    pub(crate) fn log_configs(&self) -> impl Iterator<Item = &Config> {
        self.configs().flat_map(|config| std::iter::repeat_n(config, config.logs))
    }

    pub(crate) fn config_of(&self, topic: &Name) -> &Config {
        self.configs().nth(self.sets.set_of(topic).0.into()).expect("every set has settings")
    }

    /// Whether retention can remove any of a topic's events within a run.
    pub(crate) fn trims(&self, topic: &Name) -> bool {
        self.config_of(topic).retention_ms < FOREVER_MS
    }

    pub(crate) fn trims_any(&self) -> bool {
        self.configs().any(|config| config.retention_ms < FOREVER_MS)
    }

    /// Whether deduplication has room for every event of its window.
    pub(crate) fn dedup_is_exact(&self, topic: &Name) -> bool {
        self.config_of(topic).dedup_bytes == AMPLE_BYTES
    }

    /// Whether the caches have room for all the history that their other limits allow.
    pub(crate) fn cache_is_ample(&self, topic: &Name) -> bool {
        self.config_of(topic).cache_bytes == AMPLE_BYTES
    }

    /// How long a broker without faults may take to sync what it has answered: the 100 ms and the
    /// sync interval that it guarantees, and a chain of jobs to reserve space and to sync.
    pub(crate) fn sync_deadline_ms(&self) -> u64 {
        let interval_ms = self.configs().filter_map(|config| config.sync_interval_ms).max();
        100 + interval_ms.unwrap_or(0) + 16 * (self.latency_ms + 1)
    }
}

/// Every table can match a topic that the subscriptions' pattern does.
fn draw_tables(default: &Config, rng: &mut Rng) -> Vec<Policy> {
    let patterns: &[&str] =
        rng.pick(&[&[][..], &[], &[], &[], &["t0*"], &["t*"], &["t1", "t0"], &["t0", "t*"]]);
    let table = |pattern: &&str| {
        // A table cannot set what applies to subscriptions.
        let Config { ack_timeout_ms, attempts_max, inflight_max, segment_bytes, .. } = *default;
        let drawn = draw_config(default.logs, rng);
        let config = Config { ack_timeout_ms, attempts_max, inflight_max, segment_bytes, ..drawn };
        Policy { scope: Scope::parse(pattern, None).expect("it is valid"), config }
    };
    patterns.iter().map(table).collect()
}

fn draw_config(logs: usize, rng: &mut Rng) -> Config {
    let (retention_bytes, retention_ms) = match rng.u8(..4) {
        0 => (AMPLE_BYTES, FOREVER_MS),
        1 => (AMPLE_BYTES, rng.u64(200..2000)),
        _ => (logs as u64 * rng.pick(&[16 << 10, 48 << 10, 128 << 10]), rng.u64(500..8000)),
    };
    Config {
        logs,
        sync_interval_ms: rng.pick(&[None, None, None, None, Some(5), Some(150)]),
        segment_bytes: rng.pick(&[4 << 10, 8 << 10, 16 << 10, 64 << 10]),
        page_cache_bytes: 16 << 10,
        retention_bytes,
        retention_ms,
        subjects_memory_bytes: 1 << 30,
        client_memory_bytes: 1 << 30,
        topics_max: 100_000,
        subscriptions_max: 1_000_000,
        snapshot_mode: SnapshotMode::Last,
        will_grace_ms: 15_000,
        is_in_memory: false,
        event_bytes_max: 16 << 10,
        dedup_window_ms: rng.pick(&[None, None, Some(400), Some(FOREVER_MS)]),
        dedup_bytes: rng.pick(&[AMPLE_BYTES, AMPLE_BYTES, AMPLE_BYTES, 2048]),
        ack_timeout_ms: rng.pick(&[40, 200, 1000]),
        attempts_max: rng.pick(&[0, 2, 6]),
        inflight_max: rng.pick(&[4, 1000]),
        idle_expiry_ms: FOREVER_MS,
        respect_ttl: true,
        cache_events_max: rng.pick(&[0, 2, 8, 1000, 1000]),
        cache_expiry_ms: rng.pick(&[150, 1500, 180_000]),
        cache_bytes: rng.pick(&[AMPLE_BYTES, AMPLE_BYTES, 2048]),
        snapshot_expiry_ms: rng.pick(&[None, None, None, Some(700)]),
        snapshot_bytes: (retention_bytes / rng.pick(&[10, 4]))
            .min(rng.pick(&[AMPLE_BYTES, 16 << 10])),
        lite_save_interval_ms: Some(0),
        look_back_ms: 180_000,
        mirroring: None,
        instance_id: None,
        forwarded: Vec::new(),
    }
}

impl GroupSpec {
    /// Draws the spec of a single subscriber that arrives `now` milliseconds into the run.
    pub(crate) fn draw(topic: Name, now: u64, rng: &mut Rng) -> Self {
        let starts = [
            None,
            Some(Start::Latest),
            Some(Start::Earliest),
            Some(Start::Earliest),
            Some(Start::Offset(Offset(rng.u64(..60)))),
            Some(Start::Time(UNIX_MS_AT_START + rng.u64(..now + 300))),
        ];
        let mode = rng.pick(&[Mode::Broadcast, Mode::Multicast]);
        Self {
            topic,
            is_under_pattern: false,
            filter: OptionalFilter::draw(rng),
            mode,
            group: String::new(),
            start: rng.pick(&starts),
            options: draw_options(rng),
        }
    }
}

pub(crate) fn draw_options(rng: &mut Rng) -> Options {
    Options {
        exclusive: false,
        ordered: rng.percent(25),
        drop_oldest: rng.percent(10),
        respect_ttl: rng.pick(&[None, Some(false)]),
        ack_timeout_ms: rng.pick(&[None, Some(15), Some(500)]),
        attempts_max: rng.pick(&[None, Some(0), Some(1), Some(3)]),
        inflight_max: rng.pick(&[None, Some(2), Some(16)]),
        backlog_bytes_max: rng.pick(&[None, Some(10_000), Some(AMPLE_BYTES), Some(AMPLE_BYTES)]),
    }
}

pub(crate) fn topic(name: &str) -> Name {
    Name::topic(name).expect("the simulator's names are valid")
}
