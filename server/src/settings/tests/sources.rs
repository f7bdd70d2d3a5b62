use std::path::Path;

use super::*;

#[test]
fn a_define_overrides_the_environment_which_overrides_the_file() {
    let (env, file) = ([("EVENTMESH_HTTP_PORT", "2")], "eventmesh.http.port=3");
    let port = |defines, env, file| load_all(defines, env, file).unwrap().settings.http_port;
    assert_eq!(port(&["eventmesh.http.port=1"], &env, file), 1);
    assert_eq!(port(&[], &env, file), 2);
    assert_eq!(port(&[], &[], file), 3);
    assert_eq!(port(&[], &[], ""), 10105);
}

#[test]
fn the_last_assignment_in_a_source_wins_under_any_name() {
    let loaded = load_all(&[], &[], "millrace.shards=2\nworkgroups=3\nIoThreads=4").unwrap();
    assert_eq!(loaded.settings.shards, Some(4));
    assert!(loaded.warnings.is_empty());
}

#[test]
fn aliases_are_not_read_from_the_environment() {
    let env = [("WORKGROUPS", "3"), ("NAMESPACE", "prod"), ("RESPECT_MESSAGE_TTL", "true")];
    assert_eq!(load_all(&[], &env, "").unwrap().settings, defaults());
}

#[test]
fn a_data_directory_from_any_source_overrides_the_offset_path() {
    let env = [("EVENTMESH_OFFSET_PATH", "offsets")];
    let data_dir = |file| load_all(&[], &env, file).unwrap().settings.data_dir;
    assert_eq!(data_dir(""), Path::new("offsets"));
    assert_eq!(data_dir("millrace.data.dir=logs"), Path::new("logs"));
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let clean = "millrace.data.dir=données\nmillrace.cores=0,2-3\nmillrace.io.driver=epoll\n";
    let expected = load_all(&[], &[], clean).unwrap().settings;
    assert_eq!(expected.data_dir, Path::new("données"));
    for file in [
        format!("\u{feff}{clean}"),
        format!("\u{feff}# A comment\r\n! Another\r\n \r\n{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', " \t\n  "),
        clean.replace('=', " : "),
        clean.replace(',', ",\\\r\n    "),
        clean.replace("millrace", "MillRace").replace("epoll", "EPOLL"),
        clean.trim_end().to_owned(),
    ] {
        let loaded = load_all(&[], &[], &file).unwrap();
        assert_eq!(loaded.settings, expected, "{file:?}");
        assert!(loaded.warnings.is_empty(), "{file:?}");
    }
}

#[test]
fn an_unusable_file_is_named() {
    let missing = load(Some(Path::new("missing.properties")), &[], [].into()).unwrap_err();
    assert!(missing.to_string().starts_with("cannot read missing.properties: No such file"));
    let malformed = load_all(&[], &[], "\nkey=\\u12").unwrap_err().to_string();
    assert!(malformed.contains("test.properties is not a properties file"), "{malformed}");
}

#[test]
fn the_report_gives_each_value_and_origin() {
    let env = [("EVENTMESH_HTTP_ADVERTISEDADDR", "broker:80")];
    let report = load_all(&["Workgroups=2"], &env, "\nmillrace.wal.sync=5ms").unwrap().render();
    for (assignment, origin) in [
        ("millrace.bind=127.0.0.1 ", "# default"),
        ("millrace.shards=2 ", "# -D, as Workgroups"),
        ("eventmesh.http.advertisedAddr=broker:80 ", "variable EVENTMESH_HTTP_ADVERTISEDADDR"),
        ("millrace.wal.sync=5ms ", "test.properties:2"),
    ] {
        let mut lines = report.lines();
        assert!(
            lines.any(|line| line.starts_with(assignment) && line.ends_with(origin)),
            "{report}"
        );
    }
}

#[test]
fn secrets_are_never_shown() {
    let loaded = define("eventmesh.admin.token=hunter2").unwrap();
    assert_eq!(loaded.settings.admin_token.as_deref(), Some("hunter2"));
    assert!(loaded.render().contains("eventmesh.admin.token=********"));
    for shown in [
        loaded.render(),
        format!("{loaded:?}"),
        format!("{:?}", define("eventmesh.admin.token=${hunter2")),
        format!("{:?}", define("eventmesh.admin.token:hunter2")),
        format!("{:?}", define("eventmesh.admin.tokn=hunter2")),
        format!("{:?}", define("eventmesh.tls.keystore.password=hunter2")),
    ] {
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}
