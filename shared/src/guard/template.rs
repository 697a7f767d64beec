//! One guard's template, such as `/r/{owner}/{name}` or `/product?id={id}`.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::url::{self, Parameter};

/// The ASCII characters that a client escapes in a URL. Non-ASCII characters are always escaped.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ');

#[derive(Debug)]
pub(super) struct Template {
    /// The path for the router, with the placeholders numbered so that templates can share it.
    pub route: String,
    /// The parameters that a URL must have.
    pub conditions: Vec<Condition>,
    /// The location of each key column in the URL.
    pub key: Vec<Source>,
}

#[derive(Debug)]
pub(super) struct Condition {
    pub name: String,
    /// `None` for a placeholder.
    pub value: Option<String>,
}

#[derive(Debug, Clone)]
pub(super) enum Source {
    /// The path placeholder with this index.
    Path(usize),
    Query(String),
}

impl Template {
    /// `key` has the names of the key's columns. Any other placeholder matches anything.
    pub fn parse(text: &str, key: &[String]) -> Result<Self, String> {
        let text = utf8_percent_encode(text, ESCAPED).to_string();
        if !text.starts_with('/') {
            return Err("it must start with `/`, and has no scheme or host".to_owned());
        }
        if !url::is_unambiguous(&text) {
            return Err("a URL with `;`, `\\`, `#`, `//`, `/.` or an escaped ASCII character in its path \
                        is always forwarded unchecked"
                .to_owned());
        }
        let (path, query) = text.split_once('?').unwrap_or((&text, ""));
        let mut placeholders = Vec::new();
        let route = parse_path(path, &mut placeholders)?;
        let conditions = parse_query(query, &mut placeholders)?;

        let find_source = |column: &String| {
            let encoded = utf8_percent_encode(column, ESCAPED).to_string();
            let mut named = placeholders.iter().filter(|(name, _)| name.eq_ignore_ascii_case(&encoded));
            match (named.next(), named.next()) {
                (Some((_, source)), None) => Ok(source.clone()),
                (None, _) => Err(format!("it has no `{{{column}}}` for the key's column")),
                _ => Err(format!("it has `{{{column}}}` twice")),
            }
        };
        Ok(Self { route, conditions, key: key.iter().map(find_source).collect::<Result<_, _>>()? })
    }

    pub fn matches_parameters(&self, parameters: &[Parameter]) -> bool {
        self.conditions.iter().all(|Condition { name, value: expected }| {
            let is_match = |(actual_name, value): &Parameter| {
                actual_name == name && expected.as_ref().is_none_or(|expected| expected == value)
            };
            parameters.iter().any(is_match)
        })
    }

    /// Whether every URL that meets `other`'s conditions meets these too.
    pub fn covers(&self, other: &Self) -> bool {
        self.conditions.iter().all(|condition| {
            let implies = |other_condition: &Condition| {
                other_condition.name == condition.name
                    && (condition.value.is_none() || condition.value == other_condition.value)
            };
            other.conditions.iter().any(implies)
        })
    }

    /// Returns the path segments without a placeholder.
    pub fn get_fixed_segments(&self) -> impl Iterator<Item = &str> {
        self.route.split('/').filter(|segment| !segment.is_empty() && !segment.contains('{'))
    }
}

/// Splits `text` into the prefix, the placeholder's name and the suffix. `None` if it has no placeholder.
fn split_placeholder(text: &str) -> Result<Option<(&str, &str, &str)>, String> {
    let has_brace = |text: &str| text.contains(['{', '}']);
    if !has_brace(text) {
        return Ok(None);
    }
    let chunks = text.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    match chunks {
        Some((before, (name, after)))
            if !name.is_empty() && ![before, name, after].into_iter().any(has_brace) =>
        {
            Ok(Some((before, name, after)))
        }
        _ => Err(format!("`{text}` must contain exactly one placeholder, such as `{{id}}`")),
    }
}

fn parse_path<'a>(path: &'a str, placeholders: &mut Vec<(&'a str, Source)>) -> Result<String, String> {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        let Some((before, name, after)) = split_placeholder(segment)? else {
            segments.push(segment.to_owned());
            continue;
        };
        let index = placeholders.len();
        // A catch-all's name keeps its `*`, so that it never matches a column.
        let star = if name.starts_with('*') { "*" } else { "" };
        segments.push(format!("{before}{{{star}{index}}}{after}"));
        placeholders.push((name, Source::Path(index)));
    }
    // The router panics above 26 placeholders.
    if placeholders.len() > 20 {
        return Err("a path must have at most 20 placeholders".to_owned());
    }
    Ok(segments.join("/"))
}

fn parse_query<'a>(
    query: &'a str,
    placeholders: &mut Vec<(&'a str, Source)>,
) -> Result<Vec<Condition>, String> {
    let mut conditions: Vec<Condition> = Vec::new();
    for (name, value) in url::parse_parameters(query) {
        if name.contains(['{', '}']) || !name.bytes().any(|byte| byte.is_ascii_alphanumeric()) {
            return Err(format!("`{name}` is not a valid parameter name"));
        }
        if conditions.iter().any(|earlier| earlier.name == name) {
            return Err(format!("it has the parameter `{name}` twice"));
        }
        let value = match split_placeholder(value)? {
            None => Some(value.to_owned()),
            Some(("", placeholder, "")) => {
                placeholders.push((placeholder, Source::Query(name.to_owned())));
                None
            }
            Some(_) => {
                return Err(format!("the placeholder in `{value}` must be the parameter's whole value"));
            }
        };
        conditions.push(Condition { name: name.to_owned(), value });
    }
    Ok(conditions)
}
