# shellcheck shell=bash
# rocketmq-rust 1.0.0, an independent implementation of RocketMQ 5, built from crates.io.
# It runs as two deployments: an open one of two brokers, and one whose broker checks signatures.

rocketmq_version=1.0.0
rocketmq_home=${cache:?}/rocketmq
# A deployment has 15 ports: the first for its name server, then four for each broker.
rocketmq_port=$((${base_port:?} + 10))
rocketmq_acl_port=$((base_port + 25))

# As published, the broker never redelivers a popped message, so a lost ack would go unnoticed.
rocketmq_mend() {
    local processors=$1/src/processor
    # A point in time was taken for a delay.
    grep -rl set_delay_time_ms "$processors" | xargs sed -i 's/set_delay_time_ms/set_deliver_time_ms/'
    # The checkpoint of a new invisible time was tagged as an ack.
    sed -i '558s/ACK_TAG/CK_TAG/' "$processors/change_invisible_time_processor.rs"
    # The scan for redeliveries read a property that is gone by then.
    sed -i '656s/get_deliver_time_ms()/store_timestamp as u64/' \
        "$processors/processor_service/pop_revive_service.rs"
}

rocketmq_install() {
    [[ -d $rocketmq_home/bin ]] && return
    command -v cargo >/dev/null || fail "cargo is missing; it builds the RocketMQ server"
    echo "Building rocketmq-rust into $rocketmq_home. That takes about ten minutes, once."

    # An interrupted build goes on where it was.
    local work=$rocketmq_home/build
    mkdir -p "$work"
    (
        cd "$work" || exit
        export CARGO_TARGET_DIR=$work/target CARGO_PROFILE_DEV_DEBUG=0 CARGO_INCREMENTAL=0
        cargo info --quiet "rocketmq-broker@$rocketmq_version" >/dev/null # Unpacks the source.
        local sources=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"rocketmq-broker-$rocketmq_version")
        rm -rf broker
        cp -r "${sources[0]}" broker
        rocketmq_mend broker
        cargo install --locked --debug --root . --path broker
        cargo install --locked --debug --root . "rocketmq-namesrv@$rocketmq_version"
    )
    mv "$work/bin" "$rocketmq_home/bin"
    rm -rf "$work"
}

# Takes a name, a program and its arguments. All that it writes goes to data/NAME.
rocketmq_launch() {
    local name=$1 program=$rocketmq_home/bin/rocketmq-$2-rust home=$PWD/data/$1
    shift 2
    mkdir -p "$home"
    launch "$name" env -C "$home" HOME="$home" ROCKETMQ_HOME="$home" \
        ROCKETMQ_SECURITY_PROFILE=development-insecure-loopback "$program" -c "$PWD/$name.toml" "$@"
}

# Takes a name and a port.
rocketmq_name_server() {
    printf '%s\n' 'kvConfigPath = "./kv.json"' 'configStorePath = "./namesrv.properties"' >"$1.toml"
    rocketmq_launch "$1" namesrv --bindAddress 127.0.0.1 --listenPort "$2"
}

# Takes a name, its name server's port, its own, and further settings. It also listens two ports lower.
rocketmq_broker() {
    running "$1.pid" >/dev/null && return
    cat >"$1.toml" <<END
[broker]
namesrvAddr = "127.0.0.1:$2"
brokerIp1 = "127.0.0.1"
brokerIp2 = "127.0.0.1"
listenPort = $3
storePathRootDir = "./store"
# Or a new topic's route takes seconds to show.
enableSingleTopicRegister = false
# Or it turns requests away whenever the machine is busy.
brokerFastFailureEnable = false
# Or acked messages come back, and others never do.
reviveQueueNum = 1
reviveScanTime = 9000000000000
${4:-}
[broker.brokerServerConfig]
bindAddress = "127.0.0.1"
[broker.brokerIdentity]
brokerName = "$1"
brokerClusterName = "DefaultCluster"
brokerId = 0
[store]
storePathRootDir = "./store"
haListenAddress = "127.0.0.1"
haListenPort = $(($3 + 1))
mappedFileSizeCommitLog = 67108864
END
    : >"$1.log"
    rocketmq_launch "$1" broker
}

rocketmq_run() {
    rocketmq_name_server names "$rocketmq_port"
    rocketmq_name_server names-acl "$rocketmq_acl_port"
    await listens "$rocketmq_port"
    await listens "$rocketmq_acl_port"

    printf '%s\n' accounts: '  - accessKey: alice-key' '    secretKey: wonderland' '    admin: true' >acl.yml
    rocketmq_broker broker-a "$rocketmq_port" $((rocketmq_port + 3))
    rocketmq_broker broker-b "$rocketmq_port" $((rocketmq_port + 7))
    rocketmq_broker broker-acl "$rocketmq_acl_port" $((rocketmq_acl_port + 3)) "
authenticationEnabled = true
authorizationEnabled = true
authConfigPath = \"./store/auth\"
aclFile = \"$PWD/acl.yml\""
    local broker
    for broker in broker-{a,b,acl}; do await grep 'started successfully' "$broker.log"; done
}

# The access key is alice-key, and its secret wonderland.
rocketmq_env() {
    echo "MILLRACE_TEST_ROCKETMQ=127.0.0.1:$rocketmq_port"
    echo "MILLRACE_TEST_ROCKETMQ_ACL=127.0.0.1:$rocketmq_acl_port"
}
