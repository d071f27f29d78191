//! Accepts connections, and closes those that say or read nothing.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 << 10;
const LIMITS: Limits =
    Limits { connections: 16_384, idle_time: Duration::from_secs(75), write_time: Duration::from_secs(120) };

#[derive(Clone, Copy)]
struct Limits {
    /// More wait to be accepted.
    connections: u32,
    /// Until a request's headers have all come. Proxies reuse a connection for a minute, and must be the ones to close it.
    idle_time: Duration,
    /// In which a client reads nothing.
    write_time: Duration,
}

/// Returns once `stop` has changed or closed, and the requests under way have ended.
pub async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router, stop: watch::Receiver<()>) {
    // Each stream is a file, and the usual limit is 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    LIMITS.accept(listener, tls, router, stop).await;
}

impl Limits {
    async fn accept(
        self,
        mut listener: TcpListener,
        tls: Option<TlsAcceptor>,
        router: Router,
        mut stop: watch::Receiver<()>,
    ) {
        let places = Arc::new(Semaphore::new(self.connections as usize));
        loop {
            let next = async { (Arc::clone(&places).acquire_owned().await, Listener::accept(&mut listener).await) };
            let (place, (stream, _)) = tokio::select! {
                next = next => next,
                _ = stop.changed() => break,
            };
            let connection = self.greet(stream, tls.clone(), router.clone(), stop.clone());
            tokio::spawn(async move { (connection.await, place) });
        }
        drop(listener);
        drop(places.acquire_many(self.connections).await);
    }

    async fn greet(self, stream: TcpStream, tls: Option<TlsAcceptor>, router: Router, stop: watch::Receiver<()>) {
        // This fails only on a connection that is already gone.
        let _ = stream.set_nodelay(true);
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(self.write_time));
        let stream = Box::pin(stream);
        let Some(tls) = tls else { return self.converse(stream, router, stop).await };
        if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIME, tls.accept(stream)).await {
            self.converse(stream, router, stop).await;
        }
    }

    async fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        router: Router,
        mut stop: watch::Receiver<()>,
    ) {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.idle_time).max_header_size(MAX_HEADER_BYTES);
        let mut connection =
            std::pin::pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
        tokio::select! {
            _ = &mut connection => return,
            _ = stop.changed() => connection.as_mut().graceful_shutdown(),
        }
        drop(connection.await);
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// With room for one connection, the last is answered only once the two before it have been cut off.
    #[tokio::test]
    async fn clients_that_send_or_read_nothing_lose_their_places() {
        let (listener, time) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Duration::from_millis(200));
        let (address, (_running, stop)) = (listener.local_addr().unwrap(), watch::channel(()));
        let router = Router::new().route("/large", axum::routing::get(async || vec![0u8; 64 << 20]));
        tokio::spawn(Limits { connections: 1, idle_time: time, write_time: time }.accept(listener, None, router, stop));
        let mut clients = Vec::new();
        for request in ["GET / HTTP/1.1\r\n", "GET /large HTTP/1.1\r\n\r\n", "GET / HTTP/1.0\r\n\r\n"] {
            let mut client = TcpStream::connect(address).await.unwrap();
            client.write_all(request.as_bytes()).await.unwrap();
            clients.push(client);
        }
        let mut replies = [const { Vec::new() }; 3];
        for (client, reply) in clients.iter_mut().zip(&mut replies).rev() {
            client.read_to_end(reply).await.unwrap();
        }
        assert!(replies[0].is_empty() && replies[1].len() < 64 << 20 && replies[2].starts_with(b"HTTP/1.0 404"));
    }
}
