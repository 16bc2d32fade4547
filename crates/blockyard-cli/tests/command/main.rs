//! The command, run as real processes.

mod accounts;
mod clients;
mod cluster;
mod daemon;
mod put;
mod released;
mod settings;
mod shuffle;
mod support;
mod users;
