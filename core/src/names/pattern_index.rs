//! Finds the patterns that match a name. Patterns that do not match add nothing to the cost.

use std::collections::BTreeMap;

use super::pattern::{Level, Pattern};
use crate::tables::ChunkedMap;

/// A map from patterns to values.
pub(crate) struct PatternIndex<T> {
    /// Patterns without a wildcard, which are the most common, need one lookup and no nodes.
    literals: ChunkedMap<Box<str>, T>,
    root: Node<T>,
}

struct Node<T> {
    /// The value of the pattern that ends here.
    here: Option<T>,
    /// The value of the pattern that continues with `>`.
    rest: Option<T>,
    exact: ChunkedMap<Box<str>, Self>,
    prefixed: PrefixMap<Self>,
}

impl<T> Default for PatternIndex<T> {
    fn default() -> Self {
        Self { literals: ChunkedMap::default(), root: Node::default() }
    }
}

impl<T> Default for Node<T> {
    fn default() -> Self {
        Self {
            here: None,
            rest: None,
            exact: ChunkedMap::default(),
            prefixed: PrefixMap::default(),
        }
    }
}

impl<T: Default> PatternIndex<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.literals.is_empty() && self.root.is_empty()
    }

    /// Applies `change` to a pattern's value, and removes the entry if `change` returns false.
    pub(crate) fn update(&mut self, pattern: &Pattern, change: impl FnOnce(&mut T) -> bool) {
        match pattern.literal() {
            Some(name) => update_entry(&mut self.literals, name, change),
            None => drop(self.root.update(&pattern.levels, change)),
        }
    }

    /// Visits the value of each pattern that matches `name`, once.
    pub(crate) fn visit<'a>(&'a self, name: &str, visit: &mut impl FnMut(&'a T)) {
        self.literals.get(name).into_iter().for_each(&mut *visit);
        if !self.root.is_empty() {
            self.root.visit(Some(name), visit);
        }
    }
}

impl<T: Default> Node<T> {
    fn is_empty(&self) -> bool {
        self.here.is_none()
            && self.rest.is_none()
            && self.exact.is_empty()
            && self.prefixed.is_empty()
    }

    /// Returns false if the node has become empty.
    fn update(&mut self, levels: &[Level], change: impl FnOnce(&mut T) -> bool) -> bool {
        match levels {
            [Level::Exact(text), rest @ ..] => {
                update_entry(&mut self.exact, text, |node| node.update(rest, change));
            }
            [Level::Prefix(text), rest @ ..] => {
                self.prefixed.update(text, |node| node.update(rest, change));
            }
            [] | [Level::Rest, ..] => {
                let value = if levels.is_empty() { &mut self.here } else { &mut self.rest };
                if !change(value.get_or_insert_default()) {
                    *value = None;
                }
            }
        }
        !self.is_empty()
    }

    /// `name` is the levels that are left, if any.
    fn visit<'a>(&'a self, name: Option<&str>, visit: &mut impl FnMut(&'a T)) {
        let Some(name) = name else { return self.here.iter().for_each(visit) };
        self.rest.iter().for_each(&mut *visit);
        let (level, rest) =
            name.split_once('/').map_or((name, None), |(level, rest)| (level, Some(rest)));
        for node in self.exact.get(level).into_iter().chain(self.prefixed.of(level)) {
            node.visit(rest, visit);
        }
    }
}

/// A map from prefixes to values. A lookup tries each prefix length that is in use.
pub(crate) struct PrefixMap<T> {
    values: ChunkedMap<Box<str>, T>,
    /// How many prefixes have each length.
    lengths: BTreeMap<usize, usize>,
}

impl<T> Default for PrefixMap<T> {
    fn default() -> Self {
        Self { values: ChunkedMap::default(), lengths: BTreeMap::new() }
    }
}

impl<T: Default> PrefixMap<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Applies `change` to a prefix's value, and removes the entry if `change` returns false.
    pub(crate) fn update(&mut self, prefix: &str, change: impl FnOnce(&mut T) -> bool) {
        let before = usize::from(self.values.get(prefix).is_some());
        update_entry(&mut self.values, prefix, change);
        let count = self.lengths.entry(prefix.len()).or_default();
        *count = *count + usize::from(self.values.get(prefix).is_some()) - before;
        if *count == 0 {
            self.lengths.remove(&prefix.len());
        }
    }

    /// The values of the prefixes that `text` starts with.
    pub(crate) fn of<'a>(&'a self, text: &str) -> impl Iterator<Item = &'a T> {
        self.lengths.range(..=text.len()).filter_map(|(len, _)| self.values.get(text.get(..*len)?))
    }
}

/// Applies `change` to a key's value, and removes the entry if `change` returns false.
pub(crate) fn update_entry<T: Default>(
    map: &mut ChunkedMap<Box<str>, T>,
    key: &str,
    change: impl FnOnce(&mut T) -> bool,
) {
    if !change(map.entry(key.into()).or_default()) {
        map.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn name(rng: &mut fastrand::Rng, levels: &[&str]) -> String {
        let levels = (0..rng.usize(1..4)).map(|_| *rng.choice(levels).unwrap());
        levels.collect::<Vec<_>>().join("/")
    }

    #[test]
    fn the_index_agrees_with_a_scan_of_all_patterns() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut index, mut plain) = (PatternIndex::<String>::default(), BTreeSet::new());
            for _ in 0..200 {
                let text = name(&mut rng, &["", "a", "ab", "é", "*", "a*", "ab*", "é*", ">"]);
                let Ok(pattern) = Pattern::parse("p", &text) else { continue };
                let is_added = !plain.remove(&text) && plain.insert(text.clone());
                index.update(&pattern, |value| {
                    *value = text;
                    is_added
                });

                let name = name(&mut rng, &["", "a", "ab", "abc", "é", "éa", "b"]);
                let mut found = Vec::new();
                index.visit(&name, &mut |text| found.push(text));
                found.sort();
                let selects = |text: &&String| Pattern::parse("p", text).unwrap().matches(&name);
                assert_eq!(
                    found,
                    Vec::from_iter(plain.iter().filter(selects)),
                    "seed {seed}, {name}"
                );
            }
            plain
                .iter()
                .for_each(|text| index.update(&Pattern::parse("p", text).unwrap(), |_| false));
            assert!(index.is_empty(), "seed {seed}");
        }
    }
}
