//! The Rust client, behind a network that loses and reorders packets.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use millrace_client::ConnectOptions;

use super::*;

/// Passes packets on to a target, and the target's back to the last other sender. It loses one in twenty,
/// and holds back as many until the next has passed.
struct LossyLink {
    address: SocketAddrV4,
    target: Arc<Mutex<Option<SocketAddr>>>,
}

impl LossyLink {
    fn new(seed: u64) -> Self {
        let (socket, target) = (Listener::new().0, Arc::default());
        let Ok(SocketAddr::V4(address)) = socket.local_addr() else { unreachable!() };
        let weak = Arc::downgrade(&target);
        thread::spawn(move || Self::run(&socket, &weak, fastrand::Rng::with_seed(seed)));
        Self { address, target }
    }

    fn run(socket: &UdpSocket, target: &Weak<Mutex<Option<SocketAddr>>>, mut rng: fastrand::Rng) {
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let (mut buffer, mut sender, mut held) = ([0; 2000], None, None);
        while let Some(target) = target.upgrade() {
            let Ok((len, from)) = socket.recv_from(&mut buffer) else { continue };
            let target = *target.lock().unwrap();
            let to = if Some(from) == target { sender } else { (sender = Some(from), target).1 };
            let packet = to.map(|to| (buffer[..len].to_vec(), to));
            match rng.u8(..20) {
                0 => {}
                1 => held = packet,
                _ => packet
                    .into_iter()
                    .chain(held.take())
                    .for_each(|(it, to)| drop(socket.send_to(&it, to))),
            }
        }
    }

    fn aim_at(&self, target: impl Into<SocketAddr>) {
        *self.target.lock().unwrap() = Some(target.into());
    }
}

/// A broker on a Unix socket, which outlasts its restarts, with lossy links to a receiver.
struct Floor {
    broker: Broker,
    lines: Vec<LossyLink>,
    requests: LossyLink,
}

impl Floor {
    fn new(lines: u64, more: &str) -> Self {
        let (lines, requests) = (Vec::from_iter((0..lines).map(LossyLink::new)), LossyLink::new(9));
        let addresses = Vec::from_iter(lines.iter().map(|line| line.address.to_string())).join(",");
        let launcher = with_policy(&table(addresses, &format!("packet_size = 120\n{more}")));
        let broker = launcher.set("millrace.local.socket=broker.sock").start();
        requests.aim_at(request_address(&broker));
        Self { broker, lines, requests }
    }

    fn with_snapshot(&self) -> LineStart {
        let path = self.broker.launcher.home().join("broker.sock");
        LineStart::Snapshot(ConnectOptions::new(&format!("unix:{}", path.display())))
    }

    fn join(&self, start: LineStart) -> Follower {
        let any_port = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0);
        let follower = Follower::join(LineOptions {
            addresses: vec![(any_port, Ipv4Addr::UNSPECIFIED); self.lines.len()],
            request_address: Some(self.requests.address),
            gap_timeout: Duration::from_secs(3),
            start,
            ..LineOptions::new("t", any_port)
        });
        self.lines.iter().zip(follower.client.addresses()).for_each(|(line, it)| line.aim_at(it));
        follower
    }

    fn restart(&mut self) {
        self.broker.restart();
        self.requests.aim_at(request_address(&self.broker));
    }

    fn publish_to(&self, follower: &mut Follower, numbers: Range<u64>) {
        numbers.clone().step_by(50).for_each(|first| publish(&self.broker, first..first + 50));
        follower.until(|it| it.last == Some(numbers.end - 1));
    }
}

#[test]
fn every_event_comes_once_and_in_order_through_loss_reordering_and_a_kill() {
    for lines in [1, 2] {
        let mut floor = Floor::new(lines, "");
        publish(&floor.broker, 1..101);
        let mut follower = floor.join(floor.with_snapshot());
        follower.until_notices(&["Live"]);
        assert_eq!(follower.snapshots, Vec::from_iter(94..101));
        floor.publish_to(&mut follower, 101..5101);
        assert!(
            lines == 2 || floor.broker.metric("millrace_multicast_requests_answered_total") > 20
        );

        publish(&floor.broker, 5101..7101);
        floor.broker.kill();
        follower.until(|it| it.notices.last().is_some_and(|notice| notice == "Stale"));
        floor.restart();
        floor.publish_to(&mut follower, 7101..9101);
        follower.until_notices(&["Stale", "Live"]);
        assert_eq!(follower.events, 9000);
    }
}

#[test]
fn a_new_session_makes_the_receiver_take_a_new_snapshot() {
    let mut floor = Floor::new(1, "[[topic]]\nmatch = 't'\nstorage = 'memory'");
    let mut follower = floor.join(floor.with_snapshot());
    follower.until_notices(&["Live"]);
    floor.publish_to(&mut follower, 1..501);
    floor.restart();
    publish(&floor.broker, 1..4);
    follower
        .until(|it| !it.snapshots.is_empty() && it.notices.last().is_some_and(|it| it == "Live"));
    assert!(follower.notices.contains(&r#"Resync("other_history")"#.into()));
    assert_eq!(follower.snapshots, [1, 2, 3]);
    floor.publish_to(&mut follower, 4..504);
}

#[test]
fn a_receiver_starts_at_an_offset_and_is_told_what_the_log_has_no_more() {
    let floor = Floor::new(1, "");
    publish(&floor.broker, 1..1001);
    let mut follower = floor.join(LineStart::Offset(11, None));
    follower.until_notices(&["Live"]);
    assert_eq!((follower.events, follower.last), (990, Some(1000)));
    let session = follower.client.session();

    floor
        .join(LineStart::Offset(11, Some(LineSession(*b"38XXXXXXXD"))))
        .until_notices(&[r#"Resync("other_history")"#, "Live"]);
    floor.broker.admin.call("DELETE", "/admin/topics?topic=t", &[], b"").expect(200);
    let mut late = floor.join(LineStart::Offset(11, session));
    late.until_notices(&["Lost(11..1001)", "Live"]);
    floor.publish_to(&mut late, 1001..1101);
}
