//! One connection to the gRPC port: its TLS and HTTP/2 handshakes, its pings and its login.

use std::cell::RefCell;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use h2::{Ping, PingPong};
use millrace_core::{Account, ApiError};
use millrace_frontend::{Credential, Login, LoginAttempt, Port, Principal};
use millrace_gateway::Context;
use millrace_gateway::payload::unix_ms;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::window::{ScannedSocket, Windows};
use super::{Server, http2};

const CALLS_MAX: u32 = 256;
/// The HTTP/2 receive window, for each call and for the connection.
const WINDOW_BYTES: u32 = 1 << 20;
const METADATA_BYTES_MAX: u32 = 16 << 10;
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a client has to read its last responses before the connection is closed.
const LINGER: Duration = Duration::from_secs(2);

/// The client that makes a call. Behind a trusted proxy, the calls of one connection can have
/// different addresses.
#[derive(Clone)]
pub(super) struct Peer {
    pub(super) address: SocketAddr,
    certificate: Option<Arc<[u8]>>,
    login: Rc<RefCell<Option<Login>>>,
    /// The connection's account on a broker without access rules.
    own_account: Account,
    calls: watch::Sender<usize>,
}

impl Peer {
    fn for_call(self: &Rc<Self>, cx: &Context, headers: &http::HeaderMap) -> Rc<Self> {
        match cx.client_address(self.address, headers) {
            address if address == self.address => Rc::clone(self),
            address => Rc::new(Self { address, ..Self::clone(self) }),
        }
    }

    pub(super) async fn login(
        &self,
        cx: &Context,
        authorization: Option<Vec<u8>>,
    ) -> Result<Principal, ApiError> {
        let attempt = LoginAttempt {
            uid: None,
            credential: authorization.as_deref().map_or(Credential::Absent, Credential::Header),
            certificate: self.certificate.as_deref(),
            port: Port::Traffic,
            peer: self.address,
            unix_ms: unix_ms(),
        };
        cx.login(attempt, &self.login).await
    }

    /// The account that pays for the connection's messages, or `None` until it has logged in.
    pub(super) fn account(&self, cx: &Context) -> Option<Account> {
        if !cx.has_access_rules() {
            return Some(self.own_account.clone());
        }
        let login = self.login.borrow();
        Some(cx.broker.accounts.of(login.as_ref()?.principal().caller.name()))
    }

    /// Counts a call as active. The connection is not idle until the guard is dropped.
    pub(super) fn begin_call(self: &Rc<Self>) -> impl Drop + use<> {
        self.calls.send_modify(|calls| *calls += 1);
        scopeguard::guard(Rc::clone(self), |this| this.calls.send_modify(|calls| *calls -= 1))
    }

    async fn idle_for(&self, time: Duration) {
        let mut calls = self.calls.subscribe();
        while timeout(time, calls.changed()).await.is_ok() || *calls.borrow() > 0 {}
    }
}

/// Pings the client at intervals. Returns only with an error, when the client stops responding.
async fn ping_loop(mut pings: PingPong, windows: &Windows) -> anyhow::Result<()> {
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        let sent_at = Instant::now();
        timeout(PING_TIMEOUT, pings.ping(Ping::opaque())).await??;
        windows.alive_at.set(Some(sent_at));
    }
}

impl Server {
    pub(super) fn accept(self: &Rc<Self>, stream: TcpStream, permit: Box<dyn Send>) {
        let this = Rc::clone(self);
        spawn_local(async move {
            if let Err(error) = this.handshake(stream).await {
                tracing::debug!(%error, "a gRPC connection has failed");
            }
            drop(permit);
        });
    }

    async fn handshake(self: &Rc<Self>, stream: TcpStream) -> anyhow::Result<()> {
        stream.set_nonblocking(true)?;
        let (address, stream) = (stream.peer_addr()?, tokio::net::TcpStream::from_std(stream)?);
        let peer = |certificate| Peer {
            address,
            certificate,
            login: Rc::default(),
            own_account: self.cx.broker.accounts.of(None),
            calls: Default::default(),
        };
        let Some(tls) = self.cx.tls() else {
            return self.serve_connection(stream, peer(None)).await;
        };
        let mut tls = ServerConfig::clone(&tls);
        tls.alpn_protocols = vec![b"h2".into()];
        let handshake = TlsAcceptor::from(Arc::new(tls)).accept(stream);
        let stream = timeout(self.cx.config.request_timeout, handshake).await??;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let peer = peer(certificate.map(|der| Arc::from(&**der)));
        self.serve_connection(stream, peer).await
    }

    async fn serve_connection(
        self: &Rc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        peer: Peer,
    ) -> anyhow::Result<()> {
        let (peer, _shutdown_delay) = (Rc::new(peer), self.cx.delay_shutdown());
        let (cx, windows) = (&self.cx, Rc::<Windows>::default());
        let handshake = h2::server::Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_header_list_size(METADATA_BYTES_MAX)
            .max_concurrent_streams(CALLS_MAX)
            .handshake(ScannedSocket::new(stream, &windows));
        let handshake = timeout(cx.config.idle_timeout, handshake);
        let mut connection = cx.unless_draining(handshake).await???;
        let pings = connection.ping_pong().context("the pings are taken")?;
        let accept_all = async |connection: &mut h2::server::Connection<_, _>| {
            while let Some((request, responder)) = connection.accept().await.transpose()? {
                let window = windows.open(responder.stream_id().as_u32());
                let peer = peer.for_call(cx, request.headers());
                spawn_local(http2::respond(
                    responder,
                    Rc::clone(self).serve(peer, window, request),
                ));
            }
            anyhow::Ok(())
        };
        tokio::select! {
            outcome = accept_all(&mut connection) => return outcome,
            outcome = ping_loop(pings, &windows) => return outcome,
            _ = cx.unless_draining(peer.idle_for(cx.config.idle_timeout)) => {}
        }
        connection.graceful_shutdown();
        timeout(LINGER, accept_all(&mut connection)).await?
    }
}
