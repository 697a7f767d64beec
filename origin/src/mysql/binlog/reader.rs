//! Reading events from a binlog connection, with one event in memory at a time.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use mysql_common::binlog::consts::{BinlogChecksumAlg, BinlogVersion, EventType};
use mysql_common::binlog::events::{BinlogEventFooter, BinlogEventHeader, FormatDescriptionEvent};
use mysql_common::io::ParseBuf;

use super::event::Event;
use super::payload::Payload;
use crate::mysql::wire::{PacketStream, WireError};

/// Fits an update, which logs both images, of a row as large as MySQL's default `max_allowed_packet`.
const MAX_EVENT_BYTES: usize = 128 << 20;
/// What is kept of a longer event. It covers a row event's table id and column bitmaps.
const TRUNCATED_EVENT_BYTES: usize = 16 << 10;

/// Polling it is cancel-safe. A compressed transaction is an event with no body, and then the events inside.
pub(super) type EventStream = BoxStream<'static, Result<Event, WireError>>;

/// The events of `packets`, on which the binlog was just requested.
pub(super) fn read_events(packets: PacketStream) -> EventStream {
    let format = Arc::new(FormatDescriptionEvent::new(BinlogVersion::Version4));
    let reader = EventReader { packets, format, checksum_bytes: 0, payload: None };
    let read_next = |mut reader: EventReader| async move {
        let event = reader.read_event().await?;
        Ok(event.map(|event| (event, reader)))
    };
    stream::try_unfold(reader, read_next).boxed()
}

struct EventReader {
    packets: PacketStream,
    format: Arc<FormatDescriptionEvent<'static>>,
    /// The length of the checksum that ends each event of the current file.
    checksum_bytes: usize,
    /// The compressed transaction that is being read.
    payload: Option<Payload>,
}

impl EventReader {
    /// `None` at the end of a non-blocking stream, or if the server shuts down.
    async fn read_event(&mut self) -> Result<Option<Event>, WireError> {
        self.payload.take_if(|payload| payload.is_finished());
        if self.payload.is_none() && !self.start_message().await? {
            return Ok(None);
        }
        let mut header = [0; BinlogEventHeader::LEN];
        self.read_exact(&mut header).await?;
        let header: BinlogEventHeader = ParseBuf(&header).parse(()).map_err(WireError::from_parse_error)?;
        let mut event = Event { header, body: Vec::new(), is_truncated: false, format: self.format.clone() };
        let length = (header.event_size() as usize).saturating_sub(BinlogEventHeader::LEN);
        match (event.get_type(), &self.payload) {
            (Some(EventType::TRANSACTION_PAYLOAD_EVENT), None) => {
                self.payload = Some(Payload::open(&mut self.packets).await?);
            }
            (Some(EventType::FORMAT_DESCRIPTION_EVENT), None) => {
                self.read_body(&mut event, length).await?;
                self.adopt_format(&mut event).map_err(WireError::from_parse_error)?;
            }
            (_, None) => self.read_body(&mut event, length.saturating_sub(self.checksum_bytes)).await?,
            (_, Some(_)) => self.read_body(&mut event, length).await?,
        }
        Ok(Some(event))
    }

    /// Advances to the next message, and returns whether it has an event.
    async fn start_message(&mut self) -> Result<bool, WireError> {
        self.packets.start_message().await?;
        match self.packets.fill_buffer().await?.first() {
            Some(0) => {
                self.packets.consume(1);
                Ok(true)
            }
            Some(0xfe) => Ok(false),
            _ => Err(WireError::from_message(&self.packets.read_to_end().await?)),
        }
    }

    /// Reads the next `length` bytes into the body of `event`, or only their start if they exceed the limit.
    async fn read_body(&mut self, event: &mut Event, length: usize) -> Result<(), WireError> {
        event.is_truncated = length > MAX_EVENT_BYTES;
        event.body = vec![0; if event.is_truncated { TRUNCATED_EVENT_BYTES } else { length }];
        self.read_exact(&mut event.body).await?;
        let mut remaining_bytes = length - event.body.len();
        let mut discarded = vec![0; remaining_bytes.min(TRUNCATED_EVENT_BYTES)];
        while remaining_bytes > 0 {
            discarded.truncate(remaining_bytes);
            self.read_exact(&mut discarded).await?;
            remaining_bytes -= discarded.len();
        }
        Ok(())
    }

    async fn read_exact(&mut self, output: &mut [u8]) -> Result<(), WireError> {
        match &mut self.payload {
            Some(payload) => payload.read_exact(&mut self.packets, output).await,
            None => self.packets.read_exact(output).await,
        }
    }

    /// Decodes later events by the format description `event`, whose body still ends with its footer.
    fn adopt_format(&mut self, event: &mut Event) -> anyhow::Result<()> {
        const CHECKSUM_BYTES: usize = BinlogEventFooter::BINLOG_CHECKSUM_LEN;
        const FOOTER_BYTES: usize = BinlogEventFooter::BINLOG_CHECKSUM_ALG_DESC_LEN + CHECKSUM_BYTES;
        let algorithm = BinlogEventFooter::read(&event.body)?.get_checksum_alg()?;
        let has_checksums = algorithm == Some(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
        self.checksum_bytes = if has_checksums { CHECKSUM_BYTES } else { 0 };
        event.body.truncate(event.body.len().saturating_sub(FOOTER_BYTES));
        self.format = Arc::new(event.parse::<FormatDescriptionEvent>()?.into_owned());
        Ok(())
    }
}
