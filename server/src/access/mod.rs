//! The access policy: the users, keys and rules of the access file, and which user a credential
//! belongs to.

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
use millrace_core::{
    ApiError, Broker, Caller, ErrorCode, EventRef, EventRefs, Name, Quota, Rules, Tenant, Topics,
    Verb,
};
use millrace_frontend::{
    Credential, Digest, Grant, LoginAttempt, Principal, StoredIdentity, check_tenant, digest_of,
};
use percent_encoding::percent_decode;
use ring::hmac;
use x509_parser::prelude::{FromDer, X509Certificate};

pub(crate) use self::file::load;
pub(crate) use self::jwks::{Jwks, RefreshRequests, Source};
use self::jwt::{Bearer, Jwt};
pub(crate) use self::keys::Keys;
use self::passwords::Password;
pub(crate) use self::passwords::{PasswordCheck, Passwords};

const A2A_USER: &str = "a2a";

/// The contents of the access file at one reload.
pub(crate) struct AccessPolicy {
    users: Vec<User>,
    by_token: HashMap<Digest, usize>,
    by_name: HashMap<String, usize>,
    by_uid: HashMap<u32, usize>,
    jwt: Option<Jwt>,
    signature: Option<hmac::Key>,
    /// The rules by the tenant and the user that they are for, where `None` is everyone.
    rules: HashMap<(Option<String>, Option<String>), Arc<Rules>>,
    /// Every tenant that the file names.
    quotas: HashMap<String, Quota>,
    deployment: Deployment,
}

/// The settings that affect how the access file is applied.
#[derive(Clone, Copy, Default)]
pub(crate) struct Deployment {
    /// With a backend, every tenant must be named in the file. Otherwise others could reach its
    /// topics by their names in the backend.
    pub(crate) has_backend: bool,
    /// Whether `eventmesh.a2a.token` is set, which is a credential of the user `a2a`.
    pub(crate) has_a2a_token: bool,
}

struct User {
    name: Name,
    tenant: Option<String>,
    password: Option<Password>,
    /// Attributes that its certificate's subject must have, such as `CN=desk-a`.
    certificate: Vec<String>,
    /// Whether a JWT may name this user. Without this flag, whoever issues JWTs could take any
    /// user's rights.
    takes_jwt: bool,
}

/// Why a login did not succeed.
pub(crate) enum AccessError {
    Refused(ApiError),
    /// A password must first be checked against its hash, which is too slow for a shard.
    UncheckedPassword(PasswordCheck),
    /// The key set may have the token's key once it is read again. If not, this is the error.
    UnknownKey(ApiError),
}

impl From<ApiError> for AccessError {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

pub(crate) fn wrong_credential() -> ApiError {
    ApiError::unauthorized("the credential is not one that the broker knows")
}

fn no_credential(uid: Option<u32>) -> ApiError {
    ApiError::unauthorized(match uid {
        Some(uid) => format!("send a token, since no user of the access file has uid = {uid}"),
        None => {
            "send Authorization, access_token, or a client certificate that the access file names"
                .into()
        }
    })
}

/// What a login needs beside the policy.
pub(crate) struct LoginContext<'a> {
    pub(crate) broker: &'a Broker,
    pub(crate) passwords: &'a Passwords,
    pub(crate) key_set: Option<&'a Keys>,
    pub(crate) attempt: &'a LoginAttempt<'a>,
}

impl AccessPolicy {
    pub(crate) fn login(&self, cx: &LoginContext<'_>) -> Result<Principal, AccessError> {
        let user = match cx.attempt.credential {
            Credential::Query(token) => {
                return self.by_token(&Vec::from_iter(percent_decode(token)), cx);
            }
            Credential::Header(value) => {
                let (scheme, rest) =
                    value.split_at(value.iter().position(|byte| *byte == b' ').unwrap_or(0));
                match &*scheme.to_ascii_lowercase() {
                    b"basic" => {
                        let pair = STANDARD.decode(rest.trim_ascii()).unwrap_or_default();
                        let mut parts = pair.splitn(2, |byte| *byte == b':');
                        let login = parts.next().zip(parts.next());
                        login.map(|it| self.by_password(it, cx.passwords)).transpose()?.flatten()
                    }
                    // EventMesh's clients send a token without a scheme.
                    b"bearer" | b"" => return self.by_token(rest.trim_ascii(), cx),
                    _ => None,
                }
            }
            Credential::Pair(b"", token) => return self.by_token(token, cx),
            Credential::Pair(name, password) => self.by_password((name, password), cx.passwords)?,
            Credential::Absent => {
                let user = cx.attempt.certificate.and_then(|der| self.by_certificate(der));
                let by_uid = || Some(&self.users[*self.by_uid.get(&cx.attempt.uid?)?]);
                Some(user.or_else(by_uid).ok_or_else(|| no_credential(cx.attempt.uid))?)
            }
        };
        Ok(Principal::new(
            self.caller_of(user.ok_or_else(wrong_credential)?, cx.broker),
            cx.attempt.peer,
        ))
    }

    fn by_token(&self, token: &[u8], cx: &LoginContext<'_>) -> Result<Principal, AccessError> {
        if let Some(user) = self.by_token.get(&digest_of(token)) {
            return Ok(Principal::new(
                self.caller_of(&self.users[*user], cx.broker),
                cx.attempt.peer,
            ));
        }
        let jwt = self.jwt.as_ref().ok_or_else(wrong_credential)?;
        let Bearer { user, tenant, rules, grant } =
            jwt.verify(token, cx.key_set, cx.attempt.unix_ms)?;
        let tenant = self.tenant_of_bearer(user.as_str(), tenant).map_err(jwt::invalid_token)?;
        let caller = self.caller(&user, tenant, Some(rules), cx.broker);
        Ok(Principal { caller, grant: Some(Arc::new(grant)), peer: cx.attempt.peer })
    }

    /// Returns the tenant of a JWT with these claims, or why the file does not allow it. A rule
    /// without a tenant holds in all tenants, so a user's name is reserved in all of them.
    fn tenant_of_bearer(
        &self,
        sub: &str,
        claimed: Option<String>,
    ) -> Result<Option<String>, &'static str> {
        let user = self.by_name.get(sub).map(|user| &self.users[*user]);
        let is_a2a_user = sub == A2A_USER && self.deployment.has_a2a_token;
        if user.map_or(is_a2a_user, |user| !user.takes_jwt) {
            return Err(
                "its sub is a user who has a credential, and no jwt = true in the access file",
            );
        }
        match (user.and_then(|user| user.tenant.clone()), claimed) {
            (Some(own), Some(claimed)) if own != claimed => {
                Err("its tenant is not the one that the access file gives its user")
            }
            (None, Some(claimed))
                if self.deployment.has_backend && !self.quotas.contains_key(&claimed) =>
            {
                Err("the access file does not name the token's tenant")
            }
            (own, claimed) => Ok(own.or(claimed)),
        }
    }

    pub(crate) fn jwks(&self) -> Option<&Jwks> {
        self.jwt.as_ref()?.jwks()
    }

    /// The rights of a client that has sent `eventmesh.a2a.token`. The file need not declare its
    /// user.
    pub(crate) fn a2a_caller(&self, broker: &Broker) -> Caller {
        let name = Name::new("user", A2A_USER).expect("it is a name");
        let tenant = self.by_name.get(A2A_USER).and_then(|user| self.users[*user].tenant.clone());
        self.caller(&name, tenant, None, broker)
    }

    /// The present rights of a user who logged in earlier, unless the user or the token is no
    /// longer valid.
    pub(crate) fn restore(
        &self,
        identity: &StoredIdentity,
        broker: &Broker,
        unix_ms: u64,
    ) -> Option<Caller> {
        let (name, tenant) = (identity.user.as_ref()?, &identity.tenant);
        let Some(Grant { readable, expires_at }) = &identity.grant else {
            let user =
                self.users.iter().find(|it| it.name.as_str() == name && it.tenant == *tenant);
            return Some(self.caller_of(user?, broker));
        };
        let is_valid = self.jwt.is_some()
            && self.tenant_of_bearer(name, tenant.clone()).is_ok_and(|it| it == *tenant)
            && expires_at.is_none_or(|at| unix_ms < at);
        let rule = |it: &String| Some(jwt::allow_rule(Verb::Subscribe, Topics::parse(it).ok()?));
        let rules = readable.iter().map(rule).collect::<Option<_>>().filter(|_| is_valid)?;
        Some(self.caller(&Name::new("sub", name).ok()?, tenant.clone(), Some(rules), broker))
    }

    fn by_password(
        &self,
        (name, password): (&[u8], &[u8]),
        passwords: &Passwords,
    ) -> Result<Option<&User>, AccessError> {
        let (Ok(name), Ok(password)) = (str::from_utf8(name), str::from_utf8(password)) else {
            return Ok(None);
        };
        let Some(user) = self.by_name.get(name).map(|user| &self.users[*user]) else {
            return Ok(None);
        };
        let is_right = user.password.as_ref().map(|own| passwords.check(own, password)).transpose();
        Ok((is_right.map_err(AccessError::UncheckedPassword)? == Some(true)).then_some(user))
    }

    fn by_certificate(&self, der: &[u8]) -> Option<&User> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let registry = x509_parser::objects::oid_registry();
        let attributes = certificate.subject().iter_attributes().filter_map(|attribute| {
            let name = x509_parser::objects::oid2abbrev(attribute.attr_type(), registry).ok()?;
            Some(format!("{}={}", name.to_ascii_uppercase(), attribute.as_str().ok()?))
        });
        let subject: Vec<_> = attributes.collect();
        let candidates =
            self.users.iter().filter(|user| user.certificate.iter().all(|it| subject.contains(it)));
        candidates
            .rev()
            .max_by_key(|user| user.certificate.len())
            .filter(|user| !user.certificate.is_empty())
    }

    fn caller_of(&self, user: &User, broker: &Broker) -> Caller {
        self.caller(&user.name, user.tenant.clone(), None, broker)
    }

    fn caller(
        &self,
        user: &Name,
        tenant: Option<String>,
        own: Option<Rules>,
        broker: &Broker,
    ) -> Caller {
        let tenants = [None, Some(tenant.clone().unwrap_or_default())];
        let scopes = tenants
            .into_iter()
            .flat_map(|it| [(it.clone(), None), (it, Some(user.as_str().to_owned()))]);
        let rules = scopes.filter_map(|scope| self.rules.get(&scope).cloned());
        let rules = rules.chain(own.map(Arc::new)).collect();
        Caller::user(user, tenant.map(|name| broker.tenant(&name)), rules)
    }

    /// Warns of rules for names that no user has. Without JWTs, such a name is most likely
    /// misspelt.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let users = self.rules.keys().filter_map(|(_, user)| user.as_ref());
        let users = users.filter(|name| *name != A2A_USER && !self.by_name.contains_key(*name));
        let in_use = HashSet::from_iter(self.users.iter().filter_map(|user| user.tenant.as_ref()));
        let tenants =
            self.rules.keys().filter_map(|(tenant, _)| tenant.as_ref()).chain(self.quotas.keys());
        let tenants = tenants.filter(|name| !name.is_empty() && !in_use.contains(name));
        let unknown = users.map(|name| ("user", name)).chain(tenants.map(|name| ("tenant", name)));
        let unknown = unknown.filter(|_| self.jwt.is_none()).sorted().dedup();
        unknown
            .map(|(kind, name)| {
                format!("the access file names the {kind} {name:?}, which no [[user]] has")
            })
            .collect()
    }

    /// Applies the file's quotas, and lifts those of the `earlier` tenants that it no longer names.
    /// Returns the tenants that it names, which keep their quotas for as long as the caller holds
    /// them.
    pub(crate) fn set_quotas(&self, broker: &Broker, earlier: &[Arc<Tenant>]) -> Vec<Arc<Tenant>> {
        let named: Vec<_> = self.quotas.keys().map(|name| broker.tenant(name)).collect();
        for tenant in earlier.iter().chain(&named) {
            tenant.set_quota(self.quotas.get(tenant.name()).copied().unwrap_or_default());
        }
        named
    }

    /// EventMesh's signature covers `id`, `source` and `type`, and neither the topic nor the data.
    pub(crate) fn check_signatures(&self, mut events: EventRefs<'_>) -> Result<(), ApiError> {
        let Some(key) = &self.signature else { return Ok(()) };
        let is_signed = |event: EventRef<'_>| {
            let text = |name| event.text_attribute(name).unwrap_or_default();
            let signed = [text("id"), text("source"), text("type")].join("|");
            const_hex::decode(text("emsignature"))
                .is_ok_and(|tag| hmac::verify(key, signed.as_bytes(), &tag).is_ok())
        };
        if events.all(is_signed) {
            Ok(())
        } else {
            Err(ApiError::new(ErrorCode::BadSignature, "emsignature is missing or wrong"))
        }
    }
}
