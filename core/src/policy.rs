//! The tables of the policy file: which topics each is for, and the settings that they get.

use std::fmt;

use crate::names::DEAD_LETTER_SUFFIX;
use crate::{ApiError, Config, Name, Pattern, Topics};

/// The most tables. Each has as many logs as the directory, and a cursor under a pattern has 16
/// characters for each log that the pattern reaches.
pub const POLICIES_MAX: usize = 32;

/// The broker's settings, and the tables that replace some of them for some topics.
#[derive(Clone, Debug)]
pub struct Policies {
    /// The broker's settings, which apply to the topics that no table matches.
    pub default: Config,
    /// The first table that matches a topic decides.
    pub tables: Vec<Policy>,
}

/// One table of the policy file.
#[derive(Clone, Debug)]
pub struct Policy {
    /// The topics that the table is for.
    pub scope: Scope,
    /// The broker's settings, with the table's values in place of those that it overrides.
    pub config: Config,
}

/// A table's `match` and `tenant`. They identify the table, wherever in the file it stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    text: String,
    pattern: Pattern,
    tenant: Option<String>,
}

impl Scope {
    /// Parses a table's `match`. Without a tenant, the table is for the topics of every tenant.
    pub fn parse(text: &str, tenant: Option<&str>) -> Result<Self, ApiError> {
        Name::new("match", text)?;
        if text.ends_with(DEAD_LETTER_SUFFIX) {
            let message =
                "match must not end in _DLQ, since dead letters have their topic's policy";
            return Err(ApiError::parameter(message));
        }
        tenant.map(|tenant| Name::new("tenant", tenant)).transpose()?;
        let pattern = Pattern::parse("match", text)?;
        Ok(Self { text: text.to_owned(), pattern, tenant: tenant.map(str::to_owned) })
    }

    /// The `match`, as it was written.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The only tenant that the table is for, if it names one.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// Whether the table matches a topic, which is given by its tenant and name.
    pub(crate) fn matches(&self, (tenant, name): (Option<&str>, &str)) -> bool {
        self.admits(tenant) && self.pattern.matches(name)
    }

    /// Whether the table matches some of these topics.
    pub(crate) fn overlaps(&self, topics: &Topics) -> bool {
        self.admits(topics.name().tenant()) && self.pattern.overlaps(&source_pattern(topics))
    }

    /// Whether the table matches all of these topics.
    pub(crate) fn covers(&self, topics: &Topics) -> bool {
        self.admits(topics.name().tenant()) && self.pattern.includes(&source_pattern(topics))
    }

    /// Whether this table matches every topic that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        self.admits(other.tenant()) && self.pattern.includes(&other.pattern)
    }

    fn admits(&self, tenant: Option<&str>) -> bool {
        self.tenant.is_none() || self.tenant() == tenant
    }
}

/// A pattern that matches the topics whose policies `topics` have. Dead letters can have dead letters.
fn source_pattern(topics: &Topics) -> Pattern {
    let text = Name::in_key(topics.name().source_key());
    Pattern::parse("topic", text).unwrap_or_else(|_| Pattern::of_name(text))
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.text)?;
        self.tenant.iter().try_for_each(|tenant| write!(f, " of tenant {tenant:?}"))
    }
}

impl Policies {
    /// The policies of a broker without a policy file.
    pub fn without_tables(default: Config) -> Self {
        Self { default, tables: Vec::new() }
    }

    /// Refuses tables that cannot work, whatever the data directory holds.
    pub fn check(&self) -> Result<(), String> {
        if self.tables.len() > POLICIES_MAX {
            return Err(format!("there may be at most {POLICIES_MAX} tables"));
        }
        for (index, Policy { scope, config }) in self.tables.iter().enumerate() {
            if let Some(earlier) = self.tables[..index].iter().find(|it| it.scope.includes(scope)) {
                let earlier = &earlier.scope;
                return Err(format!(
                    "the table for {scope} would never apply, since that for {earlier} comes first \
                     and matches all its topics"
                ));
            }
            if config.is_in_memory && config.mirroring.is_some() {
                return Err(format!(
                    "the table for {scope} cannot have storage = \"memory\", since a backend stores \
                     its topics"
                ));
            }
            if !config.is_in_memory && self.default.is_in_memory {
                return Err(format!(
                    "the table for {scope} cannot be on disk, since millrace.storage.type is memory"
                ));
            }
        }
        Ok(())
    }
}
