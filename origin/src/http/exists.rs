//! `POST /_nullgate/exists/{resource}`: which of many keys have a row.

use axum::response::Response;
use nullgate_shared::problem::{Problem, ProblemKind};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::respond::{self, ProblemResponse};
use crate::app::{Caller, KeyBatch, ReadService};
use crate::lookup::{KeyInput, KeyInputError, KeyPart};
use crate::model::cache::LookupKind;

pub const MAX_KEYS: usize = 10_000;
/// Each `VARBINARY` part can double a key's candidates. This admits `MAX_KEYS` keys with four such parts.
const MAX_CANDIDATE_KEYS: usize = 16 * MAX_KEYS;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExistsRequest {
    /// Raw JSON, since a float would round a large integer.
    keys: Vec<Box<RawValue>>,
}

pub async fn handle_exists(
    reads: &ReadService,
    resource: &str,
    caller: Caller,
    ExistsRequest { keys }: ExistsRequest,
) -> Result<Response, ProblemResponse> {
    if keys.len() > MAX_KEYS {
        return Err(
            Problem::new(ProblemKind::InvalidBatch, format!("`keys` holds at most {MAX_KEYS} keys")).into()
        );
    }
    let arrival = reads.get_arrival();
    let mut batch = KeyBatch::new(reads, resource)?;
    push_elements(&mut batch, &keys)?;
    let results = batch.look_up_values(LookupKind::Existence, caller, arrival).await;
    reads.count_request(caller, false);
    let exists: Vec<_> = results
        .into_iter()
        .map(|result| result.map(|answer| answer.row.is_some()))
        .collect::<Result<_, _>>()?;
    respond::build_json_response(&json!({"exists": exists}))
}

/// An element of the wrong shape is an error, because the caller would take `false` for a missing row.
fn push_elements(batch: &mut KeyBatch, elements: &[Box<RawValue>]) -> Result<(), Problem> {
    let KeyBatch { resource, candidates, .. } = batch;
    for (index, element) in elements.iter().enumerate() {
        let (input, max_count) =
            (parse_element(element, index)?, MAX_CANDIDATE_KEYS - candidates.as_slice().len());
        candidates.push_value(&input, resource.get_rule(), &resource.get_table().key, max_count).map_err(
            |error| {
                let kind = match error {
                    KeyInputError::TooManyCandidates => ProblemKind::InvalidBatch,
                    _ => ProblemKind::InvalidKey,
                };
                Problem::new(kind, format!("`keys[{index}]` {error}"))
            },
        )?;
    }
    Ok(())
}

fn parse_element(element: &RawValue, index: usize) -> Result<KeyInput<'_>, Problem> {
    let build_type_error = |path: String, json_type: &str| {
        Problem::new(
            ProblemKind::InvalidKey,
            format!("`{path}` is {json_type}, but a key's value is a string or a number"),
        )
    };
    if !element.get().starts_with('[') {
        let part =
            parse_part(element).map_err(|json_type| build_type_error(format!("keys[{index}]"), json_type))?;
        return Ok(KeyInput::Scalar(part));
    }
    let parts: Vec<&RawValue> = serde_json::from_str(element.get())
        .map_err(|error| Problem::new(ProblemKind::InvalidBody, format!("`keys[{index}]`: {error}")))?;
    let parts = parts.into_iter().enumerate().map(|(part_index, part)| {
        parse_part(part)
            .map_err(|json_type| build_type_error(format!("keys[{index}][{part_index}]"), json_type))
    });
    parts.collect::<Result<_, _>>().map(KeyInput::Array)
}

/// The error describes the JSON type of `value`.
fn parse_part(value: &RawValue) -> Result<KeyPart<'_>, &'static str> {
    let json = value.get();
    match json.as_bytes().first() {
        Some(b'"') => {
            let text: String = serde_json::from_str(json).map_err(|_| "invalid Unicode")?;
            Ok(KeyPart::String(text.into_bytes().into()))
        }
        Some(b'-' | b'0'..=b'9') => Ok(KeyPart::Number(json)),
        Some(b'[') => Err("an array"),
        Some(b'{') => Err("an object"),
        Some(b't' | b'f') => Err("a boolean"),
        _ => Err("null"),
    }
}
