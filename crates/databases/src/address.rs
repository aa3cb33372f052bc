//! A database URL, and the encrypted connection that it asks for.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const KEEPALIVE: Duration = Duration::from_secs(30);
const PARAMETERS: &str = "sslmode, sslrootcert, sslcert and sslkey";

/// A connection, encrypted or not.
pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// The meanings are libpq's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// Prints as `host:port`, and has no `Debug`, so that the password cannot reach a message.
#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub database: String,
    pub ssl_mode: SslMode,
    root_certificates: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

impl Address {
    /// Errors never quote the URL, since a mistyped password can end up in any part of it.
    pub fn parse(url: &str, schemes: &[&str], default_port: u16) -> Result<Self> {
        let invalid = |cause: &dyn fmt::Display| {
            anyhow!(
                "the url is not valid: {cause}\nhint: write {}://user:password@host:{default_port}\
                 /database, and percent-encode punctuation in the password",
                schemes[0]
            )
        };
        let url = url::Url::parse(url).map_err(|error| invalid(&error))?;
        ensure!(schemes.contains(&url.scheme()), invalid(&"it has the wrong scheme"));
        ensure!(!url.username().is_empty(), invalid(&"it names no user"));
        let after_host = &url[url::Position::BeforePath..];
        ensure!(!after_host.contains('@'), invalid(&"it has an @ after the host"));
        let decode = |text: &str| {
            let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
            decoded.map(Cow::into_owned).map_err(|_| invalid(&"it is not UTF-8"))
        };
        let host = url.host_str().ok_or_else(|| invalid(&"it names no host"))?;
        let mut address = Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port: url.port().unwrap_or(default_port),
            user: decode(url.username())?,
            password: decode(url.password().unwrap_or_default())?,
            database: decode(url.path().trim_start_matches('/'))?,
            ssl_mode: SslMode::Prefer,
            root_certificates: None,
            certificate: None,
            key: None,
        };
        let mut ssl_mode = None;
        for (name, value) in url.query_pairs() {
            match &*name {
                "sslmode" => ssl_mode = Some(parse_ssl_mode(&value)?),
                "sslrootcert" => address.root_certificates = Some(value.into_owned()),
                "sslcert" => address.certificate = Some(value.into_owned()),
                "sslkey" => address.key = Some(value.into_owned()),
                _ => bail!("the url has an unknown parameter; it takes {PARAMETERS}"),
            }
        }
        address.ssl_mode = match (ssl_mode, &address.root_certificates) {
            (None, Some(_)) => SslMode::VerifyFull,
            (Some(SslMode::Prefer | SslMode::Require), Some(_)) => SslMode::VerifyCa,
            (mode, _) => mode.unwrap_or(SslMode::Prefer),
        };
        Ok(address)
    }

    pub async fn connect(&self) -> Result<TcpStream> {
        let connecting = TcpStream::connect((self.host.as_str(), self.port));
        let stream = async { tokio::time::timeout(CONNECT_TIMEOUT, connecting).await? };
        let stream = stream.await.with_context(|| format!("cannot connect to {self}"))?;
        stream.set_nodelay(true)?;
        // A query may be silent for long, so only the kernel can tell that its server is gone.
        SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
        Ok(stream)
    }

    /// Starts TLS, once the server has agreed to it.
    pub async fn encrypt(&self, stream: TcpStream) -> Result<Box<dyn Socket>> {
        let name = ServerName::try_from(self.host.clone())?;
        let stream = TlsConnector::from(Arc::new(self.tls_config()?)).connect(name, stream).await;
        Ok(Box::new(stream.with_context(|| format!("cannot set up TLS with {self}"))?))
    }

    fn tls_config(&self) -> Result<ClientConfig> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let chain = (self.ssl_mode >= SslMode::VerifyCa).then(|| {
            let roots = Arc::new(self.roots()?);
            let builder = WebPkiServerVerifier::builder_with_provider(roots, provider.clone());
            anyhow::Ok(builder.build()?)
        });
        let verifier = Verifier {
            chain: chain.transpose()?,
            check_name: self.ssl_mode == SslMode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => builder.with_client_auth_cert(
                read_certificates(certificate)?,
                PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read {key}"))?,
            )?,
            _ => bail!("sslcert and sslkey go together"),
        })
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match self.root_certificates.as_deref() {
            None | Some("system") => rustls_native_certs::load_native_certs().certs,
            Some(path) => read_certificates(path)?,
        });
        Ok(roots)
    }
}

fn parse_ssl_mode(text: &str) -> Result<SslMode> {
    Ok(match text {
        "disable" => SslMode::Disable,
        "prefer" => SslMode::Prefer,
        "require" => SslMode::Require,
        "verify-ca" => SslMode::VerifyCa,
        "verify-full" => SslMode::VerifyFull,
        _ => bail!("sslmode must be disable, prefer, require, verify-ca or verify-full"),
    })
}

fn read_certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    certificates.with_context(|| format!("cannot read {path}"))
}

/// Checks as much of the server's certificate as the mode asks for.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        // The name is checked last, so this error means that the chain is good.
        match chain.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if !self.check_name => Ok(ServerCertVerified::assertion()),
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check_signature(
            rustls::crypto::verify_tls12_signature,
            message,
            certificate,
            signature,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.check_signature(
            rustls::crypto::verify_tls13_signature,
            message,
            certificate,
            signature,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

type SignatureCheck = fn(
    &[u8],
    &CertificateDer<'_>,
    &DigitallySignedStruct,
    &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, rustls::Error>;

impl Verifier {
    /// A signature proves nothing about a certificate that is not checked, and the old formats
    /// that servers generate for themselves would fail to parse.
    fn check_signature(
        &self,
        check: SignatureCheck,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.chain {
            Some(_) => check(message, certificate, signature, &self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Address> {
        Address::parse(url, &["postgres"], 5432)
    }

    #[test]
    fn decodes_each_part() {
        let address = parse("postgres://a%40b:p%2Fw@[::1]/my%20db?sslrootcert=ca.pem").unwrap();
        assert_eq!((&*address.user, &*address.password), ("a@b", "p/w"));
        assert_eq!((&*address.host, address.port, &*address.database), ("::1", 5432, "my db"));
        assert_eq!(address.ssl_mode, SslMode::VerifyFull);
    }

    #[test]
    fn errors_leave_the_password_out() {
        for url in [
            "postgres://me:hunter2/x@localhost/db",
            "postgres://me:x@hunter2/x@localhost/db",
            "postgres://me:12#hunter2@localhost/db",
            "mysql://me:hunter2@localhost/db",
            "postgres://me@localhost/db?password=hunter2",
            "host=localhost password=hunter2",
        ] {
            let error = parse(url).err().expect(url);
            assert!(!format!("{error:#}").contains("hunter2"), "{error:#}");
        }
    }
}
