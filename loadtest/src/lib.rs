//! The load generator for Millrace and its peers.
