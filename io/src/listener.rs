//! Listening sockets, and the thread that accepts on them.
//!
//! One thread accepts for all loops. That spreads connections evenly, which `SO_REUSEPORT` does
//! not, keeps a second process off the port, and keeps a storm of reconnects off the loops.

use std::fs::{self, Permissions};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockAddr, Socket, Type};

/// A process that was just killed may hold its port a little longer.
const BIND_RETRY_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Unsent bytes that the kernel may hold for one connection. Left alone it takes megabytes, which a
/// slow reader would have to work through before it saw anything current.
const KERNEL_UNSENT_BYTES_MAX: u32 = 64 << 10;

/// Raises the limit on open descriptors as far as allowed, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If that is refused, the limit in force is what counts.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Binds a port. Accepted connections inherit the options that are set here.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(KERNEL_UNSENT_BYTES_MAX)?;
    let deadline = Instant::now() + BIND_RETRY_TIMEOUT;
    while let Err(error) = socket.bind(&address.into()) {
        if error.kind() != io::ErrorKind::AddrInUse || Instant::now() >= deadline {
            return Err(error);
        }
        thread::sleep(RETRY_PAUSE);
    }
    // The kernel lowers this to `net.core.somaxconn`.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Binds a Unix socket, and gives its file `mode`. It replaces one that a killed process has left.
pub fn listen_locally(path: &Path, mode: u32) -> io::Result<UnixListener> {
    let address = SockAddr::unix(path)?;
    let new_socket = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    let deadline = Instant::now() + BIND_RETRY_TIMEOUT;
    while let Ok(found) = fs::symlink_metadata(path) {
        if !found.file_type().is_socket() {
            return Err(io::Error::other("a file that is no socket has this name"));
        }
        match new_socket()?.connect(&address) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ if Instant::now() < deadline => thread::sleep(RETRY_PAUSE),
            _ => return Err(io::Error::other("another process listens there")),
        }
    }
    let socket = new_socket()?;
    refuse_descriptors(&socket);
    socket.bind(&address)?;
    // Nobody can connect before the `listen`.
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Keeps clients from sending descriptors, which a loop would have to close, and closing can block.
/// Linux has this option from 6.16 on.
#[expect(unsafe_code, reason = "no library has this option yet")]
fn refuse_descriptors(socket: &Socket) {
    const SO_PASSRIGHTS: libc::c_int = 83;
    let (off, len): (libc::c_int, _) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    let value = (&raw const off).cast();
    // SAFETY: The descriptor is open, and the pointer is to an `int` that outlives the call.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_PASSRIGHTS, value, len) };
}

/// A connection that has just been accepted, on a port or on a Unix socket.
pub type Accepted = Socket;

/// The accepting thread.
#[derive(Debug)]
pub struct Acceptor {
    /// Closing it wakes the thread.
    stop: UnixStream,
    thread: JoinHandle<()>,
}

impl Acceptor {
    /// Hands each new connection to `accepted`, with the tag of its listener.
    pub fn spawn<T: Copy + Send + 'static>(
        listeners: Vec<(T, OwnedFd)>,
        mut accepted: impl FnMut(T, Accepted) + Send + 'static,
    ) -> io::Result<Self> {
        let (stop, stopped) = UnixStream::pair()?;
        let thread = thread::Builder::new().name("accept".into()).spawn(move || {
            let mut watched: Vec<_> =
                listeners.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::IN)).collect();
            watched.push(PollFd::new(&stopped, PollFlags::IN));
            let mut failing = false;
            // After an interrupted wait, `accept` simply finds nothing.
            while poll(&mut watched, None).is_err() || watched[listeners.len()].revents().is_empty()
            {
                for (tag, listener) in &listeners {
                    match socket2::SockRef::from(listener).accept() {
                        Ok((stream, _)) => {
                            failing = false;
                            accepted(*tag, stream);
                        }
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                        Err(error) => {
                            if !std::mem::replace(&mut failing, true) {
                                tracing::warn!(%error, "cannot accept connections for now");
                            }
                            // Out of descriptors, the listener stays ready and would be spun on.
                            thread::sleep(RETRY_PAUSE);
                        }
                    }
                }
            }
        })?;
        Ok(Self { stop, thread })
    }

    /// Closes the listeners.
    pub fn stop(self) {
        drop(self.stop);
        self.thread.join().expect("the accepting thread does not panic");
    }
}
