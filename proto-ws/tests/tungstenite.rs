//! An independent implementation reads what we write, and writes what we read.

mod common;

use std::io::Cursor;

use fastrand::Rng;
use millrace_proto_ws::{self as ws, Decoder, Message, Role, client};
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};
use tungstenite::protocol::{CloseFrame, Role as PeerRole};
use tungstenite::{Message as PeerMessage, WebSocket};

fn peer(role: PeerRole, wire: Vec<u8>) -> WebSocket<Cursor<Vec<u8>>> {
    WebSocket::from_raw_socket(Cursor::new(wire), role, None)
}

fn close(code: u16, reason: &str) -> PeerMessage {
    PeerMessage::Close(Some(CloseFrame { code: code.into(), reason: reason.into() }))
}

/// Text whose size lies near a change of length encoding.
fn random_text(rng: &mut Rng) -> String {
    let size = rng.choice([0, 123, 123, 65_533]).unwrap() + rng.usize(..6);
    let mut text = String::new();
    while text.len() + 4 <= size {
        text.push(rng.choice(['a', 'é', '€', '🌊']).unwrap());
    }
    let padding = ".".repeat(size - text.len());
    text + &padding
}

#[track_caller]
fn assert_peer_reads(
    role: PeerRole,
    write: impl FnOnce(&mut Vec<u8>),
    expected: PeerMessage,
    seed: u64,
) {
    let mut wire = Vec::new();
    write(&mut wire);
    assert_eq!(peer(role, wire).read().ok(), Some(expected), "seed {seed}");
}

#[test]
fn tungstenite_reads_our_frames() {
    use PeerRole::{Client, Server};
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mask = rng.u32(..).to_be_bytes();
        let text = random_text(&mut rng);
        let bytes = text.as_bytes();
        let short = &bytes[..bytes.len().min(125)];
        let message = || PeerMessage::text(&text);
        let ping = PeerMessage::Ping(short.to_vec().into());
        let pong = || PeerMessage::Pong(short.to_vec().into());

        assert_peer_reads(
            Client,
            |out| ws::write_text(out, |out| out.extend(bytes)),
            message(),
            seed,
        );
        assert_peer_reads(Client, |out| ws::write_ping(out, short), ping, seed);
        assert_peer_reads(Client, |out| ws::write_pong(out, short), pong(), seed);
        assert_peer_reads(Client, |out| ws::write_close(out, 1001, "€"), close(1001, "€"), seed);
        assert_peer_reads(Server, |out| client::write_text(out, mask, bytes), message(), seed);
        assert_peer_reads(Server, |out| client::write_pong(out, mask, short), pong(), seed);
        assert_peer_reads(
            Server,
            |out| client::write_close(out, mask, 4000),
            close(4000, ""),
            seed,
        );
    }
}

#[test]
fn we_read_the_frames_of_tungstenite() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let roles = [(Role::Server, PeerRole::Client), (Role::Client, PeerRole::Server)];
        let (role, peer_role) = rng.choice(roles).unwrap();
        let (whole, fragmented) = (random_text(&mut rng), random_text(&mut rng));
        let (front, back) = fragmented.as_bytes().split_at(rng.usize(..=fragmented.len()));
        let fragment = |bytes: &[u8], kind, fin| {
            PeerMessage::Frame(Frame::message(bytes.to_vec(), OpCode::Data(kind), fin))
        };

        let mut peer = peer(peer_role, Vec::new());
        peer.send(PeerMessage::text(&whole)).unwrap();
        peer.send(fragment(front, Data::Text, false)).unwrap();
        peer.send(PeerMessage::Ping("there?".into())).unwrap();
        peer.send(fragment(back, Data::Continue, true)).unwrap();
        peer.send(PeerMessage::binary(back.to_vec())).unwrap();
        peer.send(close(1000, "bye")).unwrap();

        let expected = [
            Message::Text(whole.into()),
            Message::Ping(b"there?".into()),
            Message::Text(fragmented.as_str().into()),
            Message::Binary(back.into()),
            Message::Close { code: Some(1000), reason: "bye".into() },
        ];
        let mut decoder = Decoder::new(role, 1 << 20);
        let piece_bytes = (1 << rng.u8(..18)) + rng.usize(..3);
        let pieces = peer.get_mut().get_mut().chunks_mut(piece_bytes);
        assert_eq!(common::read(&mut decoder, pieces), expected.map(Ok), "seed {seed}");
        assert_eq!(decoder.buffered(), 0, "seed {seed}");
    }
}
