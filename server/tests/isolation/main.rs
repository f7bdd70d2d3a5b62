//! One client cannot hurt another, and each topic has its own policy.

mod disk;

mod connections;
