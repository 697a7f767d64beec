//! Statements in the binlog: which tables they may have changed without row events.
//!
//! This parses only as far as the names. A full SQL parser would reject the DDL that it doesn't
//! know, and each rejection would cost every resource a rebuild. An unrecognised statement is opaque.

use super::alter::Alteration;
use super::parser::{Parser, Target, contains_query, parse_identifier};
use super::write::Write;
use crate::mysql::lexer::{Syntax, Token, is_any_keyword};
use crate::mysql::xid::Xid;

/// Creating, altering or dropping one of these changes no table's rows or columns.
const HARMLESS_OBJECTS: &str =
    "DATABASE EVENT INSTANCE LIBRARY LOGFILE RESOURCE ROLE SCHEMA SERVER SPATIAL TABLESPACE UNDO USER";
/// These change no table either, but a later write in statement format may run them.
const PROGRAMS: &str = "FUNCTION PACKAGE PROCEDURE TRIGGER VIEW";

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Statement {
    Begin,
    Commit,
    /// Logged only where it undoes rows that were logged before it.
    Rollback {
        ends_transaction: bool,
    },
    XaStart(Xid),
    XaCommit(Xid),
    XaRollback(Xid),
    /// It changes no table, trigger, view or routine.
    Harmless,
    /// Unknown, so it may have changed any table, trigger, view or routine.
    Opaque,
    /// A write with no row events, for its own table or for those that it changes through triggers, views and
    /// functions.
    Write(Write),
    ChangesProgram,
    /// It copies these tables, and changes neither their rows nor their columns.
    Recreates(Vec<Target>),
    /// A recognised `ALTER` that adds no row.
    Alters {
        target: Target,
        alteration: Alteration,
    },
    /// It may change the rows and columns of `targets` in any way.
    Changes {
        targets: Vec<Target>,
        /// Whether a view, or a table with its triggers, may have been renamed.
        renames: bool,
        opens_transaction: bool,
    },
}

impl Statement {
    pub fn parse(sql: &str, syntax: Syntax, default_database: &str) -> Self {
        Parser::new(sql, syntax, default_database).parse_statement().unwrap_or(Self::Opaque)
    }

    /// A [`Self::Changes`] that opens no transaction.
    pub fn from_targets(targets: Vec<Target>, renames: bool) -> Self {
        Self::Changes { targets, renames, opens_transaction: false }
    }
}

impl Parser<'_> {
    /// Returns `None` if the effect of the statement is unknown.
    fn parse_statement(&mut self) -> Option<Statement> {
        match self.parse_keyword()?.as_str() {
            "BEGIN" => self.expect_end().map(|()| Statement::Begin),
            "COMMIT" => self.expect_end().map(|()| Statement::Commit),
            "ROLLBACK" => Some(Statement::Rollback { ends_transaction: self.expect_end().is_some() }),
            "XA" => self.parse_xa(),
            "CREATE" => self.parse_create(),
            "ALTER" => self.parse_alter(),
            "DROP" => self.parse_drop(),
            "TRUNCATE" => {
                self.take_keyword("TABLE");
                Some(Statement::from_targets(self.parse_table_list()?, false))
            }
            "RENAME" if self.take_keyword("TABLE TABLES") => {
                self.skip_if_exists();
                Some(Statement::from_targets(self.parse_table_list()?, true))
            }
            verb @ ("DELETE" | "INSERT" | "REPLACE" | "SELECT" | "UPDATE" | "WITH") => {
                Write::parse(verb, self.clone()).map(Statement::Write)
            }
            "RENAME" if self.take_keyword("USER") => Some(Statement::Harmless),
            "SET" if self.take_keyword("STATEMENT") => self.parse_set_statement(),
            "SET" if self.take_keyword("PASSWORD DEFAULT") => Some(Statement::Harmless),
            // MariaDB's `ANALYZE` also accepts a write, and executes it.
            "ANALYZE" => {
                self.take_keyword("NO_WRITE_TO_BINLOG LOCAL");
                self.take_keyword("TABLE TABLES").then_some(Statement::Harmless)
            }
            "OPTIMIZE" | "REPAIR" => {
                self.take_keyword("TABLE TABLES");
                Some(self.parse_table_list().map_or(Statement::Harmless, Statement::Recreates))
            }
            "FLUSH" | "GRANT" | "RELEASE" | "REVOKE" | "SAVEPOINT" => Some(Statement::Harmless),
            _ => None,
        }
    }

    /// Parses the rest of MariaDB's `SET STATEMENT … FOR …`.
    fn parse_set_statement(&mut self) -> Option<Statement> {
        while !self.take_keyword("FOR") {
            match self.tokens.next()? {
                // The event has the mode that the statement ran under, which then differs from the one it was
                // parsed in.
                token
                    if parse_identifier(&token).is_some_and(|name| name.eq_ignore_ascii_case("sql_mode")) =>
                {
                    return None;
                }
                Token::Symbol('(') => return None,
                _ => {}
            }
        }
        // Nesting is rejected, since the recursion would be unbounded.
        self.tokens.peek().filter(|next| !is_any_keyword(next, "SET"))?;
        self.parse_statement()
    }

    fn parse_xa(&mut self) -> Option<Statement> {
        let action = self.parse_keyword()?;
        let to_text = |token: &Token| match token {
            Token::Word(text) | Token::Text(text) => text.to_string(),
            Token::Symbol(symbol) => symbol.to_string(),
            Token::QuotedName(_) | Token::Unreadable => String::new(),
        };
        let xid = Xid::from_logged_text(&self.take_rest()?.iter().map(to_text).collect::<String>());
        match action.as_str() {
            "START" => Some(Statement::XaStart(xid)),
            "COMMIT" => Some(Statement::XaCommit(xid)),
            "ROLLBACK" => Some(Statement::XaRollback(xid)),
            "END" | "PREPARE" => Some(Statement::Harmless),
            _ => None,
        }
    }

    fn parse_create(&mut self) -> Option<Statement> {
        if self.take_keyword("OR") && self.take_keyword("REPLACE") {
            return self.parse_create_or_replace();
        }
        self.parse_create_object(false)
    }

    /// Parses the rest of `CREATE OR REPLACE`, which on MariaDB drops a database or an index of that name.
    fn parse_create_or_replace(&mut self) -> Option<Statement> {
        if self.take_keyword("DATABASE SCHEMA") {
            return Some(Statement::from_targets(
                vec![Target { database: self.parse_name()?, table: None }],
                false,
            ));
        }
        self.parse_create_object(true)
    }

    /// Parses the rest of `CREATE`, from the object type on. `replaces` is whether `OR REPLACE` preceded it.
    fn parse_create_object(&mut self, replaces: bool) -> Option<Statement> {
        self.take_keyword("UNIQUE FULLTEXT");
        if self.take_keyword("INDEX") {
            return self.parse_index_statement(replaces);
        }
        let is_temporary = self.take_keyword("TEMPORARY");
        if !self.take_keyword("TABLE SEQUENCE") {
            return self.parse_other_object();
        }
        self.skip_if_exists();
        let table = self.parse_table()?;
        let rest = self.take_rest()?;
        let is_pair = |pair: &[Token], first, second| {
            is_any_keyword(&pair[0], first) && is_any_keyword(&pair[1], second)
        };
        // A query is logged only in statement format. In row format its rows follow, in a transaction.
        if contains_query(&rest) || rest.windows(2).any(|pair| is_pair(pair, "VALUES", "ROW")) {
            return None;
        }
        let opens_transaction =
            rest.last_chunk::<2>().is_some_and(|last| is_pair(last, "START", "TRANSACTION"));
        Some(if is_temporary {
            Statement::Harmless
        } else {
            Statement::Changes { targets: vec![table], renames: false, opens_transaction }
        })
    }

    fn parse_alter(&mut self) -> Option<Statement> {
        self.take_keyword("ONLINE");
        // `IGNORE` deletes the rows that a new unique index would reject.
        let ignores_errors = self.take_keyword("IGNORE");
        self.take_keyword("ONLINE");
        if !self.take_keyword("TABLE SEQUENCE") {
            return self.parse_other_object();
        }
        self.skip_if_exists();
        let target = self.parse_table()?;
        self.skip_wait();
        let clauses = self.clone().take_rest()?;
        if let Some(alteration) = Alteration::parse(&clauses).filter(|_| !ignores_errors) {
            return Some(Statement::Alters { target, alteration });
        }
        // A second table is named by `EXCHANGE PARTITION … WITH TABLE`. The target of a rename needs no entry:
        // it was missing before, and the replicator polls for missing tables.
        let mut targets = vec![target];
        while let Some(token) = self.tokens.next() {
            if is_any_keyword(&token, "TABLE") {
                targets.push(self.parse_table()?);
            }
        }
        Some(Statement::from_targets(targets, clauses.iter().any(|token| is_any_keyword(token, "RENAME"))))
    }

    /// Parses the rest of `CREATE INDEX` or `DROP INDEX`.
    fn parse_index_statement(&mut self, drops_index: bool) -> Option<Statement> {
        self.skip_if_exists();
        self.parse_name()?;
        if self.take_keyword("USING TYPE") {
            self.parse_keyword()?;
        }
        self.take_keyword("ON").then_some(())?;
        Some(Statement::Alters {
            target: self.parse_table()?,
            alteration: Alteration { drops_index, ..Alteration::default() },
        })
    }

    fn parse_drop(&mut self) -> Option<Statement> {
        if self.take_keyword("TABLE TABLES SEQUENCE") {
            self.skip_if_exists();
            Some(Statement::from_targets(self.parse_table_list()?, false))
        } else if self.take_keyword("DATABASE SCHEMA") {
            self.skip_if_exists();
            let database = self.parse_name()?;
            self.expect_end()?;
            Some(Statement::from_targets(vec![Target { database, table: None }], false))
        } else if self.take_keyword("INDEX") {
            self.parse_index_statement(true)
        } else if self.take_keyword("TEMPORARY") {
            Some(Statement::Harmless)
        } else {
            self.parse_other_object()
        }
    }

    /// Parses DDL on an object other than a table or an index, skipping the clauses that precede its type.
    fn parse_other_object(&mut self) -> Option<Statement> {
        self.take_keyword("AGGREGATE");
        if self.take_keyword("ALGORITHM") {
            self.take_symbol('=');
            self.parse_keyword()?;
        }
        if self.take_keyword("DEFINER") {
            self.take_symbol('=');
            self.tokens.next()?;
            if self.take_symbol('@') {
                self.tokens.next()?;
            }
            // As in `CURRENT_USER()`.
            if self.take_symbol('(') {
                self.take_symbol(')');
            }
        }
        self.skip_keywords("SQL SECURITY DEFINER INVOKER AGGREGATE");
        if self.take_keyword(PROGRAMS) {
            return Some(Statement::ChangesProgram);
        }
        self.take_keyword(HARMLESS_OBJECTS).then_some(Statement::Harmless)
    }

    /// Parses the rest of the statement as tables separated by commas or `TO`.
    fn parse_table_list(&mut self) -> Option<Vec<Target>> {
        let mut targets = Vec::new();
        while targets.is_empty() || self.take_symbol(',') || self.take_keyword("TO") {
            targets.push(self.parse_table()?);
            self.skip_wait();
        }
        self.take_keyword("RESTRICT CASCADE");
        self.expect_end().map(|()| targets)
    }
}

#[cfg(test)]
mod tests {
    use mysql_common::constants::SqlMode;

    use super::*;
    use crate::mysql::release::Product;
    use crate::mysql::schema::name::TableName;

    const MARIADB: Syntax = Syntax { product: Product::Mariadb, mode: SqlMode::empty() };

    fn build_syntax(mode: SqlMode) -> Syntax {
        Syntax { mode, ..Syntax::default() }
    }

    fn affects_users(sql: &str, syntax: Syntax) -> bool {
        let users = TableName { database: "app".into(), table: "users".into() };
        match Statement::parse(sql, syntax, "app") {
            Statement::Changes { targets, .. } => targets.iter().any(|target| target.covers(&users)),
            Statement::Alters { target, .. } => target.covers(&users),
            other => other == Statement::Opaque,
        }
    }

    #[test]
    fn statements_that_may_change_the_table_are_detected() {
        for sql in [
            "truncate users",
            "/* deploy */ TRUNCATE TABLE `app` . `users`",
            "-- why\nALTER TABLE Users ADD COLUMN note TEXT",
            "--\nALTER TABLE users\n DROP COLUMN a",
            "--\x01 GRANT\nTRUNCATE#\nusers",
            "/*!50100 ALTER TABLE users DROP PARTITION p0 */",
            "TRUNCATE/*!50100users*/",
            "ALTER TABLE staging EXCHANGE PARTITION p0 WITH TABLE users",
            "RENAME TABLE a TO b, _users_new TO users",
            "DROP TABLE IF EXISTS `x``y`,`users` /* generated by server */",
            "DROP INDEX email ON users",
            "DROP DATABASE IF EXISTS app",
            "CREATE TABLE IF NOT EXISTS users (id INT)",
            "CREATE UNIQUE INDEX by_name USING BTREE ON users (name)",
        ] {
            assert!(affects_users(sql, Syntax::default()), "{sql}");
        }
    }

    #[test]
    fn unrecognised_statements_are_opaque() {
        for sql in [
            "SET STATEMENT sql_mode = 'ANSI_QUOTES' FOR TRUNCATE orders",
            "ANALYZE FORMAT=JSON UPDATE orders SET id = 1",
            "TRUNCATE\u{a0}orders",
            "TRUNCATE orders /* no end",
            "ALTER TABLE orders COMMENT 'no end",
            "CREATE TABLE copy SELECT touch()",
            "CREATE TEMPORARY TABLE copy VALUES ROW(touch())",
            "INSERT INTO orders VALUES ('no end",
        ] {
            assert_eq!(Statement::parse(sql, Syntax::default(), "mysql"), Statement::Opaque, "{sql}");
        }
    }

    #[test]
    fn unrelated_statements_do_not_affect_the_table() {
        for sql in [
            "TRUNCATE other.users",
            "CREATE TABLE users_archive LIKE users",
            "CREATE TABLE orders (user INT, FOREIGN KEY (user) REFERENCES users (id))",
            "ALTER TABLE orders ADD COLUMN users INT COMMENT 'the TABLE users'",
            "CREATE ALGORITHM=UNDEFINED DEFINER=`a`@`%` SQL SECURITY DEFINER VIEW `v` AS TABLE users",
            "CREATE DEFINER=`a`@`%` TRIGGER t AFTER INSERT ON orders FOR EACH ROW DELETE FROM users",
            "ALTER DEFINER=CURRENT_USER() EVENT nightly DISABLE",
            "DROP TEMPORARY TABLE IF EXISTS `users`",
            "ANALYZE TABLE users",
            "GRANT SELECT ON users TO reader",
            "DROP DATABASE other",
        ] {
            assert!(!affects_users(sql, Syntax::default()), "{sql}");
        }
    }

    #[test]
    fn mariadb_specific_syntax_affects_only_the_named_table() {
        for sql in [
            "ALTER ONLINE TABLE @ NOWAIT ADD a INT",
            "ALTER IGNORE TABLE IF EXISTS @ WAIT 5 ADD UNIQUE (a)",
            "CREATE OR REPLACE TABLE @ (id INT)",
            "CREATE OR REPLACE UNIQUE INDEX a ON @ (a)",
            "CREATE OR REPLACE SEQUENCE @",
            "DROP INDEX IF EXISTS a ON @",
            "RENAME TABLE IF EXISTS a WAIT 1 TO @",
            "SET STATEMENT max_statement_time = 1, lock_wait_timeout = 2 FOR TRUNCATE @ NOWAIT",
            "DROP TABLE a /*M!100100,@*/",
            "ALTER TABLE a CONVERT TABLE @ TO PARTITION p VALUES LESS THAN (5)",
        ] {
            assert!(affects_users(&sql.replace('@', "users"), MARIADB), "{sql}");
            assert!(!affects_users(&sql.replace('@', "orders"), MARIADB), "{sql}");
        }
        assert!(affects_users("CREATE OR REPLACE DATABASE app", MARIADB));
        assert!(!affects_users("DROP TABLE a /*M! , users */", Syntax::default()));
    }

    #[test]
    fn quotes_follow_the_sql_mode() {
        let escaped = r"ALTER TABLE orders COMMENT 'a\' TABLE users -- '";
        assert!(!affects_users(escaped, Syntax::default()));
        assert!(affects_users(escaped, build_syntax(SqlMode::MODE_NO_BACKSLASH_ESCAPES)));
        assert!(!affects_users(r#"RENAME TABLE "a\" TO "b""#, build_syntax(SqlMode::MODE_ANSI_QUOTES)));
        assert!(affects_users(r#"RENAME TABLE "a\" TO "users""#, build_syntax(SqlMode::MODE_ANSI_QUOTES)));
    }

    #[test]
    fn a_rollback_is_not_harmless() {
        let parse = |sql| Statement::parse(sql, Syntax::default(), "");
        assert_eq!(parse("ROLLBACK"), Statement::Rollback { ends_transaction: true });
        assert_eq!(parse("ROLLBACK TO `s`"), Statement::Rollback { ends_transaction: false });
    }

    #[test]
    fn an_xid_is_the_same_in_each_statement_of_its_transaction() {
        let [Statement::XaStart(started), Statement::XaCommit(same), Statement::XaCommit(other)] =
            ["XA START X'61',X'',1", "XA COMMIT X'61',X'',1", "XA COMMIT X'62',X'',1"]
                .map(|sql| Statement::parse(sql, Syntax::default(), ""))
        else {
            panic!("an XA statement was not recognised")
        };
        assert!(started == same && started != other);
        assert_eq!(Xid::new(1, 1, b"a"), Some(same));
    }
}
