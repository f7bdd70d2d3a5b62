//! The server's address and credentials, and how to connect to it.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use millrace_client::{ConnectOptions, Tls};
use nix::sys::socket::{setsockopt, sockopt};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use socket2::{Domain, Socket, Type};

use crate::stream::Stream;

/// Only this many addresses of a larger block are used. At 28,000 ports each, that is more than
/// enough.
const SOURCES_MAX: usize = 4096;

/// The credentials for a server that requires a login or TLS.
#[derive(clap::Args, Clone, Default)]
pub struct Credentials {
    /// A token from the access file, or a JWT
    #[arg(long, global = true, env = "MILLRACE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// The authorities that vouch for an https:// server, in PEM [default: the system's]
    #[arg(long, global = true, value_name = "FILE")]
    pub ca: Option<PathBuf>,

    /// A client certificate, in PEM
    #[arg(long, global = true, value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, global = true, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Credentials {
    /// The same for the Rust client.
    pub(crate) fn connect_options(&self, url: &str) -> Result<ConnectOptions> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let [ca, cert, key] =
            [&self.ca, &self.cert, &self.key].map(|path| path.as_ref().map(read).transpose());
        let token = self.token.clone().map(|token| Arc::new(move || token.clone()) as _);
        Ok(ConnectOptions {
            token,
            tls: Tls { ca: ca?, identity: cert?.zip(key?) },
            ..ConnectOptions::new(url)
        })
    }

    fn tls(&self) -> Result<ClientConfig> {
        let certificates = |path: &Path| {
            let found = CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect::<Result<Vec<_>, _>>);
            found.with_context(|| format!("cannot read {}", path.display()))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds without cmake"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let Some((cert, key)) = self.cert.as_ref().zip(self.key.as_ref()) else {
            return Ok(builder.with_no_client_auth());
        };
        let key =
            PrivateKeyDer::from_pem_file(key).ok().context("--key holds no private key in PEM")?;
        Ok(builder.with_client_auth_cert(certificates(cert)?, key)?)
    }
}

pub(crate) struct Endpoint {
    /// The header lines that every request carries, each with its line end.
    pub headers: String,
    address: Address,
    sources: Vec<IpAddr>,
    connections: AtomicUsize,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
}

enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Endpoint {
    pub(crate) fn resolve(url: &str, credentials: &Credentials) -> Result<Self> {
        let bad_url = || {
            format!(
                "a URL must be unix:PATH, or http, https, nats or redis and ://HOST:PORT, not {url}"
            )
        };
        let (scheme, host, address) = match millrace_shm::socket_path(url) {
            Some(path) => ("unix", "localhost", Address::Unix(path.into())),
            None => {
                let (scheme, host) = (url.trim_end_matches('/').split_once("://"))
                    .filter(|(it, _)| matches!(*it, "http" | "https" | "nats" | "redis"))
                    .with_context(bad_url)?;
                // `localhost` may also name ::1, but servers bind 127.0.0.1 unless told otherwise.
                let found = host.to_socket_addrs().with_context(bad_url)?;
                let address = found.min_by_key(SocketAddr::is_ipv6).with_context(bad_url)?;
                (scheme, host, Address::Tcp(address))
            }
        };
        let has_files = credentials.ca.is_some() || credentials.cert.is_some();
        ensure!(
            scheme == "https" || !has_files,
            "--ca and --cert need an https:// address as --url"
        );
        let tls = (scheme == "https").then(|| {
            let name =
                host.rsplit_once(':').map_or(host, |(name, _)| name).trim_matches(['[', ']']);
            anyhow::Ok((Arc::new(credentials.tls()?), ServerName::try_from(name.to_owned())?))
        });
        let token =
            credentials.token.as_ref().map(|it| format!("Authorization: Bearer {}\r\n", it.trim()));
        Ok(Self {
            headers: format!("Host: {host}\r\n{}", token.unwrap_or_default()),
            address,
            sources: Vec::new(),
            connections: AtomicUsize::new(0),
            tls: tls.transpose()?,
        })
    }

    /// Makes new connections use each of these source addresses in turn.
    pub(crate) fn with_sources(self, blocks: &[IpNet]) -> Result<Self> {
        let sources: Vec<_> = blocks.iter().flat_map(IpNet::hosts).take(SOURCES_MAX).collect();
        let fits = |source: &IpAddr| matches!(self.address, Address::Tcp(it) if it.is_ipv4() == source.is_ipv4());
        ensure!(
            sources.iter().all(fits),
            "--source and the server must both be IPv4, or both IPv6"
        );
        Ok(Self { sources, ..self })
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self.address, Address::Unix(_))
    }

    fn dial(&self, address: SocketAddr, timeout: Duration) -> Result<TcpStream> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        let turn = self.connections.fetch_add(1, Ordering::Relaxed).checked_rem(self.sources.len());
        if let Some(source) = turn.map(|index| self.sources[index]) {
            // Otherwise `bind` searches for a port that no connection to any server uses.
            setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
            let unusable = || format!("cannot connect from {source}: is it this machine's?");
            socket.bind(&SocketAddr::new(source, 0).into()).with_context(unusable)?;
        }
        match socket.connect_timeout(&address.into(), timeout) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                bail!("no port is left to connect from; give more addresses with --source")
            }
            connected => {
                connected.with_context(|| format!("cannot connect to a server at {address}"))?
            }
        }
        Ok(socket.into())
    }

    /// Returns a stream that blocks, but no longer than `timeout`.
    pub(crate) fn connect(&self, timeout: Duration) -> Result<Stream> {
        let mut socket = match &self.address {
            Address::Tcp(address) => self.dial(*address, timeout)?,
            Address::Unix(path) => {
                let socket = UnixStream::connect(path)
                    .with_context(|| format!("cannot connect to a server at {}", path.display()))?;
                return Stream::Local(socket.into()).with_timeout(timeout);
            }
        };
        socket.set_nodelay(true)?;
        let Some((config, name)) = self.tls.clone() else {
            return Stream::Plain(socket).with_timeout(timeout);
        };
        let mut tls = ClientConnection::new(config, name)?;
        socket.set_read_timeout(Some(timeout))?;
        tls.complete_io(&mut socket).context("the TLS handshake failed")?;
        Stream::Tls(Box::new(StreamOwned::new(tls, socket))).with_timeout(timeout)
    }
}
