//! Who may look, and what a browser may do with a page.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use blockyard::{Access, Result};
use blockyard_sys::peer::PeerUser;
use subtle::ConstantTimeEq;

/// It tells nothing of the blocks, and probes have no token.
pub const HEALTH_PATH: &str = "/healthz";
/// It has no app or block names, so on loopback it is open to every user.
pub const METRICS_PATH: &str = "/metrics";

const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; \
                      img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub struct Guard {
    is_on_loopback: bool,
    /// `None` with `--insecure`.
    token: Option<String>,
}

impl Guard {
    pub fn new(address: SocketAddr, access: &Access) -> Result<Self> {
        let is_on_loopback = address.ip().to_canonical().is_loopback();
        Ok(Self { is_on_loopback, token: access.derive_dashboard_token()? })
    }

    fn refusal(&self, request: &Request) -> Option<Response> {
        let shown = shown_token(request.headers()).unwrap_or_default();
        let is_shown = |token: &String| shown.trim_ascii().ct_eq(token.as_bytes()).into();
        if self.token.as_ref().is_some_and(is_shown) {
            return None;
        }
        // Any site can make its own name resolve to loopback, and would then read the pages as its own.
        if self.is_on_loopback && !has_local_host(request.headers()) {
            let why = "this port is on loopback, and answers only to localhost or its address\n";
            return Some((StatusCode::FORBIDDEN, why).into_response());
        }
        let path = request.uri().path();
        let is_owner = request.extensions().get() == Some(&PeerUser::Trusted);
        if self.token.is_none()
            || path == HEALTH_PATH
            || self.is_on_loopback && (is_owner || path == METRICS_PATH)
        {
            return None;
        }
        let prompt = [(header::WWW_AUTHENTICATE, r#"Basic realm="blockyard""#)];
        let why = "give what `blockyard token` prints for the daemon's user or --secret-file, as the \
                   password or a bearer token\n";
        Some((StatusCode::UNAUTHORIZED, prompt, why).into_response())
    }
}

fn has_local_host(headers: &HeaderMap) -> bool {
    let authority =
        headers.get(header::HOST).and_then(|it| Authority::try_from(it.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}

fn shown_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, credentials) =
        headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.into());
    }
    let user_and_password = BASE64_STANDARD.decode(credentials).ok()?;
    user_and_password.rsplit(|&byte| byte == b':').next().map(Into::into)
}

pub async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.refusal(&request) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
        // Few connections are admitted, so none may sit idle.
        (header::CONNECTION, "close"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
