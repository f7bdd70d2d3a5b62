use super::*;
use crate::settings::References;

const CLEAN: &str = r#"[[user]]
name = "desk"
token = "${TOKEN}"
tenant = "acme"

[[rule]]
user = "desk"
topic = "fx"
subject = "EUR/>"
actions = ["publish", "subscribe"]
effect = "allow"

[tenant.acme]
backlog_bytes = "1KiB"
"#;

fn read(bytes: impl AsRef<[u8]>) -> Result<Policy, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let references = References::new([("TOKEN".to_owned(), "hush".to_owned())].into());
    load(file.path(), "", &references, false).map_err(|error| format!("{error:#}"))
}

#[test]
fn a_file_as_people_save_it_means_what_a_clean_one_does() {
    let clean = read(CLEAN).unwrap();
    assert_eq!(clean.quotas["acme"].backlog_bytes, Some(1024));
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let shouted = CLEAN
        .replace("[rule]", "[Rule]")
        .replace("effect", "EFFECT")
        .replace("allow", "ALLOW")
        .replace("publish", "Publish");
    let texts =
        [format!("\u{feff}{CLEAN}"), CLEAN.replace('\n', "  \r\n"), CLEAN.trim().into(), shouted];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let policy = read(bytes).unwrap();
        assert_eq!((&policy.rules, &policy.quotas), (&clean.rules, &clean.quotas));
        assert_eq!(policy.by_token[&digest_of(b"hush")], 0);
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_without_any_secret() {
    for (right, wrong, expected) in [
        ("subject", "subjcet", r#":6: "subjcet" is not a key"#),
        (r#""allow""#, r#""permit""#, ":6: effect must be allow or deny"),
        (r#""publish", "#, r#""write", "#, ":6: actions must be"),
        (r#""fx""#, r#""f*x""#, ":6: topic may have *"),
        ("${TOKEN}", "${OTHER}", ":1: token: the environment variable OTHER is not set"),
        (r#""${TOKEN}""#, r#""""#, ":1: token must not be empty"),
        (r#""${TOKEN}""#, "hush", ":3: "),
        (r#""${TOKEN}""#, "7331", ":1: token must be text"),
        (r#"token = "${TOKEN}""#, r#"token: "hush""#, ":3: "),
        (r#"token = "${TOKEN}""#, r#"password = "$2y$hush""#, ":1: password begins like a hash"),
        (r#"= "acme""#, r#"= "a.b""#, ":1: tenant must be"),
        ("1KiB", "much", ":13: backlog_bytes must be"),
        ("[[user]]", "jwt = \"hush\"\n[[user]]", ":1: a table is expected"),
        ("[[rule]]", "[[rules]]", ":6: unknown field `rules`"),
    ] {
        let problem = read(CLEAN.replace(right, wrong)).err().expect(wrong);
        assert!(problem.contains(expected), "{wrong}: {problem}");
        assert!(!problem.contains("hush") && !problem.contains("7331"), "{problem}");
    }
}
