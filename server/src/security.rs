//! What SIGHUP reloads: the access file, the keys that it points to, and the certificates.
//!
//! In a cluster, shared rules are added to those of the file. A copy in the data directory keeps
//! them in force after a start while the meta store is unreachable.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use millrace_core::{ApiError, Broker, Caller, ErrorCode, EventRefs, Tenant};
use millrace_frontend::{CheckDone, LoginAttempt, LoginError, Policy, Principal, StoredIdentity};
use rustls::ServerConfig;

use crate::access::{
    self, AccessError, AccessPolicy, Deployment, Jwks, Keys, LoginContext, Passwords,
    RefreshRequests, Source, wrong_credential,
};
use crate::settings::{References, Settings, read_text};
use crate::tls;

/// The policy, keys and certificates at one moment. A reload never adds or removes the policy or
/// TLS, since the settings decide those.
#[derive(Clone)]
pub(crate) struct Security {
    pub(crate) policy: Option<Arc<AccessPolicy>>,
    pub(crate) tls: Option<Arc<ServerConfig>>,
    /// The last key set that was read from the policy's `[jwt] jwks` without an error.
    pub(crate) key_set: Option<Arc<Keys>>,
    /// Counts the reloads, and the changes of the key set.
    pub(crate) version: u64,
}

/// The [`Security`] in force. Each thread keeps a copy, and takes the lock only when the version
/// has changed.
pub(crate) struct SharedSecurity {
    version: AtomicU64,
    current: Mutex<(Security, Vec<Arc<Tenant>>)>,
    /// Held while files or keys are read and applied, so that a slow read cannot undo a later one.
    reading: Mutex<()>,
    pub(crate) key_refreshes: RefreshRequests,
    passwords: Passwords,
    broker: Arc<Broker>,
}

fn deployment(settings: &Settings) -> Deployment {
    Deployment {
        has_backend: settings.backend().is_some(),
        has_a2a_token: settings.gateway.has_a2a && settings.gateway.a2a_token.is_some(),
    }
}

/// Reads a key set that is new to the broker. It is a mistake if that has no key, whereas a set
/// that loses its keys later has revoked them.
fn first_keys(jwks: &Jwks) -> Result<Arc<Keys>> {
    let keys = jwks.source.read()?;
    ensure!(keys.len() > 0, "[jwt] jwks has no RSA, EC or Ed25519 key for signatures");
    Ok(Arc::new(keys))
}

fn policy(settings: &Settings, references: &References) -> Result<Option<Arc<AccessPolicy>>> {
    let load = |path| {
        let shared = shared_rules(settings)?;
        access::load(path, &shared, references, deployment(settings)).map(Arc::new)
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
    access::load(path, rules, references, deployment(settings)).map(drop)
}

impl Security {
    pub(crate) fn load(
        settings: &Settings,
        references: &References,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let policy = policy(settings, references)?;
        warnings.extend(policy.iter().flat_map(|policy| policy.warnings()));
        let key_set =
            match policy.as_ref().and_then(|it| it.jwks()).map(|it| (&it.source, first_keys(it))) {
                // The file's own users should not be locked out because the key server is down.
                Some((Source::Url(_), Err(error))) => {
                    warnings.push(format!("{error:#}; JWTs get 503 until that changes"));
                    None
                }
                other => other.map(|(_, keys)| keys).transpose()?,
            };
        Ok(Self { policy, key_set, tls: tls::load(settings, warnings)?, version: 0 })
    }

    pub(crate) fn jwks(&self) -> Option<&Jwks> {
        self.policy.as_ref()?.jwks()
    }

    /// Returns the key set for a reloaded policy. That is the present one, unless the policy names
    /// another source.
    fn key_set_for(&self, policy: Option<&AccessPolicy>) -> Result<Option<Arc<Keys>>> {
        match policy.and_then(AccessPolicy::jwks) {
            Some(new) if self.jwks().is_some_and(|old| old.source == new.source) => {
                Ok(self.key_set.clone())
            }
            new => new.map(first_keys).transpose(),
        }
    }
}

impl SharedSecurity {
    pub(crate) fn start(security: Security, broker: &Arc<Broker>) -> io::Result<Arc<Self>> {
        let tenants =
            security.policy.iter().flat_map(|policy| policy.set_quotas(broker, &[])).collect();
        Ok(Arc::new(Self {
            version: security.version.into(),
            current: Mutex::new((security, tenants)),
            reading: Mutex::default(),
            key_refreshes: RefreshRequests::default(),
            passwords: Passwords::start()?,
            broker: Arc::clone(broker),
        }))
    }

    /// Returns a copy of the policy for one thread, if the broker has an access file.
    pub(crate) fn policy(self: &Arc<Self>) -> Option<Box<dyn Policy>> {
        let copy = self.get();
        copy.policy.is_some().then(|| Box::new(PolicyCopy { shared: Arc::clone(self), copy }) as _)
    }

    fn current(&self) -> MutexGuard<'_, (Security, Vec<Arc<Tenant>>)> {
        self.current.lock().expect("nothing panics under the lock")
    }

    pub(crate) fn get(&self) -> Security {
        self.current().0.clone()
    }

    pub(crate) fn refresh(&self, copy: &mut Security) {
        if self.version.load(Ordering::Acquire) != copy.version {
            *copy = self.get();
        }
    }

    pub(crate) fn share_rules(
        &self,
        settings: &Settings,
        references: &References,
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
        self.reload(settings, references).pop().map_or(Ok(()), Err)
    }

    fn bump_version(&self, security: &mut Security) {
        security.version += 1;
        self.version.store(security.version, Ordering::Release);
    }

    /// Reads the key set again. If it has changed, open connections log in again, as after a
    /// reload.
    pub(crate) fn reread_keys(&self) -> Result<()> {
        let _reading = self.reading.lock().expect("nothing panics under the lock");
        let Some(keys) = self.get().jwks().map(|it| it.source.read()).transpose()? else {
            return Ok(());
        };
        let (security, _) = &mut *self.current();
        if security.key_set.as_deref() != Some(&keys) {
            tracing::info!(keys = keys.len(), "the keys of [jwt] jwks have changed");
            security.key_set = Some(Arc::new(keys));
            self.bump_version(security);
        }
        Ok(())
    }

    /// Reloads the access file and the certificates. If one cannot be read it stays as it was, and
    /// the other is still applied. Returns the errors.
    pub(crate) fn reload(
        &self,
        settings: &Settings,
        references: &References,
    ) -> Vec<anyhow::Error> {
        let _reading = self.reading.lock().expect("nothing panics under the lock");
        let policy = policy(settings, references)
            .and_then(|policy| Ok((self.get().key_set_for(policy.as_deref())?, policy)));
        let tls = tls::load(settings, &mut Vec::new());
        let (security, tenants) = &mut *self.current();
        if let Ok((_, Some(policy))) = &policy {
            policy.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
            *tenants = policy.set_quotas(&self.broker, tenants);
        }
        let results = [
            policy.map(|it| (security.key_set, security.policy) = it),
            tls.map(|it| security.tls = it),
        ];
        self.bump_version(security);
        results.into_iter().filter_map(Result::err).collect()
    }
}

/// One thread's copy of the access policy, for its authenticator.
struct PolicyCopy {
    shared: Arc<SharedSecurity>,
    copy: Security,
}

impl PolicyCopy {
    fn policy(&self) -> &AccessPolicy {
        self.copy.policy.as_ref().expect("a reload never removes the policy")
    }
}

impl Policy for PolicyCopy {
    fn refresh(&mut self) -> u64 {
        self.shared.refresh(&mut self.copy);
        self.copy.version
    }

    fn login(&self, attempt: &LoginAttempt<'_>) -> Result<Principal, LoginError> {
        let SharedSecurity { broker, passwords, .. } = &*self.shared;
        let cx = LoginContext { broker, passwords, key_set: self.copy.key_set.as_deref(), attempt };
        self.policy().login(&cx).map_err(|error| {
            let shared = Arc::clone(&self.shared);
            match error {
                AccessError::Refused(error) => LoginError::Refused(error),
                AccessError::UncheckedPassword(check) => {
                    let start = move |done: CheckDone| {
                        let report = |is_right| {
                            done(if is_right { Ok(()) } else { Err(wrong_credential()) })
                        };
                        let is_queued = shared.passwords.verify(check, report);
                        let message = "too many passwords wait to be checked";
                        is_queued
                            .then_some(())
                            .ok_or_else(|| ApiError::new(ErrorCode::Overloaded, message))
                    };
                    LoginError::Pending(wrong_credential(), Box::new(start))
                }
                AccessError::UnknownKey(error) => {
                    let if_not_queued = error.clone();
                    let start = move |done: CheckDone| {
                        shared
                            .key_refreshes
                            .request(|| done(Ok(())))
                            .then_some(())
                            .ok_or(if_not_queued)
                    };
                    LoginError::Pending(error, Box::new(start))
                }
            }
        })
    }

    fn a2a_caller(&self) -> Caller {
        self.policy().a2a_caller(&self.shared.broker)
    }

    fn restore(&self, identity: &StoredIdentity, unix_ms: u64) -> Option<Caller> {
        self.policy().restore(identity, &self.shared.broker, unix_ms)
    }

    fn check_signatures(&self, events: EventRefs<'_>) -> Result<(), ApiError> {
        self.policy().check_signatures(events)
    }
}
