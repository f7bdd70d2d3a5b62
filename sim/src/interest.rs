//! The topics, subjects and filters that readers can select. Each pattern and filter comes with its
//! meaning in plain code, so the oracle never relies on the broker's matching.

use std::fmt;

use fastrand::Rng;
use millrace_core::{Filter, Name, Pattern, Selection, Topics};

use crate::random::RngExt;

/// The subjects that are written again and again. Publishers also use many of the form `w/N`.
pub(crate) const SUBJECTS: [&str; 7] = ["", "a", "a/1", "a/2", "ab/1", "b/1", "b/1/x"];

/// The values of the attribute `colour`, which filters look at.
pub(crate) const COLOURS: [&str; 3] = ["red", "green", "grey"];

const TOPIC_PATTERNS: [Rule; 4] = [
    Rule { text: "t*", matches: |topic| topic.starts_with('t') && !topic.ends_with("_DLQ") },
    Rule { text: "t0*", matches: |topic| topic == "t0" },
    Rule { text: ">", matches: |topic| !topic.ends_with("_DLQ") },
    Rule { text: "*_DLQ", matches: |topic| topic.ends_with("_DLQ") },
];

const SUBJECT_PATTERNS: [Rule; 7] = [
    Rule { text: "a/1", matches: |subject| subject == "a/1" },
    Rule { text: "a", matches: |subject| subject == "a" },
    Rule { text: "*", matches: |subject| subject == "a" },
    Rule { text: "a*/1", matches: |subject| matches!(subject, "a/1" | "ab/1") },
    Rule { text: "a/>", matches: |subject| matches!(subject, "a/1" | "a/2") },
    Rule { text: "w/1*", matches: |subject| subject.starts_with("w/1") },
    Rule { text: ">", matches: |subject| !subject.is_empty() },
];

/// The broker's index finds the first three by a value or a prefix, and has to evaluate the last.
const FILTERS: [Rule; 4] = [
    Rule { text: "colour = 'red'", matches: |colour| colour == "red" },
    Rule { text: "colour IN ('red', 'grey')", matches: |colour| colour != "green" },
    Rule { text: r#"{"prefix":{"colour":"gr"}}"#, matches: |colour| colour != "red" },
    Rule { text: "colour <> 'grey'", matches: |colour| colour != "grey" },
];

/// A pattern or a filter, and which topics, subjects or colours it selects.
#[derive(Clone, Copy)]
pub(crate) struct Rule {
    text: &'static str,
    matches: fn(&str) -> bool,
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct OptionalFilter(Option<Rule>);

impl OptionalFilter {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        Self(rng.percent(25).then(|| rng.pick(&FILTERS)))
    }

    pub(crate) fn is_some(self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn passes(self, colour: &str) -> bool {
        self.0.is_none_or(|rule| (rule.matches)(colour))
    }

    pub(crate) fn to_filter(self) -> Option<Filter> {
        self.0.map(|rule| Filter::parse(rule.text).expect("it is valid"))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum TopicSelector {
    Topic(Name),
    Pattern(Rule),
}

/// The events that a feed selects.
#[derive(Clone, Debug)]
pub(crate) struct Interest {
    pub(crate) selector: TopicSelector,
    pub(crate) subject: Option<Rule>,
    pub(crate) filter: OptionalFilter,
}

impl Interest {
    pub(crate) fn draw(topics: &[Name], rng: &mut Rng) -> Self {
        let selector = match rng.u8(..100) {
            ..35 => TopicSelector::Pattern(rng.pick(&TOPIC_PATTERNS)),
            35..42 => TopicSelector::Topic(rng.pick(topics).dead_letters()),
            _ => TopicSelector::Topic(rng.pick(topics)),
        };
        let subject = rng.percent(40).then(|| rng.pick(&SUBJECT_PATTERNS));
        Self { selector, subject, filter: OptionalFilter::draw(rng) }
    }

    /// The feed's topic, or `None` if it reads a pattern.
    pub(crate) fn topic(&self) -> Option<&Name> {
        match &self.selector {
            TopicSelector::Topic(topic) => Some(topic),
            TopicSelector::Pattern(_) => None,
        }
    }

    /// Whether the topic and subject are selected, ignoring the filter. An event without a subject
    /// has an empty one here.
    pub(crate) fn covers(&self, topic: &Name, subject: &str) -> bool {
        let is_selected = match &self.selector {
            TopicSelector::Topic(selector) => selector == topic,
            TopicSelector::Pattern(rule) => (rule.matches)(topic.as_str()),
        };
        is_selected && self.subject.is_none_or(|rule| (rule.matches)(subject))
    }

    pub(crate) fn topics(&self) -> Topics {
        match &self.selector {
            TopicSelector::Topic(topic) => topic.clone().into(),
            TopicSelector::Pattern(rule) => Topics::parse(rule.text).expect("it is valid"),
        }
    }

    pub(crate) fn selection(&self) -> Selection {
        let pattern = |rule: Rule| Pattern::parse("subject", rule.text).expect("it is valid");
        Selection {
            subject: self.subject.map(pattern),
            subjects: None,
            filter: self.filter.to_filter(),
        }
    }
}
