//! What a column's name suggests about serving it. A false negative costs more than a false positive.

use anyhow::Result;
use regex_lite::{Regex, RegexBuilder};

use crate::mysql::schema::column::{Column, Kind};
use crate::mysql::sql::row_test::RowCondition;

const SECRET: &str = r"pass|pwd|(^|_)pw($|_)|token|secret|hash|digest|salt|credential|otp|(^|_)(pin|ssn|cvv|jwt|[mt2]fa)($|_)|(api|access|auth|private|session|signing|encryption|activation|reset|recovery|backup|verification).?(key|code)";
const PERSONAL: &str = r"e.?mail|phone|mobile|addr|street|city|zip|post.?code|postal|birth|gender|iban|(^|_)(ip|tel|dob|lat|lng)($|_)|(first|last|full|sur|user|display|nick).?name|login";
/// As in WordPress's `option_value` and `meta_value`.
const FREE_FORM: &str = r"value|meta|setting|config|payload|(^|_)data$";
const SERVED_BY_DEFAULT: &str = r"^(name|(\w+_)?(title|slug)|(created|updated)_?at)$";
const DELETION_MARK: &str =
    r"^(is_?)?(del|deleted?|removed|trashed|discarded)(_?(at|on|time|date|flag|status|state))?$";

pub struct ColumnClassifier {
    secret: Regex,
    personal: Regex,
    free_form: Regex,
    served_by_default: Regex,
    deletion_mark: Regex,
}

impl ColumnClassifier {
    pub fn new() -> Result<Self> {
        let compile = |pattern| RegexBuilder::new(pattern).case_insensitive(true).build();
        Ok(Self {
            secret: compile(SECRET)?,
            personal: compile(PERSONAL)?,
            free_form: compile(FREE_FORM)?,
            served_by_default: compile(SERVED_BY_DEFAULT)?,
            deletion_mark: compile(DELETION_MARK)?,
        })
    }

    pub fn is_secret(&self, name: &str) -> bool {
        self.secret.is_match(name)
    }

    /// Why `column` may be unsafe to serve.
    pub fn get_warning(&self, column: &Column) -> Option<&'static str> {
        if self.is_secret(&column.name) {
            Some("may be a secret")
        } else if self.personal.is_match(&column.name) {
            Some("may be personal data")
        } else if self.free_form.is_match(&column.name) || matches!(column.kind, Kind::Json | Kind::Binary) {
            Some("may hold anything, secrets too")
        } else {
            None
        }
    }

    /// Whether `init` lists `column` uncommented.
    pub fn is_served_by_default(&self, column: &Column) -> bool {
        self.served_by_default.is_match(&column.name) && self.get_warning(column).is_none()
    }

    pub fn is_soft_delete_column(&self, column: &Column) -> bool {
        self.deletion_mark.is_match(&column.name) && RowCondition::from_soft_delete(column).is_ok()
    }
}
