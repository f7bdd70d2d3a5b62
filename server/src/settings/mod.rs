//! The broker's settings, from `-D`, the environment, a properties file and the defaults, in that
//! order.
//!
//! `table` declares each key once; the struct, its parser and the report all come from there, and
//! tests hold the docs and the sample file to it. Nothing is ignored quietly: a key takes effect,
//! gives a warning or stops the start.

mod error;
mod key;
mod resolver;
mod sources;
mod syntax;
mod table;
#[cfg(test)]
mod tests;
mod unsupported;

use std::path::Path;

pub(crate) use error::SettingsError;
use resolver::{Resolver, Row};
pub(crate) use sources::Origin;
use sources::Sources;
pub(crate) use table::{Driver, LogFormat, Settings, Storage};

/// Checked settings, and what an operator should know about them.
#[derive(Debug)]
pub(crate) struct Loaded {
    /// The values in force.
    pub settings: Settings,
    /// One line for each key that was set and has no effect.
    pub warnings: Vec<String>,
    rows: Vec<Row>,
}

/// Reads and checks the settings. Each of `defines` is `key=value`; `env` looks up one variable.
pub(crate) fn load(
    config: Option<&Path>,
    defines: &[String],
    env: impl Fn(&str) -> Option<String>,
) -> Result<Loaded, SettingsError> {
    let mut resolver = Resolver::new(Sources::read(config, defines, &env)?);
    let settings = Settings::resolve(&mut resolver)?;
    let (rows, warnings) = resolver.finish()?;
    Ok(Loaded { settings, warnings, rows })
}

impl Loaded {
    /// One line for each key, with its value and origin. Secrets are masked.
    pub(crate) fn render(&self) -> String {
        let line = |row: &Row| {
            let assignment = format!("{}={}", row.key.name, row.shown);
            format!("{assignment:<48} # {}\n", row.origin)
        };
        self.rows.iter().map(line).collect()
    }
}
