//! Reads the policy file. Each mistake is reported with its line.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use millrace_core::Scope;
use millrace_frontend::check_tenant;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::settings::{References, Syntax, lint, nearest, one_of, read_text, shared};

const KEYS: [&str; 10] = [
    "match",
    "tenant",
    "storage",
    "sync",
    "retention_size",
    "retention_age",
    "snapshot",
    "snapshot_size",
    "history",
    "dedup_window",
];

/// One `[[topic]]` table, as it is written. A key that is left out is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Table {
    pub(super) scope: Scope,
    /// The file and the line of its header.
    pub(super) place: String,
    /// The keys that it has.
    pub(super) keys: Vec<&'static str>,
    pub(super) is_in_memory: Option<bool>,
    pub(super) sync: Option<Option<Duration>>,
    pub(super) retention_size: Option<u64>,
    pub(super) retention_age: Option<Duration>,
    pub(super) keeps_snapshots: Option<bool>,
    pub(super) snapshot_size: Option<u64>,
    pub(super) history: Option<usize>,
    pub(super) dedup_window: Option<Option<Duration>>,
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    references: &'a References,
}

/// The values of one table, under the names in [`KEYS`].
struct Entry<'a> {
    reader: &'a Reader<'a>,
    values: BTreeMap<&'static str, &'a Spanned<DeValue<'a>>>,
}

pub(super) fn load(path: &Path, references: &References) -> Result<Vec<Table>> {
    let text = read_text(path).context("millrace.policy.file")?;
    Reader { path, text: &text, references }.tables()
}

impl Reader<'_> {
    fn tables(&self) -> Result<Vec<Table>> {
        ensure!(!self.text.contains('\0'), "{} is not text in UTF-8", self.path.display());
        let root = DeTable::parse(self.text).map_err(|error| self.syntax_error(&error))?;
        let mut tables = Vec::new();
        for (name, value) in root.get_ref() {
            let (place, name) = (self.place(name.span()), name.get_ref());
            match (&*name.to_lowercase(), value.get_ref()) {
                ("topic", DeValue::Array(all)) => tables.extend(all.iter()),
                ("topic", _) => tables.push(value),
                (key, _) if KEYS.contains(&key) => {
                    bail!("{place}: {name} belongs below a line that says [[topic]]")
                }
                _ => bail!("{place}: {name:?} is unknown; each table begins with [[topic]]"),
            }
        }
        // `[[Topic]]` and `[[topic]]` are two lists to the parser, but the order of the file decides.
        tables.sort_by_key(|table| table.span().start);
        tables.into_iter().map(|table| self.table(table)).collect()
    }

    fn table(&self, table: &Spanned<DeValue<'_>>) -> Result<Table> {
        let place = self.place(table.span());
        let fields = table.get_ref().as_table();
        let mut entry = Entry { reader: self, values: BTreeMap::new() };
        for (name, value) in
            fields.with_context(|| format!("{place}: a table begins with [[topic]]"))?
        {
            let (place, name) = (self.place(name.span()), name.get_ref());
            let Some(key) = KEYS.into_iter().find(|key| key.eq_ignore_ascii_case(name)) else {
                ensure!(
                    !matches!(value.get_ref(), DeValue::Table(_) | DeValue::Array(_)),
                    "{place}: {name:?} is unknown; keys have no dots, and a table's header is [[topic]]"
                );
                bail!("{place}: {name:?} is unknown; the nearest key is {}", nearest(name, &KEYS));
            };
            ensure!(entry.values.insert(key, value).is_none(), "{place}: {key} is given twice");
        }
        let (pattern, tenant) = (entry.read("match", pattern)?, entry.read("tenant", tenant)?);
        let pattern = pattern.with_context(|| format!("{place}: this table needs a match"))?;
        Ok(Table {
            scope: Scope::parse(&pattern, tenant.as_deref()).with_context(|| place.clone())?,
            place,
            keys: entry.values.keys().copied().collect(),
            is_in_memory: entry
                .parse("storage", one_of(&[("disk", false), ("wal", false), ("memory", true)]))?,
            sync: entry.parse("sync", shared::sync())?,
            retention_size: entry.parse("retention_size", shared::retention_size())?,
            retention_age: entry.parse("retention_age", shared::retention_age())?,
            keeps_snapshots: entry.parse("snapshot", one_of(&[("last", true), ("none", false)]))?,
            snapshot_size: entry.parse("snapshot_size", shared::snapshot_size())?,
            history: entry.parse("history", shared::history())?,
            dedup_window: entry.parse("dedup_window", shared::dedup_window())?,
        })
    }

    /// Adds the likely cause to the parser's message, which speaks only of TOML's grammar.
    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line_of(&span) - 1).unwrap_or_default();
        let code = line.split('#').next().unwrap_or_default().trim_matches([' ', '\t']);
        let is_unquoted = |(_, value): (_, &str)| !value.trim().starts_with(['"', '\'']);
        let hint = if code.contains(['“', '”', '„', '‘', '’']) {
            "; this line has curly quotes, and needs straight ones"
        } else if code.contains(|it| lint::is_blank(it) && !it.is_ascii()) {
            "; this line has a no-break space or an invisible character"
        } else if code.starts_with('[') {
            "; each table begins with a line that says [[topic]]"
        } else if error.message().contains("duplicate") {
            "; a line that says [[topic]] may be missing above it"
        } else if code.split_once('=').is_none_or(is_unquoted) {
            "; a line has the form key = \"value\", and a comment begins with #"
        } else {
            ""
        };
        anyhow!("{}: {}{hint}", self.place(span), error.message())
    }

    fn line_of(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1
    }

    fn place(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.path.display(), self.line_of(&span))
    }
}

impl Entry<'_> {
    /// Reads a key as text, so a number means the same with and without quotes.
    fn read<T>(&self, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        let read = || match value.get_ref() {
            DeValue::String(text) => {
                let resolved = self.reader.references.resolve(text);
                let resolved = resolved.map_err(|problem| anyhow!("{key}: {problem}"))?;
                ensure!(!resolved.is_secret, "{key} is shown, so it cannot come from a secret");
                parse(&resolved.text)
            }
            DeValue::Integer(number) if number.radix() == 10 => parse(number.as_str()),
            DeValue::Array(_) | DeValue::Table(_) => bail!("{key} takes one value, not several"),
            _ => parse(&self.reader.text[value.span()]),
        };
        read().map(Some).with_context(|| self.reader.place(value.span()))
    }

    fn parse<T>(&self, key: &str, syntax: Syntax<T>) -> Result<Option<T>> {
        self.read(key, |text| {
            let refusal =
                || format!("{key} = {text:?} is not allowed; expected {}", syntax.allowed);
            syntax.parse(text.trim()).with_context(refusal)
        })
    }
}

/// A table that matches nothing is as easily overlooked as a rule that denies nothing, so its pattern
/// gets the same lints.
fn pattern(text: &str) -> Result<String> {
    ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "match is not text in UTF-8");
    lint::check_denied("match", text).map_err(Error::msg)?;
    lint::parse_subjects("match", text).map_err(Error::msg)?;
    Ok(text.to_owned())
}

fn tenant(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "tenant must not be empty; without it, a table is for every tenant");
    check_tenant(text).map_err(Error::msg)?;
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whatever is cut out of the sample or put into it, the result is tables or a message that
    /// names the file.
    #[test]
    fn a_damaged_file_never_panics() {
        let sample = Vec::from_iter(include_str!("../../../conf/policy.toml").chars());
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
            let reader = Reader { path: Path::new("p.toml"), text: &text, references: &references };
            if let Err(error) = reader.tables() {
                assert!(error.to_string().starts_with("p.toml"), "{error:#} for {text}");
            }
        }
    }
}
