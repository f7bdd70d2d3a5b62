//! One client cannot hurt another, and each topic has its own policy.

mod caches;
mod connections;
mod disk;
mod policy_file;
mod topics;
