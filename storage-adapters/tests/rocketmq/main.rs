//! Tests beyond the contract suite: RocketMQ's own features, and cases that its test server cannot
//! produce.

#![cfg(feature = "rocketmq")]

mod mock;
mod mocked;
mod real;
#[path = "../support/mod.rs"]
mod support;

use millrace_storage_adapters::BackendOptions;
use millrace_storage_adapters::rocketmq::{self, Config};

use self::support::Driver;

fn config(name_server: &str) -> Config {
    Config { name_servers: vec![name_server.to_owned()], ..Config::default() }
}

fn connect(config: Config, options: &BackendOptions) -> Driver {
    Driver::new(|reporter| rocketmq::connect(config, options.clone(), reporter).unwrap())
}
