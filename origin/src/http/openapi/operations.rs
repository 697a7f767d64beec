//! The paths and operations of one resource.

use nullgate_shared::problem::EXISTS_PATH;
use nullgate_shared::target::MAX_BATCH_KEYS;
use utoipa::openapi::path::{
    OperationBuilder, ParameterBuilder, ParameterIn, ParameterStyle, PathItemBuilder,
};
use utoipa::openapi::request_body::{RequestBody, RequestBodyBuilder};
use utoipa::openapi::schema::{AllOfBuilder, OneOfBuilder};
use utoipa::openapi::{
    Content, HttpMethod, ObjectBuilder, PathItem, Ref, RefOr, Required, Response, ResponseBuilder, Schema,
    Type,
};

use super::schemas::{
    describe_array, describe_batch_key, describe_exists_key, describe_input_row, describe_key_part,
    describe_problem_types, describe_type, forbid_other_properties,
};
use crate::http::exists;
use crate::lookup::Resource;
use crate::mysql::schema::column::Column;
use crate::mysql::sql::projection::Field;

pub const PROBLEM_SCHEMA: &str = "nullgate.Problem";
const JSON: &str = "application/json";
const UNCHANGED: &str = "The `ETag` in `If-None-Match` still matches";
const ACCEPTED: &str = "Committed, but not yet visible everywhere";
const WRITE_ERRORS: &[u16] = &[403, 404, 408, 409, 413, 414, 422];

pub fn describe_paths(resource: &Resource) -> Vec<(String, PathItem)> {
    let (name, rule) = (resource.get_name(), resource.get_rule());
    let mut paths =
        vec![([EXISTS_PATH, name].concat(), PathItem::new(HttpMethod::Post, describe_exists(resource)))];
    if resource.projection.fields.is_empty() {
        return paths;
    }
    let part_names = match rule.get_single_column() {
        Some(_) => vec!["key".to_owned()],
        None => (1..=rule.get_column_count()).map(|number| format!("key{number}")).collect(),
    };
    let parameters = part_names
        .iter()
        .zip(&rule.0)
        .map(|(name, column)| describe_parameter(name, ParameterIn::Path, describe_key_part(column)).build());
    let mut collection = PathItemBuilder::new().operation(HttpMethod::Get, describe_batch(resource));
    let mut single = PathItemBuilder::new()
        .parameters(Some(parameters))
        .operation(HttpMethod::Get, describe_read(resource));
    if !resource.projection.writable.is_empty() {
        collection = collection.operation(HttpMethod::Post, describe_create(resource));
        single = single.operation(HttpMethod::Patch, describe_update(resource));
        single = single.operation(HttpMethod::Delete, describe_delete(resource));
    }
    paths.push((format!("/{name}"), collection.build()));
    paths.push((format!("/{name}/{{{}}}", part_names.join("}/{")), single.build()));
    paths
}

fn describe_exists(resource: &Resource) -> OperationBuilder {
    let wrap_list = |property: &str, items: RefOr<Schema>| {
        let list = describe_array(items).max_items(Some(exists::MAX_KEYS));
        forbid_other_properties(ObjectBuilder::new().property(property, list).required(property))
    };
    let results = wrap_list("exists", describe_type(Type::Boolean).into());
    start_operation(resource, "exists", "Ask which keys have a row. An invalid key has none", &[408, 413])
        .request_body(describe_body(wrap_list("keys", describe_exists_key(resource.get_rule()))))
        .response("200", describe_response("For each key, whether it has a row", results))
}

fn describe_batch(resource: &Resource) -> OperationBuilder {
    let keys = describe_array(describe_batch_key(resource.get_rule()))
        .min_items(Some(1))
        .max_items(Some(MAX_BATCH_KEYS));
    let row_or_null =
        OneOfBuilder::new().item(Ref::from_schema_name(resource.get_name())).item(describe_type(Type::Null));
    let items = ObjectBuilder::new().property("items", describe_array(row_or_null)).required("items");
    start_read(resource, "batch", "Read several rows, in the order of the keys", &[414, 429])
        .parameter(
            describe_parameter("keys", ParameterIn::Query, keys)
                .style(Some(ParameterStyle::Form))
                .explode(Some(true)),
        )
        .response("200", describe_response("A row or null per key", items))
}

fn describe_read(resource: &Resource) -> OperationBuilder {
    start_read(resource, "read", "Read a row", &[404, 414, 429])
        .response("200", describe_row_response(resource, "The row"))
}

fn describe_create(resource: &Resource) -> OperationBuilder {
    let is_required = |field: &Field| {
        let Column { nullable, has_default, auto_increment, index, .. } = field.column;
        let key = resource.get_table().key.get_single_column().filter(|key| key.column.index == index);
        !(nullable || has_default || auto_increment || key.is_some_and(|key| key.generates_uuids))
    };
    start_operation(resource, "create", "Create a row", WRITE_ERRORS)
        .request_body(describe_body(describe_input_row(&resource.projection.writable, is_required)))
        .response("201", describe_row_response(resource, "The row; `Location` has its path"))
        .response("202", describe_row_response(resource, ACCEPTED))
}

fn describe_update(resource: &Resource) -> OperationBuilder {
    start_operation(resource, "update", "Change some columns of a row", WRITE_ERRORS)
        .request_body(describe_body(describe_input_row(&resource.projection.writable, |_| false)))
        .response("200", describe_row_response(resource, "The row"))
        .response("202", describe_row_response(resource, ACCEPTED))
        .response("204", Response::new("The row now counts as missing"))
}

fn describe_delete(resource: &Resource) -> OperationBuilder {
    start_operation(resource, "delete", "Delete a row", WRITE_ERRORS)
        .response("202", Response::new(ACCEPTED))
        .response("204", Response::new("Deleted"))
}

/// An operation with a response for each of `error_statuses`, and for those that any operation can return.
fn start_operation(resource: &Resource, id: &str, summary: &str, error_statuses: &[u16]) -> OperationBuilder {
    let mut operation = OperationBuilder::new()
        .operation_id(Some(format!("{}.{id}", resource.get_name())))
        .summary(Some(summary));
    for &status in [400, 401, 503].iter().chain(error_statuses) {
        let reason = http::StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        let types =
            ObjectBuilder::new().property("type", describe_problem_types(|kind| kind.get_status() == status));
        let schema = AllOfBuilder::new().item(Ref::from_schema_name(PROBLEM_SCHEMA)).item(types);
        let response = ResponseBuilder::new().description(reason.unwrap_or_default());
        operation = operation.response(
            status.to_string(),
            response.content("application/problem+json", Content::new(Some(schema))),
        );
    }
    operation
}

fn start_read(resource: &Resource, id: &str, summary: &str, error_statuses: &[u16]) -> OperationBuilder {
    let visibility = if resource.replica.policy.is_public {
        "Also served, without the token, by the public listener and the edge."
    } else {
        "Internal only."
    };
    start_operation(resource, id, summary, error_statuses)
        .description(Some(visibility))
        .response("304", Response::new(UNCHANGED))
}

fn describe_parameter(
    name: &str,
    location: ParameterIn,
    schema: impl Into<RefOr<Schema>>,
) -> ParameterBuilder {
    ParameterBuilder::new().name(name).parameter_in(location).required(Required::True).schema(Some(schema))
}

fn describe_body(schema: ObjectBuilder) -> Option<RequestBody> {
    Some(
        RequestBodyBuilder::new()
            .required(Some(Required::True))
            .content(JSON, Content::new(Some(schema)))
            .build(),
    )
}

fn describe_response(description: &str, schema: impl Into<RefOr<Schema>>) -> ResponseBuilder {
    ResponseBuilder::new().description(description).content(JSON, Content::new(Some(schema)))
}

fn describe_row_response(resource: &Resource, description: &str) -> ResponseBuilder {
    describe_response(description, Ref::from_schema_name(resource.get_name()))
}
