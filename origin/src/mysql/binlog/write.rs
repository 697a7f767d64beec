//! A write in statement format: its target table, and every other name in it.

use super::parser::{Parser, Target, contains_query, parse_identifier};
use crate::mysql::lexer::{Token, is_any_keyword};
use crate::mysql::schema::name::TableName;
use crate::mysql::schema::programs::Words;

/// The words that may precede `(` without being a stored function, which could write to any table.
const BUILT_IN: &str = "AND CURRENT_TIMESTAMP IN NAME_CONST NOW OR ROUND UNIX_TIMESTAMP VALUE VALUES WHERE";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Write {
    /// `None` if it may write to any table that it names.
    target: Option<Target>,
    pub words: Words,
    /// Whether it runs no trigger, view or function, regardless of which ones the server has.
    pub runs_no_programs: bool,
}

impl Write {
    /// Parses the statement after its first keyword, `verb`.
    pub fn parse(verb: &str, mut parser: Parser) -> Option<Self> {
        let mut names = Vec::new();
        for token in parser.clone().tokens {
            match token {
                Token::Text(_) | Token::Symbol(_) => {}
                // Storing the numbers of a long insert would waste memory.
                Token::Word(number) if number.bytes().all(|byte| byte.is_ascii_digit()) => {}
                name => names.push(parse_identifier(&name)?),
            }
        }
        let words = Words::new(parser.default_database, names);
        let target = parse_single_target(verb, &mut parser);
        // Managed services keep a heartbeat in the system schema, whose tables take no triggers.
        let runs_no_programs = target.as_ref().is_some_and(|target| target.database == "mysql")
            && has_no_other_references(&parser.take_rest()?);
        Some(Self { target, words, runs_no_programs })
    }

    /// Whether it may write to `table` directly, and not through a trigger, a view or a function.
    pub fn writes_to(&self, table: &TableName) -> bool {
        self.target.as_ref().map_or_else(|| self.words.may_name(table), |target| target.covers(table))
    }
}

/// Parses the target of a single-table write. Returns `None` for any other form.
fn parse_single_target(verb: &str, parser: &mut Parser) -> Option<Target> {
    let is_next = |parser: &mut Parser, keywords| {
        parser.tokens.peek().is_none_or(|next| is_any_keyword(next, keywords))
    };
    match verb {
        "INSERT" | "REPLACE" => {
            parser.skip_keywords("LOW_PRIORITY HIGH_PRIORITY DELAYED IGNORE INTO");
            parser.parse_table()
        }
        "UPDATE" => {
            parser.skip_keywords("LOW_PRIORITY IGNORE");
            parser.parse_table().filter(|_| is_next(parser, "SET"))
        }
        "DELETE" => {
            parser.skip_keywords("LOW_PRIORITY QUICK IGNORE");
            parser.take_keyword("FROM").then_some(())?;
            parser.parse_table().filter(|_| is_next(parser, "WHERE ORDER LIMIT"))
        }
        _ => None,
    }
}

/// Whether `rest` has no subquery, qualified name or call of a possibly stored function.
fn has_no_other_references(rest: &[Token]) -> bool {
    let is_call = |pair: &[Token]| {
        pair[1] == Token::Symbol('(')
            && !matches!(pair[0], Token::Symbol(_))
            && !is_any_keyword(&pair[0], BUILT_IN)
    };
    !contains_query(rest) && !rest.contains(&Token::Symbol('.')) && !rest.windows(2).any(is_call)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mysql::lexer::Syntax;

    fn parse(sql: &str) -> Write {
        let mut parser = Parser::new(sql, Syntax::default(), "app");
        Write::parse(&parser.parse_keyword().unwrap(), parser).unwrap()
    }

    #[test]
    fn a_table_that_is_only_read_is_not_written_to() {
        let users = TableName { database: "app".into(), table: "users".into() };
        for (sql, writes) in [
            ("REPLACE INTO `percona`.`checksums` SELECT 'users', COUNT(*) FROM `app`.`users`", false),
            ("UPDATE other.users SET name = (SELECT name FROM users LIMIT 1)", false),
            ("DELETE FROM orders WHERE user IN (SELECT id FROM users)", false),
            ("UPDATE orders o JOIN items SET note = 'users'", false),
            ("INSERT IGNORE Users VALUES (1)", true),
            ("UPDATE orders JOIN users SET name = 1", true),
            ("DELETE FROM orders, users USING orders JOIN users", true),
            ("DELETE u FROM users u", true),
            ("WITH a AS (SELECT 1) UPDATE users SET name = 1", true),
        ] {
            assert_eq!(parse(sql).writes_to(&users), writes, "{sql}");
        }
    }

    #[test]
    fn only_a_plain_write_to_the_system_schema_runs_no_programs() {
        let heartbeat =
            "INSERT INTO mysql.rds_heartbeat2(id, value) values (1, 2) ON DUPLICATE KEY UPDATE value = 2";
        assert!(parse(heartbeat).runs_no_programs);
        for sql in [
            "UPDATE mysql.heartbeat, users SET name = 1",
            "UPDATE mysql.heartbeat h JOIN users SET name = 1",
            "DELETE FROM mysql.heartbeat, users USING users",
            "INSERT INTO mysql.heartbeat VALUES (touch())",
            "INSERT INTO mysql.heartbeat VALUES (app.now())",
            "INSERT INTO other.log VALUES (1)",
        ] {
            assert!(!parse(sql).runs_no_programs, "{sql}");
        }
    }
}
