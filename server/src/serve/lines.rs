//! Opens the sockets of the multicast lines, and hands them to their thread.

use std::net::{SocketAddrV4, UdpSocket};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
use millrace_core::ChangeStep;
use millrace_multicast::{LineConfig, Stats};

use super::changes::take_step;
use super::threads::Threads;
use crate::policy::MulticastTable;
use crate::shard::{LineChange, Mail};
use crate::udp::{self, LineSockets};

/// The request sockets of the lines that are in force. A port cannot be bound a second time, so a
/// reload passes them on.
#[derive(Default)]
pub(super) struct RequestSockets(Vec<RequestSocket>);

#[derive(Clone)]
struct RequestSocket {
    /// As the table has it, so perhaps with port 0.
    address: SocketAddrV4,
    /// The first address of its line.
    line: SocketAddrV4,
    socket: Arc<UdpSocket>,
}

/// Lines whose sockets are open, and which send nothing yet.
pub(super) struct OpenLines {
    lines: Vec<(LineConfig, LineSockets)>,
    requests: RequestSockets,
}

impl RequestSockets {
    pub(super) fn open_lines(
        &self,
        tables: &[MulticastTable],
        stats: &Arc<Stats>,
    ) -> Result<OpenLines> {
        let mut open = OpenLines { lines: Vec::new(), requests: Self::default() };
        for table in tables {
            let requests =
                udp::request_address(table).map(|address| self.socket_for(table, address));
            let requests = requests.transpose().with_context(|| table.place.clone())?;
            let socket = requests.as_ref().map(|it| Arc::clone(&it.socket));
            let sockets =
                LineSockets::open(table, socket, stats).with_context(|| table.place.clone())?;
            open.lines.push((table.line.clone(), sockets));
            open.requests.0.extend(requests);
        }
        Ok(open)
    }

    fn socket_for(&self, table: &MulticastTable, address: SocketAddrV4) -> Result<RequestSocket> {
        let (line, port) = (table.line.addresses[0], address.port());
        let is_same =
            |old: &&RequestSocket| old.address.port() == port && (port != 0 || old.line == line);
        if let Some(old) = self.0.iter().find(is_same) {
            ensure!(
                old.address == address || old.address.ip().is_unspecified(),
                "request_port {port} listens on loopback, and only a restart opens it to other machines"
            );
            return Ok(RequestSocket { line, ..old.clone() });
        }
        let socket = udp::open_request_socket(address)
            .with_context(|| format!("cannot listen for requests on {address}"))?;
        tracing::info!(topic = ?table.line.topic, address = %socket.local_addr()?, "taking requests for gaps");
        Ok(RequestSocket { address, line, socket: socket.into() })
    }
}

impl OpenLines {
    /// Puts these lines in place of the earlier ones. Every event that is accepted afterwards is sent.
    pub(super) fn start(self, threads: &Threads) -> RequestSockets {
        let limits = Vec::from_iter(self.lines.iter().map(|(config, _)| config.payload_limit()));
        take_step(threads, |_| ChangeStep::LimitPayloads(limits.clone()));
        let shard = threads.placement.multicast().expect("a broker has a multicast thread");
        let (started, wait) = mpsc::channel();
        let change = LineChange { lines: self.lines, started };
        threads.mailboxes[usize::from(shard.0)].post_blocking(Mail::Lines(change.into()));
        _ = wait.recv();
        self.requests
    }
}
