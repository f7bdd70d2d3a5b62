//! A proxy on loopback that can hold up all traffic, as a broken network does. What it has held up
//! arrives when it opens again.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// Takes what is to be passed on next from the first stream to the second.
type Reader = fn(&mut TcpStream, &TcpStream) -> io::Result<Vec<u8>>;

pub(crate) struct Valve {
    pub(crate) address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, Copy, Default)]
struct State {
    target: Option<SocketAddr>,
    is_shut: bool,
    is_dropped: bool,
}

impl Valve {
    pub(crate) fn new(target: Option<SocketAddr>) -> Self {
        Self::open(target, read_some)
    }

    /// Kafka tells its clients its own address, which would lead them around the valve.
    pub(crate) fn to_kafka(kafka: SocketAddr) -> Self {
        Self::open(Some(kafka), read_kafka_answer)
    }

    fn open(target: Option<SocketAddr>, read_answer: Reader) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let valve = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::new(Mutex::new(State { target, ..State::default() })),
        };
        let state = Arc::clone(&valve.state);
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let State { target, is_dropped: false, .. } = *state.lock().unwrap() else {
                    return;
                };
                let Some(far) = target.and_then(|target| TcpStream::connect(target).ok()) else {
                    continue;
                };
                for (from, to, read) in
                    [(&near, &far, read_some as Reader), (&far, &near, read_answer)]
                {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let state = Arc::clone(&state);
                    thread::spawn(move || copy(from, to, read, &state));
                }
            }
        });
        valve
    }

    pub(crate) fn lead_to(&self, target: SocketAddr) {
        self.state.lock().unwrap().target = Some(target);
    }

    pub(crate) fn set_shut(&self, is_shut: bool) {
        self.state.lock().unwrap().is_shut = is_shut;
    }
}

impl Drop for Valve {
    fn drop(&mut self) {
        *self.state.lock().unwrap() = State { is_dropped: true, ..State::default() };
        let _ = TcpStream::connect(self.address);
    }
}

fn read_some(from: &mut TcpStream, _: &TcpStream) -> io::Result<Vec<u8>> {
    let mut buffer = [0; 1 << 14];
    from.read(&mut buffer).map(|len| buffer[..len].to_vec())
}

/// Exactly one answer, however it was cut or joined to others, with the valve's address for Kafka's.
fn read_kafka_answer(kafka: &mut TcpStream, client: &TcpStream) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    kafka.read_exact(&mut len)?;
    let mut answer = [&len[..], &vec![0; u32::from_be_bytes(len) as usize]].concat();
    kafka.read_exact(&mut answer[4..])?;
    let [real, own] = [kafka.peer_addr()?, client.local_addr()?]
        .map(|address| [&b"\x09127.0.0.1"[..], &u32::from(address.port()).to_be_bytes()].concat());
    // An answer that names a broker does so near its start.
    if let Some(at) = answer.windows(real.len()).take(256).position(|window| window == real) {
        answer[at..at + own.len()].copy_from_slice(&own);
    }
    Ok(answer)
}

fn copy(mut from: TcpStream, mut to: TcpStream, read: Reader, state: &Mutex<State>) {
    let _ = to.set_nodelay(true);
    loop {
        let bytes = read(&mut from, &to).unwrap_or_default();
        while state.lock().unwrap().is_shut {
            thread::sleep(Duration::from_millis(10));
        }
        if bytes.is_empty() || to.write_all(&bytes).is_err() {
            return drop(to.shutdown(Shutdown::Both));
        }
    }
}
