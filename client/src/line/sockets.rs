//! The UDP sockets of a line's receiver.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

/// What a socket is asked to buffer. The kernel gives no more than `net.core.rmem_max`.
const RECEIVE_BUFFER_BYTES: usize = 16 << 20;

/// Opens a socket on a unicast address, or joins a group on `interface`.
pub(super) fn open(address: SocketAddrV4, interface: Ipv4Addr) -> io::Result<UdpSocket> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    let is_group = address.ip().is_multicast();
    // Several programs on a machine may join the same group.
    sockopt::set_socket_reuseaddr(&socket, is_group)?;
    sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER_BYTES)?;
    bind(&socket, &address)?;
    if is_group {
        sockopt::set_ip_add_membership(&socket, address.ip(), &interface)?;
    }
    Ok(socket.into())
}
