//! What `fields` and `delta` make of one event, for a reader that holds a given state of its subject.

use std::borrow::Cow;

use millrace_protocol::patch::{self, Change, EMPTY, REPLACE};
use millrace_wal::{Merge, StoredEvent};

use super::is_bare_patch;
use super::sent::{HeldChange, SentState, SentStates, digest_of};
use crate::cache::{LIVE_STATE_BYTES_MAX, PATCH_BYTE_WORK};
use crate::event::{STALE, flag};
use crate::message::Interest;
use crate::{Data, Encoding, EventBuf, Parser, Stats, Value};

/// The work of copying an event's attributes.
const EVENT_WORK: usize = 400;

const VALID: &str = "the data of events has been validated";

pub(super) struct Outcome {
    /// `None` if the event is skipped.
    pub(super) event: Option<StoredEvent>,
    pub(super) held: HeldChange,
}

const SKIPPED: Outcome = Outcome { event: None, held: HeldChange::Keep };

pub(super) struct Rewriter<'a> {
    pub(super) interest: &'a Interest,
    pub(super) is_initial: bool,
    pub(super) stats: &'a Stats,
}

impl Rewriter<'_> {
    /// Whether the outcomes depend on what was sent before. Without `delta`, that is only to leave out a
    /// merged state in which none of the fields has changed.
    pub(super) fn remembers(&self) -> bool {
        let Interest { options, conflates, .. } = self.interest;
        options.delta || (options.fields.is_some() && *conflates)
    }

    pub(super) fn rewrite(
        &self,
        event: &StoredEvent,
        held: Option<&SentState>,
        sent: &SentStates,
        parser: &mut Parser,
    ) -> Outcome {
        let (view, options) = (event.view(), &self.interest.options);
        if options.fields.is_none() && !options.delta {
            return Outcome { event: Some(event.clone()), held: HeldChange::Keep };
        }
        self.stats.charge(EVENT_WORK + 2 * PATCH_BYTE_WORK * event.json_len());
        let (object, is_patch) = (self.selected(event, parser), is_bare_patch(event));
        let object = object.as_deref();
        match Change::of(|name| view.attribute(name)) {
            Change::Delete => Outcome {
                event: Some(self.with_data(event, object, parser)),
                held: HeldChange::Forget,
            },
            Change::Nothing if self.has_no_field(object) => SKIPPED,
            Change::Nothing => Outcome {
                event: Some(self.with_data(event, object, parser)),
                held: HeldChange::Keep,
            },
            _ if !self.remembers() || (is_patch && !options.delta) => {
                Outcome { event: self.as_published(event, parser), held: HeldChange::Keep }
            }
            _ if is_patch => self.of_patch(event, object, (held, sent), parser),
            // The patch says as much as comparing two large states would.
            Change::Replace
                if view.flags.merge == Merge::Patch
                    && held.is_some_and(|it| it.object.is_none())
                    && !self.keeps(event, object) =>
            {
                Outcome {
                    event: self.as_published(&event.original(), parser),
                    held: HeldChange::Keep,
                }
            }
            _ => self.of_state(event, object, (held, sent), parser),
        }
    }

    /// The members of an event's data that the feed wants, if that is an object.
    fn selected<'e>(&self, event: &'e StoredEvent, parser: &mut Parser) -> Option<Cow<'e, [u8]>> {
        let object = event.view().object(parser)?;
        let Some(fields) = &self.interest.options.fields else { return Some(object.into()) };
        let mut selected = Vec::new();
        patch::select(object, |name| fields.contains(name), &mut selected).expect(VALID);
        Some(selected.into())
    }

    fn has_no_field(&self, selected: Option<&[u8]>) -> bool {
        self.interest.options.fields.is_some() && selected.is_none_or(|object| object == EMPTY)
    }

    /// Whether a state is worth keeping. A large one that is made of patches is not, for a reader that gets
    /// each of those.
    fn keeps(&self, event: &StoredEvent, state: Option<&[u8]>) -> bool {
        self.interest.conflates
            || event.flags().merge == Merge::None
            || state.is_none_or(|it| it.len() <= LIVE_STATE_BYTES_MAX)
    }

    /// The event with only the fields. One that has none is skipped, unless it says that they are gone or stale.
    fn as_published(&self, event: &StoredEvent, parser: &mut Parser) -> Option<StoredEvent> {
        let (view, object) = (event.view(), self.selected(event, parser));
        let affects_all = || {
            !self.is_initial && [REPLACE, STALE].iter().any(|name| flag(&view, name) == Some(true))
        };
        let is_sent = !self.has_no_field(object.as_deref()) || (object.is_some() && affects_all());
        is_sent.then(|| self.with_data(event, object.as_deref(), parser))
    }

    fn of_patch(
        &self,
        event: &StoredEvent,
        patch: Option<&[u8]>,
        (held, sent): (Option<&SentState>, &SentStates),
        parser: &mut Parser,
    ) -> Outcome {
        let Some(patch) = patch else { return SKIPPED };
        let merge = event.flags().merge;
        let base = if merge == Merge::Start {
            Some(EMPTY)
        } else {
            held.and_then(|held| held.object.as_deref())
        };
        if let Some(base) = base {
            self.stats.charge(2 * PATCH_BYTE_WORK * base.len());
            let mut state = Vec::new();
            patch::merge(base, patch, &mut state).expect(VALID);
            return self.of_state(event, Some(&state), (held, sent), parser);
        }
        match held.is_some() || (sent.holds_all && merge == Merge::Patch && !self.is_initial) {
            true => Outcome {
                event: self.as_published(event, parser),
                held: HeldChange::Set(sent.new_state(None, false)),
            },
            // The subject's last patch will come with its state.
            false => SKIPPED,
        }
    }

    /// `state` is all that the reader is to hold after the event, or `None` if the data is no object.
    fn of_state(
        &self,
        event: &StoredEvent,
        state: Option<&[u8]>,
        (held, sent): (Option<&SentState>, &SentStates),
        parser: &mut Parser,
    ) -> Outcome {
        let (view, options) = (event.view(), &self.interest.options);
        let (is_stale, is_merged) =
            (flag(&view, STALE) == Some(true), view.flags.merge != Merge::None);
        let old = held.and_then(|held| held.object.as_deref());
        if self.has_no_field(state) {
            let holds_fields =
                held.map_or(sent.has_forgotten && !self.is_initial, |_| old != Some(EMPTY));
            let affects_all = is_merged || is_stale || flag(&view, REPLACE) == Some(true);
            if !(holds_fields && affects_all && state.is_some()) {
                return SKIPPED;
            }
        }
        let is_unchanged = || held.is_some_and(|held| held.digest == digest_of(state, is_stale));
        if options.fields.is_some() && (options.delta || is_merged) && is_unchanged() {
            return SKIPPED;
        }
        let held =
            HeldChange::Set(sent.new_state(state.filter(|_| self.keeps(event, state)), is_stale));
        if !options.delta {
            return Outcome { event: Some(self.with_data(event, state, parser)), held };
        }
        let mut delta = Vec::new();
        let event = match old.zip(state).and_then(|(old, new)| patch::diff(old, new, &mut delta)) {
            Some(()) => changed(event, Some(&delta), &[(REPLACE, None)], parser),
            None => changed(event, state, &[(REPLACE, Some(Value::Boolean(true)))], parser),
        };
        Outcome { event: Some(event), held }
    }

    fn with_data(
        &self,
        event: &StoredEvent,
        selected: Option<&[u8]>,
        parser: &mut Parser,
    ) -> StoredEvent {
        match selected.filter(|_| self.interest.options.fields.is_some()) {
            Some(_) => changed(event, selected, &[], parser),
            None => event.clone(),
        }
    }
}

/// The event with other attributes, and with `object` in place of its data if that is given.
pub(super) fn changed(
    event: &StoredEvent,
    object: Option<&[u8]>,
    changes: &[(&str, Option<Value<'_>>)],
    parser: &mut Parser,
) -> StoredEvent {
    let (view, mut buffer) = (event.view(), Vec::new());
    let data = match object {
        Some(bytes) => Data { encoding: Encoding::Json, bytes },
        None => view.data(parser, &mut buffer),
    };
    event.with_content(EventBuf::derived(view.content, changes, data))
}
