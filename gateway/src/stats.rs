//! The metrics of the gateway and its services.

use millrace_core::metrics;

metrics! {
    /// What the gateway and its services count.
    pub struct Stats {
        /// Registered agents.
        agents: gauge "millrace_agents",
        /// Agents removed for being silent.
        agents_expired: counter "millrace_agents_expired_total",
        /// Open sessions.
        sessions: gauge "millrace_sessions",
        /// Sessions removed for being idle.
        sessions_expired: counter "millrace_sessions_expired_total",
        /// Turns that ended before their agent's last chunk.
        turns_unfinished: counter "millrace_turns_unfinished_total",
        /// Chunks that a turn passed over, since another user than its agent's had written them.
        chunks_ignored: counter "millrace_chunks_ignored_total",
        /// A2A tasks that are kept.
        tasks: gauge "millrace_tasks",
        /// Tasks that failed for lack of a response.
        tasks_timed_out: counter "millrace_tasks_timed_out_total",
        /// Finished tasks that were dropped early, for lack of room.
        tasks_evicted: counter "millrace_tasks_evicted_total",
        /// Replies to tasks that were unknown or finished.
        task_replies_ignored: counter "millrace_task_replies_ignored_total",
        /// Progress reports that a slow stream passed over.
        task_progress_dropped: counter "millrace_task_progress_dropped_total",
        /// Webhooks and gRPC subscribers.
        subscribers: gauge "millrace_legacy_subscribers",
        /// Those that were removed for being silent, or for having no subscription left.
        subscribers_expired: counter "millrace_legacy_subscribers_expired_total",
        /// Events that a webhook took.
        pushes: counter "millrace_webhook_pushes_total",
        /// Attempts that it did not.
        pushes_failed: counter "millrace_webhook_pushes_failed_total",
        /// Addresses refused because of millrace.webhook.allow.
        calls_refused: counter "millrace_webhook_refused_total",
        /// Calls over gRPC.
        grpc_calls: counter "millrace_grpc_calls_total",
        /// Those that were refused, and messages on streams that were.
        grpc_refused: counter "millrace_grpc_refused_total",
        /// Connector definitions.
        connectors: gauge "millrace_connectors",
        /// Live connector workers.
        workers: gauge "millrace_connector_workers",
        /// Calls to start or stop a connector that failed.
        worker_calls_failed: counter "millrace_connector_calls_failed_total",
    }
}
