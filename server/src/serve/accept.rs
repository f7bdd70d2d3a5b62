//! Binds the ports, and deals new connections out to the shards in turn.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use millrace_bridges::eventmesh::Arrival;
use millrace_io::{Acceptor, Mailbox};
use millrace_proto_http::Response;

use crate::api::{Failure, JSON, Port, Site};
use crate::settings::Settings;
use crate::shard::Mail;

/// Connections that only the admin port may use, so that a full broker can still be looked at.
const ADMIN_RESERVE: usize = 8;

/// Left for the connections to a backend.
const BACKEND_DESCRIPTORS: usize = 512;

/// Likewise for those to webhooks and workers.
const OUTBOUND_DESCRIPTORS: usize = 5120;

/// What a listener's connections speak.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Door {
    Http(Port),
    Grpc,
}

/// A gRPC connection's place among all connections.
struct Seat(Arc<Site>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) fn listen(settings: &Settings) -> anyhow::Result<Vec<(Door, TcpListener)>> {
    let mesh = &settings.mesh;
    let ports = [
        ("traffic", "eventmesh.http.port", Door::Http(Port::Traffic), Some(settings.http_port)),
        ("admin", "eventmesh.admin.port", Door::Http(Port::Admin), Some(settings.admin_port)),
        ("websocket", "eventmesh.ws.port", Door::Http(Port::Traffic), settings.ws_port),
        ("a2a", "eventmesh.a2a.port", Door::Http(Port::A2a), mesh.has_a2a.then_some(mesh.a2a_port)),
        ("grpc", "eventmesh.grpc.port", Door::Grpc, mesh.grpc_port),
    ];
    let mut listeners = Vec::new();
    for (name, key, door, number) in ports {
        let Some(address) = number.map(|number| SocketAddr::new(settings.bind, number)) else {
            continue;
        };
        let listener = millrace_io::listen(address)
            .with_context(|| format!("cannot listen on {address} ({key})"))?;
        tracing::info!(listener = %name, address = %listener.local_addr()?, "listening");
        listeners.push((door, listener));
    }
    Ok(listeners)
}

pub(super) fn spawn(
    listeners: Vec<(Door, TcpListener)>,
    site: &Arc<Site>,
    mailboxes: &Arc<[Mailbox<Mail>]>,
    descriptors: u64,
) -> anyhow::Result<Acceptor> {
    // Clients must never take the descriptors that a log needs to grow.
    let for_backend =
        site.settings.backend().map_or(0, |_| BACKEND_DESCRIPTORS.min(descriptors as usize / 4));
    let calls_out = !site.settings.mesh.webhook_allow.is_empty();
    let for_calls = usize::from(calls_out) * OUTBOUND_DESCRIPTORS.min(descriptors as usize / 4);
    let own = 28 + 4 * (mailboxes.len() + site.broker.config.logs) + for_backend + for_calls;
    let connections_max = usize::try_from(descriptors).unwrap_or(usize::MAX).saturating_sub(own);
    let wanted_max = site.settings.connections_max.map_or(usize::MAX, |max| max + ADMIN_RESERVE);
    let limit = if wanted_max < connections_max {
        "millrace.connections.max allows".to_owned()
    } else {
        format!("{descriptors} descriptors allow")
    };
    let connections_max = connections_max.min(wanted_max);
    let (site, mailboxes) = (Arc::clone(site), Arc::clone(mailboxes));
    let mut turns = [0; 3];
    let accepted = move |door, stream| {
        let reserve = if door == Door::Http(Port::Admin) { 0 } else { ADMIN_RESERVE };
        if site.connections.load(Ordering::Relaxed) + reserve >= connections_max {
            site.figures.connections_refused.add(1);
            // A handshake is too much work for a refusal, so under TLS the close has to say it.
            return if site.settings.has_tls() || door == Door::Grpc {
                drop(stream)
            } else {
                refuse(stream, &limit)
            };
        }
        site.connections.fetch_add(1, Ordering::Relaxed);
        let Door::Http(port) = door else {
            let arrival = Arrival::Grpc(stream, Box::new(Seat(Arc::clone(&site))));
            return mailboxes[mailboxes.len() - 1]
                .post_patiently(Mail::ToBridge(Box::new(arrival)));
        };
        // Each port has its own turn, or a scraper's rhythm could put all clients on one shard.
        let turn = &mut turns[port as usize];
        mailboxes[*turn].post_patiently(Mail::Connection(port, stream));
        *turn = (*turn + 1) % site.figures.shards.len();
    };
    Ok(Acceptor::spawn(listeners, accepted)?)
}

fn refuse(mut stream: TcpStream, limit: &str) {
    let (mut body, mut response) = (Vec::new(), Vec::new());
    let failure = Failure::overloaded(format!("the broker has all the connections that {limit}"));
    failure.write_json(&mut body);
    Response::new(&mut response, failure.status)
        .header("Connection", "close")
        .header("Retry-After", "1")
        .body(JSON, &body);
    // Closing with the request unread would reset the connection. This is a courtesy either way.
    let _ = stream
        .set_nonblocking(true)
        .map(|()| (stream.read(&mut [0; 4096]), stream.write(&response)));
}
