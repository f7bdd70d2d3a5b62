//! What a client sends to log in. Secrets are always compared in constant time.

use constant_time_eq::constant_time_eq;
use ring::digest;

/// The hash of a secret. Comparing hashes hides a secret's length as well as its content.
pub type Digest = [u8; 32];

/// Hashes a secret with SHA-256.
pub fn digest_of(secret: &[u8]) -> Digest {
    digest::digest(&digest::SHA256, secret).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// A request's credential, in borrowed or owned bytes. It is a secret, so it is not `Debug`.
#[derive(Clone, Copy)]
pub enum Credential<B> {
    /// The value of `Authorization`.
    Header(B),
    /// The value of `access_token`, still percent-encoded.
    Query(B),
    /// The user and the password of EventMesh's 1.x clients. A password without a user is a token.
    Pair(B, B),
    /// The request has none. The connection may still have a certificate.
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

    /// Whether it is the header `Authorization: Bearer` with this token.
    pub(super) fn is_bearer_of(&self, token: &str) -> bool {
        let Self::Header(value) = self else { return false };
        let (scheme, given) = value.as_ref().split_at_checked("bearer ".len()).unwrap_or_default();
        scheme.eq_ignore_ascii_case(b"bearer ")
            && constant_time_eq(&digest_of(given.trim_ascii()), &digest_of(token.as_bytes()))
    }

    pub(super) fn equals(&self, other: Credential<&[u8]>) -> bool {
        match (self, other) {
            (Self::Header(one), Credential::Header(other))
            | (Self::Query(one), Credential::Query(other)) => constant_time_eq(one.as_ref(), other),
            (Self::Pair(user, one), Credential::Pair(name, other)) => {
                user.as_ref() == name && constant_time_eq(one.as_ref(), other)
            }
            (Self::Absent, Credential::Absent) => true,
            _ => false,
        }
    }
}
