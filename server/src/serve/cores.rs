//! Which threads run where.
//!
//! Linux takes memory from the node of the thread that first touches it. So whatever makes a
//! shard's memory runs on that shard's node: its recovery, and the helpers that fault its log in.

use itertools::Itertools;
use millrace_io::numa_node_of;

use crate::settings::Settings;

/// The adapter gets a core of its own only if there are this many. With fewer, the shards need it
/// more.
const CORES_FOR_ADAPTER_MIN: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Cores {
    /// The core of each shard.
    pub(crate) shards: Vec<usize>,
    /// The cores that the adapter, its client library and the gateway share. There are none without
    /// a backend.
    pub(super) adapter: Vec<usize>,
}

impl Cores {
    pub(crate) fn of(settings: &Settings, usable: &[usize]) -> Self {
        let adapter = settings.backend().map(|_| settings.adapter_cores.as_deref());
        let Self { shards, adapter } = Self::divide(usable, settings.cores.as_deref(), adapter);
        let count = settings.shards.unwrap_or(shards.len());
        Self { shards: shards.into_iter().cycle().take(count).collect(), adapter }
    }

    /// Returns the cores for the helper threads of each shard.
    pub(crate) fn helpers(&self, settings: &Settings, usable: &[usize]) -> Vec<Vec<usize>> {
        let allowed = settings.helper_cores.as_deref().unwrap_or(usable);
        let nodes: Vec<_> = allowed.iter().map(|core| (*core, numa_node_of(*core))).collect();
        self.shards.iter().map(|core| self.best_for(numa_node_of(*core), &nodes)).collect()
    }

    /// Picks from `cores`, each given with its node. It prefers those on `node`, and then those
    /// without a shard.
    fn best_for(&self, node: usize, cores: &[(usize, usize)]) -> Vec<usize> {
        let drawbacks =
            |(core, its_node): &&(usize, usize)| (*its_node != node, self.shards.contains(core));
        cores.iter().min_set_by_key(drawbacks).into_iter().map(|(core, _)| *core).collect()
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
    fn helpers_stay_on_the_node_of_their_shard_and_off_the_shards_if_they_can() {
        let machine = [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)];
        let cores = Cores { shards: vec![1, 3, 4], adapter: Vec::new() };
        assert_eq!(cores.best_for(0, &machine), [0, 2]);
        assert_eq!(cores.best_for(1, &machine), [3, 4]);
        assert_eq!(cores.best_for(1, &machine[..3]), [0, 2]);
    }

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
