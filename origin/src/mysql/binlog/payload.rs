//! Decompressing a transaction of `binlog_transaction_compression` as its bytes arrive.

use mysql_common::io::ParseBuf;
use zstd::stream::raw::{Decoder, Operation};

use crate::mysql::wire::{PacketStream, WireError};

/// The fields of a payload event's header.
const END_OF_HEADER: u64 = 0;
const PAYLOAD_SIZE: u64 = 1;
const COMPRESSION_TYPE: u64 = 2;
const UNCOMPRESSED_SIZE: u64 = 3;
/// The only other compression type is none.
const ZSTD: u64 = 0;
const YIELD_CHECK_BYTES: u64 = 64 << 10;

pub(super) struct Payload {
    /// `None` if the events are not compressed.
    decoder: Option<Decoder<'static>>,
    /// The uncompressed length of the unread events.
    remaining_bytes: u64,
}

impl Payload {
    /// Reads the start of a payload event's body from `packets`.
    pub async fn open(packets: &mut PacketStream) -> Result<Self, WireError> {
        let (mut decoder, mut payload_size, mut uncompressed_size) = (None, None, None);
        loop {
            let field = read_integer(packets).await?;
            if field == END_OF_HEADER {
                break;
            }
            let mut value = vec![0; read_integer(packets).await? as u16 as usize];
            packets.read_exact(&mut value).await?;
            let value = ParseBuf(&value).checked_eat_lenenc_int();
            match field {
                PAYLOAD_SIZE => payload_size = value,
                COMPRESSION_TYPE if value == Some(ZSTD) => decoder = Some(Decoder::new()?),
                UNCOMPRESSED_SIZE => uncompressed_size = value,
                _ => {}
            }
        }
        let size = if decoder.is_some() { uncompressed_size } else { payload_size };
        let remaining_bytes =
            size.ok_or_else(|| WireError::from_parse_error("a transaction payload with no size"))?;
        Ok(Self { decoder, remaining_bytes })
    }

    pub fn is_finished(&self) -> bool {
        self.remaining_bytes == 0
    }

    /// Fills `output` with the next uncompressed bytes. `packets` must still be within the payload event.
    pub async fn read_exact(
        &mut self,
        packets: &mut PacketStream,
        mut output: &mut [u8],
    ) -> Result<(), WireError> {
        let describe_truncation = || WireError::from_parse_error("a truncated transaction payload");
        self.remaining_bytes =
            self.remaining_bytes.checked_sub(output.len() as u64).ok_or_else(describe_truncation)?;
        let Some(decoder) = &mut self.decoder else { return packets.read_exact(output).await };
        // One read from the socket can decompress to gigabytes. A yield also ends the batch, so it is rare.
        if self.remaining_bytes % YIELD_CHECK_BYTES + output.len() as u64 >= YIELD_CHECK_BYTES {
            tokio::task::coop::consume_budget().await;
        }
        while !output.is_empty() {
            let input = packets.fill_buffer().await?;
            let status = decoder.run_on_buffers(input, output).map_err(WireError::from_parse_error)?;
            if status.bytes_read + status.bytes_written == 0 {
                return Err(describe_truncation());
            }
            packets.consume(status.bytes_read);
            output = &mut output[status.bytes_written..];
        }
        Ok(())
    }
}

/// Reads a length-encoded integer.
async fn read_integer(packets: &mut PacketStream) -> Result<u64, WireError> {
    let mut bytes = [0; 8];
    packets.read_exact(&mut bytes[..1]).await?;
    let length = match bytes[0] {
        0xfc => 2,
        0xfd => 3,
        0xfe => 8,
        _ => 0,
    };
    packets.read_exact(&mut bytes[..length]).await?;
    Ok(u64::from_le_bytes(bytes))
}
