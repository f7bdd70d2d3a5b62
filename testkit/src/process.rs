//! A child process whose standard error is kept, and which does not outlive its test.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};

use crate::wait_for;

/// A command that inherits no broker settings and no proxy from whoever runs the tests.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("MILLRACE_")
            || upper.starts_with("EVENTMESH_")
            || upper.ends_with("_PROXY")
        {
            command.env_remove(name);
        }
    }
    command
}

/// A running program. Dropping it kills the program, and prints its log if the test is failing.
pub struct Process {
    child: Child,
    log: Arc<Mutex<String>>,
    reader: Option<JoinHandle<()>>,
}

/// How a program ended.
#[derive(Debug)]
pub struct Exit {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// All of its standard error.
    pub log: String,
}

impl Process {
    /// Starts the command.
    pub fn spawn(command: &mut Command) -> Self {
        let spawned = command.stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let log = Arc::new(Mutex::new(String::new()));
        let kept = Arc::clone(&log);
        let keep = move |line: String| kept.lock().unwrap().extend([&*line, "\n"]);
        Self { child, log, reader: Some(thread::spawn(move || lines.for_each(keep))) }
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The whole lines of standard error so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Whether the process is still running.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Sends the signal, unless the process has ended, since its id may have been reused.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Waits for the process to end.
    pub fn wait(&mut self) -> Exit {
        let status = wait_for("the process ends", || self.child.try_wait().unwrap());
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
        Exit { code: status.code(), log: self.log() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = (self.child.kill(), self.child.wait());
        if thread::panicking() {
            eprintln!("--- the log of process {} ---\n{}", self.pid(), self.log());
        } else {
            // In a debug build, the process outlives a panic of one of its threads.
            let log = self.log();
            assert!(!log.contains(" panicked at "), "a thread has panicked:\n{log}");
        }
    }
}
