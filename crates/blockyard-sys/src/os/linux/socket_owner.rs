//! The owner of a TCP socket, from the kernel's `sock_diag(7)` interface.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;
/// The length of `nlmsghdr` and `inet_diag_req_v2`.
const REQUEST_LEN: u32 = 72;
/// The length of `nlmsghdr` and `inet_diag_msg`.
const RESPONSE_LEN: usize = 88;
const TYPE_OFFSET: usize = 4;
const STATE_OFFSET: usize = 17;
const USER_ID_OFFSET: usize = 80;
const INODE_OFFSET: usize = 84;

/// The user id of the TCP socket in this network namespace that is bound to `source` and connected to
/// `destination`. It fails with `NotFound` if no process has such a socket open.
pub(crate) fn find_socket_owner(source: SocketAddr, destination: SocketAddr) -> io::Result<u32> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&socket, &encode_request(source, destination), SendFlags::empty())?;
    // The kernel has queued its response by the time that `send` returns.
    let mut response = [0; RESPONSE_LEN];
    let (response_len, _) = rustix::net::recv(&socket, &mut response, RecvFlags::DONTWAIT)?;
    let read_u32 =
        |offset: usize| u32::from_ne_bytes(std::array::from_fn(|i| response[offset + i]));
    // Without a match the kernel reports a listener on `source`. A closed socket has inode 0, and its
    // user id can be 0 whoever opened it.
    let is_connected_socket = response_len == RESPONSE_LEN
        && response[TYPE_OFFSET..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes())
        && response[STATE_OFFSET] != TCP_LISTEN
        && read_u32(INODE_OFFSET) != 0;
    is_connected_socket.then(|| read_u32(USER_ID_OFFSET)).ok_or(io::ErrorKind::NotFound.into())
}

fn encode_request(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let is_ipv4 = source.ip().to_canonical().is_ipv4();
    let family = if is_ipv4 { libc::AF_INET } else { libc::AF_INET6 };
    let encode_ip = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (sequence_and_port_id, all_states, any_interface, no_cookie) =
        (&[0; 8], &[0xff; 4], &[0; 4], &[0xff; 8]);
    [
        &REQUEST_LEN.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        sequence_and_port_id,
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        all_states,
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &encode_ip(source),
        &encode_ip(destination),
        any_interface,
        no_cookie,
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_the_open_socket_with_exactly_these_addresses_has_an_owner() {
        let user_id = rustix::process::geteuid().as_raw();
        for (listen_address, client_host) in [
            ("127.0.0.1:0", "127.0.0.1"),
            ("127.0.0.1:0", "::ffff:127.0.0.1"),
            ("[::ffff:127.0.0.1]:0", "127.0.0.1"),
            ("[::1]:0", "::1"),
        ] {
            let listener = TcpListener::bind(listen_address).unwrap();
            let port = listener.local_addr().unwrap().port();
            let client = TcpStream::connect((client_host, port)).unwrap();
            let (accepted, client_address) = listener.accept().unwrap();
            let server_address = accepted.local_addr().unwrap();
            assert_eq!(find_socket_owner(client_address, server_address).unwrap(), user_id);
            assert_eq!(find_socket_owner(server_address, client_address).unwrap(), user_id);

            let same_port = SocketAddr::from(([127, 0, 0, 2], client_address.port()));
            assert!(find_socket_owner(same_port, server_address).is_err());
            assert!(find_socket_owner(server_address, same_port).is_err());

            client.shutdown(Shutdown::Write).unwrap();
            assert_eq!(find_socket_owner(client_address, server_address).unwrap(), user_id);
            drop(client);
            assert!(find_socket_owner(client_address, server_address).is_err());
        }
    }
}
