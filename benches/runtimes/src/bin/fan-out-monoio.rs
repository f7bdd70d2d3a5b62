//! The fan-out server on monoio.

use std::io;
use std::rc::Rc;

use millrace_runtimes::{Connection, READ_BYTES, Topics, address};
use monoio::io::{AsyncReadRent, AsyncWriteRentExt, Splitable};
use monoio::net::{TcpListener, TcpStream};

fn main() -> io::Result<()> {
    let address = address("monoio 0.2.4");
    monoio::RuntimeBuilder::<monoio::IoUringDriver>::new().with_entries(4096).build()?.block_on(
        async {
            let (listener, topics) = (TcpListener::bind(address)?, Topics::default());
            loop {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                monoio::spawn(serve(stream, Connection::new(&topics)));
            }
        },
    )
}

async fn serve(stream: TcpStream, mut connection: Connection) -> Option<()> {
    let ((mut reader, mut writer), outbox) = (stream.into_split(), Rc::clone(&connection.outbox));
    monoio::spawn(async move {
        let (mut result, mut bytes) = (Ok(0), Vec::new());
        while result.is_ok() && outbox.swap(&mut bytes).await {
            (result, bytes) = writer.write_all(bytes).await;
        }
    });
    let mut buffer = Vec::with_capacity(READ_BYTES);
    loop {
        let length;
        (length, buffer) = reader.read(buffer).await;
        connection.receive(&buffer[..length.ok()?])?;
    }
}
