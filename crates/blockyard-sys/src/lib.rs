//! Everything in blockyard that is unsafe or particular to an operating system.

mod arena;
mod buffers;
pub mod file;
pub mod fork;
mod holes;
pub mod machine;
mod os;
pub mod path;
pub mod peer;
mod ranges;
pub mod shared;
mod shares;

pub use arena::{Arena, Extent};
pub use buffers::Buffers;
pub use shares::{SHARE_LEN, share_out};

/// The alignment of every [`Extent`]: a cache line, and what Arrow and SIMD code want.
pub const ALIGNMENT: usize = 64;
