//! The metrics of one shard. Only that shard writes them, and any thread may read them.

use std::sync::atomic::{AtomicU64, Ordering};

/// A counter or gauge with one writer, which can therefore change it without a locked instruction.
#[derive(Debug, Default)]
pub struct Metric(AtomicU64);

impl Metric {
    /// Increases the value.
    pub fn add(&self, amount: usize) {
        self.set(self.get().wrapping_add(amount as u64));
    }

    /// Increases the value by one atomically, for the few metrics that have several writers.
    pub fn count_shared(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    /// Decreases the value.
    pub fn subtract(&self, amount: usize) {
        self.set(self.get().wrapping_sub(amount as u64));
    }

    /// Replaces the value.
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    /// The current value.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Declares a struct of [`Metric`]s, with a table of their Prometheus names, types and meanings.
#[macro_export]
macro_rules! metrics {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $(#[doc = $help:literal] $field:ident: $kind:ident $exported:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Debug, Default)]
        // A cache line of their own keeps one shard's counting from slowing another's.
        #[repr(align(128))]
        $vis struct $name {
            $(#[doc = $help] $vis $field: $crate::Metric,)*
        }

        impl $name {
            /// Each metric's name, type, help text and accessor.
            $vis const TABLE: &[(&str, &str, &str, fn(&Self) -> &$crate::Metric)] =
                &[$(($exported, stringify!($kind), $help.trim_ascii(), |all| &all.$field),)*];
        }
    };
}

metrics! {
    /// The metrics of one shard. Those that EventMesh also has keep its names.
    pub struct Stats {
        /// Events stored.
        published: counter "eventmesh_publish_count",
        /// Publishes refused because of the disk or the retention budget, or lost to a failed sync.
        publishes_failed: counter "eventmesh_publish_failed_count",
        /// Events that were not valid as they were sent, and were repaired.
        repaired: counter "millrace_events_repaired_total",
        /// Times that a filter could not be evaluated on an event, which then did not match.
        filter_errors: counter "millrace_filter_errors_total",
        /// Those of them in which the event lacked an attribute that the filter reads.
        filter_missing_attributes: counter "millrace_filter_missing_attributes_total",
        /// Events refused by a topic's rate limit.
        rate_limited: counter "eventmesh_rate_limited_count",
        /// Events taken up by a subscription or group.
        dispatched: counter "eventmesh_dispatched_count",
        /// Deliveries acknowledged.
        acked: counter "eventmesh_ack_count",
        /// Delivery attempts after the first.
        redelivered: counter "eventmesh_redeliveries_count",
        /// Nacks and extends refused because their attempt had ended.
        stale_answers: counter "millrace_stale_answers_total",
        /// Deliveries handed to clients.
        delivered: counter "millrace_deliveries_total",
        /// Dead letters written.
        dead_lettered: counter "eventmesh_dlq_count",
        /// Deliveries queued or awaiting an ack.
        pending: gauge "eventmesh_pending_deliveries",
        /// Subscriptions.
        subscriptions: gauge "millrace_subscriptions",
        /// Subscriptions, with one to a pattern counted once in each log and once for each of its topics.
        memberships: gauge "millrace_memberships",
        /// Subscriptions and groups removed for being idle.
        subscriptions_expired: counter "millrace_subscriptions_expired_total",
        /// Publishes refused because a backlog was at its cap.
        backlog_refusals: counter "millrace_backlog_refusals_total",
        /// Events skipped by a subscription with overflow set to drop-oldest.
        dropped_oldest: counter "millrace_events_dropped_oldest_total",
        /// Events skipped because they were past their emttl.
        expired: counter "millrace_events_expired_total",
        /// Events skipped because the log no longer held them, as after a salvage.
        gone: counter "millrace_events_gone_total",
        /// Events that a subscription had taken up and dropped, because its rights no longer cover them.
        withheld: counter "millrace_events_withheld_total",
        /// Dead letters replayed.
        replayed: counter "millrace_dead_letters_replayed_total",
        /// Dead letters that a replay passed over because their subscription was gone.
        replays_skipped: counter "millrace_dead_letters_skipped_total",
        /// Dead letters that retention removed before their age, because their owner had more than a fair share.
        dead_letters_evicted: counter "millrace_dead_letters_evicted_total",
        /// Events not stored because they repeated an earlier one.
        duplicates: counter "millrace_duplicates_total",
        /// Events that deduplication forgot before their window ended, for lack of dedup.size.
        dedup_evicted: counter "millrace_dedup_evicted_total",
        /// Requests that got no reply in time.
        requests_timed_out: counter "millrace_requests_timed_out_total",
        /// Replies dropped because no request was waiting.
        replies_dropped: counter "millrace_replies_dropped_total",
        /// Entries stored in lite topics.
        lite_entries: counter "millrace_lite_entries_total",
        /// Entries of lite topics that retention took before they were read.
        lite_skipped: counter "millrace_lite_skipped_total",
        /// Wills that were published.
        wills_published: counter "millrace_wills_published_total",
        /// Wills that were due and could never be published, as when their user had lost the right.
        wills_dropped: counter "millrace_wills_dropped_total",
        /// Open feeds.
        feeds: gauge "millrace_feeds",
        /// Events sent to feeds.
        feed_events: counter "millrace_feed_events_total",
        /// Times that a feed fell behind and went on from the log.
        feeds_behind: counter "millrace_feeds_behind_total",
        /// Feeds that came with a cursor and were given all that followed it.
        feeds_resumed: counter "millrace_feed_recoveries_total",
        /// Feeds that came with a cursor and had to resync.
        feeds_not_resumed: counter "millrace_feed_recoveries_failed_total",
        /// Times that a feed had to resync.
        feed_resyncs: counter "millrace_feed_resyncs_total",
        /// Events that wait to be forwarded to the backend, or for its answer.
        forward_lag: gauge "millrace_forward_lag",
        /// Subjects in the caches.
        subjects: gauge "millrace_subjects",
        /// Events that left a subject's history early, for lack of cache.size.
        history_evicted: counter "millrace_cache_evicted_total",
        /// Snapshots dropped after snapshot.expiry.
        snapshots_expired: counter "millrace_snapshots_expired_total",
        /// Snapshots dropped for lack of snapshot.size.
        snapshots_evicted: counter "millrace_snapshots_evicted_total",
        /// Work done, as the shard counts it to keep its turns short. A unit is about a nanosecond.
        work: counter "millrace_work_total",
        /// Syncs completed.
        syncs: counter "millrace_syncs_total",
        /// Reads that met damaged data.
        damaged_reads: counter "millrace_damaged_reads_total",
        /// Logs that stopped after a failed write or sync.
        logs_failed: gauge "millrace_logs_failed",
        /// Logs that the disk has no space for.
        logs_full: gauge "millrace_logs_full",
    }
}
