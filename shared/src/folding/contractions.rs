//! Contractions: sequences whose collation weights may differ from those of their individual characters.

use std::ops::RangeInclusive;

use compact_str::{CompactString, format_compact};

/// The first and second characters of the contractions in Unicode's default table, as of its version 14. A triple
/// there is one of these pairs, with either character spelled as another pair.
const UNICODE_PAIRS: [(RangeInclusive<char>, RangeInclusive<char>); 25] = [
    ('\u{4c}'..='\u{4c}', '\u{b7}'..='\u{b7}'),             // Catalan
    ('\u{6c}'..='\u{6c}', '\u{b7}'..='\u{b7}'),             // Catalan
    ('\u{4c}'..='\u{4c}', '\u{387}'..='\u{387}'),           // Catalan
    ('\u{6c}'..='\u{6c}', '\u{387}'..='\u{387}'),           // Catalan
    ('\u{418}'..='\u{438}', '\u{306}'..='\u{306}'),         // Cyrillic
    ('\u{627}'..='\u{64a}', '\u{653}'..='\u{655}'),         // Arabic
    ('\u{9c7}'..='\u{9c7}', '\u{9be}'..='\u{9d7}'),         // Bengali
    ('\u{b47}'..='\u{b47}', '\u{b3e}'..='\u{b57}'),         // Oriya
    ('\u{b92}'..='\u{bc7}', '\u{bbe}'..='\u{bd7}'),         // Tamil
    ('\u{c46}'..='\u{c46}', '\u{c56}'..='\u{c56}'),         // Telugu
    ('\u{cbf}'..='\u{cca}', '\u{cc2}'..='\u{cd6}'),         // Kannada
    ('\u{d46}'..='\u{d47}', '\u{d3e}'..='\u{d57}'),         // Malayalam
    ('\u{dd9}'..='\u{ddc}', '\u{dca}'..='\u{ddf}'),         // Sinhala
    ('\u{e40}'..='\u{e4d}', '\u{e01}'..='\u{e32}'),         // Thai
    ('\u{ec0}'..='\u{ecd}', '\u{e81}'..='\u{edf}'),         // Lao
    ('\u{f71}'..='\u{fb3}', '\u{f71}'..='\u{f81}'),         // Tibetan
    ('\u{1025}'..='\u{1025}', '\u{102e}'..='\u{102e}'),     // Myanmar
    ('\u{19b5}'..='\u{19ba}', '\u{1980}'..='\u{19ab}'),     // New Tai Lue
    ('\u{1b05}'..='\u{1b42}', '\u{1b35}'..='\u{1b35}'),     // Balinese
    ('\u{aab5}'..='\u{aabc}', '\u{aa80}'..='\u{aaaf}'),     // Tai Viet
    ('\u{11131}'..='\u{11132}', '\u{11127}'..='\u{11127}'), // Chakma
    ('\u{11347}'..='\u{11347}', '\u{1133e}'..='\u{11357}'), // Grantha
    ('\u{114b9}'..='\u{114b9}', '\u{114b0}'..='\u{114bd}'), // Tirhuta
    ('\u{115b8}'..='\u{115b9}', '\u{115af}'..='\u{115af}'), // Siddham
    ('\u{11935}'..='\u{11935}', '\u{11930}'..='\u{11930}'), // Dives Akuru
];

fn generate_pairs(
    heads: impl Iterator<Item = char>,
    tails: impl Iterator<Item = char> + Clone,
) -> impl Iterator<Item = CompactString> {
    heads.flat_map(move |head| tails.clone().map(move |tail| format_compact!("{head}{tail}")))
}

/// MariaDB's `uca1400` collations have these in every language.
pub(super) fn list_unicode_contractions() -> impl Iterator<Item = CompactString> {
    UNICODE_PAIRS.into_iter().flat_map(|(heads, tails)| generate_pairs(heads, tails))
}

/// Digraphs, letters with combining marks, and kana with length or iteration marks. Pairs precede the triples
/// that may contain them.
pub(super) fn list_language_contractions() -> impl Iterator<Item = CompactString> {
    let (letters, marks) = (('a'..='z').chain('A'..='Z'), '\u{300}'..='\u{36f}');
    let doubled = generate_pairs('a'..='z', 'a'..='z').map(|pair| format_compact!("{}{pair}", &pair[..1]));
    generate_pairs(letters.clone(), letters.chain('\u{a1}'..='\u{17f}').chain(marks.clone()))
        .chain(generate_pairs(marks.clone().chain('Ѐ'..='џ'), marks))
        .chain(generate_pairs(('ぁ'..='ヿ').chain('ｦ'..='ﾝ'), "\u{3099}\u{309a}ゝゞーヽヾｰ".chars()))
        .chain(doubled)
}
