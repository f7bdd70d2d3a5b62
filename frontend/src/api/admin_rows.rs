//! Renders the pages of listings as JSON.

use millrace_core::{
    ApiError, ErrorCode, LogSet, Mode, Name, Rows, Scope, SubscriptionRow, TopicRow,
};
use serde_json::{Map, Value, json};

use crate::response::Response;

/// Which admin route a listing is for, and so what its rows look like.
#[derive(Clone, Copy)]
pub(crate) enum RowFormat {
    Topics,
    Topic,
    RateLimits,
    Subscriptions,
    Groups,
    Offsets,
    Clients,
}

pub(super) fn unknown_topic() -> ApiError {
    ApiError::new(ErrorCode::UnknownTopic, "there is no such topic")
}

pub(super) fn render(format: RowFormat, rows: &Rows) -> Response {
    let Rows { topics, subscriptions, set, next } = rows;
    let members =
        subscriptions.iter().filter_map(|row| Some((row.member.as_ref()?.0.as_str(), row)));
    let limit = |row: &TopicRow| {
        row.limit.map(
            |it| json!({"topic": row.topic.as_str(), "capacity": it.capacity, "rate": it.rate}),
        )
    };
    let body = match format {
        RowFormat::Topics => topics.iter().map(topic).collect(),
        RowFormat::Topic => match topics.first() {
            Some(row) => {
                let mut body = topic(row);
                body["policy"] = set.as_deref().map(policy).into();
                body
            }
            None => return Response::of_error(unknown_topic()),
        },
        RowFormat::RateLimits => topics.iter().filter_map(limit).collect(),
        RowFormat::Subscriptions => subscriptions.iter().map(subscription).collect(),
        RowFormat::Groups => subscriptions.iter().map(group).collect(),
        // EventMesh's key ends in a partition, where -1 means none.
        RowFormat::Offsets => members
            .map(|(client, row)| (format!("{client}#-1"), json!(row.floor.0)))
            .collect::<Map<_, _>>()
            .into(),
        RowFormat::Clients => members
            .map(|(client, row)| json!({"clientId": client, "pending": row.pending}))
            .collect(),
    };
    Response::ok(body).with_next_page(*next)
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

/// The keys have the names and forms of the policy file.
fn policy(LogSet { scope, config, .. }: &LogSet) -> Value {
    let scope = scope.as_ref();
    let names = [("match", scope.map(Scope::text)), ("tenant", scope.and_then(Scope::tenant))];
    let values = config.policy_values().map(|(key, value)| (key, json!(value)));
    names.map(|(key, name)| (key, json!(name))).into_iter().chain(values).collect()
}

fn mode(row: &SubscriptionRow) -> &'static str {
    match row.mode {
        Mode::Broadcast => "BROADCAST",
        Mode::Multicast => "MULTICAST",
        Mode::LoadBalance => "LOAD_BALANCE",
    }
}

fn group(row: &SubscriptionRow) -> Value {
    json!({
        "topic": row.topic.as_str(),
        "mode": mode(row),
        "group": (row.mode == Mode::LoadBalance).then_some(&row.group),
        "clientId": row.member.as_ref().map(|(client, _)| client.as_str()),
        "members": row.members,
        "filter": row.filter,
        "maxBacklogBytes": row.backlog_bytes_max,
        "user": row.user.as_ref().map(Name::as_str),
    })
}

fn subscription(row: &SubscriptionRow) -> Value {
    json!({
        "subscriptionId": row.member.as_ref().map(|(_, id)| id.to_string()),
        "clientId": row.member.as_ref().map(|(client, _)| client.as_str()),
        "topic": row.topic.as_str(),
        "mode": mode(row),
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
