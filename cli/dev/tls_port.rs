//! `fairq dev --listen`: a TLS port for other hosts. Everything else stays on loopback.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};
use fairq_common::config::Config;

use crate::secrets::{Address, Authority, Vault};

pub struct TlsPort {
    /// Lines for rabbitmq.conf.
    pub broker_config: String,
    /// The URL for other hosts, without an account.
    pub url: String,
}

impl TlsPort {
    pub fn prepare(dir: &Path, address: &Address) -> Result<Self> {
        // A name often resolves to loopback on its own host, so it can't choose the interface.
        let (ip, port) = (address.host.parse::<IpAddr>().unwrap_or(Ipv4Addr::UNSPECIFIED.into()), address.port);
        TcpListener::bind((ip, port)).with_context(|| format!("--listen: can't listen at {address}"))?;
        let tls = dir.join("tls");
        let authority = Authority::of(&Vault::open(&tls)?)?;
        authority.certify(&tls, [address])?;
        let tls = tls.display();
        Ok(Self {
            broker_config: format!(
                "listeners.ssl.1 = {ip}:{port}\n\
                 ssl_options.cacertfile = {tls}/ca.pem\n\
                 ssl_options.certfile = {tls}/cert.pem\n\
                 ssl_options.keyfile = {tls}/key.pem\n\
                 ssl_options.verify = verify_none\n\
                 ssl_options.fail_if_no_peer_cert = false\n"
            ),
            url: authority.url_of([address]),
        })
    }

    /// Writes the settings in force, changed so that people can't act for each other. The file is theirs to edit.
    pub fn write_config(path: &Path, mut config: Config, admin: &str) -> Result<()> {
        config.require_identity.0 = true;
        if !config.lists_user(&config.admins.0, admin) {
            config.admins.0.push(admin.into());
        }
        std::fs::write(path, config.to_toml()).with_context(|| format!("can't write {}", path.display()))
    }
}
