//! The pages of listings, as JSON.

use millrace_core::{Mode, Name, Rows, SubscriptionRow, TopicRow};
use serde_json::{Map, Value, json};

use crate::api::{Failure, Reply};

/// Which route asked.
#[derive(Clone, Copy)]
pub(crate) enum Rendering {
    Topics,
    Topic,
    RateLimits,
    Subscriptions,
    Offsets,
    Clients,
}

pub(in crate::api) fn unknown_topic() -> Failure {
    Failure::new(404, "unknown_topic", "there is no such topic")
}

pub(in crate::api) fn render(
    rendering: Rendering,
    Rows { topics, subscriptions, next }: &Rows,
) -> Reply {
    let members =
        subscriptions.iter().filter_map(|row| Some((row.member.as_ref()?.0.as_str(), row)));
    let limit = |row: &TopicRow| {
        row.limit.map(
            |it| json!({"topic": row.topic.as_str(), "capacity": it.capacity, "rate": it.rate}),
        )
    };
    let body = match rendering {
        Rendering::Topics => topics.iter().map(topic).collect(),
        Rendering::Topic => match topics.first() {
            Some(row) => topic(row),
            None => return unknown_topic().into(),
        },
        Rendering::RateLimits => topics.iter().filter_map(limit).collect(),
        Rendering::Subscriptions => subscriptions.iter().map(subscription).collect(),
        // EventMesh's key ends in a partition, and this is its word for none.
        Rendering::Offsets => members
            .map(|(client, row)| (format!("{client}#-1"), json!(row.floor.0)))
            .collect::<Map<_, _>>()
            .into(),
        Rendering::Clients => members
            .map(|(client, row)| json!({"clientId": client, "pending": row.pending}))
            .collect(),
    };
    Reply::of(&body).continued_by(*next)
}

fn topic(row: &TopicRow) -> Value {
    json!({
        "topic": row.topic.as_str(),
        "log": row.log.0,
        "shard": row.shard.0,
        "head": row.head.0,
        "bytes": row.bytes,
        "subscriptions": row.subscriptions,
        "rateLimit": row.limit.map(|it| json!({"capacity": it.capacity, "rate": it.rate})),
    })
}

fn subscription(row: &SubscriptionRow) -> Value {
    json!({
        "subscriptionId": row.member.as_ref().map(|(_, id)| id.to_string()),
        "clientId": row.member.as_ref().map(|(client, _)| client.as_str()),
        "topic": row.topic.as_str(),
        "mode": match row.mode {
            Mode::Broadcast => "BROADCAST",
            Mode::Multicast => "MULTICAST",
            Mode::LoadBalance => "LOAD_BALANCE",
        },
        "pattern": row.pattern.as_ref().map(Name::as_str),
        "group": row.group,
        "filter": row.filter,
        "user": row.user.as_ref().map(Name::as_str),
        "live": row.is_live,
        "offset": row.floor.0,
        "lag": row.lag,
        "backlogBytes": row.backlog_bytes,
        "pending": row.pending,
        "inFlight": row.in_flight,
    })
}
