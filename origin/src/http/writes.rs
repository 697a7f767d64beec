//! `POST /{resource}`, `PATCH /{resource}/{key}` and `DELETE /{resource}/{key}`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use http::header::{CONTENT_TYPE, LOCATION};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use nullgate_shared::layer::Layer;
use nullgate_shared::problem::{Problem, ProblemKind, READ_METHODS};
use nullgate_shared::target::{Keys, Target, format_key_path};
use serde_json::value::RawValue;

use super::body::read_json;
use super::read::get_request_target;
use super::respond;
use crate::app::{Exclusion, Registry};
use crate::lookup::{Resource, WriteError, Writer};
use crate::mysql::schema::value::from_json;
use crate::mysql::sql::write::{Values, Write};
use crate::mysql::sql::write_fault::WriteFault;

pub struct Writes {
    pub registry: Arc<Registry>,
    pub writer: Writer,
    pub exclusion: Option<Arc<Exclusion>>,
    pub body_timeout: Duration,
}

impl Writes {
    pub async fn handle_request(&self, request: &Parts, body: Body) -> Result<Response, Problem> {
        let path = request.uri.path().strip_prefix('/').unwrap_or_default();
        let (name, has_key) = path.split_once('/').map_or((path, false), |(name, _)| (name, true));
        let registration = self.registry.get(name).ok_or(Problem::NO_ROUTE)?;
        if !registration.config.serves_rows() {
            return Err(Problem::rows_not_served(name));
        }
        let resource = registration.get_resource()?;
        if resource.projection.writable.is_empty() {
            return Err(Problem::method_not_allowed(READ_METHODS));
        }
        let parse_key =
            || match Target::parse(get_request_target(request))?.parse_keys(resource.get_rule())? {
                Keys::One(key) => Ok(key),
                Keys::Batch(_) => Err(Problem::NO_ROUTE),
            };
        let read_values = async || parse_values(&resource, read_json(body, self.body_timeout).await?);
        let write = match (&request.method, has_key) {
            (&Method::POST, false) => Write::Create(read_values().await?),
            (&Method::PATCH, true) => Write::Update(parse_key()?, read_values().await?),
            (&Method::DELETE, true) => Write::Delete(parse_key()?),
            (_, false) => return Err(Problem::method_not_allowed("GET, HEAD, POST")),
            (_, true) => return Err(Problem::method_not_allowed("GET, HEAD, PATCH, DELETE")),
        };

        if let Some(exclusion) = &self.exclusion {
            exclusion.ensure_no_conflict().map_err(|conflict| Problem::unavailable(conflict.to_string()))?;
        }
        let (written, is_confirmed) = match self.writer.write(&resource, write).await {
            Ok(outcome) => outcome,
            Err(error) => {
                if has_key && matches!(error, WriteError::Fault(WriteFault::NoRow)) {
                    Keys::One(parse_key()?).check_missing(resource.get_rule(), |_| true)?;
                }
                return Err(to_problem(error));
            }
        };
        let status = match written.row {
            _ if !is_confirmed => StatusCode::ACCEPTED,
            _ if request.method == Method::POST => StatusCode::CREATED,
            Some(_) => StatusCode::OK,
            None => StatusCode::NO_CONTENT,
        };
        let mut response =
            respond::build_rows_response(status, Layer::Mysql, written.row.clone().unwrap_or_default());
        if written.row.is_none() {
            response.headers_mut().remove(CONTENT_TYPE);
        }
        if request.method == Method::POST {
            response.headers_mut().extend(
                HeaderValue::try_from(format_key_path(name, resource.get_rule(), &written.key))
                    .map(|path| (LOCATION, path)),
            );
        }
        Ok(response)
    }
}

fn to_problem(error: WriteError) -> Problem {
    let fault = match error {
        WriteError::Fault(fault) => fault,
        WriteError::NotSent(problem) => return problem,
        WriteError::OutcomeUnknown => {
            return Problem::new(
                ProblemKind::WriteOutcomeUnknown,
                "the database failed during the write, which may or may not have been committed",
            );
        }
    };
    let kind = match fault {
        WriteFault::NoRow => return Problem::row_not_found(Layer::Mysql),
        WriteFault::Denied => ProblemKind::WriteDenied,
        WriteFault::Duplicate => ProblemKind::DuplicateKey,
        WriteFault::Referenced => ProblemKind::RowReferenced,
        WriteFault::BadValue(_) => ProblemKind::InvalidValue,
    };
    Problem::new(kind, fault.to_string())
}

fn build_invalid_value(detail: String) -> Problem {
    Problem::new(ProblemKind::InvalidValue, detail)
}

/// Converts the members of a request's JSON `object` to values of the writable columns of `resource`.
fn parse_values(resource: &Resource, object: BTreeMap<String, Box<RawValue>>) -> Result<Values, Problem> {
    let parse_value = |(name, json): (String, Box<RawValue>)| {
        let field = resource.projection.writable.iter().find(|field| field.name == name);
        let field =
            field.ok_or_else(|| build_invalid_value(format!("column `{name:.64}` is not writable")))?;
        let param = from_json(&field.column, &json)
            .map_err(|expected| build_invalid_value(format!("column `{name}` takes {expected}")))?;
        Ok((field.column.clone(), param))
    };
    object.into_iter().map(parse_value).collect()
}
