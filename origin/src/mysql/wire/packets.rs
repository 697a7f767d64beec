//! Messages, each split into packets. A message is read incrementally, so its size doesn't affect memory.

use std::io;
use std::ops::Range;

use mysql_common::io::ParseBuf;
use mysql_common::proto::MySerialize;
use sqlx_core::net::Socket;

use super::error::WireError;

const HEADER_BYTES: usize = 4;
/// A packet of this length is followed by another of the same message.
const MAX_PACKET_BYTES: usize = 0xff_ffff;
const BUFFER_BYTES: usize = 64 << 10;

/// No method is cancel-safe.
pub struct PacketStream {
    pub(super) socket: Box<dyn Socket>,
    buffer: Box<[u8]>,
    /// The part of `buffer` that was received and not yet consumed.
    unread: Range<usize>,
    /// The unread length of the current packet.
    remaining_bytes: usize,
    has_next_packet: bool,
    next_sequence_id: u8,
}

impl PacketStream {
    pub(super) fn new(socket: Box<dyn Socket>, next_sequence_id: u8) -> Self {
        Self {
            socket,
            buffer: vec![0; BUFFER_BYTES].into(),
            unread: 0..0,
            remaining_bytes: 0,
            has_next_packet: false,
            next_sequence_id,
        }
    }

    /// Discards the rest of the current message, and starts the next.
    pub async fn start_message(&mut self) -> io::Result<()> {
        loop {
            match self.fill_buffer().await?.len() {
                0 => return self.read_header().await,
                length => self.consume(length),
            }
        }
    }

    /// The next bytes of the current message, or none at its end. They stay until [`Self::consume`].
    pub async fn fill_buffer(&mut self) -> io::Result<&[u8]> {
        while self.remaining_bytes == 0 && self.has_next_packet {
            self.read_header().await?;
        }
        if self.remaining_bytes > 0 && self.unread.is_empty() {
            self.read_socket().await?;
        }
        Ok(&self.buffer[self.unread.start..][..self.remaining_bytes.min(self.unread.len())])
    }

    pub fn consume(&mut self, length: usize) {
        self.unread.start += length;
        self.remaining_bytes -= length;
    }

    /// Fills `output` from the current message.
    pub async fn read_exact(&mut self, mut output: &mut [u8]) -> Result<(), WireError> {
        while !output.is_empty() {
            let available = self.fill_buffer().await?;
            let length = available.len().min(output.len());
            if length == 0 {
                return Err(WireError::Malformed(format!("a message that lacks {} bytes", output.len())));
            }
            output[..length].copy_from_slice(&available[..length]);
            output = &mut output[length..];
            self.consume(length);
        }
        Ok(())
    }

    /// Reads the rest of the current message, which must be short.
    pub async fn read_to_end(&mut self) -> io::Result<Vec<u8>> {
        let mut message = Vec::new();
        loop {
            let available = self.fill_buffer().await?;
            if available.is_empty() {
                return Ok(message);
            }
            let length = available.len();
            message.extend_from_slice(available);
            self.consume(length);
        }
    }

    /// Reads the next message whole. An error message from the server is returned as an error.
    pub async fn read_message(&mut self) -> Result<Vec<u8>, WireError> {
        self.start_message().await?;
        let message = self.read_to_end().await?;
        if message.first() == Some(&0xff) { Err(WireError::from_message(&message)) } else { Ok(message) }
    }

    /// Sends `message`, which must fit one packet, as the next of the current exchange.
    pub(super) async fn send_message(&mut self, message: &[u8]) -> io::Result<()> {
        let [low, middle, high, _] = (message.len() as u32).to_le_bytes();
        let packet = [&[low, middle, high, self.next_sequence_id], message].concat();
        self.next_sequence_id = self.next_sequence_id.wrapping_add(1);
        let mut unsent = &packet[..];
        while !unsent.is_empty() {
            let length = self.socket.write(unsent).await?;
            unsent = &unsent[length..];
        }
        self.socket.flush().await
    }

    /// Starts a new exchange with `command`.
    pub async fn send_command(&mut self, command: &impl MySerialize) -> io::Result<()> {
        self.next_sequence_id = 0;
        self.send_message(&serialize(command)).await
    }

    /// Runs `statement`, and returns the values of its last row as text. They must not be NULL.
    pub async fn query_row(&mut self, statement: &str) -> Result<Vec<String>, WireError> {
        const COM_QUERY: u8 = 3;
        self.next_sequence_id = 0;
        self.send_message(&[&[COM_QUERY], statement.as_bytes()].concat()).await?;
        let mut row = Vec::new();
        // An OK has no result. Otherwise the column definitions and the rows each end with an EOF message.
        let mut remaining_sections = if self.read_message().await?.first() == Some(&0) { 0 } else { 2 };
        while remaining_sections > 0 {
            match self.read_message().await? {
                message if message.first() == Some(&0xfe) => remaining_sections -= 1,
                message if remaining_sections == 1 => row = message,
                _column_definition => {}
            }
        }
        let mut values = ParseBuf(&row);
        let values = std::iter::from_fn(|| values.checked_eat_lenenc_str());
        Ok(values.map(|value| String::from_utf8_lossy(value).into()).collect())
    }

    async fn read_header(&mut self) -> io::Result<()> {
        while self.unread.len() < HEADER_BYTES {
            self.read_socket().await?;
        }
        let mut header = ParseBuf(&self.buffer[self.unread.clone()]);
        self.remaining_bytes = header.eat_u24_le() as usize;
        self.has_next_packet = self.remaining_bytes == MAX_PACKET_BYTES;
        self.next_sequence_id = header.eat_u8().wrapping_add(1);
        self.unread.start += HEADER_BYTES;
        Ok(())
    }

    async fn read_socket(&mut self) -> io::Result<()> {
        // The socket doesn't yield to other tasks while it has data.
        tokio::task::coop::consume_budget().await;
        self.buffer.copy_within(self.unread.clone(), 0);
        let kept_bytes = self.unread.len();
        let read_bytes = self.socket.read(&mut &mut self.buffer[kept_bytes..]).await?;
        if read_bytes == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed it"));
        }
        self.unread = 0..kept_bytes + read_bytes;
        Ok(())
    }
}

pub(super) fn serialize(message: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.serialize(&mut bytes);
    bytes
}
