//! A decision as a plain object, which the Worker's TypeScript executes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use nullgate_shared::content;
use nullgate_shared::guard::Settings;
use nullgate_shared::layer::{Hop, Layer};
use nullgate_shared::problem::Problem;
use serde::Serialize;
use wasm_bindgen::JsValue;
use worker::js_sys::JSON;

pub type Headers<'a> = BTreeMap<Cow<'a, str>, Cow<'a, str>>;

/// Mirrors the types in `module.ts`.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Action<'a> {
    Reply {
        body: Option<String>,
        status: u16,
        headers: Headers<'a>,
    },
    /// `syncs_started` is the number of syncs started before the request arrived.
    Wait {
        millis: u64,
        #[serde(rename = "begun")]
        syncs_started: u64,
    },
    Forward {
        url: String,
        method: &'a str,
        headers: Headers<'a>,
    },
    Observe {
        guard: String,
    },
}

pub fn collect_headers<'a, V: Into<Cow<'a, str>>>(
    pairs: impl IntoIterator<Item = (&'a str, V)>,
) -> Headers<'a> {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

impl<'a> Action<'a> {
    pub fn from_problem(problem: &Problem) -> Self {
        Self::Reply {
            body: Some(problem.build_body()),
            status: problem.status.as_u16(),
            headers: collect_headers(problem.build_headers(Hop::Edge)),
        }
    }

    pub fn from_guard_refusal(settings: &Settings, problem: &Problem) -> Self {
        let (pairs, body) = settings.build_refusal(problem, Hop::Edge);
        Self::Reply { body: Some(body), status: problem.status.as_u16(), headers: collect_headers(pairs) }
    }

    pub fn all_absent(key_count: usize, if_none_match: Option<&str>) -> Self {
        let body = content::build_batch_body(std::iter::repeat_n(None, key_count));
        let etag = content::compute_etag(&body);
        let is_unchanged = if_none_match.is_some_and(|value| content::etag_matches(value.as_bytes(), &etag));
        let mut headers = collect_headers([
            ("content-type", "application/json"),
            ("cache-control", "no-store"),
            ("cache-status", Layer::Filter.get_cache_status(Hop::Edge)),
        ]);
        headers.insert("etag".into(), etag.into());
        let body = String::from_utf8(body).ok().filter(|_| !is_unchanged);
        Self::Reply { body, status: if is_unchanged { 304 } else { 200 }, headers }
    }

    pub fn with_headers(mut self, extra: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        if let Self::Reply { headers: current, .. } = &mut self {
            current.extend(collect_headers(extra));
        }
        self
    }

    /// Converts through JSON, which takes one call into JavaScript regardless of the field count.
    pub fn to_js(&self) -> JsValue {
        let json = serde_json::to_string(self).expect("an action has only string keys");
        JSON::parse(&json).expect("serde_json writes JSON")
    }
}
