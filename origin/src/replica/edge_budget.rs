//! Which snapshots the edge is offered.

use std::collections::BTreeMap;

use nullgate_shared::protocol::EDGE_BUDGET_BYTES;

use super::resource::Catalog;
use crate::model::generation::EdgeSnapshot;
use crate::model::state::State;

/// The snapshots of public or guarded resources that together fit [`EDGE_BUDGET_BYTES`], chosen smallest first.
pub fn select_edge_snapshots<'a>(catalog: &dyn Catalog, state: &'a State) -> BTreeMap<&'a str, EdgeSnapshot> {
    let names = state.resources.keys().map(String::as_str).filter(|name| catalog.is_served_at_edge(name));
    let mut snapshots: Vec<_> =
        names.filter_map(|name| Some((name, state.get_generation(name)?.get_edge_snapshot()?))).collect();
    snapshots.sort_by_key(|(_, snapshot)| snapshot.info.footprint);
    let (mut selected, mut total_bytes) = (BTreeMap::new(), 0);
    for (name, snapshot) in snapshots {
        total_bytes += snapshot.info.footprint;
        if total_bytes <= EDGE_BUDGET_BYTES {
            selected.insert(name, snapshot);
        }
    }
    selected
}
