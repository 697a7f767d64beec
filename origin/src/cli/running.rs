//! A client for the running origin's internal listener.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;

use crate::app::traffic::overview::Overview;
use crate::config::secrets::Tokens;
use crate::config::{Config, to_connect_address};

const GET_TIMEOUT: Duration = Duration::from_secs(5);
/// An explanation may wait for the timeout of each unavailable server, once per key.
const POST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RunningOrigin {
    address: SocketAddr,
    tokens: Tokens,
    client: Client,
}

impl RunningOrigin {
    pub fn new(config: &Config) -> Result<Self> {
        let client = Client::builder().no_proxy().build()?;
        Ok(Self { address: to_connect_address(config.internal_listen), tokens: Tokens::from_env()?, client })
    }

    pub async fn is_listening(config: &Config) -> bool {
        TcpStream::connect(to_connect_address(config.internal_listen)).await.is_ok()
    }

    /// Returns the body of `GET path`, with no timeout since it may be large.
    pub async fn download(&self, path: &str) -> Result<Bytes> {
        Ok(self.send_request(self.build_request(Method::GET, path)).await?.bytes().await?)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        Ok(self
            .send_request(self.build_request(Method::GET, path).timeout(GET_TIMEOUT))
            .await?
            .json()
            .await?)
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        Ok(self
            .send_request(self.build_request(Method::POST, path).json(body).timeout(POST_TIMEOUT))
            .await?
            .json()
            .await?)
    }

    pub async fn get_traffic(&self) -> Result<Overview> {
        self.get("/status/traffic").await
    }

    fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .request(method, format!("http://{}{path}", self.address))
            .bearer_auth(self.tokens.get_client_token())
    }

    async fn send_request(&self, request: RequestBuilder) -> Result<Response> {
        let response =
            request.send().await.with_context(|| format!("no origin answers at {}", self.address))?;
        let status = response.status();
        if !status.is_success() {
            let problem: serde_json::Value = response.json().await.unwrap_or_default();
            bail!(
                "the origin at {} answers {status}: {}",
                self.address,
                problem["detail"].as_str().unwrap_or_default()
            );
        }
        Ok(response)
    }
}
