//! Turns credentials into callers, by the access file. What a caller may then do is the core's to decide.

mod file;
mod jwks;
mod jwt;
mod keys;
mod passwords;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use millrace_bridges::eventmesh::{Badge, Grant};
use millrace_core::{Broker, Caller, EventBuf, Name, Quota, Rules, Tenant, Topics, Verb};
use percent_encoding::percent_decode;
use ring::{digest, hmac};
use x509_parser::prelude::{FromDer, X509Certificate};

pub(crate) use self::file::load;
pub(crate) use self::jwks::{Demand, Jwks, Source};
use self::jwt::{Bearer, Jwt};
pub(crate) use self::keys::Keys;
use self::passwords::Password;
pub(crate) use self::passwords::{Challenge, Passwords};
use crate::api::Failure;

const GATEWAY_USER: &str = "a2a";

/// Secrets are compared as these, so the time that it takes says nothing about them.
type Digest = [u8; 32];

fn digest_of(secret: &[u8]) -> Digest {
    digest::digest(&digest::SHA256, secret).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// What a request shows for itself. Not `Debug`.
#[derive(Clone, Copy)]
pub(crate) enum Credential<B> {
    /// The value of `Authorization`.
    Header(B),
    /// That of `access_token`, still percent-encoded.
    Query(B),
    /// The user and the password of EventMesh's 1.x clients. A password without a user is a token.
    Pair(B, B),
    /// At most the connection's certificate.
    Absent,
}

impl<B: AsRef<[u8]>> Credential<B> {
    pub(crate) fn map<'a, C>(&'a self, convert: impl Fn(&'a [u8]) -> C) -> Credential<C> {
        match self {
            Self::Header(bytes) => Credential::Header(convert(bytes.as_ref())),
            Self::Query(bytes) => Credential::Query(convert(bytes.as_ref())),
            Self::Pair(user, password) => {
                Credential::Pair(convert(user.as_ref()), convert(password.as_ref()))
            }
            Self::Absent => Credential::Absent,
        }
    }

    /// Whether it is a header with this token. Digests hide the token's length too.
    pub(crate) fn bears(&self, token: &str) -> bool {
        let Self::Header(value) = self else { return false };
        let (scheme, given) = value.as_ref().split_at_checked("bearer ".len()).unwrap_or_default();
        scheme.eq_ignore_ascii_case(b"bearer ")
            && constant_time_eq::constant_time_eq(
                &digest_of(given.trim_ascii()),
                &digest_of(token.as_bytes()),
            )
    }

    pub(crate) fn is(&self, other: Credential<&[u8]>) -> bool {
        match (self, other) {
            (Self::Header(one), Credential::Header(other))
            | (Self::Query(one), Credential::Query(other)) => {
                constant_time_eq::constant_time_eq(one.as_ref(), other)
            }
            (Self::Pair(user, one), Credential::Pair(name, other)) => {
                user.as_ref() == name && constant_time_eq::constant_time_eq(one.as_ref(), other)
            }
            (one, other) => matches!((one, other), (Self::Absent, Credential::Absent)),
        }
    }
}

/// One reading of the access file.
pub(crate) struct Policy {
    users: Vec<User>,
    by_token: HashMap<Digest, usize>,
    by_name: HashMap<String, usize>,
    jwt: Option<Jwt>,
    signature: Option<hmac::Key>,
    /// By whom they are for, where `None` is everyone: a tenant, and a user.
    rules: HashMap<(Option<String>, Option<String>), Arc<Rules>>,
    /// Every tenant that the file names.
    quotas: HashMap<String, Quota>,
    surroundings: Surroundings,
}

/// What the settings add to the access file.
#[derive(Clone, Copy, Default)]
pub(crate) struct Surroundings {
    /// A tenant must then be named in the file, or its topics could be reached by their names there.
    pub(crate) has_backend: bool,
    /// It is a credential of the user `a2a`.
    pub(crate) has_gateway_token: bool,
}

struct User {
    name: Name,
    tenant: Option<String>,
    password: Option<Password>,
    /// Attributes that its certificate's subject must have, such as `CN=desk-a`.
    certificate: Vec<String>,
    /// Whether a JWT may name it. Otherwise whoever issues those could take any user's rights.
    takes_jwt: bool,
}

pub(crate) struct Login {
    pub(crate) caller: Caller,
    /// In Unix milliseconds.
    pub(crate) expires_at: Option<u64>,
    /// Present for a JWT.
    pub(crate) grant: Option<Arc<Grant>>,
}

/// Why there is no login.
pub(crate) enum Hitch {
    Refused(Failure),
    /// A password must first be checked against its hash, which is too slow for a shard.
    Unverified(Challenge),
    /// The key set may have the token's key once it is read again. If not, this is the refusal.
    UnknownKey(Failure),
}

impl Hitch {
    /// For a login that cannot wait, or has waited already.
    pub(crate) fn into_failure(self) -> Failure {
        match self {
            Self::Refused(failure) | Self::UnknownKey(failure) => failure,
            Self::Unverified(_) => wrong_credential(),
        }
    }
}

impl From<Failure> for Hitch {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

pub(crate) fn wrong_credential() -> Failure {
    Failure::unauthorized("unauthorized", "the credential is not one that the broker knows")
}

fn no_credential() -> Failure {
    let message =
        "send Authorization, access_token, or a client certificate that the access file names";
    Failure::unauthorized("unauthorized", message)
}

/// What a login is judged by, beside the policy.
pub(crate) struct Circumstances<'a> {
    pub(crate) broker: &'a Broker,
    pub(crate) passwords: &'a Passwords,
    pub(crate) key_set: Option<&'a Keys>,
    pub(crate) certificate: Option<&'a [u8]>,
    pub(crate) unix_ms: u64,
}

impl Policy {
    pub(crate) fn login(
        &self,
        credential: Credential<&[u8]>,
        given: &Circumstances<'_>,
    ) -> Result<Login, Hitch> {
        let user = match credential {
            Credential::Query(token) => {
                return self.by_token(&Vec::from_iter(percent_decode(token)), given);
            }
            Credential::Header(value) => {
                let (scheme, rest) =
                    value.split_at(value.iter().position(|byte| *byte == b' ').unwrap_or(0));
                match &*scheme.to_ascii_lowercase() {
                    b"basic" => {
                        let pair = STANDARD.decode(rest.trim_ascii()).unwrap_or_default();
                        let mut parts = pair.splitn(2, |byte| *byte == b':');
                        let login = parts.next().zip(parts.next());
                        login.map(|it| self.by_password(it, given.passwords)).transpose()?.flatten()
                    }
                    // EventMesh's clients send a token without a scheme.
                    b"bearer" | b"" => return self.by_token(rest.trim_ascii(), given),
                    _ => None,
                }
            }
            Credential::Pair(b"", token) => return self.by_token(token, given),
            Credential::Pair(name, password) => {
                self.by_password((name, password), given.passwords)?
            }
            Credential::Absent => {
                let user = given.certificate.and_then(|der| self.by_certificate(der));
                Some(user.ok_or_else(no_credential)?)
            }
        };
        Ok(self.login_of(user.ok_or_else(wrong_credential)?, given.broker))
    }

    fn by_token(&self, token: &[u8], given: &Circumstances<'_>) -> Result<Login, Hitch> {
        if let Some(user) = self.by_token.get(&digest_of(token)) {
            return Ok(self.login_of(&self.users[*user], given.broker));
        }
        let jwt = self.jwt.as_ref().ok_or_else(wrong_credential)?;
        let Bearer { user, tenant, rules, grant } =
            jwt.verify(token, given.key_set, given.unix_ms)?;
        let tenant = self.tenant_of_bearer(user.as_str(), tenant).map_err(jwt::refusal)?;
        let caller = self.caller(&user, tenant, Some(rules), given.broker);
        Ok(Login { caller, expires_at: grant.expires_at, grant: Some(Arc::new(grant)) })
    }

    /// The tenant of a JWT with these claims, unless the file has no place for it. A rule without a
    /// tenant holds in all of them, so a user's name is closed in all of them.
    fn tenant_of_bearer(
        &self,
        sub: &str,
        claimed: Option<String>,
    ) -> Result<Option<String>, &'static str> {
        let user = self.by_name.get(sub).map(|user| &self.users[*user]);
        let is_gateway = sub == GATEWAY_USER && self.surroundings.has_gateway_token;
        if user.map_or(is_gateway, |user| !user.takes_jwt) {
            return Err(
                "its sub is a user who has a credential, and no jwt = true in the access file",
            );
        }
        match (user.and_then(|user| user.tenant.clone()), claimed) {
            (Some(own), Some(claimed)) if own != claimed => {
                Err("its tenant is not the one that the access file gives its user")
            }
            (None, Some(claimed))
                if self.surroundings.has_backend && !self.quotas.contains_key(&claimed) =>
            {
                Err("the access file does not name the token's tenant")
            }
            (own, claimed) => Ok(own.or(claimed)),
        }
    }

    pub(crate) fn jwks(&self) -> Option<&Jwks> {
        self.jwt.as_ref()?.jwks()
    }

    /// For one who has shown `eventmesh.a2a.token`. The file need not have this user.
    pub(crate) fn login_to_gateway(&self, broker: &Broker) -> Login {
        let name = Name::new("user", GATEWAY_USER).expect("it is a name");
        let tenant =
            self.by_name.get(GATEWAY_USER).and_then(|user| self.users[*user].tenant.clone());
        Login { caller: self.caller(&name, tenant, None, broker), expires_at: None, grant: None }
    }

    /// The present rights of one who logged in earlier, unless their user or their token is gone.
    pub(crate) fn recall(&self, badge: &Badge, broker: &Broker, unix_ms: u64) -> Option<Caller> {
        let (name, tenant) = (badge.user.as_ref()?, &badge.tenant);
        let Some(Grant { readable, expires_at }) = &badge.grant else {
            let user =
                self.users.iter().find(|it| it.name.as_str() == name && it.tenant == *tenant);
            return Some(self.login_of(user?, broker).caller);
        };
        let is_valid = self.jwt.is_some()
            && self.tenant_of_bearer(name, tenant.clone()).is_ok_and(|it| it == *tenant)
            && expires_at.is_none_or(|at| unix_ms < at);
        let rule = |it: &String| Some(jwt::allowance(Verb::Subscribe, Topics::parse(it).ok()?));
        let rules = readable.iter().map(rule).collect::<Option<_>>().filter(|_| is_valid)?;
        Some(self.caller(&Name::new("sub", name).ok()?, tenant.clone(), Some(rules), broker))
    }

    fn by_password(
        &self,
        (name, password): (&[u8], &[u8]),
        passwords: &Passwords,
    ) -> Result<Option<&User>, Hitch> {
        let (Ok(name), Ok(password)) = (str::from_utf8(name), str::from_utf8(password)) else {
            return Ok(None);
        };
        let Some(user) = self.by_name.get(name).map(|user| &self.users[*user]) else {
            return Ok(None);
        };
        let is_right = user.password.as_ref().map(|own| passwords.check(own, password)).transpose();
        Ok((is_right.map_err(Hitch::Unverified)? == Some(true)).then_some(user))
    }

    fn by_certificate(&self, der: &[u8]) -> Option<&User> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let registry = x509_parser::objects::oid_registry();
        let attributes = certificate.subject().iter_attributes().filter_map(|attribute| {
            let name = x509_parser::objects::oid2abbrev(attribute.attr_type(), registry).ok()?;
            Some(format!("{}={}", name.to_ascii_uppercase(), attribute.as_str().ok()?))
        });
        let subject: Vec<_> = attributes.collect();
        let fitting =
            self.users.iter().filter(|user| user.certificate.iter().all(|it| subject.contains(it)));
        fitting
            .rev()
            .max_by_key(|user| user.certificate.len())
            .filter(|user| !user.certificate.is_empty())
    }

    fn login_of(&self, user: &User, broker: &Broker) -> Login {
        Login {
            caller: self.caller(&user.name, user.tenant.clone(), None, broker),
            expires_at: None,
            grant: None,
        }
    }

    fn caller(
        &self,
        user: &Name,
        tenant: Option<String>,
        own: Option<Rules>,
        broker: &Broker,
    ) -> Caller {
        let tenants = [None, Some(tenant.clone().unwrap_or_default())];
        let audiences = tenants
            .into_iter()
            .flat_map(|it| [(it.clone(), None), (it, Some(user.as_str().to_owned()))]);
        let rules = audiences.filter_map(|audience| self.rules.get(&audience).cloned());
        let rules = rules.chain(own.map(Arc::new)).collect();
        Caller::user(user, tenant.map(|name| broker.tenant(&name)), rules)
    }

    /// Without JWTs, a name that no user has is most likely misspelt.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let users = self.rules.keys().filter_map(|(_, user)| user.as_ref());
        let users = users.filter(|name| *name != GATEWAY_USER && !self.by_name.contains_key(*name));
        let in_use = HashSet::from_iter(self.users.iter().filter_map(|user| user.tenant.as_ref()));
        let tenants =
            self.rules.keys().filter_map(|(tenant, _)| tenant.as_ref()).chain(self.quotas.keys());
        let tenants = tenants.filter(|name| !name.is_empty() && !in_use.contains(name));
        let strays = users.map(|name| ("user", name)).chain(tenants.map(|name| ("tenant", name)));
        let strays = strays.filter(|_| self.jwt.is_none()).sorted().dedup();
        strays
            .map(|(kind, name)| {
                format!("the access file names the {kind} {name:?}, which no [[user]] has")
            })
            .collect()
    }

    /// Puts its quotas in force, and lifts those of `earlier` tenants. Returns the tenants that it names,
    /// which keep their quotas for as long as they are held.
    pub(crate) fn set_quotas(&self, broker: &Broker, earlier: &[Arc<Tenant>]) -> Vec<Arc<Tenant>> {
        let named: Vec<_> = self.quotas.keys().map(|name| broker.tenant(name)).collect();
        for tenant in earlier.iter().chain(&named) {
            tenant.set_quota(self.quotas.get(tenant.name()).copied().unwrap_or_default());
        }
        named
    }

    /// EventMesh's signature covers `id`, `source` and `type`, and neither the topic nor the data.
    pub(crate) fn check_signatures(&self, events: &[EventBuf]) -> Result<(), Failure> {
        let Some(key) = &self.signature else { return Ok(()) };
        let is_signed = |event: &EventBuf| {
            let text = |name| event.text_attribute(name).unwrap_or_default();
            let signed = [text("id"), text("source"), text("type")].join("|");
            const_hex::decode(text("emsignature"))
                .is_ok_and(|tag| hmac::verify(key, signed.as_bytes(), &tag).is_ok())
        };
        match events.iter().all(is_signed) {
            true => Ok(()),
            false => Err(Failure::unauthorized("bad_signature", "emsignature is missing or wrong")),
        }
    }
}

/// No tenant's name holds the separators of a backend's names, so none can begin another's topics there.
pub(crate) fn check_tenant(name: &str) -> Result<(), &'static str> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
    match name.len() <= 64 && name.bytes().all(is_legal) {
        true => Ok(()),
        false => Err("tenant must be up to 64 letters, digits, _ and -"),
    }
}
