//! The values of one table of the policy file. Each mistake is reported with its line.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use millrace_frontend::check_tenant;
use toml::Spanned;
use toml::de::DeValue;

use crate::settings::{References, Syntax, nearest};

/// The file that is being read.
pub(super) struct Source<'a> {
    pub(super) path: &'a Path,
    pub(super) text: &'a str,
    pub(super) references: &'a References,
}

impl Source<'_> {
    pub(super) fn line_of(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1
    }

    pub(super) fn place(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.path.display(), self.line_of(&span))
    }
}

pub(super) struct Entry<'a> {
    source: &'a Source<'a>,
    /// The file and the line of its header.
    pub(super) place: String,
    values: BTreeMap<&'static str, &'a Spanned<DeValue<'a>>>,
}

impl<'a> Entry<'a> {
    /// Refuses any key but `keys`. `header` is the name of this kind of table.
    pub(super) fn new(
        source: &'a Source<'a>,
        table: &'a Spanned<DeValue<'a>>,
        header: &str,
        keys: &[&'static str],
    ) -> Result<Self> {
        let (place, mut values) = (source.place(table.span()), BTreeMap::new());
        let fields = table.get_ref().as_table();
        for (name, value) in
            fields.with_context(|| format!("{place}: a table begins with [[{header}]]"))?
        {
            let (place, name) = (source.place(name.span()), name.get_ref());
            let Some(key) = keys.iter().find(|key| key.eq_ignore_ascii_case(name)) else {
                let has_tables = match value.get_ref() {
                    DeValue::Array(items) => items.iter().any(|it| it.get_ref().is_table()),
                    other => other.is_table(),
                };
                ensure!(
                    !has_tables,
                    "{place}: {name:?} is unknown; keys have no dots, and a table's header is [[{header}]]"
                );
                bail!("{place}: {name:?} is unknown; the nearest key is {}", nearest(name, keys));
            };
            ensure!(values.insert(*key, value).is_none(), "{place}: {key} is given twice");
        }
        Ok(Self { source, place, values })
    }

    /// The keys that the table has.
    pub(super) fn keys(&self) -> Vec<&'static str> {
        self.values.keys().copied().collect()
    }

    pub(super) fn read<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.values.get(key).map(|value| self.read_value(key, value, parse)).transpose()
    }

    /// Reads a value as text, so a number means the same with and without quotes.
    fn read_value<T>(
        &self,
        key: &str,
        value: &Spanned<DeValue<'_>>,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<T> {
        let read = || match value.get_ref() {
            DeValue::String(text) => {
                let resolved = self.source.references.resolve(text);
                let resolved = resolved.map_err(|problem| anyhow!("{key}: {problem}"))?;
                ensure!(!resolved.is_secret, "{key} is shown, so it cannot come from a secret");
                parse(&resolved.text)
            }
            DeValue::Integer(number) if number.radix() == 10 => parse(number.as_str()),
            DeValue::Array(_) | DeValue::Table(_) => bail!("{key} takes one value, not several"),
            _ => parse(&self.source.text[value.span()]),
        };
        read().with_context(|| self.source.place(value.span()))
    }

    pub(super) fn parse<T>(&self, key: &str, syntax: Syntax<T>) -> Result<Option<T>> {
        self.read(key, |text| parse_with(&syntax, key, text))
    }

    /// Reads a list, or a text with commas, or one value. A key that is left out gives no items.
    pub(super) fn parse_list<T>(&self, key: &str, syntax: Syntax<T>) -> Result<Vec<T>> {
        let Some(value) = self.values.get(key) else { return Ok(Vec::new()) };
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(*value), |all| &all[..]);
        ensure!(!items.is_empty(), "{}: {key} must not be empty", self.source.place(value.span()));
        let parse = |text: &str| text.split(',').map(|it| parse_with(&syntax, key, it)).collect();
        let lists = items.iter().map(|item| self.read_value::<Vec<T>>(key, item, parse));
        Ok(lists.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    pub(super) fn tenant(&self) -> Result<Option<String>> {
        self.read("tenant", |text| {
            ensure!(!text.is_empty(), "tenant must not be empty; leave it out instead");
            check_tenant(text).map_err(Error::msg)?;
            Ok(text.to_owned())
        })
    }
}

fn parse_with<T>(syntax: &Syntax<T>, key: &str, text: &str) -> Result<T> {
    let refusal = || format!("{key} = {text:?} is not allowed; expected {}", syntax.allowed);
    syntax.parse(text.trim()).with_context(refusal)
}
