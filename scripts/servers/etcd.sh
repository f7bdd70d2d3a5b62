# shellcheck shell=bash
# Debian's etcd, twice: one that is open, and one that wants TLS, a client certificate and a password.

etcd_port=$((${base_port:?} + 6))
etcd_guarded_port=$((base_port + 8))

etcd_install() {
    need etcd etcd-server
    need etcdctl etcd-client
    need openssl openssl
}

# With users enabled, etcd's gateway refuses a client certificate that has a common name.
etcd_make_certificates() {
    local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365)
    "${new[@]}" -subj /CN=authority -keyout ca-key.pem -out ca.pem
    "${new[@]}" -subj /O=millrace -CA ca.pem -CAkey ca-key.pem -keyout key.pem -out cert.pem \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
}

# Takes a name, a scheme and a port, and then further options. Its peer port is the next.
etcd_launch() {
    local url=$2://127.0.0.1:$3 peer_url=http://127.0.0.1:$(($3 + 1))
    launch "$1" etcd --name "$1" --data-dir "data/$1" --listen-client-urls "$url" --advertise-client-urls "$url" \
        --listen-peer-urls "$peer_url" --initial-advertise-peer-urls "$peer_url" --initial-cluster "$1=$peer_url" "${@:4}"
}

etcd_run() {
    local guarded=(etcdctl --endpoints "https://127.0.0.1:$etcd_guarded_port" --cacert ca.pem --cert cert.pem --key key.pem)
    local is_new=true
    [[ -d data ]] && is_new=false
    [[ -f cert.pem ]] || etcd_make_certificates >certificates.log 2>&1
    etcd_launch open http "$etcd_port"
    etcd_launch guarded https "$etcd_guarded_port" --cert-file cert.pem --key-file key.pem \
        --client-cert-auth --trusted-ca-file ca.pem --bcrypt-cost 4
    await etcdctl --endpoints "127.0.0.1:$etcd_port" endpoint health
    await "${guarded[@]}" endpoint health
    if $is_new; then
        {
            "${guarded[@]}" user add root:wonderland
            "${guarded[@]}" user add alice:wonderland
            "${guarded[@]}" role add millrace
            "${guarded[@]}" role grant-permission millrace --prefix readwrite /millrace/
            "${guarded[@]}" user grant-role alice millrace
            "${guarded[@]}" auth enable
        } >users.log 2>&1
    fi
}

# The user is alice, with the password wonderland.
etcd_env() {
    echo "MILLRACE_TEST_ETCD=127.0.0.1:$etcd_port"
    echo "MILLRACE_TEST_ETCD_GUARDED=127.0.0.1:$etcd_guarded_port"
    echo "MILLRACE_TEST_ETCD_FILES=$PWD"
}
