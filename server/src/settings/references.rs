//! Resolves references in values: `${VAR}`, `${VAR, default}`, `file:PATH` and the ARN of an AWS
//! secret.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use super::{lint, read_text};

/// The variables that values may refer to.
#[derive(Clone)]
pub(crate) struct References {
    variables: BTreeMap<String, String>,
    /// The variables that some value has referred to.
    used: Arc<Mutex<BTreeSet<String>>>,
}

/// A value with its references replaced. Not `Debug`, since it may be a secret.
pub(crate) struct ResolvedValue {
    pub(crate) text: String,
    /// Whether the text came from a file or from AWS Secrets Manager.
    pub(crate) is_secret: bool,
}

impl References {
    pub(crate) fn new(variables: BTreeMap<String, String>) -> Self {
        Self { variables, used: Arc::default() }
    }

    fn used(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.used.lock().expect("nothing panics under the lock")
    }

    pub(super) fn has_used(&self, variable: &str) -> bool {
        self.used().contains(variable)
    }

    /// Sets `${ENV}`.
    pub(super) fn set_environment(&mut self, name: String) {
        self.variables.insert("ENV".into(), name);
    }

    /// Replaces the references in `value`. The error message contains no secret.
    pub(crate) fn resolve(&self, value: &str) -> Result<ResolvedValue, String> {
        self.check_syntax(value).map_err(|problem| {
            format!(
                "{problem}; if the text is meant as it stands, write \\ before it in a rule, and \
                 elsewhere take it from a variable or a file"
            )
        })?;
        let text = self.expand(value)?;
        // A variable may hold a `file:` or ARN reference. What that yields is not resolved again.
        let secret = if let Some(path) = text.strip_prefix("file:") {
            lint::check_path(path)?;
            read_text(Path::new(path)).map_err(|error| format!("{error:#}"))?.trim().to_owned()
        } else if text.starts_with("arn:aws") {
            aws_secret(&text).map_err(|problem| format!("cannot get {text}: {problem}"))?
        } else {
            return Ok(ResolvedValue { text, is_secret: false });
        };
        // An empty token turns authentication off, which must not happen by accident.
        if secret.is_empty() {
            return Err(format!("{text} is empty"));
        }
        Ok(ResolvedValue { text: secret, is_secret: true })
    }

    /// Refuses a reference in another program's syntax, since the variable's name would then become
    /// the credential. The message names only a variable that is set: other text may be a password.
    fn check_syntax(&self, value: &str) -> Result<(), String> {
        const FORMS: [(&str, &str); 7] = [
            ("$", ""),
            ("$env:", ""),
            ("$Env:", ""),
            ("$(", ")"),
            ("{$", "}"),
            ("{{", "}}"),
            ("%", "%"),
        ];
        let is_name_char = |char: char| char.is_ascii_alphanumeric() || char == '_';
        let is_name = |name: &&str| {
            name.starts_with(|it: char| it.is_ascii_alphabetic()) && name.chars().all(is_name_char)
        };
        let whole = FORMS.iter().find_map(|(open, close)| {
            Some(value.trim().strip_prefix(open)?.strip_suffix(close)?.trim()).filter(is_name)
        });
        // Within other text a `$` is common, as in `$SYS/>` or a hash, so there the variable must be set.
        let within =
            value.match_indices('$').filter(|(at, _)| !value[..*at].ends_with(['\\', '$']));
        let within =
            within.filter_map(|(at, _)| value[at + 1..].split(|it| !is_name_char(it)).next());
        let within =
            within.filter(|name| name.len() > 1 && is_name(name) && name.to_uppercase() == *name);
        let is_file =
            value.get(..6).is_some_and(|it| it.eq_ignore_ascii_case("file:/") && it != "file:/");
        match whole.into_iter().chain(within).find(|name| self.variables.contains_key(*name)) {
            Some(name) => Err(format!("the variable ${name} is written ${{{name}}}")),
            None if whole.is_some() => {
                Err("a variable is written ${NAME}, and not as $NAME or the like".into())
            }
            None if is_file => Err("file: is written in lower case".into()),
            None => Ok(()),
        }
    }

    fn expand(&self, mut value: &str) -> Result<String, String> {
        let mut text = String::new();
        while let Some((before, after)) = value.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                text.extend([before, "${"]);
                value = after;
                continue;
            }
            let (reference, rest) = after
                .split_once('}')
                .ok_or("a ${ is never closed; write $${ for those characters")?;
            let (name, default) = match reference.split_once(',') {
                Some((name, default)) => (name.trim(), Some(default.trim())),
                None => (reference.trim(), None),
            };
            let found = self.variables.get(name).map(|it| it.trim()).filter(|it| !it.is_empty());
            self.used().extend(found.map(|_| name.to_owned()));
            let found = found.or(default).ok_or_else(|| match name {
                "ENV" => "${ENV} needs millrace.environment".to_owned(),
                _ => format!("the environment variable {name} is not set, or is empty"),
            })?;
            text.extend([before, found]);
            value = rest;
        }
        Ok(text + value)
    }
}

impl fmt::Debug for References {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("References").finish_non_exhaustive()
    }
}

#[cfg(feature = "aws")]
fn aws_secret(reference: &str) -> Result<String, String> {
    let secret = crate::aws::secret(reference).map_err(|error| format!("{error:#}"))?;
    Ok(secret.trim().to_owned())
}

#[cfg(not(feature = "aws"))]
fn aws_secret(_: &str) -> Result<String, String> {
    Err("this build was made without the feature aws".into())
}
