//! Where the brokers are, and how to connect to one. All of this blocks.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Uri};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::Error;
use crate::stream::Stream;

/// How to reach the brokers. It is not `Debug`, since it holds secrets.
#[derive(Clone)]
pub struct ConnectOptions {
    /// The addresses, which are tried in turn: `http://` or `https://` for a traffic port, or `unix:PATH`
    /// for shared memory with a broker on this machine.
    pub servers: Vec<String>,
    /// Gives the token. It is called for each connection, and shortly before the token expires.
    pub token: Option<Arc<dyn Fn() -> String + Send + Sync>>,
    /// What `https://` addresses use.
    pub tls: Tls,
    /// After this long with nothing received, the broker is pinged. After three times as long, the
    /// connection is given up. That also limits each try to make one.
    pub heartbeat: Duration,
    /// The longest pause between two tries to connect.
    pub reconnect_pause_max: Duration,
}

/// Certificates and keys, all in PEM.
#[derive(Clone, Default)]
pub struct Tls {
    /// The authorities that vouch for the brokers. The default is the system's.
    pub ca: Option<String>,
    /// The client's certificate and its private key.
    pub identity: Option<(String, String)>,
}

impl ConnectOptions {
    /// For one or more brokers, whose addresses are separated by commas.
    pub fn new(servers: &str) -> Self {
        Self {
            servers: servers.split(',').map(|server| server.trim().to_owned()).collect(),
            token: None,
            tls: Tls::default(),
            heartbeat: Duration::from_secs(5),
            reconnect_pause_max: Duration::from_secs(5),
        }
    }

    /// Sets a token that never changes.
    #[must_use]
    pub fn with_token(self, token: impl Into<String>) -> Self {
        let token = token.into();
        Self { token: Some(Arc::new(move || token.clone())), ..self }
    }

    pub(crate) fn timeout(&self) -> Duration {
        3 * self.heartbeat
    }

    pub(crate) fn current_token(&self) -> Option<String> {
        self.token.as_ref().map(|token| token().trim().to_owned())
    }

    /// Checks the addresses, and reads the certificates.
    pub(crate) fn to_servers(&self) -> Result<Vec<Server>, Error> {
        if self.servers.is_empty() || self.heartbeat.is_zero() {
            return Err(Error::Invalid(
                "a client needs a server, and a heartbeat above zero".into(),
            ));
        }
        self.servers.iter().map(|url| Server::new(url, &self.tls)).collect()
    }
}

impl From<&str> for ConnectOptions {
    fn from(servers: &str) -> Self {
        Self::new(servers)
    }
}

impl Tls {
    fn to_config(&self) -> Result<ClientConfig, Error> {
        let invalid = |what: &str| Error::Invalid(format!("the {what} cannot be read as PEM"));
        let certificates = |pem: &str, what| {
            let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
            all.ok().filter(|all| !all.is_empty()).ok_or_else(|| invalid(what))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(pem) => certificates(pem, "authority's certificate")?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let unusable = |error: rustls::Error| Error::Invalid(format!("cannot use TLS: {error}"));
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds without cmake"
        )]
        let builder =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_root_certificates(roots);
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key =
            PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| invalid("private key"))?;
        builder
            .with_client_auth_cert(certificates(certificate, "client's certificate")?, key)
            .map_err(unusable)
    }
}

/// One broker.
#[derive(Clone)]
pub(crate) struct Server {
    /// The host and the port, or the path of the Unix socket.
    name: String,
    address: Address,
    /// The path of the native protocol, with any context path before it.
    pub(crate) path: String,
}

#[derive(Clone)]
enum Address {
    Tcp { host: String, port: u16, tls: Option<Arc<ClientConfig>> },
    Unix(PathBuf),
}

/// A connection that is ready for its HTTP request.
pub(crate) struct Dialled {
    pub(crate) stream: Stream,
    pub(crate) headers: String,
    pub(crate) token: Option<String>,
}

impl Server {
    fn new(url: &str, tls: &Tls) -> Result<Self, Error> {
        let invalid = || {
            let forms = "like http://127.0.0.1:10105, https://HOST:PORT or unix:PATH";
            Error::Invalid(format!("a broker's address must be {forms}"))
        };
        if (tls.ca.is_some() || tls.identity.is_some()) && !url.starts_with("https:") {
            return Err(Error::Invalid("certificates need an https:// address".into()));
        }
        if url.starts_with("unix:") {
            let socket = millrace_shm::socket_path(url).ok_or_else(invalid)?;
            let name = socket.display().to_string();
            return Ok(Self {
                name,
                address: Address::Unix(socket.into()),
                path: "/native".into(),
            });
        }
        let uri: Uri = url.parse().map_err(|_| invalid())?;
        let (tls, default_port) = match uri.scheme_str() {
            Some("https") => (Some(Arc::new(tls.to_config()?)), 443),
            Some("http") => (None, 80),
            _ => return Err(invalid()),
        };
        let authority =
            uri.authority().filter(|it| !it.as_str().contains('@')).ok_or_else(invalid)?;
        let (host, port) = (authority.host().trim_matches(['[', ']']), authority.port_u16());
        Ok(Self {
            name: authority.to_string(),
            address: Address::Tcp { host: host.into(), port: port.unwrap_or(default_port), tls },
            path: format!("{}/native", uri.path().trim_end_matches('/')),
        })
    }

    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::Connection(format!("no answer from {}: {problem}", self.name))
    }

    pub(crate) fn dial(&self, options: &ConnectOptions) -> Result<Dialled, Error> {
        let host = if let Address::Unix(_) = self.address { "localhost" } else { &self.name };
        let (mut headers, token) = (format!("Host: {host}\r\n"), options.current_token());
        if let Some(token) = &token {
            HeaderValue::from_str(token)
                .map_err(|_| Error::Invalid("a token must be one line of text".into()))?;
            headers += &format!("Authorization: Bearer {token}\r\n");
        }
        let stream = self.open(options.timeout()).map_err(|error| self.error(error))?;
        Ok(Dialled { stream, headers, token })
    }

    fn open(&self, timeout: Duration) -> io::Result<Stream> {
        let (host, port, tls) = match &self.address {
            Address::Tcp { host, port, tls } => (host, *port, tls),
            Address::Unix(path) => {
                let socket = UnixStream::connect(path)?;
                socket.set_nonblocking(true)?;
                return Ok(Stream::Local(socket.into()));
            }
        };
        let mut socket = Err(io::Error::other("the name has no address"));
        for address in (&**host, port).to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, timeout));
        }
        let mut socket = socket?;
        socket.set_nodelay(true)?;
        let Some(config) = tls else {
            return socket.set_nonblocking(true).map(|()| Stream::Plain(socket));
        };
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        let mut tls = ClientConnection::new(Arc::clone(config), name).map_err(io::Error::other)?;
        socket.set_read_timeout(Some(timeout))?;
        while tls.is_handshaking() {
            tls.complete_io(&mut socket)?;
        }
        socket.set_nonblocking(true)?;
        Ok(Stream::Tls(StreamOwned::new(tls, socket).into()))
    }
}
