//! Access, TLS, the admin port, audit and traces, through the real binary with two shards.

mod access_file;
mod admin;
mod audit;
mod config_mistakes;
mod credentials;
mod golden;
mod keys;
mod limits;
mod proxies;
mod publishers;
mod reloads;
mod rights;
#[expect(dead_code, reason = "the durability tests use the rest")]
#[path = "../durability/support.rs"]
mod support;
mod tenants;
mod tls;
mod traces;
mod watch;
