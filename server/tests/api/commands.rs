//! `millrace config`, `millrace pub` and `millrace sub`.

use std::fs::{self, File};
use std::process::Command;

use millrace_testkit::{Broker, Process, Value, binary, broker, command, event, eventually, json};

/// Runs a command, and returns its exit code, standard output and standard error.
fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [out, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, error)
}

fn client(broker: &Broker, arguments: &[&str]) -> Command {
    let mut command = command(binary!());
    command.args(arguments).args(["--url", &broker.url("")]);
    command
}

#[test]
fn config_shows_each_value_with_its_origin_and_masks_secrets() {
    let folder = tempfile::tempdir().unwrap();
    let file = "millrace.shards=3\nmillrace.topics.max=30\nmillrace.wal.logs=300\neventmesh.admin.token=sesame\n";
    fs::write(folder.path().join("my.properties"), file).unwrap();
    let (code, out, _) = run(command(binary!())
        .current_dir(folder.path())
        .args(["config", "--config", "my.properties", "-Dmillrace.shards=1"])
        .envs([("MILLRACE_SHARDS", "2"), ("MILLRACE_TOPICS_MAX", "20")]));
    assert_eq!(code, 0);
    for (key, value, origin) in [
        ("millrace.shards", "1", "-D"),
        ("millrace.topics.max", "20", "MILLRACE_TOPICS_MAX"),
        ("millrace.wal.logs", "300", "my.properties"),
        ("millrace.wal.sync", "always", "default"),
    ] {
        let line = out.lines().find(|line| line.starts_with(key)).unwrap();
        assert!(
            line.split([' ', '=']).any(|word| word == value) && line.contains(origin),
            "{line}"
        );
    }
    assert!(out.contains("eventmesh.admin.token") && !out.contains("sesame"), "{out}");
}

#[test]
fn config_fails_on_a_bad_value_and_on_an_unknown_key() {
    let (code, out, error) =
        run(command(binary!()).arg("config").env("MILLRACE_IO_DRIVER", "kqueue"));
    assert_eq!((code, &*out), (2, ""));
    assert!(
        ["millrace.io.driver", "MILLRACE_IO_DRIVER", "epoll"]
            .iter()
            .all(|part| error.contains(part)),
        "{error}"
    );
    let (code, _, error) = run(command(binary!()).args(["config", "-Dmillrace.wal.synk=1s"]));
    assert!(code == 2 && error.contains("millrace.wal.sync"), "{error}");
}

#[test]
fn sub_prints_what_pub_sends() {
    let broker = broker!();
    let [input, output] = ["input", "output"].map(|name| broker.launcher.home().join(name));
    let topic = "a b&c";
    let mut sub = Process::spawn(
        client(&broker, &["sub", topic, "--count", "4"]).stdout(File::create(&output).unwrap()),
    );
    eventually("the feed is live", || sub.log().starts_with("live"));

    let (code, out, _) =
        run(&mut client(&broker, &["pub", topic, r#"{"px":1.10}"#, "--subject", "EUR"]));
    assert_eq!((code, &out.parse::<Value>().unwrap()["offset"]), (0, &json!(1)));
    fs::write(&input, format!("plain text\n\n[2]\r\n{}", event("whole"))).unwrap();
    let (code, out, _) = run(client(&broker, &["pub", topic]).stdin(File::open(input).unwrap()));
    assert_eq!((code, out.lines().count()), (0, 3));

    assert_eq!(sub.wait().code, Some(0));
    let printed = fs::read_to_string(output).unwrap();
    assert!(printed.contains(r#""data":{"px":1.10}"#), "{printed}");
    let events: Vec<Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(events[0]["subject"], "EUR");
    assert_eq!([&events[1]["data"], &events[2]["data"]], [&json!("plain text"), &json!([2])]);
    assert_eq!(events[3..], [event("whole")]);
}

#[test]
fn pub_and_sub_print_the_brokers_error() {
    let broker = broker!();
    for (arguments, naming) in
        [(&["pub", "t", "1", "--source", ""][..], "source"), (&["sub", ""], "topic")]
    {
        let (code, out, error) = run(&mut client(&broker, arguments));
        assert!(code == 1 && out.is_empty() && error.contains(naming), "{code} {out} {error}");
    }
}

#[test]
fn doctor_leaves_nothing_behind_and_fails_only_where_the_broker_would() {
    let folder = tempfile::tempdir().unwrap();
    let doctor = |settings: &[&str]| {
        run(command(binary!()).current_dir(folder.path()).arg("doctor").args(settings))
    };
    let (code, out, _) = doctor(&[]);
    assert!(code == 0 && out.contains("a sync takes") && out.contains("io_uring"), "{out}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);

    File::create(folder.path().join("file")).unwrap();
    let (code, out, _) = doctor(&["-Dmillrace.cores=1023", "-Dmillrace.data.dir=file/data"]);
    let faults: Vec<_> = out.lines().filter(|line| line.starts_with("FAULT")).collect();
    assert!(
        code == 1 && faults[0].contains("core 1023") && faults[1].contains("file/data"),
        "{out}"
    );
}
