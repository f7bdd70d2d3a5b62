#!/usr/bin/env bash
# Measures forwarding to Kafka beside `kcat -P`, and what a paused Kafka does to a feed's latency.
#
#     cargo build --release -p millrace -p millrace-load
#     benches/forwarding.sh [ROUNDS]
#
# Both producers are idempotent, wait for acks=all, and write the same keys, headers and values.
# Millrace forwards a backlog that it finds in its log at a start; kcat reads a file.
set -euo pipefail
cd "$(dirname "$0")/.."

rounds=${1:-6}
events=1000000
millrace=${MILLRACE:-target/release/millrace}
load=${MILLRACE_LOAD:-target/release/millrace-load}
url=http://127.0.0.1:18105
admin=http://127.0.0.1:18106

eval "$(scripts/test-servers start kafka)"
mkdir -p target
scratch=$(mktemp -d target/forwarding.XXXXXX)
trap 'stop; scripts/test-servers resume kafka; rm -rf "$scratch"' EXIT

start() {
  : >"$scratch/log"
  "$millrace" "-Dmillrace.data.dir=$scratch/data" -Deventmesh.http.port=18105 -Deventmesh.admin.port=18106 \
    -Dmillrace.wal.sync=1s -Dmillrace.cores=0 "$@" 2>"$scratch/log" &
  server=$!
  until grep -qw ready "$scratch/log"; do kill -0 "$server" && sleep 0.005; done
}

stop() {
  if [[ -n ${server-} ]]; then { kill -KILL "$server" && wait "$server"; } 2>/dev/null || true; fi
  server=
}

forwarding=(-Dmillrace.forward.to=kafka '-Dmillrace.forward.topics=>' "-Dkafka.bootstrap.servers=$MILLRACE_TEST_KAFKA")

# Prints the events a second that a command moved. Earlier writes reach the disk before its time starts.
rate() {
  sync
  local began=${EPOCHREALTIME/./}
  "$@"
  echo $((events * 1000000 / (${EPOCHREALTIME/./} - began)))
}

produce_with_kcat() {
  kcat -b "$MILLRACE_TEST_KAFKA" -P -t "$topic-kcat" -K'|' -Xenable.idempotence=true -Xacks=all \
    -Hcontent-type=application/cloudevents+json -l "$scratch/records"
}

forward() {
  start "${forwarding[@]}"
  until curl -s "$admin/metrics" | grep -x "millrace_backend_produced_total $events" >/dev/null; do sleep 0.05; done
  stop
}

median_latency() {
  rm -rf "$scratch/data"
  start "$@"
  taskset -c 1 "$load" latency --url "$url" --rate 5000 --json --quiet | jq .figure.value
  stop
}

awk -v events=$events 'BEGIN {
  for (n = 0; n < events; n++) printf "s%03d|{\"specversion\":\"1.0\",\"id\":\"%07d\",\"source\":\"/bench\",\"type\":\"tick\",\"subject\":\"s%03d\",\"data\":\"%0157d\"}\n", n % 1000, n, n % 1000, n
}' >"$scratch/records"
cut -d'|' -f2 "$scratch/records" | split -l 20000 - "$scratch/batch."

printf 'round\tkcat/s\tmillrace/s\tµs alone\tµs with Kafka paused\n'
for ((round = 1; round <= rounds; round++)); do
  topic=bench$$-$round
  rm -rf "$scratch/data"
  start
  for batch in "$scratch"/batch.*; do
    echo "[$(paste -sd, "$batch")]" | curl -sf "$url/events/publish-batch?topic=$topic" --data-binary @- >/dev/null
  done
  kill "$server" && wait "$server"
  # Neither is to be timed while Kafka makes its topic.
  for name in "$topic" "$topic-kcat"; do echo | kcat -b "$MILLRACE_TEST_KAFKA" -P -t "$name" /dev/stdin; done

  # Whoever goes second meets brokers that are still busy with the first, so they take turns.
  if ((round % 2)); then
    theirs=$(rate produce_with_kcat) ours=$(rate forward)
  else
    ours=$(rate forward) theirs=$(rate produce_with_kcat)
  fi
  scripts/test-servers pause kafka
  printf '%s\t' "$round" "$theirs" "$ours" "$(median_latency)" "$(median_latency "${forwarding[@]}")"
  echo
  scripts/test-servers resume kafka
done
