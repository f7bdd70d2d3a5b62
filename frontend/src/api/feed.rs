//! Parses the options of a feed, which are the same in a query and in a message.

use millrace_core::{
    ApiError, EventOptions, FeedCursor, FeedRequest, FieldNames, Fields, InitialState, Pattern,
    Selection, StateOptions,
};

use super::call::Call;
use super::known_fields::LAST_EVENT_ID;
use super::list_edit::ListEdit;

const DAY_MS: u32 = 24 * 60 * 60 * 1000;
const HEARTBEAT_MS_MIN: u32 = 100;

/// A browser that reconnects repeats its URL, so the id of its last event takes precedence over
/// `after`.
pub(super) fn of_request(call: &Call<'_>) -> Result<FeedRequest, ApiError> {
    let header = call.head.header("last-event-id").map(String::from_utf8_lossy);
    let mut last_event_id = header.filter(|text| !text.trim().is_empty());
    for name in LAST_EVENT_ID {
        last_event_id = last_event_id.or(call.query.filled(name)?);
    }
    with_subjects(feed(&call.query, last_event_id.as_deref())?, &call.query)
}

fn with_subjects(mut request: FeedRequest, fields: &Fields<'_>) -> Result<FeedRequest, ApiError> {
    request.selection.subjects =
        ListEdit::of_feed(fields)?.map(|edit| edit.into_list()).transpose()?;
    Ok(request)
}

pub(super) fn interval(fields: &Fields<'_>) -> Result<Option<u32>, ApiError> {
    fields.number("interval", 0..=DAY_MS)
}

pub(super) fn heartbeat(fields: &Fields<'_>) -> Result<Option<u32>, ApiError> {
    fields.number("heartbeat", HEARTBEAT_MS_MIN..=DAY_MS)
}

/// Reads every option but `subjects`.
pub(super) fn feed(
    fields: &Fields<'_>,
    last_event_id: Option<&str>,
) -> Result<FeedRequest, ApiError> {
    let after = fields.text("after")?;
    let after =
        [("Last-Event-ID", last_event_id), ("after", after.as_deref())].into_iter().find_map(
            |(name, text)| Some(cursor(name, text.map(str::trim).filter(|text| !text.is_empty())?)),
        );
    let snapshot = fields.flag("snapshot")?;
    let mut request = FeedRequest {
        initial: InitialState {
            snapshot: snapshot.unwrap_or(false),
            history: fields.number("history", 0..=i32::MAX as u32)?.unwrap_or(0),
        },
        after: after.transpose()?,
        conflate: fields.flag("conflate")?.unwrap_or(false),
        interval_ms: interval(fields)?.unwrap_or(0),
        heartbeat_ms: heartbeat(fields)?.unwrap_or(0),
        ..selection(fields)?
    };
    request.options.delta = fields.flag("delta")?.unwrap_or(false);
    request.options.marks_batches = fields.flag("batches")?.unwrap_or(false);
    // A reader with a cursor may hold a snapshot from an earlier connection.
    let may_hold_state = request.after.is_some()
        || request.initial.history > 0
        || request.conflates()
        || request.options.delta;
    request.state.resyncs_on_expiry = snapshot.unwrap_or(may_hold_state);
    Ok(request)
}

pub(super) fn snapshot(fields: &Fields<'_>) -> Result<FeedRequest, ApiError> {
    with_subjects(
        FeedRequest { initial: InitialState::SNAPSHOT, initial_only: true, ..selection(fields)? },
        fields,
    )
}

fn selection(fields: &Fields<'_>) -> Result<FeedRequest, ApiError> {
    let subject =
        fields.text("subject")?.map(|text| Pattern::parse("subject", &text)).transpose()?;
    let selection = Selection { subject, subjects: None, filter: fields.filter()? };
    let mut names = Vec::new();
    let has_fields = fields.list("fields", |name| names.push(name.to_owned()))?;
    let options = EventOptions {
        fields: has_fields.then(|| FieldNames::new(names.iter())).transpose()?,
        ..EventOptions::default()
    };
    let is_partial = fields.flag("partial")?.unwrap_or(false);
    let state = StateOptions { is_partial, resyncs_on_expiry: false };
    Ok(FeedRequest { selection, state, options, ..FeedRequest::new(fields.topics()?) })
}

fn cursor(name: &str, text: &str) -> Result<FeedCursor, ApiError> {
    text.parse().map_err(|problem| ApiError::parameter(format!("{name} {problem}")))
}
