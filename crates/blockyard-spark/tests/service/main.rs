//! The Spark port over real sockets, with a client that is written by hand. Real Spark is in
//! `integrations/spark/tests`.

mod files;
mod plugin;
mod released;
mod settings;
mod support;
