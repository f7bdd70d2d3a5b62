//! Access rules, and the view that they give one reader.
//!
//! Of the rules that match, the one with the highest priority decides, and a denial wins a tie. If
//! none matches, access is denied. Rules contain no tenants: they refer to names as the user's own
//! tenant knows them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use millrace_wal::{Event, record};
use serde::{Deserialize, Serialize};

use crate::names::TopicsMap;
use crate::{Name, Pattern, Topics};

/// The action that a rule allows or denies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Verb {
    /// Storing events.
    Publish,
    /// Reading events in any way, and replying to the requests among them.
    Subscribe,
    /// Publishing an event and waiting for its reply.
    Request,
    /// Reading events through a feed or a snapshot, which stores nothing in the broker.
    Watch,
}

/// Allows or denies one action on some topics and subjects.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    /// The action.
    pub verb: Verb,
    /// The topics that the rule applies to.
    pub topics: Topics,
    /// A rule without a subject applies to every event. A rule with one never applies to an event
    /// that has no subject.
    pub subject: Option<Pattern>,
    /// True if the rule allows the action, and false if it denies it.
    pub allows: bool,
    /// Among matching rules, the highest priority wins.
    pub priority: i64,
}

impl Rule {
    fn rank(&self) -> (i64, bool) {
        (self.priority, !self.allows)
    }

    /// Whether the rule applies to `verb`. A denial also covers the other ways to reach the same
    /// events.
    pub(super) fn decides(&self, verb: Verb) -> bool {
        match (self.verb, verb) {
            (Verb::Subscribe, Verb::Watch) => true,
            (Verb::Watch, Verb::Subscribe) | (Verb::Publish, Verb::Request) => !self.allows,
            (own, _) => own == verb,
        }
    }
}

/// A list of rules with an index by topic, so that rules about other topics cost nothing.
#[derive(Default)]
pub struct Rules {
    pub(super) list: Vec<Rule>,
    by_topic: TopicsMap<Vec<usize>>,
}

impl FromIterator<Rule> for Rules {
    fn from_iter<T: IntoIterator<Item = Rule>>(rules: T) -> Self {
        let (list, mut by_topic) = (Vec::from_iter(rules), TopicsMap::<Vec<_>>::default());
        for (index, rule) in list.iter().enumerate() {
            by_topic.update(&rule.topics, |items| items.push(index));
        }
        Self { list, by_topic }
    }
}

pub(super) fn is_allowed(all: &[Arc<Rules>], verb: Verb, topic: &str, subject: &str) -> bool {
    let mut best = None;
    for rules in all {
        rules.by_topic.visit(topic, |index| {
            let rule = &rules.list[*index];
            let fits = |pattern: &Pattern| !subject.is_empty() && pattern.matches(subject);
            if rule.decides(verb) && rule.subject.as_ref().is_none_or(fits) {
                best = best.max(Some(rule.rank()));
            }
        });
    }
    best.is_some_and(|(_, denies)| !denies)
}

/// Whether any rule about a topic has a subject. If none has, all its events are alike.
pub(super) fn depends_on_subject(all: &[Arc<Rules>], verb: Verb, topic: &str) -> bool {
    let mut depends = false;
    for rules in all {
        rules.by_topic.visit(topic, |index| {
            depends |= rules.list[*index].decides(verb) && rules.list[*index].subject.is_some();
        });
    }
    depends
}

/// The part of some topics that a reader may see. The form is canonical, so equal rights give equal
/// views. Every rule in a view has the verb `Subscribe`, whatever its original verb.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<Rule>", into = "Vec<Rule>")]
pub(crate) struct View(Arc<Rules>);

impl From<Vec<Rule>> for View {
    fn from(rules: Vec<Rule>) -> Self {
        Self(Arc::new(Rules::from_iter(rules)))
    }
}

impl From<View> for Vec<Rule> {
    fn from(view: View) -> Self {
        view.0.list.clone()
    }
}

impl View {
    /// Returns `None` if the reader may see everything that it asks for, and an error if it may see
    /// nothing.
    pub(super) fn of(
        all: &[Arc<Rules>],
        verb: Verb,
        topics: &Topics,
        subject: Option<&Pattern>,
    ) -> Result<Option<Self>, ()> {
        let mut topics = topics.clone();
        *topics.name_mut() = Name::from_key(topics.name().as_str());
        let mut candidates: Vec<&Rule> = Vec::new();
        for rules in all {
            match topics.single() {
                Some(topic) => {
                    rules.by_topic.visit(topic.key(), |it| candidates.push(&rules.list[*it]))
                }
                None => {
                    candidates.extend(rules.list.iter().filter(|it| it.topics.overlaps(&topics)))
                }
            }
        }
        let overlaps = |own: &Pattern| subject.is_none_or(|requested| own.overlaps(requested));
        candidates.retain(|it| it.decides(verb) && it.subject.as_ref().is_none_or(overlaps));
        candidates.sort_by_key(|rule| std::cmp::Reverse(rule.rank()));

        let mut deciding: Vec<Rule> = Vec::new();
        for rule in candidates {
            let has_all_topics = rule.topics.includes(&topics);
            let has_all_subjects = |own: &&Pattern| subject.is_some_and(|it| own.includes(it));
            let subject = rule.subject.as_ref().filter(|own| !has_all_subjects(own)).cloned();
            let is_last = has_all_topics && subject.is_none();
            // Order matters only between rules with different effects, so the others share a
            // priority.
            let priority =
                deciding.last().map_or(0, |it| it.priority - i64::from(it.allows != rule.allows));
            let topics = if has_all_topics { &topics } else { &rule.topics }.clone();
            deciding.push(Rule { verb: Verb::Subscribe, topics, subject, priority, ..*rule });
            if is_last {
                if deciding.iter().all(|rule| rule.allows) {
                    return Ok(None);
                }
                break;
            }
        }
        while deciding.pop_if(|rule| !rule.allows).is_some() {}
        let text = |rule: &Rule| rule.subject.as_ref().map(Pattern::to_string);
        deciding.sort_by_cached_key(|it| (-it.priority, it.topics.name().clone(), text(it)));
        deciding.dedup();
        if deciding.is_empty() { Err(()) } else { Ok(Some(deciding.into())) }
    }

    pub(crate) fn allows_event(&self, event: &Event<'_>) -> bool {
        self.allows(Name::in_key(event.topic), event.subject())
    }

    pub(crate) fn allows(&self, topic: &str, subject: &str) -> bool {
        is_allowed(std::slice::from_ref(&self.0), Verb::Subscribe, topic, subject)
    }

    /// Whether the view allows every event of a topic, whatever its subject.
    pub(crate) fn allows_all_of(&self, topic: &str) -> bool {
        let mut denies_subjects = false;
        self.0.by_topic.visit(topic, |index| {
            denies_subjects |= !self.0.list[*index].allows && self.0.list[*index].subject.is_some();
        });
        !denies_subjects && self.allows(topic, "")
    }

    pub(crate) fn to_record(&self) -> Vec<record::ViewRule> {
        let stored = |rule: &Rule| record::ViewRule {
            topics: rule.topics.name().as_str().to_owned(),
            subject: rule.subject.as_ref().map(Pattern::to_string),
            allows: rule.allows,
            priority: rule.priority,
        };
        self.0.list.iter().map(stored).collect()
    }

    /// Every build can parse the rules that earlier builds stored. If a rule still fails to parse,
    /// the view allows nothing.
    pub(crate) fn from_record(stored: &[record::ViewRule]) -> Option<Self> {
        let rule = |stored: &record::ViewRule| {
            let subject = stored.subject.as_deref().map(|text| Pattern::parse("subject", text));
            let record::ViewRule { allows, priority, .. } = *stored;
            let (topics, subject) =
                (Topics::parse(&stored.topics).ok()?, subject.transpose().ok()?);
            Some(Rule { verb: Verb::Subscribe, topics, subject, allows, priority })
        };
        let rules: Option<Rules> = stored.iter().map(rule).collect();
        (!stored.is_empty()).then(|| Self(Arc::new(rules.unwrap_or_default())))
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.list.fmt(f)
    }
}

impl PartialEq for Rules {
    fn eq(&self, other: &Self) -> bool {
        self.list == other.list
    }
}

impl Eq for Rules {}

impl Hash for Rules {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.list.hash(state);
    }
}
