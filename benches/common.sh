# shellcheck shell=bash
# Starts and stops one broker on core 0, for the scripts that measure it from core 1.

millrace=${MILLRACE:-target/release/millrace}
load=${MILLRACE_LOAD:-target/release/millrace-load}
port=${PORT:-18105}
export millrace load

ulimit -n hard
mkdir -p target
scratch=$(mktemp -d target/bench.XXXXXX)
trap 'stop; rm -rf "$scratch"' EXIT

# Takes the command that runs the broker. Unless that says otherwise, the log is synced each second.
start() {
  rm -rf "$scratch/data"
  : >"$scratch/log"
  MILLRACE_WAL_SYNC=1s taskset -c 0 "$@" "-Dmillrace.data.dir=$scratch/data" -Dmillrace.shards=1 \
    "-Deventmesh.http.port=$port" -Deventmesh.admin.port=0 2>"$scratch/log" &
  server=$!
  until grep -qw ready "$scratch/log"; do
    kill -0 "$server"
    sleep 0.1
  done
}

stop() {
  if [[ -n ${server-} ]]; then { kill "$server" && wait "$server"; } || true; fi
  server=
}
