//! The broker's settings. `-D` overrides the environment, which overrides the properties file,
//! which overrides the defaults.
//!
//! `table`, `gateway` and `cluster` declare each key once. The struct, its parser and the report
//! are generated from that, and tests compare the docs and the sample file with it. No key is
//! ignored quietly: it takes effect, gives a warning, or stops the broker from starting.

mod backend;
mod choices;
mod cluster;
mod declare;
mod error;
mod files;
mod gateway;
mod key;
pub(crate) mod lint;
mod references;
mod resolver;
pub(crate) mod shared;
mod sources;
mod syntax;
mod table;
#[cfg(test)]
mod tests;
mod unknown;
mod unused;

use std::collections::BTreeMap;
use std::path::Path;

pub(crate) use backend::KafkaClient;
pub(crate) use choices::{BackendKind, Driver, LogFormat, Storage};
pub(crate) use error::SettingsError;
pub(crate) use files::{read_bytes, read_text};
pub(crate) use references::References;
use resolver::{ResolvedKey, Resolver};
pub(crate) use sources::Origin;
use sources::Sources;
pub(crate) use syntax::{Syntax, one_of, parse_cores, parse_duration, parse_size};
pub(crate) use table::Settings;
pub(crate) use unknown::nearest;

/// The validated settings, with their warnings and the origin of each value.
#[derive(Debug)]
pub(crate) struct LoadedSettings {
    /// The effective values.
    pub settings: Settings,
    /// One line for each key that was set and has no effect.
    pub warnings: Vec<String>,
    /// The Kafka client's properties. Empty unless Kafka is the backend.
    pub kafka_client: KafkaClient,
    /// Resolves the references in the access file and the policy file, which are read later.
    pub references: References,
    sources: Sources,
    keys: Vec<ResolvedKey>,
    /// Environment variables that look like a misspelled key, each with its warning.
    unknown_variables: Vec<(String, String)>,
}

/// Returns the message of the first pair whose condition holds, as an error.
fn check_conflicts(conflicts: &[(bool, &str)]) -> Result<(), SettingsError> {
    match conflicts.iter().find(|(is_conflict, _)| *is_conflict) {
        Some((_, message)) => Err(SettingsError::Conflict((*message).into())),
        None => Ok(()),
    }
}

/// Reads and validates the settings. Each of `defines` is `key=value`.
pub(crate) fn load(
    config: Option<&Path>,
    defines: &[String],
    env: BTreeMap<String, String>,
) -> Result<LoadedSettings, SettingsError> {
    resolve(Sources::read(config, defines, env)?)
}

fn resolve(sources: Sources) -> Result<LoadedSettings, SettingsError> {
    let mut resolver = Resolver::new(sources)?;
    let settings = Settings::resolve(&mut resolver)?;
    settings.check_build()?;
    settings.check_backend()?;
    settings.check_cluster()?;
    resolver.finish(settings)
}

impl Settings {
    pub(crate) fn is_in_memory(&self) -> bool {
        self.storage == Storage::Memory
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls_cert.is_some() || self.tls_keystore.is_some()
    }

    /// Refuses settings that need a Cargo feature which this build lacks.
    fn check_build(&self) -> Result<(), SettingsError> {
        let features = [
            ("grpc", cfg!(feature = "grpc"), self.gateway.grpc_port.is_some()),
            ("otlp", cfg!(feature = "otlp"), self.otlp_grpc.is_some() || self.otlp_http.is_some()),
        ];
        match features.into_iter().find(|(_, is_built, is_wanted)| *is_wanted && !is_built) {
            Some((name, ..)) => Err(SettingsError::Conflict(format!(
                "the settings ask for {name}, but this build was made without that feature"
            ))),
            None => Ok(()),
        }
    }

    /// The URL that subscribers are given as `instanceUrl`.
    pub(crate) fn advertised_url(&self) -> Option<String> {
        let scheme = if self.has_tls() { "https" } else { "http" };
        Some(format!("{scheme}://{}{}", self.advertised_addr.as_ref()?, self.context_path))
    }
}

impl LoadedSettings {
    /// Reads the settings again. Only the keys that reload get their new values. Returns those
    /// settings, and the other keys that have changed.
    pub(crate) fn reload(&self) -> Result<(Self, Vec<&'static str>), SettingsError> {
        let (new, mut settings) = (resolve(self.sources.reread()?)?, self.settings.clone());
        let mut awaiting_restart = Vec::new();
        settings.reload(&new.settings, &mut awaiting_restart);
        if new.kafka_client.properties() != self.kafka_client.properties() {
            awaiting_restart.push("a property of the Kafka client");
        }
        let (kafka_client, references) = (self.kafka_client.clone(), self.references.clone());
        Ok((Self { settings, kafka_client, references, ..new }, awaiting_restart))
    }

    /// Adds a warning for each unknown variable that no value refers to. Call it after reading the
    /// access file, whose values may refer to variables too.
    pub(crate) fn warn_of_unknown_variables(&mut self) {
        let unused =
            self.unknown_variables.drain(..).filter(|(it, _)| !self.references.has_used(it));
        self.warnings.extend(unused.map(|(_, warning)| warning));
    }

    /// Whether a source sets the key, even if only to its default.
    pub(crate) fn is_set(&self, name: &str) -> bool {
        self.keys.iter().find(|it| it.key.name == name).expect("the key is in the table").is_set
    }

    /// Renders one line for each key, with its value and origin. Secrets are masked.
    pub(crate) fn render(&self) -> String {
        let keys = self.keys.iter().map(|resolved| {
            (format!("{}={}", resolved.key.name, resolved.shown), resolved.origin.clone())
        });
        let lines = keys.chain(self.kafka_client.shown());
        lines.map(|(assignment, origin)| format!("{assignment:<48} # {origin}\n")).collect()
    }
}
