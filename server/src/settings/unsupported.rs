//! Keys that are known but have no effect in this version.
//!
//! A key of a missing feature stops the start, because its author may be relying on it: nobody
//! should believe that a port is open when it is not. A key that was never meant for this broker
//! only warns, so that existing files can be brought along.

use self::Harmless::{Empty, Negative, Off, Only};
use super::SettingsError;
use super::sources::Sources;
use super::syntax::{is_negative, parse_duration};

/// The value of a key that asks for nothing more than this version does anyway.
#[derive(Clone, Copy)]
enum Harmless {
    Empty,
    Negative,
    Off,
    Only(&'static str),
}

/// A key, its aliases and its harmless value.
type Entry = (&'static str, &'static [&'static str], Harmless);

#[rustfmt::skip]
const MISSING_FEATURES: &[(&str, &[Entry])] = &[
    ("lite topics", &[("eventmesh.rocketmq5.lite.checkpoint.interval.ms", &[], Only("5000"))]),
    ("webhook delivery", &[("millrace.webhook.allow", &[], Empty)]),
    ("gRPC", &[("eventmesh.grpc.port", &[], Negative)]),
    ("A2A", &[
        ("eventmesh.a2a.enabled", &[], Off),
        ("eventmesh.a2a.port", &[], Only("10108")),
        ("eventmesh.a2a.token", &[], Empty),
        ("eventmesh.a2a.taskstore", &[], Only("local")),
    ]),
    ("the connector runtime", &[
        ("eventmesh.connector.admin.port", &[], Only("8090")),
        ("eventmesh.connector.poll.interval.ms", &[], Only("1000")),
        ("eventmesh.connector.sink.max.batch", &[], Only("100")),
        ("eventmesh.connector.offset.store", &[], Only("memory")),
        ("eventmesh.connector.offset.path", &[], Only("./data/connector-offsets")),
    ]),
];

/// Keys of Kafkorama, JSON Streams and Solace that have no counterpart here.
const FOREIGN_KEYS: &[&str] =
    &["broker_url", "broker_vpn", "dev_mode", "kafka.num.stream.threads", "native.ssl", "plugins"];

impl Harmless {
    fn admits(self, value: &str) -> bool {
        let is = |word: &str| value.eq_ignore_ascii_case(word);
        match self {
            Empty => value.is_empty(),
            Negative => is_negative(value),
            Off => is("false") || is("off") || is("none"),
            Only(default) => is(default) || same_duration(value, default),
        }
    }

    fn remedy(self) -> String {
        let value = match self {
            Empty => return "remove the key".to_owned(),
            Negative => "-1",
            Off => "false",
            Only(default) => default,
        };
        format!("remove the key or set it to {value}")
    }
}

pub(super) fn same_duration(a: &str, b: &str) -> bool {
    parse_duration(a).is_some_and(|a| parse_duration(b) == Some(a))
}

pub(super) fn refuse_missing_features(sources: &mut Sources) -> Result<(), SettingsError> {
    for (feature, entries) in MISSING_FEATURES {
        for (key, aliases, harmless) in *entries {
            if let Some(given) = sources.claim(key, aliases)
                && !harmless.admits(&given.value)
            {
                return Err(given.unsupported(feature, &harmless.remedy()));
            }
        }
    }
    Ok(())
}

/// Whether a key is known, but meant for another product.
pub(super) fn is_foreign(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let bare = name.strip_prefix("millrace.").unwrap_or(&name);
    FOREIGN_KEYS.contains(&bare) || bare.starts_with("mongodb.")
}

/// The keys and aliases of missing features.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let entries = MISSING_FEATURES.iter().flat_map(|(_, entries)| *entries);
    entries.flat_map(|(key, aliases, _)| [key].into_iter().chain(*aliases).copied())
}
