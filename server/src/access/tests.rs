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

fn read(bytes: impl AsRef<[u8]>) -> Result<AccessPolicy, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let references = References::new([("TOKEN".to_owned(), "hush".to_owned())].into());
    load(file.path(), "", &references, Deployment::default()).map_err(|error| format!("{error:#}"))
}

#[test]
fn encoding_line_ends_and_letter_case_do_not_change_what_a_file_means() {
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
        ("${TOKEN}", "$TOKEN", ":1: token: the variable $TOKEN is written ${TOKEN}"),
        ("${TOKEN}", "$hush", ":1: token: a variable is written ${NAME}"),
        ("${TOKEN}", "hush ", ":1: token begins or ends with a blank"),
        ("${TOKEN}", "'hush'", ":1: token has a second pair of quotes"),
        ("[[rule]]", "jwt = 1\n[[rule]]", ":1: jwt must be true or false"),
        (r#"name = "desk""#, r#"name = "desk ""#, ":1: name begins or ends with a blank"),
        ("[[rule]]", "[jwt]\nsecret = '-----BEGIN PUBLIC KEY'\n[[rule]]", ":6: secret is a public"),
        ("[[rule]]", "[jwt]\njwks = 'a'\njwks_refresh = '0s'\n[[rule]]", ":6: jwks_refresh must"),
        ("1KiB", "much", ":13: backlog_bytes must be"),
        ("[[user]]", "jwt = \"hush\"\n[[user]]", ":1: a table is expected"),
        ("[[rule]]", "[[rules]]", ":6: unknown field `rules`"),
    ] {
        let problem = read(CLEAN.replace(right, wrong)).err().expect(wrong);
        assert!(problem.contains(expected), "{wrong}: {problem}");
        assert!(!problem.contains("hush") && !problem.contains("7331"), "{problem}");
    }
}

#[test]
fn a_typo_that_would_void_a_denial_is_refused_in_the_file_and_in_shared_rules() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, CLEAN).unwrap();
    let references = References::new([("TOKEN".to_owned(), "hush".to_owned())].into());
    for (key, value, expected) in [
        ("topic", "hr ", "topic begins or ends with a blank"),
        ("topic", "\u{a0}hr/>", "topic begins or ends with a blank"),
        ("topic", "hr\u{200b}", "topic begins or ends with a blank"),
        ("topic", "hr /pay", "topic has a blank beside a /"),
        ("topic", "#", "topic has MQTT's wildcard #"),
        ("topic", "hr/+/pay", "topic has MQTT's wildcard +"),
        ("topic", "hr.#", "topic has AMQP's wildcard"),
        ("topic", "hr/.*", "topic has a regular expression"),
        ("topic", "hr/", "topic ends with /"),
        ("topic", "hr/*/", "topic ends with /"),
        ("user", "$env:DESK", "user: a variable is written"),
        ("topic", "hr,pay", "topic has a comma"),
        ("topic", "\"hr\"", "topic has a second pair of quotes"),
        ("topic", "$TOKEN/>", "topic: the variable $TOKEN"),
        ("subject", "EUR/#", "subject has MQTT's wildcard #"),
        ("subject", "EUR/ RUB", "subject has a blank beside a /"),
        ("user", "* ", "user begins or ends with a blank"),
        ("user", "desk*", "user is a name and no pattern"),
        ("user", "desk, other", "user has a comma"),
        ("user", "Desk", "user differs in letter case"),
        ("user", "$DESK", "user: a variable is written"),
        ("tenant", "ACME", "tenant differs in letter case"),
        ("tenant", "acme ", "tenant must be"),
    ] {
        let mut fields =
            HashMap::from_iter([("user", "desk"), ("topic", "hr"), ("effect", "deny")]);
        fields.insert(key, value);
        let fields = fields.iter().map(|(key, value)| format!("{key} = '{value}'\n")).join("");
        let denial = format!("[[rule]]\nactions = ['publish']\n{fields}");
        let own = read(CLEAN.to_owned() + &denial).err().expect(value);
        let shared = load(file.path(), &denial, &references, Deployment::default());
        let shared = format!("{:#}", shared.err().expect(value));
        assert!(own.contains(&format!(":15: {expected}")), "{value}: {own}");
        assert!(shared.starts_with(&format!("the shared rules:1: {expected}")), "{shared}");
    }
}
