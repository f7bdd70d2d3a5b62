#!/usr/bin/env bash
# Measures what an access file of 1,000 rules and TLS cost in `burst` and `topics`.
#
#     cargo build --release -p millrace -p millrace-load
#     benches/guards.sh rules|tls
#
# Rules cost less than timings vary, so callgrind counts instructions, on epoll, which it can run.
# The difference between a long and a short run leaves out starting and connecting.
set -euo pipefail
cd "$(dirname "$0")/.."
source benches/common.sh

# Every rule is about the generator's user, and the one that allows its topics comes last.
write_rules() {
  printf '[[user]]\nname = "load"\ntoken = "%s"\n' "$token"
  local rule='[[rule]]\nuser = "load"\ntopic = "%s"\nactions = ["publish", "subscribe"]\neffect = "%s"\n'
  # shellcheck disable=SC2059 # The rule is a format.
  {
    for n in {1..499}; do printf "$rule" "desk$n/>" allow "desk$n/private*" deny; done
    printf "$rule" secret deny '>' allow
  }
}

# Takes a scenario, a number of events, and `open` or `guarded`.
instructions() {
  local settings=() options=()
  [[ $1 == topics ]] && options+=(--rate 1000) # More would be batched, which hides costs.
  [[ $1 == burst ]] && options+=(--publishers 1 --pipelined) # Many publishers make batches of random sizes.
  [[ $3 == guarded ]] && settings+=("-Dmillrace.access.file=$scratch/access.toml") options+=(--token "$token")
  start valgrind --quiet --tool=callgrind "--callgrind-out-file=$scratch/counts" \
    "$millrace" -Dmillrace.io.driver=epoll "${settings[@]}"
  taskset -c 1 "$load" "$1" --url "http://127.0.0.1:$port" --events "$2" --timeout 60s --quiet "${options[@]}" >/dev/null
  stop
  counted=$(awk '/^totals:/ { print $2 }' "$scratch/counts")
}

measure_rules() {
  token=$(openssl rand -hex 16)
  write_rules >"$scratch/access.toml"
  local short=2000 long=12000 scenario access base
  for scenario in burst topics; do
    for access in open guarded; do
      instructions $scenario $short $access
      base=$counted
      instructions $scenario $long $access
      echo "$scenario $access: $(((counted - base) / (long - short))) instructions per event"
    done
  done
}

measure_tls() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=localhost \
    -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
    -keyout "$scratch/key.pem" -out "$scratch/cert.pem" 2>/dev/null
  local round scenario scheme settings options
  for round in 1 2 3; do
    for scenario in burst topics; do
      for scheme in http https; do
        settings=() options=()
        [[ $scheme == https ]] && settings=("-Dmillrace.tls.cert=$scratch/cert.pem" "-Dmillrace.tls.key=$scratch/key.pem")
        [[ $scheme == https ]] && options=(--ca "$scratch/cert.pem")
        start "$millrace" "${settings[@]}"
        taskset -c 1 "$load" $scenario --url "$scheme://127.0.0.1:$port" --pid "$server" --json --quiet "${options[@]}" |
          jq -r --arg run "$round $scenario $scheme" '"\($run): \(.figure.value) \(.figure.unit)"'
        stop
      done
    done
  done
}

case ${1-} in
  rules | tls) "measure_$1" ;;
  *) echo "usage: guards.sh rules|tls" >&2 && exit 2 ;;
esac
