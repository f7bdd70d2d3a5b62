//! The handlers of the routes for lite topics.

use millrace_core::lite::{Entry, Lite, LitePoll, ReadMode};
use millrace_core::{ApiError, Request};

use super::call::Call;
use super::{Action, AnswerKind};

fn lite_in(call: &Call<'_>) -> Result<Lite, ApiError> {
    Lite::new(call.query.topic()?, &call.query.required("lite")?)
}

/// `queueCount` changes nothing: a lite topic is always in order.
pub(super) fn create(call: Call<'_>) -> Result<Action, ApiError> {
    Ok(Action::Request(Request::OpenLite(lite_in(&call)?), AnswerKind::LiteCreated))
}

fn store(lite: Lite, entry: Entry) -> Result<Action, ApiError> {
    Ok(Action::Request(Request::PublishLite(Box::new((lite, entry))), AnswerKind::LitePublish))
}

pub(super) fn publish(mut call: Call<'_>) -> Result<Action, ApiError> {
    let (lite, event) = (lite_in(&call)?, call.event()?);
    let entry = Entry::of_event(call.parser, lite.name(), event, call.config.event_bytes_max())?;
    store(lite, entry)
}

pub(super) fn publish_frame(call: Call<'_>) -> Result<Action, ApiError> {
    let (lite, bytes_max) = (lite_in(&call)?, call.config.event_bytes_max());
    let entry = Entry::of_frame(call.parser, lite.name(), call.body, bytes_max)?;
    store(lite, entry)
}

pub(super) fn poll(call: Call<'_>, as_frames: bool) -> Result<Action, ApiError> {
    let (lite, (max, timeout_ms)) = (lite_in(&call)?, call.poll_limits()?);
    let poll = LitePoll { lite, reading: ReadMode::Take, max, timeout_ms };
    Ok(call.unless_head(Action::PollLite(Box::new(poll), AnswerKind::Entries { as_frames })))
}
