//! Which threads run where.

use crate::settings::Settings;

/// With fewer, a core is worth more to the shards than to the adapter.
const CORES_FOR_ADAPTER_MIN: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Cores {
    pub(super) shards: Vec<usize>,
    /// The adapter and its client library share these.
    pub(super) adapter: Vec<usize>,
}

impl Cores {
    pub(super) fn of(settings: &Settings, usable: &[usize]) -> Self {
        let adapter = settings.backend().map(|_| settings.adapter_cores.as_deref());
        Self::divide(usable, settings.cores.as_deref(), adapter)
    }

    /// `adapter` is absent without a backend.
    fn divide(
        usable: &[usize],
        shards: Option<&[usize]>,
        adapter: Option<Option<&[usize]>>,
    ) -> Self {
        let others = |taken: &[usize]| {
            let free: Vec<_> =
                usable.iter().copied().filter(|core| !taken.contains(core)).collect();
            if free.is_empty() { usable.to_vec() } else { free }
        };
        let adapter = match (adapter, shards) {
            (None, _) => Vec::new(),
            (Some(Some(cores)), _) => cores.to_vec(),
            (Some(None), Some(shards)) => others(shards),
            (Some(None), None) if usable.len() >= CORES_FOR_ADAPTER_MIN => {
                usable[usable.len() - 1..].to_vec()
            }
            (Some(None), None) => usable.to_vec(),
        };
        Self { shards: shards.map_or_else(|| others(&adapter), <[_]>::to_vec), adapter }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_adapter_gets_cores_of_its_own_where_there_are_some_to_spare() {
        let cores = |shards: &[usize], adapter: &[usize]| Cores {
            shards: shards.into(),
            adapter: adapter.into(),
        };
        let four = [0, 1, 2, 3];
        assert_eq!(Cores::divide(&four, None, None), cores(&four, &[]));
        assert_eq!(Cores::divide(&four, None, Some(None)), cores(&[0, 1, 2], &[3]));
        assert_eq!(Cores::divide(&four, None, Some(Some(&[0, 1]))), cores(&[2, 3], &[0, 1]));
        assert_eq!(Cores::divide(&four, Some(&[1, 2]), Some(None)), cores(&[1, 2], &[0, 3]));
        assert_eq!(Cores::divide(&[0, 1], None, Some(None)), cores(&[0, 1], &[0, 1]));
    }
}
