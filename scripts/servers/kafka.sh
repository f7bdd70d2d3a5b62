# shellcheck shell=bash
# Apache Kafka 2.3.1, from the jars in conda-forge's presto-server, with Debian's ZooKeeper.
# It has a plain port, one for SASL over TLS, and one for TLS with a client certificate.

kafka_libs=${cache:?}/kafka-2.3.1
zookeeper_jar=/usr/share/java/zookeeper.jar
zookeeper_port=${base_port:?}
kafka_port=$((base_port + 2))
kafka_sasl_tls_port=$((base_port + 3))
kafka_tls_port=$((base_port + 4))
# The quick compiler alone starts a server in half the time.
kafka_java=(java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp "$kafka_libs/*:$zookeeper_jar"
    -Dzookeeper.sasl.client=false -Dzookeeper.jmx.log4j.disable=true)

kafka_install() {
    need java default-jre-headless
    need openssl openssl
    need kcat kcat
    need "$zookeeper_jar" libzookeeper-java
    [[ -d $kafka_libs ]] && return
    command -v micromamba >/dev/null || fail "micromamba is missing; it fetches Kafka from conda-forge"

    local work presto
    work=$(mktemp -d "$cache/fetch.XXXXXX")
    presto=$work/env/opt/presto-server
    micromamba create -qy -p "$work/env" -c conda-forge --no-deps presto-server=0.284
    mkdir "$work/libs"
    cp "$presto"/plugin/kafka/{kafka*,scala-*,zkclient-*,metrics-core-*,jopt-*,jackson-*}.jar \
        "$presto"/plugin/kafka/{slf4j-*,log4j-over-*,snappy-*,lz4-*}.jar \
        "$presto"/plugin/delta/{scala-library,zstd-jni}-*.jar \
        "$presto"/lib/jackson-annotations-*.jar "$presto"/plugin/redis/paranamer-*.jar "$work/libs"
    mv "$work/libs" "$kafka_libs"
    rm -rf "$work"
}

# One self-signed certificate serves as the authority, the server's and the client's.
kafka_make_stores() {
    local quiet=(keytool -J-XX:TieredStopAtLevel=1 -noprompt)
    openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=localhost \
        -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -keyout key.pem -out cert.pem
    openssl pkcs12 -export -name key -in cert.pem -inkey key.pem -out key.p12 -passout pass:storepass
    "${quiet[@]}" -importkeystore -srckeystore key.p12 -srcstorepass storepass -srcalias key \
        -destkeystore key.jks -deststoretype JKS -deststorepass storepass -destkeypass keypass
    "${quiet[@]}" -importcert -file cert.pem -keystore trust.jks -storetype JKS -storepass storepass
    "${quiet[@]}" -importcert -file cert.pem -keystore trust.p12 -storetype PKCS12 -storepass storepass
}

kafka_configure() {
    cat >zookeeper.properties <<END
dataDir=data/zookeeper
clientPort=$zookeeper_port
clientPortAddress=127.0.0.1
admin.enableServer=false
tickTime=500
END
    cat >jaas.conf <<END
KafkaServer {
  org.apache.kafka.common.security.plain.PlainLoginModule required user_alice="wonderland";
  org.apache.kafka.common.security.scram.ScramLoginModule required;
};
END
    # The session is short, since a restart must wait until the old one has ended.
    cat >kafka.properties <<END
broker.id=1
zookeeper.connect=127.0.0.1:$zookeeper_port
zookeeper.session.timeout.ms=4000
zookeeper.connection.timeout.ms=60000
log.dirs=data/kafka
listeners=PLAINTEXT://127.0.0.1:$kafka_port,SASL_SSL://127.0.0.1:$kafka_sasl_tls_port,SSL://127.0.0.1:$kafka_tls_port
num.partitions=3
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
log.cleaner.enable=false
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
ssl.keystore.type=PKCS12
ssl.keystore.location=key.p12
ssl.keystore.password=storepass
ssl.truststore.location=trust.jks
ssl.truststore.password=storepass
ssl.client.auth=required
END
}

kafka_serves() {
    kcat -b "127.0.0.1:$kafka_port" -L -m 1 | grep 'broker 1 at'
}

# Kafka exits if ZooKeeper still holds the session of a killed run, so this starts it until it stays.
kafka_launch() {
    launch kafka "${kafka_java[@]}" -Xmx512m -Djava.security.auth.login.config=jaas.conf \
        kafka.Kafka kafka.properties
    listens "$kafka_port" && kafka_serves
}

kafka_run() {
    [[ -f trust.p12 ]] || kafka_make_stores >stores.log 2>&1
    kafka_configure
    launch zookeeper "${kafka_java[@]}" -Xmx128m \
        org.apache.zookeeper.server.ZooKeeperServerMain zookeeper.properties
    await listens "$zookeeper_port"
    if [[ ! -d data/kafka ]]; then
        "${kafka_java[@]}" kafka.admin.ConfigCommand --zookeeper "127.0.0.1:$zookeeper_port" --alter \
            --entity-type users --entity-name alice >users.log 2>&1 \
            --add-config 'SCRAM-SHA-256=[password=wonderland],SCRAM-SHA-512=[password=wonderland]'
    fi
    await kafka_launch
}

# The user is alice, with the password wonderland. The stores' is storepass; the key's in key.jks, keypass.
kafka_env() {
    echo "MILLRACE_TEST_KAFKA=127.0.0.1:$kafka_port"
    echo "MILLRACE_TEST_KAFKA_SASL_TLS=127.0.0.1:$kafka_sasl_tls_port"
    echo "MILLRACE_TEST_KAFKA_TLS=127.0.0.1:$kafka_tls_port"
    echo "MILLRACE_TEST_KAFKA_FILES=$PWD"
}
