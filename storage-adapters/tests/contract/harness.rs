//! A backend under test, and its server.

use std::process::Command;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use millrace_storage_adapters::{Backend, BackendOptions, Reporter};

use crate::support::{Driver, options, variable};

/// A test that disturbs a server, or counts threads, runs alone.
static SERVER_LOCK: RwLock<()> = RwLock::new(());

pub(crate) struct Target {
    /// The server's name in `scripts/test-servers`.
    pub(crate) server: &'static str,
    /// Whether the server keeps a shared tail's position, and not the caller.
    pub(crate) keeps_positions: bool,
    /// Creates the backend, given the server's address.
    pub(crate) connect: fn(String, BackendOptions, Reporter) -> Box<dyn Backend>,
}

pub(crate) type SharedGuard = RwLockReadGuard<'static, ()>;

impl Target {
    pub(crate) fn connect(&self, options: &BackendOptions) -> Driver {
        let address = variable(&format!("MILLRACE_TEST_{}", self.server.to_uppercase()));
        Driver::new(|reporter| (self.connect)(address, options.clone(), reporter))
    }

    /// Creates a backend in a namespace of its own. No test disturbs its server while the guard is
    /// held.
    pub(crate) fn start(&self) -> (Driver, SharedGuard) {
        let guard = self.lock_shared();
        (self.connect(&options()), guard)
    }

    pub(crate) fn lock_shared(&self) -> SharedGuard {
        SERVER_LOCK.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn lock_exclusive(&self) -> (RwLockWriteGuard<'static, ()>, Server) {
        let guard = SERVER_LOCK.write().unwrap_or_else(PoisonError::into_inner);
        (guard, Server { name: self.server, is_disturbed: false })
    }
}

/// A server that no other test uses. It is running again when this is dropped.
pub(crate) struct Server {
    name: &'static str,
    is_disturbed: bool,
}

impl Server {
    /// Runs a command of `scripts/test-servers`.
    pub(crate) fn command(&mut self, command: &str) {
        assert!(self.run(command), "test-servers {command} {} failed", self.name);
        self.is_disturbed = matches!(command, "kill" | "pause");
    }

    fn run(&self, command: &str) -> bool {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/test-servers");
        Command::new(script).args([command, self.name]).status().is_ok_and(|it| it.success())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.is_disturbed {
            self.run("restart");
        }
    }
}
