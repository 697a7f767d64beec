//! GTID sets, as `gtid_executed` prints them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rangemap::RangeSet;
use uuid::Uuid;

/// The scope of a sequence of transaction numbers: a server UUID and a tag, which is usually empty.
pub type Issuer = (Uuid, String);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GtidSet(BTreeMap<Issuer, RangeSet<u64>>);

impl GtidSet {
    pub fn insert(&mut self, issuer: Issuer, numbers: Range<u64>) {
        self.0.entry(issuer).or_default().insert(numbers);
    }

    pub fn extend(&mut self, other: &Self) {
        for (issuer, numbers) in other.iter() {
            self.0.entry(issuer.clone()).or_default().extend(numbers.iter().cloned());
        }
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.iter().all(|(issuer, other_numbers)| {
            self.0.get(issuer).is_some_and(|own_numbers| {
                other_numbers.iter().all(|range| own_numbers.gaps(range).next().is_none())
            })
        })
    }

    /// The number of transactions, which grows with the set.
    pub fn count_transactions(&self) -> u64 {
        self.0
            .values()
            .flat_map(RangeSet::iter)
            .fold(0, |count, range| count.saturating_add(range.end - range.start))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Issuer, &RangeSet<u64>)> {
        self.0.iter()
    }
}

impl FromStr for GtidSet {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = Self::default();
        for group in text.split(',').map(str::trim).filter(|group| !group.is_empty()) {
            let mut parts = group.split(':');
            let server: Uuid = parts.next().unwrap_or_default().parse()?;
            let mut tag = "";
            for part in parts {
                if !part.starts_with(|first: char| first.is_ascii_digit()) {
                    tag = part;
                    continue;
                }
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                let numbers = first.parse()?
                    ..last.parse::<u64>()?.checked_add(1).context("GTID number overflows 64 bits")?;
                ensure!(!numbers.is_empty(), "GTID interval {part} ends before it starts");
                set.insert((server, tag.to_owned()), numbers);
            }
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, ((server, tag), numbers)) in self.iter().enumerate() {
            write!(
                f,
                "{}{server}{}{tag}",
                if index == 0 { "" } else { "," },
                if tag.is_empty() { "" } else { ":" }
            )?;
            for range in numbers.iter() {
                write!(f, ":{}-{}", range.start, range.end - 1)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_set(text: &str) -> GtidSet {
        let text = text
            .replace('A', &Uuid::from_u128(10).to_string())
            .replace('B', &Uuid::from_u128(11).to_string());
        text.parse().unwrap()
    }

    #[test]
    fn containment_respects_gaps_servers_and_tags() {
        let executed = parse_set("A:1-5:9:job:1-2,\nB:7");
        for subset in ["", "A:2-5", "A:job:2", "A:9,B:7"] {
            assert!(executed.contains(&parse_set(subset)), "{subset}");
        }
        for non_subset in ["A:5-9", "A:job:3", "B:1", "B:job:7"] {
            assert!(!executed.contains(&parse_set(non_subset)), "{non_subset}");
        }
        assert_eq!(executed.to_string().parse::<GtidSet>().unwrap(), executed);
    }
}
