//! An admin client that is open only while it is in use, because `rdkafka` offers no way to drain
//! its log queue.

use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use rdkafka::admin::{AdminClient, AdminOptions, OwnedResourceSpecifier, ResourceSpecifier};
use rdkafka::error::KafkaResult;

use super::client::{LogContext, REQUEST_TIMEOUT};
use super::{Shared, oauth};

/// What Kafka removes from a topic, apart from records that are too old.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CleanupPolicy {
    Delete,
    /// Each key keeps its last record, but a tombstone stays only for this long.
    Compact {
        tombstone_retention_ms: u64,
    },
}

pub(super) struct Admin {
    shared: Arc<Shared>,
    client: Option<AdminClient<LogContext>>,
    used_at: Instant,
}

impl Admin {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: shared.clone(), client: None, used_at: Instant::now() }
    }

    pub(super) fn client(&mut self) -> KafkaResult<&AdminClient<LogContext>> {
        self.used_at = Instant::now();
        let client = match &mut self.client {
            Some(client) => client,
            none => {
                none.insert(self.shared.settings.base_config().create_with_context(LogContext)?)
            }
        };
        oauth::apply_token(&self.shared, client.inner(), &mut 0);
        Ok(client)
    }

    pub(super) fn close(&mut self) {
        self.client = None;
    }

    pub(super) fn close_if_idle(&mut self) {
        self.client.take_if(|_| self.used_at.elapsed() >= REQUEST_TIMEOUT);
    }

    /// Returns the cleanup policy of each topic. Topics whose config the broker does not return are
    /// left out.
    pub(super) fn cleanup_policies(
        &mut self,
        topics: HashSet<&str>,
    ) -> KafkaResult<HashMap<String, CleanupPolicy>> {
        if topics.is_empty() {
            return Ok(HashMap::default());
        }
        let topics = Vec::from_iter(topics.into_iter().map(ResourceSpecifier::Topic));
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
        let described = pollster::block_on(self.client()?.describe_configs(&topics, &options))?;
        let policy = |settings: rdkafka::admin::ConfigResource| {
            let value = |name| settings.get(name)?.value.as_deref();
            let policy = if value("cleanup.policy")?.contains("compact") {
                let retention_ms = value("delete.retention.ms").and_then(|ms| ms.parse().ok());
                CleanupPolicy::Compact { tombstone_retention_ms: retention_ms.unwrap_or(0) }
            } else {
                CleanupPolicy::Delete
            };
            let OwnedResourceSpecifier::Topic(topic) = settings.specifier else { return None };
            Some((topic, policy))
        };
        Ok(described.into_iter().flatten().filter_map(policy).collect())
    }
}
