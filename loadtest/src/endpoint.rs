//! Where the server is.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};

pub(crate) struct Endpoint {
    /// The value of the `Host` header.
    pub host: String,
    address: SocketAddr,
}

impl Endpoint {
    pub(crate) fn resolve(url: &str) -> Result<Self> {
        let bad_url = || format!("--url must be http://HOST:PORT, not {url}");
        let host = url.strip_prefix("http://").with_context(bad_url)?.trim_end_matches('/');
        // `localhost` may also name ::1, but servers bind 127.0.0.1 unless told otherwise.
        let address = host.to_socket_addrs().with_context(bad_url)?.min_by_key(SocketAddr::is_ipv6);
        Ok(Self { host: host.to_owned(), address: address.with_context(bad_url)? })
    }

    pub(crate) fn connect(&self, timeout: Duration) -> Result<TcpStream> {
        let stream = TcpStream::connect_timeout(&self.address, timeout)
            .with_context(|| format!("cannot connect to a server at {}", self.address))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}
