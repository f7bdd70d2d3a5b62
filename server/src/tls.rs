//! Reads certificates and keys, and builds the TLS configuration of listeners and of outgoing
//! calls.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};
use rustls::{RootCertStore, ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};
use ureq::tls::{Certificate, ClientCert, PrivateKey, TlsConfig};

use crate::settings::{Settings, read_bytes, read_text};

type Certificates = Vec<CertificateDer<'static>>;

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Installs the process-wide crypto provider, which the HTTP and gRPC clients use.
pub(crate) fn install_provider() {
    provider().install_default().expect("nothing has used TLS yet");
}

/// Builds the listeners' configuration, or returns `None` if TLS is off. Unknown protocols and
/// ciphers are reported in `warnings`.
pub(crate) fn load(
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Option<Arc<ServerConfig>>> {
    let Some((chain, key)) = load_identity(settings)? else {
        let wants_client_certificates = settings.tls_client_ca.is_some()
            || settings.tls_truststore.is_some()
            || settings.tls_needs_client;
        ensure!(
            !wants_client_certificates,
            "client certificates need millrace.tls.cert and millrace.tls.key, or eventmesh.tls.keystore"
        );
        return Ok(None);
    };
    let provider =
        Arc::new(CryptoProvider { cipher_suites: ciphers(settings, warnings), ..provider() });
    let builder = ServerConfig::builder_with_provider(Arc::clone(&provider))
        .with_protocol_versions(&versions(settings, warnings))
        .ok()
        .context("millrace.tls.protocols and millrace.tls.ciphers.* leave no cipher to use")?;
    let builder = match load_client_authorities(settings)? {
        None => builder.with_no_client_auth(),
        Some((authorities, are_required)) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(authorities);
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
            let verifier = if are_required { verifier } else { verifier.allow_unauthenticated() };
            builder.with_client_cert_verifier(
                verifier.build().context("no authority for client certificates is usable")?,
            )
        }
    };
    let mut config = builder
        .with_single_cert(chain, key)
        .context("the TLS key does not go with the certificate")?;
    config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    Ok(Some(Arc::new(config)))
}

fn load_identity(settings: &Settings) -> Result<Option<(Certificates, PrivateKeyDer<'static>)>> {
    match (&settings.tls_cert, &settings.tls_key, &settings.tls_keystore) {
        (None, None, None) => Ok(None),
        (Some(cert), Some(key), None) => {
            let chain = read_pem_certificates(cert).context("millrace.tls.cert")?;
            Ok(Some((chain, read_pem_key(key).context("millrace.tls.key")?)))
        }
        (None, None, Some(path)) => {
            // This policy joins a key to its chain.
            let store =
                read_pkcs12(path, &settings.tls_keystore_password, Pkcs12ImportPolicy::Strict)
                    .context("eventmesh.tls.keystore")?;
            let (_, key_chain) =
                store.private_key_chain().context("eventmesh.tls.keystore holds no key")?;
            let chain = key_chain.certs().iter().map(|it| it.as_der().to_vec().into()).collect();
            Ok(Some((chain, PrivatePkcs8KeyDer::from(key_chain.key().as_der().to_vec()).into())))
        }
        _ => {
            bail!("set both millrace.tls.cert and millrace.tls.key, or else eventmesh.tls.keystore")
        }
    }
}

/// Returns the authorities for client certificates, and whether a certificate is required.
fn load_client_authorities(settings: &Settings) -> Result<Option<(Certificates, bool)>> {
    match (&settings.tls_client_ca, &settings.tls_truststore) {
        (None, None) if settings.tls_needs_client => {
            bail!("eventmesh.tls.needClientAuth needs eventmesh.tls.truststore")
        }
        (None, None) => Ok(None),
        (Some(path), None) => {
            Ok(Some((read_pem_certificates(path).context("millrace.tls.client.ca")?, true)))
        }
        (None, Some(path)) => {
            // Only this policy keeps certificates that lack Java's "trusted" attribute.
            let store =
                read_pkcs12(path, &settings.tls_truststore_password, Pkcs12ImportPolicy::Raw)
                    .context("eventmesh.tls.truststore")?;
            let certificates = store.entries().filter_map(|(_, entry)| match entry {
                KeyStoreEntry::Certificate(certificate) => Some(certificate),
                KeyStoreEntry::PrivateKeyChain(key_chain) => key_chain.certs().first(),
                KeyStoreEntry::Secret(_) => None,
            });
            Ok(Some((
                certificates.map(|it| it.as_der().to_vec().into()).collect(),
                settings.tls_needs_client,
            )))
        }
        (Some(_), Some(_)) => {
            bail!("set millrace.tls.client.ca or eventmesh.tls.truststore, not both")
        }
    }
}

/// Builds the configuration for outgoing calls. It trusts `ca`, or else the system's authorities.
/// `identity` is a client certificate and its key.
pub(crate) fn client_config(
    ca: Option<&Path>,
    identity: Option<(&Path, &Path)>,
) -> Result<TlsConfig> {
    let certificates = |path| -> Result<Vec<_>> {
        Ok(read_pem_certificates(path)?
            .iter()
            .map(|der| Certificate::from_der(der).to_owned())
            .collect())
    };
    let roots = match ca {
        Some(path) => certificates(path)?.into(),
        None => crate::http_client::system_roots(),
    };
    let client_cert = identity.map(|(cert, key)| {
        let found = PrivateKey::from_pem(read_text(key)?.as_bytes()).ok();
        let key = found.with_context(|| missing_key_message(key))?;
        anyhow::Ok(ClientCert::new_with_certs(&certificates(cert)?, key))
    });
    Ok(TlsConfig::builder().root_certs(roots).client_cert(client_cert.transpose()?).build())
}

fn read_pem_certificates(path: &Path) -> Result<Certificates> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    found
        .ok()
        .filter(|all| !all.is_empty())
        .with_context(|| format!("{} holds no certificate in PEM", path.display()))
}

fn read_pem_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(read_text(path)?.as_bytes()).ok();
    key.with_context(|| missing_key_message(path))
}

/// Replaces the parser's own error, which may quote a line of the key.
fn missing_key_message(path: &Path) -> String {
    format!("{} holds no unencrypted private key in PEM", path.display())
}

fn read_pkcs12(path: &Path, password: &str, policy: Pkcs12ImportPolicy) -> Result<KeyStore> {
    const HINT: &str = "keytool -importkeystore converts JKS";
    KeyStore::from_pkcs12(&read_bytes(path)?, password, policy).with_context(|| {
        format!("the password is wrong, or {} is not PKCS#12 ({HINT})", path.display())
    })
}

fn versions(
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Vec<&'static SupportedProtocolVersion> {
    let version =
        |name: &String| match name.to_ascii_lowercase().trim_start_matches(['t', 'l', 's', 'v']) {
            "1.3" => Some(&TLS13),
            "1.2" => Some(&TLS12),
            _ => {
                warnings
                    .push(format!("the TLS protocol {name:?} is not supported, and is left out"));
                None
            }
        };
    let listed = settings.tls_protocols.iter().filter_map(version);
    listed.filter(|version| settings.tls_allows_1_3 || *version != &TLS13).collect()
}

fn ciphers(settings: &Settings, warnings: &mut Vec<String>) -> Vec<SupportedCipherSuite> {
    let is_named = |suite: &SupportedCipherSuite, name: &String| {
        let suite_name = suite.suite().as_str().unwrap_or_default();
        // rustls prefixes the suites of TLS 1.3 with `TLS13_`, where IANA and Java use `TLS_`.
        suite_name.eq_ignore_ascii_case(name)
            || suite_name.replace("TLS13_", "TLS_").eq_ignore_ascii_case(name)
    };
    let (all, enabled, excluded) =
        (ring::ALL_CIPHER_SUITES, &settings.tls_ciphers_enabled, &settings.tls_ciphers_excluded);
    let unknown =
        enabled.iter().chain(excluded).filter(|name| !all.iter().any(|it| is_named(it, name)));
    warnings.extend(
        unknown.map(|name| format!("the TLS cipher {name:?} is not supported, and is never used")),
    );
    let is_listed = |suite, names: &[String]| names.iter().any(|name| is_named(suite, name));
    let chosen = all
        .iter()
        .filter(|it| (enabled.is_empty() || is_listed(it, enabled)) && !is_listed(it, excluded));
    chosen.copied().collect()
}
