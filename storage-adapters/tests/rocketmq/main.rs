//! What the contract leaves open: RocketMQ's own features, and what its test server cannot show.

#![cfg(feature = "rocketmq")]

mod mock;
mod mocked;
mod real;
#[path = "../support/mod.rs"]
mod support;

use millrace_storage_adapters::Common;
use millrace_storage_adapters::rocketmq::{self, Config};

use self::support::Driver;

fn config(name_server: &str) -> Config {
    Config { name_servers: vec![name_server.to_owned()], ..Config::default() }
}

fn connect(config: Config, common: &Common) -> Driver {
    Driver::new(|reporter| rocketmq::connect(config, common.clone(), reporter).unwrap())
}
