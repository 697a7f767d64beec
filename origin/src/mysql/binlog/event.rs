//! One binlog event, whose body is parsed on demand and without a copy.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mysql_common::binlog::consts::EventType;
use mysql_common::binlog::events::{BinlogEventHeader, FormatDescriptionEvent, RowsEventData};
use mysql_common::binlog::{BinlogCtx, BinlogEvent};
use mysql_common::io::ParseBuf;

pub(super) struct Event {
    pub header: BinlogEventHeader,
    /// Without the checksum.
    pub body: Vec<u8>,
    /// Whether `body` is only the start of an event that exceeds the size limit.
    pub is_truncated: bool,
    pub format: Arc<FormatDescriptionEvent<'static>>,
}

impl Event {
    /// `None` for a type that only MariaDB or a later MySQL writes.
    pub fn get_type(&self) -> Option<EventType> {
        self.header.event_type().ok()
    }

    /// Parses the body as `T`, which must match the event's type.
    pub fn parse<'a, T: BinlogEvent<'a>>(&'a self) -> Result<T> {
        let event_type = self.header.event_type_raw();
        let context = BinlogCtx::new(BinlogEventHeader::LEN + self.body.len(), &self.format, event_type);
        let mut input = ParseBuf(&self.body);
        let parsed = input.parse(context)?;
        ensure!(input.is_empty(), "an event of type {event_type} has {} extra bytes", input.len());
        Ok(parsed)
    }

    /// Parses a row event. `None` for an event of another type.
    pub fn parse_rows(&self) -> Result<Option<RowsEventData<'_>>> {
        Ok(Some(match self.get_type() {
            Some(EventType::WRITE_ROWS_EVENT_V1) => RowsEventData::WriteRowsEventV1(self.parse()?),
            Some(EventType::UPDATE_ROWS_EVENT_V1) => RowsEventData::UpdateRowsEventV1(self.parse()?),
            Some(EventType::DELETE_ROWS_EVENT_V1) => RowsEventData::DeleteRowsEventV1(self.parse()?),
            Some(EventType::WRITE_ROWS_EVENT) => RowsEventData::WriteRowsEvent(self.parse()?),
            Some(EventType::UPDATE_ROWS_EVENT) => RowsEventData::UpdateRowsEvent(self.parse()?),
            Some(EventType::DELETE_ROWS_EVENT) => RowsEventData::DeleteRowsEvent(self.parse()?),
            Some(EventType::PARTIAL_UPDATE_ROWS_EVENT) => {
                RowsEventData::PartialUpdateRowsEvent(self.parse()?)
            }
            _ => return Ok(None),
        }))
    }
}
