//! The folding of one column.

use std::borrow::Cow;

use compact_str::CompactString;

use crate::key::Key;
use crate::reader::{FormatError, Reader, require};

/// Each character from `first` to `last` becomes `replacement`, which may be empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Rule {
    pub first: u32,
    pub last: u32,
    pub replacement: CompactString,
}

/// The default changes no key.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Folding {
    /// Sorted and disjoint.
    rules: Vec<Rule>,
    trims_spaces: bool,
    /// A key that contains one of these substrings may equal a key with a different canonical form.
    ambiguous_parts: Vec<CompactString>,
    /// A bit for each ASCII character that has a rule.
    changed_ascii: u128,
}

impl Folding {
    pub(super) fn new(rules: Vec<Rule>, trims_spaces: bool, ambiguous_parts: Vec<CompactString>) -> Self {
        let ascii = rules.iter().flat_map(|rule| rule.first..=rule.last.min(127));
        let changed_ascii = ascii.fold(0, |bits, code| bits | 1 << code);
        Self { rules, trims_spaces, ambiguous_parts, changed_ascii }
    }

    /// Creates the folding of a collation that distinguishes all characters.
    pub fn binary(trims_spaces: bool) -> Self {
        Self::new(Vec::new(), trims_spaces, Vec::new())
    }

    /// Creates the folding of an unknown collation: every key is ambiguous, and is looked up in the table.
    pub fn unknown() -> Self {
        Self::new(Vec::new(), false, vec!["".into()])
    }

    pub fn is_identity(&self) -> bool {
        self.rules.is_empty() && !self.trims_spaces && self.ambiguous_parts.is_empty()
    }

    /// Whether only a table lookup can determine which row `key` matches.
    pub fn is_ambiguous(&self, key: &Key) -> bool {
        self.ambiguous_parts.iter().any(|part| key.as_str().contains(part.as_str()))
    }

    /// Returns the canonical key, which the filter hashes and the row cache is keyed by.
    pub fn canonicalize<'a>(&self, key: &'a Key) -> Cow<'a, Key> {
        let text = key.as_str();
        let is_unchanged = |byte: u8| byte.is_ascii() && self.changed_ascii & 1 << byte == 0;
        let has_padding = self.trims_spaces && text.ends_with(' ');
        if !has_padding && (self.rules.is_empty() || text.bytes().all(is_unchanged)) {
            return Cow::Borrowed(key);
        }
        let mut folded = String::with_capacity(text.len());
        for character in text.chars() {
            match self.find_replacement(character) {
                Some(replacement) => folded.push_str(replacement),
                None => folded.push(character),
            }
        }
        Cow::Owned(Key::text(if self.trims_spaces { folded.trim_end_matches(' ') } else { &folded }, false))
    }

    /// Drops the rules that map a non-ASCII character to non-ASCII text. A key with such a character is
    /// non-ASCII with or without them.
    pub(super) fn reduce_for_ascii(&self) -> Self {
        let needed = self.rules.iter().filter(|rule| rule.first < 128 || rule.replacement.is_ascii());
        Self::new(needed.cloned().collect(), self.trims_spaces, self.ambiguous_parts.clone())
    }

    fn find_replacement(&self, character: char) -> Option<&str> {
        let code = u32::from(character);
        let rule = self.rules.get(self.rules.partition_point(|rule| rule.last < code))?;
        (rule.first <= code).then_some(&rule.replacement)
    }

    /// Returns the memory usage in bytes.
    pub fn get_footprint(&self) -> u64 {
        size_of_val(self.rules.as_slice()) as u64
    }

    /// `docs/formats.md` has the layout.
    pub fn encode(&self) -> Vec<u8> {
        let write_string = |bytes: &mut Vec<u8>, text: &str| {
            bytes.extend((text.len() as u16).to_le_bytes());
            bytes.extend(text.as_bytes());
        };
        let mut bytes = vec![u8::from(self.trims_spaces)];
        bytes.extend((self.rules.len() as u32).to_le_bytes());
        for rule in &self.rules {
            bytes.extend([rule.first, rule.last].into_iter().flat_map(u32::to_le_bytes));
            write_string(&mut bytes, &rule.replacement);
        }
        bytes.extend((self.ambiguous_parts.len() as u32).to_le_bytes());
        for part in &self.ambiguous_parts {
            write_string(&mut bytes, part);
        }
        bytes
    }

    pub(super) fn read(reader: &mut Reader) -> Result<Self, FormatError> {
        let [flags] = reader.read_bytes()?;
        require(flags <= 1, "unknown folding flags")?;
        let mut rules: Vec<Rule> = Vec::new();
        for _ in 0..reader.read_u32()? {
            let rule = Rule {
                first: reader.read_u32()?,
                last: reader.read_u32()?,
                replacement: reader.read_string()?.into(),
            };
            let is_ordered = rules.last().is_none_or(|previous| previous.last < rule.first);
            require(is_ordered && rule.first <= rule.last, "a folding's rules are out of order")?;
            rules.push(rule);
        }
        let ambiguous_parts =
            (0..reader.read_u32()?).map(|_| Ok(reader.read_string()?.into())).collect::<Result<_, _>>()?;
        Ok(Self::new(rules, flags == 1, ambiguous_parts))
    }
}
