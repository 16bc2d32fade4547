//! Linux 5.6 and later.

mod boot;
mod file;
mod memory;
mod path_watch;
mod process;
mod socket;
mod socket_owner;

pub use boot::*;
pub use file::*;
pub(crate) use memory::*;
pub use path_watch::*;
pub use process::*;
pub use socket::*;
pub(crate) use socket_owner::*;
