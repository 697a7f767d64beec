//! The replies that a client has not read yet.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use bytes::{Buf, Bytes};
use tokio::net::TcpStream;

#[derive(Default)]
pub struct Output {
    chunks: VecDeque<Bytes>,
    byte_count: usize,
}

impl Output {
    pub fn get_byte_count(&self) -> usize {
        self.byte_count
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn push(&mut self, chunk: Bytes) {
        self.byte_count += chunk.len();
        self.chunks.push_back(chunk);
    }

    /// Writes as much as `stream` accepts without waiting.
    pub fn write_available(&mut self, stream: &TcpStream) -> io::Result<()> {
        while let Some(chunk) = self.chunks.front_mut() {
            let written = match stream.try_write(chunk) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                result => result?,
            };
            chunk.advance(written);
            self.byte_count -= written;
            if chunk.is_empty() {
                self.chunks.pop_front();
            }
        }
        Ok(())
    }
}
