//! The clauses of an `ALTER TABLE` that adds no row to its table.
//!
//! `information_schema` may be several `ALTER`s ahead of the binlog. So the key's index in a row image is derived
//! from each statement, and compared with the schema once the binlog has reached it.

use super::parser::parse_identifier;
use crate::mysql::lexer::{Token, is_any_keyword};
use crate::mysql::schema::layout::{ColumnChange, Placement};

/// The keywords that may follow `ADD` or `DROP` instead of a column. All are reserved words.
const INDEXES_AND_CHECKS: &str = "CHECK CONSTRAINT FOREIGN FULLTEXT INDEX KEY SPATIAL UNIQUE";
/// These clauses change no column, and no value in one.
const OPTIONS: &str = "ALGORITHM ALTER AUTO_INCREMENT AVG_ROW_LENGTH CHARACTER CHARSET COLLATE COMMENT \
    COMPRESSION DEFAULT DISABLE ENABLE ENCRYPTION ENGINE FORCE KEY_BLOCK_SIZE LOCK MAX_ROWS MIN_ROWS \
    ROW_FORMAT STATS_AUTO_RECALC STATS_PERSISTENT STATS_SAMPLE_PAGES TABLESPACE WITH WITHOUT";
/// Before `PARTITION`, these keep every row.
const PARTITION_MAINTENANCE_VERBS: &str = "ADD ANALYZE CHECK COALESCE OPTIMIZE REBUILD";
/// Before `PARTITION`, these may delete rows. `REORGANIZE` drops the rows that match none of the new lists.
const PARTITION_DELETE_VERBS: &str = "DROP REORGANIZE TRUNCATE";
/// A clause with one of these is unsupported. A primary key turns NULLs into values, and a foreign key may cascade.
/// With the others, a column's placement would not end its clause, or MariaDB would not mean a column.
const UNSAFE_WORDS: &str = "CASCADE FOR IF PARTITION PARTITIONING PRIMARY TABLE VERSIONING";

/// The effect of one `ALTER TABLE` on the table's columns, indexes and rows.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Alteration {
    pub columns: Vec<ColumnChange>,
    /// If so, the key may no longer be unique.
    pub drops_index: bool,
    pub deletes_rows: bool,
}

impl Alteration {
    /// Parses the `tokens` after the table's name. Returns `None` unless every clause is recognised.
    pub(super) fn parse(tokens: &[Token]) -> Option<Self> {
        let mut alteration = Self::default();
        for clause in split_at_commas(tokens.strip_suffix(&[Token::Symbol(';')]).unwrap_or(tokens)) {
            if let [verb, object, ..] = clause
                && (is_any_keyword(verb, PARTITION_MAINTENANCE_VERBS)
                    || is_any_keyword(verb, PARTITION_DELETE_VERBS))
                && is_any_keyword(object, "PARTITION")
            {
                alteration.deletes_rows = is_any_keyword(verb, PARTITION_DELETE_VERBS);
                // The rest is a list of partitions.
                break;
            }
            alteration.add_clause(clause)?;
        }
        Some(alteration)
    }

    /// Records the effect of `clause`. Returns `None` if it is not recognised.
    fn add_clause(&mut self, clause: &[Token]) -> Option<()> {
        if is_unsafe(clause) {
            return None;
        }
        let Some((verb, rest)) = clause.split_first() else { return Some(()) };
        let verb_is = |verbs| is_any_keyword(verb, verbs);
        let object_is = |objects| rest.first().is_some_and(|object| is_any_keyword(object, objects));
        if verb_is(OPTIONS) || (verb_is("ADD RENAME") && object_is(INDEXES_AND_CHECKS)) {
            return Some(());
        }
        if verb_is("DROP") && object_is(INDEXES_AND_CHECKS) {
            self.drops_index |= !object_is("CHECK FOREIGN");
            return Some(());
        }
        match if object_is("COLUMN") { &rest[1..] } else { rest } {
            [Token::Symbol('('), list @ .., Token::Symbol(')')] if verb_is("ADD") => {
                for element in split_at_commas(list) {
                    if !is_any_keyword(element.first()?, INDEXES_AND_CHECKS) {
                        self.add_column(element)?;
                    }
                }
            }
            column if verb_is("ADD") => self.add_column(column)?,
            [name] if verb_is("DROP") => self.columns.push(ColumnChange::Drop(parse_identifier(name)?)),
            [name, definition @ ..] if verb_is("MODIFY") => self.redefine_column(name, name, definition)?,
            [old, new, definition @ ..] if verb_is("CHANGE") => self.redefine_column(old, new, definition)?,
            [old, _to, new] if verb_is("RENAME") && object_is("COLUMN") => {
                self.redefine_column(old, new, &[])?
            }
            _ => return None,
        }
        Some(())
    }

    fn add_column(&mut self, column: &[Token]) -> Option<()> {
        let (name, definition) = column.split_first()?;
        let placement = parse_placement(definition)?.unwrap_or(Placement::Last);
        self.columns.push(ColumnChange::Add { name: parse_identifier(name)?, placement });
        Some(())
    }

    fn redefine_column(&mut self, old: &Token, new: &Token, definition: &[Token]) -> Option<()> {
        let (old, new, placement) =
            (parse_identifier(old)?, parse_identifier(new)?, parse_placement(definition)?);
        self.columns.push(ColumnChange::Redefine { old, new, placement });
        Some(())
    }
}

/// Whether `clause` may add rows or change values without row events, or might be misparsed.
fn is_unsafe(clause: &[Token]) -> bool {
    let sets_null =
        clause.windows(2).any(|pair| is_any_keyword(&pair[0], "SET") && is_any_keyword(&pair[1], "NULL"));
    let mut engines = clause.split(|token| is_any_keyword(token, "ENGINE")).skip(1);
    let names_innodb = |after: &[Token]| {
        after
            .iter()
            .find(|token| **token != Token::Symbol('='))
            .is_some_and(|name| is_any_keyword(name, "InnoDB"))
    };
    let changes_engine =
        clause.first().is_some_and(|verb| is_any_keyword(verb, OPTIONS)) && !engines.all(names_innodb);
    sets_null || changes_engine || clause.iter().any(|token| is_any_keyword(token, UNSAFE_WORDS))
}

/// Parses the optional placement at the end of a column's `definition`. The outer `None` means it is unsupported.
fn parse_placement(definition: &[Token]) -> Option<Option<Placement>> {
    // `KEY` by itself makes a primary key, and a name after `REFERENCES` could be mistaken for a keyword.
    let is_primary = |pair: &[Token]| is_any_keyword(&pair[1], "KEY") && !is_any_keyword(&pair[0], "UNIQUE");
    if definition.windows(2).any(is_primary)
        || definition.iter().any(|token| is_any_keyword(token, "REFERENCES"))
    {
        return None;
    }
    Some(match definition {
        [.., after, name] if is_any_keyword(after, "AFTER") => {
            Some(Placement::After(parse_identifier(name)?))
        }
        [.., first] if is_any_keyword(first, "FIRST") => Some(Placement::First),
        _ => None,
    })
}

/// Splits `tokens` at the commas outside parentheses.
fn split_at_commas<'t, 'a>(tokens: &'t [Token<'a>]) -> Vec<&'t [Token<'a>]> {
    let (mut parts, mut start, mut depth) = (Vec::new(), 0, 0);
    for (index, token) in tokens.iter().enumerate() {
        match token {
            Token::Symbol('(') => depth += 1,
            Token::Symbol(')') => depth -= 1,
            Token::Symbol(',') if depth == 0 => {
                parts.push(&tokens[start..index]);
                start = index + 1;
            }
            _ => {}
        }
    }
    parts.push(&tokens[start..]);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mysql::lexer::{Lexer, Syntax};

    fn parse(clauses: &str) -> Option<Alteration> {
        Alteration::parse(&Lexer::new(clauses, Syntax::default()).collect::<Vec<_>>())
    }

    #[test]
    fn indexes_and_options_change_no_column() {
        for clauses in [
            "ADD INDEX (a, b), ADD CONSTRAINT c CHECK (a IN (1, 2)), ALGORITHM = INPLACE, LOCK = NONE;",
            "COMMENT 'DROP a' ENGINE = InnoDB, RENAME INDEX a TO b, ALTER a SET DEFAULT 1",
            "ADD FOREIGN KEY (a) REFERENCES b (c), DROP FOREIGN KEY d",
            "REBUILD PARTITION a, b",
        ] {
            assert_eq!(parse(clauses), Some(Alteration::default()), "{clauses}");
        }
        assert!(parse("DROP KEY a").unwrap().drops_index);
        assert!(parse("REORGANIZE PARTITION a INTO (PARTITION a VALUES IN (1))").unwrap().deletes_rows);
    }

    #[test]
    fn a_placement_keyword_is_distinguished_from_a_column_name() {
        let add = |name: &str, placement| ColumnChange::Add { name: name.into(), placement };
        assert_eq!(
            parse("ADD after INT, ADD COLUMN a INT AFTER first, ADD (b DECIMAL(4, 2), KEY (b))")
                .unwrap()
                .columns,
            [
                add("after", Placement::Last),
                add("a", Placement::After("first".into())),
                add("b", Placement::Last)
            ]
        );
    }

    #[test]
    fn clauses_that_can_add_rows_or_change_values_are_not_recognised() {
        for clauses in [
            "CONVERT TO CHARACTER SET latin1",
            "COMMENT '' ENGINE BLACKHOLE",
            "ADD PRIMARY KEY (a)",
            "ADD FOREIGN KEY (a) REFERENCES b (c) ON UPDATE CASCADE",
            "ADD FOREIGN KEY (a) REFERENCES b (c) ON DELETE SET NULL",
            "ADD a INT FIRST PARTITION BY KEY ()",
            "ADD a INT, RENAME TO b",
            "RENAME b.c",
            "WITH VALIDATION, EXCHANGE PARTITION a WITH TABLE b",
            "IMPORT TABLESPACE",
        ] {
            assert_eq!(parse(clauses), None, "{clauses}");
        }
    }
}
