//! Why a key, or a guarded URL, is answered as it is.

use std::sync::Arc;

use nullgate_shared::guard::Guards;
use nullgate_shared::key::Key;
use nullgate_shared::problem::{Problem, ProblemKind};
use serde::{Deserialize, Serialize};

use super::registry::Registry;
use crate::lookup::inspect::Inspection;
use crate::lookup::{CandidateKeys, KeyInput, Resource};
use crate::replica::ReadBarrier;

/// Each candidate costs a SELECT and a read barrier.
const MAX_CANDIDATE_KEYS: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "it holds `resource` and `key`, which is a list of texts, or it holds `target`"
)]
pub enum ExplainRequest {
    /// The key's parts, or one text with `/` between them.
    Key { resource: String, key: Vec<String> },
    /// A path with its query.
    Url { target: String },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Explanation {
    pub resource: Option<String>,
    pub guard: Option<String>,
    pub is_observing: bool,
    /// The reason that a read or a guard looks up no key. `None` if it looks one up.
    pub no_lookup: Option<String>,
    /// One inspection for each candidate key of the request's key or URL.
    pub keys: Vec<Inspection>,
}

pub struct Explainer {
    pub(super) registry: Arc<Registry>,
    pub(super) barrier: Arc<ReadBarrier>,
    pub(super) guards: Arc<Guards>,
}

impl Explainer {
    pub async fn explain(&self, request: ExplainRequest) -> Result<Explanation, Problem> {
        match request {
            ExplainRequest::Key { resource, key } => self.explain_key(&resource, &key).await,
            ExplainRequest::Url { target } => self.explain_url(&target).await,
        }
    }

    async fn explain_key(&self, name: &str, parts: &[String]) -> Result<Explanation, Problem> {
        let resource = self.get_resource(name)?;
        let (rule, mut candidates) = (resource.get_rule(), CandidateKeys::default());
        let (read_key, input) = match parts {
            [joined] => (rule.parse_joined(joined), KeyInput::Scalar(joined.as_bytes().into())),
            parts => (
                rule.parse(parts),
                KeyInput::Array(parts.iter().map(|part| part.as_bytes().into()).collect()),
            ),
        };
        let keys = match candidates.push_value(&input, rule, &resource.get_table().key, MAX_CANDIDATE_KEYS) {
            Ok(()) => Ok(candidates.as_slice().to_vec()),
            Err(error) => Err(format!("the key {error}")),
        };
        let explanation = self.inspect_keys(&resource, keys).await;
        let refusal = read_key.err().map(|invalid| format!("validation answers 400: {invalid}"));
        Ok(Explanation { no_lookup: refusal.or(explanation.no_lookup), ..explanation })
    }

    async fn explain_url(&self, target: &str) -> Result<Explanation, Problem> {
        let Some(guard_match) = self.guards.find("GET", target) else {
            let no_lookup = Some("no guard matches this URL, so it goes on to the application".to_owned());
            return Ok(Explanation { no_lookup, ..Explanation::default() });
        };
        let guard = self.guards.get_guard(&guard_match);
        let resource = self.get_resource(&guard.resource)?;
        let keys = match self.guards.admit(&guard_match, || Ok(()), Some(resource.get_rule())) {
            Ok(Some(keys)) => Ok(keys),
            Ok(None) => Err("applications may read this URL in more than one way, so it goes on".to_owned()),
            Err(refusal) => Err(format!("`refuse_malformed` answers 400: {}", refusal.detail)),
        };
        let (guard, is_observing) = (Some(guard.template.clone()), self.guards.get_settings().observe);
        Ok(Explanation { guard, is_observing, ..self.inspect_keys(&resource, keys).await })
    }

    fn get_resource(&self, name: &str) -> Result<Arc<Resource>, Problem> {
        let build_not_found =
            || Problem::new(ProblemKind::RouteNotFound, format!("the origin has no resource `{name:.64}`"));
        self.registry.get(name).ok_or_else(build_not_found)?.get_resource()
    }

    async fn inspect_keys(&self, resource: &Resource, keys: Result<Vec<Key>, String>) -> Explanation {
        let mut explanation =
            Explanation { resource: Some(resource.get_name().to_owned()), ..Explanation::default() };
        for key in keys.iter().flatten() {
            explanation.keys.push(resource.inspect_key(&self.barrier, key).await);
        }
        Explanation { no_lookup: keys.err(), ..explanation }
    }
}
