//! The options with which a feed's events differ from the stored ones, and the changes to an open feed.

use std::sync::Arc;

use crate::{ApiError, SubjectList};

const FIELDS_MAX: usize = 1024;

/// How a feed's events are rewritten. The default leaves them as they are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct EventOptions {
    /// The only members of `data` to send.
    pub fields: Option<FieldNames>,
    /// After a subject's first event, only what has changed is sent.
    pub delta: bool,
    /// Every event of a batch but its last gets the extension `emmore`.
    pub marks_batches: bool,
}

impl EventOptions {
    /// Whether any option is set.
    pub fn rewrites(&self) -> bool {
        self.fields.is_some() || self.delta || self.marks_batches
    }
}

/// The names of some members. The order in which they were given does not count.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FieldNames(Arc<[Box<[u8]>]>);

impl FieldNames {
    /// Refuses an empty list, an empty name, and too many.
    pub fn new(names: impl Iterator<Item = impl AsRef<str>>) -> Result<Self, ApiError> {
        let mut names: Vec<Box<[u8]>> =
            names.take(FIELDS_MAX + 1).map(|name| name.as_ref().as_bytes().into()).collect();
        if !(1..=FIELDS_MAX).contains(&names.len()) || names.iter().any(|name| name.is_empty()) {
            return Err(ApiError::parameter(format!(
                "fields must have 1 to {FIELDS_MAX} names, and none that is empty"
            )));
        }
        names.sort_unstable();
        names.dedup();
        Ok(Self(names.into()))
    }

    pub(crate) fn contains(&self, name: &[u8]) -> bool {
        self.0.binary_search_by(|own| (**own).cmp(name)).is_ok()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.0.iter().map(|name| 32 + name.len()).sum()
    }
}

/// A change to an open feed.
#[derive(Debug, Default)]
pub struct FeedUpdate {
    /// The change to its watch list, which it must have.
    pub subjects: Option<ListChange>,
    /// Its new interval. A feed that has ever had one stays conflated.
    pub interval_ms: Option<u32>,
}

/// A watch list after an edit, and the entries by which it differs from before.
#[derive(Debug, Default)]
#[expect(missing_docs, reason = "the names say it")]
pub struct ListChange {
    pub list: SubjectList,
    pub added: SubjectList,
    pub removed: SubjectList,
}
