//! Random numbers from the operating system, for ids and seeds that must not be guessed.

use anyhow::{Result, anyhow};

pub(crate) fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot get random numbers: {error}"))?;
    Ok(bytes)
}

pub(crate) fn number() -> Result<u32> {
    bytes().map(u32::from_ne_bytes)
}
