//! The UDP sockets of a multicast line.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_multicast::{Sockets, Stats};
use rustix::net::sockopt;

use crate::policy::MulticastTable;

/// What a socket is asked to buffer. The kernel gives no more than `net.core.wmem_max` or `rmem_max`.
const BUFFER_BYTES: usize = 4 << 20;

pub(crate) struct LineSockets {
    senders: Vec<Sender>,
    /// The main thread keeps this too, so that a reload can pass it on to the line's successor.
    pub(crate) requests: Option<Arc<UdpSocket>>,
    /// Whether a request may wait, as far as the loop has seen.
    pub(crate) is_readable: Cell<bool>,
    stats: Arc<Stats>,
}

struct Sender {
    socket: UdpSocket,
    address: SocketAddrV4,
    has_logged: bool,
}

impl LineSockets {
    pub(crate) fn open(
        table: &MulticastTable,
        requests: Option<Arc<UdpSocket>>,
        stats: &Arc<Stats>,
    ) -> Result<Self> {
        let open = |(address, interface)| {
            let socket = open_sender(address, interface, table.ttl)?;
            Ok(Sender { socket, address, has_logged: false })
        };
        let senders = table.destinations().map(open).collect::<Result<_>>()?;
        Ok(Self { senders, requests, is_readable: false.into(), stats: Arc::clone(stats) })
    }
}

/// The socket is not connected. It would otherwise fail a send for each that an absent unicast receiver
/// has refused.
pub(crate) fn open_sender(
    address: SocketAddrV4,
    interface: Option<Ipv4Addr>,
    ttl: Option<u32>,
) -> Result<UdpSocket> {
    let any = if address.ip().is_loopback() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
    let own = interface.unwrap_or(any);
    let open = || -> io::Result<_> {
        let socket = UdpSocket::bind((own, 0))?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
        if address.ip().is_multicast() {
            sockopt::set_ip_multicast_if(&socket, &own)?;
            socket.set_multicast_ttl_v4(ttl.unwrap_or(1))?;
        } else if let Some(ttl) = ttl {
            socket.set_ttl(ttl)?;
        }
        Ok(socket)
    };
    open().with_context(|| {
        format!("cannot send to {address} from the interface with the address {own}")
    })
}

/// Where a table's requests come in. Unless `request_allow` names another machine, that is on loopback.
pub(crate) fn request_address(table: &MulticastTable) -> Option<SocketAddrV4> {
    let is_local = table
        .line
        .request_allow
        .iter()
        .all(|it| it.network().is_loopback() && it.broadcast().is_loopback());
    let own = if is_local { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
    table.request_port.map(|port| SocketAddrV4::new(own, port))
}

pub(crate) fn open_request_socket(address: SocketAddrV4) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
    sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
    Ok(socket)
}

impl Sockets for LineSockets {
    /// An address that has no room does not hold up the others, since that is what a second one is for.
    fn send(&mut self, packet: &[u8]) -> bool {
        let (mut full, mut failed) = (0, 0);
        for Sender { socket, address, has_logged } in &mut self.senders {
            match socket.send_to(packet, *address) {
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => full += 1,
                Err(error) => {
                    failed += 1;
                    if !std::mem::replace(has_logged, true) {
                        tracing::error!(%address, %error, "cannot send a multicast line; further failures are only counted");
                    }
                }
            }
        }
        let is_offered_again = full > 0 && full + failed == self.senders.len();
        self.stats.send_errors.add(if is_offered_again { 0 } else { full + failed });
        !is_offered_again
    }

    fn receive_request(&mut self, buffer: &mut [u8]) -> Option<(usize, SocketAddr)> {
        let request =
            self.requests.as_ref().filter(|_| self.is_readable.get())?.recv_from(buffer).ok();
        self.is_readable.set(request.is_some());
        request
    }

    fn answer(&mut self, to: SocketAddr, packet: &[u8]) {
        let is_sent =
            self.requests.as_ref().is_some_and(|socket| socket.send_to(packet, to).is_ok());
        self.stats.send_errors.add(usize::from(!is_sent));
    }
}
