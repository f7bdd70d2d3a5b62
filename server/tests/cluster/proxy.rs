//! A TCP proxy on loopback that can block all traffic, as a broken network does. The blocked
//! traffic arrives once it is unblocked.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// Each Kafka broker's address, and that of the proxy in front of it.
type Aliases = Arc<[(SocketAddr, SocketAddr)]>;

pub(crate) struct Proxy {
    /// The address of the proxy for the first server.
    pub(crate) address: SocketAddr,
    others: Vec<SocketAddr>,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, Copy, Default)]
struct State {
    target: Option<SocketAddr>,
    is_blocked: bool,
    is_dropped: bool,
}

fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

impl Proxy {
    pub(crate) fn new(target: Option<SocketAddr>) -> Self {
        let (listener, state) =
            (listen(), Arc::new(Mutex::new(State { target, ..State::default() })));
        let address = listener.local_addr().unwrap();
        serve(listener, None, Arc::default(), Arc::clone(&state));
        Self { address, others: Vec::new(), state }
    }

    /// Kafka advertises its brokers' own addresses, which would let clients bypass the proxy. This
    /// proxy rewrites them.
    pub(crate) fn to_kafka(brokers: &[SocketAddr]) -> Self {
        let listeners = Vec::from_iter(brokers.iter().map(|_| listen()));
        let own = Vec::from_iter(listeners.iter().map(|it| it.local_addr().unwrap()));
        let aliases = Aliases::from_iter(brokers.iter().copied().zip(own.clone()));
        let state = Arc::default();
        for (listener, broker) in listeners.into_iter().zip(brokers) {
            serve(listener, Some(*broker), Arc::clone(&aliases), Arc::clone(&state));
        }
        Self { address: own[0], others: own[1..].to_vec(), state }
    }

    pub(crate) fn set_target(&self, target: SocketAddr) {
        self.state.lock().unwrap().target = Some(target);
    }

    pub(crate) fn set_blocked(&self, is_blocked: bool) {
        self.state.lock().unwrap().is_blocked = is_blocked;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        *self.state.lock().unwrap() = State { is_dropped: true, ..State::default() };
        self.others.iter().chain([&self.address]).for_each(|it| drop(TcpStream::connect(it)));
    }
}

fn serve(
    listener: TcpListener,
    fixed: Option<SocketAddr>,
    aliases: Aliases,
    state: Arc<Mutex<State>>,
) {
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let State { target, is_dropped: false, .. } = *state.lock().unwrap() else { return };
            let Some(server) = fixed.or(target).and_then(|it| TcpStream::connect(it).ok()) else {
                continue;
            };
            for (from, to, aliases) in
                [(&client, &server, Arc::default()), (&server, &client, aliases.clone())]
            {
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                let state = Arc::clone(&state);
                thread::spawn(move || copy(from, to, &aliases, &state));
            }
        }
    });
}

fn read_some(from: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut buffer = [0; 1 << 14];
    from.read(&mut buffer).map(|len| buffer[..len].to_vec())
}

/// Reads exactly one response, however TCP split it, and replaces Kafka's addresses with the
/// proxy's.
fn read_kafka_answer(kafka: &mut TcpStream, aliases: &Aliases) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    kafka.read_exact(&mut len)?;
    let mut answer = [&len[..], &vec![0; u32::from_be_bytes(len) as usize]].concat();
    kafka.read_exact(&mut answer[4..])?;
    for (real, own) in aliases.iter() {
        let [real, own] =
            [real, own].map(|it| [&b"127.0.0.1"[..], &u32::from(it.port()).to_be_bytes()].concat());
        // An answer that names a broker does so near its start.
        if let Some(at) = answer.windows(real.len()).take(512).position(|window| window == real) {
            answer[at..at + own.len()].copy_from_slice(&own);
        }
    }
    Ok(answer)
}

fn copy(mut from: TcpStream, mut to: TcpStream, aliases: &Aliases, state: &Mutex<State>) {
    let _ = to.set_nodelay(true);
    loop {
        let read = if aliases.is_empty() {
            read_some(&mut from)
        } else {
            read_kafka_answer(&mut from, aliases)
        };
        let bytes = read.unwrap_or_default();
        while state.lock().unwrap().is_blocked {
            thread::sleep(Duration::from_millis(10));
        }
        if bytes.is_empty() || to.write_all(&bytes).is_err() {
            return drop(to.shutdown(Shutdown::Both));
        }
    }
}
