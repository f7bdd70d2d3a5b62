//! Patterns over names whose levels are separated by `/`.

use std::borrow::Cow;
use std::fmt;

use crate::ApiError;

const TEXT_BYTES_MAX: usize = 4096;
const LEVELS_MAX: usize = 256;

/// A pattern over names. `*` matches one level, `EUR*` a prefix within one level, and a final `>`
/// one or more levels. `\` makes the next character literal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// The levels of a pattern that has a wildcard. Otherwise this is empty.
    pub(super) levels: Vec<Level>,
    /// The text of a pattern that has no wildcard. Otherwise this is empty.
    literal: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Level {
    Exact(String),
    Prefix(String),
    Rest,
}

impl Pattern {
    /// Parses a pattern. Error messages refer to it as `field`.
    pub fn parse(field: &str, text: &str) -> Result<Self, ApiError> {
        let refuse = |problem: &str| Err(ApiError::parameter(format!("{field} {problem}")));
        if text.is_empty() || text.len() > TEXT_BYTES_MAX {
            return refuse(&format!("must be 1 to {TEXT_BYTES_MAX} bytes long"));
        }
        if text.matches('/').count() >= LEVELS_MAX {
            return refuse(&format!("may have {LEVELS_MAX} levels"));
        }
        if !text.contains(['*', '>', '\\']) {
            return Ok(Self::of_name(text));
        }
        let (mut levels, mut literal) = (Vec::new(), String::new());
        let mut wildcard = None;
        let mut chars = text.chars();
        loop {
            let next = chars.next();
            match (next, wildcard) {
                (None | Some('/'), None) => levels.push(Level::Exact(std::mem::take(&mut literal))),
                (None | Some('/'), Some('*')) => {
                    levels.push(Level::Prefix(std::mem::take(&mut literal)))
                }
                (_, Some('*')) => {
                    return refuse(
                        "may have * only at the end of a level; write \\* for the character",
                    );
                }
                (None, Some(_)) if literal.is_empty() => levels.push(Level::Rest),
                (_, Some(_)) => {
                    return refuse(
                        "may have > only as its whole last level; write \\> for the character",
                    );
                }
                (Some('\\'), None) => match chars.next() {
                    Some(escaped) => literal.push(escaped),
                    None => return refuse("ends in a \\ that escapes nothing"),
                },
                (Some('*' | '>'), None) => {}
                (Some(other), None) => literal.push(other),
            }
            match next {
                None => return Ok(Self::of_levels(levels)),
                Some(_) => wildcard = next.filter(|char| matches!(char, '*' | '>')),
            }
        }
    }

    fn of_levels(levels: Vec<Level>) -> Self {
        let exact = levels.iter().map(|level| match level {
            Level::Exact(text) => Some(text.as_str()),
            Level::Prefix(_) | Level::Rest => None,
        });
        match exact.collect::<Option<Vec<_>>>() {
            Some(parts) => Self::of_name(&parts.join("/")),
            None => Self { levels, literal: String::new() },
        }
    }

    /// The pattern that matches only this name.
    pub(crate) fn of_name(name: &str) -> Self {
        Self { levels: Vec::new(), literal: name.into() }
    }

    /// The one name that the pattern matches, if it has no wildcard.
    pub(crate) fn literal(&self) -> Option<&str> {
        self.levels.is_empty().then_some(&self.literal)
    }

    /// An estimate of the pattern's memory, with its entry in an index.
    pub(crate) fn memory_bytes(&self) -> usize {
        const NODE_BYTES: usize = 400;
        let text_bytes = |level: &Level| match level {
            Level::Exact(text) | Level::Prefix(text) => text.len(),
            Level::Rest => 0,
        };
        let texts = self.levels.iter().map(text_bytes).chain([self.literal.len()]);
        texts.map(|bytes| NODE_BYTES + 2 * bytes).sum()
    }

    /// Whether the pattern matches `name`.
    pub fn matches(&self, name: &str) -> bool {
        if let Some(literal) = self.literal() {
            return literal == name;
        }
        let mut parts = name.split('/');
        for level in &self.levels {
            match (level, parts.next()) {
                (Level::Rest, Some(_)) => return true,
                (Level::Exact(exact), Some(part)) if part == exact => {}
                (Level::Prefix(prefix), Some(part)) if part.starts_with(prefix) => {}
                _ => return false,
            }
        }
        parts.next().is_none()
    }

    fn all_levels(&self) -> Cow<'_, [Level]> {
        match self.literal() {
            Some(name) => name.split('/').map(|level| Level::Exact(level.into())).collect(),
            None => Cow::Borrowed(&self.levels),
        }
    }

    /// Whether some name matches both patterns.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.all_levels(), other.all_levels());
        for pair in ours.iter().zip(&*theirs) {
            match pair {
                (Level::Rest, _) | (_, Level::Rest) => return true,
                (one, other) if one.includes(other) || other.includes(one) => {}
                _ => return false,
            }
        }
        ours.len() == theirs.len()
    }

    /// Whether this pattern matches every name that `other` does.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.all_levels(), other.all_levels());
        for pair in ours.iter().zip(&*theirs) {
            match pair {
                (Level::Rest, _) => return true,
                (one, other) if one.includes(other) => {}
                _ => return false,
            }
        }
        ours.len() == theirs.len()
    }
}

impl Level {
    fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Prefix(prefix), Self::Exact(text) | Self::Prefix(text)) => {
                text.starts_with(prefix)
            }
            _ => self == other,
        }
    }
}

/// Writes text from which [`Pattern::parse`] makes an equal pattern.
impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape = |text: &str| {
            let specials = ["\\", "*", ">", "/"].iter();
            specials.fold(text.to_owned(), |text, special| {
                text.replace(special, &format!("\\{special}"))
            })
        };
        let text = |level: &Level| match level {
            Level::Exact(text) => escape(text),
            Level::Prefix(text) => escape(text) + "*",
            Level::Rest => ">".to_owned(),
        };
        f.write_str(&self.all_levels().iter().map(text).collect::<Vec<_>>().join("/"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_level_by_level() {
        for (pattern, name, expected) in [
            ("fx", "fx", true),
            ("fx", "fx/EUR", false),
            ("fx/*", "fx/EUR", true),
            ("fx/*", "fx", false),
            ("fx/*", "fx/EUR/USD", false),
            ("fx/EUR*", "fx/EUR", true),
            ("fx/EUR*", "fx/EURUSD", true),
            ("fx/EUR*", "fx/EUR/x", false),
            ("*/USD", "EUR/USD", true),
            ("fx/>", "fx", false),
            ("fx/>", "fx/EUR/USD", true),
            (r"a\*", "a*", true),
            (r"a\*", "ab", false),
            (r"a\\*", r"a\b", true),
        ] {
            assert_eq!(
                Pattern::parse("p", pattern).unwrap().matches(name),
                expected,
                "{pattern} on {name}"
            );
        }
    }

    #[test]
    fn an_ambiguous_wildcard_is_refused() {
        for pattern in ["*USD", "E*R", "fx>", "a/>/b", ">>", "a\\"] {
            assert!(Pattern::parse("p", pattern).is_err(), "{pattern}");
        }
    }
}
