//! Values that point elsewhere: `${VAR}`, `${VAR, default}`, `file:PATH` and the ARN of an AWS secret.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::read_text;

/// The variables that values may refer to.
#[derive(Clone)]
pub(crate) struct References(BTreeMap<String, String>);

/// A value, with whatever it pointed to filled in. Not `Debug`.
pub(crate) struct Resolved {
    pub(crate) text: String,
    /// It came from a place where secrets are kept.
    pub(crate) is_secret: bool,
}

impl References {
    pub(crate) fn new(variables: BTreeMap<String, String>) -> Self {
        Self(variables)
    }

    /// Sets `${ENV}`.
    pub(super) fn name_environment(&mut self, name: String) {
        self.0.insert("ENV".into(), name);
    }

    /// The error says what is wrong, and holds no secret.
    pub(crate) fn resolve(&self, value: &str) -> Result<Resolved, String> {
        let text = self.expand(value)?;
        // What a variable holds may point elsewhere in turn, but no further.
        let secret = if let Some(path) = text.strip_prefix("file:") {
            read_text(Path::new(path)).map_err(|error| format!("{error:#}"))?.trim().to_owned()
        } else if text.starts_with("arn:aws") {
            aws_secret(&text).map_err(|problem| format!("cannot get {text}: {problem}"))?
        } else {
            return Ok(Resolved { text, is_secret: false });
        };
        // An empty token would be no token, and that must not happen by accident.
        if secret.is_empty() {
            return Err(format!("{text} is empty"));
        }
        Ok(Resolved { text: secret, is_secret: true })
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
            let found = self.0.get(name).map(|it| it.trim()).filter(|it| !it.is_empty());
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
    let secret = millrace_bridges::aws::secret(reference).map_err(|error| format!("{error:#}"))?;
    Ok(secret.trim().to_owned())
}

#[cfg(not(feature = "aws"))]
fn aws_secret(_: &str) -> Result<String, String> {
    Err("this build was made without the feature aws".into())
}
