//! What `/proc` and `/sys` say about the cores that the shards would have.

use std::fs;
use std::path::Path;

use itertools::Itertools;

use super::{Finding, listed};
use crate::settings::parse_cores;

const ACCEPT_QUEUE_WANTED: u64 = 4096;
const INTERRUPTS_NAMED_MAX: usize = 4;

pub(super) struct Kernel<'a> {
    root: &'a Path,
}

impl<'a> Kernel<'a> {
    pub(super) fn under(root: &'a Path) -> Self {
        Self { root }
    }

    fn read(&self, path: &str) -> Option<String> {
        Some(fs::read_to_string(self.root.join(path)).ok()?.trim().to_owned())
    }

    fn cores_in(&self, path: &str) -> Vec<usize> {
        self.read(path).as_deref().and_then(parse_cores).unwrap_or_default()
    }

    pub(super) fn check_accept_queue(&self) -> Finding {
        match self.read("proc/sys/net/core/somaxconn").and_then(|it| it.parse().ok()) {
            None => Finding::Unknown("cannot read net.core.somaxconn".into()),
            Some(length @ ACCEPT_QUEUE_WANTED..) => Finding::Good(format!("{length} connections")),
            Some(length) => Finding::Advice(
                format!("{length} connections, too few for a crowd that reconnects"),
                format!("sysctl net.core.somaxconn={ACCEPT_QUEUE_WANTED}"),
            ),
        }
    }

    pub(super) fn check_governor(&self, shards: &[usize]) -> Finding {
        let governor =
            |core| self.read(&format!("sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor"));
        let known = shards.iter().filter_map(|core| Some((*core, governor(core)?))).collect_vec();
        let (cores, names): (Vec<_>, Vec<_>) =
            known.iter().filter(|it| it.1 != "performance").cloned().unzip();
        match (&known[..], names.first(), listed(&cores)) {
            ([], ..) => Finding::Unknown("this kernel does not set the clock speed".into()),
            (_, None, _) => Finding::Good("performance".into()),
            (_, Some(name), cores) => Finding::Advice(
                format!("{name} on {cores}"),
                format!("cpupower -c {cores} frequency-set -g performance"),
            ),
        }
    }

    pub(super) fn check_isolation(&self, shards: &[usize]) -> Finding {
        let isolated = self.cores_in("sys/devices/system/cpu/isolated");
        let shared = shards.iter().copied().filter(|core| !isolated.contains(core)).collect_vec();
        if shared.is_empty() {
            return Finding::Good("the scheduler puts nothing else on the shards' cores".into());
        }
        let wanted = listed(shards);
        let remedy = match self
            .cores_in("sys/devices/system/cpu/online")
            .iter()
            .all(|it| shards.contains(it))
        {
            true => {
                "leave a core out of millrace.cores for the system, and isolate the others".into()
            }
            false => format!(
                "boot with isolcpus=managed_irq,domain,{wanted} nohz_full={wanted}, and set millrace.cores={wanted}"
            ),
        };
        Finding::Advice(format!("other processes may run on {}", listed(&shared)), remedy)
    }

    /// Only those of devices that have raised any, and may still do so there.
    pub(super) fn check_interrupts(&self, shards: &[usize]) -> Finding {
        let Some(table) = self.read("proc/interrupts") else {
            return Finding::Unknown("cannot read /proc/interrupts".into());
        };
        let on_a_shard = |line: &str| {
            let (number, rest) = line.trim_start().split_once(':')?;
            let count: u64 = rest.split_whitespace().map_while(|it| it.parse::<u64>().ok()).sum();
            let affinity = ["effective_affinity_list", "smp_affinity_list"]
                .map(|file| self.cores_in(&format!("proc/irq/{number}/{file}")));
            let cores = affinity.into_iter().find(|cores| !cores.is_empty())?;
            let device = rest.split_whitespace().last()?;
            (count > 0 && cores.iter().any(|it| shards.contains(it)))
                .then(|| (count, format!("{number} ({device})")))
        };
        let found =
            table.lines().filter_map(on_a_shard).sorted().rev().map(|it| it.1).collect_vec();
        if found.is_empty() {
            return Finding::Good("no device interrupts the shards' cores".into());
        }
        Finding::Advice(
            format!(
                "{} on the shards' cores, led by {}",
                found.len(),
                found.iter().take(INTERRUPTS_NAMED_MAX).join(", ")
            ),
            format!(
                "write other cores to /proc/irq/N/smp_affinity_list, and give irqbalance IRQBALANCE_BANNED_CPULIST={}",
                listed(shards)
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERRUPTS: &str = "     CPU0 CPU1 CPU2 CPU3
  24:   0    0   70    0  PCI-MSIX 1-edge  nvme0q1
  25:   0    0    0  900  PCI-MSIX 2-edge  eth0-rx
  26:   0    0    0    0  PCI-MSIX 3-edge  unused
  27:   5    0    0    0  PCI-MSIX 4-edge  usb
 LOC:  10   10   10   10  Local timer interrupts";

    fn machine() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("proc/interrupts", INTERRUPTS),
            ("proc/irq/24/effective_affinity_list", "2\n"),
            ("proc/irq/25/smp_affinity_list", "2-3\n"),
            ("proc/irq/26/effective_affinity_list", "1\n"),
            ("proc/irq/27/effective_affinity_list", "0\n"),
            ("proc/sys/net/core/somaxconn", "128\n"),
            ("sys/devices/system/cpu/online", "0-3\n"),
            ("sys/devices/system/cpu/isolated", "1\n"),
            ("sys/devices/system/cpu/cpu1/cpufreq/scaling_governor", "performance\n"),
            ("sys/devices/system/cpu/cpu2/cpufreq/scaling_governor", "powersave\n"),
            ("sys/devices/system/cpu/cpu3/cpufreq/scaling_governor", "powersave\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn findings(root: &Path, shards: &[usize]) -> [Finding; 3] {
        let kernel = Kernel::under(root);
        [
            kernel.check_governor(shards),
            kernel.check_isolation(shards),
            kernel.check_interrupts(shards),
        ]
    }

    #[test]
    fn only_the_cores_of_the_shards_count() {
        let root = machine();
        assert!(findings(root.path(), &[1]).iter().all(|it| matches!(it, Finding::Good(_))));

        let expected = [
            ("powersave on 2-3", "cpupower -c 2-3 "),
            ("other processes may run on 2-3", "nohz_full=1-3,"),
            ("2 on the shards' cores, led by 25 (eth0-rx), 24 (nvme0q1)", "CPULIST=1-3"),
        ];
        for (finding, (what, cure)) in findings(root.path(), &[1, 2, 3]).iter().zip(expected) {
            assert!(
                matches!(finding, Finding::Advice(found, remedy) if found == what && remedy.contains(cure)),
                "{finding:?}"
            );
        }
        assert!(matches!(Kernel::under(root.path()).check_accept_queue(), Finding::Advice(..)));
    }

    #[test]
    fn what_the_kernel_does_not_say_is_not_called_good() {
        let root = tempfile::tempdir().unwrap();
        assert!(findings(root.path(), &[0]).iter().all(|it| !matches!(it, Finding::Good(_))));
    }
}
