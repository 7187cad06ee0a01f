//! A cluster's own certificate authority. It signs for the brokers and nobody else.

use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{Address, Vault, write};

/// The authority's certificate is in every URL that was handed out, so it must outlast the cluster.
const YEARS: i16 = 30;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
    der: CertificateDer<'static>,
    /// The brokers' key never changes, so that a running broker can't read a key and a certificate that differ.
    broker_key: KeyPair,
}

impl Authority {
    pub fn of(vault: &Vault) -> Result<Self> {
        let damaged = |name: &str| format!("{} is damaged", vault.0.join(name).display());
        let key = |name: &str| {
            let pem = vault.keep(name, || Ok(KeyPair::generate()?.serialize_pem()))?;
            KeyPair::from_pem(&pem).with_context(|| damaged(name))
        };
        let (own_key, broker_key) = (key("authority.key")?, key("broker.key")?);
        let mut own = parameters("fairq authority", Vec::new())?;
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let pem = vault.keep("authority.pem", || Ok(own.self_signed(&own_key)?.pem()))?;
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).with_context(|| damaged("authority.pem"))?;
        Ok(Self { issuer: Issuer::new(own, own_key), pem, der, broker_key })
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// Writes a broker's `ca.pem`, `cert.pem` and `key.pem`. Only `dir`, or a folder above it, protects them.
    pub fn certify<'a>(&self, dir: &Path, addresses: impl IntoIterator<Item = &'a Address>) -> Result<()> {
        let mut hosts: Vec<String> = addresses.into_iter().map(|address| address.host.clone()).collect();
        hosts.sort();
        hosts.dedup();
        let mut broker = parameters("fairq broker", hosts)?;
        broker.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python's strict checks want it.
        broker.use_authority_key_identifier_extension = true;
        write(&dir.join("ca.pem"), &self.pem, 0o644)?;
        write(&dir.join("key.pem"), &self.broker_key.serialize_pem(), 0o644)?;
        write(&dir.join("cert.pem"), &broker.signed_by(&self.broker_key, &self.issuer)?.pem(), 0o644)
    }

    /// A list of URLs, without an account, that trusts this authority alone.
    pub fn url_of<'a>(&self, addresses: impl IntoIterator<Item = &'a Address>) -> String {
        let urls: Vec<String> = addresses.into_iter().map(|address| format!("amqps://{address}")).collect();
        format!("{}?cacert={}", urls.join(","), BASE64_URL_SAFE_NO_PAD.encode(&self.der))
    }
}

/// A certificate is valid from long ago, so that a host whose clock is behind can connect and be told so.
fn parameters(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_after = rcgen::date_time_ymd((jiff::ZonedDateTime::now().year() + YEARS).into(), 1, 1);
    Ok(parameters)
}
