//! The log on real files, through its public interface: what it keeps, and how it handles corruption.
//! Power cuts are left to the simulator, since no real file system loses sectors on request.

mod binary;
mod clock;
mod corruption;
mod fixture;
mod mutation;
mod round_trip;
mod salvage;
mod shares;
