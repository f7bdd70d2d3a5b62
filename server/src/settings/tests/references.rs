use super::*;

#[test]
fn variables_defaults_and_the_environments_name_are_filled_in() {
    let env = [("ROOT", "/srv"), ("BLANK", " "), ("STAGE", "test")];
    for (value, expected) in [
        ("${ROOT}/${ENV}", "/srv/test"),
        ("${ MISSING , /var/a,b }", "/var/a,b"),
        ("${BLANK, x}${MISSING,}", "x"),
        ("a$${ROOT}$OTHER", "a${ROOT}$OTHER"),
    ] {
        let loaded =
            load_all(&[&format!("millrace.data.dir={value}")], &env, "environment=${STAGE}");
        assert_eq!(loaded.unwrap().settings.data_dir.to_str(), Some(expected));
    }
}

#[test]
fn a_file_gives_a_secret_that_is_never_shown_whatever_its_key() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}hush\r\n").unwrap();
    let reference = format!("file:{}", file.path().display());
    let defines = ["eventmesh.admin.token=${WHERE}", &format!("millrace.group.suffix={reference}")];
    let loaded = load_all(&defines, &[("WHERE", &reference)], "").unwrap();
    assert_eq!(loaded.settings.admin_token.as_deref(), Some("hush"));
    assert!(!loaded.render().contains("hush"));
    assert!(!error_for(&format!("millrace.shards={reference}")).contains("hush"));
}

#[test]
fn an_unresolvable_reference_is_an_error() {
    for (value, cause) in [
        ("${TOKEN}", "TOKEN is not set"),
        ("${ENV}", "millrace.environment"),
        ("${TOKEN", "never closed"),
        ("file:/no/such/file", "cannot read /no/such/file"),
        ("arn:aws:s3:::bucket", "cannot get arn:aws:s3:::bucket"),
    ] {
        let message = error_for(&format!("eventmesh.admin.token={value}"));
        assert!(
            message.starts_with("eventmesh.admin.token (from -D): ") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn an_empty_secret_file_and_a_secret_as_a_path_are_errors() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error_for_key = |key| error_for(&format!("{key}=file:{}", file.path().display()));
    assert!(error_for_key("eventmesh.admin.token").contains("is empty"));
    std::fs::write(&file, "hush").unwrap();
    for key in ["millrace.tls.key", "millrace.access.file", "millrace.data.dir"] {
        let message = error_for_key(key);
        assert!(message.contains("takes a path") && !message.contains("hush"), "{message}");
    }
    assert!(!error_for("millrace.otlp.http=http://me:hush@collector").contains("hush"));
}
