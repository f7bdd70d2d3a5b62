//! Checks the meta store's keys and values, and the messages between instances, against the files
//! in `golden/`.
//!
//! Instances of two releases share both during an upgrade, so a line there never changes. Rust names may,
//! if `#[serde(rename)]` keeps the old ones.

use millrace_core::cluster::{GroupConfig, GroupKey, GroupPosition, InstanceId};
use millrace_core::{Name, PartitionOffsets, RateLimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::advice::{Advice, Demand};
use crate::keys::{self, Member};
use crate::links::Frame;

fn round_trip<T: Serialize + DeserializeOwned>(json: &str) -> String {
    let value: T = serde_json::from_str(json).unwrap_or_else(|error| panic!("{json}: {error}"));
    serde_json::to_string(&value).unwrap()
}

#[test]
fn values_in_the_meta_store_do_not_change() {
    for line in include_str!("../golden/meta-store.txt").lines() {
        let (kind, json) = line.split_once(' ').unwrap();
        let written = match kind {
            "member" => round_trip::<Member>(json),
            "group" => round_trip::<GroupConfig>(json),
            "key" => round_trip::<GroupKey>(json),
            "position" => round_trip::<GroupPosition>(json),
            "floor" => round_trip::<PartitionOffsets>(json),
            "limit" => round_trip::<RateLimit>(json),
            "demand" => round_trip::<Demand>(json),
            "advice" => round_trip::<Advice>(json),
            _ => panic!("no value is a {kind}"),
        };
        assert_eq!(written, json);
    }
}

#[test]
fn keys_in_the_meta_store_do_not_change() {
    let group = r#"{"topics":"orders/>","holder":{"pool":"billing"}}"#;
    let (key, topic) = (serde_json::from_str(group).unwrap(), Name::topic("orders/eu").unwrap());
    assert_eq!(keys::member(InstanceId(42)), r#"state/members/"0000002a""#);
    assert_eq!(keys::demand(InstanceId(42)), r#"demands/"0000002a""#);
    assert_eq!(keys::group_config(&key), format!("state/groups/{group}"));
    assert_eq!(keys::owner(&key), format!("state/owners/{group}"));
    assert_eq!(keys::group_position(&key, &topic), format!(r#"positions/{group}"orders/eu""#));
    assert_eq!(keys::limit(&topic), r#"state/limits/"orders/eu""#);
    assert_eq!(keys::floor(&topic), r#"floors/"orders/eu""#);
    assert_eq!(
        [keys::RULES, keys::LEADER, keys::ADVICE, keys::CONFIG_VERSION],
        ["state/rules", "state/leader", "state/advice", "state/edition"]
    );
}

/// Each line has a message as JSON, for people, and then its MessagePack in hexadecimal.
#[test]
fn messages_between_instances_do_not_change() {
    for line in include_str!("../golden/peer-messages.txt").lines() {
        let (json, hex) = line.rsplit_once(' ').unwrap();
        let frame: Frame = rmp_serde::from_slice(&const_hex::decode(hex).unwrap())
            .unwrap_or_else(|error| panic!("{json}: {error}"));
        assert_eq!(serde_json::to_string(&frame).unwrap(), json);
        assert_eq!(const_hex::encode(rmp_serde::to_vec_named(&frame).unwrap()), hex, "{json}");
    }
}
