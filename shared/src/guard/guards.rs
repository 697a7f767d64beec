//! Matches a request to its guard, and extracts its candidate keys.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use matchit::{InsertError, Router};
use percent_encoding::percent_decode_str;

use super::candidate_keys::{Value, list_candidate_keys};
use super::settings::{Guard, GuardPolicy, Settings};
use super::template::{Source, Template};
use super::url::{self, MAX_PARAMETERS, Parameter};
use crate::key::{Key, KeyRule};
use crate::problem::{Problem, ProblemKind};
use crate::target::is_read;

/// Bounds a composite key's candidates, which are the Cartesian product of its columns' candidates.
const MAX_CANDIDATE_KEYS: usize = 16;

#[derive(Debug, Default)]
pub struct Guards {
    policy: GuardPolicy,
    /// Indexed like `policy.guards`, as is `watched`.
    templates: Vec<Template>,
    /// Per guard, the parameters that could make the application look up a different row than the guard.
    watched: Vec<BTreeSet<String>>,
    /// The guards of each path.
    router: Router<Vec<usize>>,
    /// Lower-cased. Express routes case-insensitively, so a key equal to a fixed segment of a template may be
    /// routed to that template.
    reserved: BTreeSet<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("the guard `{template}`: {reason}")]
pub struct InvalidGuard {
    /// The guard's index in `GuardPolicy::guards`.
    pub index: usize,
    template: String,
    reason: String,
}

/// A request that a guard's template matches.
pub struct GuardMatch<'a> {
    /// The guard's index in `GuardPolicy::guards`.
    pub index: usize,
    /// The raw value of each key column, or `None` if applications parse the URL differently.
    raw_values: Option<Vec<&'a str>>,
}

impl Guards {
    pub fn new(policy: GuardPolicy) -> Result<Self, InvalidGuard> {
        let guards = &policy.guards;
        let build_error =
            |index: usize, reason| InvalidGuard { index, template: guards[index].template.clone(), reason };
        let conflict = |index, other: usize| {
            build_error(index, format!("it conflicts with `{}`", guards[other].template))
        };
        let mut templates: Vec<Template> = Vec::new();
        let mut routes = BTreeMap::<String, Vec<usize>>::new();
        for (index, guard) in guards.iter().enumerate() {
            let template =
                Template::parse(&guard.template, &guard.key).map_err(|reason| build_error(index, reason))?;
            let siblings = routes.entry(template.route.clone()).or_default();
            let overlaps =
                |other: &&usize| templates[**other].covers(&template) || template.covers(&templates[**other]);
            if let Some(other) = siblings.iter().find(overlaps) {
                return Err(conflict(index, *other));
            }
            siblings.push(index);
            templates.push(template);
        }

        let mut router = Router::new();
        for (route, siblings) in &routes {
            router.insert(route, siblings.clone()).map_err(|error| match error {
                InsertError::Conflict { with } if routes.contains_key(&with) => {
                    conflict(siblings[0], routes[&with][0])
                }
                InsertError::Conflict { .. } => {
                    build_error(siblings[0], "it conflicts with another template".to_owned())
                }
                InsertError::InvalidCatchAll => {
                    build_error(siblings[0], "`{*…}` must end the path".to_owned())
                }
                other => build_error(siblings[0], other.to_string()),
            })?;
        }
        let overriding = url::OVERRIDING_PARAMETERS.map(String::from);
        let collect_watched = |(guard, own_template)| {
            let mut names = collect_key_parameters(guard, own_template, &templates);
            names.extend(overriding.iter().chain(&policy.settings.reserved).cloned());
            names
        };
        let watched = guards.iter().zip(&templates).map(collect_watched).collect();
        let fixed = templates.iter().flat_map(Template::get_fixed_segments);
        let fixed = fixed.map(|segment| percent_decode_str(segment).decode_utf8_lossy().to_lowercase());
        let reserved = fixed.chain(policy.settings.reserved.iter().map(|word| word.to_lowercase())).collect();
        Ok(Self { policy, templates, watched, router, reserved })
    }

    pub fn policy(&self) -> &GuardPolicy {
        &self.policy
    }

    pub fn get_settings(&self) -> &Settings {
        &self.policy.settings
    }

    pub fn get_guard(&self, guarded: &GuardMatch) -> &Guard {
        &self.policy.guards[guarded.index]
    }

    pub fn find_index(&self, template: &str) -> Option<usize> {
        self.policy.guards.iter().position(|guard| guard.template == template)
    }

    /// `target` is the path with its query, as the client sent it.
    /// `None` if no template matches or `method` is not a read. An ambiguous URL still matches.
    pub fn find<'a>(&self, method: &str, target: &'a str) -> Option<GuardMatch<'a>> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let route = self.router.at(path).ok().filter(|_| is_read(method))?;
        let parameters: Vec<_> = url::parse_parameters(query).take(MAX_PARAMETERS + 1).collect();
        let index =
            *route.value.iter().find(|index| self.templates[**index].matches_parameters(&parameters))?;

        let raw_value = |source: &Source| match source {
            Source::Path(number) => route.params.iter().nth(*number).map(|(_, value)| value),
            Source::Query(name) => {
                parameters.iter().find(|(actual_name, _)| actual_name == name).map(|(_, value)| *value)
            }
        };
        let raw_values = self.templates[index].key.iter().map(raw_value).collect::<Option<_>>();
        let is_unambiguous = url::is_unambiguous(target) && self.has_only_own_parameters(index, &parameters);
        Some(GuardMatch { index, raw_values: raw_values.filter(|_| is_unambiguous) })
    }

    /// Whether each watched parameter belongs to the template, is spelled as in it, and occurs once.
    fn has_only_own_parameters(&self, index: usize, parameters: &[Parameter]) -> bool {
        let is_watched = |(actual_name, _): &&Parameter| {
            self.watched[index].iter().any(|name| url::may_alias(actual_name, name))
        };
        parameters.len() <= MAX_PARAMETERS
            && parameters.iter().filter(is_watched).count() == self.templates[index].conditions.len()
    }

    /// Runs the checks that precede any key lookup, in the same order at the edge and the origin. Returns the
    /// candidate keys: the request is refused if all are absent. `None` means that the requested row can't be
    /// determined. `rule` is the key rule of the guard's resource, if known.
    pub fn admit(
        &self,
        guarded: &GuardMatch,
        charge: impl FnOnce() -> Result<(), Problem>,
        rule: Option<&KeyRule>,
    ) -> Result<Option<Vec<Key>>, Problem> {
        if self.get_settings().rate_limit {
            charge()?;
        }
        let (Some(raw_values), Some(rule)) = (&guarded.raw_values, rule) else { return Ok(None) };
        let mut columns = Vec::with_capacity(raw_values.len());
        let sources = &self.templates[guarded.index].key;
        for (index, ((raw_value, source), column)) in raw_values.iter().zip(sources).zip(&rule.0).enumerate()
        {
            let bytes = &Cow::from(percent_decode_str(raw_value));
            if bytes.is_empty() || self.reserved.contains(&String::from_utf8_lossy(bytes).to_lowercase()) {
                return Ok(None);
            }
            match list_candidate_keys(column, &Value { bytes, is_in_path: matches!(source, Source::Path(_)) })
            {
                Ok(Some(keys)) => columns.push(keys),
                Err(invalid) if self.get_settings().refuse_malformed => {
                    return Err(Problem::new(
                        ProblemKind::InvalidKey,
                        rule.wrap_part_error(index, invalid).to_string(),
                    ));
                }
                Ok(None) | Err(_) => return Ok(None),
            }
        }
        Ok(Key::join_combinations(columns, MAX_CANDIDATE_KEYS))
    }
}

/// Returns the parameters that could select a different row than `guard` does:
///
/// - those named like a key column in its path, since WordPress and rewrite rules prefer the query;
/// - those that contain any guard's key;
/// - those that any template of the same path names.
fn collect_key_parameters(guard: &Guard, own_template: &Template, all: &[Template]) -> BTreeSet<String> {
    let in_path =
        guard.key.iter().zip(&own_template.key).filter(|(_, source)| matches!(source, Source::Path(_)));
    let keys = all.iter().flat_map(|template| &template.key).filter_map(|source| match source {
        Source::Query(name) => Some(name),
        Source::Path(_) => None,
    });
    let siblings = all.iter().filter(|template| template.route == own_template.route);
    let conditions = siblings.flat_map(|template| &template.conditions).map(|condition| &condition.name);
    let names = in_path.map(|(column, _)| column).chain(keys).chain(conditions);
    names.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned()).collect()
}
