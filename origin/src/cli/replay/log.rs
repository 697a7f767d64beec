//! The lines of access logs in the common and combined formats.

#[derive(Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub method: &'a str,
    pub target: &'a str,
    pub status: u16,
}

impl<'a> Entry<'a> {
    /// Reads `… [time] "METHOD TARGET VERSION" STATUS …`. Servers escape the quotes within a field.
    pub fn parse(line: &'a str) -> Option<Self> {
        let (_, rest) = line.split_once("] \"")?;
        let mut ends = rest.match_indices("\" ").map(|(end, _)| end);
        let end = ends.find(|end| !ends_with_escape(&rest[..*end]))?;
        let request = &rest[..end];
        let status = rest[end + 2..].split_ascii_whitespace().next()?.parse().ok()?;
        // A server also logs malformed request lines, which no guard matches.
        let (method, rest) = request.split_once(' ').unwrap_or_default();
        Some(Self { method, target: rest.rsplit_once(" HTTP/").map_or(rest, |(target, _)| target), status })
    }
}

fn ends_with_escape(text: &str) -> bool {
    text.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_request_and_its_status_are_found_in_each_format() {
        let time = "[05/Jan/2027:10:00:00 +0000]";
        for (line, method, target, status) in [
            (format!(r#"::1 - - {time} "GET /?p=7 HTTP/1.1" 404 12"#), "GET", "/?p=7", 404),
            (
                format!(r#"a.test:443 ::1 - a b {time} "HEAD /x HTTP/2.0" 301 0 "-" "y\" 200 z""#),
                "HEAD",
                "/x",
                301,
            ),
            (format!(r#"::1 - - {time} "GET /a\" b HTTP/1.1" 400 -"#), "GET", r#"/a\" b"#, 400),
            (format!(r#"::1 - - {time} "GET /a\\" 400 -"#), "GET", r"/a\\", 400),
            (format!(r#"::1 - - {time} "" 400 0 "-" "-""#), "", "", 400),
        ] {
            assert_eq!(Entry::parse(&line), Some(Entry { method, target, status }), "{line}");
        }
        assert_eq!(Entry::parse(&format!(r#"::1 - - {time} "GET / HTTP/1.1" - - "-" "-" 200"#)), None);
        assert_eq!(Entry::parse(r#"{"uri": "/?p=7", "status": 200}"#), None);
    }
}
