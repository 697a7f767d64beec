//! The check that modules depend on each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use regex_lite::Regex;
use xtask::tools;

/// The source of each module of a crate, by its path, such as `mysql::pool`. The root's path is empty.
type Sources = BTreeMap<String, String>;
/// The modules that each module uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// Fails if a crate's modules form a cycle, or if an origin module uses a higher layer.
pub fn check_imports() -> Result<()> {
    for name in ["shared", "edge", "edge/gate", "origin"] {
        let mut sources = Sources::new();
        read_sources(&tools::get_workspace_root().join(name).join("src"), "", &mut sources)?;
        let graph = build_graph(&sources)?;
        if name == "origin" {
            check_layers(&sources[""], &graph)?;
        }
        check_for_cycles(&graph).with_context(|| format!("in {name}/src"))?;
    }
    Ok(())
}

/// Adds the modules in `directory` to `sources` under the path `module`, without tests and comments.
fn read_sources(directory: &Path, module: &str, sources: &mut Sources) -> Result<()> {
    for entry in std::fs::read_dir(directory)? {
        let path = entry?.path();
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let child =
            if ["lib", "mod"].contains(&&*stem) { module.to_owned() } else { join_path(module, &stem) };
        if path.is_dir() {
            read_sources(&path, &child, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") && stem != "tests" {
            let text = std::fs::read_to_string(&path)?;
            let code = text.split("#[cfg(test)]\nmod tests").next().unwrap_or_default();
            sources.insert(
                child,
                code.lines()
                    .filter(|line| !line.trim_start().starts_with("//"))
                    .collect::<Vec<_>>()
                    .join("\n"),
            );
        }
    }
    Ok(())
}

fn join_path(module: &str, name: &str) -> String {
    if module.is_empty() { name.to_owned() } else { format!("{module}::{name}") }
}

fn get_parent_path(path: &str) -> &str {
    path.rsplit_once("::").map_or("", |(parent, _)| parent)
}

/// Returns the crate-internal paths that `source` references, each with whether `module` re-exports it.
fn find_referenced_paths(module: &str, source: &str) -> Result<Vec<(String, bool)>> {
    let pattern = Regex::new(r"(pub use )?\b((?:crate|super|self)::(?:\w+::)*)(?:\{([^;]*)\}|(\w+))")?;
    let mut paths = Vec::new();
    for captures in pattern.captures_iter(source) {
        let names = captures.get(3).or(captures.get(4)).map_or("", |names| names.as_str());
        ensure!(!names.contains('{'), "`{module}` nests braces in a `use`, which this check can't parse");
        for name in names.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            let mut path = module.to_owned();
            for segment in [&captures[2], name].concat().split("::") {
                path = match segment {
                    "crate" => String::new(),
                    "super" => get_parent_path(&path).to_owned(),
                    "self" => path,
                    name => join_path(&path, name),
                };
            }
            paths.push((path, captures.get(1).is_some()));
        }
    }
    Ok(paths)
}

fn build_graph(sources: &Sources) -> Result<Graph> {
    let (mut reexports, mut edges) = (BTreeMap::new(), Vec::new());
    for (module, source) in sources {
        for (path, is_reexport) in find_referenced_paths(module, source)? {
            if is_reexport {
                reexports
                    .insert(join_path(module, path.rsplit("::").next().unwrap_or_default()), path.clone());
            }
            // A module that re-exports its children's items doesn't depend on them.
            if !(is_reexport && path.starts_with(module.as_str())) {
                edges.push((module, path));
            }
        }
    }
    let mut graph = Graph::new();
    for (module, path) in &edges {
        let mut path = reexports.get(path).unwrap_or(path).as_str();
        while !sources.contains_key(path) {
            path = get_parent_path(path);
        }
        if path != *module {
            graph.entry((*module).clone()).or_default().insert(path.to_owned());
        }
    }
    Ok(graph)
}

/// Fails if a module uses one that `root` declares earlier. `root` declares its modules from the top layer
/// down.
fn check_layers(root: &str, graph: &Graph) -> Result<()> {
    let layers: Vec<_> =
        root.lines().filter_map(|line| line.trim_prefix("pub ").strip_circumfix("mod ", ';')).collect();
    let get_layer_index =
        |module: &str| layers.iter().position(|layer| module.split("::").next() == Some(layer));
    for (module, dependencies) in graph {
        if let Some(higher) =
            dependencies.iter().find(|dependency| get_layer_index(dependency) < get_layer_index(module))
        {
            bail!(
                "`{module}` uses `{higher}`, but each of these may use only later ones: {}",
                layers.join(", ")
            );
        }
    }
    Ok(())
}

fn check_for_cycles(graph: &Graph) -> Result<()> {
    let mut remaining = graph.clone();
    // Remove leaves repeatedly. Each remaining module is in a cycle, or depends on one.
    while let Some(leaf) = remaining
        .keys()
        .find(|module| remaining[*module].iter().all(|dependency| !remaining.contains_key(dependency)))
        .cloned()
    {
        remaining.remove(&leaf);
    }
    let mut visited: Vec<_> = remaining.keys().take(1).collect();
    while let Some(next) = visited
        .last()
        .and_then(|last| remaining[*last].iter().find(|dependency| remaining.contains_key(*dependency)))
    {
        if let Some(start) = visited.iter().position(|module| *module == next) {
            bail!("these modules form a dependency cycle: {:?}", &visited[start..]);
        }
        visited.push(next);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = "mod top;\nmod low;";

    fn build_test_graph(top: &str, first: &str, second: &str) -> Graph {
        let low = "pub use self::first::First;";
        let sources =
            [("", ROOT), ("top", top), ("low", low), ("low::first", first), ("low::second", second)];
        build_graph(&sources.map(|(module, source)| (module.to_owned(), source.to_owned())).into()).unwrap()
    }

    #[test]
    fn reports_an_import_from_a_higher_layer() {
        assert!(check_layers(ROOT, &build_test_graph("use crate::low::First;", "", "")).is_ok());
        let error = check_layers(ROOT, &build_test_graph("", "use crate::{low, top};", "")).unwrap_err();
        assert!(error.to_string().starts_with("`low::first` uses `top`"), "{error}");
    }

    #[test]
    fn detects_a_cycle_through_a_reexport() {
        assert!(check_for_cycles(&build_test_graph("", "use super::second::Second;", "")).is_ok());
        let error =
            check_for_cycles(&build_test_graph("", "use super::second::Second;", "use super::First;"))
                .unwrap_err();
        assert!(error.to_string().ends_with(r#"["low::first", "low::second"]"#), "{error}");
    }
}
