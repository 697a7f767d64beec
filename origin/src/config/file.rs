//! `nullgate.toml`, parsed once into types. `docs/configuration.md` describes each setting.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use http::HeaderName;
use ipnet::IpNet;
use nullgate_shared::cors::Cors;
use nullgate_shared::guard::{self, Guard, GuardPolicy, Guards};
use nullgate_shared::limit::{Limits, UserLimit};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};

use super::duration;
use super::resource::ResourceConfig;
use super::resp;

pub const MYSQL_URL: &str = "NULLGATE_MYSQL_URL";
pub const REDIS_URL: &str = "NULLGATE_REDIS_URL";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub mysql_url: SecretString,
    pub mysql_unrelated_sources: Vec<String>,
    /// Without it, the origin uses an in-memory store.
    pub redis_url: Option<SecretString>,
    pub redis_sentinel: Option<Sentinel>,
    pub redis_namespace: Option<String>,
    pub max_cache_bytes: ByteSize,
    pub listen: SocketAddr,
    pub internal_listen: SocketAddr,
    pub resp_listen: Option<SocketAddr>,
    pub max_table_reads: NonZeroUsize,
    pub max_bytes_in_flight: ByteSize,
    pub max_connections: NonZeroUsize,
    #[serde(with = "duration")]
    pub client_timeout: Duration,
    #[serde(with = "duration")]
    pub idle_timeout: Duration,
    #[serde(with = "duration")]
    pub shutdown_notice: Duration,
    #[serde(deserialize_with = "deserialize_ip_ranges")]
    pub trusted_proxies: Vec<IpNet>,
    pub cors_origins: Cors,
    pub log_format: LogFormat,
    pub rate_limit: RateLimit,
    pub resources: BTreeMap<String, ResourceConfig>,
    guard: guard::Settings,
    /// The compiled guards of all resources, with the settings of the `[guard]` section.
    #[serde(skip)]
    pub guards: Arc<Guards>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mysql_url: SecretString::default(),
            mysql_unrelated_sources: Vec::new(),
            redis_url: None,
            redis_sentinel: None,
            redis_namespace: None,
            max_cache_bytes: ByteSize::mb(256),
            listen: ([127, 0, 0, 1], 8080).into(),
            internal_listen: ([127, 0, 0, 1], 8081).into(),
            resp_listen: None,
            max_table_reads: const { NonZeroUsize::new(16).unwrap() },
            max_bytes_in_flight: ByteSize::mb(256),
            max_connections: const { NonZeroUsize::new(10_000).unwrap() },
            client_timeout: Duration::from_secs(30),
            // Longer than any common proxy keeps a connection. The longest is Envoy, with an hour.
            idle_timeout: Duration::from_mins(65),
            shutdown_notice: Duration::from_secs(2),
            trusted_proxies: Vec::new(),
            cors_origins: Cors::default(),
            log_format: LogFormat::default(),
            rate_limit: RateLimit::default(),
            resources: BTreeMap::new(),
            guard: guard::Settings::default(),
            guards: Arc::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sentinel {
    pub name: String,
    pub urls: Vec<SecretString>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RateLimit {
    requests: NonZeroU32,
    #[serde(with = "duration")]
    window: Duration,
    misses: Option<NonZeroU32>,
    #[serde(deserialize_with = "deserialize_ip_ranges")]
    allow: Vec<IpNet>,
    per_user: Option<UserLimit>,
}

impl Default for RateLimit {
    fn default() -> Self {
        let requests = const { NonZeroU32::new(100).unwrap() };
        Self { requests, window: Duration::from_secs(10), misses: None, allow: Vec::new(), per_user: None }
    }
}

/// Parses a list of CIDR ranges. A bare address is a range of one.
fn deserialize_ip_ranges<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    let parse_range = |text: &String| {
        let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        parsed
            .map_err(|_| serde::de::Error::custom(format!("`{text}` is neither an address nor a CIDR range")))
    };
    Vec::<String>::deserialize(deserializer)?.iter().map(parse_range).collect()
}

/// The address at which a local client reaches `listen`: loopback if its IP is unspecified.
pub fn to_connect_address(mut listen: SocketAddr) -> SocketAddr {
    if listen.ip().is_unspecified() {
        listen.set_ip(if listen.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    listen
}

/// Prefixes `message` with the number of the line in `text` where `span` starts.
fn build_line_error(text: &str, span: Range<usize>, message: &str) -> anyhow::Error {
    anyhow!("line {}: {message}", text[..span.start].matches('\n').count() + 1)
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path)
            .with_context(|| format!("can't read {} (`nullgate init` writes one)", path.display()))?;
        Self::parse(&bytes, |variable| std::env::var(variable).ok())
            .with_context(|| path.display().to_string())
    }

    fn parse(bytes: &[u8], env: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!malformed, "the file is not UTF-8; save it as UTF-8");
        // The parser's own report quotes the line, which may hold a password.
        let mut config: Self = toml::from_str(&text)
            .map_err(|error| build_line_error(&text, error.span().unwrap_or_default(), error.message()))?;
        config.mysql_url = env(MYSQL_URL).map_or(config.mysql_url, SecretString::from);
        config.redis_url = env(REDIS_URL).map(SecretString::from).or(config.redis_url);
        config.validate()?;
        config.guards = Arc::new(config.compile_guards(&text)?);
        Ok(config)
    }

    fn compile_guards(&self, text: &str) -> Result<Guards> {
        let mut spanned_guards = Vec::new();
        for (name, ResourceConfig { guards, key, .. }) in &self.resources {
            let build_guard = |template: &String| Guard {
                template: template.clone(),
                resource: name.clone(),
                key: key.clone(),
            };
            spanned_guards
                .extend(guards.iter().map(|template| (template.span(), build_guard(template.get_ref()))));
        }
        // Sorted so that, of two conflicting guards, the later one in the file is reported.
        spanned_guards.sort_by_key(|(span, _)| span.start);
        let (spans, guards): (Vec<_>, _) = spanned_guards.into_iter().unzip();
        Guards::new(GuardPolicy { guards, settings: self.guard.clone() })
            .map_err(|error| build_line_error(text, spans[error.index].clone(), &error.to_string()))
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            !self.mysql_url.expose_secret().is_empty(),
            "set `mysql_url`, or {MYSQL_URL} in the environment"
        );
        // An empty value is more likely an unset variable in a template than a choice of the in-memory store.
        ensure!(
            self.expose_redis_url() != Some(""),
            "`redis_url` or {REDIS_URL} is empty; set a URL, or remove it"
        );
        for (setting, is_set) in [
            ("redis_sentinel", self.redis_sentinel.is_some()),
            ("redis_namespace", self.redis_namespace.is_some()),
        ] {
            ensure!(
                !is_set || self.redis_url.is_some(),
                "`{setting}` needs `redis_url`, or {REDIS_URL} in the environment"
            );
        }
        ensure!(
            (ByteSize::mb(4)..=ByteSize::tb(1)).contains(&self.max_cache_bytes),
            "`max_cache_bytes` must lie between \"4 MB\" and \"1 TB\""
        );
        let duration_range = Duration::from_secs(1)..=Duration::from_secs(86_400);
        for (setting, value) in [
            ("rate_limit.window", self.rate_limit.window),
            ("client_timeout", self.client_timeout),
            ("idle_timeout", self.idle_timeout),
        ] {
            ensure!(duration_range.contains(&value), "`{setting}` must lie between 1s and 24h");
        }
        ensure!(
            (2..=1024).contains(&self.max_table_reads.get()),
            "`max_table_reads` must lie between 2 and 1024"
        );
        ensure!(
            self.max_bytes_in_flight >= ByteSize::mb(4),
            "`max_bytes_in_flight` must be at least \"4 MB\""
        );
        ensure!(self.max_connections.get() <= 1_000_000, "`max_connections` must be at most 1000000");
        if let Some(limit) = &self.rate_limit.per_user {
            HeaderName::try_from(&limit.header).context("`rate_limit.per_user.header`")?;
        }
        ensure!(!self.resources.is_empty(), "there is nothing to serve: add a [resources.NAME] section");
        for (name, resource) in &self.resources {
            resource.validate(name).with_context(|| format!("[resources.{name}]"))?;
        }
        resp::validate_names(self.resources.iter().map(|(name, resource)| (name, &resource.resp)))
    }

    /// Fails if `new` changes a setting that a running origin can't.
    pub fn ensure_reloadable_as(&self, new: &Self) -> Result<()> {
        let expose_sentinel = |config: &Self| {
            let Sentinel { name, urls } = config.redis_sentinel.as_ref()?;
            Some((name.clone(), urls.iter().map(|url| url.expose_secret().to_owned()).collect::<Vec<_>>()))
        };
        for (setting, is_same) in [
            ("mysql_url", self.mysql_url.expose_secret() == new.mysql_url.expose_secret()),
            ("mysql_unrelated_sources", self.mysql_unrelated_sources == new.mysql_unrelated_sources),
            ("redis_url", self.expose_redis_url() == new.expose_redis_url()),
            ("max_cache_bytes", self.max_cache_bytes == new.max_cache_bytes),
            ("redis_sentinel", expose_sentinel(self) == expose_sentinel(new)),
            ("redis_namespace", self.redis_namespace == new.redis_namespace),
            ("listen", self.listen == new.listen),
            ("internal_listen", self.internal_listen == new.internal_listen),
            ("resp_listen", self.resp_listen == new.resp_listen),
            ("max_connections", self.max_connections == new.max_connections),
            ("client_timeout", self.client_timeout == new.client_timeout),
            ("idle_timeout", self.idle_timeout == new.idle_timeout),
            ("shutdown_notice", self.shutdown_notice == new.shutdown_notice),
            ("log_format", self.log_format == new.log_format),
        ] {
            ensure!(is_same, "a change to `{setting}` needs a restart");
        }
        Ok(())
    }

    fn expose_redis_url(&self) -> Option<&str> {
        self.redis_url.as_ref().map(ExposeSecret::expose_secret)
    }

    pub fn has_writable_resources(&self) -> bool {
        self.resources.values().any(|resource| !resource.writable.is_empty())
    }

    pub fn ensure_has_guards(&self) -> Result<()> {
        ensure!(
            !self.guards.policy().guards.is_empty(),
            "no resource has `guards`. Add one, as in: guards = [\"/products/{{id}}\"]"
        );
        Ok(())
    }

    pub fn get_rate_limits(&self) -> Limits {
        let RateLimit { requests, window, misses, allow, per_user } = &self.rate_limit;
        Limits {
            requests: *requests,
            window: *window,
            misses: *misses,
            allow: allow.clone(),
            per_user: per_user.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "mysql_url = \"mysql://app:hunter2@db/app\"\nredis_url = \"redis://cache\"\n\n\
        [resources.users]\ntable = \"users\"\nkey = \"id\"\ncolumns = [\"id\", \"naïve\"]\nmax_key = 18446744073709551615\n";

    fn parse(bytes: impl AsRef<[u8]>) -> Result<String, String> {
        Config::parse(bytes.as_ref(), |_| None)
            .map(|config| format!("{config:?}"))
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn bom_crlf_and_utf16_parse_like_plain_utf8() {
        let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let expected = parse(SAMPLE).unwrap();
        assert_eq!(parse(&windows).unwrap(), expected);
        assert_eq!(parse(utf16).unwrap(), expected);
    }

    #[test]
    fn errors_name_the_line_or_the_setting_and_never_the_password() {
        for (from, to, cause) in [
            ("key =", "kye =", "line 6: unknown field `kye`"),
            ("app\"\n", "app\n", "line 1"),
            ("max_key", "pattern = \"(\"\nmax_key", "line 8"),
            ("redis://cache", "", "NULLGATE_REDIS_URL is empty"),
            ("redis_url", "redis_namespace", "`redis_namespace` needs `redis_url`"),
            ("\n\n", "\nmax_cache_bytes = '1 MB'\n", "`max_cache_bytes` must lie between"),
            ("max_key", "row_ttl = 'soon'\nmax_key", "line 8: `soon` is not a duration"),
            ("resources.users", "resources.status", "[resources.status]"),
            ("max_key", "max_staleness = \"1m\"\nmax_key", "`max_staleness` must be at most 10s"),
            ("max_key", "stale_if_error = '2d'\nmax_key", "`stale_if_error` must be at most 24h"),
            ("max_key", "resp.row_prefix = ''\nmax_key", "`resp.row_prefix` is empty"),
            (
                "\n\n",
                "\nresources.people = { table = 't', key = 'id', resp.filter_key = 'users' }\n",
                "[resources.users]: `resp.filter_key` is \"users\", as is that of `people`",
            ),
            ("max_key", "row_ttl = '0s'\nmax_key", "`row_ttl` must lie between"),
            ("max_key", "absent_ttl = '1y'\nmax_key", "`absent_ttl` must lie between"),
            ("max_key", "cache_control = \"a\\nb\"\nmax_key", "line 8: `cache_control`"),
            ("max_key", "cache_control = 'S-Maxage=9'\nmax_key", "lets shared caches keep"),
            ("max_key", "where = { a = 1.5 }\nmax_key", "line 8: `where` gives each column"),
            ("max_key", "where = { a = [] }\nmax_key", "1 to 100 values for `a`"),
            ("max_key", "error_rate = 2.0\nmax_key", "`error_rate`"),
            ("max_key", "guards = [\n'/u/{id}',\n'/v/{name}']\nmax_key", "line 10: the guard `/v/{name}`"),
            (
                "max_key",
                "guards = ['/u/{id}',\n'/u/{ID}']\nmax_key",
                "line 9: the guard `/u/{ID}`: it conflicts",
            ),
            ("\n\n", "\nguard.not_found = { content_type = 'é', body = '' }\n", "line 3: `content_type`"),
            ("\n\n", "\ntrusted_proxies = [\"10.0.0/8\"]\n", "line 3: `10.0.0/8`"),
        ] {
            let error = parse(SAMPLE.replace(from, to)).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
        assert!(!parse(SAMPLE).unwrap().contains("hunter2"));
    }

    #[test]
    fn the_environment_overrides_the_urls() {
        let config =
            Config::parse(SAMPLE.as_bytes(), |name| (name == REDIS_URL).then(|| "redis://other".into()))
                .unwrap();
        assert_eq!(config.expose_redis_url(), Some("redis://other"));
    }
}
