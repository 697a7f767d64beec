//! Splitting a statement into tokens as MySQL does, under the session's SQL mode.

use mysql_common::constants::SqlMode;

use super::release::Product;

/// The settings that determine how a statement is tokenized.
#[derive(Clone, Copy, Default)]
pub struct Syntax {
    pub product: Product,
    pub mode: SqlMode,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword, a number or a name without quotes.
    Word(&'a str),
    QuotedName(String),
    /// A string, with its quotes.
    Text(&'a str),
    Symbol(char),
    /// Input that MySQL may have tokenized differently. It is always the last token.
    Unreadable,
}

/// Whether `token` is one of the space-separated `keywords`, ignoring case.
pub fn is_any_keyword(token: &Token, keywords: &str) -> bool {
    matches!(token, Token::Word(word) if keywords.split(' ').any(|keyword| word.eq_ignore_ascii_case(keyword)))
}

#[derive(Clone)]
pub struct Lexer<'a> {
    rest: &'a str,
    syntax: Syntax,
    /// Within `/*!80000 … */`. One that the server skipped is logged without its `!`.
    in_versioned_comment: bool,
}

impl<'a> Lexer<'a> {
    pub fn new(sql: &'a str, syntax: Syntax) -> Self {
        Self { rest: sql, syntax, in_versioned_comment: false }
    }

    /// Skips whitespace and comments. Returns `None` if a comment is unterminated.
    fn skip_to_code(&mut self) -> Option<()> {
        loop {
            let rest = self.rest.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
            let product = self.syntax.product;
            let strip_mariadb_prefix = || rest.strip_prefix("/*M!").filter(|_| product == Product::Mariadb);
            self.rest = if let Some(content) = rest.strip_prefix("/*!").or_else(strip_mariadb_prefix) {
                self.in_versioned_comment = true;
                strip_version(content, product)
            } else if let Some(content) = rest.strip_prefix("/*") {
                content.split_once("*/")?.1
            } else if let Some(after) = rest.strip_prefix("*/").filter(|_| self.in_versioned_comment) {
                self.in_versioned_comment = false;
                after
            } else if starts_line_comment(rest) {
                rest.split_once('\n').map_or("", |(_, next_line)| next_line)
            } else {
                self.rest = rest;
                return Some(());
            };
        }
    }

    /// Reads the token that starts with the character `first`. Returns `None` if it is unterminated or ambiguous.
    fn read_token(&mut self, first: char) -> Option<Token<'a>> {
        if first == '`' || (first == '"' && self.syntax.mode.contains(SqlMode::MODE_ANSI_QUOTES)) {
            let quoted = self.take_prefix(find_quoted_length(self.rest, false)?);
            let quote = &quoted[..1];
            Some(Token::QuotedName(quoted[1..quoted.len() - 1].replace(&quote.repeat(2), quote)))
        } else if first == '\'' || first == '"' {
            let has_escapes = !self.syntax.mode.contains(SqlMode::MODE_NO_BACKSLASH_ESCAPES);
            Some(Token::Text(self.take_prefix(find_quoted_length(self.rest, has_escapes)?)))
        } else if is_part_of_word(first) {
            let word =
                self.take_prefix(self.rest.find(|next| !is_part_of_word(next)).unwrap_or(self.rest.len()));
            // In some character sets, a no-break space ends a word.
            (!word.contains(char::is_whitespace)).then_some(Token::Word(word))
        } else {
            self.take_prefix(1);
            Some(Token::Symbol(first))
        }
    }

    fn take_prefix(&mut self, length: usize) -> &'a str {
        let (prefix, rest) = self.rest.split_at(length);
        self.rest = rest;
        prefix
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let token = match self.skip_to_code() {
            Some(()) => self.read_token(self.rest.chars().next()?),
            None => None,
        };
        if token.is_none() {
            self.rest = "";
        }
        Some(token.unwrap_or(Token::Unreadable))
    }
}

/// Strips the version number from a versioned comment's content. A version has five or six digits, and MySQL
/// requires whitespace after the sixth. Any other digits are code.
fn strip_version(content: &str, product: Product) -> &str {
    let digit_count = content.bytes().take_while(u8::is_ascii_digit).count();
    match digit_count {
        ..=4 => content,
        6.. if product == Product::Mariadb => &content[6..],
        6 if content.as_bytes().get(6).is_some_and(u8::is_ascii_whitespace) => &content[6..],
        _ => &content[5..],
    }
}

fn starts_line_comment(text: &str) -> bool {
    match text.as_bytes() {
        [b'#', ..] | [b'-', b'-'] => true,
        [b'-', b'-', next, ..] => *next == b' ' || next.is_ascii_control(),
        _ => false,
    }
}

fn is_part_of_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii()
}

/// The length in bytes of the quoted token at the start of `text`, or `None` if it is unterminated.
fn find_quoted_length(text: &str, has_escapes: bool) -> Option<usize> {
    let bytes = text.as_bytes();
    let (quote, mut index) = (bytes[0], 1);
    loop {
        match *bytes.get(index)? {
            b'\\' if has_escapes => index += 2,
            byte if byte == quote && bytes.get(index + 1) == Some(&quote) => index += 2,
            byte if byte == quote => return Some(index + 1),
            _ => index += 1,
        }
    }
}
