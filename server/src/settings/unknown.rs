//! Decides whether an unknown key or variable is an error, a warning or unrelated, and finds the
//! nearest known key.

use strsim::{damerau_levenshtein, normalized_damerau_levenshtein};

/// The largest edit distance that still counts as a misspelling.
const TYPOS_MAX: usize = 2;

/// Keys that restrict access. Ignoring one would leave the broker open, so a misspelling of one is
/// an error under any prefix.
const SECURITY_KEYS: [&str; 11] = [
    "millrace.access.file",
    "millrace.publish.allow.from",
    "PublishAllowFromAddressList",
    "millrace.tls.cert",
    "millrace.tls.key",
    "millrace.tls.client.ca",
    "eventmesh.admin.token",
    "eventmesh.a2a.token",
    "eventmesh.tls.keystore",
    "eventmesh.tls.truststore",
    "eventmesh.tls.needClientAuth",
];

/// Whether a key belongs to Kafkorama, JSON Streams, Solace or EventMesh's connector worker. Such a
/// key only gives a warning, so that existing files keep working.
pub(super) fn is_foreign(name: &str) -> bool {
    const KEYS: [&str; 6] = [
        "broker_url",
        "broker_vpn",
        "dev_mode",
        "kafka.num.stream.threads",
        "native.ssl",
        "plugins",
    ];
    let name = name.to_ascii_lowercase();
    let unprefixed = name.strip_prefix("millrace.").unwrap_or(&name);
    KEYS.contains(&unprefixed)
        || ["mongodb.", "eventmesh.connector."].iter().any(|it| unprefixed.starts_with(it))
}

/// Splits a key or a variable into lower-case words, at any punctuation.
fn words(name: &str) -> Vec<String> {
    let words = name.split(|char: char| !char.is_ascii_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_ascii_lowercase).collect()
}

fn is_similar(word: &str, other: &str) -> bool {
    damerau_levenshtein(word, other) <= TYPOS_MAX
}

/// Drops the words `millrace` and `eventmesh`, which are easily forgotten or mixed up.
fn without_prefix(name: &str) -> String {
    let mut words = words(name);
    words.retain(|word| !is_similar(word, "millrace") && !is_similar(word, "eventmesh"));
    words.join(".")
}

/// Whether an unknown key is an error: it starts with `millrace` or resembles a security key. Any
/// other may be left over from a file that EventMesh used.
pub(super) fn is_fatal(name: &str) -> bool {
    let unprefixed = without_prefix(name);
    words(name).first().is_some_and(|word| is_similar(word, "millrace"))
        || SECURITY_KEYS
            .iter()
            .any(|security_key| is_similar(&unprefixed, &without_prefix(security_key)))
}

/// Whether a value contains the assignment of a security key, as happens after a lost line break or
/// a trailing `\`.
pub(super) fn contains_security_key(value: &str) -> bool {
    let value = value.to_ascii_lowercase();
    SECURITY_KEYS
        .iter()
        .any(|security_key| value.contains(&format!("{}=", security_key.to_ascii_lowercase())))
}

pub(crate) fn nearest<'k>(name: &str, known: &[&'k str]) -> &'k str {
    let name = without_prefix(name);
    let similarity = |key| normalized_damerau_levenshtein(&name, &without_prefix(key));
    // `max_by` takes the last of equals. Reversing prefers a key to its aliases, which follow it.
    let best = known.iter().rev().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    best.expect("the table has keys")
}

/// The variable that sets a key. Only names under our own prefixes have one: a variable such as
/// `NAMESPACE` is most likely meant for another program.
pub(super) fn variable_of(key: &str) -> Option<String> {
    let variable = key.to_ascii_uppercase().replace('.', "_");
    (variable.starts_with("MILLRACE_") || variable.starts_with("EVENTMESH_")).then_some(variable)
}

/// Returns the warning for an unknown variable, if it looks like a misspelled key.
pub(super) fn variable_warning(variable: &str, known: &[&str]) -> Option<String> {
    let prefix = words(variable).into_iter().next()?;
    let (is_ours, unprefixed) = (is_similar(&prefix, "millrace"), without_prefix(variable));
    if !(is_ours || prefix == "eventmesh") || is_reserved_variable(variable) {
        return None;
    }
    let settable = Vec::from_iter(known.iter().copied().filter(|key| variable_of(key).is_some()));
    let key = nearest(variable, &settable);
    // EventMesh's scripts have variables of their own, such as `EVENTMESH_HOME`.
    let near =
        variable_of(key).filter(|_| is_ours || is_similar(&unprefixed, &without_prefix(key)))?;
    Some(format!("the environment variable {variable} is unknown; the nearest is {near}"))
}

/// Whether the variable is used by the commands or the tests, or is set by Kubernetes for a service
/// named `millrace`.
fn is_reserved_variable(variable: &str) -> bool {
    const NAMES: [&str; 7] =
        ["TOKEN", "LOAD", "KILLS", "FUZZ_EXAMPLES", "CONFORMANCE_DIR", "GOLDEN_OUT", "PORT"];
    let Some(name) = variable.strip_prefix("MILLRACE_") else { return variable == "MILLRACE" };
    NAMES.contains(&name)
        || name.starts_with("TEST_")
        || ["_SERVICE_HOST", "_SERVICE_PORT", "_TCP"].iter().any(|part| variable.contains(part))
}
