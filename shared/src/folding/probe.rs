//! Derives a collation's folding from MySQL's `WEIGHT_STRING`.
//!
//! Two strings are equal only if their primary weights are. A string's weights are the concatenation of its
//! characters' weights, so replacing each weight by a representative character gives equal strings one form.
//! The exceptions are contractions, such as Czech `ch`, which are detected and marked ambiguous. Unicode's
//! default ones, such as `l·`, would make too many keys ambiguous, so their weights are dropped instead.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::{Range, RangeInclusive};

use compact_str::{CompactString, format_compact};

use super::column::{Folding, Rule};
use super::contractions;

/// Outside these planes, a collation distinguishes either all characters or none.
const PROBED_RANGES: [RangeInclusive<char>; 2] = ['\0'..='\u{2ffff}', '\u{e0000}'..='\u{e0fff}'];
const UNPROBED_RANGES: [RangeInclusive<u32>; 2] = [0x3_0000..=0xd_ffff, 0xe_1000..=0x10_ffff];

/// Delimits the samples in a query. No collation ignores it.
const SEPARATOR: char = '\n';
/// MySQL reserves up to 24 bytes of weights per byte of text, which must fit in `max_allowed_packet`.
const SAMPLES_PER_QUERY: usize = 4_096;
/// Followed by a weight in hex, encodes a weight that no single character has. It is never a representative.
const ESCAPE: char = '\u{ffff}';

/// Tertiary units are below this value, which is the only way to separate the levels in MariaDB.
const MIN_SECONDARY: u16 = 0x20;

/// A primary weight: one unit, or two for the many characters whose weight derives from their code point.
type Weight = u32;

/// The samples to request weights for: each single character, then the candidate contractions.
pub struct CollationProbe {
    characters: Vec<char>,
    samples: Vec<CompactString>,
    /// The indexes of Unicode's default contractions in `samples`.
    unicode_pairs: Range<usize>,
}

pub struct ProbeResult {
    pub folding: Folding,
    /// Whether keys with the same canonical form are always equal. Accents, for example, are folded away even
    /// where the collation distinguishes them.
    pub is_exact: bool,
}

/// The parsed `WEIGHT_STRING` of one query.
struct WeightString {
    /// The primary units of each sample.
    primary: Vec<Vec<u16>>,
    /// The secondary and tertiary units of the whole query, if the collation has them.
    lower_levels: Vec<Vec<u16>>,
}

impl CollationProbe {
    pub fn new(can_store: impl Fn(char) -> bool) -> Self {
        let characters: Vec<_> = PROBED_RANGES
            .into_iter()
            .flatten()
            .filter(|character| *character != SEPARATOR && can_store(*character))
            .collect();
        let is_storable = |sequence: &CompactString| sequence.chars().all(&can_store);
        let mut samples: Vec<_> = characters.iter().map(|character| format_compact!("{character}")).collect();
        samples.extend(contractions::list_unicode_contractions().filter(is_storable));
        let unicode_pairs = characters.len()..samples.len();
        samples.extend(contractions::list_language_contractions().filter(is_storable));
        Self { characters, samples, unicode_pairs }
    }

    /// Returns the strings to pass to `WEIGHT_STRING`.
    pub fn build_queries(&self) -> Vec<String> {
        let build_query = |samples: &[CompactString]| {
            let characters = samples.iter().flat_map(|sample| sample.chars().chain([SEPARATOR]));
            [SEPARATOR].into_iter().chain(characters).collect()
        };
        self.samples.chunks(SAMPLES_PER_QUERY).map(build_query).collect()
    }

    /// Derives the folding from each query's `weight_strings`, in units of `unit_bytes`. `None` if malformed.
    pub fn derive_folding(
        &self,
        weight_strings: &[Vec<u8>],
        unit_bytes: usize,
        trims_spaces: bool,
    ) -> Option<ProbeResult> {
        let weight_strings = self.samples.chunks(SAMPLES_PER_QUERY).zip(weight_strings);
        let weight_strings: Vec<_> = weight_strings
            .map(|(samples, bytes)| WeightString::parse(bytes, unit_bytes, samples.len()))
            .collect::<Option<_>>()?;
        let units: Vec<_> = weight_strings.iter().flat_map(|weight_string| &weight_string.primary).collect();
        let leads = find_lead_units(units.get(..self.characters.len())?);
        let weights: Vec<_> = units.iter().map(|units| group_units(units, &leads)).collect();

        let dropped = self.find_weights_to_drop(&weights);
        let is_kept = |weight: &Weight| !dropped.contains(weight);
        let kept: Vec<Vec<_>> =
            weights.iter().map(|weights| weights.iter().copied().filter(is_kept).collect()).collect();
        let ambiguous_parts = self.find_ambiguous_parts(&kept);
        let has_one_level = weight_strings.iter().all(|weight_string| weight_string.lower_levels.is_empty());
        let is_exact = ambiguous_parts.is_empty() && dropped.is_empty() && has_one_level;
        let uppercase_flags =
            self.find_uppercase_weights(&weight_strings, &weights).filter(|_| ambiguous_parts.is_empty());
        let rules = self.build_rules(&weights, &dropped, uppercase_flags.as_deref());
        Some(ProbeResult { folding: Folding::new(rules, trims_spaces, ambiguous_parts), is_exact })
    }

    fn find_index(&self, character: char) -> usize {
        self.characters.partition_point(|probed| *probed < character)
    }

    fn build_rules(
        &self,
        weights: &[Vec<Weight>],
        dropped: &HashSet<Weight>,
        uppercase_flags: Option<&[Vec<bool>]>,
    ) -> Vec<Rule> {
        let representatives = self.choose_representatives(weights);
        let build_replacement = |index: usize| {
            let mut replacement = CompactString::default();
            for (weight_index, weight) in
                weights[index].iter().enumerate().filter(|(_, weight)| !dropped.contains(weight))
            {
                let is_uppercase =
                    uppercase_flags.is_some_and(|uppercase_flags| uppercase_flags[index][weight_index]);
                match representatives.get(weight) {
                    Some(letter) if is_uppercase => replacement.push(letter.to_ascii_uppercase()),
                    Some(character) => replacement.push(*character),
                    None => replacement.push_str(&format!("{ESCAPE}{weight:08x}")),
                }
            }
            replacement
        };
        let changed = self.characters.iter().enumerate().filter_map(|(index, character)| {
            let (code, replacement) = (u32::from(*character), build_replacement(index));
            (replacement != self.samples[index]).then_some(Rule { first: code, last: code, replacement })
        });
        let mut rules: Vec<_> = changed.collect();

        let last = self.characters.len() - 1;
        if self.characters[last] == *PROBED_RANGES[1].end() && weights[last] == weights[last - 1] {
            let rule = |codes: RangeInclusive<u32>| Rule {
                first: *codes.start(),
                last: *codes.end(),
                replacement: build_replacement(last),
            };
            rules.extend(UNPROBED_RANGES.map(rule));
            rules.sort_by_key(|rule| rule.first);
        }
        merge_adjacent_rules(rules)
    }

    /// Chooses a representative character for each weight. Lower-case ASCII is preferred, then the characters
    /// most common in keys, so that most keys are their own canonical form.
    fn choose_representatives(&self, weights: &[Vec<Weight>]) -> HashMap<Weight, char> {
        let preference = |character: char| {
            let (is_ascii, is_basic) = (character.is_ascii(), character.len_utf16() == 1);
            (is_ascii, is_basic, character.is_alphabetic(), !character.is_uppercase(), Reverse(character))
        };
        let mut representatives = HashMap::with_capacity(self.characters.len());
        for (&character, weights) in self.characters.iter().zip(weights) {
            if let [weight] = weights[..]
                && character != ESCAPE
            {
                let best = representatives.entry(weight).or_insert(character);
                *best = std::cmp::max_by_key(*best, character, |candidate| preference(*candidate));
            }
        }
        representatives
    }

    /// Returns the weights without which each of Unicode's contractions equals its characters' weights.
    /// Dropping a weight is safe: it only maps more keys to the same form.
    fn find_weights_to_drop(&self, weights: &[Vec<Weight>]) -> HashSet<Weight> {
        let mut dropped = HashSet::new();
        for index in self.unicode_pairs.clone() {
            let parts: Vec<_> = self.samples[index]
                .chars()
                .map(|character| &weights[self.find_index(character)][..])
                .collect();
            let (joined, actual) = (parts.concat(), &weights[index]);
            let is_equal_without = |choice: &&[Weight]| {
                let is_kept = |weight: &&Weight| !choice.contains(weight);
                joined.iter().filter(is_kept).eq(actual.iter().filter(is_kept))
            };
            let all = [&joined[..], actual].concat();
            dropped.extend([&[][..]].into_iter().chain(parts).find(is_equal_without).unwrap_or(&all));
        }
        dropped
    }

    /// Returns the contractions, and the characters that any equivalent spelling of one must contain.
    fn find_ambiguous_parts(&self, weights: &[Vec<Weight>]) -> Vec<CompactString> {
        let (mut parts, mut last_weights) = (BTreeSet::<CompactString>::new(), HashSet::new());
        for (sequence, actual) in self.samples.iter().zip(weights).skip(self.characters.len()) {
            let joined = sequence.chars().flat_map(|character| &weights[self.find_index(character)]);
            let contains_known_contraction =
                || parts.iter().any(|part| part.is_ascii() && sequence.contains(part.as_str()));
            if joined.eq(actual) || contains_known_contraction() {
                continue;
            }
            let Some(last_weight) = actual.last() else { return vec!["".into()] };
            last_weights.insert(*last_weight);
            // One mark follows many letters, so it is listed once, by itself.
            let mark = sequence.chars().last().filter(|last| !last.is_ascii());
            parts.insert(mark.map_or_else(|| sequence.clone(), |mark| format_compact!("{mark}")));
        }
        for (sample, weights) in self.samples.iter().zip(weights).take(self.characters.len()) {
            if weights.iter().any(|weight| last_weights.contains(weight)) {
                parts.insert(sample.clone());
            }
        }
        parts.into_iter().collect()
    }

    /// For a case-sensitive collation, returns which of each sample's weights belong to an upper-case letter.
    /// `None` if the collation ignores case, or if its tertiary units can't be aligned.
    fn find_uppercase_weights(
        &self,
        weight_strings: &[WeightString],
        weights: &[Vec<Weight>],
    ) -> Option<Vec<Vec<bool>>> {
        let mut tertiaries = Vec::with_capacity(weights.len());
        for (weight_string, weights) in weight_strings.iter().zip(weights.chunks(SAMPLES_PER_QUERY)) {
            tertiaries.extend(weight_string.align_tertiaries(weights)?);
        }
        let (lowercase, uppercase) = (&tertiaries[self.find_index('a')], &tertiaries[self.find_index('A')]);
        let mark = |units: &Vec<u16>| units.iter().map(|unit| uppercase.contains(unit)).collect();
        (lowercase != uppercase).then(|| tertiaries.iter().map(mark).collect())
    }
}

impl WeightString {
    fn parse(bytes: &[u8], unit_bytes: usize, samples: usize) -> Option<Self> {
        let unit = |bytes: &[u8]| bytes.iter().fold(0, |unit, byte| unit << 8 | u16::from(*byte));
        let units: Vec<_> = bytes.chunks(unit_bytes).map(unit).collect();
        let (separator, units) = units.split_first()?;
        let mut chunks = units.splitn(samples + 1, |unit| unit == separator);
        let primary = chunks.by_ref().take(samples).map(<[u16]>::to_vec).collect();
        let rest = chunks.next()?;
        let levels = match rest {
            [] => Vec::new(),
            // MySQL puts a zero before each further level.
            [0, levels @ ..] => levels.split(|unit| *unit == 0).collect(),
            // A sample has the separator's weight, so the other samples are misaligned.
            _ if rest.contains(separator) => return None,
            _ => {
                let secondaries = rest.iter().take_while(|unit| **unit >= MIN_SECONDARY).count();
                vec![&rest[..secondaries], &rest[secondaries..]]
            }
        };
        Some(Self { primary, lower_levels: levels.into_iter().map(<[u16]>::to_vec).collect() })
    }

    /// Returns the tertiary unit of each primary weight, or `None` if they can't be aligned. Accents have no
    /// primary weight, and are recognized by a secondary unit other than the separator's.
    fn align_tertiaries(&self, weights: &[Vec<Weight>]) -> Option<Vec<Vec<u16>>> {
        let [secondary, tertiary, ..] = &self.lower_levels[..] else { return None };
        let unaccented = secondary.iter().zip(tertiary).filter(|(unit, _)| Some(*unit) == secondary.first());
        let units: Vec<_> = unaccented.map(|(_, unit)| *unit).collect();
        let expected = 1 + weights.iter().map(|weights| weights.len() + 1).sum::<usize>();
        if secondary.len() != tertiary.len() || units.len() != expected {
            return None;
        }
        let (mut aligned, mut start) = (Vec::with_capacity(weights.len()), 1);
        for weights in weights {
            aligned.push(units[start..start + weights.len()].to_vec());
            start += weights.len() + 1;
        }
        Some(aligned)
    }
}

/// Returns the units that start two-unit weights. Far more distinct units follow them than follow any letter.
fn find_lead_units(characters: &[&Vec<u16>]) -> HashSet<u16> {
    const MAX_UNITS_AFTER_LETTER: usize = 256;
    let mut starts: Vec<_> = characters.iter().filter_map(|units| units.first_chunk::<2>()).collect();
    starts.sort_unstable();
    starts.dedup();
    let by_first = starts.chunk_by(|a, b| a[0] == b[0]);
    by_first.filter(|starts| starts.len() > MAX_UNITS_AFTER_LETTER).map(|starts| starts[0][0]).collect()
}

fn group_units(mut units: &[u16], leads: &HashSet<u16>) -> Vec<Weight> {
    let mut weights = Vec::with_capacity(1);
    while let Some(first) = units.first() {
        let length = if units.len() > 1 && leads.contains(first) { 2 } else { 1 };
        weights.push(units[..length].iter().fold(0, |weight, unit| weight << 16 | Weight::from(*unit)));
        units = &units[length..];
    }
    weights
}

fn merge_adjacent_rules(rules: Vec<Rule>) -> Vec<Rule> {
    let runs = rules.chunk_by(|a, b| a.last + 1 == b.first && a.replacement == b.replacement);
    runs.map(|run| Rule { last: run[run.len() - 1].last, ..run[0].clone() }).collect()
}
