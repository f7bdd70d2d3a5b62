//! What SIGHUP reads again: the access file and the certificates.
//!
//! In a cluster, shared rules are added to those of the file. A copy in the data directory keeps them
//! in force after a start while the meta store is away.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use millrace_core::{Broker, Draft, Tenant};
use rustls::ServerConfig;

use crate::access::{self, Policy};
use crate::api::Failure;
use crate::settings::{References, Settings, read_text};
use crate::tls;

/// Whether each is present is fixed by the settings.
#[derive(Clone)]
pub(crate) struct Guards {
    pub(crate) policy: Option<Arc<Policy>>,
    pub(crate) tls: Option<Arc<ServerConfig>>,
    /// Counts the reloads.
    pub(crate) edition: u64,
}

/// The guards in force. Each shard keeps a copy, and takes the lock only when the edition has changed.
pub(crate) struct InForce {
    edition: AtomicU64,
    held: Mutex<(Guards, Vec<Arc<Tenant>>)>,
}

fn policy(settings: &Settings, references: &References) -> Result<Option<Arc<Policy>>> {
    let load = |path| {
        let shared = shared_rules(settings)?;
        access::load(path, &shared, references, settings.backend().is_some()).map(Arc::new)
    };
    settings.access_file.as_deref().map(load).transpose()
}

fn shared_rules_path(settings: &Settings) -> PathBuf {
    settings.data_dir.join("shared-rules.toml")
}

fn shared_rules(settings: &Settings) -> Result<String> {
    let path = Some(shared_rules_path(settings)).filter(|path| path.exists());
    Ok(path.as_deref().map(read_text).transpose()?.unwrap_or_default())
}

pub(crate) fn check_shared_rules(
    settings: &Settings,
    references: &References,
    rules: &str,
) -> Result<()> {
    let path = settings
        .access_file
        .as_deref()
        .context("shared rules need the users of a millrace.access.file")?;
    access::load(path, rules, references, true).map(drop)
}

impl Guards {
    pub(crate) fn load(
        settings: &Settings,
        references: &References,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let policy = policy(settings, references)?;
        warnings.extend(policy.iter().flat_map(|policy| policy.warnings()));
        Ok(Self { policy, tls: tls::load(settings, warnings)?, edition: 0 })
    }

    /// What only the server can judge of a publish: where it comes from, and its signatures.
    pub(crate) fn check_publish(
        &self,
        settings: &Settings,
        peer: SocketAddr,
        events: &[Draft],
    ) -> Result<(), Failure> {
        let (allowed, address) = (&settings.publish_allow_from, peer.ip().to_canonical());
        if !allowed.is_empty() && !allowed.iter().any(|block| block.contains(&address)) {
            let message = format!("{address} is not in millrace.publish.allow.from");
            return Err(Failure::new(403, "address_not_allowed", message));
        }
        self.policy.iter().try_for_each(|policy| policy.check_signatures(events))
    }
}

impl InForce {
    pub(crate) fn new(guards: Guards, broker: &Broker) -> Self {
        let tenants =
            guards.policy.iter().flat_map(|policy| policy.set_quotas(broker, &[])).collect();
        Self { edition: guards.edition.into(), held: Mutex::new((guards, tenants)) }
    }

    fn held(&self) -> MutexGuard<'_, (Guards, Vec<Arc<Tenant>>)> {
        self.held.lock().expect("nothing panics under the lock")
    }

    pub(crate) fn get(&self) -> Guards {
        self.held().0.clone()
    }

    pub(crate) fn refresh(&self, copy: &mut Guards) {
        if self.edition.load(Ordering::Acquire) != copy.edition {
            *copy = self.get();
        }
    }

    pub(crate) fn share_rules(
        &self,
        settings: &Settings,
        references: &References,
        broker: &Broker,
        rules: &str,
    ) -> Result<()> {
        if shared_rules(settings).is_ok_and(|kept| kept == rules) {
            return Ok(());
        }
        check_shared_rules(settings, references, rules)?;
        let mut copy = tempfile::NamedTempFile::new_in(&settings.data_dir)?;
        copy.write_all(rules.as_bytes())?;
        copy.as_file().sync_all()?;
        copy.persist(shared_rules_path(settings))?;
        self.reload(settings, references, broker).pop().map_or(Ok(()), Err)
    }

    /// What cannot be read stays as it was, and does not hold up the other. Returns why.
    pub(crate) fn reload(
        &self,
        settings: &Settings,
        references: &References,
        broker: &Broker,
    ) -> Vec<anyhow::Error> {
        let (policy, tls) = (policy(settings, references), tls::load(settings, &mut Vec::new()));
        let (guards, tenants) = &mut *self.held();
        if let Ok(Some(policy)) = &policy {
            policy.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
            *tenants = policy.set_quotas(broker, tenants);
        }
        let outcomes = [policy.map(|it| guards.policy = it), tls.map(|it| guards.tls = it)];
        guards.edition += 1;
        self.edition.store(guards.edition, Ordering::Release);
        outcomes.into_iter().filter_map(Result::err).collect()
    }
}
