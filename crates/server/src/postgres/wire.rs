use anyhow::{Result, bail};
use bytes::BytesMut;
use pgwire::messages::{
    DecodeContext, PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend,
    ProtocolVersion,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::failure::{PROTOCOL_VIOLATION, error_response, failure};

const LARGEST_MESSAGE_BYTES: usize = 1 << 20;

/// One connection's messages.
pub(super) struct Wire {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    incoming: BytesMut,
    /// Whole messages that the next [`Self::flush`] sends.
    pub outgoing: BytesMut,
    pub context: DecodeContext,
}

impl Wire {
    pub fn new(stream: TcpStream) -> Self {
        Self {
            stream: Either::Left(stream),
            incoming: BytesMut::with_capacity(8192),
            outgoing: BytesMut::new(),
            context: DecodeContext::new(ProtocolVersion::PROTOCOL3_0),
        }
    }

    pub async fn secure(self, tls: &TlsAcceptor) -> Result<Self> {
        // Bytes sent ahead of the handshake must not pass for encrypted ones.
        let (Either::Left(stream), true) = (self.stream, self.incoming.is_empty()) else {
            bail!("unexpected bytes before the TLS handshake");
        };
        Ok(Self { stream: Either::Right(Box::new(tls.accept(stream).await?)), ..self })
    }

    pub fn is_secure(&self) -> bool {
        matches!(self.stream, Either::Right(_))
    }

    pub async fn receive(&mut self) -> Result<Frontend> {
        loop {
            match Frontend::decode(&mut self.incoming, &self.context) {
                Ok(Some(message)) => return Ok(message),
                Ok(None) if self.incoming.len() <= LARGEST_MESSAGE_BYTES => {}
                Ok(None) => {
                    let message = format!("a message is limited to {LARGEST_MESSAGE_BYTES} bytes");
                    return self.refuse("54000", message).await;
                }
                Err(error) => return self.refuse(PROTOCOL_VIOLATION, error.to_string()).await,
            }
            if self.stream.read_buf(&mut self.incoming).await? == 0 {
                bail!("the client left");
            }
        }
    }

    pub fn send(&mut self, message: Backend) -> Result<()> {
        Ok(message.encode(&mut self.outgoing)?)
    }

    /// If this is interrupted, what it has not sent stays queued.
    pub async fn flush(&mut self) -> Result<()> {
        self.stream.write_all_buf(&mut self.outgoing).await?;
        Ok(self.stream.flush().await?)
    }

    /// Tells the client why the connection ends, and returns that as an error.
    pub async fn refuse<T>(&mut self, code: &'static str, message: impl Into<String>) -> Result<T> {
        let error = failure(code, message);
        self.send(error_response("FATAL", &error))?;
        self.flush().await?;
        Err(error)
    }
}
