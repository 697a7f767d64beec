//! Detects URLs that applications parse differently.

use percent_encoding::percent_decode_str;

use crate::target::MAX_TARGET_BYTES;

/// PHP and Express drop the parameters after the thousandth, and then serve the page without them.
pub(super) const MAX_PARAMETERS: usize = 100;

/// Parameters that make an application serve something else, whatever the key. Many frameworks take
/// `_method` for a write. The others are WordPress's.
pub(super) const OVERRIDING_PARAMETERS: [&str; 22] = [
    "_method",
    "attachment",
    "attachment_id",
    "cat",
    "category_name",
    "favicon",
    "feed",
    "name",
    "page_id",
    "pagename",
    "post_format",
    "post_type",
    "rest_route",
    "robots",
    "s",
    "sitemap",
    "sitemap-stylesheet",
    "subpost",
    "subpost_id",
    "tag",
    "taxonomy",
    "term",
];

/// A parameter's name and value, not percent-decoded.
pub(super) type Parameter<'a> = (&'a str, &'a str);

pub(super) fn parse_parameters(query: &str) -> impl Iterator<Item = Parameter<'_>> {
    query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, "")))
}

/// Whether every application splits this target into the same segments and parameters.
///
/// Spring truncates a segment at `;`, older Rails splits a query there, and URL parsers treat `\` as a slash.
pub(super) fn is_unambiguous(target: &str) -> bool {
    let path = target.split_once('?').map_or(target, |(path, _)| path);
    target.len() <= MAX_TARGET_BYTES
        && target.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b';' | b'\\' | b'#'))
        && !path.as_bytes().windows(2).any(|pair| matches!(pair, b"//" | b"/."))
        && has_unambiguous_escapes(path)
}

/// Django and nginx decode a path before routing, Express after, and a rewrite rule may decode it twice. They
/// agree only on characters that have no meaning to a router.
fn has_unambiguous_escapes(path: &str) -> bool {
    let is_safe = |escaped: &str| {
        let digits = escaped.get(..2).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        matches!(digits.map(|digits| u8::from_str_radix(digits, 16)), Some(Ok(b' ' | b'@' | 0x80..)))
    };
    !path.contains('%')
        || (path.split('%').skip(1).all(is_safe) && percent_decode_str(path).decode_utf8().is_ok())
}

/// Whether some application could parse the parameter `raw_name` as `name`.
///
/// PHP turns `.`, `[` and spaces into `_`, and ends a name at a zero byte. PHP, Rails and Express read
/// `id[]`, the last two `[id]`, and Spring `!id` and `id.value`.
pub(super) fn may_alias(raw_name: &str, name: &str) -> bool {
    let mut decoded = percent_decode_str(raw_name);
    for letter in name.bytes().filter(u8::is_ascii_alphanumeric) {
        let next = decoded.find(u8::is_ascii_alphanumeric);
        if !next.is_some_and(|next| next.eq_ignore_ascii_case(&letter)) {
            return false;
        }
    }
    let rest: Vec<u8> = decoded.take_while(|byte| !matches!(byte, b'[' | b']' | b'.' | 0)).collect();
    !rest.iter().any(u8::is_ascii_alphanumeric)
}
