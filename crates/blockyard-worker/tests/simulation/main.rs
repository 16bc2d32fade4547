//! The real master and workers, on a simulated network, simulated disks and a simulated clock.

mod chaos;
mod clocks;
mod cluster;
mod directories;
mod draining;
mod equality;
mod external;
mod index;
mod isolation;
mod leases;
mod network;
mod reading;
mod registering;
mod repeating;
mod replicating;
