//! Maps Millrace's topic names to names that are legal for a backend, and back.
//!
//! A character that the backend forbids becomes `_x` and its UTF-8 in upper-case hex, so `fx/EUR` is
//! `fx_x2FEUR`. All else stays as it is, unless it would read as such an escape: then `x5F` goes in
//! behind its underscore. Every legal name therefore stands for exactly one topic, or for the
//! carrier of one topic's lite topics, which ends in `_x1D`.

use std::fmt::Write;

use millrace_core::Name;

use crate::{Fault, FaultKind};

/// An underscore's own code, less the underscore.
const QUOTE: &str = "x5F";

/// What a backend allows in a topic's name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alphabet {
    /// Legal besides ASCII letters, digits and `_`.
    pub punctuation: &'static str,
    /// Follows the namespace. It is among the `punctuation`.
    pub separator: char,
    /// The longest name.
    pub bytes_max: usize,
    /// Whether the server forbids this name, or keeps it for itself.
    pub is_reserved: fn(&str) -> bool,
}

/// The names of one deployment in one backend.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    alphabet: Alphabet,
    prefix: String,
}

impl Names {
    /// With a namespace, every name starts with it and the separator.
    pub(crate) fn new(alphabet: Alphabet, namespace: Option<&str>) -> Self {
        let mut prefix = String::new();
        if let Some(namespace) = namespace {
            alphabet.escape(namespace, &mut prefix);
            prefix.push(alphabet.separator);
        }
        Self { alphabet, prefix }
    }

    /// The backend's name for a topic. There is none if it would be too long, or reserved.
    pub(crate) fn to_backend(&self, topic: &Name) -> Result<String, Fault> {
        let mut name = self.prefix.clone();
        if let Some(tenant) = topic.tenant() {
            self.alphabet.escape(tenant, &mut name);
            name.push(self.alphabet.separator);
        }
        self.alphabet.escape(topic.as_str(), &mut name);
        let Alphabet { bytes_max, is_reserved, .. } = self.alphabet;
        let problem = if name.len() > bytes_max {
            format!("would take {} bytes, of which it allows {bytes_max}", name.len())
        } else if is_reserved(&name) {
            "is reserved".to_owned()
        } else {
            return Ok(name);
        };
        let message = format!("the backend's name for the topic {topic:?} {problem}");
        Err(Fault { kind: FaultKind::Invalid, message })
    }

    /// The topic that a backend's name stands for, unless it is reserved or outside the namespace.
    pub(crate) fn to_topic(&self, name: &str) -> Option<Name> {
        let topic = Name::topic(&self.alphabet.unescape(name.strip_prefix(&self.prefix)?)).ok()?;
        self.to_backend(&topic).is_ok_and(|reached| reached == name).then_some(topic)
    }
}

impl Alphabet {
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
            if char == '_' && self.reads_as_code(&text[at + 1..]) {
                out.push_str(QUOTE);
            }
        }
    }

    fn unescape(&self, mut name: &str) -> String {
        let mut text = String::with_capacity(name.len());
        while let Some((before, after)) = name.split_once('_') {
            text.push_str(before);
            let unquoted = after.strip_prefix(QUOTE).filter(|rest| self.reads_as_code(rest));
            let (char, rest) = self.split_code(after).unwrap_or(('_', unquoted.unwrap_or(after)));
            text.push(char);
            name = rest;
        }
        text + name
    }

    /// Whether what follows an underscore is a code, however often it is quoted.
    fn reads_as_code(&self, text: &str) -> bool {
        self.split_code(text.trim_start_matches(QUOTE)).is_some()
    }

    /// Splits off `x` and the code of a character that a topic may hold and the backend may not.
    fn split_code<'a>(&self, text: &'a str) -> Option<(char, &'a str)> {
        let digit = |digit: &u8| b"0123456789ABCDEF".iter().position(|known| known == digit);
        let mut rest = text.strip_prefix('x')?;
        let mut bytes = [0; 4];
        for len in 1..=bytes.len() {
            let [high, low] = rest.as_bytes().first_chunk()?;
            bytes[len - 1] = (digit(high)? << 4 | digit(low)?) as u8;
            rest = &rest[2..];
            if let Ok(coded) = str::from_utf8(&bytes[..len]) {
                let char = coded.chars().next()?;
                return (!self.allows(char) && Name::can_hold(char)).then_some((char, rest));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOTTED: Alphabet = Alphabet {
        punctuation: ".-",
        separator: '.',
        bytes_max: 249,
        is_reserved: |name| name == "__own",
    };
    const UNDOTTED: Alphabet = Alphabet { punctuation: "%|-", separator: '%', ..DOTTED };

    fn to_backend(names: &Names, topic: &str) -> Result<String, Fault> {
        names.to_backend(&Name::topic(topic).unwrap())
    }

    /// Text that is full of escapes and of near misses.
    fn awkward(rng: &mut fastrand::Rng, extra: &[&str]) -> String {
        let parts = ["_", "_x", "x", "x5F", "2F", "2E", "2f", "2A", "0A", "41", "C3", "A9", "-"];
        let parts = [&parts, extra].concat();
        (0..rng.usize(1..10)).map(|_| *rng.choice(&parts).unwrap()).collect()
    }

    #[test]
    fn legal_names_stay_and_others_are_escaped() {
        let names = Names::new(DOTTED, None);
        for legal in ["orders.v1", "orders_DLQ", "a_x41", "a_x5F", "a_xFF", "a_x2f"] {
            assert_eq!(to_backend(&names, legal).unwrap(), legal);
        }
        assert_eq!(to_backend(&names, "fx/EUR é").unwrap(), "fx_x2FEUR_x20_xC3A9");
        assert_eq!(to_backend(&names, "fx_x2FEUR").unwrap(), "fx_x5Fx2FEUR");
    }

    #[test]
    fn a_namespace_hides_the_names_outside_it() {
        let names = Names::new(DOTTED, Some("eu/prod"));
        assert_eq!(to_backend(&names, "orders").unwrap(), "eu_x2Fprod.orders");
        for outside in ["orders", "eu_x2Fprod.", "eu_x2Fproduct.orders"] {
            assert_eq!(names.to_topic(outside), None, "{outside}");
        }
    }

    #[test]
    fn long_and_reserved_names_are_invalid() {
        let names = Names::new(DOTTED, None);
        assert!(to_backend(&names, &"x".repeat(249)).is_ok());
        for topic in ["__own", &"/".repeat(63)] {
            assert_eq!(to_backend(&names, topic).unwrap_err().kind, FaultKind::Invalid);
        }
        assert_eq!(names.to_topic("__own"), None);
    }

    #[test]
    fn topics_and_legal_names_pair_off() {
        for seed in 0..20_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let alphabet = rng.choice([DOTTED, UNDOTTED]).unwrap();
            let names = Names::new(alphabet, rng.choice([None, Some("a.b/c_")]).unwrap());

            let topic = Name::topic(&awkward(&mut rng, &["/", ".", "é", "中", "🦀"])).unwrap();
            let name = names.to_backend(&topic).unwrap();
            assert!(name.chars().all(|char| alphabet.allows(char)), "seed {seed}: {name}");
            assert_eq!(names.to_topic(&name), Some(topic), "seed {seed}");

            let foreign = names.prefix.clone() + &awkward(&mut rng, &[]);
            let reached = names.to_topic(&foreign).map(|topic| names.to_backend(&topic).unwrap());
            assert_eq!(reached, Some(foreign), "seed {seed}");
        }
    }
}
