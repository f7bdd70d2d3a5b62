//! Builds the TLS connector, and chooses the certificates that it trusts.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use super::Error;
use crate::Tls;

pub(super) fn connector(tls: &Tls) -> Result<TlsConnector, Error> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
    let provider = crypto::ring::default_provider();
    let accept_any = AcceptAnyCertificate(provider.signature_verification_algorithms);
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .expect("ring has ciphers for the default versions");
    let builder = if tls.skip_verify {
        builder.dangerous().with_custom_certificate_verifier(Arc::new(accept_any))
    } else {
        builder.with_root_certificates(authorities(tls.ca.as_deref())?)
    };
    Ok(Arc::new(builder.with_no_client_auth()).into())
}

fn authorities(path: Option<&Path>) -> Result<RootCertStore, Error> {
    let found = match path {
        None => rustls_native_certs::load_native_certs(),
        Some(folder) if folder.is_dir() => rustls_native_certs::load_certs_from_paths(None, path),
        Some(_) => rustls_native_certs::load_certs_from_paths(path, None),
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    if roots.is_empty() {
        let problem =
            found.errors.first().map_or("none is in PEM form".into(), |it| it.to_string());
        return Err(Error::Authorities { path: path.map(Path::to_owned), problem });
    }
    Ok(roots)
}

/// Accepts any certificate whose key the server holds.
#[derive(Debug)]
struct AcceptAnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AcceptAnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
