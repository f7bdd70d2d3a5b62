//! What SIGHUP reads again: the access file, the keys that it points to, and the certificates.
//!
//! In a cluster, shared rules are added to those of the file. A copy in the data directory keeps them
//! in force after a start while the meta store is away.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use millrace_core::{Broker, EventBuf, Tenant};
use rustls::ServerConfig;

use crate::access::{self, Demand, Jwks, Keys, Policy, Source, Surroundings};
use crate::api::Failure;
use crate::settings::{References, Settings, read_text};
use crate::tls;

/// Whether there is a policy, and TLS, is fixed by the settings.
#[derive(Clone)]
pub(crate) struct Guards {
    pub(crate) policy: Option<Arc<Policy>>,
    pub(crate) tls: Option<Arc<ServerConfig>>,
    /// The last good reading of the policy's `[jwt] jwks`, if there has been one.
    pub(crate) key_set: Option<Arc<Keys>>,
    /// Counts the reloads, and the changes of the key set.
    pub(crate) edition: u64,
}

/// The guards in force. Each shard keeps a copy, and takes the lock only when the edition has changed.
pub(crate) struct InForce {
    edition: AtomicU64,
    held: Mutex<(Guards, Vec<Arc<Tenant>>)>,
    /// Held while files or keys are read and put in force, so that a slow reading cannot undo a later one.
    reading: Mutex<()>,
    pub(crate) key_demand: Demand,
}

fn surroundings(settings: &Settings) -> Surroundings {
    Surroundings {
        has_backend: settings.backend().is_some(),
        has_gateway_token: settings.mesh.has_a2a && settings.mesh.a2a_token.is_some(),
    }
}

/// A set that is new to the broker and has no key is a mistake. One that loses its keys has revoked them.
fn first_keys(jwks: &Jwks) -> Result<Arc<Keys>> {
    let keys = jwks.source.read()?;
    ensure!(keys.len() > 0, "[jwt] jwks has no RSA, EC or Ed25519 key for signatures");
    Ok(Arc::new(keys))
}

fn policy(settings: &Settings, references: &References) -> Result<Option<Arc<Policy>>> {
    let load = |path| {
        let shared = shared_rules(settings)?;
        access::load(path, &shared, references, surroundings(settings)).map(Arc::new)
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
    access::load(path, rules, references, surroundings(settings)).map(drop)
}

impl Guards {
    pub(crate) fn load(
        settings: &Settings,
        references: &References,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let policy = policy(settings, references)?;
        warnings.extend(policy.iter().flat_map(|policy| policy.warnings()));
        let key_set =
            match policy.as_ref().and_then(|it| it.jwks()).map(|it| (&it.source, first_keys(it))) {
                // The users of the file should not have to wait for another's server.
                Some((Source::Url(_), Err(error))) => {
                    warnings.push(format!("{error:#}; JWTs get 503 until that changes"));
                    None
                }
                other => other.map(|(_, keys)| keys).transpose()?,
            };
        Ok(Self { policy, key_set, tls: tls::load(settings, warnings)?, edition: 0 })
    }

    pub(crate) fn jwks(&self) -> Option<&Jwks> {
        self.policy.as_ref()?.jwks()
    }

    /// The key set for another policy: this one, unless that names another source.
    fn key_set_for(&self, policy: Option<&Policy>) -> Result<Option<Arc<Keys>>> {
        match policy.and_then(Policy::jwks) {
            Some(new) if self.jwks().is_some_and(|old| old.source == new.source) => {
                Ok(self.key_set.clone())
            }
            new => new.map(first_keys).transpose(),
        }
    }

    /// What only the server can judge of a publish: where it comes from, and its signatures.
    pub(crate) fn check_publish(
        &self,
        settings: &Settings,
        peer: SocketAddr,
        events: &[EventBuf],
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
        Self {
            edition: guards.edition.into(),
            held: Mutex::new((guards, tenants)),
            reading: Mutex::default(),
            key_demand: Demand::default(),
        }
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

    fn announce(&self, guards: &mut Guards) {
        guards.edition += 1;
        self.edition.store(guards.edition, Ordering::Release);
    }

    /// If the keys have changed, open connections are judged again, as after a reload.
    pub(crate) fn reread_keys(&self) -> Result<()> {
        let _reading = self.reading.lock().expect("nothing panics under the lock");
        let Some(keys) = self.get().jwks().map(|it| it.source.read()).transpose()? else {
            return Ok(());
        };
        let (guards, _) = &mut *self.held();
        if guards.key_set.as_deref() != Some(&keys) {
            tracing::info!(keys = keys.len(), "the keys of [jwt] jwks have changed");
            guards.key_set = Some(Arc::new(keys));
            self.announce(guards);
        }
        Ok(())
    }

    /// What cannot be read stays as it was, and does not hold up the other. Returns why.
    pub(crate) fn reload(
        &self,
        settings: &Settings,
        references: &References,
        broker: &Broker,
    ) -> Vec<anyhow::Error> {
        let _reading = self.reading.lock().expect("nothing panics under the lock");
        let policy = policy(settings, references)
            .and_then(|policy| Ok((self.get().key_set_for(policy.as_deref())?, policy)));
        let tls = tls::load(settings, &mut Vec::new());
        let (guards, tenants) = &mut *self.held();
        if let Ok((_, Some(policy))) = &policy {
            policy.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
            *tenants = policy.set_quotas(broker, tenants);
        }
        let outcomes =
            [policy.map(|it| (guards.key_set, guards.policy) = it), tls.map(|it| guards.tls = it)];
        self.announce(guards);
        outcomes.into_iter().filter_map(Result::err).collect()
    }
}
