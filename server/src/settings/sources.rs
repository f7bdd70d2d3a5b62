//! The sources in which a key can be set, and their precedence.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use java_properties::{LineContent, PropertiesIter};

use super::references::{References, ResolvedValue};
use super::{SettingsError, lint, unknown};

const KAFKA_VARIABLES: &str = "MILLRACE_KAFKA_";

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
    /// Whether the value came from a file or a secret store, which makes it secret under any key.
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

    /// Replaces the references in the value.
    pub(super) fn resolved(self, references: &References) -> Result<Self, SettingsError> {
        match references.resolve(&self.value) {
            Ok(ResolvedValue { text, is_secret }) => Ok(Self { value: text, is_secret, ..self }),
            Err(problem) => Err(self.into_error(problem)),
        }
    }

    pub(super) fn into_error(self, problem: impl Into<String>) -> SettingsError {
        SettingsError::Unresolved { key: self.name, origin: self.origin, problem: problem.into() }
    }

    /// Strips quotes and a trailing comment if the value is invalid with them. If it is valid with
    /// them it is refused as ambiguous: they may be intended, and an earlier run may have created a
    /// folder of that name.
    pub(super) fn strip_quotes_and_comment(
        self,
        is_valid: impl Fn(&str) -> bool,
    ) -> Result<Self, SettingsError> {
        match lint::strip_quotes_and_comment(&self.value) {
            Some((_, problem)) if is_valid(&self.value) => Err(self.into_error(format!(
                "{problem}, or take the value from a variable, as ${{NAME}}, if it is meant so"
            ))),
            Some((value, _)) => Ok(Self { value: value.trim().to_owned(), ..self }),
            None if unknown::contains_security_key(&self.value) => Err(self.into_error(
                "its value holds another setting; look for a missing line break, or a final \\",
            )),
            None => Ok(self),
        }
    }

    pub(super) fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

/// The assignments that no key of the table has taken yet.
#[derive(Clone)]
pub(super) struct Sources {
    defines: Vec<Assignment>,
    env: BTreeMap<String, String>,
    path: Option<PathBuf>,
    file: Vec<Assignment>,
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Sources {
    pub(super) fn read(
        config: Option<&Path>,
        defines: &[String],
        env: BTreeMap<String, String>,
    ) -> Result<Self, SettingsError> {
        let defines = defines.iter().map(|define| read_define(define)).collect::<Result<_, _>>()?;
        let file = config.map(read_file).transpose()?.unwrap_or_default();
        Ok(Self { defines, env, path: config.map(Path::to_owned), file })
    }

    /// The same sources, with the file as it is now. A pipe can be read only once, so what it gave
    /// stays.
    pub(super) fn reread(&self) -> Result<Self, SettingsError> {
        let is_pipe = |path: &&Path| path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir());
        let file = self.path.as_deref().filter(|path| !is_pipe(path)).map(read_file).transpose()?;
        Ok(Self { file: file.unwrap_or_else(|| self.file.clone()), ..self.clone() })
    }

    pub(super) fn references(&self) -> References {
        References::new(self.env.clone())
    }

    /// Removes every assignment to `key` or its aliases, and returns the effective one: the last in
    /// the source of highest precedence.
    pub(super) fn take(&mut self, key: &str, aliases: &[&str]) -> Option<Assignment> {
        let matches = |assignment: &mut Assignment| {
            assignment.is_named(key) || aliases.iter().any(|alias| assignment.is_named(alias))
        };
        let from_defines = self.defines.extract_if(.., matches).last();
        let from_file = self.file.extract_if(.., matches).last();
        let from_env = self.take_variable(key);
        from_defines.or(from_env).or(from_file)
    }

    fn take_variable(&mut self, key: &str) -> Option<Assignment> {
        let variable = unknown::variable_of(key)?;
        // An empty variable counts as unset, so that a script which passes one on does not override
        // the file.
        let value = self.env.remove(&variable).filter(|value| !value.trim().is_empty())?;
        Some(Assignment::new(key, &value, Origin::Environment(variable)))
    }

    /// Returns the variables that are set, and belong neither to a key nor to the Kafka client.
    pub(super) fn remaining_variables(&self) -> impl Iterator<Item = &str> {
        let set = self.env.iter().filter(|(_, value)| !value.trim().is_empty());
        set.map(|(variable, _)| variable.as_str()).filter(|it| !it.starts_with(KAFKA_VARIABLES))
    }

    /// Returns the assignments that are left, lowest precedence first. Of the environment it
    /// includes only `MILLRACE_KAFKA_*`, since no other variable can be mapped back to a key.
    pub(super) fn into_remaining(self) -> impl Iterator<Item = Assignment> {
        let kafka =
            self.env.into_iter().filter(|(variable, _)| variable.starts_with(KAFKA_VARIABLES));
        let from_env = kafka.map(|(variable, value)| {
            Assignment::new(
                &variable.to_ascii_lowercase().replace('_', "."),
                &value,
                Origin::Environment(variable),
            )
        });
        self.file.into_iter().chain(from_env).chain(self.defines)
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
