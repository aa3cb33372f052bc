//! Packet framing. Packets are lent from one buffer, so a row or an event costs no allocation.

use std::io;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use mysql_common::proto::codec::packet_to_chunks;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::reader::Reader;
use crate::address::Socket;

const HEADER_BYTES: usize = 4;
/// A chunk of this length is followed by another of the same packet.
const FULL_CHUNK_BYTES: usize = 0xff_ffff;
const BUFFER_BYTES: usize = 512 << 10;
/// Too many connections, a shutdown, a kill, a time-out, a deadlock or a table that was just
/// rebuilt. Like a lost connection, they are no fault of the table being read.
const INTERRUPTIONS: [u16; 10] = [1040, 1053, 1203, 1205, 1213, 1317, 1412, 1927, 3169, 4031];

#[derive(Debug, thiserror::Error)]
#[error("{message} (error {code})")]
pub struct ServerError {
    pub code: u16,
    pub message: String,
}

impl ServerError {
    pub fn code_of(error: &anyhow::Error) -> Option<u16> {
        let interruption = || error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
        error.downcast_ref::<Self>().or_else(interruption).map(|error| error.code)
    }
}

pub struct Wire<S = Box<dyn Socket>> {
    socket: S,
    buffer: Vec<u8>,
    /// Where the unread bytes of the buffer start.
    start: usize,
    sequence: u8,
    /// The silence after which the connection counts as dead.
    pub patience: Duration,
}

impl<S: Socket> Wire<S> {
    pub fn new(socket: S, patience: Duration) -> Self {
        Self { socket, buffer: Vec::with_capacity(BUFFER_BYTES), start: 0, sequence: 0, patience }
    }

    /// Puts a layer such as TLS over the socket. Anything received before it is dropped.
    pub async fn wrap<F: Future<Output = Result<Box<dyn Socket>>>>(
        self,
        layer: impl FnOnce(S) -> F,
    ) -> Result<Wire> {
        let socket = layer(self.socket).await?;
        Ok(Wire { sequence: self.sequence, ..Wire::new(socket, self.patience) })
    }

    /// Starts a new exchange.
    pub async fn command(&mut self, packet: &[u8]) -> Result<()> {
        self.sequence = 0;
        self.reply(packet).await
    }

    pub async fn reply(&mut self, mut packet: &[u8]) -> Result<()> {
        let mut chunks = bytes::BytesMut::new();
        self.sequence = packet_to_chunks(self.sequence, &mut packet, &mut chunks);
        self.socket.write_all(&chunks).await?;
        Ok(self.socket.flush().await?)
    }

    /// The next packet, or the error that the server sent in its place.
    pub async fn read(&mut self) -> Result<&[u8]> {
        loop {
            if let Some(packet) = self.split_packet() {
                return refuse_error(&self.buffer[packet]);
            }
            self.receive().await?;
        }
    }

    async fn receive(&mut self) -> Result<()> {
        if self.start > 0 {
            self.buffer.drain(..std::mem::take(&mut self.start));
            self.buffer.shrink_to(BUFFER_BYTES.max(2 * self.buffer.len()));
        }
        self.buffer.reserve(BUFFER_BYTES / 4);
        let count = tokio::time::timeout(self.patience, self.socket.read_buf(&mut self.buffer))
            .await
            .map_err(|_| {
                io::Error::other(format!(
                    "the server sent nothing for {} s",
                    self.patience.as_secs()
                ))
            })??;
        if count == 0 {
            return Err(io::Error::other("the server closed the connection").into());
        }
        Ok(())
    }

    #[inline]
    fn split_packet(&mut self) -> Option<Range<usize>> {
        let (mut header, mut full_chunks) = (self.start, 0);
        let (end, sequence) = loop {
            let &[a, b, c, sequence] = self.buffer.get(header..)?.first_chunk()?;
            let length = u32::from_le_bytes([a, b, c, 0]) as usize;
            header += HEADER_BYTES + length;
            if length < FULL_CHUNK_BYTES {
                break (header, sequence);
            }
            full_chunks += 1;
        };
        if end > self.buffer.len() {
            return None;
        }
        let first = std::mem::replace(&mut self.start, end) + HEADER_BYTES;
        for chunk in 1..=full_chunks {
            let from = first + chunk * (FULL_CHUNK_BYTES + HEADER_BYTES);
            let to = first + chunk * FULL_CHUNK_BYTES;
            self.buffer.copy_within(from..end.min(from + FULL_CHUNK_BYTES), to);
        }
        self.sequence = sequence.wrapping_add(1);
        Some(first..end - full_chunks * HEADER_BYTES)
    }
}

#[inline]
fn refuse_error(packet: &[u8]) -> Result<&[u8]> {
    let [0xff, rest @ ..] = packet else { return Ok(packet) };
    let mut reader = Reader(rest);
    let code = reader.uint(2)? as u16;
    if reader.0.starts_with(b"#") {
        reader.take(6)?;
    }
    let error = ServerError { code, message: String::from_utf8_lossy(reader.0).into_owned() };
    Err(if INTERRUPTIONS.contains(&code) { io::Error::other(error).into() } else { error.into() })
}

/// Whether this packet ends a list of columns, rows or events.
#[inline]
pub fn is_end(packet: &[u8]) -> bool {
    packet.len() < 9 && packet.first() == Some(&0xfe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn joins_the_chunks_of_long_packets() {
        let (near, far) = tokio::io::duplex(1 << 20);
        let [mut near, mut far] = [near, far].map(|end| Wire::new(end, Duration::MAX));
        let pattern: Vec<u8> = (0..=250).collect::<Vec<_>>().repeat(FULL_CHUNK_BYTES / 100);
        for length in [0, 5, FULL_CHUNK_BYTES, 2 * FULL_CHUNK_BYTES + 3, 1] {
            let (sent, received) = tokio::join!(near.command(&pattern[..length]), far.read());
            sent.unwrap();
            assert!(received.unwrap() == &pattern[..length], "a packet of {length} bytes");
        }
    }
}
