//! Reading a request from JavaScript.

use nullgate_gate::Request;
use worker::web_sys;

/// Reads a request from its JavaScript object. Each field costs a call into JavaScript, so `decide`, which
/// runs for every request, takes the fields as arguments instead.
pub fn read_request<T>(original: &web_sys::Request, operation: impl FnOnce(&Request) -> T) -> T {
    let (method, url, headers) = (original.method(), original.url(), original.headers());
    operation(&Request {
        method: &method,
        target: extract_target(&url),
        address: None,
        header: &|name| get_header(&headers, name),
    })
}

pub fn extract_target(url: &str) -> &str {
    let after_scheme = url.find("//").map_or(url, |slashes| &url[slashes + 2..]);
    after_scheme.find('/').map_or("/", |path| &after_scheme[path..])
}

pub fn get_header(headers: &web_sys::Headers, name: &str) -> Option<String> {
    headers.get(name).ok().flatten()
}
