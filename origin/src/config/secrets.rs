//! The edge secret, and the tokens of the internal listener.

use anyhow::{Result, bail, ensure};
use secrecy::{ExposeSecret, SecretString};
use subtle::{Choice, ConstantTimeEq};

const EDGE_SECRET: &str = "NULLGATE_EDGE_SECRET";
const INTERNAL_TOKEN: &str = "NULLGATE_INTERNAL_TOKEN";
const READ_TOKEN: &str = "NULLGATE_READ_TOKEN";

const MIN_LENGTH: usize = 16;

/// The accepted values of one secret: two during a rotation, and none if it is not set.
#[derive(Clone)]
pub struct Secret(Vec<SecretString>);

#[derive(Clone)]
pub struct Tokens {
    pub internal: Secret,
    /// Authorizes everything except writes.
    pub read: Secret,
}

impl Tokens {
    pub fn from_env() -> Result<Self> {
        let tokens =
            Self { internal: Secret::from_env(INTERNAL_TOKEN)?, read: Secret::from_env(READ_TOKEN)? };
        if !tokens.internal.is_set() && !tokens.read.is_set() {
            bail!("{INTERNAL_TOKEN} is not set. Set it with: {}", format_export_command(INTERNAL_TOKEN));
        }
        let is_shared = |value: &SecretString| tokens.internal.accepts(value.expose_secret().as_bytes());
        ensure!(!tokens.read.0.iter().any(is_shared), "{READ_TOKEN} must differ from {INTERNAL_TOKEN}");
        Ok(tokens)
    }

    /// The token that a command sends to the running origin: the internal one if set, or else the read token.
    pub fn get_client_token(&self) -> &str {
        self.internal.0.iter().chain(&self.read.0).next().map_or("", ExposeSecret::expose_secret)
    }
}

fn format_export_command(variable: &str) -> String {
    format!("export {variable}=$(openssl rand -hex 24)")
}

impl Secret {
    /// An unset or empty variable is not an error: it yields a secret that accepts no value.
    pub fn read_edge_secret() -> Result<Self> {
        Self::from_env(EDGE_SECRET)
    }

    fn from_env(variable: &str) -> Result<Self> {
        let list = std::env::var_os(variable).unwrap_or_default();
        let list = list.to_string_lossy();
        let values: Vec<_> = list.split(',').map(str::trim).filter(|_| !list.is_empty()).collect();
        ensure!(
            values
                .iter()
                .all(|value| value.len() >= MIN_LENGTH && value.bytes().all(|byte| byte.is_ascii_graphic())),
            "each value in {variable} needs {MIN_LENGTH} or more printable ASCII characters. Set it with: {}",
            format_export_command(variable)
        );
        Ok(Self(values.into_iter().map(SecretString::from).collect()))
    }

    pub fn accepts(&self, candidate: &[u8]) -> bool {
        let matches = self.0.iter().map(|value| value.expose_secret().as_bytes().ct_eq(candidate));
        matches.fold(Choice::from(0), |any, this| any | this).into()
    }

    pub fn is_set(&self) -> bool {
        !self.0.is_empty()
    }
}
