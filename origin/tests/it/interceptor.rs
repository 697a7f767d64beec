//! An HTTP proxy between the edge and the origin that records requests and can modify responses.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::response::Response;
use futures_util::stream;
use http::HeaderMap;
use tokio_util::task::AbortOnDropHandle;

use crate::app::*;

/// Transforms the response for a path. `None` makes the request hang.
pub type ResponseHook = fn(&str, Response<Vec<u8>>) -> Option<Response<Vec<u8>>>;

struct InterceptorState {
    origin: HttpClient,
    hook: Mutex<ResponseHook>,
    requests: Mutex<Vec<(String, HeaderMap)>>,
}

pub struct Interceptor {
    pub port: u16,
    state: Arc<InterceptorState>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

pub const PASS_THROUGH: ResponseHook = |_, response| Some(response);

impl Interceptor {
    pub async fn start(origin: &Origin, hook: ResponseHook) -> Result<Self> {
        let state = Arc::new(InterceptorState {
            origin: origin.public.clone(),
            hook: Mutex::new(hook),
            requests: Mutex::default(),
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let server = axum::serve(listener, Router::new().fallback(relay_request).with_state(state.clone()));
        Ok(Self { port, state, _server: AbortOnDropHandle::new(tokio::spawn(server.into_future())) })
    }

    pub fn set_hook(&self, hook: ResponseHook) {
        *self.state.hook.lock().unwrap() = hook;
    }

    /// Returns the headers of the recorded requests whose path contains `substring`.
    pub fn get_request_headers(&self, substring: &str) -> Vec<HeaderMap> {
        self.state
            .requests
            .lock()
            .unwrap()
            .iter()
            .filter(|(path, _)| path.contains(substring))
            .map(|(_, headers)| headers.clone())
            .collect()
    }
}

async fn relay_request(State(state): State<Arc<InterceptorState>>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    let path = request.uri.to_string();
    state.requests.lock().unwrap().push((path.clone(), request.headers.clone()));
    let forward = state.origin.build_request(request.method.as_str(), &path).headers(request.headers);
    let upstream_response = forward.body(to_bytes(body, usize::MAX).await.unwrap()).send().await.unwrap();

    let mut response = Response::new(Vec::new());
    (*response.status_mut(), *response.headers_mut()) =
        (upstream_response.status(), upstream_response.headers().clone());
    response.headers_mut().remove("content-length");
    *response.body_mut() = upstream_response.bytes().await.unwrap().into();
    let hook = *state.hook.lock().unwrap();
    match hook(&path, response) {
        // A streamed body makes hyper use the `Content-Length` header as given.
        Some(response) => response.map(|body| Body::from_stream(stream::iter([anyhow::Ok(body)]))),
        None => std::future::pending().await,
    }
}
