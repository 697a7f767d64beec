//! The position of a binlog stream within the binlog's files.

use anyhow::{Context, Result, ensure};
use mysql_common::binlog::consts::EventType;
use mysql_common::binlog::events::RotateEvent;
use serde::{Deserialize, Serialize};

use super::event::Event;
use crate::model::checkpoint::Checkpoint;
use crate::mysql::BinlogPosition;
use crate::mysql::point::FilePosition;

/// A position between two events of one binlog file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BinlogMark {
    pub(in crate::mysql) file: String,
    /// The file's creation time, which distinguishes it from another file of the same name.
    #[serde(rename = "begun_at")]
    pub(in crate::mysql) created_at: u32,
    pub(in crate::mysql) offset: u32,
}

impl BinlogMark {
    pub(super) fn to_position(&self) -> Result<FilePosition> {
        FilePosition::new(&self.file, self.offset.into())
    }

    pub(in crate::mysql) fn import(checkpoint: &Checkpoint) -> Option<Self> {
        Self::deserialize(checkpoint.mark.as_ref()?).ok()
    }

    pub(in crate::mysql) fn export(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    /// Whether the mark follows every event that was logged when `position` was read.
    pub fn has_reached_end_of(&self, position: &BinlogPosition) -> bool {
        self.is_at_or_after(position.binlog_end.as_ref())
    }

    pub(super) fn is_at_or_after(&self, other: Option<&FilePosition>) -> bool {
        other.is_none_or(|other| self.to_position().is_ok_and(|own| own >= *other))
    }
}

impl BinlogPosition {
    /// Whether `checkpoint` includes every transaction up to this position, which was read from the server.
    ///
    /// A write while `gtid_mode` is off leaves the GTID set unchanged, but each change of the mode rotates the
    /// binlog. So the checkpoint's mark must also have reached the current file.
    pub fn is_reached_by(&self, checkpoint: &Checkpoint) -> bool {
        let file_start = self.binlog_end.as_ref().map(FilePosition::to_file_start);
        Self::import(checkpoint).is_some_and(|position| position.includes(self))
            && BinlogMark::import(checkpoint).is_some_and(|mark| mark.is_at_or_after(file_start.as_ref()))
    }
}

/// Tracks the mark after the last event that a stream has delivered.
pub(super) struct MarkTracker {
    /// The stream's next file, and the offset at which it starts there.
    next: Option<(String, u32)>,
    pub mark: Option<BinlogMark>,
}

impl MarkTracker {
    /// For a stream that was opened at `start`, or else by GTIDs.
    pub fn new(start: Option<&FilePosition>) -> Self {
        Self { next: start.map(|start| (start.file.clone(), start.offset as u32)), mark: None }
    }

    /// Advances the mark past `event`.
    pub fn record_event(&mut self, event: &Event) {
        let header = event.header;
        match event.get_type() {
            // The reader can't know yet that MariaDB ends this event with a checksum, and parses that as text.
            Some(EventType::ROTATE_EVENT) if self.mark.is_none() && self.next.is_some() => return,
            Some(EventType::ROTATE_EVENT) => {
                let target = |rotate: RotateEvent| (rotate.name().into_owned(), rotate.position() as u32);
                self.next = event.parse().ok().map(target);
                return;
            }
            Some(EventType::FORMAT_DESCRIPTION_EVENT) => {
                let start = |(file, offset)| BinlogMark { file, created_at: header.timestamp(), offset };
                self.mark = self.next.take().map(start);
            }
            _ => {}
        }
        if let Some(mark) = &mut self.mark {
            // An event has the offset 0 if it comes out of a compressed transaction.
            mark.offset = mark.offset.max(header.log_pos());
        }
    }

    pub fn to_position(&self) -> Result<FilePosition> {
        self.mark.as_ref().context("an event outside any file")?.to_position()
    }

    /// Fails if the 32-bit offset of `event`, which was just recorded within a transaction, has wrapped around.
    pub fn check_no_wrap(&self, event: &Event) -> Result<()> {
        let (end, mark_offset) = (event.header.log_pos(), self.mark.as_ref().map(|mark| mark.offset));
        ensure!(end == 0 || Some(end) == mark_offset, "a binlog file has grown past 4 GiB");
        Ok(())
    }
}
