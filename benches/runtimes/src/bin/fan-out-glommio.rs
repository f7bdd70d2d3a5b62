//! The fan-out server on glommio.

use std::io;
use std::rc::Rc;

use futures_lite::{AsyncReadExt, AsyncWriteExt};
use glommio::net::{TcpListener, TcpStream};
use millrace_runtimes::{Connection, READ_BYTES, Topics, address};

fn main() -> io::Result<()> {
    let address = address("glommio 0.9.0");
    glommio::LocalExecutorBuilder::default().make()?.run(async {
        let (listener, topics) = (TcpListener::bind(address)?, Topics::default());
        loop {
            let stream = listener.accept().await?;
            stream.set_nodelay(true)?;
            glommio::spawn_local(serve(stream, Connection::new(&topics))).detach();
        }
    })
}

async fn serve(stream: TcpStream, mut connection: Connection) -> Option<()> {
    let (mut reader, mut writer) = futures_lite::io::split(stream);
    let outbox = Rc::clone(&connection.outbox);
    let write = async move {
        let mut bytes = Vec::new();
        while outbox.swap(&mut bytes).await && writer.write_all(&bytes).await.is_ok() {}
    };
    glommio::spawn_local(write).detach();
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let length = reader.read(&mut buffer).await.ok()?;
        connection.receive(&buffer[..length])?;
    }
}
