//! One shard with one log, whose disk jobs are done between two turns.

use std::sync::Arc;

use millrace_core::{
    Broker, Charge, ClientSink, Config, LogId, LogSet, Millis, Now, Placement, Resource, Shard,
    ShardId, Stats, Store,
};
use millrace_meter::{Cost, Overrun};
use millrace_wal::{FaultyDisk, JobResult};

use crate::requests::heavy;

const LOG: LogId = LogId(0);

pub(crate) struct Process {
    pub(crate) shard: Shard<()>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) stats: Arc<Stats>,
    /// When the shard next has work of its own.
    pub(crate) due: Millis,
    /// What the front end would have charged the heavy client.
    pub(crate) front_end_charge: Charge,
    done: Vec<JobResult>,
}

impl Process {
    pub(crate) fn start(config: &Config, disk: &Arc<FaultyDisk>, seed: u8) -> Self {
        let broker = Broker::new(config.clone());
        let store = Store::open(LOG, disk.clone(), &LogSet::default_of(&broker), seed.into());
        let store = store.expect("the log opens");
        let placement = Placement::new([store.topic_names()].into_iter(), 1, Vec::new());
        let stats = Arc::<Stats>::default();
        let shard =
            Shard::new(ShardId(0), placement.into(), vec![store], Arc::clone(&stats), [seed; 32]);
        let front_end_charge = broker.accounts.of(heavy().name()).charge(Resource::Memory, 0);
        Self { shard, broker, stats, front_end_charge, due: Millis(0), done: Vec::new() }
    }

    /// Takes a turn, and measures all that a shard's thread would do in it.
    pub(crate) fn turn(
        &mut self,
        now: Now,
        limit: Cost,
        input: impl FnOnce(&mut Shard<()>),
        output: &mut impl ClientSink<()>,
    ) -> Result<Cost, Overrun> {
        let Self { shard, due, done, .. } = self;
        let mut jobs = Vec::new();
        let cost = millrace_meter::measure(limit, || {
            shard.set_time(now);
            done.drain(..).for_each(|done| shard.complete(LOG, done));
            input(shard);
            *due = shard.turn(output);
            jobs.extend(std::iter::from_fn(|| shard.poll_job()));
        });
        *done = jobs.into_iter().map(|(_, job)| job.run()).collect();
        if !done.is_empty() {
            *due = now.steady;
        }
        cost
    }
}
