//! Real multicast groups, in a network namespace that has no link to the outside.

use std::net::Ipv4Addr;
use std::process::Command;
use std::{env, thread};

use millrace_testkit::Process;

use super::*;

/// Set in the test's second run, which is inside the namespace.
const IS_INSIDE: &str = "MILLRACE_TEST_IN_NAMESPACE";

/// Each line has a pair of virtual interfaces, with both ends inside.
const SET_UP: &str = "ip link set lo up
    for n in 0 1; do
        ip link add name line$n type veth peer name end$n
        ip address add 10.0.$n.1/24 dev line$n
        ip link set line$n up && ip link set end$n up
    done
    exec \"$@\"";

#[test]
#[ignore = "needs unshare, ip and tshark, and the right to make a network namespace"]
fn namespace_one_send_reaches_every_receiver_and_tshark_reads_it() {
    if env::var_os(IS_INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again
            .args(["--map-root-user", "--net", "sh", "-ec", SET_UP, "sh"])
            .arg(env::current_exe().unwrap());
        again.args(["--ignored", "--exact", thread::current().name().unwrap()]).env(IS_INSIDE, "1");
        let output = again.output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let groups = ["239.0.0.1:30001", "239.0.0.2:30001"];
    let launcher = with_policy(&table(groups.join(","), "interface = ['10.0.0.1', '10.0.1.1']"));
    let capture = launcher.home().join("capture.pcapng");
    let mut dumpcap = Process::spawn(
        Command::new("dumpcap").args(["-i", "end1", "-f", "udp", "-w"]).arg(&capture),
    );
    eventually("the capture runs", || dumpcap.log().contains("File: "));
    let broker = launcher.start();

    let addresses = [0, 1].map(|n| (groups[n].parse().unwrap(), Ipv4Addr::new(10, 0, n as u8, 1)));
    let join = |addresses: &[_]| {
        Follower::join(LineOptions {
            addresses: addresses.into(),
            ..LineOptions::new("t", groups[0].parse().unwrap())
        })
    };
    let choices = [&addresses[..1], &addresses[1..], &addresses[..]];
    let mut followers = Vec::from_iter(choices.into_iter().cycle().take(12).map(join));
    followers.iter_mut().for_each(|follower| follower.until_notices(&["Live"]));
    publish(&broker, 1..201);
    for follower in &mut followers {
        follower.until(|it| it.events == 200);
    }

    let dissect = |filter| {
        let fields = [
            "ip.dst",
            "ip.ttl",
            "moldudp64.session",
            "moldudp64.msgseq",
            "moldudp64.msgdata",
            "_ws.expert",
        ];
        let mut tshark = Command::new("tshark");
        tshark.arg("-r").arg(&capture).args([
            "-d",
            "udp.port==30001,moldudp64",
            "-Y",
            filter,
            "-T",
            "fields",
        ]);
        String::from_utf8(
            tshark.args(fields.iter().flat_map(|it| ["-e", it])).output().unwrap().stdout,
        )
        .unwrap()
    };
    let heartbeat = "moldudp64.count == 0 && moldudp64.sequence == 201";
    eventually("the capture has the next heartbeat", || !dissect(heartbeat).is_empty());
    dumpcap.signal(Signal::TERM);
    let session = followers[0].client.session().unwrap();
    let packet = |numbers: Range<u64>| {
        let list = |of: fn(u64) -> String| Vec::from_iter(numbers.clone().map(of)).join(",");
        let (sequences, data) =
            (list(|it| it.to_string()), list(|it| const_hex::encode(data_of(it))));
        format!("239.0.0.2\t1\t{session}\t{sequences}\t{data}\t\n")
    };
    assert_eq!(dissect("moldudp64.count > 0"), packet(1..136) + &packet(136..201));
}
