//! The server's programs: the triggers, views and stored routines through which a write to one table can
//! change another. A write in statement format has no row events, so the binlog doesn't show such changes.
//!
//! Bodies are not parsed. A body that contains a table's name, even in a comment, counts as writing to it, and
//! an unreadable body counts as writing to every table.
//!
//! A list of programs is valid only for transactions after it was read, since an earlier one may have run a
//! trigger that has been dropped. So a write counts as changing every table if it precedes the end of that read,
//! or if the account can't list the programs. The follower reads the list again after each statement that can
//! add to it, and periodically while writes use it; an unlogged change invalidates every filter.

use std::collections::HashSet;

use anyhow::Result;
use nullgate_shared::journal::Id;
use sqlx::MySqlConnection;

use super::name::{TableName, lowercase_name};
use crate::base::id;
use crate::mysql::Pool;
use crate::mysql::grants::can_list_programs;

const PROGRAMS_QUERY: &str = "\
    SELECT 'trigger', CAST(EVENT_OBJECT_SCHEMA AS CHAR), CAST(EVENT_OBJECT_TABLE AS CHAR), CAST(ACTION_STATEMENT AS CHAR) \
    FROM information_schema.TRIGGERS UNION ALL \
    SELECT 'view', CAST(TABLE_SCHEMA AS CHAR), CAST(TABLE_NAME AS CHAR), CAST(VIEW_DEFINITION AS CHAR) \
    FROM information_schema.VIEWS UNION ALL \
    SELECT 'routine', CAST(ROUTINE_SCHEMA AS CHAR), CAST(ROUTINE_NAME AS CHAR), IF(ROUTINE_BODY = 'SQL', CAST(ROUTINE_DEFINITION AS CHAR), NULL) \
    FROM information_schema.ROUTINES";

/// The words of some SQL, and the database of its unqualified names, all in lower case.
#[derive(Debug, PartialEq, Eq)]
pub struct Words {
    database: String,
    words: HashSet<String>,
}

fn split_words(text: &str) -> impl Iterator<Item = String> {
    let is_separator =
        |character: char| character.is_ascii() && !character.is_ascii_alphanumeric() && character != '_';
    // In a versioned comment, the version number may directly precede a name.
    let words =
        text.split(is_separator).map(|word| word.trim_start_matches(|first: char| first.is_ascii_digit()));
    words.filter(|word| !word.is_empty()).map(lowercase_name)
}

impl Words {
    pub fn new(database: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut words = HashSet::new();
        for text in texts {
            words.extend(split_words(text.as_ref()));
        }
        Self { database: lowercase_name(database), words }
    }

    /// Whether the SQL may refer to the table `name`. False positives are possible.
    pub fn may_name(&self, name: &TableName) -> bool {
        self.may_name_database(&name.database) && self.contains_name(&name.table)
    }

    fn may_name_database(&self, database: &str) -> bool {
        self.database == lowercase_name(database) || self.contains_name(database)
    }

    fn contains_name(&self, name: &str) -> bool {
        split_words(name).all(|word| self.words.contains(&word))
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Kind {
    Trigger,
    View,
    Routine,
}

#[derive(Debug)]
struct Program {
    kind: Kind,
    /// For a trigger, the name of its table.
    name: TableName,
    /// `None` if this account can't read it.
    body: Option<Words>,
}

impl Program {
    fn may_be_used_by(&self, words: &Words) -> bool {
        // MySQL ignores accents in the name of a routine.
        let may_differ_in_accents = || {
            words.may_name_database(&self.name.database)
                && (!self.name.table.is_ascii() || words.words.iter().any(|word| !word.is_ascii()))
        };
        words.may_name(&self.name) || (self.kind == Kind::Routine && may_differ_in_accents())
    }
}

#[derive(Debug)]
pub struct Programs {
    programs: Vec<Program>,
    /// A fingerprint of the list.
    pub id: Id,
}

/// The bodies of the programs that a statement can run. `None` is an unreadable body.
pub struct ReachablePrograms<'a>(Vec<Option<&'a Words>>);

impl ReachablePrograms<'_> {
    /// Whether any of the programs may write to `table`.
    pub fn includes(&self, table: &TableName) -> bool {
        self.0.iter().any(|body| body.is_none_or(|words| words.may_name(table)))
    }
}

/// A kind, a database, a name and a body.
type ProgramRow = (String, String, String, Option<String>);

impl Programs {
    /// Reads every program, or returns `None` if this account can't list them all.
    pub async fn read(pool: &Pool) -> Result<Option<Self>> {
        // A session has the global privileges that it began with, whatever `SHOW GRANTS` says later.
        // So the session that reads the list opens between two checks of the grants.
        let pool = pool.create_single_use_pool();
        if !pool.run(async |connection| can_list_programs(&mut connection.sql).await).await? {
            return Ok(None);
        }
        pool.run(async |connection| Self::read_if_granted(&mut connection.sql).await).await
    }

    async fn read_if_granted(sql: &mut MySqlConnection) -> Result<Option<Self>> {
        let rows = sqlx::query_as(PROGRAMS_QUERY).fetch_all(&mut *sql).await?;
        Ok(can_list_programs(sql).await?.then(|| Self::new(rows)))
    }

    fn new(mut rows: Vec<ProgramRow>) -> Self {
        rows.sort();
        let id = id::compute_fingerprint(&rows);
        let program = |(kind, database, table, body): ProgramRow| Program {
            kind: match kind.as_str() {
                "trigger" => Kind::Trigger,
                "view" => Kind::View,
                _ => Kind::Routine,
            },
            body: body.filter(|body| !body.is_empty()).map(|body| Words::new(&database, [body])),
            name: TableName { database, table },
        };
        Self { programs: rows.into_iter().map(program).collect(), id }
    }

    /// Finds the programs that a statement with `words` can run, if it writes to the tables that `writes_to`
    /// accepts.
    pub fn find_reachable(
        &self,
        words: &Words,
        writes_to: impl Fn(&TableName) -> bool,
    ) -> ReachablePrograms<'_> {
        let (mut reached, mut others): (Vec<_>, Vec<_>) =
            self.programs.iter().partition(|program| match program.kind {
                Kind::Trigger => writes_to(&program.name),
                Kind::View | Kind::Routine => program.may_be_used_by(words),
            });
        let mut bodies = Vec::new();
        while let Some(Program { body, .. }) = reached.pop() {
            if let Some(body) = body {
                reached.extend(others.extract_if(.., |other| other.may_be_used_by(body)));
            }
            bodies.push(body.as_ref());
        }
        ReachablePrograms(bodies)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether `statement`, a write to `other.log`, can change `app.users` through `programs`.
    fn reaches_users(programs: &[(&str, &str, &str, &str)], statement: &str) -> bool {
        let rows = programs.iter().map(|(kind, database, name, body)| {
            (kind.to_string(), database.to_string(), name.to_string(), Some(body.to_string()))
        });
        let users = TableName { database: "app".into(), table: "users".into() };
        let is_log = |name: &TableName| name.database == "other" && name.table == "log";
        Programs::new(rows.collect())
            .find_reachable(&Words::new("other", [statement]), is_log)
            .includes(&users)
    }

    #[test]
    fn programs_are_followed_transitively() {
        let chain = [
            ("trigger", "other", "log", "INSERT INTO `audit log` VALUES (1)"),
            ("trigger", "other", "audit log", "CALL app.Touch()"),
            ("routine", "app", "touch", "UPDATE names SET name = ''"),
            ("view", "app", "names", "select name from `app`.`users`"),
        ];
        assert!(reaches_users(&chain, ""));
        for omitted_index in 0..chain.len() {
            assert!(!reaches_users(&[&chain[..omitted_index], &chain[omitted_index + 1..]].concat(), ""));
        }
    }

    #[test]
    fn only_programs_that_a_statement_can_run_are_reachable() {
        assert!(!reaches_users(&[("trigger", "other", "log", "DELETE FROM users")], ""));
        assert!(!reaches_users(&[("trigger", "app", "orders", "DELETE FROM users")], "app.orders"));
        let function = [("routine", "app", "cafe", "DELETE FROM/*!50100users*/")];
        assert!(!reaches_users(&function, "cafe()"));
        assert!(reaches_users(&function, "app.CAFE()") && reaches_users(&function, "app.café()"));
        assert!(reaches_users(&[("view", "other", "hidden", "")], "hidden"), "its body can't be read");
    }
}
