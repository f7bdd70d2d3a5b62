//! JSON Web Tokens, which name their user and tenant and may bring rights of their own.

use std::fmt::Display;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Header, Validation};
use millrace_core::{ApiError, ErrorCode, Name, Rule, Rules, Topics, Verb};
use millrace_frontend::Grant;
use serde::Deserialize;
use serde_json::Value;

use super::{AccessError, Jwks, Keys, check_tenant, wrong_credential};

use crate::settings::lint;

pub(super) struct Jwt {
    signers: Signers,
    /// It lists no algorithms, because those depend on the key.
    validation: Validation,
}

/// Where the keys come from.
pub(super) enum Signers {
    Fixed(Keys),
    Published(Jwks),
}

/// The verified claims of a token.
pub(super) struct Bearer {
    pub(super) user: Name,
    pub(super) tenant: Option<String>,
    pub(super) rules: Rules,
    pub(super) grant: Grant,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    tenant: Option<String>,
    exp: Option<f64>,
    #[serde(default)]
    permissions: Permissions,
}

/// An unknown member is refused, because it may have been meant to take rights away.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Permissions {
    r#pub: Vec<String>,
    sub: Vec<String>,
    all: Vec<String>,
    watch: Vec<String>,
}

pub(super) fn invalid_token(problem: impl Display) -> ApiError {
    ApiError::unauthorized(format!("the token is refused: {problem}"))
}

pub(super) fn allow_rule(verb: Verb, topics: Topics) -> Rule {
    Rule { verb, topics, subject: None, allows: true, priority: 0 }
}

impl Jwt {
    pub(super) fn new(signers: Signers, issuer: Option<String>, audience: Option<String>) -> Self {
        let mut validation = Validation::default();
        validation.algorithms.clear();
        validation.required_spec_claims.clear();
        // The expiry is checked later, against the clock that also closes open connections.
        (validation.validate_exp, validation.validate_nbf) = (false, true);
        // A provider signs the tokens of all its applications with the keys that it publishes.
        validation.validate_aud = audience.is_some() || matches!(signers, Signers::Published(_));
        if let Some(issuer) = issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        if let Some(audience) = audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        Self { signers, validation }
    }

    pub(super) fn jwks(&self) -> Option<&Jwks> {
        match &self.signers {
            Signers::Fixed(_) => None,
            Signers::Published(jwks) => Some(jwks),
        }
    }

    /// Verifies a token. `key_set` is the last set that was read from [`Self::jwks`] without an
    /// error.
    pub(super) fn verify(
        &self,
        token: &[u8],
        key_set: Option<&Keys>,
        unix_ms: u64,
    ) -> Result<Bearer, AccessError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| wrong_credential())?;
        let keys = match (&self.signers, key_set) {
            (Signers::Fixed(keys), _) | (Signers::Published(_), Some(keys)) => keys,
            (Signers::Published(_), None) => {
                let message =
                    "the keys of [jwt] jwks could not be read yet; the broker's log says why";
                return Err(AccessError::UnknownKey(ApiError::new(
                    ErrorCode::KeysUnavailable,
                    message,
                )));
            }
        };
        match self.decode(token, &header, keys)? {
            Some(claims) => Ok(bearer(claims, unix_ms)?),
            None if self.jwks().is_some() && header.kid.is_some_and(|id| !keys.has_id(&id)) => {
                Err(AccessError::UnknownKey(invalid_token("[jwt] jwks has no key with its kid")))
            }
            None => Err(invalid_token("it is not signed with a key of the access file").into()),
        }
    }

    /// Returns the claims, or `None` if none of the keys has signed them.
    fn decode(
        &self,
        token: &[u8],
        header: &Header,
        keys: &Keys,
    ) -> Result<Option<Value>, ApiError> {
        let mut validation = self.validation.clone();
        validation.algorithms.push(header.alg);
        for key in keys.candidates(header) {
            let error = match jsonwebtoken::decode(token, key, &validation) {
                Ok(decoded) => return Ok(Some(decoded.claims)),
                Err(error) => error,
            };
            return Err(match error.kind() {
                ErrorKind::ImmatureSignature => invalid_token("it is not valid yet"),
                ErrorKind::InvalidAudience if validation.aud.is_none() => {
                    invalid_token("it has an aud, so [jwt] in the access file needs an audience")
                }
                ErrorKind::InvalidIssuer
                | ErrorKind::InvalidAudience
                | ErrorKind::MissingRequiredClaim(_) => {
                    invalid_token("its issuer or audience is not the access file's")
                }
                _ => continue,
            });
        }
        Ok(None)
    }
}

fn bearer(claims: Value, unix_ms: u64) -> Result<Bearer, ApiError> {
    let Claims { sub, tenant, exp, permissions } =
        Claims::deserialize(claims).map_err(invalid_token)?;
    let expires_at = exp.map(|seconds| (seconds * 1000.0) as u64);
    if expires_at.is_some_and(|at| at <= unix_ms) {
        return Err(ApiError::new(ErrorCode::TokenExpired, "the token has expired"));
    }
    tenant.iter().try_for_each(|name| check_tenant(name)).map_err(invalid_token)?;
    lint::check_exact("sub", &sub).map_err(invalid_token)?;

    let Permissions { r#pub, sub: read, all, watch } = &permissions;
    let lists: [(_, _, &[Verb]); 4] = [
        ("permissions.pub", r#pub, &[Verb::Publish, Verb::Request]),
        ("permissions.sub", read, &[Verb::Subscribe]),
        ("permissions.all", all, &[Verb::Publish, Verb::Request, Verb::Subscribe]),
        ("permissions.watch", watch, &[Verb::Watch]),
    ];
    let mut rules = Vec::new();
    for (claim, patterns, verbs) in lists {
        for pattern in patterns {
            let topics = lint::parse_topics(claim, pattern).map_err(invalid_token)?;
            rules.extend(verbs.iter().map(|verb| allow_rule(*verb, topics.clone())));
        }
    }
    let readable = rules.iter().filter(|rule| rule.verb == Verb::Subscribe);
    let readable = readable.map(|rule| rule.topics.name().as_str().to_owned()).collect();
    Ok(Bearer {
        user: Name::new("sub", &sub).map_err(invalid_token)?,
        tenant: tenant.filter(|name| !name.is_empty()),
        rules: rules.into_iter().collect(),
        grant: Grant { readable, expires_at },
    })
}
