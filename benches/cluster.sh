#!/usr/bin/env bash
# Measures the CPU for a feed's delivery on an instance of a cluster, beside a lone broker on the same Kafka.
#
#     cargo build --release -p millrace -p millrace-load
#     benches/cluster.sh [ROUNDS]
set -euo pipefail
cd "$(dirname "$0")/.."
source benches/common.sh

servers=$(scripts/test-servers start kafka && scripts/test-servers start etcd)
eval "$servers"
lone=(-Deventmesh.storage.type=kafka "-Dkafka.bootstrap.servers=$MILLRACE_TEST_KAFKA")
cluster=(-Deventmesh.meta.type=etcd "-Deventmesh.meta.addr=$MILLRACE_TEST_ETCD" "-Dmillrace.cluster.secret=$RANDOM")

# Takes a transport, and then settings. The rate is fixed, so that both get the same batches.
cost() {
  start "$millrace" "${lone[@]}" "-Dmillrace.namespace=bench$RANDOM" "${@:2}"
  taskset -c 1 "$load" topics --topics 1 --readers 100 --rate 300 --transport "$1" --duration 3s \
    --url "http://127.0.0.1:$port" --pid "$server" --quiet --json >"$scratch/result"
  stop
  jq -r '.server.cpu_seconds * 1e9 / .counts.delivered | round' "$scratch/result"
}

for _ in $(seq "${1:-5}"); do
  for transport in websocket multiplexed; do
    echo "$transport: $(cost $transport) ns for each delivery alone, $(cost $transport "${cluster[@]}") in a cluster"
  done
done
