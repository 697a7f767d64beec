//! Consuming keywords and names from a statement. Each method returns `None` for input that it doesn't recognise.

use std::iter::Peekable;

use crate::mysql::lexer::{Lexer, Syntax, Token, is_any_keyword};
use crate::mysql::schema::name::{TableName, is_same_ignoring_case};

/// What a statement changes: a table, or with no table a whole database.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Target {
    pub database: String,
    pub table: Option<String>,
}

impl Target {
    /// Whether this target includes the table `name`. It ignores case on every server, so false positives are
    /// possible.
    pub fn covers(&self, name: &TableName) -> bool {
        is_same_ignoring_case(&self.database, &name.database)
            && self.table.as_ref().is_none_or(|table| is_same_ignoring_case(table, &name.table))
    }
}

/// The identifier in `token`, if it is one that can be compared reliably.
pub(super) fn parse_identifier(token: &Token) -> Option<String> {
    let name = match token {
        Token::Word(word) => word.to_string(),
        Token::QuotedName(name) => name.clone(),
        _ => return None,
    };
    // MySQL stores names in utf8mb3, and its conversion of any other character is unknown.
    name.chars().all(|character| character < char::REPLACEMENT_CHARACTER).then_some(name)
}

/// Whether `tokens` contain `SELECT` or `TABLE`, either of which can start a query.
pub(super) fn contains_query(tokens: &[Token]) -> bool {
    tokens.iter().any(|token| is_any_keyword(token, "SELECT TABLE"))
}

#[derive(Clone)]
pub(super) struct Parser<'a> {
    pub tokens: Peekable<Lexer<'a>>,
    pub default_database: &'a str,
}

impl<'a> Parser<'a> {
    pub fn new(sql: &'a str, syntax: Syntax, default_database: &'a str) -> Self {
        Self { tokens: Lexer::new(sql, syntax).peekable(), default_database }
    }

    /// Consumes a table name, which is in `default_database` unless it is qualified.
    pub fn parse_table(&mut self) -> Option<Target> {
        let first = self.parse_name()?;
        Some(if self.take_symbol('.') {
            Target { database: first, table: Some(self.parse_name()?) }
        } else {
            Target { database: self.default_database.to_owned(), table: Some(first) }
        })
    }

    pub fn parse_name(&mut self) -> Option<String> {
        parse_identifier(&self.tokens.next()?)
    }

    /// Consumes an unquoted word, and returns it in upper case.
    pub fn parse_keyword(&mut self) -> Option<String> {
        let Token::Word(word) = self.tokens.next()? else { return None };
        Some(word.to_ascii_uppercase())
    }

    /// Consumes the next token if it is one of the space-separated `keywords`, and returns whether it was.
    pub fn take_keyword(&mut self, keywords: &str) -> bool {
        self.tokens.next_if(|token| is_any_keyword(token, keywords)).is_some()
    }

    /// Consumes tokens while they are among the space-separated `keywords`.
    pub fn skip_keywords(&mut self, keywords: &str) {
        while self.take_keyword(keywords) {}
    }

    /// Skips MariaDB's `WAIT n` or `NOWAIT`, which may follow the name of a table.
    pub fn skip_wait(&mut self) {
        if self.take_keyword("WAIT") {
            self.tokens.next();
        }
        self.take_keyword("NOWAIT");
    }

    /// Skips `IF EXISTS` or `IF NOT EXISTS`.
    pub fn skip_if_exists(&mut self) {
        self.skip_keywords("IF NOT EXISTS");
    }

    pub fn take_symbol(&mut self, symbol: char) -> bool {
        self.tokens.next_if_eq(&Token::Symbol(symbol)).is_some()
    }

    /// Consumes all remaining tokens. Returns `None` if one is unreadable.
    pub fn take_rest(&mut self) -> Option<Vec<Token<'a>>> {
        let rest: Vec<_> = self.tokens.by_ref().collect();
        (rest.last() != Some(&Token::Unreadable)).then_some(rest)
    }

    /// Consumes an optional `;`. Returns `None` unless the statement ends there.
    pub fn expect_end(&mut self) -> Option<()> {
        self.take_symbol(';');
        self.tokens.peek().is_none().then_some(())
    }
}
