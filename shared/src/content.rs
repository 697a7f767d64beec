//! Batch bodies and entity tags, identical at the edge and the origin.

use xxhash_rust::xxh3::xxh3_64;

/// Builds `{"items":[…]}` from rows that are already JSON.
pub fn build_batch_body<'a>(rows: impl Iterator<Item = Option<&'a [u8]>>) -> Vec<u8> {
    let mut parts: Vec<&[u8]> = vec![br#"{"items":["#];
    for (index, row) in rows.enumerate() {
        parts.extend([if index == 0 { &b""[..] } else { b"," }, row.unwrap_or(b"null")]);
    }
    parts.push(b"]}");
    parts.concat()
}

pub fn compute_etag(body: &[u8]) -> String {
    format!("\"{:x}\"", xxh3_64(body))
}

/// Whether an `If-None-Match` value names `etag`. Proxies that compress mark a tag as weak.
pub fn etag_matches(if_none_match: &[u8], etag: &str) -> bool {
    let mut tags = if_none_match.split(|byte| *byte == b',').map(<[u8]>::trim_ascii);
    tags.any(|tag| tag == b"*" || tag.trim_prefix(b"W/") == etag.as_bytes())
}

/// Whether `cache_control` contains the directive `name`, ignoring case and any argument.
pub fn has_directive(cache_control: &[u8], name: &str) -> bool {
    let mut names = cache_control
        .split(|byte| *byte == b',')
        .filter_map(|directive| directive.split(|byte| *byte == b'=').next());
    names.any(|directive| directive.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
}
