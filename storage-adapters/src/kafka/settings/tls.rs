//! Translates Java's TLS properties. Stores of every type reach librdkafka as PEM, in memory.

use std::fs;
use std::path::Path;

use openssl::error::ErrorStack;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::{PKey, Private};
use openssl::provider::Provider;
use openssl::x509::X509;

use super::{Error, Properties, invalid_property, jks};
use crate::Tls;

const CA_PEM: &str = "ssl.ca.pem";
const CA_LOCATION: &str = "ssl.ca.location";
const KEY_PASSWORD: &str = "ssl.key.password";
const IDENTIFICATION: &str = "ssl.endpoint.identification.algorithm";

/// What a trust store or a key store holds.
#[derive(Default)]
pub(super) struct KeyStore {
    pub(super) trusted: Vec<X509>,
    pub(super) key: Option<PKey<Private>>,
    /// The key's certificate, and then its issuers.
    pub(super) chain: Vec<X509>,
}

pub(super) fn translate(properties: &mut Properties, tls: &Tls) -> Result<(), Error> {
    translate_trust(properties, tls)?;
    translate_key(properties)?;
    check_protocols(properties)?;
    // Java turns the check of the server's name off with an empty value.
    if tls.skip_verify || properties.get(IDENTIFICATION).is_some_and(|it| it.trim().is_empty()) {
        properties.insert(IDENTIFICATION.into(), "none".into());
    }
    if tls.skip_verify {
        properties.insert("enable.ssl.certificate.verification".into(), "false".into());
    }
    Ok(())
}

fn translate_trust(properties: &mut Properties, tls: &Tls) -> Result<(), Error> {
    let is_native = properties.contains_key(CA_PEM) || properties.contains_key(CA_LOCATION);
    let (key, store) =
        match (take_store(properties, "truststore", &["certificates"], None)?, &tls.ca) {
            (Some(found), _) => found,
            (None, _) if is_native => return Ok(()),
            (None, Some(path)) => {
                let key = "adapter.tls.ca".to_owned();
                let store =
                    read_authorities(path).map_err(|problem| invalid_property(&key, problem))?;
                (key, store)
            }
            // The bundled OpenSSL does not know where this system keeps its authorities.
            (None, None) => {
                properties.insert(CA_LOCATION.into(), "probe".into());
                return Ok(());
            }
        };
    properties
        .insert(CA_PEM.into(), to_pem(&store.trusted).map_err(|it| invalid_property(&key, it))?);
    Ok(())
}

fn translate_key(properties: &mut Properties) -> Result<(), Error> {
    let password = properties.get(KEY_PASSWORD).or(properties.get("ssl.keystore.password"));
    let password = password.cloned().unwrap_or_default();
    let inline = ["key", "certificate.chain"];
    let Some((key, store)) = take_store(properties, "keystore", &inline, Some(&password))? else {
        return Ok(());
    };
    let private = store.key.ok_or_else(|| invalid_property(&key, "it holds no private key"))?;
    let private = private.private_key_to_pem_pkcs8().map_err(|it| invalid_property(&key, it))?;
    let chain = to_pem(&store.chain).map_err(|it| invalid_property(&key, it))?;
    properties.remove(KEY_PASSWORD);
    properties.insert("ssl.key.pem".into(), String::from_utf8_lossy(&private).into_owned());
    properties.insert("ssl.certificate.pem".into(), chain);
    Ok(())
}

/// librdkafka offers TLS 1.2 and 1.3, and has no setting to change that.
fn check_protocols(properties: &mut Properties) -> Result<(), Error> {
    let mut require = |key, holds: fn(&str) -> bool| match properties.remove(key) {
        Some(value) if !holds(&value) => {
            Err(invalid_property(key, "the client offers TLS 1.2 and 1.3"))
        }
        _ => Ok(()),
    };
    // In Java, this property names the highest version.
    require("ssl.protocol", |it| matches!(it.trim(), "TLS" | "TLSv1.2" | "TLSv1.3"))?;
    require("ssl.enabled.protocols", |it| it.split(',').any(|it| it.trim() == "TLSv1.2"))?;
    if properties.get("ssl.cipher.suites").is_some_and(|suites| suites.contains('_')) {
        return Err(invalid_property(
            "ssl.cipher.suites",
            "it takes OpenSSL's names for TLS 1.2, not Java's",
        ));
    }
    Ok(())
}

/// Removes the properties of a store, which is a file or else PEM text in the `inline` properties.
/// Returns the store, and the property to name in errors.
fn take_store(
    properties: &mut Properties,
    kind: &str,
    inline: &[&str],
    key_password: Option<&str>,
) -> Result<Option<(String, KeyStore)>, Error> {
    let name = |field: &str| format!("ssl.{kind}.{field}");
    let mut take = |field: &str| properties.remove(&name(field)).filter(|it| !it.is_empty());
    let is_known = |it: &str| ["JKS", "PKCS12", "PEM"].contains(&&*it.to_ascii_uppercase());
    if take("type").is_some_and(|it| !is_known(&it)) {
        return Err(invalid_property(&name("type"), "it must be JKS, PKCS12 or PEM"));
    }
    let (location, password) = (take("location"), take("password"));
    let text: String = inline.iter().filter_map(|field| take(field)).collect();
    let (key, store) = match location {
        Some(_) if !text.is_empty() => {
            (name("location"), Err("the store is also given as text".into()))
        }
        Some(path) => {
            (name("location"), read_file(path.as_ref(), password.as_deref(), key_password))
        }
        None if text.is_empty() => return Ok(None),
        None => (name(inline[0]), read_pem(&text, key_password)),
    };
    let store = store.map_err(|problem| invalid_property(&key, problem))?;
    Ok(Some((key, store)))
}

/// Detects the format from the content, since Java also opens a PKCS#12 file that is declared as
/// JKS, and the reverse.
fn read_file(
    path: &Path,
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<KeyStore, String> {
    let file = fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    match str::from_utf8(&file) {
        Ok(text) => read_pem(text, key_password),
        _ if file.starts_with(&jks::MAGIC) => Ok(jks::read(&file, password, key_password)?),
        _ => read_pkcs12(&file, password.unwrap_or_default()),
    }
}

fn read_authorities(path: &Path) -> Result<KeyStore, String> {
    let Ok(folder) = fs::read_dir(path) else { return read_file(path, None, None) };
    let stores = folder.flatten().filter_map(|entry| read_file(&entry.path(), None, None).ok());
    Ok(KeyStore {
        trusted: stores.flat_map(|store| store.trusted).collect(),
        ..KeyStore::default()
    })
}

fn read_pkcs12(file: &[u8], password: &str) -> Result<KeyStore, String> {
    let store = Pkcs12::from_der(file).map_err(|_| "it is neither JKS, PKCS#12 nor PEM")?;
    let parsed = store.parse2(password).or_else(|_| {
        // Older Java releases encrypt with RC2.
        let _legacy = Provider::try_load(None, "legacy", true)?;
        store.parse2(password)
    });
    let parsed = parsed.map_err(|_| "its password is wrong or missing, or the file is damaged")?;
    let chain: Vec<_> = parsed.cert.into_iter().chain(parsed.ca.into_iter().flatten()).collect();
    Ok(KeyStore { trusted: chain.clone(), key: parsed.pkey, chain })
}

fn read_pem(text: &str, key_password: Option<&str>) -> Result<KeyStore, String> {
    let pem = restore_lines(text);
    let chain = X509::stack_from_pem(pem.as_bytes()).map_err(|_| "a certificate is damaged")?;
    let key = key_password
        .filter(|_| pem.contains("PRIVATE KEY"))
        .map(|password| PKey::private_key_from_pem_passphrase(pem.as_bytes(), password.as_bytes()));
    let key = key.transpose().map_err(|_| "ssl.key.password is wrong, or the key is damaged")?;
    Ok(KeyStore { trusted: chain.clone(), key, chain })
}

/// In a properties file, PEM has spaces or nothing for its line breaks.
fn restore_lines(text: &str) -> String {
    let restore = |part: &str| match part {
        _ if part.starts_with("BEGIN ") || part.starts_with("END ") => {
            format!("-----{part}-----\n")
        }
        _ => part.split_whitespace().flat_map(|line| [line, "\n"]).collect(),
    };
    text.split("-----").map(restore).collect()
}

fn to_pem(certificates: &[X509]) -> Result<String, String> {
    let parts: Result<Vec<_>, ErrorStack> = certificates.iter().map(|it| it.to_pem()).collect();
    match parts.map_err(|error| error.to_string())?.concat() {
        pem if pem.is_empty() => Err("it holds no certificate".into()),
        pem => Ok(String::from_utf8_lossy(&pem).into_owned()),
    }
}
