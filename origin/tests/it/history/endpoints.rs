//! The endpoints that look up a key, and what each response implies about its row.

use super::faults::System;
use crate::app::*;

pub enum Endpoint {
    Rows(HttpClient),
    CheckRoute(HttpClient),
    GuardingWorker(HttpClient),
    Exists(HttpClient),
    Resp(RespClient),
}

pub enum Observation {
    /// The row's version, or `None` if it is missing, and the layer that answered.
    State(Option<u64>, String),
    /// The guard passed the request or the key exists. The version is unknown.
    NotMissing,
    NoResponse,
}

impl Endpoint {
    /// Lists all endpoints, starting with the origins' row endpoints.
    pub fn list_all(system: &System) -> Vec<Self> {
        let (first, second) = (&system.origins[0], system.origins.last().unwrap());
        let rows = [&first.public, &second.public, &system.edge.api].map(|api| Self::Rows(api.clone()));
        let others = [
            Self::CheckRoute(first.public.clone()),
            Self::GuardingWorker(system.guard.api.clone()),
            Self::Exists(second.internal.clone()),
        ];
        let resp = system.has_resp.then(|| Self::Resp(second.resp.clone()));
        rows.into_iter().chain(others).chain(resp).collect()
    }

    pub async fn query(&self, path: &str, as_batch: bool) -> Observation {
        let (resource, key) = path[1..].split_once('/').unwrap();
        let reply = match self {
            Self::Resp(client) => return query_resp(client, resource, key, as_batch).await,
            Self::Rows(api) if as_batch => api.get(format!("/{resource}?keys={key}")).await,
            Self::Rows(api) | Self::GuardingWorker(api) => api.get(path).await,
            Self::CheckRoute(api) => send_check(api, path).await,
            Self::Exists(api) => post_exists(api, resource, json!([key])).await,
        };
        let Ok(reply) = reply else { return Observation::NoResponse };
        match (self, reply.status) {
            (Self::Rows(_) | Self::Exists(_), 503) => Observation::NoResponse,
            (Self::Rows(_), 200) if as_batch => {
                Observation::State(parse_version(&reply.json()["items"][0]), reply.get_responder())
            }
            (Self::Rows(_), 200 | 404) if !as_batch => {
                Observation::State(parse_version(&reply.json()), reply.get_responder())
            }
            (Self::Exists(_), 200) if reply.json()["exists"][0] == false => {
                Observation::State(None, "exists".to_owned())
            }
            (Self::CheckRoute(_) | Self::GuardingWorker(_), 404) => {
                Observation::State(None, format!("guard at the {}", reply.get_responder()))
            }
            (_, 200) => Observation::NotMissing,
            _ => panic!("{path}: {reply:?}"),
        }
    }
}

fn parse_version(row: &serde_json::Value) -> Option<u64> {
    row["name"].as_str().map(|name| name.parse().unwrap())
}

async fn query_resp(client: &RespClient, resource: &str, key: &str, is_filter_only: bool) -> Observation {
    let observation = if is_filter_only {
        client.run_command(&format!("BF.EXISTS {resource} {key}")).await.map(|may_exist| match may_exist {
            true => Observation::NotMissing,
            false => Observation::State(None, "BF.EXISTS".to_owned()),
        })
    } else {
        client.run_command(&format!("GET {resource}:{key}")).await.map(|row: Option<String>| {
            let version = row.and_then(|row| parse_version(&serde_json::from_str(&row).unwrap()));
            Observation::State(version, "GET".to_owned())
        })
    };
    observation.unwrap_or_else(|error| {
        assert!(matches!(error.code(), None | Some("UNAVAILABLE")), "{resource}:{key}: {error}");
        Observation::NoResponse
    })
}
