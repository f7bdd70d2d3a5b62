//! An event outside any log, as one instance of a cluster sends it to another.
//!
//! It always travels in JSON form, which every version reads, so that a cluster can be upgraded one
//! instance at a time.

#![allow(unsafe_code)]

use std::sync::Arc;

use rkyv::rancor::Failure;
use rkyv::util::AlignedVec;

use crate::event_frames::{ArchivedJsonEvent, with_json_form};
use crate::{Event, EventFlags, record};

/// A copy of a [`StoredEvent`](crate::StoredEvent), cheap to clone.
#[derive(Clone, Debug)]
pub struct DetachedEvent(Arc<AlignedVec>);

impl DetachedEvent {
    /// Serialises an event.
    pub fn encode(event: &Event<'_>) -> Vec<u8> {
        with_json_form(event, |json| record::encode(json).to_vec())
    }

    /// Copies and validates what [`Self::encode`] returned.
    pub fn decode(archive: &[u8]) -> Option<Self> {
        let mut aligned = AlignedVec::with_capacity(archive.len());
        aligned.extend_from_slice(archive);
        rkyv::access::<ArchivedJsonEvent<'_>, Failure>(&aligned).ok()?;
        Some(Self(Arc::new(aligned)))
    }

    /// Borrows the event.
    pub fn view(&self) -> Event<'_> {
        // SAFETY: `decode` has validated these bytes where they lie, and nothing can change them.
        unsafe { rkyv::access_unchecked::<ArchivedJsonEvent<'_>>(&self.0) }
            .view(EventFlags::default())
    }
}
