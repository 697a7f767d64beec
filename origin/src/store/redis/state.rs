//! The encoding of the state: a `document`, and in `recent` what has changed since it was written. Most commits
//! write only `recent`, so their cost doesn't grow with the number of resources.

use std::collections::BTreeMap;

use nullgate_shared::journal::Id;
use serde::{Deserialize, Serialize};

use super::epochs::{Epochs, list_epochs};
use crate::model::checkpoint::Checkpoint;
use crate::model::state::{ResourceState, State};

/// Marks a state as one of this form.
const DOCUMENT_VERSION: u32 = 3;

#[derive(Debug, thiserror::Error)]
#[error("the replicator's state in Redis is unreadable")]
pub struct UnreadableState(#[from] serde_json::Error);

#[derive(Serialize)]
struct Document<'a> {
    #[serde(rename = "keeper_version")]
    version: u32,
    #[serde(flatten)]
    state: &'a State,
}

#[derive(Serialize, Deserialize)]
struct Recent {
    /// The revision of the document that this amends.
    document: Id,
    revision: Id,
    /// Its mark is in `mark`, and its programs are the document's.
    checkpoint: Checkpoint,
    mark: Option<serde_json::Value>,
    /// Those that differ from the document's.
    resources: BTreeMap<String, ResourceState>,
}

impl Recent {
    fn apply_to(self, document: &State) -> State {
        let checkpoint =
            Checkpoint { mark: self.mark, programs: document.checkpoint.programs, ..self.checkpoint };
        let mut resources = document.resources.clone();
        resources.extend(self.resources);
        State { revision: self.revision, checkpoint, store_id: document.store_id, resources }
    }
}

/// Keeps the last document, so that most reads need only `recent`.
#[derive(Default)]
pub struct StateReader {
    document: Option<State>,
}

impl StateReader {
    pub fn has_document(&self) -> bool {
        self.document.is_some()
    }

    /// `None` unless `recent` amends the last document.
    pub fn decode_recent(&self, recent: &[u8]) -> Option<State> {
        let (document, recent) = (self.document.as_ref()?, serde_json::from_slice::<Recent>(recent).ok()?);
        (recent.document == document.revision).then(|| recent.apply_to(document))
    }

    pub fn decode_state(&mut self, document: &[u8], recent: &[u8]) -> Result<State, UnreadableState> {
        let document = self.document.insert(serde_json::from_slice(document)?);
        Ok(serde_json::from_slice::<Recent>(recent)?.apply_to(document))
    }
}

/// What the last commit on a connection left in Redis.
pub struct LastWrite {
    pub revision: Id,
    document: State,
    recent_resources: BTreeMap<String, ResourceState>,
    /// The document is written again once repeating unchanged resources in `recent` has cost its size.
    remaining_bytes: usize,
    epochs: Epochs,
}

pub struct EncodedState {
    /// The fields to set in the state's hash.
    pub fields: Vec<(&'static str, String)>,
    /// `None` if they are unchanged.
    pub epochs: Option<Epochs>,
    pub write: LastWrite,
}

/// Encodes `state` as the successor of `last_write`, or whole if there is none.
pub fn encode_state(state: &State, last_write: Option<LastWrite>) -> serde_json::Result<EncodedState> {
    let epochs = list_epochs(state);
    let changed_epochs = last_write.as_ref().is_none_or(|last| last.epochs != epochs).then(|| epochs.clone());
    let is_amendable = |last: &LastWrite| {
        let document = &last.document;
        last.remaining_bytes > 0
            && (document.store_id, document.checkpoint.programs)
                == (state.store_id, state.checkpoint.programs)
            && document.resources.keys().eq(state.resources.keys())
    };
    let mut fields = vec![("latest", state.revision.to_string())];
    let (document, previous_resources, remaining_bytes) = match last_write.filter(is_amendable) {
        Some(last) => (last.document, last.recent_resources, last.remaining_bytes),
        None => {
            let json = serde_json::to_string(&Document { version: DOCUMENT_VERSION, state })?;
            let remaining_bytes = json.len();
            fields.push(("document", json));
            (state.clone(), BTreeMap::new(), remaining_bytes)
        }
    };
    let changed =
        state.resources.iter().filter(|(name, resource)| document.resources.get(*name) != Some(resource));
    let recent = Recent {
        document: document.revision,
        revision: state.revision,
        checkpoint: Checkpoint { mark: None, programs: None, ..state.checkpoint.clone() },
        mark: state.checkpoint.mark.clone(),
        resources: changed.map(|(name, resource)| (name.clone(), resource.clone())).collect(),
    };
    let json = serde_json::to_string(&recent)?;
    let recent_resources = recent.resources;
    let repeated_count = recent_resources
        .iter()
        .filter(|(name, resource)| previous_resources.get(*name) == Some(*resource))
        .count();
    let cost = json.len() * repeated_count / recent_resources.len().max(1);
    fields.push(("recent", json));
    let remaining_bytes = remaining_bytes.saturating_sub(cost);
    let write = LastWrite { revision: state.revision, document, recent_resources, remaining_bytes, epochs };
    Ok(EncodedState { fields, epochs: changed_epochs, write })
}
