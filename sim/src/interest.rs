//! What readers can ask for. Each pattern and filter comes with its meaning in plain code, so the
//! oracle never relies on the broker's matching.

use std::fmt;

use fastrand::Rng;
use millrace_core::{Filter, Name, Pattern, Selection, Topics};

use crate::dice::Dice;

/// The subjects that are written again and again. Publishers also use many of the form `w/N`.
pub(crate) const SUBJECTS: [&str; 7] = ["", "a", "a/1", "a/2", "ab/1", "b/1", "b/1/x"];

/// The values of the attribute `colour`, which filters look at.
pub(crate) const COLOURS: [&str; 3] = ["red", "green", "grey"];

const TOPIC_PATTERNS: [Rule; 4] = [
    Rule { text: "t*", admits: |topic| topic.starts_with('t') && !topic.ends_with("_DLQ") },
    Rule { text: "t0*", admits: |topic| topic == "t0" },
    Rule { text: ">", admits: |topic| !topic.ends_with("_DLQ") },
    Rule { text: "*_DLQ", admits: |topic| topic.ends_with("_DLQ") },
];

const SUBJECT_PATTERNS: [Rule; 7] = [
    Rule { text: "a/1", admits: |subject| subject == "a/1" },
    Rule { text: "a", admits: |subject| subject == "a" },
    Rule { text: "*", admits: |subject| subject == "a" },
    Rule { text: "a*/1", admits: |subject| matches!(subject, "a/1" | "ab/1") },
    Rule { text: "a/>", admits: |subject| matches!(subject, "a/1" | "a/2") },
    Rule { text: "w/1*", admits: |subject| subject.starts_with("w/1") },
    Rule { text: ">", admits: |subject| !subject.is_empty() },
];

/// The broker's index finds the first three by a value or a prefix, and has to try the last.
const FILTERS: [Rule; 4] = [
    Rule { text: "colour = 'red'", admits: |colour| colour == "red" },
    Rule { text: "colour IN ('red', 'grey')", admits: |colour| colour != "green" },
    Rule { text: r#"{"prefix":{"colour":"gr"}}"#, admits: |colour| colour != "red" },
    Rule { text: "colour <> 'grey'", admits: |colour| colour != "grey" },
];

/// A pattern or a filter, and which topics, subjects or colours it selects.
#[derive(Clone, Copy)]
pub(crate) struct Rule {
    text: &'static str,
    admits: fn(&str) -> bool,
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// A filter, or none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sieve(Option<Rule>);

impl Sieve {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        Self(rng.percent(25).then(|| rng.pick(&FILTERS)))
    }

    pub(crate) fn is_some(self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn passes(self, colour: &str) -> bool {
        self.0.is_none_or(|rule| (rule.admits)(colour))
    }

    pub(crate) fn filter(self) -> Option<Filter> {
        self.0.map(|rule| Filter::parse(rule.text).expect("it is valid"))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Followed {
    Topic(Name),
    Pattern(Rule),
}

/// The events that a feed is about.
#[derive(Clone, Debug)]
pub(crate) struct Interest {
    pub(crate) followed: Followed,
    pub(crate) subject: Option<Rule>,
    pub(crate) sieve: Sieve,
}

impl Interest {
    pub(crate) fn draw(topics: &[Name], rng: &mut Rng) -> Self {
        let followed = match rng.u8(..100) {
            ..35 => Followed::Pattern(rng.pick(&TOPIC_PATTERNS)),
            35..42 => Followed::Topic(rng.pick(topics).dead_letters()),
            _ => Followed::Topic(rng.pick(topics)),
        };
        let subject = rng.percent(40).then(|| rng.pick(&SUBJECT_PATTERNS));
        Self { followed, subject, sieve: Sieve::draw(rng) }
    }

    /// Its topic, unless it follows a pattern.
    pub(crate) fn topic(&self) -> Option<&Name> {
        match &self.followed {
            Followed::Topic(topic) => Some(topic),
            Followed::Pattern(_) => None,
        }
    }

    /// Whether it selects the subject, whatever the filter says. An empty one stands for none.
    pub(crate) fn covers(&self, topic: &Name, subject: &str) -> bool {
        let is_followed = match &self.followed {
            Followed::Topic(followed) => followed == topic,
            Followed::Pattern(rule) => (rule.admits)(topic.as_str()),
        };
        is_followed && self.subject.is_none_or(|rule| (rule.admits)(subject))
    }

    pub(crate) fn topics(&self) -> Topics {
        match &self.followed {
            Followed::Topic(topic) => topic.clone().into(),
            Followed::Pattern(rule) => Topics::parse(rule.text).expect("it is valid"),
        }
    }

    pub(crate) fn selection(&self) -> Selection {
        let pattern = |rule: Rule| Pattern::parse("subject", rule.text).expect("it is valid");
        Selection { subject: self.subject.map(pattern), filter: self.sieve.filter() }
    }
}
