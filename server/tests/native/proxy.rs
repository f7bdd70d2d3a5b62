//! A TCP proxy that loses what a broker sends, cuts connections, and follows a broker to a new port.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::{io, thread};

use millrace_testkit::Broker;

pub(crate) struct Proxy {
    pub(crate) url: String,
    shared: Arc<Shared>,
}

struct Shared {
    target: Mutex<SocketAddr>,
    sockets: Mutex<Vec<TcpStream>>,
    loses_output: AtomicBool,
}

impl Proxy {
    pub(crate) fn to(broker: &Broker) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sockets, loses_output) = Default::default();
        let shared = Arc::new(Shared { target: broker.address.into(), sockets, loses_output });
        let own = Arc::clone(&shared);
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|client| drop(own.relay(client)))
        });
        Self { url, shared }
    }

    pub(crate) fn lose_output(&self) {
        self.shared.loses_output.store(true, SeqCst);
    }

    /// Ends every connection. Later ones go to `broker`, and lose nothing.
    pub(crate) fn cut(&self, broker: &Broker) {
        *self.shared.target.lock().unwrap() = broker.address;
        let mut sockets = self.shared.sockets.lock().unwrap();
        sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        self.shared.loses_output.store(false, SeqCst);
    }
}

impl Shared {
    fn relay(self: &Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let mut broker = TcpStream::connect(*self.target.lock().unwrap())?;
        self.sockets.lock().unwrap().extend([client.try_clone()?, broker.try_clone()?]);
        let (mut from_client, mut to_broker, shared) =
            (client.try_clone()?, broker.try_clone()?, Arc::clone(self));
        thread::spawn(move || {
            (io::copy(&mut from_client, &mut to_broker), to_broker.shutdown(Shutdown::Both))
        });
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(bytes @ 1..) = broker.read(&mut buffer)
                && (shared.loses_output.load(SeqCst) || client.write_all(&buffer[..bytes]).is_ok())
            {
            }
            client.shutdown(Shutdown::Both)
        });
        Ok(())
    }
}
