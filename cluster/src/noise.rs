//! Authenticates and encrypts a TCP connection with the Noise protocol, so that only instances with
//! the cluster's secret can open or read it. Each Noise message follows a length of two bytes.

use std::io::{self, BufReader, BufWriter, Cursor, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use snow::StatelessTransportState;

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
const MESSAGE_BYTES_MAX: usize = u16::MAX as usize;
const TAG_BYTES: usize = 16;

pub(super) struct Secret([u8; 32]);

pub(super) struct EncryptedWriter {
    stream: TcpStream,
    keys: Arc<StatelessTransportState>,
    nonce: u64,
}

pub(super) struct EncryptedReader {
    stream: BufReader<TcpStream>,
    keys: Arc<StatelessTransportState>,
    nonce: u64,
    plaintext: Cursor<Vec<u8>>,
}

impl Secret {
    /// Deployments in different namespaces get different keys from one secret.
    pub(super) fn new(secret: &str, namespace: &str) -> Self {
        let key = digest(&SHA256, format!("{namespace}:{secret}").as_bytes());
        Self(key.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    pub(super) fn handshake(
        &self,
        mut stream: TcpStream,
        is_initiator: bool,
    ) -> Result<(EncryptedReader, BufWriter<EncryptedWriter>)> {
        let builder = snow::Builder::new(PATTERN.parse()?).psk(0, &self.0)?;
        let mut handshake =
            if is_initiator { builder.build_initiator() } else { builder.build_responder() }?;
        let mut buffer = [0; 128];
        while !handshake.is_handshake_finished() {
            if handshake.is_my_turn() {
                let len = handshake.write_message(&[], &mut buffer)?;
                write_message(&mut stream, &buffer[..len])?;
            } else {
                let message = read_message(&mut stream).context(
                    "the handshake broke off, as it does if millrace.cluster.secret differs",
                )?;
                handshake
                    .read_message(&message, &mut buffer)
                    .context("it does not have millrace.cluster.secret")?;
            }
        }
        let keys = Arc::new(handshake.into_stateless_transport_mode()?);
        let reader = EncryptedReader {
            stream: BufReader::new(stream.try_clone()?),
            keys: Arc::clone(&keys),
            nonce: 0,
            plaintext: Cursor::default(),
        };
        Ok((
            reader,
            BufWriter::with_capacity(
                MESSAGE_BYTES_MAX - TAG_BYTES,
                EncryptedWriter { stream, keys, nonce: 0 },
            ),
        ))
    }
}

fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
}

fn read_message(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; 2];
    stream.read_exact(&mut len)?;
    let mut message = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut message).map(|()| message)
}

impl Write for EncryptedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MESSAGE_BYTES_MAX - TAG_BYTES)];
        let mut ciphertext = vec![0; bytes.len() + TAG_BYTES];
        self.keys.write_message(self.nonce, bytes, &mut ciphertext).map_err(io::Error::other)?;
        self.nonce += 1;
        write_message(&mut self.stream, &ciphertext).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for EncryptedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.plaintext.position() == self.plaintext.get_ref().len() as u64 {
            let ciphertext = read_message(&mut self.stream)?;
            let mut plaintext = vec![0; ciphertext.len()];
            let len = self
                .keys
                .read_message(self.nonce, &ciphertext, &mut plaintext)
                .map_err(io::Error::other)?;
            plaintext.truncate(len);
            (self.nonce, self.plaintext) = (self.nonce + 1, Cursor::new(plaintext));
        }
        self.plaintext.read(buffer)
    }
}
