//! The user at the other end of a TCP connection within this machine.

use std::net::SocketAddr;

use crate::os::find_socket_owner;

/// Who owns the other end of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerUser {
    /// This process's user, or root, who can read this process's files anyway.
    Trusted,
    /// The local user with this id.
    Other(u32),
    /// The peer is on another machine or has closed its socket, or the system does not report owners.
    Unknown,
}

impl PeerUser {
    /// Looks up the owner of the peer's socket, given the two addresses of this end's. It does not block.
    pub fn identify(local_address: SocketAddr, peer_address: SocketAddr) -> Self {
        match find_socket_owner(peer_address, local_address) {
            Ok(user_id) if user_id == 0 || user_id == rustix::process::geteuid().as_raw() => {
                Self::Trusted
            }
            Ok(user_id) => Self::Other(user_id),
            Err(_) => Self::Unknown,
        }
    }
}
