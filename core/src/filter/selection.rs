//! Which events of its topics a reader wants, and the indexes that find the readers of an event.

use std::collections::BTreeSet;

use millrace_wal::{Event, Value};

use super::index_key::IndexKey;
use crate::tables::ChunkedMap;

use crate::names::{PatternIndex, PrefixMap, update_entry};
use crate::{Filter, Pattern, Stats, SubjectList};

/// Some subjects and a filter. The default selects every event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selection {
    /// A pattern for the subject. It never matches an event without a subject.
    pub subject: Option<Pattern>,
    /// A watch list, in place of that pattern.
    pub subjects: Option<SubjectList>,
    /// A condition on the attributes.
    pub filter: Option<Filter>,
}

impl Selection {
    pub(crate) fn is_everything(&self) -> bool {
        !self.names_subjects() && self.filter.is_none()
    }

    pub(crate) fn names_subjects(&self) -> bool {
        self.subject.is_some() || self.subjects.is_some()
    }

    /// The subjects that it selects, if it names each of them, and up to `max`.
    pub(crate) fn literal_subjects(&self, max: usize) -> Option<impl Iterator<Item = &str>> {
        let one = self.subject.as_ref().and_then(Pattern::literal);
        let list =
            self.subjects.as_ref().filter(|list| list.pattern_count() == 0 && list.len() <= max);
        (one.is_some() || list.is_some())
            .then(|| one.into_iter().chain(list.into_iter().flat_map(SubjectList::subjects)))
    }

    /// `subject` is empty for an event that has none.
    pub(crate) fn matches_subject(&self, subject: &str) -> bool {
        self.subject.as_ref().is_none_or(|pattern| !subject.is_empty() && pattern.matches(subject))
            && self
                .subjects
                .as_ref()
                .is_none_or(|list| !subject.is_empty() && list.matches(subject))
    }

    pub(crate) fn passes_filter(&self, event: &Event<'_>, stats: &Stats) -> bool {
        self.filter
            .as_ref()
            .is_none_or(|filter| filter.matches(|name| event.attribute(name), stats))
    }
}

/// Narrows selections down to those that an event may match: by subject, and then by filter.
pub(crate) struct SelectionIndex<T> {
    any_subject: FilterIndex<T>,
    by_subject: PatternIndex<FilterIndex<T>>,
}

impl<T> Default for SelectionIndex<T> {
    fn default() -> Self {
        Self { any_subject: FilterIndex::default(), by_subject: PatternIndex::default() }
    }
}

impl<T: Copy + Ord> SelectionIndex<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.any_subject.is_empty() && self.by_subject.is_empty()
    }

    /// Adds `item` under a selection, or removes it.
    pub(crate) fn set(&mut self, selection: &Selection, item: T, is_present: bool) {
        let change = |filters: &mut FilterIndex<T>| {
            filters.set(selection.filter.as_ref(), item, is_present);
            !filters.is_empty()
        };
        match &selection.subject {
            Some(pattern) => self.by_subject.update(pattern, change),
            None => drop(change(&mut self.any_subject)),
        }
    }

    /// Adds to `found` the items whose subject matches, and whose filter may match. An item may be added twice.
    pub(crate) fn find(&self, event: &Event<'_>, found: &mut Vec<T>) {
        self.any_subject.gather(event.attributes(), found);
        if let subject = event.subject()
            && !subject.is_empty()
        {
            self.by_subject
                .visit(subject, &mut |filters| filters.gather(event.attributes(), found));
        }
    }
}

/// Narrows filters down to those that an event may match, by their [`IndexKey`]s.
pub(crate) struct FilterIndex<T> {
    unindexed: BTreeSet<T>,
    by_attribute: ChunkedMap<Box<str>, ByValue<T>>,
}

struct ByValue<T> {
    exact: ChunkedMap<Box<str>, BTreeSet<T>>,
    prefixed: PrefixMap<BTreeSet<T>>,
}

impl<T> Default for FilterIndex<T> {
    fn default() -> Self {
        Self { unindexed: BTreeSet::new(), by_attribute: ChunkedMap::default() }
    }
}

impl<T> Default for ByValue<T> {
    fn default() -> Self {
        Self { exact: ChunkedMap::default(), prefixed: PrefixMap::default() }
    }
}

impl<T: Copy + Ord> FilterIndex<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.unindexed.is_empty() && self.by_attribute.is_empty()
    }

    /// Adds `item` under a filter, or removes it.
    pub(crate) fn set(&mut self, filter: Option<&Filter>, item: T, is_present: bool) {
        let change = |items: &mut BTreeSet<T>| {
            match is_present {
                true => items.insert(item),
                false => items.remove(&item),
            };
            !items.is_empty()
        };
        let Some(index_keys) = filter.and_then(Filter::index_keys) else {
            change(&mut self.unindexed);
            return;
        };
        for IndexKey { attribute, text, is_prefix } in index_keys {
            update_entry(&mut self.by_attribute, &attribute, |ByValue { exact, prefixed }| {
                match is_prefix {
                    true => prefixed.update(&text, change),
                    false => update_entry(exact, &text, change),
                }
                !(exact.is_empty() && prefixed.is_empty())
            });
        }
    }

    /// Adds to `found` the items whose filter may match. An item may be added twice.
    pub(crate) fn gather<'a>(
        &self,
        attributes: impl Iterator<Item = (&'a str, Value<'a>)>,
        found: &mut Vec<T>,
    ) {
        found.extend(&self.unindexed);
        if self.by_attribute.is_empty() {
            return;
        }
        for (name, value) in attributes {
            if let Some(ByValue { exact, prefixed }) = self.by_attribute.get(name) {
                let text = value.to_text();
                found.extend(exact.get(&*text).into_iter().chain(prefixed.of(&text)).flatten());
            }
        }
    }
}
