//! Reads Java's own key store format, which OpenSSL does not know. Numbers are big-endian.
//!
//! ```text
//! store:       | 0xFEEDFEED | version u32 | entries u32 | entry ... | SHA-1 |
//! entry:       | 1 u32 | alias | date u64 | protected key | certificates u32 | certificate ... |
//!         or   | 2 u32 | alias | date u64 | certificate |
//! certificate: | type | DER |
//! ```
//!
//! A text has a `u16` length before it; a key and DER have a `u32`.

use openssl::pkey::PKey;
use openssl::sha::sha1;
use openssl::x509::X509;

use super::tls::KeyStore;

pub(super) const MAGIC: [u8; 4] = 0xFEED_FEED_u32.to_be_bytes();
const VERSION: usize = 2;
const KEY_ENTRY: usize = 1;
const CERTIFICATE_ENTRY: usize = 2;
const DIGEST_BYTES: usize = 20;
const DAMAGED: &str = "the JKS file is damaged";

/// Reads a store. As in Java, the file's digest is checked only if its password is given. Keys are
/// skipped unless `key_password` is given.
pub(super) fn read(
    file: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<KeyStore, &'static str> {
    let (body, digest) = file.split_last_chunk::<DIGEST_BYTES>().ok_or(DAMAGED)?;
    if password
        .is_some_and(|it| sha1(&[&utf16(it), &b"Mighty Aphrodite"[..], body].concat()) != *digest)
    {
        return Err("its password is wrong, or the file is damaged");
    }
    let entries = Input(body).entries().ok_or(DAMAGED)?;
    let mut store = KeyStore::default();
    for Entry { protected_key, certificates } in entries {
        if let (Some(protected), Some(password), None) = (protected_key, key_password, &store.key) {
            let key = unprotect(protected, &utf16(password)).ok_or("ssl.key.password is wrong")?;
            store.key = Some(PKey::private_key_from_pkcs8(&key).map_err(|_| DAMAGED)?);
            store.chain.clone_from(&certificates);
        }
        store.trusted.extend(certificates.into_iter().take(1));
    }
    Ok(store)
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// Decrypts a private key. It lies between a salt and a digest, in the second part of a DER
/// sequence, and is masked by a chain of digests that starts from the salt.
fn unprotect(protected: &[u8], password: &[u8]) -> Option<Vec<u8>> {
    let mut parts = Input(Input(protected).der_content()?);
    let _algorithm = parts.der_content()?;
    let (salt, rest) = parts.der_content()?.split_first_chunk::<DIGEST_BYTES>()?;
    let (masked, digest) = rest.split_last_chunk::<DIGEST_BYTES>()?;
    let masks = std::iter::successors(Some(*salt), |last| Some(sha1(&[password, last].concat())));
    let key: Vec<_> = masked.iter().zip(masks.skip(1).flatten()).map(|(a, b)| a ^ b).collect();
    (sha1(&[password, &key].concat()) == *digest).then_some(key)
}

struct Entry<'a> {
    protected_key: Option<&'a [u8]>,
    certificates: Vec<X509>,
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn entries(&mut self) -> Option<Vec<Entry<'a>>> {
        let (_magic, version, count) = (self.number(4)?, self.number(4)?, self.number(4)?);
        (0..count).map(|_| self.entry().filter(|_| version == VERSION)).collect()
    }

    fn entry(&mut self) -> Option<Entry<'a>> {
        let (kind, _alias, _date) = (self.number(4)?, self.field(2)?, self.0.split_off(..8)?);
        let (protected_key, count) = match kind {
            KEY_ENTRY => (Some(self.field(4)?), self.number(4)?),
            CERTIFICATE_ENTRY => (None, 1),
            _ => return None,
        };
        let certificate = |_| self.field(2).and_then(|_type| X509::from_der(self.field(4)?).ok());
        Some(Entry {
            protected_key,
            certificates: (0..count).map(certificate).collect::<Option<_>>()?,
        })
    }

    fn number(&mut self, bytes: usize) -> Option<usize> {
        Some(self.0.split_off(..bytes)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    fn field(&mut self, len_bytes: usize) -> Option<&'a [u8]> {
        let len = self.number(len_bytes)?;
        self.0.split_off(..len)
    }

    fn der_content(&mut self) -> Option<&'a [u8]> {
        match (self.number(1)?, self.number(1)?) {
            (_tag, len @ ..0x80) => self.0.split_off(..len),
            (_tag, long) => self.field(long - 0x80),
        }
    }
}
