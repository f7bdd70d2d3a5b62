//! Binds the ports, and hands new connections to the shards in turn.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use millrace_core::{ApiError, ErrorCode};
use millrace_frontend::{JSON, Port, Response};
use millrace_gateway::Input;
use millrace_io::{Accepted, Acceptor, Mailbox};

use crate::settings::Settings;
use crate::shard::Mail;
use crate::state::ServerState;

/// Connections that only the admin port may use, so that a full broker can still be inspected.
const ADMIN_RESERVE: usize = 8;

/// Descriptors that are reserved for the connections to a backend.
const BACKEND_DESCRIPTORS: usize = 512;

/// Descriptors that are reserved for the connections to webhooks and workers.
const OUTBOUND_DESCRIPTORS: usize = 5120;

/// Whether a listener's connections go to the shards or to the gateway.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ListenerKind {
    Http(Port),
    /// The Unix socket, which has the routes of the traffic port.
    Local,
    Grpc,
}

/// Counts a gRPC connection as open until it is dropped.
struct ConnectionGuard(Arc<ServerState>);

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) fn listen(settings: &Settings) -> anyhow::Result<Vec<(ListenerKind, TcpListener)>> {
    use ListenerKind::{Grpc, Http};
    let gateway = &settings.gateway;
    let ports = [
        ("traffic", "eventmesh.http.port", Http(Port::Traffic), Some(settings.http_port)),
        ("admin", "eventmesh.admin.port", Http(Port::Admin), Some(settings.admin_port)),
        ("websocket", "eventmesh.ws.port", Http(Port::Traffic), settings.ws_port),
        ("a2a", "eventmesh.a2a.port", Http(Port::A2a), gateway.has_a2a.then_some(gateway.a2a_port)),
        ("grpc", "eventmesh.grpc.port", Grpc, gateway.grpc_port),
    ];
    let mut listeners = Vec::new();
    for (name, key, kind, number) in ports {
        let Some(address) = number.map(|number| SocketAddr::new(settings.bind, number)) else {
            continue;
        };
        let listener = millrace_io::listen(address)
            .with_context(|| format!("cannot listen on {address} ({key})"))?;
        tracing::info!(listener = %name, address = %listener.local_addr()?, "listening");
        listeners.push((kind, listener));
    }
    Ok(listeners)
}

/// Removes the Unix socket's file when it is dropped.
pub(super) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // The next start replaces one that stays.
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Without an access file, whoever can connect may do anything, so only the broker's user and group can.
pub(super) fn listen_locally(settings: &Settings) -> anyhow::Result<Option<(OwnedFd, SocketFile)>> {
    let Some(path) = &settings.local_socket else { return Ok(None) };
    let mode = if settings.access_file.is_some() { 0o666 } else { 0o660 };
    let listener = millrace_io::listen_locally(path, mode)
        .with_context(|| format!("cannot listen on {} (millrace.local.socket)", path.display()))?;
    tracing::info!(listener = %"local", path = %path.display(), "listening");
    Ok(Some((listener.into(), SocketFile(path.clone()))))
}

pub(super) fn spawn(
    listeners: Vec<(ListenerKind, TcpListener)>,
    local: Option<OwnedFd>,
    state: &Arc<ServerState>,
    mailboxes: &Arc<[Mailbox<Mail>]>,
    descriptors: u64,
) -> anyhow::Result<Acceptor> {
    // Clients must never take the descriptors that a log needs to grow.
    let for_backend =
        state.settings.backend().map_or(0, |_| BACKEND_DESCRIPTORS.min(descriptors as usize / 4));
    let calls_out = !state.settings.gateway.webhook_allow.is_empty();
    let for_outbound = usize::from(calls_out) * OUTBOUND_DESCRIPTORS.min(descriptors as usize / 4);
    let own = 28 + 4 * (mailboxes.len() + state.broker.config.logs) + for_backend + for_outbound;
    let possible_max = usize::try_from(descriptors).unwrap_or(usize::MAX).saturating_sub(own);
    let (state, mailboxes) = (Arc::clone(state), Arc::clone(mailboxes));
    let mut next_shards = [0; 4];
    let accepted = move |kind, stream: Accepted| {
        let reserve = if kind == ListenerKind::Http(Port::Admin) { 0 } else { ADMIN_RESERVE };
        let wanted_max =
            state.limits.connections_max().map_or(usize::MAX, |max| max + ADMIN_RESERVE);
        if state.connections.load(Ordering::Relaxed) + reserve >= wanted_max.min(possible_max) {
            state.metrics.connections_refused.add(1);
            // A TLS handshake is too much work for a refusal, so there the connection is just
            // closed.
            let has_tls = state.settings.has_tls() && kind != ListenerKind::Local;
            return if has_tls || kind == ListenerKind::Grpc {
                drop(stream)
            } else if wanted_max < possible_max {
                refuse(stream, "millrace.connections.max allows")
            } else {
                refuse(stream, &format!("{descriptors} descriptors allow"))
            };
        }
        state.connections.fetch_add(1, Ordering::Relaxed);
        // Each listener has its own rotation. Otherwise a scraper's rhythm could put all clients on one
        // shard.
        let (port, next_shard) = match kind {
            ListenerKind::Http(port) => (port, &mut next_shards[port as usize]),
            ListenerKind::Local => (Port::Traffic, &mut next_shards[3]),
            ListenerKind::Grpc => {
                let input =
                    Input::Grpc(stream.into(), Box::new(ConnectionGuard(Arc::clone(&state))));
                return mailboxes[mailboxes.len() - 1]
                    .post_blocking(Mail::Gateway(Box::new(input)));
            }
        };
        mailboxes[*next_shard].post_blocking(Mail::Connection(port, stream));
        *next_shard = (*next_shard + 1) % state.metrics.shards.len();
    };
    let ports = listeners.into_iter().map(|(kind, listener)| (kind, listener.into()));
    Ok(Acceptor::spawn(ports.chain(local.map(|it| (ListenerKind::Local, it))).collect(), accepted)?)
}

fn refuse(mut stream: Accepted, limit: &str) {
    let error = ApiError::new(
        ErrorCode::Overloaded,
        format!("the broker has all the connections that {limit}"),
    );
    let (Response { status, body, .. }, mut response) = (Response::of_error(error), Vec::new());
    millrace_proto_http::Response::new(&mut response, status)
        .header("Connection", "close")
        .header("Retry-After", "1")
        .body(JSON, &body);
    // Closing with the request unread would reset the connection. The response is only a courtesy,
    // so errors are ignored.
    let _ = stream
        .set_nonblocking(true)
        .map(|()| (stream.read(&mut [0; 4096]), stream.write(&response)));
}
