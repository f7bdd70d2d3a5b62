//! Authentication: tokens, passwords, JWTs and signatures.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::access_file::*;

const ROUTE_TABLES: [&str; 6] = [
    include_str!("../../../frontend/src/api/routes.rs"),
    include_str!("../../src/routes.rs"),
    include_str!("../../../agents/src/agents/mod.rs"),
    include_str!("../../../agents/src/a2a/mod.rs"),
    include_str!("../../../compat-eventmesh/src/legacy/mod.rs"),
    include_str!("../../../compat-eventmesh/src/connectors/mod.rs"),
];

/// The port, method and path of each route, read from the source so that none can be forgotten.
fn routes() -> Vec<(&'static str, &'static str, String)> {
    let rows = ROUTE_TABLES.into_iter().flat_map(str::lines).map(str::trim);
    let rows = rows.filter_map(|line| Some(line.strip_prefix("routes.add")?.split_once('(')?.1));
    let routes = Vec::from_iter(rows.map(|row| {
        let parts: Vec<_> = row.split('"').collect();
        (parts[0].trim_end_matches([',', ' ']), parts[1], parts[3].replace(['*', '{', '}'], ""))
    }));
    assert!(routes.len() > 90 && routes.iter().any(|(.., path)| path == "/ws"), "{routes:?}");
    routes
}

#[test]
fn no_route_answers_without_a_credential_but_health_and_the_consoles_files() {
    let launcher = with_access(plain(), &[user("al", ""), allow_all("*")]);
    let settings = [
        "eventmesh.admin.token=root-token",
        "eventmesh.ws.port=0",
        "eventmesh.a2a.enabled=true",
        "eventmesh.a2a.port=0",
        "millrace.examples=true",
        "contextPath=/mesh",
    ];
    let broker = settings.into_iter().fold(launcher, Launcher::set).start();
    let mut open = Vec::new();
    for (port, method, path) in routes() {
        // Each port's own token is wrong on the other.
        let (ports, wrong) = match port {
            "Admin" => (vec![&broker.admin], "Bearer al-token"),
            "A2a" => (vec![broker.gateway.as_ref().unwrap()], "Bearer root-token"),
            _ => (vec![&broker.traffic, broker.websocket.as_ref().unwrap()], "Bearer root-token"),
        };
        for (port, prefix, header) in
            itertools::iproduct!(ports, ["", "/mesh"], [("x-none", ""), ("authorization", wrong)])
        {
            let request = format!(
                "{method} {prefix}{path}?topic=t&clientId=c HTTP/1.1\r\nHost: mq\r\n{}: {}\r\n\r\n",
                header.0, header.1
            );
            match port.raw().send(request).reply() {
                reply if reply.status == 401 => {
                    assert_eq!(reply.header("www-authenticate"), Some("Bearer"))
                }
                _ => open.push(path.clone()),
            }
        }
    }
    open.dedup();
    assert_eq!(open, ["/admin/health", "/", "/console", "/console/"]);
    broker.get("/no/such/route").expect(401);
    assert_eq!(broker.metric_with("root-token", "millrace_topics"), 0);
}

#[test]
fn an_access_file_locks_an_admin_port_without_a_token_but_for_monitoring() {
    let launcher = with_access(plain(), &[user("al", ""), allow_all("*")]);
    let broker = launcher.set("eventmesh.admin.token=").start();
    let mut open = Vec::new();
    for (_, method, path) in routes().into_iter().filter(|(port, ..)| *port == "Admin") {
        let head = "Host: localhost\r\nAuthorization: Bearer al-token";
        let request = format!("{method} {path}?topic=t HTTP/1.1\r\n{head}\r\n\r\n");
        match broker.admin.raw().send(request).reply() {
            reply if reply.status == 503 => reply.refused(503, "admin_locked", "access.file"),
            _ => open.push(path),
        }
    }
    assert_eq!(open, ["/admin/health", "/admin/ready", "/metrics", "/", "/console", "/console/"]);
    assert_eq!(broker.metric("millrace_topics"), 0);
}

#[test]
fn a_jwt_cannot_name_a_user_who_has_a_credential_unless_the_file_says_so() {
    let tables = |more| [user("ops", more), allow_all("ops"), allow_all("a2a"), with_jwt()];
    let settings = ["eventmesh.a2a.enabled=true", "eventmesh.a2a.port=0", "eventmesh.a2a.token=t"];
    let launcher = with_access(plain(), &tables("tenant = 'acme'"));
    let mut broker = settings.into_iter().fold(launcher, Launcher::set).start();
    let [plain, own, other, a2a] = [
        json!({"sub": "ops"}),
        json!({"sub": "ops", "tenant": "acme"}),
        json!({"sub": "ops", "tenant": "other"}),
        json!({"sub": "a2a"}),
    ]
    .map(|claims| broker.with_token(&jwt(claims)));
    for client in [&plain, &own, &other, &a2a] {
        try_publish(client, "fx", &event(1)).refused(401, "unauthorized", "jwt = true");
    }

    reload(&mut broker, &tables("tenant = 'acme'\njwt = true"));
    plain.publish("fx", &tick(1, "EUR"));
    assert_eq!([snapshot(&own, "fx"), snapshot(&login(&broker, "ops"), "fx")], [[1], [1]]);
    try_publish(&other, "fx", &event(1)).refused(401, "unauthorized", "tenant");

    let mut socket = own.socket("/ws");
    reload(&mut broker, &tables("tenant = 'acme'\njwt = false"));
    assert_eq!(socket.closed().0, 4401);
}

trait Scrape {
    fn metric_with(&self, token: &str, name: &str) -> u64;
}

impl Scrape for Broker {
    fn metric_with(&self, token: &str, name: &str) -> u64 {
        let page = self.admin.with_token(token).get("/metrics").expect(200).text;
        page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    }
}

#[test]
fn a_wrong_expired_or_unsigned_credential_is_refused_on_every_transport() {
    let mut broker = start_with_access(&[user("al", "jwt = true"), allow_all("*"), with_jwt()]);
    let claims = json!({"sub": "al"});
    let refused = [
        ("al-tokeN".to_owned(), "unauthorized"),
        (jwt(json!({"sub": "al", "exp": unix_seconds() - 1.0})), "token_expired"),
        (jwt(json!({"sub": "al", "exp": "never"})), "unauthorized"),
        (jwt(json!({"sub": "al", "nbf": unix_seconds() as u64 + 600})), "unauthorized"),
        (jwt(json!({"tenant": "acme"})), "unauthorized"),
        (jwt(json!({"sub": "al", "tenant": "a\u{1f}b"})), "unauthorized"),
        (unsigned("none", &claims) + ".", "unauthorized"),
        (unsigned("HS256", &claims) + ".", "unauthorized"),
        (signed_with(b"another secret", &claims), "unauthorized"),
    ];
    for (token, code) in &refused {
        let client = broker.with_token(token);
        try_publish(&client, "fx", &event(1)).refused(401, code, "");
        for target in ["/feed?topic=fx", "/events/stream?clientId=c", "/ws?x"] {
            client.get(target).refused(401, code, "");
            assert_eq!(client.try_socket(target, &[]).err(), Some(401));
            assert_eq!(
                broker.try_socket(&format!("{target}&access_token={token}"), &[]).err(),
                Some(401)
            );
        }
    }
    for token in ["al-token", &jwt(claims)] {
        broker.with_token(token).publish("fx", &event(1));
        broker.with_authorization(token).feed("fx");
        broker.socket(&format!("/ws?access_token={}", token.replace('-', "%2D")));
    }
    let log = broker.stop().log;
    assert!(
        !log.contains("al-toke") && refused.iter().all(|(token, _)| !log.contains(token)),
        "{log}"
    );
}

#[test]
fn each_request_on_a_connection_is_checked_by_its_own_credential() {
    let broker = start_with_access(&[user("al", ""), user("bo", ""), allow_all("al")]);
    let (mut raw, body) = (broker.raw(), event(1).to_string());
    let headers = [
        "Authorization: Bearer al-token",
        "X: y",
        "Authorization: bearer bo-token",
        "Authorization: Bearer al-token",
    ];
    let request = |header| {
        format!(
            "POST /events/publish?topic=fx HTTP/1.1\r\nHost: mq\r\n{header}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    raw.send(headers.map(request).concat());
    assert_eq!([(); 4].map(|()| raw.reply().status), [202, 401, 403, 202]);

    raw.send("POST /events/publish?topic=fx HTTP/1.1\r\nHost: mq\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n");
    assert_eq!(raw.reply().expect(401).header("connection"), Some("close"));
}

#[test]
fn a_password_may_be_plain_or_a_hash_of_either_kind() {
    // The vectors of Argon2's reference implementation and of Openwall's bcrypt.
    let passwords = [
        ("plain", "pä:ss", "pä:ss"),
        (
            "argon",
            "password",
            "$argon2id$v=19$m=256,t=2,p=1$c29tZXNhbHQ$nf65EOgLrQMR/uIPnA4rEsF5h7TKyQwu9U1bMCHGi/4",
        ),
        ("bcrypt", "U*U", "$2a$05$CCCCCCCCCCCCCCCCCCCCC.E5YPO9kmyuRGyh0XouQYb4YMJKvyOeW"),
    ];
    let mut tables =
        Vec::from(passwords.map(|(name, _, stored)| user(name, &format!("password = '{stored}'"))));
    tables.push(allow_all("*"));
    let mut broker = start_with_access(&tables);
    let basic = |name: &str, password: &str| {
        broker
            .with_authorization(format!("Basic {}", STANDARD.encode(format!("{name}:{password}"))))
    };
    let mut sockets = Vec::new();
    for (name, password, stored) in passwords {
        for _ in 0..2 {
            try_publish(&basic(name, "wrong"), "fx", &event(1)).expect(401);
            basic(name, password).publish("fx", &event(1));
        }
        assert_eq!(
            try_publish(&basic(name, stored), "fx", &event(1)).status == 202,
            name == "plain"
        );
        sockets.push(basic(name, password).socket("/feed?topic=fx"));
    }
    try_publish(&basic("nobody", ""), "fx", &event(1)).expect(401);

    tables[2] = tables[2].replace("E5YPO", "VGOzA");
    reload(&mut broker, &tables);
    assert_eq!(sockets.pop().unwrap().closed().0, 4401);
    login(&broker, "plain").publish("fx", &event(2));
    sockets.iter_mut().for_each(|socket| while socket.json() != event(2) {});
}

#[test]
fn a_jwt_brings_its_own_rights_which_the_files_rules_can_overrule() {
    let broker = start_with_access(&[with_jwt(), rule("deny", "*", "fx/secret", "publish", "")]);
    let permissions = json!({"pub": ["fx/*"], "sub": ["rates"], "all": ["chat"]});
    let client = broker.with_token(&jwt(json!({"sub": "al", "permissions": permissions})));
    for (topic, statuses) in [
        ("fx/spot", [202, 403]),
        ("fx/secret", [403, 403]),
        ("rates", [403, 200]),
        ("chat", [202, 200]),
    ] {
        let read = client.get(&format!("/snapshot?topic={topic}"));
        assert_eq!(
            [try_publish(&client, topic, &event(1)).status, read.status],
            statuses,
            "{topic}"
        );
    }
}

#[test]
fn a_public_key_verifies_only_its_own_family_and_the_audience_is_checked() {
    let launcher = plain();
    openssl(&launcher, "genpkey -algorithm RSA -out private.pem");
    let public = openssl(&launcher, "pkey -in private.pem -pubout");
    std::fs::write(launcher.home().join("jwt.pem"), &public).unwrap();
    let tables = ["[jwt]\npublic_key = 'jwt.pem'\naudience = 'desks'\n".into(), allow_all("*")];
    let broker = with_access(launcher.clone(), &tables).start();
    let sign = |claims: &Value| {
        let text = unsigned("RS256", claims);
        std::fs::write(launcher.home().join("signed"), &text).unwrap();
        format!("{text}.{}", base64url(openssl(&launcher, "dgst -sha256 -sign private.pem signed")))
    };
    let claims = json!({"sub": "al", "aud": "desks"});
    broker.with_token(&sign(&claims)).publish("fx", &event(1));
    for token in [
        signed_with(&public, &claims),
        sign(&json!({"sub": "al"})),
        sign(&json!({"sub": "al", "aud": "others"})),
    ] {
        try_publish(&broker.with_token(&token), "fx", &event(1)).expect(401);
    }
}

#[test]
fn a_signature_is_required_of_every_event_on_every_transport() {
    let launcher = with_access(
        plain(),
        &[user("al", ""), allow_all("*"), "[signature]\nsecret = 'seal'\n".into()],
    );
    std::fs::write(launcher.home().join("signed"), "1|/test|test").unwrap();
    let digest =
        String::from_utf8(openssl(&launcher, "dgst -r -sha256 -hmac seal signed")).unwrap();
    let signed = with(event(1), json!({"emsignature": digest[..64]}));
    let broker = launcher.start();
    let al = login(&broker, "al");
    al.publish("fx", &signed);
    for bad in [event(1), with(signed.clone(), json!({"id": "2"}))] {
        for path in ["publish", "request"] {
            al.post(&format!("/events/{path}?topic=fx"), &bad).refused(
                401,
                "bad_signature",
                "emsignature",
            );
        }
        al.post("/events/publish-batch?topic=fx", json!([signed, bad])).expect(401);
        assert_eq!(
            al.socket("/ws").call(json!({"op": "publish", "topic": "fx", "event": bad}))["code"],
            "bad_signature"
        );
        let mut bare = al.socket("/feed?topic=fx");
        bare.send(&bad);
        assert_eq!(bare.closed().0, 4401);
    }
    assert_eq!(broker.metric("eventmesh_publish_count"), 1);
}

#[test]
fn a_browser_may_ask_before_it_sends_its_credential_and_can_read_an_error() {
    let broker =
        with_access(plain(), &[]).set("millrace.cors.origins=https://desk.example").start();
    let origin = [("origin", "https://desk.example")];
    broker.call("OPTIONS", "/events/publish", &origin, b"").expect(200);
    let refused = broker.call("GET", "/snapshot?topic=fx", &origin, b"").expect(401);
    assert_eq!(refused.header("access-control-allow-origin"), Some("https://desk.example"));
}
