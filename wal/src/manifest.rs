//! The manifest of a data directory: how many logs a set has, and which further sets there are.

use std::collections::BTreeMap;

use crate::FORMAT_VERSION;

/// The hash that places a topic in a log. Changing it would strand every stored topic.
const PLACEMENT: &str = "xxh3-64";

/// The table of the policy file that a set of logs belongs to. Neither field has a control
/// character.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SetOwner {
    /// The table's `match`. It is empty if that is unknown, because the manifest was lost.
    pub pattern: String,
    /// The table's `tenant`.
    pub tenant: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest {
    /// The newest format that a file in the directory may have.
    pub(crate) format: u32,
    /// How many logs each set has.
    pub(crate) logs: usize,
    /// The sets after the first, by their numbers.
    pub(crate) sets: BTreeMap<u16, SetOwner>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ManifestError {
    NewerFormat(u32),
    Damaged,
}

impl Manifest {
    pub(crate) fn new(logs: usize, sets: BTreeMap<u16, SetOwner>) -> Self {
        Self { format: FORMAT_VERSION.into(), logs, sets }
    }

    /// Accepts only the exact text that [`Self::text`] writes, which includes its checksum.
    pub(crate) fn parse(text: &str) -> Result<Self, ManifestError> {
        let values = |key: &'static str| text.lines().filter_map(move |it| it.strip_prefix(key));
        let number = |key| values(key).find_map(|value| value.parse::<u32>().ok());
        let format = number("format=").ok_or(ManifestError::Damaged)?;
        if format > FORMAT_VERSION.into() {
            return Err(ManifestError::NewerFormat(format));
        }
        let set = |value: &str| {
            let (number, rest) = value.split_once('\t')?;
            let (tenant, pattern) = rest.split_once('\t')?;
            let tenant = (!tenant.is_empty()).then(|| tenant.to_owned());
            let number = number.parse().ok().filter(|number| *number > 0)?;
            Some((number, SetOwner { pattern: pattern.to_owned(), tenant }))
        };
        let logs = number("logs=").unwrap_or(0) as usize;
        let manifest = Self { format, logs, sets: values("set=").filter_map(set).collect() };
        (logs > 0 && manifest.text() == text).then_some(manifest).ok_or(ManifestError::Damaged)
    }

    pub(crate) fn text(&self) -> String {
        let Self { format, logs, .. } = self;
        let mut fields = format!("format={format}\nlogs={logs}\nplacement={PLACEMENT}\n");
        for (number, SetOwner { pattern, tenant }) in &self.sets {
            fields += &format!("set={number}\t{}\t{pattern}\n", tenant.as_deref().unwrap_or(""));
        }
        format!("{fields}crc32c={:08x}\n", crc_fast::crc32_iscsi(fields.as_bytes()))
    }

    /// The numbers of all logs. Set `k` has those from `k * logs` on.
    pub(crate) fn all_logs(&self) -> impl Iterator<Item = usize> {
        [0].into_iter().chain(self.sets.keys().copied()).flat_map(|set| self.logs_of(set))
    }

    pub(crate) fn logs_of(&self, set: u16) -> std::ops::Range<usize> {
        let first = usize::from(set) * self.logs;
        first..first + self.logs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_of_format_1_is_read() {
        let manifest = Manifest::parse("format=1\nlogs=2\nplacement=xxh3-64\ncrc32c=d11af81f\n");
        assert_eq!(manifest, Ok(Manifest { format: 1, logs: 2, sets: BTreeMap::new() }));
    }

    #[test]
    fn every_changed_byte_is_noticed() {
        let owner = SetOwner { pattern: "a b=/>".into(), tenant: Some("acme".into()) };
        let manifest = Manifest::new(3, [(1, SetOwner::default()), (7, owner)].into());
        let text = manifest.text();
        assert_eq!(Manifest::parse(&text), Ok(manifest));
        for (at, byte) in (0..text.len()).flat_map(|at| (0..128).map(move |byte| (at, byte))) {
            let mut changed = text.clone().into_bytes();
            if std::mem::replace(&mut changed[at], byte) != byte {
                assert!(Manifest::parse(str::from_utf8(&changed).unwrap()).is_err(), "byte {at}");
            }
        }
    }
}
