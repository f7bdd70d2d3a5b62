//! JSON Web Tokens, which name their user and tenant and may bring rights of their own.

use anyhow::{Context, Result};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{DecodingKey, Validation};
use millrace_bridges::eventmesh::Grant;
use millrace_core::{Name, Refusal, Rule, Rules, Topics, Verb};
use serde::Deserialize;

use super::{check_tenant, wrong_credential};
use crate::api::Failure;

pub(super) struct Jwt {
    key: DecodingKey,
    /// Allows only the algorithms of the key's own family.
    validation: Validation,
}

/// What a token says.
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

#[derive(Default, Deserialize)]
#[serde(default)]
struct Permissions {
    r#pub: Vec<String>,
    sub: Vec<String>,
    all: Vec<String>,
}

impl Jwt {
    pub(super) fn with_secret(secret: &[u8]) -> Result<Self> {
        Ok(Self::new(DecodingKey::from_secret(secret).context("secret cannot be used")?))
    }

    pub(super) fn with_public_key(pem: &[u8]) -> Result<Self> {
        let readers =
            [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        let key = readers.iter().find_map(|read| read(pem).ok());
        Ok(Self::new(key.context("public_key must be an RSA, EC or Ed25519 public key in PEM")?))
    }

    fn new(key: DecodingKey) -> Self {
        let mut validation = Validation::new_for_family(key.family());
        validation.required_spec_claims.clear();
        // The end is checked here, by the clock that also ends open connections.
        (validation.validate_exp, validation.validate_nbf, validation.validate_aud) =
            (false, true, false);
        Self { key, validation }
    }

    pub(super) fn requiring(mut self, issuer: Option<String>, audience: Option<String>) -> Self {
        let validation = &mut self.validation;
        if let Some(issuer) = issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        if let Some(audience) = audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
            validation.validate_aud = true;
        }
        self
    }

    pub(super) fn verify(&self, token: &[u8], unix_ms: u64) -> Result<Bearer, Failure> {
        let refuse = |problem: &dyn std::fmt::Display| {
            Failure::unauthorized("unauthorized", format!("the token is refused: {problem}"))
        };
        let decoded = jsonwebtoken::decode::<serde_json::Value>(token, &self.key, &self.validation);
        let claims = decoded.map_err(|error| match error.kind() {
            ErrorKind::ImmatureSignature => refuse(&"it is not valid yet"),
            ErrorKind::InvalidSignature => {
                refuse(&"it is not signed with the key of the access file")
            }
            ErrorKind::InvalidIssuer
            | ErrorKind::InvalidAudience
            | ErrorKind::MissingRequiredClaim(_) => {
                refuse(&"its issuer or audience is not the access file's")
            }
            _ => wrong_credential(),
        })?;
        let Claims { sub, tenant, exp, permissions } =
            Claims::deserialize(claims.claims).map_err(|error| refuse(&error))?;
        let expires_at = exp.map(|seconds| (seconds * 1000.0) as u64);
        if expires_at.is_some_and(|at| at <= unix_ms) {
            return Err(Failure::unauthorized("token_expired", "the token has expired"));
        }
        tenant
            .iter()
            .try_for_each(|name| check_tenant(name))
            .map_err(|problem| refuse(&problem))?;

        let Permissions { r#pub, sub: read, all } = &permissions;
        let lists = [(Verb::Publish, r#pub), (Verb::Request, r#pub), (Verb::Subscribe, read)];
        let patterns = lists
            .into_iter()
            .flat_map(|(verb, list)| list.iter().chain(all).map(move |it| (verb, it)));
        Ok(Bearer {
            user: Name::new("sub", &sub).map_err(|problem| refuse(&problem))?,
            tenant: tenant.filter(|name| !name.is_empty()),
            rules: rules_of(patterns).map_err(|problem| refuse(&problem))?,
            grant: Grant { readable: [&**read, all].concat(), expires_at },
        })
    }
}

pub(super) fn rules_of<'a>(
    allowed: impl Iterator<Item = (Verb, &'a String)>,
) -> Result<Rules, Refusal> {
    let rule = |(verb, pattern): (_, &String)| {
        Ok(Rule { verb, topics: Topics::parse(pattern)?, subject: None, allows: true, priority: 0 })
    };
    allowed.map(rule).collect()
}
