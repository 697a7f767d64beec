//! The JSON schemas of keys, rows and problems.

use nullgate_shared::key::{ColumnRule, KeyKind, KeyRule, MAX_SAFE_INTEGER};
use nullgate_shared::problem::ProblemKind;
use utoipa::openapi::schema::{AdditionalProperties, AnyOfBuilder, ArrayItems, SchemaType};
use utoipa::openapi::{ArrayBuilder, KnownFormat, ObjectBuilder, RefOr, Schema, SchemaFormat, Type};

use crate::lookup::Resource;
use crate::mysql::schema::column::{Column, Kind};
use crate::mysql::schema::value::get_temporal_pattern;
use crate::mysql::sql::projection::Field;

const UUID: &str = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";

pub fn describe_type(schema_type: impl Into<SchemaType>) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(schema_type)
}

pub fn describe_array(items: impl Into<RefOr<Schema>>) -> ArrayBuilder {
    ArrayBuilder::new().items(items.into())
}

pub fn forbid_other_properties(object: ObjectBuilder) -> ObjectBuilder {
    object.additional_properties(Some(AdditionalProperties::FreeForm(false)))
}

fn describe_pattern(pattern: &str) -> ObjectBuilder {
    describe_type(Type::String).pattern(Some(pattern))
}

fn describe_format(schema: ObjectBuilder, format: &str) -> ObjectBuilder {
    schema.format(Some(SchemaFormat::Custom(format.to_owned())))
}

fn describe_uuid() -> ObjectBuilder {
    describe_format(describe_pattern(UUID), "uuid")
}

fn describe_hex(byte_count: usize) -> ObjectBuilder {
    describe_pattern(&format!("^[0-9a-fA-F]{{{}}}$", 2 * byte_count))
}

/// A column's minimum always fits `i64`, and its maximum `u64`.
fn describe_integer(min: i128, max: i128) -> ObjectBuilder {
    let convert =
        |bound: i128| i64::try_from(bound).map_or_else(|_| utoipa::Number::from(bound as u64), Into::into);
    describe_type(Type::Integer).minimum(Some(convert(min))).maximum(Some(convert(max)))
}

pub fn describe_problem_types(is_included: impl Fn(ProblemKind) -> bool) -> ObjectBuilder {
    let uris = ProblemKind::ALL.iter().filter(|kind| is_included(**kind)).map(|kind| kind.get_type_uri());
    describe_type(Type::String).enum_values(Some(uris))
}

pub fn describe_problem() -> ObjectBuilder {
    let properties = [
        ("type", describe_format(describe_problem_types(|_| true), "uri")),
        ("title", describe_type(Type::String)),
        ("status", describe_type(Type::Integer)),
        ("detail", describe_type(Type::String)),
    ];
    properties
        .into_iter()
        .fold(ObjectBuilder::new(), |object, (name, schema)| object.property(name, schema).required(name))
}

/// Any string is accepted, since a value that is invalid for its column has no row.
pub fn describe_exists_key(rule: &KeyRule) -> RefOr<Schema> {
    let describe_part = |column: &ColumnRule| match column.kind {
        KeyKind::Integer { .. } => describe_type(SchemaType::from_iter([Type::Integer, Type::String])),
        _ => describe_type(Type::String),
    };
    if let Some(column) = rule.get_single_column() {
        return describe_part(column).description(Some("The value as a row shows it.")).into();
    }
    let column_count = rule.get_column_count();
    let parts = ArrayBuilder::new()
        .prefix_items(rule.0.iter().map(|column| describe_part(column).build()))
        .items(ArrayItems::False)
        .min_items(Some(column_count));
    let joined = describe_pattern(&format!("^{}$", vec!["[^/]*"; column_count].join("/")))
        .description(Some("The parts joined by `/`, with `%2F` for a slash in one."));
    AnyOfBuilder::new().item(parts).item(joined).into()
}

pub fn describe_batch_key(rule: &KeyRule) -> RefOr<Schema> {
    match rule.get_single_column() {
        Some(column) => describe_key_part(column),
        None => describe_pattern(&format!("^{}$", vec!["[^/]+"; rule.get_column_count()].join("/")))
            .description(Some("The key's parts, with `/` between them."))
            .into(),
    }
}

pub fn describe_key_part(rule: &ColumnRule) -> RefOr<Schema> {
    let description =
        rule.pattern.clone().map(|pattern| format!("The whole key matches `{}`.", String::from(pattern)));
    let schema = match rule.kind {
        // A row shows a large integer as a string.
        KeyKind::Integer { min, max } if max.max(-min) > MAX_SAFE_INTEGER => {
            let text =
                describe_pattern(if min < 0 { "^(0|-?[1-9][0-9]{0,18})$" } else { "^(0|[1-9][0-9]{0,19})$" });
            return AnyOfBuilder::new()
                .item(describe_integer(min, max))
                .item(text)
                .description(description)
                .into();
        }
        KeyKind::Integer { min, max } => describe_integer(min, max),
        KeyKind::Uuid { .. } => describe_uuid(),
        KeyKind::Hex { byte_count } => describe_hex(byte_count),
        KeyKind::Text { max_chars: max_length, .. } | KeyKind::Binary { max_bytes: max_length } => {
            describe_type(Type::String).min_length(Some(1)).max_length(Some(max_length))
        }
    };
    schema.description(description).into()
}

/// A row as a read returns it. Its key columns have the types of the path's parameters, and are never null.
pub fn describe_output_row(resource: &Resource) -> ObjectBuilder {
    let key_columns = resource.get_table().key.columns.iter().zip(&resource.get_rule().0);
    let describe_field = |Field { column, .. }: &Field| match key_columns
        .clone()
        .find(|(key, _)| key.column.index == column.index)
    {
        Some((_, rule @ ColumnRule { kind: KeyKind::Integer { .. }, .. })) => describe_key_part(rule),
        Some(_) => describe_column(&Column { nullable: false, ..column.clone() }, false),
        None => describe_column(column, false),
    };
    describe_row(&resource.projection.fields, describe_field, |_| true)
}

/// A row as a write accepts it.
pub fn describe_input_row(fields: &[Field], is_required: impl Fn(&Field) -> bool) -> ObjectBuilder {
    describe_row(fields, |field| describe_column(&field.column, true), is_required)
}

fn describe_row(
    fields: &[Field],
    describe_field: impl Fn(&Field) -> RefOr<Schema>,
    is_required: impl Fn(&Field) -> bool,
) -> ObjectBuilder {
    fields.iter().fold(forbid_other_properties(ObjectBuilder::new()), |row, field| {
        let row = row.property(&field.name, describe_field(field));
        if is_required(field) { row.required(&field.name) } else { row }
    })
}

fn describe_column(column: &Column, is_input: bool) -> RefOr<Schema> {
    let describe_float = |format| describe_type(Type::Number).format(Some(SchemaFormat::KnownFormat(format)));
    let mut alternatives = Vec::new();
    let main = match column.kind {
        Kind::Integer { .. } | Kind::Unsigned { .. } => {
            let (min, max) = column.kind.get_range().unwrap_or(0..=0).into_inner();
            alternatives
                .extend((is_input || max > MAX_SAFE_INTEGER).then(|| describe_pattern("^[-+]?[0-9]+$")));
            alternatives.extend(is_input.then(|| describe_type(Type::Boolean)));
            describe_integer(min, max)
        }
        Kind::Decimal => {
            alternatives.extend(is_input.then(|| describe_type(Type::Number)));
            describe_pattern(r"^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?$")
        }
        Kind::Float => describe_float(KnownFormat::Float),
        Kind::Double => describe_float(KnownFormat::Double),
        Kind::Text => match column.parse_members() {
            // A row that was stored outside strict mode may have the empty member.
            Some(members) => describe_type(Type::String)
                .enum_values(Some(members.into_iter().chain((!is_input).then(String::new)))),
            None => describe_type(Type::String).max_length(column.max_length.map(|length| length as usize)),
        },
        Kind::Set => {
            let types =
                SchemaType::from_iter([Type::Array].into_iter().chain(column.nullable.then_some(Type::Null)));
            let set = describe_array(describe_type(Type::String).enum_values(column.parse_members()));
            return set.schema_type(types).description(Some(&column.declared_type)).into();
        }
        Kind::Json => describe_type(SchemaType::AnyValue),
        Kind::Binary => describe_type(Type::String).content_encoding("base64"),
        Kind::Uuid { .. } => describe_uuid(),
        Kind::Hex { byte_count } => describe_hex(byte_count),
        Kind::Time => describe_pattern(get_temporal_pattern(column.kind)),
        // `date-time` would promise an offset, which this type lacks.
        Kind::DateTime => {
            describe_format(describe_pattern(get_temporal_pattern(column.kind)), "date-time-local")
        }
        Kind::Date | Kind::Timestamp => {
            let text = describe_pattern(get_temporal_pattern(column.kind));
            let invalid_date = "A value that MySQL allows and RFC 3339 does not, such as a zero date.";
            alternatives.push(text.description(Some(invalid_date)));
            let format = if column.kind == Kind::Date { "date" } else { "date-time" };
            describe_format(describe_type(Type::String), format)
        }
    };
    alternatives.extend(column.nullable.then(|| describe_type(Type::Null)));
    let description = Some(&column.declared_type);
    if alternatives.is_empty() {
        return main.description(description).into();
    }
    alternatives
        .into_iter()
        .fold(AnyOfBuilder::new().item(main), AnyOfBuilder::item)
        .description(description)
        .into()
}
