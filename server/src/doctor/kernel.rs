//! Checks the kernel's settings for the shards' cores, as `/proc` and `/sys` show them.

use std::fs;
use std::path::Path;

use itertools::Itertools;

use super::{Check, format_cores};
use crate::settings::parse_cores;

const ACCEPT_QUEUE_WANTED: u64 = 4096;
const INTERRUPTS_NAMED_MAX: usize = 4;

pub(super) struct Kernel<'a> {
    /// The directory that holds `proc` and `sys`. Tests pass a temporary one.
    root: &'a Path,
}

impl<'a> Kernel<'a> {
    pub(super) fn new(root: &'a Path) -> Self {
        Self { root }
    }

    pub(super) fn read(&self, path: &str) -> Option<String> {
        Some(fs::read_to_string(self.root.join(path)).ok()?.trim().to_owned())
    }

    fn read_cores(&self, path: &str) -> Vec<usize> {
        self.read(path).as_deref().and_then(parse_cores).unwrap_or_default()
    }

    pub(super) fn check_accept_queue(&self) -> Check {
        match self.read("proc/sys/net/core/somaxconn").and_then(|it| it.parse().ok()) {
            None => Check::Unknown("cannot read net.core.somaxconn".into()),
            Some(length @ ACCEPT_QUEUE_WANTED..) => Check::Pass(format!("{length} connections")),
            Some(length) => Check::Advice(
                format!("{length} connections, too few for a crowd that reconnects"),
                format!("sysctl net.core.somaxconn={ACCEPT_QUEUE_WANTED}"),
            ),
        }
    }

    pub(super) fn check_governor(&self, shards: &[usize]) -> Check {
        let governor =
            |core| self.read(&format!("sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor"));
        let known = shards.iter().filter_map(|core| Some((*core, governor(core)?))).collect_vec();
        let (cores, names): (Vec<_>, Vec<_>) =
            known.iter().filter(|it| it.1 != "performance").cloned().unzip();
        match (&known[..], names.first(), format_cores(&cores)) {
            ([], ..) => Check::Unknown("this kernel does not set the clock speed".into()),
            (_, None, _) => Check::Pass("performance".into()),
            (_, Some(name), cores) => Check::Advice(
                format!("{name} on {cores}"),
                format!("cpupower -c {cores} frequency-set -g performance"),
            ),
        }
    }

    pub(super) fn check_isolation(&self, shards: &[usize]) -> Check {
        let isolated = self.read_cores("sys/devices/system/cpu/isolated");
        let shared = shards.iter().copied().filter(|core| !isolated.contains(core)).collect_vec();
        if shared.is_empty() {
            return Check::Pass("the scheduler puts nothing else on the shards' cores".into());
        }
        let wanted = format_cores(shards);
        let online = self.read_cores("sys/devices/system/cpu/online");
        let remedy = if online.iter().all(|core| shards.contains(core)) {
            "leave a core out of millrace.cores for the system, and isolate the others".into()
        } else {
            format!(
                "boot with isolcpus=managed_irq,domain,{wanted} nohz_full={wanted}, and set millrace.cores={wanted}"
            )
        };
        Check::Advice(format!("other processes may run on {}", format_cores(&shared)), remedy)
    }

    /// Counts only devices that have raised an interrupt and are still routed to a shard's core.
    pub(super) fn check_interrupts(&self, shards: &[usize]) -> Check {
        let Some(table) = self.read("proc/interrupts") else {
            return Check::Unknown("cannot read /proc/interrupts".into());
        };
        let interrupt_on_shard = |line: &str| {
            let (number, rest) = line.trim_start().split_once(':')?;
            let count: u64 = rest.split_whitespace().map_while(|it| it.parse::<u64>().ok()).sum();
            let affinity = ["effective_affinity_list", "smp_affinity_list"]
                .map(|file| self.read_cores(&format!("proc/irq/{number}/{file}")));
            let cores = affinity.into_iter().find(|cores| !cores.is_empty())?;
            let device = rest.split_whitespace().last()?;
            (count > 0 && cores.iter().any(|it| shards.contains(it)))
                .then(|| (count, format!("{number} ({device})")))
        };
        let found = table
            .lines()
            .filter_map(interrupt_on_shard)
            .sorted()
            .rev()
            .map(|it| it.1)
            .collect_vec();
        if found.is_empty() {
            return Check::Pass("no device interrupts the shards' cores".into());
        }
        Check::Advice(
            format!(
                "{} on the shards' cores, led by {}",
                found.len(),
                found.iter().take(INTERRUPTS_NAMED_MAX).join(", ")
            ),
            format!(
                "write other cores to /proc/irq/N/smp_affinity_list, and give irqbalance IRQBALANCE_BANNED_CPULIST={}",
                format_cores(shards)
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

    fn fake_root() -> tempfile::TempDir {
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

    fn checks(root: &Path, shards: &[usize]) -> [Check; 3] {
        let kernel = Kernel::new(root);
        [
            kernel.check_governor(shards),
            kernel.check_isolation(shards),
            kernel.check_interrupts(shards),
        ]
    }

    #[test]
    fn only_the_cores_of_the_shards_count() {
        let root = fake_root();
        assert!(checks(root.path(), &[1]).iter().all(|it| matches!(it, Check::Pass(_))));

        let expected = [
            ("powersave on 2-3", "cpupower -c 2-3 "),
            ("other processes may run on 2-3", "nohz_full=1-3,"),
            ("2 on the shards' cores, led by 25 (eth0-rx), 24 (nvme0q1)", "CPULIST=1-3"),
        ];
        for (check, (what, fix)) in checks(root.path(), &[1, 2, 3]).iter().zip(expected) {
            assert!(
                matches!(check, Check::Advice(found, remedy) if found == what && remedy.contains(fix)),
                "{check:?}"
            );
        }
        assert!(matches!(Kernel::new(root.path()).check_accept_queue(), Check::Advice(..)));
    }

    #[test]
    fn a_value_that_the_kernel_hides_does_not_pass() {
        let root = tempfile::tempdir().unwrap();
        assert!(checks(root.path(), &[0]).iter().all(|it| !matches!(it, Check::Pass(_))));
    }
}
