//! An event outside any log, as one instance of a cluster sends it to another.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;

use rkyv::rancor::Failure;
use rkyv::util::AlignedVec;

use crate::ArchivedEvent;

/// A copy of a [`StoredEvent`](crate::StoredEvent), cheap to clone.
#[derive(Clone, Debug)]
pub struct DetachedEvent(Arc<AlignedVec>);

impl DetachedEvent {
    /// Copies and validates the bytes that [`StoredEvent::archive`](crate::StoredEvent::archive)
    /// returned.
    pub fn new(archive: &[u8]) -> Option<Self> {
        let mut aligned = AlignedVec::with_capacity(archive.len());
        aligned.extend_from_slice(archive);
        rkyv::access::<ArchivedEvent<'_>, Failure>(&aligned).ok()?;
        Some(Self(Arc::new(aligned)))
    }
}

impl Deref for DetachedEvent {
    type Target = ArchivedEvent<'static>;

    fn deref(&self) -> &Self::Target {
        // SAFETY: `new` has validated these bytes where they lie, and nothing can change them.
        unsafe { rkyv::access_unchecked(&self.0) }
    }
}
