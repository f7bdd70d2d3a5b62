//! Checks that the docs and the sample file match the table. A failure prints the text to paste.

use super::*;

const DOCS: &str = include_str!("../../../../docs/configuration.md");
const SAMPLE: &str = include_str!("../../../../conf/eventmesh.properties");

#[test]
fn the_docs_end_with_the_table() {
    let mut table = "| Key | Default | Aliases | Meaning | Allowed |\n".to_owned();
    table += "|---|---|---|---|---|\n";
    for (key, meaning, allowed) in Settings::reference() {
        let default = if key.default.is_empty() { "unset".to_owned() } else { code(key.default) };
        let aliases = key.aliases.iter().copied().map(code).collect::<Vec<_>>().join(", ");
        table += &format!("| `{}` | {default} | {aliases} | {meaning} | {allowed} |\n", key.name);
    }
    assert!(DOCS.ends_with(&table), "docs/configuration.md should end with:\n{table}");
}

#[test]
fn the_docs_list_the_keys_that_reload() {
    let section = DOCS.split("\n## ").find(|it| it.starts_with("Reloading")).unwrap();
    let rows = String::from_iter(section.lines().filter(|line| line.starts_with('|')));
    for (key, ..) in Settings::reference() {
        assert_eq!(rows.contains(&code(key.name)), key.reloads, "{}", key.name);
    }
}

#[test]
fn the_sample_explains_every_key_and_sets_none() {
    let mut entries = String::new();
    for (key, meaning, _) in Settings::reference() {
        entries += &format!("\n# {meaning}\n#{}={}\n", key.name, key.default);
    }
    assert!(SAMPLE.ends_with(&entries), "conf/eventmesh.properties should end with:\n{entries}");

    for file in [SAMPLE, &SAMPLE.replace("#millrace", "millrace").replace("#event", "event")] {
        let loaded = load_all(&[], &[], file).unwrap();
        assert_eq!(loaded.settings, defaults());
        assert!(loaded.warnings.is_empty(), "{:?}", loaded.warnings);
    }
}

fn code(text: &str) -> String {
    format!("`{text}`")
}
