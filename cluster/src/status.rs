//! The cluster as this instance sees it. Any thread may read this, and never blocks for long.

use std::sync::{Arc, Mutex};

use millrace_core::metrics;
use serde_json::Value;

use super::lock;

metrics! {
    /// The metrics of one instance.
    pub struct Stats {
        /// Instances in the cluster.
        members: gauge "millrace_cluster_members",
        /// Other instances that this one has a link to.
        links: gauge "millrace_cluster_links",
        /// Links whose setup failed, as with a wrong secret.
        links_refused: counter "millrace_cluster_links_refused_total",
        /// 1 on the leader.
        is_leader: gauge "millrace_cluster_leader",
        /// Groups that this instance owns.
        groups_owned: gauge "millrace_cluster_groups_owned",
        /// Groups that no instance owns.
        groups_unowned: gauge "millrace_cluster_groups_unowned",
        /// Groups that this instance has taken over.
        groups_taken_over: counter "millrace_cluster_groups_adopted_total",
        /// Times that this instance's lease ran out.
        leases_lost: counter "millrace_cluster_leases_lost_total",
        /// Writes that the meta store refused, because their group had another owner.
        writes_fenced: counter "millrace_cluster_writes_fenced_total",
        /// The instances that the leader advises, or 0 while there is no advice.
        desired_instances: gauge "millrace_cluster_desired_instances",
        /// 1 while the meta store answers.
        meta_up: gauge "millrace_meta_up",
        /// Requests to the meta store.
        meta_requests: counter "millrace_meta_requests_total",
        /// Requests to the meta store that failed.
        meta_errors: counter "millrace_meta_faults_total",
    }
}

/// What the admin API and the metrics show of the cluster.
#[derive(Default)]
pub struct Status {
    /// The metrics.
    pub stats: Stats,
    summary: Mutex<Arc<Value>>,
    rules: Mutex<Arc<str>>,
    error: Mutex<Option<String>>,
}

impl Status {
    /// The members, the leader and the advice.
    pub fn summary(&self) -> Arc<Value> {
        Arc::clone(&lock(&self.summary))
    }

    /// The client URLs of the members that reach their backend.
    pub fn ready_urls(&self) -> Vec<String> {
        let summary = self.summary();
        let ready =
            summary["members"].as_array().into_iter().flatten().filter(|it| it["able"] == true);
        ready
            .filter_map(|it| it["url"].as_str())
            .filter(|url| !url.is_empty())
            .map(Into::into)
            .collect()
    }

    /// The shared access rules.
    pub fn rules(&self) -> Arc<str> {
        Arc::clone(&lock(&self.rules))
    }

    /// Why the meta store cannot be reached, if it cannot.
    pub fn error(&self) -> Option<String> {
        lock(&self.error).clone()
    }

    pub(super) fn set_summary(&self, summary: Value) {
        *lock(&self.summary) = Arc::new(summary);
    }

    pub(super) fn set_rules(&self, rules: &str) {
        *lock(&self.rules) = rules.into();
    }

    pub(super) fn set_error(&self, error: Option<String>) {
        *lock(&self.error) = error;
    }
}
