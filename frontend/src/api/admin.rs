//! The handlers of the admin routes that go to the core. `docs/operations.md` describes each.

use millrace_core::cluster::{GroupKey, GroupName};
use millrace_core::{ApiError, Fields, ListKind, Listing, Offset, RateLimit, Request, missing};

use super::admin_rows::RowFormat;
use super::requests::parse_start;
use super::{Action, AnswerKind};

const DEAD_LETTERS_MAX: usize = 100_000;
const ROWS_MAX: usize = 1000;
const ROWS_DEFAULT: usize = 100;

/// EventMesh's clients do not page, so a listing of one topic has room for all its subscriptions.
const ROWS_OF_ONE_TOPIC: usize = 20_000;

type ActionResult = Result<Action, ApiError>;

fn page_size(fields: &Fields<'_>) -> Result<Option<usize>, ApiError> {
    fields.number("max", 1..=ROWS_MAX)
}

fn page_token<T: std::str::FromStr + Default>(fields: &Fields<'_>) -> Result<T, ApiError> {
    let parsed = fields.text("after")?.map(|text| text.parse()).transpose();
    Ok(parsed
        .map_err(|_| ApiError::parameter("after must be as Next-After gave it"))?
        .unwrap_or_default())
}

pub(super) fn list(fields: &Fields<'_>, format: RowFormat) -> ActionResult {
    let (of, needs_topic) = match format {
        RowFormat::Topics => (ListKind::Topics, false),
        RowFormat::Topic => (ListKind::Topics, true),
        RowFormat::RateLimits => (ListKind::RateLimits, false),
        RowFormat::Subscriptions => (ListKind::Subscriptions, false),
        RowFormat::Groups => (ListKind::Groups, false),
        RowFormat::Offsets | RowFormat::Clients => (ListKind::Subscriptions, true),
    };
    let topics = if needs_topic {
        Some(fields.topic()?.into())
    } else {
        fields.has("topic").then(|| fields.topics()).transpose()?
    };
    let is_of_one = topics.as_ref().is_some_and(|topics| topics.single().is_some());
    let max =
        page_size(fields)?.unwrap_or(if is_of_one { ROWS_OF_ONE_TOPIC } else { ROWS_DEFAULT });
    let listing = Listing { of, topics, from: page_token(fields)?, max };
    Ok(Action::Request(Request::List(Box::new(listing)), AnswerKind::Rows(format)))
}

pub(super) fn list_connections(fields: &Fields<'_>) -> ActionResult {
    let from: u64 = page_token(fields)?;
    Ok(Action::ListConnections { from, max: page_size(fields)?.unwrap_or(ROWS_DEFAULT) })
}

pub(super) fn delete_topic(fields: &Fields<'_>) -> ActionResult {
    Ok(Action::Request(Request::DeleteTopic(fields.topic()?), AnswerKind::DeleteTopic))
}

pub(super) fn remove_group(fields: &Fields<'_>) -> ActionResult {
    // A queue group's name may be empty.
    let name = match (fields.text("group")?, fields.has("clientId")) {
        (Some(group), false) => GroupName::Queue(group.into_owned()),
        (None, true) => GroupName::Client(fields.name("clientId")?),
        _ => {
            let message =
                "give either group, for a queue group, or clientId, for any other subscription";
            return Err(ApiError::parameter(message));
        }
    };
    let key = GroupKey { topics: fields.topics()?, name };
    Ok(Action::Request(Request::RemoveGroup(key), AnswerKind::RemoveGroup))
}

pub(super) fn seek(fields: &Fields<'_>) -> ActionResult {
    let (client, topics) = (fields.name("clientId")?, fields.topics()?);
    let start = parse_start(fields, &topics)?.ok_or_else(|| missing("start"))?;
    Ok(Action::Request(Request::Seek { client, topics, start }, AnswerKind::Seek))
}

pub(super) fn reject_client(fields: &Fields<'_>) -> ActionResult {
    let client = fields.name("clientId")?;
    Ok(Action::Request(
        Request::Unsubscribe { client: client.clone(), topics: None },
        AnswerKind::Reject { client },
    ))
}

/// As in EventMesh, a number that is left out is zero.
pub(super) fn set_limit(fields: &Fields<'_>) -> ActionResult {
    let rate = fields.text("rate")?.map(|text| text.trim().parse::<f64>()).transpose().ok();
    let rate = rate.map(Option::unwrap_or_default).filter(|rate| (0.0..=1e15).contains(rate));
    let limit = RateLimit {
        capacity: fields.number("capacity", 0..=1 << 50)?.unwrap_or(0),
        rate: rate.ok_or_else(|| {
            ApiError::parameter("rate must be a number of events a second, from 0")
        })?,
    };
    Ok(Action::Request(
        Request::Limit { topic: fields.topic()?, limit: Some(limit) },
        AnswerKind::Done,
    ))
}

pub(super) fn remove_limit(fields: &Fields<'_>) -> ActionResult {
    Ok(Action::Request(
        Request::Limit { topic: fields.topic()?, limit: None },
        AnswerKind::Unsubscribe,
    ))
}

pub(super) fn share_rules(body: &[u8]) -> ActionResult {
    let rules = String::from_utf8(body.into())
        .map_err(|_| ApiError::parameter("the rules must be TOML in UTF-8"))?;
    Ok(Action::Request(Request::ShareRules(rules), AnswerKind::Done))
}

pub(super) fn browse_dead_letters(fields: &Fields<'_>) -> ActionResult {
    let after = Offset(fields.number("after", 0..=u64::MAX)?.unwrap_or(0));
    let max = fields.number("max", 0..=DEAD_LETTERS_MAX)?.unwrap_or(ROWS_DEFAULT);
    let kind = AnswerKind::DeadLetters { full: fields.flag("full")?.unwrap_or(false) };
    Ok(Action::Request(Request::BrowseDeadLetters { topic: fields.topic()?, after, max }, kind))
}

pub(super) fn replay_dead_letters(fields: &Fields<'_>) -> ActionResult {
    let (topic, max) =
        (fields.topic()?, fields.number("max", 0..=DEAD_LETTERS_MAX)?.unwrap_or(ROWS_DEFAULT));
    Ok(Action::Request(
        Request::ReplayDeadLetters { topic: topic.clone(), max },
        AnswerKind::Replay { topic },
    ))
}
