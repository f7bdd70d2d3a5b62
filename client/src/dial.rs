//! Where the brokers are, and how to connect to one. All of this blocks.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Uri};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::Error;

/// How to reach the brokers. It is not `Debug`, since it holds secrets.
#[derive(Clone)]
pub struct ConnectOptions {
    /// The `http://` or `https://` addresses of the traffic ports, which are tried in turn.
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
    authority: String,
    host: String,
    port: u16,
    /// The path of the native protocol, with any context path before it.
    pub(crate) path: String,
    tls: Option<Arc<ClientConfig>>,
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
            Error::Invalid(
                "a broker's address must be like http://127.0.0.1:10105, or https://".into(),
            )
        };
        let uri: Uri = url.parse().map_err(|_| invalid())?;
        let (tls, default_port) = match uri.scheme_str() {
            Some("https") => (Some(Arc::new(tls.to_config()?)), 443),
            Some("http") if tls.ca.is_none() && tls.identity.is_none() => (None, 80),
            Some("http") => {
                return Err(Error::Invalid("certificates need an https:// address".into()));
            }
            _ => return Err(invalid()),
        };
        let authority =
            uri.authority().filter(|it| !it.as_str().contains('@')).ok_or_else(invalid)?;
        Ok(Self {
            authority: authority.to_string(),
            host: authority.host().trim_matches(['[', ']']).into(),
            port: authority.port_u16().unwrap_or(default_port),
            path: format!("{}/native", uri.path().trim_end_matches('/')),
            tls,
        })
    }

    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::Connection(format!("no answer from {}: {problem}", self.authority))
    }

    pub(crate) fn dial(&self, options: &ConnectOptions) -> Result<Dialled, Error> {
        let (mut headers, token) =
            (format!("Host: {}\r\n", self.authority), options.current_token());
        if let Some(token) = &token {
            HeaderValue::from_str(token)
                .map_err(|_| Error::Invalid("a token must be one line of text".into()))?;
            headers += &format!("Authorization: Bearer {token}\r\n");
        }
        let stream = self.open(options.timeout()).map_err(|error| self.error(error))?;
        Ok(Dialled { stream, headers, token })
    }

    fn open(&self, timeout: Duration) -> io::Result<Stream> {
        let mut socket = Err(io::Error::other("the name has no address"));
        for address in (&*self.host, self.port).to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, timeout));
        }
        let mut socket = socket?;
        socket.set_nodelay(true)?;
        let stream = match &self.tls {
            None => Stream::Plain(socket),
            Some(config) => {
                let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
                let mut tls =
                    ClientConnection::new(Arc::clone(config), name).map_err(io::Error::other)?;
                socket.set_read_timeout(Some(timeout))?;
                while tls.is_handshaking() {
                    tls.complete_io(&mut socket)?;
                }
                Stream::Tls(StreamOwned::new(tls, socket).into())
            }
        };
        stream.socket().set_nonblocking(true).map(|()| stream)
    }
}

/// A socket that does not block, with or without TLS.
pub(crate) enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

impl Stream {
    pub(crate) fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => &tls.sock,
        }
    }

    #[inline]
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self::Tls(tls) = self else { return self.socket().read(buffer) };
        // Reading through `StreamOwned` would first wait for all writes, which may need this read.
        loop {
            match tls.conn.reader().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tls.conn.read_tls(&mut tls.sock)?
                }
                result => return result,
            };
            tls.conn.process_new_packets().map_err(io::Error::other)?;
        }
    }

    /// Takes some of `bytes`, which may be empty if only [`Self::has_unsent`] is true.
    #[inline]
    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self::Tls(tls) = self else { return self.socket().write(bytes) };
        if tls.conn.wants_write() {
            return tls.conn.write_tls(&mut tls.sock).map(|_| 0);
        }
        tls.conn.writer().write(bytes)
    }

    /// Whether TLS holds bytes that the socket has not taken.
    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        matches!(self, Self::Tls(tls) if tls.conn.wants_write())
    }
}
