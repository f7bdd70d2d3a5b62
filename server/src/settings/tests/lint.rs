use super::*;

fn from_file(file: &str) -> Result<LoadedSettings, SettingsError> {
    load_all(&[], &[("HOME", "/home/al"), ("PORT", "7"), ("ODD", "\"a #b\"")], file)
}

#[test]
fn quotes_and_comments_are_dropped_where_the_value_cannot_hold_them() {
    for (written, clean) in [
        ("eventmesh.http.port=7 # for tests", "eventmesh.http.port=7"),
        ("eventmesh.http.port=\"${PORT}\"\t#7", "eventmesh.http.port=7"),
        ("millrace.bind='::1'", "millrace.bind=::1"),
        ("millrace.wal.sync=“50ms”", "millrace.wal.sync=50ms"),
        ("millrace.cors.origins=\"https://a:443\"", "millrace.cors.origins=https://a"),
        ("millrace.trusted.proxies=::ffff:10.0.0.1 # edge", "millrace.trusted.proxies=10.0.0.1"),
    ] {
        assert_eq!(from_file(written).unwrap().settings, settings_with(clean), "{written}");
    }
}

#[test]
fn an_ambiguous_value_is_refused_with_its_key_and_without_the_value() {
    for (file, cause) in [
        ("eventmesh.admin.token=\"hush\"", "quotes"),
        ("eventmesh.admin.token=\"\"", "quotes"),
        ("eventmesh.admin.token=hush # rotate", "comment"),
        ("eventmesh.admin.token= # hush", "comment"),
        ("eventmesh.admin.token=$hush", "${NAME}"),
        ("eventmesh.admin.token=$(hush)", "${NAME}"),
        ("eventmesh.admin.token=%hush%", "${NAME}"),
        ("eventmesh.admin.token={{ hush }}", "${NAME}"),
        ("eventmesh.admin.token=FILE:/hush", "lower case"),
        ("eventmesh.admin.token=file:~/hush", "~ is not expanded"),
        ("millrace.data.dir='/srv/data'", "quotes"),
        ("millrace.data.dir=~/data", "~ is not expanded"),
        ("millrace.data.dir=/srv$HOME/data", "$HOME is written ${HOME}"),
        ("millrace.data.dir=$UNSET/data", "${NAME}"),
        ("millrace.data.dir=data\\\nmillrace.access.file=a", "another setting"),
        ("millrace.publish.allow.from=${A,},${B,}", "not allowed"),
        ("millrace.forward.topics=fx/#", "not allowed"),
        ("millrace.forward.topics=fx, 'rates'", "not allowed"),
        ("millrace.topic.pins=fx/+=1", "not allowed"),
        ("sasl.password='hush'\neventmesh.storage.type=kafka", "quotes"),
    ] {
        let message = from_file(file).expect_err(file).to_string();
        let key = file.split('=').next().unwrap();
        assert!(message.starts_with(key) && message.contains(cause), "{file}: {message}");
        assert!(!message.contains("hush"), "{message}");
    }
}

#[test]
fn a_secret_may_have_any_character() {
    for (written, token) in
        [("#a#b", "#a#b"), ("a$b\"", "a$b\""), ("$1a", "$1a"), ("${ODD}", "\"a #b\"")]
    {
        let settings = from_file(&format!("eventmesh.admin.token={written}")).unwrap().settings;
        assert_eq!(settings.admin_token.as_deref(), Some(token));
    }
    from_file("eventmesh.storage.type=kafka\nsasl.jaas.config=a password=\"b #c\";").unwrap();
}

#[test]
fn an_unknown_millrace_key_or_a_misspelled_security_key_is_an_error() {
    for (key, nearest) in [
        ("millrace.shard", "millrace.shards"),
        ("MILLRACE.WAL.SNYC", "millrace.wal.sync"),
        ("milrace.wal.sync", "millrace.wal.sync"),
        ("millrace.http.port", "eventmesh.http.port"),
        ("millrace.acces.file", "millrace.access.file"),
        ("MILLRACE_ACCESS_FILE", "millrace.access.file"),
        ("export MILLRACE_ACCESS_FILE", "millrace.access.file"),
        ("-Dmillrace.access.file", "millrace.access.file"),
        ("millrace.access.file\u{200b}", "millrace.access.file"),
        ("access.file", "millrace.access.file"),
        ("eventmesh.access.file", "millrace.access.file"),
        ("eventmesh.admin.tokn", "eventmesh.admin.token"),
        ("PublishAllowFromAdressList", "PublishAllowFromAddressList"),
    ] {
        let message = from_file(&format!("{key}=1")).expect_err(key).to_string();
        let ending = format!(":1) is unknown; the nearest key is {nearest}");
        assert!(message.starts_with(key) && message.ends_with(&ending), "{message}");
    }
}

#[test]
fn only_a_variable_that_looks_meant_for_a_key_warns() {
    let warnings = |variable| {
        let mut loaded =
            load_all(&["environment=${MILLRACE_STAGE,}"], &[(variable, "1")], "").unwrap();
        loaded.warn_of_unknown_variables();
        loaded.warnings
    };
    for (variable, nearest) in [
        ("MILLRACE_ACCES_FILE", "MILLRACE_ACCESS_FILE"),
        ("millrace.access.file", "MILLRACE_ACCESS_FILE"),
        ("MILLRACE_ADMIN_TOKEN", "EVENTMESH_ADMIN_TOKEN"),
        ("EVENTMESH_ADMIN_TOKN", "EVENTMESH_ADMIN_TOKEN"),
    ] {
        let warning =
            format!("the environment variable {variable} is unknown; the nearest is {nearest}");
        assert_eq!(warnings(variable), [warning]);
    }
    for variable in [
        "MILLRACE",
        "MILLRACE_SHARDS",
        "MILLRACE_STAGE",
        "MILLRACE_TOKEN",
        "MILLRACE_LOAD",
        "MILLRACE_TEST_KAFKA",
        "MILLRACE_SERVICE_HOST",
        "MILLRACE_PORT_10105_TCP_ADDR",
        "EVENTMESH_HOME",
        "_",
    ] {
        assert_eq!(warnings(variable), [""; 0]);
    }
}
