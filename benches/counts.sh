#!/usr/bin/env bash
# Counts what the kernel does for each delivery, over all the broker's threads. It needs perf and
# the right to read tracepoints.
#
#     cargo build --release -p millrace -p millrace-load
#     benches/counts.sh
#
# The difference between a long and a short run leaves out starting and connecting.
set -euo pipefail
cd "$(dirname "$0")/.."
source benches/common.sh

tracepoints=raw_syscalls:sys_enter,sock:sock_send_length,sched:sched_switch

# Takes a scenario, its wal.sync and a number of events. Prints the deliveries, then the counts.
count() {
  start "$millrace" "-Dmillrace.wal.sync=$2"
  perf stat -x, -e $tracepoints -p "$server" -o "$scratch/counts" -- \
    taskset -c 1 "$load" "$1" --url "http://127.0.0.1:$port" --events "$3" --quiet --output "$scratch/result" >/dev/null
  stop
  jq .counts.delivered "$scratch/result"
  awk -F, '/^[0-9]/ { print $1 }' "$scratch/counts"
}

printf '%-8s %12s %8s %9s\n' '' 'system calls' sends wake-ups
while read -r scenario sync events; do
  count "$scenario" "$sync" "$events" >"$scratch/short"
  count "$scenario" "$sync" $((events * 5)) >"$scratch/long"
  paste "$scratch/short" "$scratch/long" | awk -v name="$scenario" '
    { more[NR] = $2 - $1 }
    END { printf "%-8s %12.4f %8.4f %9.4f\n", name, more[2] / more[1], more[3] / more[1], more[4] / more[1] }'
done <<END
burst always 2000
tick 1s 100
topics 1s 20000
latency 1s 10000
END
