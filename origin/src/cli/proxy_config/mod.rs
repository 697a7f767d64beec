//! `nullgate proxy-config`: the snippet that makes the user's proxy call the check route.
//!
//! Each snippet forwards the request when Nullgate is down or slow, and after any response without the refusal
//! header.

use anyhow::{Result, ensure};
use nullgate_shared::guard::{CHECK_PATH, NotFound};

use crate::config::{Config, to_connect_address};

/// nginx limits a token to 4,096 bytes, and an escaped character may take 18.
const NGINX_CHUNK_CHARS: usize = 200;
/// nginx has no escape for a dollar sign, but `geo` takes its value as it is.
const NGINX_DOLLAR: &str = "geo $nullgate_dollar { default \"$\"; }\n";

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Proxy {
    Nginx,
    Caddy,
    Traefik,
    Envoy,
}

pub fn render(config: &Config, proxy: Proxy) -> Result<String> {
    config.ensure_has_guards()?;
    ensure!(
        !config.trusted_proxies.is_empty(),
        "only `trusted_proxies` may ask the guards. Put the proxy's address at the top of the file, as in: \
         trusted_proxies = [\"127.0.0.1\"]"
    );
    let address = to_connect_address(config.listen);
    // The proxy must be the one to close an idle connection, or a check could meet a closed one.
    let idle_seconds = (config.client_timeout.as_secs() / 2).max(1);
    let settings = config.guards.get_settings();
    let user_header = config
        .get_rate_limits()
        .per_user
        .filter(|_| settings.rate_limit)
        .map(|limit| limit.header.to_lowercase());
    Ok(match proxy {
        Proxy::Nginx => {
            let NotFound { content_type, body } = &settings.not_found;
            let render_header_line =
                |name: String| format!("    proxy_set_header {name} $http_{};\n", name.replace('-', "_"));
            format!(
                include_str!("nginx.template"),
                path = CHECK_PATH,
                address = address,
                idle_seconds = idle_seconds,
                dollar = if body.contains('$') { NGINX_DOLLAR } else { "" },
                user_header = user_header.map_or_default(render_header_line),
                content_type = escape_for_nginx(content_type),
                body = render_nginx_body(body),
            )
        }
        Proxy::Caddy => {
            format!(
                include_str!("caddy.template"),
                path = CHECK_PATH,
                address = address,
                idle_seconds = idle_seconds
            )
        }
        Proxy::Traefik => format!(
            include_str!("traefik.template"),
            path = CHECK_PATH,
            address = address,
            idle_seconds = idle_seconds,
            user_header = user_header.map_or_default(|name| format!("          userHeader: {name:?}\n")),
            plugin = include_str!("traefik_plugin.go"),
        ),
        Proxy::Envoy => format!(
            include_str!("envoy.template"),
            path = CHECK_PATH,
            ip = address.ip(),
            port = address.port(),
            idle_seconds = idle_seconds,
            user_header = user_header.map_or_default(|name| format!(", {{ exact: {name:?} }}")),
        ),
    })
}

/// Escapes `text` for a double-quoted nginx string.
fn escape_for_nginx(text: &str) -> String {
    let escapes = [('\\', "\\\\"), ('"', "\\\""), ('\n', "\\n"), ('\r', "\\r"), ('\t', "\\t")];
    escapes.iter().fold(text.to_owned(), |text, (character, escape)| text.replace(*character, escape))
}

/// The lines that put `body` into `$nullgate_body`.
fn render_nginx_body(body: &str) -> String {
    let characters: Vec<_> = body.chars().collect();
    let render_append = |chunk: &[char]| {
        let chunk = escape_for_nginx(&String::from_iter(chunk)).replace('$', "${nullgate_dollar}");
        format!("    set $nullgate_body \"${{nullgate_body}}{chunk}\";\n")
    };
    characters.chunks(NGINX_CHUNK_CHARS).map(render_append).collect()
}
