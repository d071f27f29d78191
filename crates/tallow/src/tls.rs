//! TLS from certificate files.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tallow_model::read_text;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

pub fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let certificates = CertificateDer::pem_slice_iter(read_text(chain)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    let certificates = certificates.with_context(|| format!("can't read the certificates in {}", chain.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no certificate in PEM", chain.display());
    let secret = PrivateKeyDer::from_pem_slice(read_text(key)?.as_bytes())
        .with_context(|| format!("can't read an unencrypted PEM key from {}", key.display()))?;
    let config = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()));
    let config =
        config.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(certificates, secret);
    Ok(Arc::new(config.with_context(|| format!("{} is not the key of {}", key.display(), chain.display()))?).into())
}
