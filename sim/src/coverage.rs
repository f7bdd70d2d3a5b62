//! Counts the faults and code paths that a run reaches. A check that no seed reaches proves
//! nothing.

use std::fmt;

macro_rules! cases {
    ($($name:ident $label:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Case {
            $($name,)*
        }

        const LABELS: &[&str] = &[$($label,)*];
    };
}

cases! {
    PowerCut "fault: power cut",
    Kill "fault: kill",
    KillInTurn "fault: kill inside a turn",
    CrashInSync "fault: crash in a sync",
    CrashInRoll "fault: crash while making a segment",
    CrashInHead "fault: crash while naming a checkpoint",
    CrashInRewrite "fault: crash in a file that retention writes",
    CrashInChore "fault: crash while sealing or removing a segment",
    CrashInRecovery "fault: crash in recovery",
    CleanStop "fault: clean stop",
    FailedSync "fault: failed sync",
    FullDisk "fault: full disk",
    BitFlip "fault: flipped bit",
    StalledShard "fault: stalled shard",
    StalledLane "fault: stalled disk lane",
    StalledLink "fault: stalled link between shards",
    StalledClient "fault: stalled client",
    VanishedClient "fault: vanished client",
    Pause "fault: pause past every timeout",
    ShardsChanged "fault: another shard count",
    ClockSetBack "fault: clock set back",
    Stored "log: event stored",
    StoredByPolicy "log: event stored in the logs of a policy",
    ProgressChange "log: progress stored by its changes",
    LostInCrash "log: unsynced event lost in a crash",
    StartRefused "log: start refused for damage",
    Rewrite "log: retention kept needed events",
    FairShare "log: retention kept a small topic's events",
    Accepted "publish: accepted",
    Batch "publish: batch accepted",
    Duplicate "publish: duplicate",
    DuplicateOfEarlierRun "publish: duplicate of an earlier run",
    Resent "publish: resent with its numbers, and stored before",
    BacklogFull "refusal: backlog full",
    DiskFull "refusal: disk full",
    RetentionFull "refusal: retention full",
    StorageFailed "refusal: storage failed",
    StorageDamaged "refusal: storage damaged",
    Polled "delivery: by poll",
    Streamed "delivery: by stream",
    Redelivered "delivery: after the first attempt",
    Filtered "delivery: through a filter",
    UnderPattern "delivery: under a topic pattern",
    Ordered "delivery: checked for order",
    KeyMoved "delivery: key moved to another member",
    Takeover "delivery: exclusive takeover",
    Leased "delivery: checked against other leases",
    KeyAlone "delivery: the only one of its key in flight",
    Extended "extend: held to",
    Stale "refusal: stale attempt",
    Acked "ack: confirmed",
    AckKept "ack: held to across a crash",
    AckRepeated "ack: lost in a crash, so repeated",
    Delayed "nack: with a delay",
    Exhausted "dead letter: out of attempts",
    Rejected "dead letter: rejected",
    Browsed "dead letter: listed",
    Replayed "dead letter: delivered again",
    Unsubscribed "subscription: removed",
    Redefined "subscription: limits changed",
    Inherited "subscription: started in another's backlog",
    Expired "subscription: event past its ttl",
    Dropped "subscription: oldest event dropped",
    TopicRemoved "topic: deleted and removed",
    ReadAfterDeletion "topic: read after it was made again",
    Incomplete "feed: snapshot refused as incomplete",
    ResyncLostInCrash "feed: resync under a pattern for an event that was lost",
    ResyncExpired "feed: resync for an expired subject",
    FeedLiveEvent "feed: live event",
    FeedRecovered "feed: recovered event",
    FeedHistory "feed: event from a history",
    FeedSnapshot "feed: event from a snapshot",
    FeedDelete "feed: event that deletes its subject",
    FeedByPattern "feed: event under a topic pattern",
    FeedBySubject "feed: event chosen by subject",
    FeedByFilter "feed: event through a filter",
    FeedPaced "feed: event held to an interval",
    FeedConflated "feed: event left out for a newer one",
    FeedBehind "feed: fell behind",
    FeedPosition "feed: position",
    FeedHeartbeat "feed: heartbeat",
    StateHeld "feed: subject's state compared",
    NewestHeld "feed: subject's newest event compared",
    Resumed "resume: within a run",
    ResumedAfterRestart "resume: after a restart",
    ResumedConflated "resume: conflated, after a restart",
    ResumedPattern "resume: under a topic pattern",
    ResyncRetention "resync: retention, before live",
    ResyncWhileLive "resync: retention, after live",
    ResyncOtherHistory "resync: other history",
    ResyncMidSnapshot "resync: middle of a snapshot",
    SnapshotAlone "cache: snapshot fetched alone",
    SnapshotOfEarlierRun "cache: snapshot served after a restart",
    SnapshotPastRetention "cache: snapshot served past retention",
    SnapshotEvicted "cache: snapshot evicted",
    SnapshotExpired "cache: snapshot expired",
    HistoryEvicted "cache: history evicted",
}

/// How often each fault and each path occurred, over one seed or many.
#[derive(Debug, PartialEq, Eq)]
pub struct Coverage {
    times: [u64; LABELS.len()],
    seeds: [u64; LABELS.len()],
}

impl Default for Coverage {
    fn default() -> Self {
        Self { times: [0; _], seeds: [0; _] }
    }
}

impl Coverage {
    pub(crate) fn record(&mut self, case: Case) {
        self.add(case, 1);
    }

    pub(crate) fn add(&mut self, case: Case, times: u64) {
        self.times[case as usize] += times;
        self.seeds[case as usize] |= u64::from(times > 0);
    }

    /// Adds the counts of other seeds.
    pub fn merge(&mut self, other: &Self) {
        for index in 0..LABELS.len() {
            self.times[index] += other.times[index];
            self.seeds[index] += other.seeds[index];
        }
    }

    /// The labels of the cases that never occurred.
    pub fn missed(&self) -> Vec<&'static str> {
        let counts = LABELS.iter().zip(self.times);
        counts.filter(|(_, times)| *times == 0).map(|(label, _)| *label).collect()
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>10} {:>8}", "times", "seeds")?;
        let mut rows = LABELS.iter().zip(self.times).zip(self.seeds);
        rows.try_for_each(|((label, times), seeds)| writeln!(f, "{times:>10} {seeds:>8}  {label}"))
    }
}
