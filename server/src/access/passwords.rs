//! Checks passwords. A hash is slow to check on purpose, so a thread of its own does that, and
//! remembers the right passwords.

use std::io;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use argon2::{Argon2, PasswordHash, PasswordVerifier};
use constant_time_eq::constant_time_eq;
use foldhash::HashSet;
use millrace_io::Worker;

use super::{Digest, digest_of};

const WAITING_MAX: usize = 1024;

pub(super) enum Password {
    Plain(Digest),
    Hashed(Arc<str>),
}

/// A password that still has to be checked against its hash.
pub(crate) struct PasswordCheck {
    hash: Arc<str>,
    password: String,
}

type Job = (PasswordCheck, Box<dyn FnOnce(bool) + Send>);

/// The passwords that are known to be right. They outlive a reload, so open connections stay logged
/// in as long as their hashes do not change.
pub(crate) struct Passwords {
    /// Only right passwords are added, so there is about one for each hash that the file has had.
    verified: Arc<Mutex<HashSet<Digest>>>,
    worker: Worker<Job>,
}

fn is_argon2(text: &str) -> bool {
    text.starts_with("$argon2")
}

impl Password {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let is_bcrypt =
            ["$2a$", "$2b$", "$2x$", "$2y$"].iter().any(|start| text.starts_with(start));
        if !is_bcrypt && !is_argon2(text) {
            let is_other_hash = ["$1$", "$5$", "$6$", "$y$", "$apr1$", "$pbkdf2", "$scrypt"]
                .iter()
                .any(|it| text.starts_with(it));
            ensure!(!is_other_hash, "password may be a hash of Argon2 or bcrypt, and no other");
            return Ok(Self::Plain(digest_of(text.as_bytes())));
        }
        let is_whole = if is_bcrypt {
            text.parse::<bcrypt::HashParts>().is_ok()
        } else {
            PasswordHash::new(text).is_ok_and(|it| it.hash.is_some())
        };
        ensure!(is_whole, "password begins like a hash, but is not a whole one");
        Ok(Self::Hashed(text.into()))
    }
}

impl PasswordCheck {
    fn key(&self) -> Digest {
        digest_of([&self.hash, "\0", &self.password].concat().as_bytes())
    }

    fn is_right(&self) -> bool {
        let password = self.password.as_bytes();
        match is_argon2(&self.hash) {
            true => PasswordHash::new(&self.hash)
                .is_ok_and(|it| Argon2::default().verify_password(password, &it).is_ok()),
            false => bcrypt::verify(password, &self.hash).unwrap_or(false),
        }
    }
}

impl Passwords {
    pub(crate) fn start() -> io::Result<Self> {
        let verified: Arc<Mutex<HashSet<Digest>>> = Arc::default();
        let shared = Arc::clone(&verified);
        let work = move |(check, answer): Job| {
            let known = || shared.lock().expect("nothing panics under the lock");
            // When many clients reconnect with one password, only the first costs a hash.
            let is_known = known().contains(&check.key());
            let is_right = is_known || check.is_right();
            known().extend(is_right.then(|| check.key()));
            answer(is_right);
        };
        Ok(Self { verified, worker: Worker::spawn("passwords".into(), WAITING_MAX, work)? })
    }

    pub(super) fn check(&self, own: &Password, given: &str) -> Result<bool, PasswordCheck> {
        let check = match own {
            Password::Plain(digest) => {
                return Ok(constant_time_eq(digest, &digest_of(given.as_bytes())));
            }
            Password::Hashed(hash) => {
                PasswordCheck { hash: Arc::clone(hash), password: given.to_owned() }
            }
        };
        let is_known =
            self.verified.lock().expect("nothing panics under the lock").contains(&check.key());
        if is_known { Ok(true) } else { Err(check) }
    }

    /// Has `answer` called with whether the password is right. Returns false if too many are waiting.
    pub(crate) fn verify(
        &self,
        check: PasswordCheck,
        answer: impl FnOnce(bool) + Send + 'static,
    ) -> bool {
        self.worker.offer((check, Box::new(answer))).is_ok()
    }
}
