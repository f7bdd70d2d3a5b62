//! Clients behind a proxy. The tests themselves call from 127.0.0.1.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use crate::access_file::*;

const SAMPLE: &str = include_str!("../../../conf/nginx.conf");

fn behind(proxies: &str, publishers: &str) -> Launcher {
    with_access(plain(), &[user("al", ""), allow_all("al")])
        .set(format!("millrace.trusted.proxies={proxies}"))
        .set(format!("millrace.publish.allow.from={publishers}"))
}

fn publishing(path: &str, headers: &str) -> String {
    let body = event(1).to_string();
    let head = format!("Host: mq\r\nAuthorization: al-token\r\nContent-Length: {}", body.len());
    format!("POST {path} HTTP/1.1\r\n{head}\r\n{headers}\r\n{body}")
}

/// The addresses in the audit lines of this event.
fn remotes(log: &str, event: &str) -> Vec<String> {
    let lines = log.lines().filter_map(|line| line.parse::<Value>().ok());
    lines.filter(|line| line["event"] == event).map(|it| text(&it["remote"]).into()).collect()
}

/// Runs `curl` in the broker's folder, and returns what it printed.
fn curl(broker: &Broker, arguments: &str) -> String {
    let mut curl = command("curl");
    let output =
        curl.arg("-sS").args(arguments.split(' ')).current_dir(broker.launcher.home()).output();
    let output = output.expect("curl is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn each_request_from_a_proxy_has_the_last_address_that_is_not_a_proxys() {
    let launcher = behind("127.0.0.1, 192.168.0.0/16", "10.0.0.0/8, 2001:db8::/32, 192.168.0.7");
    let mut broker = launcher.set("millrace.audit.message=true").start();
    let cases = [
        ("10.0.0.1", 202, "10.0.0.1:0"),
        ("10.0.0.1, 203.0.113.9", 403, "203.0.113.9:0"),
        ("203.0.113.9,10.0.0.2 , 192.168.1.1", 202, "10.0.0.2:0"),
        ("10.0.0.3\r\nx-forwarded-for: 203.0.113.8", 403, "203.0.113.8:0"),
        ("10.0.0.4:5000,", 202, "10.0.0.4:5000"),
        ("10.0.0.5, unknown", 403, "0.0.0.0:0"),
        ("[2001:db8::1]", 202, "[2001:db8::1]:0"),
        ("192.168.0.7, 192.168.0.8", 202, "192.168.0.7:0"),
    ];
    let (mut raw, path) = (broker.raw(), "/events/publish?topic=fx");
    let requests = cases.map(|it| publishing(path, &format!("X-Forwarded-For: {}\r\n", it.0)));
    raw.send(requests.concat() + &publishing(path, ""));
    assert_eq!(cases.map(|_| raw.reply().status), cases.map(|it| it.1));
    raw.reply().refused(403, "address_not_allowed", "127.0.0.1");

    let log = broker.stop().log;
    let with_status =
        |status| Vec::from_iter(cases.iter().filter(|it| it.1 == status).map(|it| it.2));
    assert_eq!(remotes(&log, "publish"), with_status(202));
    assert_eq!(remotes(&log, "denied")[..3], with_status(403));
    assert_eq!(remotes(&log, "login")[..8], cases.map(|it| it.2));
}

#[test]
fn x_forwarded_for_is_ignored_unless_a_trusted_proxy_sends_it() {
    for proxies in ["", "127.0.0.2"] {
        let broker = behind(proxies, "10.0.0.0/8").start();
        let request = publishing("/events/publish?topic=fx", "X-Forwarded-For: 10.0.0.1\r\n");
        broker.raw().send(request).reply().refused(403, "address_not_allowed", "127.0.0.1");
    }
}

#[test]
fn sockets_listings_and_eventmeshs_routes_have_the_clients_address() {
    let broker = behind("127.0.0.1", "10.0.0.0/8").start();
    let al = login(&broker, "al");
    for (address, is_allowed) in [("10.0.0.1", true), ("203.0.113.9", false)] {
        let from = [("x-forwarded-for", address)];
        let mut socket = al.try_socket("/ws", &from).unwrap();
        let answer =
            socket.call(json!({"op": "publish", "id": 1, "topic": "fx", "event": event(1)}));
        assert_eq!(answer["op"] == "ok", is_allowed, "{answer}");

        let rows = broker.admin.get("/admin/connections").expect(200).json();
        let row = rows.as_array().unwrap().iter().find(|it| it["remote"] == format!("{address}:0"));
        assert!(text(&row.expect(address)["proxy"]).starts_with("127.0.0.1:"));

        let message = json!({"topic": "fx", "content": "1"}).to_string();
        let reply = al.call("POST", "/eventmesh/publish", &from, message.as_bytes());
        assert_eq!(reply.text.contains("203.0.113.9 is not in"), !is_allowed, "{}", reply.text);
    }
}

#[test]
#[cfg(feature = "grpc")]
fn each_grpc_call_has_the_clients_address() {
    for (proxies, expected) in [("127.0.0.1", "10.0.0.1:0"), ("", "127.0.0.1:")] {
        let mut broker = behind(proxies, "").set("eventmesh.grpc.port=0").start();
        // One message without fields.
        fs::write(broker.launcher.home().join("message"), [0; 5]).unwrap();
        let method = "org.apache.eventmesh.cloudevents.v1.PublisherService/publish";
        let headers = "-H content-type:application/grpc -H x-forwarded-for:10.0.0.1";
        let call =
            format!("{headers} --data-binary @message http://{}/{method}", broker.grpc.unwrap());
        curl(&broker, &format!("--http2-prior-knowledge {call}"));
        curl(&broker, &format!("--http2-prior-knowledge -H authorization:al-token {call}"));
        let log = broker.stop().log;
        for event in ["denied", "login"] {
            assert!(remotes(&log, event)[0].starts_with(expected), "{log}");
        }
    }
}

/// Runs the sample with only its addresses and folders changed. Returns its plain port and that for TLS.
fn start_nginx(broker: &Broker) -> (Process, Client, SocketAddr) {
    let (launcher, home) = (&broker.launcher, broker.launcher.home().to_str().unwrap());
    let request =
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=mq -addext subjectAltName=IP:127.0.0.1";
    openssl(launcher, &format!("{request} -keyout key.pem -out cert.pem"));
    let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [plain, tls] = free.map(|listener| listener.local_addr().unwrap());
    let changes = [
        ("listen 443", format!("listen {tls}")),
        ("listen 127.0.0.1:8080", format!("listen {plain}")),
        ("127.0.0.1:10105", broker.address.to_string()),
        ("/etc/millrace", home.into()),
        ("/var/log/nginx", home.into()),
    ];
    let site = changes.iter().fold(SAMPLE.to_owned(), |site, (from, to)| {
        assert!(site.contains(from), "the sample has no {from}");
        site.replace(from, to)
    });
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {it};"));
    let folders = folders.concat();
    let main = "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}";
    fs::write(format!("{home}/nginx.conf"), format!("{main} http {{ {folders}\n{site} }}"))
        .unwrap();
    let mut nginx =
        Process::spawn(command("nginx").args(["-e", "stderr", "-p", home, "-c", "nginx.conf"]));
    eventually("nginx listens", || {
        assert!(nginx.is_running());
        TcpStream::connect(plain).is_ok()
    });
    (nginx, Client::new(plain), tls)
}

#[test]
#[ignore = "needs nginx"]
fn nginx_with_the_sample_carries_every_transport_and_the_clients_address() {
    let mut broker = behind("127.0.0.1", "127.0.0.1, 127.0.0.7, 10.0.0.0/8").start();
    let (_nginx, proxy, tls) = start_nginx(&broker);
    let al = proxy.with_token("al-token");

    al.subscribe("c", "fx", "BROADCAST");
    let mut stream = proxy.sse("/feed?topic=fx&access_token=al-token");
    assert_eq!(stream.event().name.as_deref(), Some("live"));
    let mut socket = al.try_socket("/feed?topic=fx", &[("origin", &proxy.url(""))]).unwrap();
    thread::scope(|scope| {
        let poll = scope.spawn(|| al.poll("c", 1, TIMEOUT / 2));
        thread::sleep(SHORT_WAIT);
        al.publish("fx", &event(1));
        assert_eq!(numbers(&poll.join().unwrap()), [1]);
    });
    assert_eq!([stream.event().json(), socket.json()], [event(1), event(1)]);

    al.publish_batch("bulk", (0..16).map(|number| sized(number, 1_000_000)));
    try_publish(&al, "bulk", &sized(1, 1 << 20)).expect(413).json();
    al.get(&format!(
        "/snapshot?topic=fx&filter={}",
        encode(&format!("id = '{}'", "é".repeat(1500)))
    ))
    .expect(200);

    fs::write(broker.launcher.home().join("event"), event(2).to_string()).unwrap();
    let publish = |from: &str| {
        let options = "--cacert cert.pem -H authorization:al-token -H x-forwarded-for:10.0.0.1";
        let body = "-H content-type:application/cloudevents+json -d @event";
        curl(
            &broker,
            &format!("--interface {from} {options} {body} https://{tls}/events/publish?topic=fx"),
        )
    };
    assert_contains(&publish("127.0.0.7"), &["accepted"]);
    assert_contains(&publish("127.0.0.8"), &["127.0.0.8 is not in"]);

    assert_eq!(remotes(&broker.stop().log, "denied"), ["127.0.0.8:0"]);
    let path = broker.launcher.home().join("millrace.log");
    let requests = || fs::read_to_string(&path).unwrap();
    eventually("the stream is logged", || requests().contains("\"GET /feed\" 200"));
    assert!(!requests().contains("al-token"));
}
