//! The keys that JWTs are verified with. Each is tied to its algorithms, so a token cannot choose another.

use anyhow::{Context, Result, ensure};
use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use pem::Pem;
use serde::Deserialize;
use serde_json::Value;
use x509_parser::prelude::{FromDer, X509Certificate};

/// The most keys that are tried on one token. It matters only where they have no ids to choose by.
const TRIES_MAX: usize = 16;
const SET_KEYS_MAX: usize = 256;

struct Key {
    id: Option<String>,
    algorithms: Vec<Algorithm>,
    key: DecodingKey,
}

/// A set of keys. Two sets are equal if they were made from the same JWKs, in any order.
#[derive(Default)]
pub(crate) struct Keys {
    all: Vec<Key>,
    sorted_jwks: Vec<String>,
}

impl PartialEq for Keys {
    fn eq(&self, other: &Self) -> bool {
        self.sorted_jwks == other.sorted_jwks
    }
}

impl Key {
    /// The key's length identifies its curve. The library would panic on an Ed25519 key that is too
    /// short.
    fn public(key: DecodingKey) -> Option<Self> {
        let algorithms = match (key.family(), key.try_get_as_bytes().map_or(0, <[u8]>::len)) {
            (AlgorithmFamily::Rsa, _) => AlgorithmFamily::Rsa.algorithms().to_vec(),
            (AlgorithmFamily::Ec, 33 | 65) => vec![Algorithm::ES256],
            (AlgorithmFamily::Ec, 49 | 97) => vec![Algorithm::ES384],
            (AlgorithmFamily::Ed, 32) => vec![Algorithm::EdDSA],
            _ => return None,
        };
        Some(Self { id: None, algorithms, key })
    }

    fn of_pem(block: &Pem) -> Option<Self> {
        let readers =
            [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        let text = pem::encode(block);
        Self::public(readers.iter().find_map(|read| read(text.as_bytes()).ok())?)
    }

    /// Returns `None` for anything but a public key for signatures. Anyone could sign with a
    /// published secret.
    fn of_jwk(json: &Value) -> Option<Self> {
        let jwk = Jwk::deserialize(json).ok()?;
        let common = &jwk.common;
        let is_for_signatures =
            common.public_key_use.iter().all(|it| *it == PublicKeyUse::Signature)
                && common.key_operations.iter().all(|it| it.contains(&KeyOperations::Verify));
        let is_known_curve = match &jwk.algorithm {
            AlgorithmParameters::OctetKeyPair(pair) => pair.curve == EllipticCurve::Ed25519,
            _ => true,
        };
        let mut key = Self::public(DecodingKey::from_jwk(&jwk).ok()?)?;
        key.algorithms.retain(|own| common.key_algorithm.is_none_or(|it| it == (*own).into()));
        key.id.clone_from(&common.key_id);
        (is_for_signatures && is_known_curve && !key.algorithms.is_empty()).then_some(key)
    }
}

impl Keys {
    pub(super) fn of_secret(secret: &str) -> Result<Self> {
        // Anyone who knows the public text could sign with it.
        let is_public = secret.contains("-----BEGIN PUBLIC KEY")
            || secret.contains("-----BEGIN RSA PUBLIC KEY")
            || secret.contains("-----BEGIN CERTIFICATE")
            || secret.starts_with("https://");
        ensure!(!is_public, "secret is a public key or a URL; give it as public_key or jwks");
        let key = DecodingKey::from_secret(secret.as_bytes()).context("secret cannot be used")?;
        let algorithms = AlgorithmFamily::Hmac.algorithms().to_vec();
        Ok(Self { all: vec![Key { id: None, algorithms, key }], ..Self::default() })
    }

    /// Reads every public key and certificate, except the authorities of a chain, which sign no
    /// tokens.
    pub(super) fn of_pem(text: &str) -> Result<Self> {
        const EXPECTED: &str = "an RSA, EC (P-256 or P-384) or Ed25519 public key in PEM";
        let blocks = pem::parse_many(text).ok();
        let blocks = blocks.filter(|all| all.len() == text.matches("-----BEGIN").count());
        let blocks = blocks.context("public_key has a PEM block that is not whole")?;
        let (mut all, mut authorities) = (Vec::new(), Vec::new());
        for (number, block) in (1..).zip(&blocks) {
            if block.tag().ends_with("PRIVATE KEY") || block.tag().ends_with("PARAMETERS") {
                continue;
            }
            if let Ok((_, certificate)) = X509Certificate::from_der(block.contents()) {
                let (subject, issuer) =
                    (certificate.subject().as_raw(), certificate.issuer().as_raw());
                let is_authority = authorities.iter().any(|it: &Vec<u8>| it == subject);
                authorities.extend((subject != issuer).then(|| issuer.to_vec()));
                if is_authority {
                    continue;
                }
            }
            let key = Key::of_pem(block);
            all.push(
                key.with_context(|| format!("block {number} of public_key is not {EXPECTED}"))?,
            );
        }
        ensure!(!all.is_empty(), "public_key must be {EXPECTED}");
        ensure!(all.len() <= TRIES_MAX, "public_key may have {TRIES_MAX} keys");
        Ok(Self { all, ..Self::default() })
    }

    /// Skips keys of other kinds or uses, as RFC 7517 asks, so the result may be empty.
    pub(super) fn of_jwks(text: &str) -> Result<Self> {
        let set: Value = serde_json::from_str(text).context("it is not JSON")?;
        let listed = set["keys"].as_array().context(match set.get("jwks_uri") {
            Some(_) => "it describes an OpenID provider, whose keys are at its jwks_uri",
            None => "it has no array \"keys\"",
        })?;
        ensure!(listed.len() <= SET_KEYS_MAX, "it may have {SET_KEYS_MAX} keys");
        let usable = listed.iter().filter_map(|json| Some((Key::of_jwk(json)?, json.to_string())));
        let (all, mut sorted_jwks): (_, Vec<_>) = usable.unzip();
        sorted_jwks.sort_unstable();
        Ok(Self { all, sorted_jwks })
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn has_id(&self, id: &str) -> bool {
        self.all.iter().any(|key| key.id.as_deref() == Some(id))
    }

    /// Returns the keys that a token with this header may be signed with.
    pub(super) fn candidates(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let fits = |key: &&Key| {
            key.algorithms.contains(&header.alg)
                && key.id.as_ref().zip(header.kid.as_ref()).is_none_or(|(own, given)| own == given)
        };
        self.all.iter().filter(fits).map(|key| &key.key).take(TRIES_MAX)
    }
}
