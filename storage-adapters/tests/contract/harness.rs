//! A backend under test, and its server.

use std::process::Command;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use millrace_storage_adapters::{Backend, Common, Reporter};

use crate::support::{Driver, common, variable};

/// A test that disturbs a server, or counts threads, runs alone.
static TURN: RwLock<()> = RwLock::new(());

pub(crate) struct Subject {
    /// As `scripts/test-servers` calls it.
    pub(crate) server: &'static str,
    /// Whether the server, not the caller, knows where a shared tail stands.
    pub(crate) keeps_positions: bool,
    /// Takes the server's address.
    pub(crate) connect: fn(String, Common, Reporter) -> Box<dyn Backend>,
}

pub(crate) type Turn = RwLockReadGuard<'static, ()>;

impl Subject {
    pub(crate) fn connect(&self, common: &Common) -> Driver {
        let address = variable(&format!("MILLRACE_TEST_{}", self.server.to_uppercase()));
        Driver::new(|reporter| (self.connect)(address, common.clone(), reporter))
    }

    /// A backend in a namespace of its own, whose server is left in peace during the turn.
    pub(crate) fn start(&self) -> (Driver, Turn) {
        let turn = self.share();
        (self.connect(&common()), turn)
    }

    pub(crate) fn share(&self) -> Turn {
        TURN.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn seize(&self) -> (RwLockWriteGuard<'static, ()>, Server) {
        let turn = TURN.write().unwrap_or_else(PoisonError::into_inner);
        (turn, Server { name: self.server, is_disturbed: false })
    }
}

/// A server that no other test uses. It is running again when this is dropped.
pub(crate) struct Server {
    name: &'static str,
    is_disturbed: bool,
}

impl Server {
    /// Takes a command of `scripts/test-servers`.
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
