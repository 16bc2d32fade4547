//! DataFusion sessions on a real store.

mod cache;
mod queries;
mod released;
mod spill;
mod support;
mod tables;
mod tpch;
mod values;
