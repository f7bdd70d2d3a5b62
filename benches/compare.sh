#!/usr/bin/env bash
# Measures Millrace beside Bun, and prints each scenario's medians and their ratio.
#
#     cargo build --release -p millrace -p millrace-load && npm ci --prefix benches/peers
#     benches/compare.sh [-r ROUNDS] [SCENARIO...] [-- OPTIONS FOR millrace-load]
#
# The servers take turns, so that a machine whose speed drifts treats both alike. Every run has a
# fresh server on core 0 and the generator on core 1. The full reports go to target/compare.jsonl.
# PORT, BUN, MILLRACE and MILLRACE_LOAD in the environment override the defaults below.
set -euo pipefail
cd "$(dirname "$0")/.."

port=${PORT:-18105}
bun=${BUN:-benches/peers/node_modules/.bin/bun}
millrace=${MILLRACE:-target/release/millrace}
load=${MILLRACE_LOAD:-target/release/millrace-load}
reports=target/compare.jsonl

die() {
  echo "compare.sh: $*" >&2
  exit 1
}

start_server() {
  local peer=$1 scenario=$2 sync=1s command
  [[ $scenario == burst || $scenario == durable ]] && sync=always
  # Under target/, because /tmp may be in memory, where a sync is free.
  scratch=$(mktemp -d target/compare.XXXXXX)
  case $peer in
    bun) command=("$bun" benches/peers/bun.js "$port") ;;
    millrace) command=("$millrace" -Dmillrace.shards=1 "-Dmillrace.data.dir=$scratch/data"
      "-Dmillrace.wal.sync=$sync" "-Deventmesh.http.port=$port" -Deventmesh.admin.port=0) ;;
  esac
  taskset -c 0 "${command[@]}" >"$scratch/log" 2>&1 &
  server=$!
  for _ in {1..100}; do
    sleep 0.1
    grep -qw ready "$scratch/log" && return
    kill -0 "$server" 2>/dev/null || break
  done
  die "$peer did not start: $(cat "$scratch/log")"
}

stop_server() {
  if [[ -n ${server-} ]]; then
    # Its data is about to be deleted, so there is no point in waiting for a clean stop.
    { kill -KILL "$server" && wait "$server"; } 2>/dev/null || true
    rm -rf "$scratch"
    server=
  fi
}

rounds=5
if [[ ${1-} == -r ]]; then
  [[ ${2-} =~ ^[1-9][0-9]*$ ]] || die "-r takes a number of rounds"
  rounds=$2
  shift 2
fi
scenarios=()
while (($#)) && [[ $1 != -- ]]; do
  scenarios+=("$1")
  shift
done
shift || true
((${#scenarios[@]})) || scenarios=(burst tick topics latency idle)

trap stop_server EXIT
ulimit -n hard
mkdir -p target
: >"$reports"

for ((round = 1; round <= rounds; round++)); do
  for scenario in "${scenarios[@]}"; do
    if ((round % 2)); then peers=(millrace bun); else peers=(bun millrace); fi
    # Bun has no log, acks, subjects or cursors.
    [[ $scenario =~ ^(burst|tick|topics|latency|idle)$ ]] || peers=(millrace)
    for peer in "${peers[@]}"; do
      echo "round $round of $rounds: $scenario on $peer" >&2
      start_server "$peer" "$scenario"
      report=$(taskset -c 1 "$load" "$scenario" --peer "$peer" --url "http://127.0.0.1:$port" \
        --pid "$server" --json --quiet "$@") ||
        die "$scenario failed on $peer $(jq -c .faults <<<"$report")"
      echo "$report" >>"$reports"
      stop_server
    done
  done
done

jq --slurp --raw-output '
  def median: sort | [.[(length - 1) / 2, length / 2 | floor]] | (add / 2)? // null;
  def figure($peer): map(select(.peer == $peer).figure.value) | median;
  def show($scale): if . then (. * $scale | round) / $scale else "-" end;
  ["scenario", "millrace", "bun", "ratio", "unit"],
  ($ARGS.positional[] as $scenario | map(select(.scenario == $scenario))
    | figure("millrace") as $ours | figure("bun") as $theirs
    | (($ours / $theirs)? // null) as $ratio
    | [$scenario, ($ours, $theirs | show(100)), ($ratio | show(100)), .[0].figure.unit])
  | @tsv' "$reports" --args "${scenarios[@]}" |
  awk -F '\t' '{ printf "%-10s %12s %12s %6s  %s\n", $1, $2, $3, $4, $5 }'
