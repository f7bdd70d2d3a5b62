//! A proxy on loopback that can hold up all traffic, as a broken network does. What it has held up
//! arrives when it opens again.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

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
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let valve = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::new(Mutex::new(State { target, ..State::default() })),
        };
        let (state, address) = (Arc::clone(&valve.state), valve.address);
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let State { target, is_dropped: false, .. } = *state.lock().unwrap() else {
                    return;
                };
                let Some(far) = target.and_then(|target| TcpStream::connect(target).ok()) else {
                    continue;
                };
                let ports = [target.unwrap(), address].map(as_kafka_names);
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, state, ports) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        Arc::clone(&state),
                        ports.clone(),
                    );
                    thread::spawn(move || copy(from, to, &state, &ports));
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

/// Kafka tells its clients its own address, which would lead them around the valve.
fn as_kafka_names(address: SocketAddr) -> Vec<u8> {
    [&b"\x09127.0.0.1"[..], &u32::from(address.port()).to_be_bytes()].concat()
}

fn copy(mut from: TcpStream, mut to: TcpStream, state: &Mutex<State>, [real, own]: &[Vec<u8>; 2]) {
    let (mut buffer, _) = (vec![0; 1 << 16], to.set_nodelay(true));
    loop {
        let bytes = from.read(&mut buffer).unwrap_or(0);
        let bytes = &mut buffer[..bytes];
        while state.lock().unwrap().is_shut {
            thread::sleep(Duration::from_millis(10));
        }
        if let Some(at) = bytes.windows(real.len()).take(256).position(|window| window == real) {
            bytes[at..at + own.len()].copy_from_slice(own);
        }
        if bytes.is_empty() || to.write_all(bytes).is_err() {
            return drop(to.shutdown(Shutdown::Both));
        }
    }
}
