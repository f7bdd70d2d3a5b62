//! What a feed or subscription follows: one topic, or all that a pattern selects.

use std::sync::Arc;

use crate::name::DEAD_LETTER_SUFFIX;
use crate::pattern::PatternIndex;
use crate::{LogId, Name, Pattern, Placement, Refusal};

/// One topic, or a pattern. No topic holds `*` or `>`, so either of those makes it a pattern.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Topics {
    /// The topic, or the pattern as it was written.
    name: Name,
    pattern: Option<Arc<Pattern>>,
}

/// A pattern that ends in `_DLQ` selects the dead letters of the topics that the rest of it selects,
/// and no other pattern selects any. So both are compared without that ending.
fn split(name: &str) -> (&str, bool) {
    name.strip_suffix(DEAD_LETTER_SUFFIX).map_or((name, false), |source| (source, true))
}

impl Topics {
    /// Checks the `topic` of a feed or subscription.
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        if !text.contains(Name::WILDCARDS) {
            return Name::topic(text).map(Self::from);
        }
        let name = Name::followed(text)?;
        Ok(Self { name, pattern: Some(Arc::new(Pattern::parse("topic", split(text).0)?)) })
    }

    /// The topic, unless it is a pattern.
    pub fn single(&self) -> Option<&Name> {
        self.pattern.is_none().then_some(&self.name)
    }

    /// Whether a topic is among them.
    pub fn covers(&self, topic: &Name) -> bool {
        self.matches(topic.key())
    }

    pub(crate) fn name(&self) -> &Name {
        &self.name
    }

    pub(crate) fn matches(&self, topic: &str) -> bool {
        let Some(pattern) = &self.pattern else { return **self.name.key() == *topic };
        let (source, are_letters) = split(topic);
        are_letters == self.name.is_dead_letters() && pattern.matches(source)
    }

    /// The logs that its topics may be in.
    pub(crate) fn logs(&self, placement: &Placement) -> Vec<LogId> {
        match self.single() {
            Some(topic) => vec![placement.log_of(topic)],
            None => placement.logs().collect(),
        }
    }
}

impl From<Name> for Topics {
    fn from(name: Name) -> Self {
        Self { name, pattern: None }
    }
}

/// Finds who follows a topic.
pub(crate) struct Followers<T> {
    /// Of other topics, and of dead letters.
    indexes: [PatternIndex<Vec<T>>; 2],
}

impl<T> Default for Followers<T> {
    fn default() -> Self {
        Self { indexes: Default::default() }
    }
}

impl<T: PartialEq> Followers<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.indexes.iter().all(PatternIndex::is_empty)
    }

    pub(crate) fn add(&mut self, topics: &Topics, follower: T) {
        self.update(topics, |all| {
            if !all.contains(&follower) {
                all.push(follower);
            }
        });
    }

    pub(crate) fn remove(&mut self, topics: &Topics, follower: &T) {
        self.update(topics, |all| all.retain(|other| other != follower));
    }

    fn update(&mut self, topics: &Topics, change: impl FnOnce(&mut Vec<T>)) {
        let (source, are_letters) = split(topics.name.key());
        let pattern = topics.pattern.clone().unwrap_or_else(|| Arc::new(Pattern::of_name(source)));
        self.indexes[usize::from(are_letters)].update(&pattern, |all| {
            change(all);
            !all.is_empty()
        });
    }

    pub(crate) fn visit<'a>(&'a self, topic: &Name, mut visit: impl FnMut(&'a T)) {
        let (source, are_letters) = split(topic.key());
        self.indexes[usize::from(are_letters)]
            .visit(source, &mut |all| all.iter().for_each(&mut visit));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_letters_are_selected_only_by_name() {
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
        ] {
            let (topics, mut followers) = (Topics::parse(followed).unwrap(), Followers::default());
            followers.add(&topics, ());
            let mut found = false;
            followers.visit(&Name::topic(topic).unwrap(), |()| found = true);
            assert_eq!(
                (topics.matches(topic), found),
                (expected, expected),
                "{followed} on {topic}"
            );
        }
    }
}
