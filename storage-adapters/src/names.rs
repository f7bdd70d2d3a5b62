//! Maps Millrace's topic names to names that are legal for a backend, and back.
//!
//! A character that the backend forbids becomes `_x` and its UTF-8 in upper-case hex, so `fx/EUR`
//! is `fx_x2FEUR`. Everything else stays as it is, unless it would read as such an escape: then
//! `x5F` is inserted after its underscore. Every legal name therefore stands for exactly one topic,
//! or for the carrier of one topic's lite topics, which ends in `_x1D`.

use std::fmt::Write;

use millrace_core::Name;

use crate::{BackendError, ErrorKind};

/// The escape of an underscore, without the leading underscore.
const QUOTE: &str = "x5F";

/// What a backend allows in a topic's name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NamingRules {
    /// The characters that are legal besides ASCII letters, digits and `_`.
    pub punctuation: &'static str,
    /// The character after the namespace or the tenant. It is one of the `punctuation`.
    pub separator: char,
    /// The length of the longest legal name.
    pub bytes_max: usize,
    /// Whether the server forbids this name, or keeps it for itself.
    pub is_reserved: fn(&str) -> bool,
}

/// Maps the topic names of one deployment to those of one backend.
#[derive(Clone, Debug)]
pub(crate) struct NameMapper {
    rules: NamingRules,
    prefix: String,
}

impl NameMapper {
    /// With a namespace, every name starts with it and the separator.
    pub(crate) fn new(rules: NamingRules, namespace: Option<&str>) -> Self {
        let mut prefix = String::new();
        if let Some(namespace) = namespace {
            rules.escape(namespace, &mut prefix);
            prefix.push(rules.separator);
        }
        Self { rules, prefix }
    }

    /// Returns the backend's name for a topic. Fails if that would be too long, or reserved.
    pub(crate) fn to_backend(&self, topic: &Name) -> Result<String, BackendError> {
        let mut name = self.prefix.clone();
        if let Some(tenant) = topic.tenant() {
            self.rules.escape(tenant, &mut name);
            name.push(self.rules.separator);
        }
        self.rules.escape(topic.as_str(), &mut name);
        let NamingRules { bytes_max, is_reserved, .. } = self.rules;
        let problem = if name.len() > bytes_max {
            format!("would take {} bytes, of which it allows {bytes_max}", name.len())
        } else if is_reserved(&name) {
            "is reserved".to_owned()
        } else {
            return Ok(name);
        };
        let message = format!("the backend's name for the topic {topic:?} {problem}");
        Err(BackendError { kind: ErrorKind::Invalid, message })
    }

    /// Returns the topic that a backend's name stands for, unless the name is reserved or outside
    /// the namespace.
    pub(crate) fn to_topic(&self, name: &str) -> Option<Name> {
        let topic = Name::topic(&self.rules.unescape(name.strip_prefix(&self.prefix)?)).ok()?;
        self.to_backend(&topic).is_ok_and(|mapped| mapped == name).then_some(topic)
    }
}

impl NamingRules {
    fn allows(&self, char: char) -> bool {
        char.is_ascii_alphanumeric() || char == '_' || self.punctuation.contains(char)
    }

    fn escape(&self, text: &str, out: &mut String) {
        for (at, char) in text.char_indices() {
            if !self.allows(char) {
                out.push_str("_x");
                for byte in char.encode_utf8(&mut [0; 4]).bytes() {
                    _ = write!(out, "{byte:02X}");
                }
                continue;
            }
            out.push(char);
            if char == '_' && self.is_escape(&text[at + 1..]) {
                out.push_str(QUOTE);
            }
        }
    }

    fn unescape(&self, mut name: &str) -> String {
        let mut text = String::with_capacity(name.len());
        while let Some((before, after)) = name.split_once('_') {
            text.push_str(before);
            let unquoted = after.strip_prefix(QUOTE).filter(|rest| self.is_escape(rest));
            let (char, rest) = self.split_escape(after).unwrap_or(('_', unquoted.unwrap_or(after)));
            text.push(char);
            name = rest;
        }
        text + name
    }

    /// Whether the text after an underscore is an escape, after any number of [`QUOTE`]s.
    fn is_escape(&self, text: &str) -> bool {
        self.split_escape(text.trim_start_matches(QUOTE)).is_some()
    }

    /// Splits off `x` and the code of a character that a topic may hold and the backend may not.
    fn split_escape<'a>(&self, text: &'a str) -> Option<(char, &'a str)> {
        let digit = |digit: &u8| b"0123456789ABCDEF".iter().position(|known| known == digit);
        let mut rest = text.strip_prefix('x')?;
        let mut bytes = [0; 4];
        for len in 1..=bytes.len() {
            let [high, low] = rest.as_bytes().first_chunk()?;
            bytes[len - 1] = (digit(high)? << 4 | digit(low)?) as u8;
            rest = &rest[2..];
            if let Ok(decoded) = str::from_utf8(&bytes[..len]) {
                let char = decoded.chars().next()?;
                return (!self.allows(char) && Name::can_hold(char)).then_some((char, rest));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOTTED: NamingRules = NamingRules {
        punctuation: ".-",
        separator: '.',
        bytes_max: 249,
        is_reserved: |name| name == "__own",
    };
    const UNDOTTED: NamingRules = NamingRules { punctuation: "%|-", separator: '%', ..DOTTED };

    fn to_backend(names: &NameMapper, topic: &str) -> Result<String, BackendError> {
        names.to_backend(&Name::topic(topic).unwrap())
    }

    /// Text that is full of escapes and of near misses.
    fn tricky_text(rng: &mut fastrand::Rng, extra: &[&str]) -> String {
        let parts = ["_", "_x", "x", "x5F", "2F", "2E", "2f", "2A", "0A", "41", "C3", "A9", "-"];
        let parts = [&parts, extra].concat();
        (0..rng.usize(1..10)).map(|_| *rng.choice(&parts).unwrap()).collect()
    }

    #[test]
    fn legal_names_stay_and_others_are_escaped() {
        let names = NameMapper::new(DOTTED, None);
        for legal in ["orders.v1", "orders_DLQ", "a_x41", "a_x5F", "a_xFF", "a_x2f"] {
            assert_eq!(to_backend(&names, legal).unwrap(), legal);
        }
        assert_eq!(to_backend(&names, "fx/EUR é").unwrap(), "fx_x2FEUR_x20_xC3A9");
        assert_eq!(to_backend(&names, "fx_x2FEUR").unwrap(), "fx_x5Fx2FEUR");
    }

    #[test]
    fn a_namespace_hides_the_names_outside_it() {
        let names = NameMapper::new(DOTTED, Some("eu/prod"));
        assert_eq!(to_backend(&names, "orders").unwrap(), "eu_x2Fprod.orders");
        for outside in ["orders", "eu_x2Fprod.", "eu_x2Fproduct.orders"] {
            assert_eq!(names.to_topic(outside), None, "{outside}");
        }
    }

    #[test]
    fn long_and_reserved_names_are_invalid() {
        let names = NameMapper::new(DOTTED, None);
        assert!(to_backend(&names, &"x".repeat(249)).is_ok());
        for topic in ["__own", &"/".repeat(63)] {
            assert_eq!(to_backend(&names, topic).unwrap_err().kind, ErrorKind::Invalid);
        }
        assert_eq!(names.to_topic("__own"), None);
    }

    #[test]
    fn topics_and_legal_names_map_one_to_one() {
        for seed in 0..20_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let rules = rng.choice([DOTTED, UNDOTTED]).unwrap();
            let names = NameMapper::new(rules, rng.choice([None, Some("a.b/c_")]).unwrap());

            let topic = Name::topic(&tricky_text(&mut rng, &["/", ".", "é", "中", "🦀"])).unwrap();
            let name = names.to_backend(&topic).unwrap();
            assert!(name.chars().all(|char| rules.allows(char)), "seed {seed}: {name}");
            assert_eq!(names.to_topic(&name), Some(topic), "seed {seed}");

            let foreign = names.prefix.clone() + &tricky_text(&mut rng, &[]);
            let mapped = names.to_topic(&foreign).map(|topic| names.to_backend(&topic).unwrap());
            assert_eq!(mapped, Some(foreign), "seed {seed}");
        }
    }
}
