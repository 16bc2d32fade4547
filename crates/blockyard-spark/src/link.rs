//! The bytes of one connection. Replies gather until the next read would wait, so many leave in one write.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustls::{ServerConnection, StreamOwned};

use crate::wire::Reply;

const READ_LEN: usize = 8 << 10;
const WRITE_LEN: usize = 48 << 10;
/// From this length, the kernel sending a file's pages beats copying them.
const MIN_SENDFILE_LEN: u64 = 32 << 10;
/// How much of a refused upload is read, so that closing does not destroy the refusal on its way.
const MAX_DRAINED_LEN: u64 = 1 << 20;

/// A socket, or a cipher around one.
pub(crate) trait Transport: Read + Write + Send {
    /// The socket, if bytes go to it as they are.
    fn plain(&self) -> Option<&TcpStream> {
        None
    }
}

/// The server shares it, to end the connection.
pub(crate) struct Socket(pub(crate) Arc<TcpStream>);

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(into)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Transport for Socket {
    fn plain(&self) -> Option<&TcpStream> {
        Some(&self.0)
    }
}

impl Transport for StreamOwned<ServerConnection, Socket> {}
impl Transport for io::Empty {}

pub(crate) struct Link {
    transport: BufReader<Box<dyn Transport>>,
    unsent: Vec<u8>,
}

impl Link {
    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        Self { transport: BufReader::with_capacity(READ_LEN, transport), unsent: Vec::new() }
    }

    /// Sends the replies so far, and puts a cipher around all that follows.
    pub(crate) fn wrap(
        &mut self,
        cipher: impl FnOnce(Box<dyn Transport>) -> Box<dyn Transport>,
    ) -> io::Result<()> {
        self.flush()?;
        if !self.transport.buffer().is_empty() {
            return Err(io::Error::other("bytes came in clear after the handshake"));
        }
        let transport = self.transport.get_mut();
        *transport = cipher(std::mem::replace(transport, Box::new(io::empty())));
        Ok(())
    }

    pub(crate) fn reply(&mut self, reply: Reply<'_>) -> io::Result<()> {
        if self.unsent.len() >= WRITE_LEN {
            self.flush()?;
        }
        reply.encode(&mut self.unsent);
        Ok(())
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() < WRITE_LEN {
            return self.unsent.write_all(bytes);
        }
        self.flush()?;
        self.transport.get_mut().write_all(bytes)
    }

    /// Spark never writes to a file again once it is served, so its pages can be sent as they are.
    pub(crate) fn send_file(
        &mut self,
        file: &File,
        Range { mut start, end }: Range<u64>,
    ) -> io::Result<()> {
        if let Some(socket) =
            self.transport.get_ref().plain().filter(|_| end - start >= MIN_SENDFILE_LEN)
        {
            let sent = blockyard_sys::file::send(socket, &self.unsent, file, start..end);
            self.unsent.clear();
            return sent;
        }
        while start < end {
            if self.unsent.len() >= WRITE_LEN {
                self.flush()?;
            }
            let (filled, len) = (self.unsent.len(), (end - start).min(WRITE_LEN as u64));
            self.unsent.resize(filled + len as usize, 0);
            file.read_exact_at(&mut self.unsent[filled..], start)
                .inspect_err(|_| self.unsent.truncate(filled))?;
            start += len;
        }
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        let transport = self.transport.get_mut();
        // After a failure, nobody knows how much has left.
        let written = transport.write_all(&self.unsent).and_then(|()| transport.flush());
        self.unsent.clear();
        written
    }

    /// Ends the connection after the replies so far.
    pub(crate) fn close(mut self, socket: &TcpStream) -> io::Result<()> {
        self.flush()?;
        socket.shutdown(Shutdown::Write)?;
        socket.set_read_timeout(Some(std::time::Duration::from_secs(1)))?;
        io::copy(&mut socket.take(MAX_DRAINED_LEN), &mut io::sink()).map(drop)
    }
}

impl Read for Link {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.transport.buffer().is_empty() {
            self.flush()?;
        }
        self.transport.read(into)
    }
}
