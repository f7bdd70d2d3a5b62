//! Reads the policy file, and finds its tables.

use std::path::Path;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use toml::de::{DeTable, DeValue};

use super::entry::{Entry, Source};
use super::multicast_table::{self, MulticastTable};
use super::topic_table::{self, Table};
use crate::settings::{References, lint, read_text};

/// The tables of each kind, in the order of the file.
#[derive(Default)]
pub(super) struct Tables {
    pub(super) topics: Vec<Table>,
    pub(super) multicast: Vec<MulticastTable>,
}

pub(super) fn load(path: &Path, references: &References) -> Result<Tables> {
    let text = read_text(path).context("millrace.policy.file")?;
    parse(&Source { path, text: &text, references })
}

fn parse(source: &Source<'_>) -> Result<Tables> {
    ensure!(!source.text.contains('\0'), "{} is not text in UTF-8", source.path.display());
    let root = DeTable::parse(source.text).map_err(|error| syntax_error(source, &error))?;
    let mut found = Vec::new();
    for (name, value) in root.get_ref() {
        let (place, name) = (source.place(name.span()), name.get_ref());
        let header = name.to_lowercase();
        match (&*header, value.get_ref()) {
            ("topic" | "multicast", DeValue::Array(all)) => {
                found.extend(all.iter().map(|table| (header.clone(), table)));
            }
            ("topic" | "multicast", _) => found.push((header, value)),
            (key, _) if topic_table::KEYS.contains(&key) => {
                bail!("{place}: {name} belongs below a line that says [[topic]]")
            }
            _ => bail!(
                "{place}: {name:?} is unknown; each table begins with [[topic]] or [[multicast]]"
            ),
        }
    }
    // `[[Topic]]` and `[[topic]]` are two lists to the parser, but the order of the file decides.
    found.sort_by_key(|(_, table)| table.span().start);
    let mut tables = Tables::default();
    for (header, table) in found {
        if header == "topic" {
            tables.topics.push(Table::read(&Entry::new(
                source,
                table,
                &header,
                &topic_table::KEYS,
            )?)?);
        } else {
            let entry = Entry::new(source, table, &header, &multicast_table::KEYS)?;
            tables.multicast.push(MulticastTable::read(&entry, &tables.multicast)?);
        }
    }
    Ok(tables)
}

/// Adds the likely cause to the parser's message, which speaks only of TOML's grammar.
fn syntax_error(source: &Source<'_>, error: &toml::de::Error) -> Error {
    let span = error.span().unwrap_or_default();
    let line = source.text.lines().nth(source.line_of(&span) - 1).unwrap_or_default();
    let code = line.split('#').next().unwrap_or_default().trim_matches([' ', '\t']);
    let is_unquoted = |(_, value): (_, &str)| !value.trim().starts_with(['"', '\'']);
    let hint = if code.contains(['“', '”', '„', '‘', '’']) {
        "; this line has curly quotes, and needs straight ones"
    } else if code.contains(|it| lint::is_blank(it) && !it.is_ascii()) {
        "; this line has a no-break space or an invisible character"
    } else if code.starts_with('[') {
        "; each table begins with a line that says [[topic]] or [[multicast]]"
    } else if error.message().contains("duplicate") {
        "; a line that says [[topic]] may be missing above it"
    } else if code.split_once('=').is_none_or(is_unquoted) {
        "; a line has the form key = \"value\", and a comment begins with #"
    } else {
        ""
    };
    anyhow!("{}: {}{hint}", source.place(span), error.message())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whatever is cut out of the sample or put into it, the result is tables or a message that
    /// names the file.
    #[test]
    fn a_damaged_file_never_panics() {
        let sample = include_str!("../../../conf/policy.toml").replace("\n#: ", "\n");
        let sample = Vec::from_iter(sample.chars());
        let extra = Vec::from_iter("[]{}=\"'\\#.,$>*\n\r\0 0-é“\u{a0}\u{feff}".chars());
        let (references, mut random) = (References::new([].into()), fastrand::Rng::with_seed(1));
        for _ in 0..3000 {
            let mut chars = sample.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..chars.len() - 8);
                let inserted = random.choice(&extra).copied().filter(|_| random.bool());
                chars.splice(at..at + random.usize(..8), inserted);
            }
            let text = String::from_iter(chars);
            let source = Source { path: Path::new("p.toml"), text: &text, references: &references };
            if let Err(error) = parse(&source) {
                assert!(error.to_string().starts_with("p.toml"), "{error:#} for {text}");
            }
        }
    }
}
