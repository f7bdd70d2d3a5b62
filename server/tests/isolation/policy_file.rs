//! The policy file and `millrace.memory.max`, as `millrace config` and a start read them.

use std::fs;

use millrace_testkit::*;

const CONF: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../conf");

const CLEAN: &str = "[[topic]]\nmatch = \"quotes/>\"\nhistory = 100\ndedup_window = \"0\"\n";

/// Runs `millrace config` on a policy file. Returns its output and its warnings, or its error.
fn config(file: impl AsRef<[u8]>, settings: &[&str]) -> Result<(String, String), String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("p.toml"), file).unwrap();
    let mut run = command(binary!());
    run.current_dir(folder.path()).args(["config", "-Dmillrace.policy.file=p.toml"]);
    let output = run.args(settings.iter().map(|it| format!("-D{it}"))).output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    match output.status.code() {
        Some(0) => Ok((out, log)),
        Some(2) => Err(log),
        other => panic!("{other:?}: {log}"),
    }
}

/// The tables that `millrace config` prints, without its comments.
fn tables(file: impl AsRef<[u8]>, settings: &[&str]) -> String {
    let (out, _) = config(file, settings).unwrap();
    let lines = out.lines().skip_while(|line| !line.starts_with("[[topic]]"));
    lines.map(|line| line.split(" # ").next().unwrap().trim().to_owned() + "\n").collect()
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

#[test]
fn a_key_that_is_left_out_takes_the_brokers_setting() {
    let file = "[[topic]]\nmatch = 'a/>'\nretention_size = '1GB'\n\
                [[topic]]\nmatch = 'b/>'\ntenant = 'acme'\nstorage = 'memory'\nsnapshot = 'none'\n";
    let settings =
        ["millrace.wal.sync=50ms", "millrace.dedup.window=90s", "millrace.memory.max=4GiB"];
    let expected = r#"[[topic]]
match = "a/>"
storage = "disk"
sync = "50ms"
retention_size = "1GB"
retention_age = "7d"
snapshot = "last"
snapshot_size = "100MB"
history = 1000
dedup_window = "90s"

[[topic]]
match = "b/>"
tenant = "acme"
storage = "memory"
retention_size = "256MiB"
retention_age = "7d"
snapshot = "none"
snapshot_size = "26843545B"
history = 1000
dedup_window = "90s"
"#;
    assert_eq!(tables(file, &settings), expected);
    assert_eq!(tables(expected, &[]), expected);
    assert_has(&tables(file, &["millrace.snapshot.size=2GB"]), &["snapshot_size = \"500MB\""]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_typed() {
    let utf_16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace("100", "\" 100 \""),
        CLEAN.replace("100", "\"${NO_SUCH_HISTORY, 100}\""),
        CLEAN.replace("\"0\"", "0"),
        CLEAN.replace("[[topic]]", "[topic]"),
        CLEAN.replace("topic", "Topic").replace("history", "HISTORY"),
    ];
    let clean = tables(CLEAN, &[]);
    assert_has(&clean, &["history = 100\n"]);
    for variant in variants.map(String::into_bytes).into_iter().chain([utf_16]) {
        assert_eq!(tables(&variant, &[]), clean, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn tables_keep_their_order_whatever_their_letter_case() {
    let shown =
        tables("[[topic]]\nmatch = 'a/b'\n[[Topic]]\nmatch = 'a/>'\n[[topic]]\nmatch = '>'", &[]);
    let patterns = Vec::from_iter(shown.lines().filter_map(|line| line.strip_prefix("match = ")));
    assert_eq!(patterns, ["\"a/b\"", "\"a/>\"", "\">\""]);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let with = |line| format!("{CLEAN}{line}\n");
    let cases = [
        (
            with("retension_age = '1h'"),
            "p.toml:5: \"retension_age\" is unknown; the nearest key is retention_age",
        ),
        (with("retention.age = '1h'"), "p.toml:5: \"retention\" is unknown; keys have no dots"),
        (
            with("retention_age = 3600"),
            "p.toml:5: retention_age = \"3600\" is not allowed; expected a duration with its unit",
        ),
        (with("snapshot = false"), "expected one of last, merge, none"),
        (with("sync = 1s"), "a line has the form key = \"value\""),
        (with("sync = “1s”"), "curly quotes"),
        (with("sync\u{a0}= '1s'"), "no-break space"),
        (with("History = 1"), "history is given twice"),
        (with("match = 'orders'"), "[[topic]] may be missing"),
        (with("tenant = ''"), "p.toml:5: tenant must not be empty"),
        (with("[[topic]]\nsync = '1s'"), "p.toml:5: this table needs a match"),
        (with("[[topic]]\nmatch = ['a', 'b']"), "p.toml:6: match takes one value"),
        (with("[[topic]]\nmatch = 'a,b'"), "has a comma"),
        (with("[[topic]]\nmatch = 'orders/#'"), "MQTT's wildcard #"),
        (with("[[topic]]\nmatch = 'quotes/fx'"), "\"quotes/fx\" would never apply"),
        (CLEAN.replace("topic", "topics"), "p.toml:1: \"topics\" is unknown"),
        (CLEAN.replace("[[topic]]", ""), "belongs below a line that says [[topic]]"),
        (CLEAN.replace("[[topic]]", "[topic]").repeat(2), "begins with a line that says [[topic]]"),
    ];
    for (file, cause) in cases {
        assert_has(&config(&file, &[]).expect_err(&file), &[cause]);
    }
    let latin_1 = b"[[topic]]\nmatch = 'b\xf6rse/>'";
    assert_has(&config(latin_1, &[]).unwrap_err(), &["p.toml:2: match is not text in UTF-8"]);
}

#[test]
fn what_has_no_effect_gives_a_warning() {
    for (file, warning) in [
        (String::new(), "p.toml has no [[topic]] table"),
        (format!("{CLEAN}storage = 'memory'\nsync = 'always'"), "sync does not apply in memory"),
        (format!("{CLEAN}tenant = 'acme'"), "no tenants without millrace.access.file"),
    ] {
        assert_has(&config(file, &[]).unwrap().1, &[warning]);
    }
}

#[test]
fn sizes_that_do_not_fit_are_refused_with_the_numbers() {
    let file = format!("{CLEAN}storage = 'memory'\nretention_size = '100MiB'");
    let error =
        config(&file, &["millrace.memory.max=128MiB", "millrace.cache.size=16MiB"]).unwrap_err();
    let sizes = [
        "16.0 MiB for millrace.cache.size in each of 2",
        "100.0 MiB for retention_size at p.toml:1",
    ];
    assert_has(&error, &["is 128.0 MiB, but 140.0 MiB is needed", sizes[0], sizes[1], "Raise it"]);
    let (out, _) = config(&file, &["millrace.memory.max=132MiB"]).unwrap();
    assert_has(
        &out,
        &[
            "100.0 MiB to logs in memory, 4.0 MiB to history, 8.0 MiB to subjects",
            "20.0 MiB to clients",
        ],
    );
}

#[test]
fn a_retention_beyond_the_machines_memory_still_starts_with_a_warning() {
    let broker = broker!("eventmesh.storage.type=memory", "millrace.wal.retention.size=100TiB");
    assert_has(&broker.process.log(), &["WARN millrace.memory.max is taken as 100.0 TiB"]);
    broker.publish("t", &event(1));
}

#[test]
fn the_metrics_have_the_limits() {
    let broker = broker!("millrace.memory.max=128MiB", "millrace.subscriptions.max=7");
    let limit = |name| broker.metric(&format!("millrace_resource_limit{{resource=\"{name}\"}}"));
    assert_eq!(broker.metric("millrace_memory_max_bytes"), 128 << 20);
    assert_eq!(["memory", "topics", "subscriptions"].map(limit), [80 << 20, 2_000_000, 7]);
}

#[test]
fn the_sample_gives_each_topic_its_policy_within_a_small_containers_memory() {
    let broker =
        broker!(format!("millrace.policy.file={CONF}/policy.toml"), "millrace.memory.max=128MiB");
    let policy_of = |topic: &str| {
        broker.publish(topic, &event(1));
        broker.admin.get(&format!("/admin/topic?topic={topic}")).expect(200).json()["policy"].take()
    };
    let quotes = json!({
        "match": "quotes/>", "tenant": null, "storage": "disk", "sync": "1s",
        "retention_size": "2GiB", "retention_age": "1h", "snapshot": "last",
        "snapshot_size": "256MiB", "history": 100, "dedup_window": "0",
    });
    assert_eq!(policy_of("quotes/fx"), quotes);
    let summary = |topic| {
        let policy = policy_of(topic);
        json!([policy["match"], policy["sync"], policy["retention_size"]])
    };
    assert_eq!(summary("orders/fx"), json!(["orders/>", "always", "10GiB"]));
    assert_eq!(summary("ticks/fx"), json!(["ticks/>", null, "64MiB"]));
    assert_eq!(summary("other"), json!([null, "always", "10GiB"]));
    assert_eq!(broker.publish("orders/fx", &event(1))["duplicate"], true);
}

#[test]
fn the_trading_feed_starts() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path();
    let key = "req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem";
    assert!(
        command("openssl")
            .args(key.split(' '))
            .current_dir(home)
            .output()
            .unwrap()
            .status
            .success()
    );
    fs::write(home.join("admin-token"), "hush").unwrap();
    for name in ["access.toml", "policy.toml"] {
        fs::copy(format!("{CONF}/{name}"), home.join(name)).unwrap();
    }
    let local = [
        "millrace.bind=127.0.0.1",
        "eventmesh.http.port=0",
        "eventmesh.admin.port=0",
        "millrace.data.dir=data",
        "millrace.audit.file=audit.jsonl",
    ];
    let mut process = Process::spawn(
        command(binary!())
            .args(["--config", &format!("{CONF}/trading-feed.properties")])
            .args(local.map(|setting| format!("-D{setting}")))
            .envs([("PRICER_TOKEN", "hush"), ("JWT_SECRET", "hush"), ("ETC", ".")])
            .current_dir(home),
    );
    let is_ready = |log: String| log.contains(r#""message":"ready""#);
    eventually("the start ends", || is_ready(process.log()) || !process.is_running());
    process.signal(Signal::TERM);
    let Exit { code, log } = process.wait();
    assert!(code == Some(0) && !log.contains("WARN") && is_ready(log.clone()), "{log}");
}
