//! The hash of epochs, which origins read together with cached rows.
//!
//! The first shape of a resource's rows has the plain key names. A shape that origins start to serve meanwhile,
//! as in a rollout that changes `columns`, gets separate names, so that the two don't evict each other.

use nullgate_shared::journal::Id;

use crate::base::id;
use crate::model::cache::{Tag, VerifiedEpoch};
use crate::model::state::{ResourceState, State};

/// The field that has the progress of the last commit, and so of the invalidations in this Redis.
pub const PROGRESS_FIELD: &str = "@progress";
/// Starts the epoch of a shape with separate key names.
const SEPARATE_PREFIX: char = '@';

/// Fields and values.
pub type Epochs = Vec<(String, String)>;

/// The field in which an origin with this layout and shape finds its epoch.
pub fn format_field(resource: &str, layout_id: Id, shape_id: Id) -> String {
    format!("{resource}:{layout_id}:{shape_id}")
}

/// The stored epoch of the shape with plain key names. It names the run of Redis and the layout that it is for.
pub fn format_epoch(resource: &ResourceState, store_id: Id) -> Option<String> {
    Some(format!("{}:{store_id}:{}", resource.epoch?, resource.layout_id?))
}

pub fn list_epochs(state: &State) -> Epochs {
    let mut epochs = Epochs::new();
    for (name, resource) in &state.resources {
        let Some((epoch, layout_id)) = format_epoch(resource, state.store_id).zip(resource.layout_id) else {
            continue;
        };
        for (shape_id, separation_id) in &resource.shapes {
            let prefix = separation_id.map_or_default(|id| format!("{SEPARATE_PREFIX}{id}"));
            epochs.push((format_field(name, layout_id, *shape_id), prefix + &epoch));
        }
    }
    epochs
}

pub fn compute_tag_id(stored_epoch: &str, shape_id: Id) -> Id {
    id::compute_fingerprint(&(stored_epoch, shape_id))
}

/// `None` if `stored_epoch` is for another run of Redis, or is not the one that was verified.
pub fn build_tag(stored_epoch: &str, shape_id: Id, store_id: Id, verified: VerifiedEpoch) -> Option<Tag> {
    stored_epoch.contains(&format!("{}:{store_id}:", verified.epoch)).then(|| Tag {
        id: compute_tag_id(stored_epoch, shape_id),
        store_id,
        server_id: verified.server_id,
        is_separate: stored_epoch.starts_with(SEPARATE_PREFIX),
    })
}
