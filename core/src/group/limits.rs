//! A group's options: as they are stored, and with the broker's defaults filled in.

use millrace_wal::record;

use crate::{Config, Name, Options};

/// A group's options, with the broker's settings filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub(crate) exclusive: bool,
    pub(crate) ordered: bool,
    pub(crate) drop_oldest: bool,
    pub(crate) respect_ttl: bool,
    pub(crate) ack_timeout_ms: u64,
    pub(crate) attempts_max: u32,
    pub(crate) inflight_max: usize,
    pub(crate) backlog_bytes_max: u64,
    /// About how many unsettled events one record may be about. It is small beside a segment.
    pub(crate) record_events_max: usize,
}

impl Limits {
    pub(crate) fn new(options: &Options, topic: &Name, config: &Config) -> Self {
        Self {
            exclusive: options.exclusive,
            ordered: options.ordered,
            drop_oldest: options.drop_oldest,
            respect_ttl: options.respect_ttl.unwrap_or(config.respect_ttl),
            ack_timeout_ms: options.ack_timeout_ms.unwrap_or(config.ack_timeout_ms).into(),
            attempts_max: match options.attempts_max.unwrap_or(config.attempts_max) {
                1.. if topic.to_shared().is_dead_letters() => u32::MAX,
                0 => u32::MAX,
                max => max,
            },
            inflight_max: options.inflight_max.unwrap_or(config.inflight_max) as usize,
            backlog_bytes_max: options
                .backlog_bytes_max
                .unwrap_or(default_backlog_bytes_max(config)),
            record_events_max: (config.segment_bytes as usize / 2048).clamp(2, 2048),
        }
    }
}

/// The cap on the backlog of a group that sets none.
pub(crate) fn default_backlog_bytes_max(config: &Config) -> u64 {
    config.retention_bytes / 4
}

/// About what a backlog takes in the log. Beside its JSON, a usual event has a header, the topic's
/// key and a table of attributes.
pub(crate) fn stored_bytes_of(json_bytes: u64, events: u64) -> u64 {
    json_bytes + 176 * events
}

pub(crate) fn options_of(definition: &record::Group) -> Options {
    Options {
        exclusive: definition.exclusive,
        ordered: definition.ordered,
        drop_oldest: definition.drop_oldest,
        respect_ttl: definition.respect_ttl,
        ack_timeout_ms: definition.ack_timeout_ms,
        attempts_max: definition.attempts_max,
        inflight_max: definition.inflight_max,
        backlog_bytes_max: definition.backlog_bytes_max,
    }
}
