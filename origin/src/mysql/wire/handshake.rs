//! Connecting and authenticating with the settings of the MySQL URL. Sockets and TLS are sqlx's, as in the pools.

use anyhow::{Result, bail, ensure};
use futures_util::FutureExt;
use mysql_common::constants::CapabilityFlags;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest};
use percent_encoding::percent_decode_str;
use sqlx::mysql::MySqlSslMode;
use sqlx_core::net::tls::{self, CertificateInput, TlsConfig};
use sqlx_core::net::{Socket, SocketHost, SocketIntoBox, connect_tcp, connect_uds};

use super::packets::{PacketStream, serialize};
use crate::mysql::Endpoint;

const CAPABILITIES: CapabilityFlags = CapabilityFlags::CLIENT_PROTOCOL_41
    .union(CapabilityFlags::CLIENT_LONG_PASSWORD)
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH)
    .union(CapabilityFlags::CLIENT_TRANSACTIONS);
/// MySQL's own limit.
const MAX_MESSAGE_BYTES: u32 = 1 << 30;
const UTF8MB4_GENERAL_CI: u8 = 45;
/// The server's greeting and the request for TLS come first.
const SEQUENCE_ID_AFTER_TLS: u8 = 2;

/// Opens an authenticated connection with no default database.
pub async fn connect(endpoint: &Endpoint) -> Result<PacketStream> {
    let options = &endpoint.options;
    let socket = match options.get_socket() {
        Some(path) => connect_uds(path, SocketIntoBox).await?,
        None => connect_tcp(SocketHost::Str(options.get_host()), options.get_port(), SocketIntoBox).await?,
    };
    let mut packets = PacketStream::new(socket, 0);
    let greeting = packets.read_message().await?;
    let greeting: HandshakePacket = ParseBuf(&greeting).parse(())?;

    let uses_unix_socket = options.get_socket().is_some();
    let offers_tls = greeting.capabilities().contains(CapabilityFlags::CLIENT_SSL);
    let uses_tls = match options.get_ssl_mode() {
        MySqlSslMode::Disabled => false,
        MySqlSslMode::Preferred => offers_tls && !uses_unix_socket,
        MySqlSslMode::Required | MySqlSslMode::VerifyCa | MySqlSslMode::VerifyIdentity => !uses_unix_socket,
    };
    let mut capabilities = CAPABILITIES;
    if uses_tls {
        ensure!(offers_tls, "MySQL doesn't offer TLS, which the URL's `ssl-mode` requires");
        capabilities |= CapabilityFlags::CLIENT_SSL;
        let request = SslRequest::new(capabilities, MAX_MESSAGE_BYTES, UTF8MB4_GENERAL_CI);
        packets.send_message(&serialize(&request)).await?;
        packets = PacketStream::new(start_tls(packets.socket, endpoint).await?, SEQUENCE_ID_AFTER_TLS);
    }

    let password = percent_decode_str(endpoint.url.password().unwrap_or_default()).decode_utf8()?;
    let plugin = match greeting.auth_plugin() {
        Some(AuthPlugin::CachingSha2Password) => AuthPlugin::CachingSha2Password,
        _ => AuthPlugin::MysqlNativePassword,
    };
    let response = HandshakeResponse::new(
        Some(scramble_password(&plugin, &password, &greeting.nonce())?),
        greeting.server_version_parsed().unwrap_or_default(),
        Some(options.get_username().as_bytes()),
        None::<&[u8]>,
        Some(plugin),
        capabilities,
        None,
        MAX_MESSAGE_BYTES,
    );
    packets.send_message(&serialize(&response)).await?;
    finish_authentication(&mut packets, &password, greeting.nonce(), uses_tls || uses_unix_socket).await?;
    Ok(packets)
}

/// Answers the server's challenges until it accepts the account. The password is sent unencrypted only if the
/// connection `is_secure`.
async fn finish_authentication(
    packets: &mut PacketStream,
    password: &str,
    mut nonce: Vec<u8>,
    is_secure: bool,
) -> Result<()> {
    const OK: u8 = 0;
    const MORE_DATA: u8 = 1;
    const SWITCH_PLUGIN: u8 = 0xfe;
    const PUBLIC_KEY_REQUEST: u8 = 2;
    const FOUND_IN_CACHE: u8 = 3;
    const NEEDS_PASSWORD: u8 = 4;
    let terminated_password = [password.as_bytes(), &[0]].concat();
    loop {
        let challenge = packets.read_message().await?;
        let reply = match &challenge[..] {
            [OK, ..] => return Ok(()),
            [SWITCH_PLUGIN, ..] => {
                let request: AuthSwitchRequest = ParseBuf(&challenge).parse(())?;
                nonce = request.plugin_data().to_vec();
                scramble_password(&request.auth_plugin(), password, &nonce)?
            }
            // The remaining steps are those of `caching_sha2_password`.
            [MORE_DATA, FOUND_IN_CACHE] => continue,
            [MORE_DATA, NEEDS_PASSWORD] if is_secure => terminated_password.clone(),
            [MORE_DATA, NEEDS_PASSWORD] => vec![PUBLIC_KEY_REQUEST],
            [MORE_DATA, public_key @ ..] if public_key.starts_with(b"-----BEGIN") => {
                let masked =
                    terminated_password.iter().zip(nonce.iter().cycle()).map(|(byte, mask)| byte ^ mask);
                mysql_common::crypto::encrypt(&masked.collect::<Vec<_>>(), public_key)
            }
            _ => bail!("MySQL sent an unknown authentication message, of type {:?}", challenge.first()),
        };
        packets.send_message(&reply).await?;
    }
}

fn scramble_password(plugin: &AuthPlugin, password: &str, nonce: &[u8]) -> Result<Vec<u8>> {
    ensure!(
        matches!(plugin, AuthPlugin::CachingSha2Password | AuthPlugin::MysqlNativePassword),
        "the account authenticates with {}, but the binlog needs caching_sha2_password or mysql_native_password",
        String::from_utf8_lossy(plugin.as_bytes())
    );
    Ok(plugin.gen_data(Some(password), nonce).map_or_default(|scrambled| scrambled.to_vec()))
}

/// Starts TLS with the URL's `ssl-*` parameters, which sqlx's options don't expose.
async fn start_tls(socket: Box<dyn Socket>, endpoint: &Endpoint) -> Result<Box<dyn Socket>> {
    let get_parameter = |name: &str| {
        let mut pairs = endpoint.url.query_pairs();
        pairs.find(|(key, _)| key.replace('-', "") == name).map(|(_, value)| value.into_owned())
    };
    let [root, certificate, key] =
        ["sslca", "sslcert", "sslkey"].map(|name| get_parameter(name).map(CertificateInput::from));
    let mode = endpoint.options.get_ssl_mode();
    let connector = tls::connector(TlsConfig {
        accept_invalid_certs: !matches!(mode, MySqlSslMode::VerifyCa | MySqlSslMode::VerifyIdentity),
        accept_invalid_hostnames: !matches!(mode, MySqlSslMode::VerifyIdentity),
        root_cert_path: root.as_ref(),
        client_cert_path: certificate.as_ref(),
        client_key_path: key.as_ref(),
    })
    .await?;
    let server_name = get_parameter("tlssniservername");
    let server_name = server_name.as_deref().unwrap_or(endpoint.options.get_host().trim_matches(['[', ']']));
    // Boxed, since the compiler otherwise can't prove that the caller's future is `Send`.
    Ok(tls::handshake(socket, server_name, &connector, SocketIntoBox).boxed().await?)
}
