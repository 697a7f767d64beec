//! A point in a server's binlog: a GTID set if every transaction has a GTID, and otherwise a file and offset.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

use super::gtid::GtidSet;

/// The offset of a file's first event.
const FIRST_OFFSET: u64 = 4;
/// No GTID set starts with this.
const FILE_PREFIX: &str = "file:";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FilePosition {
    /// The numeric suffix of `file`. Names don't sort as text, since the suffix gains a digit after 999999.
    number: u64,
    pub offset: u64,
    pub file: String,
}

impl FilePosition {
    pub fn new(file: &str, offset: u64) -> Result<Self> {
        let number = file.rsplit('.').next().and_then(|number| number.parse().ok());
        let number = number.with_context(|| format!("`{file}` is not the name of a binlog file"))?;
        Ok(Self { number, offset, file: file.to_owned() })
    }

    pub fn to_file_start(&self) -> Self {
        Self { offset: FIRST_OFFSET, ..self.clone() }
    }

    pub fn to_next_file_start(&self) -> Self {
        let (base, number) =
            (self.file.trim_end_matches(|last: char| last.is_ascii_digit()), self.number + 1);
        Self { number, offset: FIRST_OFFSET, file: format!("{base}{number:06}") }
    }
}

/// Points of different kinds never include each other, so a change of `gtid_mode` costs a rebuild.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Point {
    Gtids(GtidSet),
    File(FilePosition),
}

impl Point {
    pub fn as_file(&self) -> Option<&FilePosition> {
        if let Self::File(position) = self { Some(position) } else { None }
    }

    /// Whether every transaction up to `other` also precedes this point.
    pub fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Gtids(ours), Self::Gtids(theirs)) => ours.contains(theirs),
            (Self::File(ours), Self::File(theirs)) => ours >= theirs,
            _ => false,
        }
    }

    /// Advances this point to include `later`, if that is of the same kind.
    pub fn extend(&mut self, later: &Self) {
        match (self, later) {
            (Self::Gtids(ours), Self::Gtids(theirs)) => ours.extend(theirs),
            (Self::File(ours), Self::File(theirs)) if *theirs > *ours => ours.clone_from(theirs),
            _ => {}
        }
    }

    /// A number that increases as the point advances.
    pub fn get_progress(&self) -> u64 {
        match self {
            Self::Gtids(set) => set.count_transactions(),
            Self::File(position) => (position.number << 32) + position.offset.min(u32::MAX.into()),
        }
    }
}

impl FromStr for Point {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.strip_prefix(FILE_PREFIX).and_then(|rest| rest.rsplit_once(':')) {
            Some((file, offset)) => Self::File(FilePosition::new(file, offset.parse()?)?),
            None => Self::Gtids(text.parse()?),
        })
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gtids(set) => set.fmt(f),
            Self::File(FilePosition { file, offset, .. }) => write!(f, "{FILE_PREFIX}{file}:{offset}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_positions_sort_by_file_number_and_are_not_comparable_to_gtids() {
        let texts = ["file:a:b.999999:4", "file:a:b.999999:900", "file:a:b.1000000:4"];
        let points = texts.map(|text| text.parse::<Point>().unwrap());
        assert_eq!(points.each_ref().map(ToString::to_string), texts);
        for [earlier, later] in points.array_windows() {
            assert!(later.includes(earlier) && !earlier.includes(later));
            assert!(later.get_progress() > earlier.get_progress());
        }
        assert_eq!(Point::File(points[1].as_file().unwrap().to_next_file_start()), points[2]);
        let no_gtids: Point = "".parse().unwrap();
        assert!(!points[0].includes(&no_gtids) && !no_gtids.includes(&points[0]));
    }
}
