//! Checks shared memory and the multicast lines. No check sends a packet.

use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use millrace_shm::Rings;
use rustix::fs::{Access, access};
use rustix::net::sockopt;

use super::Check;
use super::kernel::Kernel;
use crate::policy::MulticastTable;
use crate::settings::Settings;
use crate::udp;

/// With this, a receiver outlasts a pause of some milliseconds on a line of a gigabit.
const UDP_BUFFER_BYTES_WANTED: u64 = 4 << 20;
const IP_AND_UDP_HEADER_BYTES: usize = 28;

pub(super) fn check_shared_memory(settings: &Settings) -> Check {
    let Some(path) = &settings.local_socket else {
        return Check::Pass("off, since millrace.local.socket is not set".into());
    };
    let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
    if let Err(error) = access(folder, Access::WRITE_OK | Access::EXEC_OK) {
        let remedy =
            "make that folder, as RuntimeDirectory=millrace does for /run/millrace under systemd";
        return Check::Fatal(
            format!("cannot make a socket in {}: {error}", folder.display()),
            remedy.into(),
        );
    }
    if let Err(error) = UnixStream::pair().and_then(|(own, _other)| Rings::offer(own.as_fd(), b"."))
    {
        let remedy = "allow memfd_create in any seccomp profile";
        return Check::Fatal(format!("cannot make rings: {error}"), remedy.into());
    }
    match settings.spin.is_zero() {
        true => Check::Advice(
            format!(
                "at {}, but a shard sleeps between events, and takes microseconds to wake",
                path.display()
            ),
            "set millrace.io.spin, if the shards have cores of their own".into(),
        ),
        false => Check::Pass(format!("at {}, and the shards spin", path.display())),
    }
}

pub(super) fn check_multicast(tables: &[MulticastTable], kernel: &Kernel<'_>) -> Vec<Check> {
    if tables.is_empty() {
        return vec![Check::Pass("off, since the policy file has no [[multicast]] table".into())];
    }
    let mut checks = Vec::new();
    for table in tables {
        checks.extend(table.destinations().map(|(address, interface)| {
            match udp::open_sender(address, interface, table.ttl) {
                Ok(socket) => check_route(table, &socket, address),
                Err(error) => Check::Fatal(
                    format!("{error:#}"),
                    format!("correct interface at {}", table.place),
                ),
            }
        }));
    }
    let is_small = |name: &&str| {
        let bytes =
            kernel.read(&format!("proc/sys/net/core/{name}")).and_then(|it| it.parse().ok());
        bytes.is_some_and(|bytes: u64| bytes < UDP_BUFFER_BYTES_WANTED)
    };
    checks.extend(["wmem_max", "rmem_max"].into_iter().filter(is_small).map(|name| {
        Check::Advice(
            format!("net.core.{name} leaves a UDP socket little room for a burst"),
            format!("sysctl net.core.{name}={UDP_BUFFER_BYTES_WANTED}, on the receivers too"),
        )
    }));
    checks
}

/// Connecting a UDP socket only looks up the route.
fn check_route(table: &MulticastTable, socket: &UdpSocket, address: SocketAddrV4) -> Check {
    let found = format!("{:?} to {address}", table.line.topic);
    let route =
        socket.connect(address).and_then(|()| Ok((socket.local_addr()?, sockopt::ip_mtu(socket)?)));
    match route.map(|(own, mtu)| (own.ip(), mtu as usize - IP_AND_UDP_HEADER_BYTES)) {
        Err(error) => Check::Advice(
            format!("{found} has no route, so nothing would be sent: {error}"),
            format!("set interface at {}, or add a route", table.place),
        ),
        Ok((_, bytes_max)) if bytes_max < table.line.packet_bytes => Check::Advice(
            format!("{found} would be fragmented"),
            format!("set packet_size to at most {bytes_max} at {}", table.place),
        ),
        Ok((own, _)) => Check::Pass(format!("{found}, from {own}")),
    }
}
