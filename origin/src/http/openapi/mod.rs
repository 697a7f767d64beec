//! `/openapi.json`: the internal listener's resources, with the types of their real columns.

mod operations;
mod schemas;

use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{ComponentsBuilder, Info, OpenApi, OpenApiBuilder, PathsBuilder, SecurityRequirement};

use self::operations::{PROBLEM_SCHEMA, describe_paths};
use self::schemas::{describe_output_row, describe_problem};
use crate::app::Registry;

pub fn build_document(registry: &Registry) -> OpenApi {
    let mut paths = PathsBuilder::new();
    let mut components = ComponentsBuilder::new()
        .schema(PROBLEM_SCHEMA, describe_problem())
        .security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    for resource in registry.list_servable_resources() {
        paths =
            describe_paths(&resource).into_iter().fold(paths, |paths, (path, item)| paths.path(path, item));
        if !resource.projection.fields.is_empty() {
            components = components.schema(resource.get_name(), describe_output_row(&resource));
        }
    }
    OpenApiBuilder::new()
        .info(Info::new("Nullgate", env!("CARGO_PKG_VERSION")))
        .security(Some([SecurityRequirement::new("token", [""; 0])]))
        .paths(paths)
        .components(Some(components.build()))
        .build()
}
