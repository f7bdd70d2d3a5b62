//! One client cannot hurt another, and each topic has its own policy.

mod caches;
mod connections;
mod disk;
mod moves;
mod policies;
mod policy_file;
mod reloads;
mod subscriptions;
mod table_changes;
mod topics;
