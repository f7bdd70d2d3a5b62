//! What a feed or subscription follows: one topic, or all that a pattern selects.

use std::sync::Arc;

use super::name::{DEAD_LETTER_SUFFIX, split_tenant};
use super::pattern_index::{PatternIndex, update_entry};
use crate::tables::ChunkedMap;
use crate::{ApiError, Name, Pattern};

/// One topic, or a pattern over topics. No topic contains `*` or `>`, so either of those makes a
/// pattern.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Topics {
    /// The topic, or the pattern as it was written.
    name: Name,
    pattern: Option<Arc<Pattern>>,
}

/// Splits off a `_DLQ` suffix. A pattern with that suffix matches the dead-letter topics of the
/// topics that the rest of it matches, and no other pattern matches a dead-letter topic. Patterns
/// and topics are therefore compared without the suffix.
fn split(name: &str) -> (&str, bool) {
    name.strip_suffix(DEAD_LETTER_SUFFIX).map_or((name, false), |source| (source, true))
}

impl Topics {
    /// Parses the `topic` of a feed or subscription.
    pub fn parse(text: &str) -> Result<Self, ApiError> {
        if !text.contains(Name::WILDCARDS) {
            return Name::topic(text).map(Self::from);
        }
        let name = Name::followed(text)?;
        Ok(Self { name, pattern: Some(Arc::new(Pattern::parse("topic", split(text).0)?)) })
    }

    /// Parses the key under which a group's topics are stored.
    pub(crate) fn from_key(key: &str) -> Self {
        let name = Name::from_key(key);
        let pattern =
            name.is_pattern().then(|| Pattern::parse("topic", split(name.as_str()).0).ok());
        Self { pattern: pattern.flatten().map(Arc::new), name }
    }

    /// The topic, or `None` for a pattern.
    pub fn single(&self) -> Option<&Name> {
        self.pattern.is_none().then_some(&self.name)
    }

    /// Whether `topic` is one of these topics.
    pub fn covers(&self, topic: &Name) -> bool {
        self.matches(topic.key())
    }

    /// The prefix that the keys of all matching topics share.
    pub(crate) fn literal_prefix(&self) -> &str {
        self.name.key().split(['*', '>', '\\']).next().unwrap_or_default()
    }

    /// The pattern for every topic of the same tenant, except dead-letter topics.
    #[must_use]
    pub fn widened(&self) -> Self {
        let all = Name::from_key(">");
        Self::from_key(self.name.tenant().map_or_else(|| all.clone(), |it| all.within(it)).key())
    }

    /// Maps a name in a backend's list of topics, which starts with the tenant if there is one, to
    /// one of these topics.
    pub fn find_listed(&self, listed: &Name) -> Option<Name> {
        let topic = match self.name.tenant() {
            Some(tenant) => {
                let name = listed.as_str().strip_prefix(tenant)?.strip_prefix(['.', '%'])?;
                Name::topic(name).ok()?.within(tenant)
            }
            None => listed.clone(),
        };
        self.covers(&topic).then_some(topic)
    }

    /// The topic, or the pattern as it was written.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Only the name's tenant may be changed.
    pub(crate) fn name_mut(&mut self) -> &mut Name {
        &mut self.name
    }

    fn as_pattern(&self) -> Arc<Pattern> {
        self.pattern
            .clone()
            .unwrap_or_else(|| Arc::new(Pattern::of_name(split(self.name.as_str()).0)))
    }

    /// Whether some topic matches both.
    pub fn intersects(&self, other: &Self) -> bool {
        self.name.tenant() == other.name.tenant() && self.overlaps(other)
    }

    /// Whether some topic matches both, ignoring tenants.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.name.is_dead_letters() == other.name.is_dead_letters()
            && self.as_pattern().overlaps(&other.as_pattern())
    }

    /// Whether these include every topic of `other`, ignoring tenants.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.name.is_dead_letters() == other.name.is_dead_letters()
            && self.as_pattern().includes(&other.as_pattern())
    }

    pub(crate) fn matches(&self, topic: &str) -> bool {
        let Some(pattern) = &self.pattern else { return **self.name.key() == *topic };
        let (tenant, topic) = split_tenant(topic);
        let (source, is_dead_letters) = split(topic);
        tenant == self.name.tenant()
            && is_dead_letters == self.name.is_dead_letters()
            && pattern.matches(source)
    }
}

impl From<Name> for Topics {
    fn from(name: Name) -> Self {
        Self { name, pattern: None }
    }
}

/// Maps topics and patterns to items, and finds the items whose topic or pattern matches a topic.
///
/// `Items` is the collection for one topic or pattern: a `Vec` where items are few, and a set where
/// they may be many and change often.
#[derive(Default)]
pub(crate) struct TopicsMap<Items> {
    default_tenant: Indexes<Items>,
    tenants: ChunkedMap<Box<str>, Indexes<Items>>,
}

/// One index for ordinary topics, and one for dead-letter topics.
type Indexes<Items> = [PatternIndex<Items>; 2];

impl<Items: Default> TopicsMap<Items>
where
    for<'a> &'a Items: IntoIterator,
{
    pub(crate) fn is_empty(&self) -> bool {
        self.tenants.is_empty() && self.default_tenant.iter().all(PatternIndex::is_empty)
    }

    pub(crate) fn update(&mut self, topics: &Topics, change: impl FnOnce(&mut Items)) {
        let update = |indexes: &mut Indexes<Items>| {
            indexes[usize::from(topics.name.is_dead_letters())].update(
                &topics.as_pattern(),
                |items| {
                    change(items);
                    (&*items).into_iter().next().is_some()
                },
            );
            !indexes.iter().all(PatternIndex::is_empty)
        };
        match topics.name.tenant() {
            Some(tenant) => update_entry(&mut self.tenants, tenant, update),
            None => drop(update(&mut self.default_tenant)),
        }
    }

    /// Visits the items that match the topic with this key.
    pub(crate) fn visit<'a>(
        &'a self,
        key: &str,
        mut visit: impl FnMut(<&'a Items as IntoIterator>::Item),
    ) {
        let (tenant, topic) = split_tenant(key);
        let (source, is_dead_letters) = split(topic);
        if let Some(indexes) = tenant.map_or(Some(&self.default_tenant), |it| self.tenants.get(it))
        {
            indexes[usize::from(is_dead_letters)]
                .visit(source, &mut |items| items.into_iter().for_each(&mut visit));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_stays_in_its_tenant_and_selects_dead_letters_only_by_name() {
        for (followed, topic, expected) in [
            (">", "orders", true),
            (">", "orders_DLQ", false),
            ("orders*", "orders_DLQ", false),
            ("*_DLQ", "orders_DLQ", true),
            ("*_DLQ", "orders", false),
            ("eu/>_DLQ", "eu/fr/orders_DLQ", true),
            ("*/orders_DLQ", "eu/orders_DLQ", true),
            ("orders_DLQ", "orders_DLQ", true),
            (r"a\b", r"a\b", true),
            (">", "acme\u{1f}fx", false),
            ("acme\u{1f}>", "acme\u{1f}fx", true),
            ("acme\u{1f}fx", "acme\u{1f}fx", true),
            ("acme\u{1f}>", "fx", false),
            ("acme\u{1f}>", "other\u{1f}fx", false),
        ] {
            let (topics, mut index) = (Topics::from_key(followed), TopicsMap::<Vec<_>>::default());
            index.update(&topics, |items| items.push(()));
            let mut found = false;
            index.visit(topic, |()| found = true);
            assert_eq!(
                (topics.matches(topic), found),
                (expected, expected),
                "{followed} on {topic}"
            );
        }
    }
}
