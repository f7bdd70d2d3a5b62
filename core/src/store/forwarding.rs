//! Forwarding to a backend is a subscription that the settings make.
//!
//! Each topic that they select has a group whose one member is the adapter. Like the child of a
//! pattern, it follows from the topic, so only its progress is stored, and it is gone when the
//! settings no longer select the topic.

use millrace_wal::record;

use super::Store;
use super::catalog::{Catalog, Seat, TopicId};
use super::families::child_id;
use crate::group::GroupId;
use crate::message::{Context, ReturnTo};
use crate::{DeliveryId, Mode, Name};

/// How many events of one topic may be on their way to the backend. With fewer, each receipt frees
/// only a few places, and the requests to a replicated topic stay small.
const INFLIGHT_MAX: u32 = 32_768;

impl Seat {
    const VIA_SETTINGS: TopicId = TopicId::MAX;

    pub(super) fn is_forwarding(self) -> bool {
        self.via == Self::VIA_SETTINGS
    }
}

impl Catalog {
    /// Gives a new topic its group, if the settings select it.
    pub(super) fn forward(&mut self, topic: TopicId) {
        let name = self.name_of(topic);
        let mut forwarded = self.broker.config.forwarded.iter();
        if name.is_internal() || !forwarded.any(|topics| topics.matches(name.as_str())) {
            return;
        }
        let id = child_id(GroupId(0), name);
        let definition = record::Group {
            id: id.0,
            topic: name.key().to_string(),
            name: String::new(),
            mode: Mode::Broadcast as u8,
            exclusive: false,
            ordered: false,
            drop_oldest: false,
            first: 1,
            not_before_ms: 0,
            respect_ttl: Some(false),
            // The adapter retries by itself, in order. A timeout here would only get in its way.
            ack_timeout_ms: Some(u32::MAX),
            attempts_max: Some(0),
            inflight_max: Some(INFLIGHT_MAX),
            backlog_bytes_max: None,
        };
        let (seat, client) = (Seat { topic, via: Seat::VIA_SETTINGS }, Name::forwarder());
        self.add_group(definition, seat);
        self.join(id, client.clone(), [0; 16]);
        self.enliven(&client, seat);
    }
}

impl Store {
    /// The ids of forwarded deliveries can be guessed, so only the adapter may settle them.
    pub(super) fn is_adapters_or_not_forwarded(
        &self,
        id: &DeliveryId,
        by: ReturnTo,
        cx: &Context,
    ) -> bool {
        cx.placement.adapter().is_none_or(|adapter| {
            matches!(by, ReturnTo::ClientRouter(shard, _) if shard == adapter)
                || self.catalog.groups.get(&id.group).is_none_or(|it| !it.seat.is_forwarding())
        })
    }
}
