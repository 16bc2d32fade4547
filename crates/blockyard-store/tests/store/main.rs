//! Tests of one node that need to reach under it: to its files, or to a file system that fails.
//! What a caller sees of a healthy node is tested through the `blockyard` crate.

mod damage;
mod directories;
mod equality;
mod faults;
mod headers;
mod member;
mod model;
mod removal;
mod support;
mod tiers;
