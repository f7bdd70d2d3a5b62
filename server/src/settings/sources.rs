//! The places where a key can be set, and which of them wins.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use java_properties::{LineContent, PropertiesIter};

use super::SettingsError;
use super::references::{References, Resolved};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// `-Dkey=value` on the command line.
    Define,
    /// The environment variable of this name.
    Environment(String),
    /// This line of a properties file.
    File(PathBuf, usize),
    /// Nowhere: the key was not set.
    Default,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Define => f.write_str("-D"),
            Self::Environment(variable) => write!(f, "environment variable {variable}"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Default => f.write_str("default"),
        }
    }
}

/// One `name=value`, with the name as its author spelled it. Not `Debug`: it may hold a secret.
#[derive(Clone)]
pub(super) struct Assignment {
    pub name: String,
    pub value: String,
    pub origin: Origin,
    /// Its value came from a place where secrets are kept, whatever its key.
    pub is_secret: bool,
}

impl Assignment {
    pub(super) fn new(name: &str, value: &str, origin: Origin) -> Self {
        Self {
            name: name.trim().to_owned(),
            value: value.trim().to_owned(),
            origin,
            is_secret: false,
        }
    }

    /// Fills in what its value points to.
    pub(super) fn resolved(self, references: &References) -> Result<Self, SettingsError> {
        match references.resolve(&self.value) {
            Ok(Resolved { text, is_secret }) => Ok(Self { value: text, is_secret, ..self }),
            Err(problem) => {
                Err(SettingsError::Unresolved { key: self.name, origin: self.origin, problem })
            }
        }
    }

    pub(super) fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

/// The assignments that no key has claimed yet.
#[derive(Clone)]
pub(super) struct Sources {
    defines: Vec<Assignment>,
    env: BTreeMap<String, String>,
    file: Vec<Assignment>,
}

impl Sources {
    pub(super) fn read(
        config: Option<&Path>,
        defines: &[String],
        env: BTreeMap<String, String>,
    ) -> Result<Self, SettingsError> {
        let defines = defines.iter().map(|define| read_define(define)).collect::<Result<_, _>>()?;
        let file = config.map(read_file).transpose()?.unwrap_or_default();
        Ok(Self { defines, env, file })
    }

    /// Claims every assignment to `key` or its aliases, and returns the one in force: the last in
    /// the strongest source.
    pub(super) fn claim(&mut self, key: &str, aliases: &[&str]) -> Option<Assignment> {
        let matches = |assignment: &mut Assignment| {
            assignment.is_named(key) || aliases.iter().any(|alias| assignment.is_named(alias))
        };
        let defined = self.defines.extract_if(.., matches).last();
        let filed = self.file.extract_if(.., matches).last();
        let exported = self.exported(key);
        defined.or(exported).or(filed)
    }

    /// Only names under our own prefixes are looked up: a variable such as `NAMESPACE` is most
    /// likely meant for another program.
    fn exported(&mut self, key: &str) -> Option<Assignment> {
        let variable = key.to_ascii_uppercase().replace('.', "_");
        if !variable.starts_with("MILLRACE_") && !variable.starts_with("EVENTMESH_") {
            return None;
        }
        // A script that passes on an unset variable must not turn off what the file asks for.
        let value = self.env.remove(&variable).filter(|value| !value.trim().is_empty())?;
        Some(Assignment::new(key, &value, Origin::Environment(variable)))
    }

    /// Weakest first. Of the environment, only the open-ended family of Kafka's keys can be known.
    pub(super) fn unclaimed(self) -> impl Iterator<Item = Assignment> {
        let kafka =
            self.env.into_iter().filter(|(variable, _)| variable.starts_with("MILLRACE_KAFKA_"));
        let exported = kafka.map(|(variable, value)| {
            Assignment::new(
                &variable.to_ascii_lowercase().replace('_', "."),
                &value,
                Origin::Environment(variable),
            )
        });
        self.file.into_iter().chain(exported).chain(self.defines)
    }
}

fn read_define(define: &str) -> Result<Assignment, SettingsError> {
    match define.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => {
            Ok(Assignment::new(name, value, Origin::Define))
        }
        _ => {
            // What follows a mistyped separator may be a secret.
            let key = define.chars().take_while(|&c| !matches!(c, ':' | ' ' | '=')).collect();
            Err(SettingsError::BadDefine { key })
        }
    }
}

fn read_file(path: &Path) -> Result<Vec<Assignment>, SettingsError> {
    let bytes =
        fs::read(path).map_err(|cause| SettingsError::Unreadable { path: path.into(), cause })?;
    let mut assignments = Vec::new();
    // The decoder honours a byte-order mark, and drops it.
    for line in PropertiesIter::new_with_encoding(bytes.as_slice(), encoding_rs::UTF_8) {
        let line = line.map_err(|cause| SettingsError::Malformed { path: path.into(), cause })?;
        if let LineContent::KVPair(name, value) = line.content() {
            let origin = Origin::File(path.into(), line.line_number());
            assignments.push(Assignment::new(name, value, origin));
        }
    }
    Ok(assignments)
}
