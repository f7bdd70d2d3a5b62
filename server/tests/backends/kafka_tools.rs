//! Kafka's other clients: `kcat`, and Apache's own tool for topics.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use crate::servers::*;

pub(crate) struct Kcat {
    pub(crate) arguments: Vec<String>,
}

impl Kcat {
    pub(crate) fn plain(deployment: &Deployment, topic: &str) -> Self {
        let topic = format!("{}.{topic}", deployment.namespace);
        Self { arguments: ["-b", &variable("KAFKA"), "-t", &topic].map(String::from).into() }
    }

    /// Uses PLAIN, since Kafka 4 refuses the SCRAM of the librdkafka in Debian 12.
    pub(crate) fn secured(mut self) -> Self {
        let files = variable("KAFKA_FILES");
        self.arguments[1] = variable("KAFKA_SASL_TLS");
        let properties = format!(
            "security.protocol=SASL_SSL sasl.mechanism=PLAIN sasl.username=alice \
             sasl.password=wonderland ssl.ca.location={files}/cert.pem \
             ssl.certificate.location={files}/cert.pem ssl.key.location={files}/key.pem"
        );
        self.arguments.extend(properties.split(' ').map(|property| format!("-X{property}")));
        self
    }

    pub(crate) fn run(&self, arguments: &[&str], input: &[u8]) -> Vec<u8> {
        let mut kcat = command("kcat");
        kcat.args(&self.arguments).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = kcat.spawn().expect("kcat is installed");
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "kcat {arguments:?} failed");
        output.stdout
    }

    /// Each line is a key, `|` and a value. An empty value is sent as null.
    pub(crate) fn produce(&self, more: &[&str], lines: &[u8]) {
        self.run(&[&["-P", "-K|", "-Z", "-Xpartitioner=murmur2"], more].concat(), lines);
    }

    pub(crate) fn consume(&self, format: &str) -> String {
        String::from_utf8_lossy(&self.run(&["-C", "-e", "-q", "-f", format], b"")).into_owned()
    }
}

/// A topic as Kafka's operator sees it.
pub(crate) struct Topic {
    name: String,
    pub(crate) kcat: Kcat,
}

impl Topic {
    /// `options` are those of `kafka-topics.sh`, with blanks between them.
    pub(crate) fn create(deployment: &Deployment, topic: &str, options: &str) -> Self {
        let name = format!("{}.{topic}", deployment.namespace);
        let topic = Self { name, kcat: Kcat::plain(deployment, topic) };
        topic.change(&format!("--create {options}"));
        topic
    }

    pub(crate) fn change(&self, options: &str) {
        self.run_tool("TopicCommand", options);
    }

    /// Sets one of the topic's configs, given as `name=value`.
    pub(crate) fn configure(&self, config: &str) {
        self.run_tool("ConfigCommand", &format!("--alter --add-config {config}"));
    }

    fn run_tool(&self, class: &str, options: &str) {
        let mut java = command("java");
        java.args(["-XX:TieredStopAtLevel=1", "-cp", &format!("{}/*", variable("KAFKA_JARS"))]);
        java.arg(format!("org.apache.kafka.tools.{class}"));
        java.args(["--bootstrap-server", &variable("KAFKA"), "--topic", &self.name]);
        let output = java.args(options.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    /// The name by which `scripts/test-servers` knows the leader of the first partition.
    pub(crate) fn leader(&self) -> String {
        let listing: Value = serde_json::from_slice(&self.kcat.run(&["-L", "-J"], b"")).unwrap();
        format!("kafka{}", listing["topics"][0]["partitions"][0]["leader"])
    }

    /// The first segment file of a topic that is stored only on broker 1.
    pub(crate) fn segment(&self) -> File {
        let folder = format!("{}/data/1/{}-0", variable("KAFKA_FILES"), self.name);
        File::options().write(true).open(format!("{folder}/{:020}.log", 0)).unwrap()
    }

    /// Writes events in one batch, each with a subject of its own.
    pub(crate) fn fill(&self, numbers: impl IntoIterator<Item = u64>) {
        let line = |number| format!("s{number}|{}\n", tick(number, &format!("s{number}")));
        self.kcat.produce(&[], String::from_iter(numbers.into_iter().map(line)).as_bytes());
    }
}
