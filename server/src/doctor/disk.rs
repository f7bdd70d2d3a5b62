//! Measures how long the data directory's disk takes to sync.

use std::io::{self, Write};
use std::path::{self, Path};
use std::time::{Duration, Instant};

use super::Check;

const SYNCS: usize = 200;
const TIME_MAX: Duration = Duration::from_secs(2);
/// The size of a typical commit: 64 small events.
static COMMIT: [u8; 24 << 10] = [1; _];
/// No real device syncs this fast, so a shorter time means memory or a volatile cache.
const IMPLAUSIBLY_FAST: Duration = Duration::from_micros(10);
const SLOW: Duration = Duration::from_millis(2);

pub(super) fn check(data_dir: &Path) -> Check {
    let (median, slowest) = match time_syncs(data_dir) {
        Ok(times) => (times[times.len() / 2], times[times.len() - 1]),
        Err(error) => {
            let found = format!("cannot write to {}: {error}", data_dir.display());
            return Check::Fatal(
                found,
                "choose another millrace.data.dir, or change its owner".into(),
            );
        }
    };
    let found = format!("a sync takes {median:.0?}, and at worst {slowest:.0?}");
    if median < IMPLAUSIBLY_FAST {
        Check::Advice(
            format!("{found}: that is memory, or a cache"),
            "put millrace.data.dir on a disk".into(),
        )
    } else if median > SLOW {
        let remedy = "each 202 waits for one: use NVMe with power-loss protection, or give millrace.wal.sync a duration";
        Check::Advice(found, remedy.into())
    } else {
        Check::Pass(found)
    }
}

/// Returns the times, sorted. The test file is unnamed, so a broker may be using the directory.
fn time_syncs(data_dir: &Path) -> io::Result<Vec<Duration>> {
    let data_dir = path::absolute(data_dir)?;
    let mut file =
        tempfile::tempfile_in(data_dir.ancestors().find(|it| it.exists()).unwrap_or(&data_dir))?;
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || (times.len() < SYNCS && started.elapsed() < TIME_MAX) {
        file.write_all(&COMMIT)?;
        let before = Instant::now();
        file.sync_data()?;
        times.push(before.elapsed());
    }
    times.sort_unstable();
    Ok(times)
}
